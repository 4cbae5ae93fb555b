"""The device: a thin front over its context and its group of ranks."""

from __future__ import annotations

import contextlib
import numbers
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from paradev.cluster import joining
from paradev.cluster.roster import Roster
from paradev.cluster.terms import Terms
from paradev.collectives import opening
from paradev.collectives.call import checked_timeout
from paradev.collectives.group import Group
from paradev.communicating import Communicating
from paradev.config import settings
from paradev.config.layout import TaskId, rank_named
from paradev.config.settings import DeviceOptions, Placement
from paradev.core.dispatch import refuse_in_trace
from paradev.core.pending import CancellationToken, PendingOp
from paradev.executor import calls, packing
from paradev.executor.context import Context
from paradev.executor.local import Executor
from paradev.executor.plugin_context import open_context
from paradev.ops.plugins import agreeing
from paradev.ops.plugins.libraries import Library
from paradev.recovery.loop import Loop
from paradev.recovery.membership import Membership
from paradev.recovery.spares import Spares
from paradev.recovery.state import State, checked_count
from paradev.recovery.step import Step
from paradev.status import Code, InvalidArgumentError, Status, clipped


@dataclass(frozen=True)
class CacheStats:
    kernels: int
    """One for each op and combination of input dtypes that has been used."""
    kernels_per_function: dict[str, int]
    """The same, by the name of the op. A traced function has one for each of its graphs."""
    pending_exchanges: int
    """Messages that have arrived at this rank and not been received."""


