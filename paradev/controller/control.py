"""`control`: rank 0 of a launched job is the controller."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from paradev.controller.client.backend import open_device
from paradev.controller.client.session import Session
from paradev.controller.connections import HubConnections
from paradev.controller.worker.server import Worker, greeting, vital_thread
from paradev.parallel_device import ParallelDevice
from paradev.process import launch
from paradev.status import FailedPreconditionError, InvalidArgumentError, UnavailableError

T = TypeVar("T")

_STOPPING_SECONDS = 5.0


def control(main: Callable[[ParallelDevice], T], **options: Any) -> T | None:
    """Calls `main(device)` on rank 0, while every rank serves it. It is collective.

    Rank 0 gets its result, and the others None. The options are those of `ParallelDevice`.

    ```python
    def main(device):
        return device.all_reduce(device.shard(np.arange(6.0)).sum()).item()

    assert paradev.control(main) in (15, None)
    ```
    """
    if not callable(main):
        raise InvalidArgumentError(f"control takes a function of the device, not {main!r}")
    if launch.spares():
        raise FailedPreconditionError(
            "control cannot use spares, which would lack its tensors. Launch without --spares."
        )
    with ParallelDevice(**options) as own:
        hub = own._group.hub
        connections = HubConnections(hub)
        worker = Worker(own, connections.to_controller, may_spin=hub.own != 0)
        connections.to_controller.receiver = worker.receive
        try:
            connections.addresses = own.all_gather(connections.address, parts=True, name="control")
            if hub.own == 0:
                return _lead(main, own, connections, worker)
            worker.serve()
        finally:
            hub.forget(connections.address)
        if worker.is_orphaned:
            raise UnavailableError("the controller, on rank 0, died", [0])
        return None


def _lead(
    main: Callable[[ParallelDevice], T],
    own: ParallelDevice,
    connections: HubConnections,
    worker: Worker,
) -> T:
    session, members = Session(connections.to_workers), list(own._group.peers)
    connections.to_workers.receiver = session.receive
    with connections.hub.lock:
        session.dead.update(connections.hub.dead)
    serving = vital_thread("paradev-lane", worker.serve)
    serving.start()

    def stop() -> None:
        session.stop(members)
        serving.join(_STOPPING_SECONDS)

    with _noting_interrupts(session), open_device(session, members, greeting(own), stop) as device:
        return main(device)


@contextlib.contextmanager
def _noting_interrupts(session: Session) -> Iterator[None]:
    """Notes Ctrl-C, after which `paradev run` ends the job unless it hears that it goes on."""
    previous = signal.getsignal(signal.SIGINT)

    def note(number: int, frame: FrameType | None) -> None:
        session.was_interrupted = True
        if callable(previous):
            previous(number, frame)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and callable(previous):
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, note))
        yield
