"""The device as users call it. Its ops go to its context, and all else to its backend.

The two are a rank's (`executor/`) or a controller's (`controller/client/`).
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Self, TypeVar, cast, overload

from numpy.typing import DTypeLike

from paradev.cluster import joining
from paradev.cluster.device_config import DeviceConfig
from paradev.collectives import opening
from paradev.collectives.call import checked_rank, checked_timeout
from paradev.config import settings
from paradev.config.layout import rank_named
from paradev.config.settings import ExecutorSettings, Placement
from paradev.core.backend import Backend, Driver, PerRank
from paradev.core.dispatch import refuse_in_trace
from paradev.core.pending import CancellationToken, PendingOp
from paradev.core.tensor import ParallelTensor
from paradev.executor import packing
from paradev.executor.backend import RankBackend
from paradev.executor.op_queue import Executor
from paradev.methods.base import refuse
from paradev.methods.collectives import CollectiveMethods
from paradev.methods.pairs import PairMethods
from paradev.ops.plugins.libraries import Library
from paradev.recovery import loop, mapping
from paradev.recovery.spares import Spares
from paradev.recovery.state import State
from paradev.recovery.step import Step
from paradev.status import Code, InvalidArgumentError, Status, clipped
from paradev.values.arrays import Array

T = TypeVar("T")
R = TypeVar("R")
_Plain = Array | complex | ParallelTensor
"""What becomes one tensor. Anything else may be a nest."""


@dataclass(frozen=True)
class CacheStats:
    """What `device.cache_stats()` gives."""

    kernels: int
    """One for each combination of op, attribute names and input dtypes that has been used."""
    kernels_per_function: dict[str, int]
    """The same, by the name of the op. A traced function has one for each of its graphs."""
    pending_exchanges: int
    """Messages that have arrived at this rank and not been received."""


class ParallelDevice(CollectiveMethods, PairMethods):
    """A device with one component on each rank. Under plain `python` it has one.

    ```python
    with paradev.ParallelDevice() as device:
        x = device.shard(np.arange(12.0).reshape(6, 2))
        assert device.all_reduce(x.sum()).item() == 66
    ```

    Opening it is collective, and a bad argument on one rank raises on all.

    - `comm` is an mpi4py communicator, by default the world. It stays free for your own calls.
    - `streaming`, `is_async` and `in_flight_limit` are the switches of the device's `Executor`.
    - `timeout` is the deadline of every wait for a peer, in seconds. `math.inf` is none.
    - `transport="mpi"` turns shared memory off. Ranks must agree on it, and on `streaming`.
    - `config` is a `ConfigProto` or a `ServerDef`, as a message, bytes, text or a path.
    - `device_type` names a plugin's, such as `"TORCH"`. By default it is the config's, or `"CPU"`.

    Every rank makes the same collectives in the same order. Each takes an array, a scalar, a tensor
    or a nest of them, and gives the same kind of value in new memory. It cuts axis 0 as
    `np.array_split` does. Its `name` shows in errors and must match across ranks, and its `timeout`
    replaces the device's. With `wait=False` it gives a `PendingOp` at once, whose `join` gives the
    result. Leave its input and its `out` alone until then.

    `spawn` and `control` give a device that one process drives. That process is no rank, so its
    collectives take tensors only, and the members that need a rank raise. Use those inside `run`.
    """

    _spares: Spares
    """Only a rank has them."""

    def __init__(
        self,
        comm: object = None,
        *,
        streaming: bool = True,
        is_async: bool = False,
        in_flight_limit: int = 0,
        timeout: float = settings.DEFAULT_TIMEOUT,
        transport: str = "auto",
        config: object = None,
        device_type: str | None = None,
    ) -> None:
        settled = config if isinstance(config, DeviceConfig) else DeviceConfig(config, timeout)

        def switches() -> ExecutorSettings:
            asked = ExecutorSettings(streaming, is_async, in_flight_limit)
            return asked if settled.allows_streaming else replace(asked, streaming=False)

        def wish() -> opening.Wish:
            """Checks the arguments inside the opening, so that a bad one raises on every rank."""
            agreed = {"streaming": bool(switches().streaming), "transport": transport}
            may_share_memory = settings.may_share_memory(transport)
            settled.choose_device_type(device_type)
            agreed |= settled.agreed()
            limit = checked_timeout(settled.timeout)
            return opening.Wish(0, 0, limit, may_share_memory, agreed, settled.confer)

        group, spare_count = opening.open_group(comm, settled.patience, wish)
        tasks, shares = (
            settled.take_effect(group, spare_count),
            settings.may_share_memory(transport),
        )
        self._attach(RankBackend(group, switches(), settled.options, tasks, shares), spare_count)

    @staticmethod
    def _over(backend: Backend) -> ParallelDevice:
        """Makes the device of a backend that is open already."""
        device = object.__new__(ParallelDevice)
        device._attach(backend)
        return device

    def _attach(self, backend: Backend, spare_count: int = 0) -> None:
        self._backend, self._context = backend, backend.context
        self._context.device = self
        self._local = local = backend if isinstance(backend, RankBackend) else None
        self._express = local.group.express if local else None
        self._post = local.context.pairs.post if local else None
        if local:
            self._group = local.group
            self._spares = Spares(
                local.group, local.context.wrap, local.context.membership, spare_count
            )
            if self._spares.is_spare:
                self._spares.sleep_until_steps_begin()

    def __enter__(self) -> Self:
        self._context.check_open()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._backend.end(error)

    def __repr__(self) -> str:
        return repr(self._backend)

    def sync(self) -> None:
        """Waits for this thread's executor, and raises a failure that it holds.

        After a failure in an async queue, every op fails with it until this call has raised it.
        """
        self._backend.sync()

    def close(self) -> None:
        """Waits for pending ops, and raises an error that nobody has collected.

        The end of a `with` block, or of the script, does the same. After an exception they cancel
        pending ops instead. A closed device and its tensors raise `FailedPreconditionError`.
        """
        self._backend.end(None)

    # Ranks

    @property
    def rank(self) -> int:
        """This process's place in the device, from 0. A shrink may change it."""
        return self._group.view.rank if self._local else refuse("rank")

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._context.size

    @property
    def member(self) -> int:
        """This process's rank at launch, which no split or shrink changes."""
        hub = (self._local or refuse("member")).group.hub
        return hub.peers[hub.own].member

    @property
    def name(self) -> str:
        """This rank's name, like `/job:worker/replica:0/task:0/device:CPU:0`. It never changes."""
        return str((self._local or refuse("name")).own_task)

    @property
    def names(self) -> list[str]:
        """Every rank's name, in rank order."""
        return list(map(str, self._backend.tasks()))

    def rank_of(self, name: str) -> int:
        """Gives the rank with a name such as `"/job:worker/task:0"`, or raises `NotFoundError`."""
        return rank_named(name, self._backend.tasks())

    @overload
    def split(self, color: int, key: PerRank = 0) -> ParallelDevice: ...
    @overload
    def split(self, color: None, key: PerRank = 0) -> None: ...
    @overload
    def split(self, color: Sequence[int | None], key: PerRank = 0) -> dict[int, ParallelDevice]: ...
    def split(self, color: PerRank, key: PerRank = 0) -> object:
        """Gives a device of the ranks that pass the same color, ordered by key and then by rank.

        It is collective. A color of None gives None. The part has this device's settings, and
        closes with it. A controller may pass a list with an item for each rank, and then gets a
        dict of the devices by color.

        ```python
        half = device.split(device.rank % 2)
        assert half.rank == device.rank // 2
        ```
        """
        return _devices_over(self._backend.split(color, key))

    @overload
    def job(self, name: str) -> ParallelDevice | None: ...
    @overload
    def job(self, name: None = None) -> ParallelDevice: ...
    def job(self, name: str | None = None) -> object:
        """Gives a device of that job's ranks, and None on the others. It is collective.

        Without a name, each rank gets the device of its own job, and a controller a dict by job.
        """
        return _devices_over(self._backend.job(name))

    def peer_health(self, rank: int | str) -> Status:
        """Gives `UNAVAILABLE` if the rank of that number or name has died or left, and else `OK`.

        It waits for nobody. Silence proves nothing, so a rank that is busy or cut off is `OK`.
        """
        found = self.rank_of(rank) if isinstance(rank, str) else rank
        return self.peer_states()[checked_rank(found, self.size, "the peer")]

    def peer_states(self) -> list[Status]:
        """Gives `peer_health` of every rank."""
        return self._backend.peer_states()

    # Tensors

    @overload
    def tensor(
        self, local: _Plain | list[float], dtype: DTypeLike | None = None
    ) -> ParallelTensor: ...
    @overload
    def tensor(self, local: object, dtype: DTypeLike | None = None) -> Any: ...
    def tensor(self, local: object, dtype: DTypeLike | None = None) -> object:
        """Makes a tensor of a copy of each rank's own value. A controller's goes to every rank.

        The value is an array, a scalar, a list of numbers or a torch tensor. A nest of dicts, lists
        and tuples gives a nest of tensors, as it does in `mirror`, `shard` and `pack`.

        ```python
        assert device.tensor(device.rank, np.float32).item() == device.rank
        ```
        """
        return self._context.convey(packing.TENSOR, local, dtype=dtype)

    @overload
    def mirror(self, value: _Plain | list[float]) -> ParallelTensor: ...
    @overload
    def mirror(self, value: object) -> Any: ...
    def mirror(self, value: object) -> object:
        """Makes a tensor with rank 0's value on each rank. It is collective.

        ```python
        weights = device.mirror(np.random.default_rng().normal(size=3))
        ```
        """
        return self._context.convey(packing.MIRROR, value)

    @overload
    def shard(self, value: _Plain | list[float]) -> ParallelTensor: ...
    @overload
    def shard(self, value: object) -> Any: ...
    def shard(self, value: object) -> object:
        """Makes a tensor with each rank's slice of axis 0, from a value that all ranks hold.

        ```python
        assert device.shard(np.ones((2 * device.size, 3))).shape == (2, 3)
        ```
        """
        return self._context.convey(packing.SHARD, value)

    @overload
    def pack(self, values: Sequence[_Plain]) -> ParallelTensor: ...
    @overload
    def pack(self, values: Sequence[object]) -> Any: ...
    def pack(self, values: Sequence[object]) -> object:
        """Makes a tensor with `values[r]` on rank r. The values must have one dtype.

        ```python
        assert device.pack([10 * r for r in range(device.size)]).item() == 10 * device.rank
        ```
        """
        return self._context.convey(packing.PACK, values)

    def unpack(self, tensor: object) -> list[Any]:
        """Gives every component of a tensor, or of a nest of them, in rank order. It is collective.

        ```python
        assert device.unpack(device.tensor(device.rank)) == list(range(device.size))
        ```
        """
        parts: list[object] = self._context.convey(packing.UNPACK, tensor)
        return parts

    # Ops

    def execute(
        self,
        op: str,
        /,
        *inputs: object,
        cancellation: CancellationToken | None = None,
        **attrs: object,
    ) -> Any:
        """Runs an op by its name. Every rank must call it, and if it fails on any, it fails on all.

        ```python
        assert device.execute("add", device.tensor(1), 2).item() == 3
        ```
        """
        return self._context.execute(op, inputs, attrs, token=cancellation)

    def start_execute(
        self,
        op: str,
        /,
        *inputs: object,
        cancellation: CancellationToken | None = None,
        **attrs: object,
    ) -> PendingOp:
        """Starts `execute` on the executor's thread. See `PendingOp` for an example.

        The op sees its inputs, its attributes and `np.errstate` as they are at this call.
        """
        pending: PendingOp = self._context.execute(
            op, inputs, attrs, start=True, token=cancellation
        )
        return pending

    def run(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
        """Calls `function(device, *args, **kwargs)` on each rank, with components for tensors.

        What it returns stays on that rank, behind tensors that `unpack` and `run` accept.

        ```python
        labels = device.run(lambda own: f"rank {own.rank}")
        assert device.unpack(labels)[0] == "rank 0"
        ```
        """
        return self._context.convey(packing.RUN, (args, kwargs), function=function)

    def map(
        self, function: Callable[[T], R], items: Iterable[T] | None, *, retries: int = 2
    ) -> list[R]:
        """Gives `function(item)` for each of rank 0's items, in order. It is collective.

        Each item runs on a rank that is free. The function makes no collectives, and its exception
        is raised on every rank. When a rank is lost, the device shrinks as in `steps` and the work
        that went with it is done again. An item that has cost a rank runs at most `retries` more
        times. The device's timeout must exceed the longest item.

        ```python
        assert device.map(lambda n: n * n, range(5)) == [0, 1, 4, 9, 16]
        ```
        """
        if not self._local:
            return cast(Driver, self._backend).map(function, items, retries)
        return mapping.run(self._local.context, self._spares, function, items, retries)

    def executor_scope(self, executor: Executor) -> AbstractContextManager[None]:
        """Sends this thread's ops to another `Executor`, for the length of a `with` block.

        On a rank the thread's ops run out at both ends, so that collectives keep their order.
        """
        return self._backend.executor_scope(executor)

    def run_options(self, options: object) -> AbstractContextManager[None]:
        """Applies `RunOptions` to this thread's ops, for the length of a `with` block.

        ```python
        with device.run_options("timeout_in_ms: 30000"):
            device.barrier()
        ```
        """
        return self._backend.run_options(options)

    @property
    def placement(self) -> Placement:
        """The policy of all threads for inputs that are not this device's tensors."""
        return self._context.placement

    @placement.setter
    def placement(self, policy: Placement) -> None:
        self._context.placement = settings.checked_placement(policy)

    @contextlib.contextmanager
    def placement_scope(self, policy: Placement) -> Iterator[None]:
        """Overrides `placement` for this thread, for the length of a `with` block."""
        thread = self._context.thread
        outer, thread.placement = thread.placement, settings.checked_placement(policy)
        try:
            yield
        finally:
            thread.placement = outer

    def start_step(self) -> int:
        """Opens a step scope, and gives the id that kernels see as `context.step_id`.

        Scopes nest, under the id of the outermost.
        """
        return self._backend.start_step()

    def end_step(self) -> None:
        """Ends a step scope. The outermost waits for all executors, and frees the step's resources.

        An end without a start raises `FailedPreconditionError`.
        """
        self._backend.end_step()

    def cache_stats(self) -> CacheStats:
        """Counts the cached kernels and graphs, and the messages that wait to be received."""
        self._context.check_open()
        names = [key[0].name for key in list(self._context.kernels)]
        for function, traces in list(self._context.traces.items()):
            names += [function.name] * len(traces)
        return CacheStats(len(names), dict(Counter(names)), self._backend.count_exchanges())

    def clear_caches(self) -> None:
        """Waits for all executors, and then drops the cached kernels and graphs."""
        self._backend.clear_caches()

    # Plugins

    @property
    def device_type(self) -> str:
        """Where values lie and kernels run: `"CPU"`, or a plugin's type."""
        return self._context.options.device_type

    def load_library(self, source: object) -> Library:
        """Does `paradev.load_library` on every rank or on none. It is collective."""
        return self._backend.load_library(source)

    def check_registries(self) -> None:
        """Raises if the ranks' ops, kernels or device types differ. It is collective."""
        self._backend.check_registries()

    # Failure

    def abort_collectives(self, code: Code, message: str) -> None:
        """Fails the running and later collectives on every rank. Any thread may call it.

        ```python
        device.abort_collectives(paradev.Code.DATA_LOSS, "bad shard")
        try:
            device.barrier()
        except paradev.DataLossError:
            device.reset_collectives()
        ```
        """
        self._context.check_open()
        if not isinstance(code, int) or code not in list(Code)[1:]:
            raise InvalidArgumentError(f"an abort needs a paradev.Code other than OK, not {code!r}")
        self._backend.abort_collectives(Status(Code(code), clipped(str(message))))

    def reset_collectives(self, *, timeout: float | None = None) -> None:
        """Makes an aborted device usable again, and drops messages under way. It is collective."""
        self._backend.reset_collectives(None if timeout is None else checked_timeout(timeout))

    def agree(self, flag: bool) -> bool:
        """Tells whether every surviving rank passed True. All get the same answer, whoever dies."""
        local = self._local or refuse("agree")
        refuse_in_trace("agree")
        return local.context.membership.agree(flag)

    def shrink(self) -> list[int]:
        """Drops the ranks that are lost, renumbers the rest and ends an abort. It is collective.

        It gives the lost members. A rank that does not come within the deadline is evicted.

        ```python
        try:
            device.barrier()
        except paradev.UnavailableError:
            print("going on without", device.shrink())
        ```
        """
        return self._backend.shrink()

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
        With fewer than `min_ranks` left it saves and raises. After `max_retries` retries in a row,
        it raises the next failure. Every rank must pass the same arguments.

        ```python
        state = paradev.State({"total": 0.0})
        for step in device.steps(state, 3):
            with step:
                state.total += device.all_reduce(1.0, "mean")
        ```
        """
        context = (self._local or refuse("steps")).context
        context.check_open()
        return loop.steps(context, self._spares, state, count, min_ranks, max_retries)


def join_cluster(
    server_def: object,
    comm: object = None,
    *,
    timeout: float = 60.0,
    retries: int = 0,
    **options: Any,
) -> ParallelDevice:
    """Opens a device with this config, waiting `timeout` seconds in each attempt for all to come.

    A late rank joins as soon as it comes. Each failed attempt is logged, and the last raises
    `DeadlineExceededError` with the missing `ranks`. `options` go to `ParallelDevice`.
    """

    def open_device(settled: DeviceConfig) -> ParallelDevice:
        return ParallelDevice(comm, config=settled, **options)

    return joining.join(open_device, server_def, comm, timeout, retries)


def _devices_over(parts: Backend | Mapping[T, Backend] | None) -> object:
    if isinstance(parts, Mapping):
        return {key: ParallelDevice._over(part) for key, part in parts.items()}
    return parts and ParallelDevice._over(parts)