class ParallelDevice(Communicating):
    """One component on each rank of `comm`, by default the world. Opening it is collective.

    `timeout` is the default deadline of every wait for a peer, in seconds. `transport="mpi"` turns
    shared memory off. See `Executor` for `streaming`, `is_async` and `in_flight_limit`.
    `config` is a ConfigProto or a ServerDef, as a message, bytes, text or a path.
    `device_type` names a plugin's, such as "TORCH". By default it is the config's, or "CPU".
    """

    def __init__(
        self,
        comm: Any = None,
        *,
        streaming: bool = True,
        is_async: bool = False,
        in_flight_limit: int = 0,
        timeout: float = settings.DEFAULT_TIMEOUT,
        transport: str = "auto",
        config: Any = None,
        device_type: str | None = None,
    ) -> None:
        terms = config if isinstance(config, Terms) else Terms(config, timeout)

        def wish() -> opening.Wish:
            self._switches = settings.ExecutorSettings(streaming, is_async, in_flight_limit)
            if not terms.allows_streaming:
                self._switches = settings.ExecutorSettings(False, is_async, in_flight_limit)
            self._may_share_memory = settings.may_share_memory(transport)
            terms.choose_device_type(device_type)
            agreed = {"streaming": bool(self._switches.streaming), "transport": transport}
            agreed |= terms.agreed()
            limit = checked_timeout(terms.timeout)
            return opening.Wish(0, 0, limit, self._may_share_memory, agreed, terms.confer)

        group, spare_count = opening.open_group(comm, terms.patience, wish)
        self._open(group, terms.options, terms.take_effect(group, spare_count), spare_count)

    def _open(
        self, group: Group, options: DeviceOptions, tasks: dict[int, TaskId], spare_count: int = 0
    ) -> None:
        self._group, self._roster = group, Roster(group, tasks)
        self._context = open_context(self, group, self._switches, options)
        self._context.options, self._context.placement = options, options.placement
        self._membership = Membership(self._context)
        self._spares = Spares(group, self._context.wrap, self._membership, spare_count)
        if self._spares.is_spare:
            self._spares.sleep_until_steps_begin()

    def __enter__(self) -> Self:
        self._group.check_open()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._context.end(error)

    def __repr__(self) -> str:
        state = "closed" if self._group.closed_because else f"over {self._group.transport}"
        return f"<ParallelDevice: rank {self.rank} of {self.size}" + (
            f", {state}>" if self.size > 1 or self._group.closed_because else ">"
        )

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def size(self) -> int:
        return self._group.size

    @property
    def member(self) -> int:
        """This process's rank at launch, which no split or shrink changes."""
        return self._group.hub.peers[self._group.hub.own].member

    def split(self, color: int | None, key: int = 0) -> ParallelDevice | None:
        """A device of the ranks that pass the same color, ordered by key and then by rank.

        Collective. A color of None gives None. Closing this device closes the new one too.
        """

        def wish() -> opening.Wish:
            if not isinstance(color, numbers.Integral | None) or not isinstance(
                key, numbers.Integral
            ):
                raise InvalidArgumentError(f"color and key must be integers: {color!r}, {key!r}")
            return opening.Wish(color, key, self._group.timeout, self._may_share_memory, {})

        return self._split("split", wish)

    def _split(self, kind: str, wish: Callable[[], opening.Wish]) -> ParallelDevice | None:
        group = self._context.blocking(kind, lambda call: opening.split(call, wish))
        if group is None:
            return None
        part = object.__new__(ParallelDevice)
        part._switches, part._may_share_memory = self._switches, self._may_share_memory
        part._open(group, self._context.options, self._roster.tasks)
        part._context.placement, part._context.parent = self._context.placement, self._context
        self._context.children.append(part._context)
        return part

    def sync(self) -> None:
        """Waits for this thread's executor, and raises a failure that it holds."""
        self._context.check_open()
        self._context.thread.queue.sync()

    def close(self) -> None:
        """Waits for pending ops, and raises an error that nobody has collected."""
        self._context.end(None)

    # Cluster

    @property
    def name(self) -> str:
        """This rank's, like /job:worker/replica:0/task:0/device:CPU:0. It never changes."""
        return str(self._roster.own)

    @property
    def names(self) -> list[str]:
        """Every rank's name, in rank order."""
        return list(map(str, self._roster.in_rank_order()))

    def rank_of(self, name: str) -> int:
        return rank_named(name, self._roster.in_rank_order())

    def job(self, name: str | None = None) -> ParallelDevice | None:
        """A device of that job's ranks, and None on the others. Collective.

        Without a name, each rank gets the device of its own job.
        """

        def wish() -> opening.Wish:
            color, timeout = self._roster.color_in(name), self._group.timeout
            return opening.Wish(color, 0, timeout, self._may_share_memory, {"job": name})

        return self._split("job", wish)

    def peer_health(self, rank: int | str) -> Status:
        """OK, or UNAVAILABLE for a rank that has died or left. It waits for nobody."""
        return self._roster.health(rank)

    def peer_states(self) -> list[Status]:
        """`peer_health` of every rank."""
        return self._roster.states()

    # Tensors

    def tensor(self, local: Any, dtype: Any = None) -> Any:
        """A copy of each rank's own value, or a nest of such."""
        return self._context.convey(packing.TENSOR, local, dtype=dtype)

    def mirror(self, value: Any) -> Any:
        """Rank 0's value on each rank. Collective."""
        return self._context.convey(packing.MIRROR, value)

    def shard(self, value: Any) -> Any:
        """Each rank's slice of axis 0, cut as `np.array_split` does, of a value that all hold."""
        return self._context.convey(packing.SHARD, value)

    def pack(self, values: list[Any]) -> Any:
        """`values[r]` on rank r."""
        return self._context.convey(packing.PACK, values)

    def unpack(self, tensor: Any) -> list[Any]:
        """Every component, in rank order. Collective."""
        parts: list[Any] = self._context.convey(packing.UNPACK, tensor)
        return parts

    # Ops

    def execute(
        self, op: str, /, *inputs: Any, cancellation: CancellationToken | None = None, **attrs: Any
    ) -> Any:
        """Runs an op on every rank. If it fails on any, it fails on all."""
        return self._context.execute(op, inputs, attrs, token=cancellation)

    def start_execute(
        self, op: str, /, *inputs: Any, cancellation: CancellationToken | None = None, **attrs: Any
    ) -> PendingOp:
        """Starts `execute` on the executor's thread. The op sees its inputs as they are now."""
        pending: PendingOp = self._context.execute(
            op, inputs, attrs, start=True, token=cancellation
        )
        return pending

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function(device, *args, **kwargs)` on each rank, with components for tensors.

        What it returns stays on that rank, behind tensors that `unpack` and `run` accept.
        """
        return self._context.convey(calls.RUN, (args, kwargs), function=function)

    def executor_scope(self, executor: Executor) -> contextlib.AbstractContextManager[None]:
        """Has this thread's ops go to another executor, for the length of a `with` block."""
        return self._context.using(executor)

    def run_options(self, options: Any) -> contextlib.AbstractContextManager[None]:
        """Applies RunOptions to this thread's ops, for the length of a `with` block."""
        return self._context.run_scopes.using(options)

    @property
    def placement(self) -> Placement:
        """The policy for inputs that are not this device's tensors."""
        return self._context.placement

    @placement.setter
    def placement(self, policy: Placement) -> None:
        self._context.placement = settings.checked_placement(policy)

    @contextlib.contextmanager
    def placement_scope(self, policy: Placement) -> Iterator[None]:
        """Overrides the policy for this thread, for the length of a `with` block."""
        thread = self._context.thread
        outer, thread.placement = thread.placement, settings.checked_placement(policy)
        try:
            yield
        finally:
            thread.placement = outer

    def start_step(self) -> int:
        """Opens a step scope, and gives its id. Scopes nest, under the outermost's id."""
        self._group.check_open()
        return self._context.steps.start()

    def end_step(self) -> None:
        """The outermost end waits for pending ops, then frees the step's resources."""
        self._group.check_open()
        self._context.steps.end(self._context.drain)

    def cache_stats(self) -> CacheStats:
        self._context.check_open()
        names = [key[0].name for key in list(self._context.kernels)]
        for function, traces in list(self._context.traces.items()):
            names += [function.name] * len(traces)
        return CacheStats(len(names), dict(Counter(names)), self._context.count_exchanges())

    def clear_caches(self) -> None:
        self._context.drain()
        self._context.kernels.clear()
        self._context.traces.clear()

    # Plugins

    @property
    def device_type(self) -> str:
        return self._context.options.device_type

    def load_library(self, source: Any) -> Library:
        """`paradev.load_library` on every rank or on none. Collective."""
        return agreeing.load_library(self._context.blocking, source)

    def check_registries(self) -> None:
        """Raises if the ranks' ops, kernels or device types differ, and shows how. Collective."""
        agreeing.check_registries(self._context.blocking)

    # Failure

    def abort_collectives(self, code: Code, message: str) -> None:
        """Fails the running and later collectives on every rank. Any thread may call it."""
        self._group.check_open()
        self._group.failures.abort(abort_status(code, message), [self.rank])

    def reset_collectives(self, *, timeout: float | None = None) -> None:
        """Makes an aborted device usable again. Collective."""
        limit = self._group.timeout if timeout is None else checked_timeout(timeout)
        self._context.drain()
        self._group.failures.reset(limit)

    def agree(self, flag: bool) -> bool:
        """Whether every surviving rank passed True. All get the same answer, whoever dies."""
        refuse_in_trace("agree")
        return self._membership.agree(flag)

    def shrink(self) -> list[int]:
        """Drops the ranks that are lost, renumbers the rest and ends an abort. Collective.

        Gives the lost members. A rank that does not come within the deadline is evicted.
        """
        refuse_in_trace("shrink")
        return self._membership.shrink()

    def steps(
        self,
        state: State,
        count: int | None = None,
        *,
        min_ranks: int | None = None,
        max_retries: int = 5,
    ) -> Iterator[Step]:
        """Yields steps until `count` have committed, again after each one that lost a rank.

        It begins by giving every rank the state of the newest checkpoint, or else of rank 0.
        """
        self._group.check_open()
        if not isinstance(state, State):
            raise InvalidArgumentError(f"steps takes a paradev.State, not {type(state).__name__}")
        retries = checked_count(max_retries, "max_retries", 0)
        loop = Loop(self._context, _membership_of, self._spares, state._store, retries)
        return loop.run(
            None if count is None else checked_count(count, "count", 0),
            None if min_ranks is None else checked_count(min_ranks, "min_ranks", 1),
        )


def join_cluster(
    server_def: Any, comm: Any = None, *, timeout: float = 60.0, retries: int = 0, **options: Any
) -> ParallelDevice:
    """Opens a device with this config, waiting `timeout` seconds in each attempt for all to come.

    `options` go to `ParallelDevice`.
    """

    def open_device(terms: Terms) -> ParallelDevice:
        return ParallelDevice(comm, config=terms, **options)

    return joining.join(open_device, server_def, comm, timeout, retries)


def abort_status(code: Code, message: str) -> Status:
    if not isinstance(code, int) or code not in list(Code)[1:]:
        raise InvalidArgumentError(f"an abort needs a paradev.Code other than OK, not {code!r}")
    return Status(Code(code), clipped(str(message)))


def _membership_of(context: Context) -> Membership:
    device: ParallelDevice = context.device
    return device._membership
