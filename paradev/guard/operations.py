"""The point-to-point operations that the native layer has seen, and their communicators."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from mpi4py import MPI

from paradev.collectives.failures.proof import Wait
from paradev.collectives.group import Group
from paradev.native import _native
from paradev.process.ids import Member, Peer
from paradev.status import StatusError
from paradev.transport.hub import Hub


class Communicator(Protocol):
    """What waits need to know of a guarded communicator."""

    hub: Hub
    key: int
    """The same on all its ranks."""
    group: Group
    members: list[Peer]
    targets: list[Peer]
    """The peer that each rank in an argument stands for."""

    @property
    def world(self) -> Communicator:
        """The one of all the hub's peers, whose group tells how each has ended."""

    def explained(self, error: StatusError) -> StatusError: ...


class Collective(Protocol):
    """A nonblocking or persistent collective of the user's, with the check that goes beside it."""

    @property
    def guarded(self) -> Communicator: ...
    @property
    def kind(self) -> str: ...
    @property
    def label(self) -> str: ...

    def is_checked(self) -> bool:
        """Says whether all ranks have begun it, and raises if they have begun different ones."""

    def check(self) -> None:
        """Raises if it will never complete."""

    def start(self) -> None: ...
    def wait(self) -> Wait: ...


class Role(enum.IntEnum):
    """What a request does, as in native/guard_ops.h."""

    UNKNOWN = 0
    """It is a window's, a file's, a C library's or a generalized one."""
    SENDS = 1
    RECEIVES = 2
    PROBES = 3
    MATCHED = 4
    """It receives a message that a probe has taken."""
    SWAPS = 5
    """It is an `Isendrecv`, whose two halves cannot be told apart."""
    FOLLOWED = 6
    """It is the user's nonblocking collective."""
    POLLED = 7
    """It carries out a blocking collective."""


class Operation(NamedTuple):
    handle: int
    role: int
    cover: int
    rank: int
    tag: int
    owner: Any

    @property
    def communicator(self) -> Communicator | None:
        """None once that has been freed, and for a request that names no peer."""
        found = _covers.get(self.cover)
        return found[0] if found else None

    @property
    def peers(self) -> Sequence[Peer]:
        """Any of them may be at its other end."""
        targets = found.targets if (found := self.communicator) else []
        return targets if self.rank == MPI.ANY_SOURCE else targets[self.rank : self.rank + 1]

    @property
    def arguments(self) -> str:
        rank = "ANY_SOURCE" if self.rank == MPI.ANY_SOURCE else self.rank
        tag = "ANY_TAG" if self.tag == MPI.ANY_TAG else self.tag
        return f"{'dest' if self.role == Role.SENDS else 'source'}={rank}, tag={tag}"

    def is_done(self) -> bool:
        """Also true of a persistent request that is idle. No other thread may be using it."""
        return _native.is_request_done(self.handle)

    def stray_message(self) -> tuple[Peer, int] | None:
        """Gives the sender and tag of a message that this receive would take, but for its tag."""
        found, status = _covers.get(self.cover), MPI.Status()
        with contextlib.suppress(MPI.Exception):  # A peer has died.
            if found and MPI.Comm.fromhandle(found[1]).Iprobe(self.rank, MPI.ANY_TAG, status):
                return found[0].targets[status.source], status.tag
        return None


_covers: dict[int, tuple[Communicator, int]] = {}  # each with its handle
_serials: dict[Communicator, int] = {}
_next_serial = itertools.count(1)


def cover(communicator: Communicator, comm: MPI.Comm) -> None:
    """Guards the point-to-point calls on a handle, until `uncover`."""
    if communicator not in _serials:
        serial = _serials[communicator] = next(_next_serial)
        _covers[serial] = communicator, comm.handle
        members = tuple(communicator.hub.peers[peer].member for peer in communicator.targets)
        _native.cover_communicator(comm.handle, serial, _lasting(members))


def uncover(communicator: Communicator) -> None:
    if serial := _serials.pop(communicator, None):
        _native.cover_communicator(_covers.pop(serial)[1], 0, b"")


@functools.cache
def _lasting(members: tuple[Member, ...]) -> bytes:
    """Native code keeps a pointer to these in each request, which may outlive its communicator."""
    return array("i", members).tobytes()
