"""Loads the guard's methods into mpi4py, and guards the first communicators."""

from __future__ import annotations

import math
import os
from typing import TypeVar

from mpi4py import MPI

from paradev.collectives.call import checked_timeout
from paradev.config.settings import DEFAULT_TIMEOUT
from paradev.guard import blocking, creation, objects  # noqa: F401 (they patch mpi4py)
from paradev.guard.communicators import Guarded
from paradev.guard.company import Company
from paradev.guard.patches import by_handle, wrapped
from paradev.status import InvalidArgumentError
from paradev.transport import lifetime

C = TypeVar("C", bound=MPI.Comm)


def guard_world() -> None:
    """Follows MPI's start in a program that is guarded as a whole."""
    _guard(MPI.COMM_WORLD)
    _guard(MPI.COMM_SELF)


def wrap(comm: C, timeout: float | None) -> C:
    if not (isinstance(comm, MPI.Comm) and comm):
        raise InvalidArgumentError(f"wrap takes a live mpi4py communicator, not {comm!r}")
    seconds = None if timeout is None else checked_timeout(timeout)
    guarded = by_handle.get(comm.handle) or _guard(comm)
    if seconds:
        guarded.group.set_timeout(seconds)
    return wrapped(comm)


def _guard(comm: MPI.Comm) -> Guarded:
    """Joins the world's company if there is one, so that a deadlock is seen as a whole."""
    world = by_handle.get(MPI.COMM_WORLD.handle)
    if not (world and world.adopt(comm, "wrap")):
        if comm.Is_inter():
            merged = MPI.Intercomm(comm).Merge()
            _found_company(merged).adopt(comm, "wrap")
            merged.Free()
        else:
            _found_company(MPI.Intracomm(comm))
    guarded: Guarded = by_handle[comm.handle]
    return guarded


def _found_company(comm: MPI.Intracomm) -> Guarded:
    company = Company(lifetime.hub_for(comm, DEFAULT_TIMEOUT), comm)
    first = Guarded(company, None, 0, list(range(comm.size)), [], _configured_timeout())
    first.attach(comm)
    return first


def _configured_timeout() -> float:
    if "PARADEV_CONFIG" not in os.environ:
        return math.inf
    from paradev.config import files  # Only this needs protobuf.

    return files.load(None).options.timeout or math.inf
