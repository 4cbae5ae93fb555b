# SHIM
from collections.abc import Callable

from paradev.controller.client.backend import ControllerBackend
from paradev.controller.client.session import Session
from paradev.controller.protocol import Greeting
from paradev.parallel_device import ParallelDevice


class ControllerDevice(ParallelDevice):
    def __init__(
        self,
        session: Session,
        number: int,
        members: list[int],
        greeting: Greeting,
        on_close: Callable[[], None],
    ) -> None:
        self._attach(ControllerBackend(session, number, members, greeting, on_close))
        self._end = self._backend.end
