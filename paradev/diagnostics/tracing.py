"""A rank's side of a trace: when it is on, and shipping its records away.

Under `paradev run` they go to the supervisor. Under any other launcher they go to the lowest rank
that lives, which writes the timeline. A rank also ships what a dead neighbour has left.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, Protocol, TypeVar

from paradev.diagnostics import recorder
from paradev.diagnostics.recorder import LAYOUT, Category
from paradev.diagnostics.timeline import Mark, Shipment, Source, Timeline
from paradev.diagnostics.trace_file import VARIABLE, TraceWriter, trace_path
from paradev.native import _native
from paradev.process import launch
from paradev.status import status_of
from paradev.transport import lifetime
from paradev.transport.exit_hook import is_failure
from paradev.transport.hub import Hub
from paradev.transport.peers import ProcessInfo

P = ParamSpec("P")
T = TypeVar("T")

_SHIPPING_SECONDS, _LOOKS_FOR_DEATHS = 0.1, 10
_LONGEST_TEXT, _MOST_MARKS = 2000, 1000


class _HasKernels(Protocol):
    kernels: dict[tuple[Any, ...], tuple[Callable[..., Any], Any]]
    """Each key begins with its op."""


class _Shipper:
    """Switches this process's trace on and off, and sends it away from a thread of its own.

    `_switching` guards the switch. `_shipping` guards what has been shipped, and is taken before
    the hub's lock, which guards the timeline of a rank that writes one.
    """

    def __init__(self, hub: Hub) -> None:
        self.hub, self.scopes = hub, 0
        self.marks: deque[Mark] = deque(maxlen=_MOST_MARKS)
        self._path = trace_path(os.environ)[0]
        self._timeline: Timeline | None = None
        self._shipping = threading.Lock()
        self._buried: set[int] = set()
        self._has_started = self._has_ended = False
        hub.services[Shipment] = self._collect

    def switch(self, change: int) -> None:
        with _switching:
            was_on, self.scopes = bool(self.scopes), self.scopes + change
            if was_on == bool(self.scopes):
                return
            recorder.own().is_tracing = not was_on
            _native.set_tracing(not was_on)
            for dispatcher in _dispatchers:
                for key, (kernel, dtypes) in list(dispatcher.kernels.items()):
                    plain = getattr(kernel, "untimed", kernel)
                    dispatcher.kernels[key] = timed(key[0].name, plain), dtypes
            is_first, self._has_started = not self._has_started, True
        if is_first:
            lifetime.enrol(self)
            self._ship(is_needed=True)
            threading.Thread(target=self._keep_shipping, name="paradev-trace", daemon=True).start()

    def end(self, ending: BaseException | None) -> None:
        lifetime.dismiss(self)
        if ending is not None and is_failure(ending):
            mark("failure", f"ended with {type(ending).__name__}", status_of(ending).message)
        self.hub.poll()
        self._ship(is_needed=True, is_last=True)

    def disown(self) -> None:
        """`_forget` does that, also for one that has not started."""

    def _keep_shipping(self) -> None:
        while not self._has_ended:
            # A neighbour's death is dated when its remains are shipped, so that must be soon.
            looks = _LOOKS_FOR_DEATHS if self.scopes else 1
            for _ in range(looks):
                if len(self.hub.dead) == len(self._buried):
                    time.sleep(_SHIPPING_SECONDS / looks)
            self._ship()

    def _ship(self, *, is_needed: bool = False, is_last: bool = False) -> None:
        hub, own = self.hub, recorder.own()
        with self._shipping:
            if self._has_ended:
                return
            self._has_ended = is_last
            self._ship_remains()
            first, data = own.trace_from(own.shipped)
            marks = [self.marks.popleft() for _ in range(len(self.marks))]
            if data or marks or is_needed:
                threads = [(_key(thread), thread.name) for thread in threading.enumerate()]
                source = _source_of(hub.peers[hub.own])
                self._send(Shipment(source, first, data, threads, marks, is_last))
                own.shipped = first + len(data) // LAYOUT.size

    def _ship_remains(self) -> None:
        with self.hub.lock:
            dead = self.hub.dead - self._buried
            self._buried |= dead
            if self._timeline:
                for peer in dead - self.hub.neighbours.keys():
                    self._timeline.give_up_on(self.hub.peers[peer].member)
        for neighbour in [self.hub.peers[peer] for peer in dead & self.hub.neighbours.keys()]:
            if (theirs := recorder.of(neighbour.pid)) and (theirs.traced or theirs.is_tracing):
                self._send(Shipment.of_remains(_source_of(neighbour), theirs))

    def _send(self, shipment: Shipment) -> None:
        if launch.is_supervised():
            launch.tell_supervisor("trace", shipment=shipment.as_text())
        else:
            with self.hub.lock:
                self.hub.ask_service(min(self.hub.peers.keys() - self.hub.dead), shipment)

    def _collect(self, peer: int, shipment: Shipment, body: object) -> None:
        if not self._timeline:
            # A writer other than rank 0 must not replace what that one has written.
            member, path = self.hub.peers[self.hub.own].member, self._path
            path = path.with_stem(f"{path.stem}.{member}") if member else path
            self._timeline = Timeline(TraceWriter(path))
        self._timeline.add(shipment)


_shipper: _Shipper | None = None
_switching = threading.RLock()
_dispatchers: weakref.WeakSet[_HasKernels] = weakref.WeakSet()


def serve(hub: Hub) -> None:
    """Makes the first hub of this process the one by which its trace travels."""
    global _shipper
    with _switching:
        if _shipper or hub.peers[hub.own].pid != os.getpid():  # or else a simulated rank's
            return
        _shipper = _Shipper(hub)
    if os.environ.pop(VARIABLE, None):  # Removed, or a child process would write over the file.
        _shipper.switch(+1)


def is_on() -> bool:
    return bool(_shipper and _shipper.scopes)


@contextlib.contextmanager
def scope(is_wanted: bool) -> Iterator[None]:
    """Traces the whole process while any thread is inside a block that wants it."""
    with contextlib.ExitStack() as stack:
        if is_wanted and _shipper:
            _shipper.switch(+1)
            stack.callback(_shipper.switch, -1)
        yield


def step(number: int, is_replay: bool = False) -> _native.Span:
    return _native.Span(Category.STEP, "replay" if is_replay else "step", None, number, None)


def safe_point(steps: int) -> _native.Span:
    """Records the taking of a safe point, after that many steps."""
    return _native.Span(Category.UPKEEP, "safe point", None, steps, None)


def redistribution(steps: int) -> _native.Span:
    """Records the dealing of the blocks that a State had after that many steps."""
    return _native.Span(Category.UPKEEP, "redistribution", None, steps, None)


def map_item(index: int) -> _native.Span:
    return _native.Span(Category.ITEM, "map item", None, index, None)


def resumed(steps: int, source: str, replays: int = 0) -> None:
    """Marks that a loop goes on from `source`, such as "a safe point", and repeats some steps."""
    tail = f", with {replays} step{'s' * (replays != 1)} to replay" if replays > 0 else ""
    mark("recovery", "resumed", f"from {source} after {steps} step{'s' * (steps != 1)}{tail}")


def time_kernels_of(dispatcher: _HasKernels) -> None:
    """Swaps its kernels for timed ones whenever a trace is on, so that otherwise no op pays."""
    with _switching:
        _dispatchers.add(dispatcher)


def timed(name: str, kernel: Callable[P, T]) -> Callable[P, T]:
    """Gives a kernel that records its calls or, while no trace is on, the kernel itself."""
    if not is_on():
        return kernel
    span, category = _native.Span, int(Category.COMPUTE)

    def run(*values: P.args, **attrs: P.kwargs) -> T:
        with span(category, name, None, 0, values):
            return kernel(*values, **attrs)

    vars(run)["untimed"] = kernel
    return run


def mark(category: str, title: str, text: str, since: int | None = None) -> None:
    """Marks this moment, or the time since an earlier one."""
    if _shipper and _shipper.scopes:
        now = time.monotonic_ns()
        times = (now, 0) if since is None else (since, now)
        _shipper.marks.append(Mark(category, title, text[:_LONGEST_TEXT], *times))


@contextlib.contextmanager
def asleep() -> Iterator[None]:
    """Marks the time in which a spare waits to be needed."""
    since = time.monotonic_ns()
    try:
        yield
    finally:
        mark("spare", "asleep", "", since)


def _source_of(process: ProcessInfo) -> Source:
    return Source.at_present(process.member, process.host, process.machine, process.pid)


def _key(thread: threading.Thread) -> int:
    """Gives the number by which native code knows a thread."""
    return (thread.ident or 0) >> 8 & 0xFFFFFFFF


def _forget() -> None:
    global _shipper, _switching
    _shipper, _switching = None, threading.RLock()
    _native.set_tracing(False)


os.register_at_fork(after_in_child=_forget)
