"""The backend of a device that a controller drives."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from paradev.collectives.call import checked_rank, checked_timeout
from paradev.collectives.pairs import is_nobody
from paradev.config import layout
from paradev.controller import protocol
from paradev.controller.client import maps, outs, pairs, transfers
from paradev.controller.client.context import ControllerContext
from paradev.controller.client.session import Session
from paradev.controller.protocol import ALWAYS, NUMBERED, Greeting
from paradev.core.backend import Backend, PerRank
from paradev.core.dispatch import refuse_in_trace
from paradev.core.pending import PendingOp
from paradev.diagnostics.flight import Onlooker
from paradev.ops.plugins import libraries
from paradev.parallel_device import ParallelDevice
from paradev.status import Code, InvalidArgumentError, Status
from paradev.transport.exit_hook import is_failure


def open_device(
    session: Session, members: list[int], greeting: Greeting, on_close: Callable[[], object]
) -> ParallelDevice:
    """Makes the first device of a session. Closing it calls `on_close`, to stop the workers."""
    session.onlooker = Onlooker(greeting.pids)
    number = next(session.device_numbers)
    return ParallelDevice._over(ControllerBackend(session, number, members, greeting, on_close))


class ControllerBackend:
    """The `Backend` of a controller. It owns the context, and the device's parts.

    Most methods have each worker call the same method of its own device. Any thread may call them.
    Collective ones go to the lane that has the turn, and closing takes the session's lock.
    """

    def __init__(
        self,
        session: Session,
        number: int,
        members: list[int],
        greeting: Greeting,
        on_close: Callable[[], object] = lambda: None,
    ) -> None:
        self.context = ControllerContext(session, number, members, greeting, transfers.PACKERS)
        self._session, self._workers = session, self.context.workers
        self._greeting, self._on_close = greeting, on_close
        self._parts: list[ControllerBackend] = []

    def __repr__(self) -> str:
        state = ", closed" if self._workers.is_closed else ""
        return f"<ParallelDevice: controller of {self.context.size} ranks{state}>"

    def tasks(self) -> list[layout.TaskId]:
        return [self._greeting.tasks[member] for member in self._workers.members]

    def peer_states(self) -> list[Status]:
        self._workers.check_open()
        self._session.connection.nap(0)
        self._session.connection.poll()
        return [
            Status(Code.UNAVAILABLE, f"rank {rank} ({self._greeting.tasks[member]}) died")
            if member in self._session.dead
            else Status()
            for rank, member in enumerate(self._workers.members)
        ]

    def split(self, color: PerRank, key: PerRank) -> Backend | dict[int, Backend] | None:
        parts = self._split(color, key)
        return (
            next(iter(parts.values()), None)
            if isinstance(color, numbers.Integral | None)
            else parts
        )

    def job(self, name: str | None) -> Backend | dict[str, Backend]:
        jobs = [task.job for task in self.tasks()]
        if name is not None:
            layout.checked_job(name, self.tasks())
        parts = self._split([jobs.index(job) if name in (None, job) else None for job in jobs], 0)
        found = {jobs[first]: part for first, part in parts.items()}
        return found if name is None else found[name]

    def _split(self, color: PerRank, key: PerRank) -> dict[int, Backend]:
        session, workers = self._session, self._workers
        colors, keys = self._per_rank(color, "color"), self._per_rank(key, "key")
        if None in keys or not all(isinstance(c, numbers.Integral | None) for c in colors + keys):
            raise InvalidArgumentError(f"color and key must be integers: {color!r}, {key!r}")
        devices = {c: next(session.device_numbers) for c in dict.fromkeys(colors)}
        wishes = [  # Workers may lack the user's own kinds of integer.
            (None if c is None else int(c), int(k), devices[c])
            for c, k in zip(colors, keys, strict=True)
        ]
        workers.drain()
        found = self._on_all("split", "split", dict(zip(workers.members, wishes, strict=True)))
        parts = {
            color: ControllerBackend(session, devices[color], members, self._greeting)
            for color, members in dict(zip(colors, found, strict=True)).items()
            if color is not None
        }
        for part in parts.values():
            part.context.placement = self.context.placement
        self._parts = [p for p in (*self._parts, *parts.values()) if not p._workers.closed_because]
        return {**parts}

    def end(self, ending: BaseException | None) -> None:
        if self._workers.is_closed:
            return
        context = self.context
        with contextlib.ExitStack() as stack:  # runs last to first, whatever raises
            stack.callback(self._on_close)
            stack.callback(self._close_lanes)
            for part in self._parts:
                stack.push(functools.partial(part._end_with_parent, ending))
            if not is_failure(ending):
                for lane in self._workers.lanes:
                    lane.wait_for(lane.serial, outlasts_deaths=True)
                for lane, serial in list(context.borrowers.items()):
                    if not lane.workers.closed_because:
                        lane.wait_for(serial, outlasts_deaths=True)
                for queue in (context.own_queue, *context.queues.values()):
                    stack.callback(queue.raise_uncollected)

    def _end_with_parent(
        self, ending: BaseException | None, kind: object, error: object, trace: object
    ) -> None:
        """Ends a part. Ctrl-C while the parent closes ends all of the waiting."""
        self.end(error if isinstance(error, KeyboardInterrupt) else ending)

    def _close_lanes(self) -> None:
        context, workers = self.context, self._workers
        with self._session.lock:
            if workers.closed_because:  # by another thread
                return
            for lane in workers.lanes:
                lane.abandon()
            if workers.number:  # The first device closes when its workers stop.
                workers.lanes[0].request("close", "close", (), ALWAYS)
            workers.closed_because = "the device is closed"
            context.clear_caches()
            context.borrowers.clear()
            for queue in context.queues.values():
                queue.leave_executor()
            for lane in workers.lanes:
                lane.close()

    def sync(self) -> None:
        self.context.thread.queue.sync()

    def executor_scope(self, executor: object) -> AbstractContextManager[None]:
        return self.context.using(executor)

    @contextlib.contextmanager
    def run_options(self, options: object) -> Iterator[None]:
        lane = self.context.thread.queue.lane()
        with self.context.run_scopes.using(options):
            found = self.context.run_scopes.current
            limit = round(1e3 * (found.timeout or 0))
            text = f"trace_level: {found.trace_level} timeout_in_ms: {limit}"
            lane.enqueue("run_options", "enter_options", (text,), ALWAYS)
            try:
                yield
            finally:
                lane.enqueue("run_options", "exit_options", (), ALWAYS)

    def start_step(self) -> int:
        self._workers.drain()
        return int(self._call("start_step")[0])

    def end_step(self) -> None:
        self._workers.drain()
        self._call("end_step")

    def clear_caches(self) -> None:
        self._workers.drain()
        self.context.clear_caches()
        self._call("clear_caches")

    def load_library(self, source: object) -> libraries.Library:
        with libraries.tentatively(source) as library:
            self._on_all("load_library", "method", "load_library", (library.name,), {})
            return library

    def check_registries(self) -> None:
        self._on_all("check_registries", "method", "check_registries", (), {})

    def map(
        self, function: Callable[[Any], object], items: Iterable[object] | None, retries: int
    ) -> list[Any]:
        refuse_in_trace("map")
        before = self._workers.members
        try:
            return maps.run(self.context, function, items, retries)
        finally:
            self._drop_from_parts(set(before) - set(self._workers.members))

    def _drop_from_parts(self, lost: set[int]) -> None:
        """Follows the ranks, which have shrunk the parts along with this device."""
        for part in self._parts:
            if survivors := [member for member in part._workers.members if member not in lost]:
                part._workers.lose_members(survivors)
            part._drop_from_parts(lost)

    def send(self, x: object, dest: PerRank, name: str | None, timeout: float | None) -> None:
        self._pair("send", (x,), {"dest": dest}, None, name, timeout)

    def recv(self, source: PerRank, out: object, name: str | None, timeout: float | None) -> object:
        return self._pair("recv", (), {"source": source}, out, name, timeout)

    def send_recv(
        self,
        x: object,
        dest: PerRank,
        source: PerRank,
        out: object,
        name: str | None,
        timeout: float | None,
    ) -> object:
        return self._pair("send_recv", (x,), {"dest": dest, "source": source}, out, name, timeout)

    def recv_any(self, name: str | None, timeout: float | None) -> Any:
        return self._pair("recv_any", (), {}, None, name, timeout)

    def start_send(
        self, x: object, dest: PerRank, name: str | None, timeout: float | None
    ) -> PendingOp:
        return self._start_pair("send", (x,), {"dest": dest}, None, name, timeout)

    def start_recv(
        self, source: PerRank, out: object, name: str | None, timeout: float | None
    ) -> PendingOp:
        return self._start_pair("recv", (), {"source": source}, out, name, timeout)

    def start_send_recv(
        self,
        x: object,
        dest: PerRank,
        source: PerRank,
        out: object,
        name: str | None,
        timeout: float | None,
    ) -> PendingOp:
        peers = {"dest": dest, "source": source}
        return self._start_pair("send_recv", (x,), peers, out, name, timeout)

    def start_recv_any(self, name: str | None, timeout: float | None) -> PendingOp:
        return self._start_pair("recv_any", (), {}, None, name, timeout)

    def _pair(self, *arguments: Any) -> object:
        """A failed `run` drops messages, and one that does not fit `out` has to stay."""
        call, out = self._pair_call(*arguments)
        if out is None:
            return pairs.make(self.context, call)
        return pairs.RemotePair(self.context, call, out).join()

    def _start_pair(self, method: str, *arguments: Any) -> PendingOp:
        try:
            return pairs.RemotePair(self.context, *self._pair_call(method, *arguments))
        except InvalidArgumentError as error:
            return self.context.refused(method, error)

    def _pair_call(
        self,
        method: str,
        args: tuple[object, ...],
        peers: dict[str, PerRank],
        out: object,
        name: str | None,
        timeout: float | None,
    ) -> tuple[pairs.PairCall, list[Any] | None]:
        """Checks all that can be here, where a refusal disturbs no message."""
        refuse_in_trace(method)
        if not isinstance(name, str | None):
            raise InvalidArgumentError(f"name must be a string, not {name!r}")
        options = {"name": name, "timeout": None if timeout is None else checked_timeout(timeout)}
        each: dict[str, Sequence[object]] = {k: self._peers(v, k) for k, v in peers.items()}
        if out is not None:
            out = outs.one_for_each(out, self.context.size, method)
            each["out"] = [
                None if source is None else outs.blanks_like(item)
                for source, item in zip(each["source"], out, strict=True)
            ]
        return pairs.PairCall(method, args, each, options), out

    def count_exchanges(self) -> int:
        return sum(stats.pending_exchanges for stats in self._call("cache_stats"))

    def abort_collectives(self, status: Status) -> None:
        self.context.is_aborted = True
        self._session.tell(self._workers.members, protocol.ABORT, self._workers.number, status)

    def reset_collectives(self, timeout: float | None) -> None:
        self._recover("reset_collectives", timeout=timeout)

    def shrink(self) -> list[int]:
        lost: list[int] = self._recover("shrink")
        return lost

    def _recover(self, name: str, **kwargs: object) -> Any:
        """Calls a method that ends an abort, and reopens the lanes that the abort had failed."""
        self._workers.check_open()
        try:
            found = self._on_all(name, "method", name, (), kwargs)
        finally:
            for lane in self._workers.lanes:
                if any(failure.is_lasting for failure in lane.stretch.failures.values()):
                    lane.reopen()
        self.context.is_aborted = False
        for queue in (self.context.own_queue, *self.context.queues.values()):
            queue.forget_calls()
        return found[0]

    def _call(self, name: str) -> list[Any]:
        """Calls a method of each rank's own device that waits for no peer."""
        lane = self.context.thread.queue.lane()
        return lane.request(name, "method", (name, (), {}), ALWAYS).results()

    def _on_all(self, what: str, handler: str, *arguments: object) -> list[Any]:
        """Has the workers do collective work, whose deadline they keep themselves."""
        refuse_in_trace(what)
        self._workers.check_open()
        request = self.context.turns.follow(
            lambda lane: lane.request(what, handler, arguments, NUMBERED | ALWAYS)
        )
        lane = request.stretch.lane
        lane.patience = max(lane.patience, 3 * self._workers.timeout())
        return request.results(outlasts_deaths=True)

    def _per_rank(self, value: object, name: str) -> list[Any]:
        size = self.context.size
        if isinstance(value, numbers.Integral | None):
            return [value] * size
        if not isinstance(value, Iterable) or len(items := list(value)) != size:
            raise InvalidArgumentError(
                f"{name} must be an integer or a list of {size}, one per rank, not {value!r}"
            )
        return items

    def _peers(self, peers: object, name: str) -> Sequence[int | None]:
        if isinstance(peers, numbers.Integral):
            raise InvalidArgumentError(
                f"from a controller, {name} is a list with a rank or None for each of the "
                f"{self.context.size} ranks, not {peers}"
            )
        size, found = self.context.size, self._per_rank(peers, name)
        return [None if is_nobody(peer) else checked_rank(peer, size, name) for peer in found]
