"""Guards MPI's point-to-point calls, and the waits for its requests.

native/guard.h says how those become loops of tests. A wait that lasts gets a `Watcher`.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable

from mpi4py import MPI

from paradev.guard import operations
from paradev.guard.accounts import Accounts, by_hub
from paradev.guard.operations import Collective, Communicator, Role
from paradev.guard.watcher import Watcher
from paradev.native import _native
from paradev.status import FailedPreconditionError, StatusError
from paradev.transport import mpi
from paradev.transport.hub import Hub

# A peer that has not answered by then may be waiting for this very core.
_SELFISH_SECONDS = 1e-4

_given_up: list[MPI.Request] = []  # MPI may use their buffers for ever.
_is_installed = False


cover, uncover = operations.cover, operations.uncover


def arrive(world: Communicator) -> None:
    """Comes before the world's greeting, after which a peer may ask this process for accounts."""
    _install(world.hub)
    by_hub[world.hub] = Accounts(world)


def leave(hub: Hub) -> None:
    """Comes before the world's departure, under the hub's lock."""
    if accounts := by_hub.pop(hub, None):
        accounts.give_last()


def follow(request: MPI.Request, collective: Collective) -> None:
    """Keeps a request from completing before its check, and watches the waits for it."""
    if not isinstance(request, MPI.Prequest) and request.Get_status():
        # Requests that are born complete may all have one handle, so it gets one of its own.
        request.Wait()
        unique = MPI.Grequest.Start()
        unique.Complete()
        ctypes.memmove(MPI._addressof(request), MPI._addressof(unique), MPI._sizeof(request))
    _native.own_request(request.handle, Role.FOLLOWED, collective, collective.kind)


def wait(request: MPI.Request, check: Callable[[], object]) -> None:
    """Waits for the request that carries out a blocking collective. `check` may raise."""
    if request.Test():
        return
    _native.own_request(request.handle, Role.POLLED, check, None)
    try:
        request.Wait()
    except BaseException:
        _given_up.append(request)
        raise


def _install(hub: Hub) -> None:
    global _is_installed
    if _is_installed:
        return
    status = MPI.Status()
    status.source = mark = 0x5EED
    words = (ctypes.c_int * (MPI._sizeof(status) // 4)).from_address(MPI._addressof(status))
    selfish_seconds = 0.0 if hub.is_crowded else _SELFISH_SECONDS
    _is_installed = _native.guard_mpi4py(
        MPI.__file__,
        Watcher,
        StatusError,
        mpi.has_narrow_handles(),
        (MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.PROC_NULL),
        4 * list(words).index(mark),
        MPI.PACKED.handle,
        MPI.Grequest.Start().handle,
        math.inf if mpi.yields_when_idle() else selfish_seconds,
    )
    if not _is_installed:
        raise FailedPreconditionError(
            f"the guard needs an mpi4py that is linked to MPI dynamically, unlike {MPI.__file__}"
        )
    mpi.when_finalising(_native.stop_other_waits)
