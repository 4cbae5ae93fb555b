"""What all of a device's methods stand on."""

from __future__ import annotations

from typing import NoReturn

from paradev.collectives.group import Group
from paradev.core.backend import Backend
from paradev.core.dispatch import Dispatcher
from paradev.executor.backend import RankBackend
from paradev.native import _native
from paradev.status import FailedPreconditionError


class DeviceBase:
    """The fields of a `ParallelDevice`, which it sets once, when it opens."""

    _backend: Backend
    _context: Dispatcher
    _local: RankBackend | None
    """The backend again, if this process is a rank."""
    _express: _native.Express | None
    _post: _native.Post | None
    _group: Group
    """Only a rank has one."""


def refuse(name: str) -> NoReturn:
    raise FailedPreconditionError(
        f"a controller is no rank, so its device has no {name}. Use it in a function that runs on "
        f"each rank, as in device.run(lambda device: device.{name})."
    )
