"""The device of a controller. It differs where a method would need a rank of its own."""

from __future__ import annotations

import contextlib
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, NoReturn, Self

from paradev.collectives.call import checked_timeout
from paradev.controller import protocol, requests, running
from paradev.controller.context import ControllerContext
from paradev.controller.interrupting import Shield
from paradev.controller.protocol import ALWAYS
from paradev.controller.session import Session
from paradev.ops.collective import ops as _OPS
from paradev.parallel_device import CacheStats, ParallelDevice, abort_status
from paradev.status import Code, FailedPreconditionError, InvalidArgumentError, StatusError
from paradev.transport import lifetime


class ControllerDevice(ParallelDevice):
    _context: ControllerContext  # type: ignore[assignment]

    def __init__(
        self,
        session: Session,
        number: int,
        members: list[int],
        greeting: tuple[Any, ...],
        on_close: Callable[[], None],
    ) -> None:
        switches, timeout, options, placement = greeting
        self._context = ControllerContext(self, session, number, members, switches, timeout)
        self._context.options, self._context.placement = options, placement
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
        if not all(isinstance(c, numbers.Integral | None) for c in colors):
            raise InvalidArgumentError(f"color and key must be integers: {color!r}, {key!r}")
        devices = {c: next(session.device_numbers) for c in dict.fromkeys(colors)}
        wishes = [(c, k, devices[c]) for c, k in zip(colors, keys, strict=True)]
        context.drain()
        found = self._on_all("split", "split", dict(zip(context.members, wishes, strict=True)))
        greeting = context.switches, context.default_timeout, context.options, context.placement
        parts = {
            color: ControllerDevice(session, devices[color], members, greeting, lambda: None)
            for color, members in dict(zip(colors, found, strict=True)).items()
            if color is not None
        }
        self._parts = [p for p in (*self._parts, *parts.values()) if not p._context.closed_because]
        return parts.get(color) if isinstance(color, numbers.Integral | None) else parts

    def close(self) -> None:
        self._end(None)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return running.run(self._context, function, args, kwargs)

    def start_step(self) -> int:
        self._context.drain()
        return int(self._call("start_step")[0])

    def end_step(self) -> None:
        self._context.drain()
        self._call("end_step")

    def cache_stats(self) -> CacheStats:
        waiting = sum(stats.pending_exchanges for stats in self._call("cache_stats"))
        names = [key[0].name for key in list(self._context.kernels)]
        return CacheStats(len(names), dict(Counter(names)), waiting)

    def clear_caches(self) -> None:
        super().clear_caches()
        self._call("clear_caches")

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        self._context.run_for_all(_OPS["barrier"], (), {"name": name, "timeout": timeout}, False, None)

    def lockstep(self, items: Iterable[Any], fill: Any = None) -> Iterator[Any]:
        _refuse("lockstep")

    def steps(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("steps")

    def send(self, x: Any, dest: Any, **options: Any) -> None:
        """`dest` has a rank, or None, for each rank. So has `source` in `recv`."""
        dests = self._peers(dest, "dest")
        running.run(self._context, _send, (x, dests), options, "send")

    def recv(self, source: Any, *, out: Any = None, **options: Any) -> Any:
        return self.send_recv(None, dest=None, source=source, out=out, **options)

    def send_recv(self, x: Any, *, dest: Any, source: Any, out: Any = None, **options: Any) -> Any:
        if out is not None:
            raise InvalidArgumentError("a controller's receive makes new tensors: it takes no out=")
        args = x, self._peers(dest, "dest"), self._peers(source, "source")
        return running.run(self._context, _send_recv, args, options, "recv")

    def abort_collectives(self, code: Code, message: str) -> None:
        context = self._context
        context.check_open()
        status, context.is_aborted = abort_status(code, message), True
        with Shield():
            context.session.tell(context.members, protocol.ABORT, context.number, status)

    def reset_collectives(self, *, timeout: float | None = None) -> None:
        self._recover("reset_collectives", timeout=timeout and checked_timeout(timeout))

    def agree(self, flag: bool) -> bool:
        _refuse("agree")

    def shrink(self) -> list[int]:
        lost: list[int] = self._recover("shrink")
        return lost

    def _express_all_reduce(self, *arguments: Any) -> Any:
        return NotImplemented

    def _recover(self, name: str, **kwargs: Any) -> Any:
        """Streams that failed in a collective are of use again, and so are their lanes."""
        context = self._context
        context.check_open()
        try:
            found = self._on_all(name, "method", name, protocol.pickled(((), kwargs), name))
        finally:
            for lane in context.lanes:
                if any(failure.is_lasting for failure in lane.stream.failures.values()):
                    lane.reopen()
        context.is_aborted = False
        return found[0]

    def _call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of each rank's own device that waits for no peer."""
        arguments = name, protocol.pickled((args, kwargs), name)
        lane = self._context.thread.queue.lane()
        return requests.replies(lane.request(name, "method", arguments, ALWAYS))

    def _on_all(self, what: str, deed: str, *arguments: Any) -> list[Any]:
        """For collective work whose deadline the workers keep."""
        lane = self._context.own_queue.lane()
        with self._context.turn(lane) as mode:
            request = lane.request(what, deed, arguments, mode | ALWAYS)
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
                stack.callback(part._end, ending)
            if not lifetime.is_failure(ending):
                for lane in context.lanes:
                    lane.wait_for(lane.serial, outlasts_deaths=True)
                for queue in (context.own_queue, *context.queues.values()):
                    stack.callback(queue.raise_uncollected)

    def _close_lanes(self) -> None:
        context = self._context
        with Shield():
            for lane in context.lanes:
                lane.abandon()
        try:
            if context.number:  # The first device closes when its workers stop.
                lane = context.lanes[0]
                with contextlib.suppress(StatusError):
                    lane.request("close", "close", (), ALWAYS)
        finally:
            context.closed_because = "the device is closed"
            context.kernels.clear()
            for lane in context.lanes:
                context.session.lanes.pop(lane.number, None)


def _send(device: ParallelDevice, x: Any, dests: Any, **options: Any) -> None:
    device.send(x, dests[device.rank], **options)


def _send_recv(device: ParallelDevice, x: Any, dests: Any, sources: Any, **options: Any) -> Any:
    return device.send_recv(x, dest=dests[device.rank], source=sources[device.rank], **options)


def _refuse(name: str) -> NoReturn:
    raise FailedPreconditionError(
        f"a controller is no rank, so its device has no {name}. Use it in a function that runs on "
        f"each rank, as in device.run(lambda device: device.{name})."
    )
