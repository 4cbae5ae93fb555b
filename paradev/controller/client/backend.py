"""The device of a controller. It differs where a method would need a rank of its own."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, NoReturn, Self

from paradev.collectives.call import checked_rank, checked_timeout
from paradev.config import layout
from paradev.controller import protocol
from paradev.controller.client import requests, running
from paradev.controller.client.context import ControllerContext
from paradev.controller.client.session import Session
from paradev.controller.protocol import ALWAYS, NUMBERED
from paradev.controller.worker.server import Greeting
from paradev.core.dispatch import refuse_in_trace
from paradev.ops.builtin.collective import ops as _OPS
from paradev.ops.plugins import libraries
from paradev.parallel_device import ParallelDevice, abort_status
from paradev.status import Code, FailedPreconditionError, InvalidArgumentError, Status
from paradev.transport import lifetime


class ControllerDevice(ParallelDevice):
    _context: ControllerContext  # type: ignore[assignment]

    def __init__(
        self,
        session: Session,
        number: int,
        members: list[int],
        greeting: Greeting,
        on_close: Callable[[], None],
    ) -> None:
        self._context = ControllerContext(self, session, number, members, *greeting[:2])
        self._context.options = greeting.options
        self._context.placement = greeting.options.placement
        self._greeting = greeting
        self._on_close = on_close
        self._parts: list[ControllerDevice] = []

    def __enter__(self) -> Self:
        self._context.check_open()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._end(error)

    def __repr__(self) -> str:
        is_closed = self._context.closed_because or self._context.session.closed_because
        return f"<ParallelDevice: controller of {self.size} ranks{', closed' if is_closed else ''}>"

    @property
    def rank(self) -> NoReturn:
        _refuse("rank")

    @property
    def member(self) -> NoReturn:
        _refuse("member")

    @property
    def size(self) -> int:
        return len(self._context.members)

    def split(self, color: Any, key: Any = 0) -> Any:
        """`color` and `key` may be lists, with an item for each rank.

        A list of colors gives a dict of the devices by color, and one color gives one device.
        """
        context, session = self._context, self._context.session
        colors, keys = self._per_rank(color, "color"), self._per_rank(key, "key")
        if None in keys or not all(isinstance(c, numbers.Integral | None) for c in colors + keys):
            raise InvalidArgumentError(f"color and key must be integers: {color!r}, {key!r}")
        devices = {c: next(session.device_numbers) for c in dict.fromkeys(colors)}
        wishes = [  # Workers may lack the user's own kinds of integer.
            (None if c is None else int(c), int(k), devices[c])
            for c, k in zip(colors, keys, strict=True)
        ]
        context.drain()
        found = self._on_all("split", "split", dict(zip(context.members, wishes, strict=True)))
        parts = {
            color: ControllerDevice(session, devices[color], members, self._greeting, lambda: None)
            for color, members in dict(zip(colors, found, strict=True)).items()
            if color is not None
        }
        for part in parts.values():
            part.placement = context.placement
        self._parts = [p for p in (*self._parts, *parts.values()) if not p._context.closed_because]
        return parts.get(color) if isinstance(color, numbers.Integral | None) else parts

    def close(self) -> None:
        self._end(None)

    @property
    def name(self) -> NoReturn:
        _refuse("name")

    @property
    def names(self) -> list[str]:
        return list(map(str, self._tasks()))

    def rank_of(self, name: str) -> int:
        return layout.rank_named(name, self._tasks())

    def job(self, name: str | None = None) -> Any:
        """A device of that job's ranks, or without a name a dict of them by job."""
        jobs = [task.job for task in self._tasks()]
        if name is not None:
            layout.checked_job(name, self._tasks())
        parts = self.split([jobs.index(job) if name in (None, job) else None for job in jobs])
        found = {jobs[first]: part for first, part in parts.items()}
        return found if name is None else found[name]

    def peer_health(self, rank: int | str) -> Status:
        found = self.rank_of(rank) if isinstance(rank, str) else rank
        return self.peer_states()[checked_rank(found, self.size, "the peer")]

    def peer_states(self) -> list[Status]:
        context = self._context
        context.check_open()
        context.session.link.nap(0)
        context.session.link.poll()
        return [
            Status(Code.UNAVAILABLE, f"rank {rank} ({task}) died")
            if context.members[rank] in context.session.dead
            else Status()
            for rank, task in enumerate(self._tasks())
        ]

    @contextlib.contextmanager
    def run_options(self, options: Any) -> Iterator[None]:
        lane = self._context.thread.queue.lane()
        with self._context.run_scopes.using(options):
            found = self._context.run_scopes.current
            limit = round(1e3 * (found.timeout or 0))
            text = f"trace_level: {found.trace_level} timeout_in_ms: {limit}"
            lane.enqueue("run_options", "enter_options", (text,), ALWAYS)
            try:
                yield
            finally:
                lane.enqueue("run_options", "exit_options", (), ALWAYS)

    def start_step(self) -> int:
        self._context.drain()
        return int(self._context.call("start_step")[0])

    def end_step(self) -> None:
        self._context.drain()
        self._context.call("end_step")

    def clear_caches(self) -> None:
        super().clear_caches()
        self._context.call("clear_caches")

    def load_library(self, source: Any) -> libraries.Library:
        with libraries.tentatively(source) as library:
            self._on_all("load_library", "method", "load_library", (library.name,), {})
            return library

    def check_registries(self) -> None:
        self._on_all("check_registries", "method", "check_registries", (), {})

    def all_reduce(
        self, x: Any, op: str = "sum", *, name: Any = None, timeout: Any = None, **attrs: Any
    ) -> Any:
        return self._context.collective(_OPS["all_reduce"], x, name, timeout, op=op, **attrs)

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        self.execute("barrier", name=name, timeout=timeout)

    def lockstep(self, items: Iterable[Any], fill: Any = None) -> Iterator[Any]:
        _refuse("lockstep")

    def steps(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("steps")

    def send(self, x: Any, dest: Any, **options: Any) -> None:
        """`dest` has a rank, or None, for each rank. So has `source` in `recv`."""
        refuse_in_trace("send")
        dests = self._peers(dest, "dest")
        running.run(self._context, ((x, dests), options), _send, "send")

    def recv(self, source: Any, *, out: Any = None, **options: Any) -> Any:
        return self.send_recv(None, dest=None, source=source, out=out, **options)

    def send_recv(self, x: Any, *, dest: Any, source: Any, out: Any = None, **options: Any) -> Any:
        refuse_in_trace("recv")
        if out is not None:
            raise InvalidArgumentError("a controller's receive makes new tensors: it takes no out=")
        args = x, self._peers(dest, "dest"), self._peers(source, "source")
        return running.run(self._context, (args, options), _send_recv, "recv")

    def abort_collectives(self, code: Code, message: str) -> None:
        context = self._context
        context.check_open()
        status, context.is_aborted = abort_status(code, message), True
        context.session.tell(context.members, protocol.ABORT, context.number, status)

    def reset_collectives(self, *, timeout: float | None = None) -> None:
        self._recover(
            "reset_collectives", timeout=None if timeout is None else checked_timeout(timeout)
        )

    def agree(self, flag: bool) -> bool:
        _refuse("agree")

    def shrink(self) -> list[int]:
        lost: list[int] = self._recover("shrink")
        return lost

    def _join_rows(self, kind: str, x: Any, parts: bool, name: Any, timeout: Any) -> Any:
        return self._context.collective(_OPS[kind], x, name, timeout, parts=parts)

    def _recover(self, name: str, **kwargs: Any) -> Any:
        """Streams that failed in a collective are of use again, and so are their lanes."""
        context = self._context
        context.check_open()
        try:
            found = self._on_all(name, "method", name, (), kwargs)
        finally:
            for lane in context.lanes:
                if any(failure.is_lasting for failure in lane.stream.failures.values()):
                    lane.reopen()
        context.is_aborted = False
        return found[0]

    def _tasks(self) -> list[layout.TaskId]:
        return [self._greeting.tasks[member] for member in self._context.members]

    def _on_all(self, what: str, deed: str, *arguments: Any) -> list[Any]:
        """For collective work whose deadline the workers keep."""
        refuse_in_trace(what)
        self._context.check_open()
        request = self._context.turns.follow(
            lambda lane: lane.request(what, deed, arguments, NUMBERED | ALWAYS)
        )
        lane = request.stream.lane
        lane.patience = max(lane.patience, 3 * self._context.timeout)
        return requests.replies(request, outlasts_deaths=True)

    def _per_rank(self, value: Any, name: str) -> list[Any]:
        if isinstance(value, numbers.Integral | None):
            return [value] * self.size
        if not isinstance(value, Iterable) or len(items := list(value)) != self.size:
            raise InvalidArgumentError(
                f"{name} must be an integer or a list of {self.size}, one per rank, not {value!r}"
            )
        return items

    def _peers(self, peers: Any, name: str) -> Sequence[int | None]:
        if isinstance(peers, numbers.Integral):
            raise InvalidArgumentError(
                f"from a controller, {name} is a list with a rank or None for each of the "
                f"{self.size} ranks, not {peers}"
            )
        return self._per_rank(peers, name)

    def _end(self, ending: BaseException | None) -> None:
        """After an exception, pending ops are cancelled and not waited for."""
        context = self._context
        if context.closed_because or context.session.closed_because:
            return
        with contextlib.ExitStack() as stack:  # runs last to first, whatever raises
            stack.callback(self._on_close)
            stack.callback(self._close_lanes)
            for part in self._parts:
                stack.push(functools.partial(part._end_with_parent, ending))
            if not lifetime.is_failure(ending):
                for lane in context.lanes:
                    lane.wait_for(lane.serial, outlasts_deaths=True)
                for lane, serial in list(context.borrowers.items()):
                    if not lane.context.closed_because:
                        lane.wait_for(serial, outlasts_deaths=True)
                for queue in (context.own_queue, *context.queues.values()):
                    stack.callback(queue.raise_uncollected)

    def _end_with_parent(self, ending: Any, kind: Any, error: Any, trace: Any) -> None:
        """Ctrl-C while the parent closes ends all of the waiting."""
        self._end(error if isinstance(error, KeyboardInterrupt) else ending)

    def _close_lanes(self) -> None:
        context = self._context
        with context.session.lock:
            if context.closed_because:  # by another thread
                return
            for lane in context.lanes:
                lane.abandon()
            if context.number:  # The first device closes when its workers stop.
                context.lanes[0].request("close", "close", (), ALWAYS)
            context.closed_because = "the device is closed"
            context.kernels.clear()
            context.traces.clear()
            context.borrowers.clear()
            for queue in context.queues.values():
                queue.leave_executor()
            for lane in context.lanes:
                lane.close()


def _send(device: ParallelDevice, x: Any, dests: Any, **options: Any) -> None:
    device.send(x, dests[device.rank], **options)


def _send_recv(device: ParallelDevice, x: Any, dests: Any, sources: Any, **options: Any) -> Any:
    return device.send_recv(x, dest=dests[device.rank], source=sources[device.rank], **options)


def _refuse(name: str) -> NoReturn:
    raise FailedPreconditionError(
        f"a controller is no rank, so its device has no {name}. Use it in a function that runs on "
        f"each rank, as in device.run(lambda device: device.{name})."
    )
