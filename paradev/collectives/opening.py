"""Making a group, from a communicator or by splitting another."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from paradev.collectives.call import Call
from paradev.collectives.failures.errors import OPENING_THREAD
from paradev.collectives.group import Group, ThreadNames
from paradev.native import _native
from paradev.process import launch
from paradev.process.ids import Peer, Rank
from paradev.transport import lifetime, shared_memory
from paradev.transport.hub import Hub

Share = Callable[[object], list[Any]]
"""Gives every rank's value, in rank order."""

_has_opened = False


class Wish(NamedTuple):
    """What one rank asks of a new group."""

    color: int | None
    key: int
    timeout: float
    may_share_memory: bool
    settings: dict[str, object]
    """On which all ranks must agree."""
    confer: Callable[[Call], None] | None = None
    """Run by all ranks before the group is made. It may raise."""


class _Lobby:
    """The group of all a hub's peers, in which they open devices. It lasts as long as the hub."""

    def __init__(self, hub: Hub, timeout: float) -> None:
        self.turn, self.thread_names = threading.RLock(), ThreadNames()
        self.group = Group(hub, timeout, is_lobby=True)
        self.group.connect(dict.fromkeys(range(hub.size), self.group.messenger.address), None)
        self._spares = hub.spares
        self.is_first = True
        self.release_spares: Callable[[], None] | None = None

    def allot_spares(self) -> int:
        """Spares belong to the first device, unless it releases them.

        They would sleep through the opening of another.
        """
        group, release, self.release_spares = self.group, self.release_spares, None
        if release:
            release()
        elif self._spares and not self.is_first:
            members, self._spares = group.peers[: -self._spares], 0
            peers = members if group.hub.own in members else [group.hub.own]
            group.install_view(0, peers, group.calls.finished)
        return self._spares

    def end(self, ending: BaseException | None) -> None:
        self.group.depart(ending)


def lobby_of(hub: Hub, timeout: float) -> _Lobby:
    """Gives the hub's lobby, which must be the first to listen there."""
    with hub.lock:
        if not isinstance(hub.lobby, _Lobby):
            hub.lobby = _Lobby(hub, timeout)
        return hub.lobby


def open_group(comm: object, timeout: float, wish: Callable[[], Wish]) -> tuple[Group, int]:
    """Opens a group over a communicator. Also gives how many of its ranks are spares.

    `wish` may raise for a bad argument, which every rank then hears of.
    """
    global _has_opened
    is_first, _has_opened = comm is None and not _has_opened, True
    if is_first:  # The supervisor gives MPI's own start-up this deadline.
        launch.tell_supervisor("opening", seconds=timeout if timeout < math.inf else None)
    hub = lifetime.hub_for(comm, timeout)
    lobby = lobby_of(hub, timeout)

    def open_device(call: Call) -> Group | None:
        # Threads that each open a device could otherwise get each other's on different ranks.
        if threading.current_thread() is not threading.main_thread():
            call.facts[OPENING_THREAD] = lobby.thread_names.current()
        return split(call, wish)

    with lobby.turn:
        spares = lobby.allot_spares()
        group = lobby.group.run("ParallelDevice", open_device, timeout=timeout)
        lobby.is_first = False
    assert group
    if comm is None:
        launch.tell_supervisor("opened")
    return group, spares


def offer_spares(group: Group, release: Callable[[], None] | None) -> None:
    """Has the next device that is opened call `release` and take the spares. None withdraws."""
    if isinstance(group.hub.lobby, _Lobby):
        group.hub.lobby.release_spares = release


def split(call: Call, make_wish: Callable[[], Wish]) -> Group | None:
    """Makes a group for each color that ranks wish for, and gives this rank's, if it has one."""
    wish = make_wish()
    call.facts.update(wish.settings)
    if wish.confer:
        wish.confer(call)
    return form(call.hub, call.view.peers, call.share, wish)


def form(hub: Hub, peers: list[Peer], share: Share, wish: Wish) -> Group | None:
    """Does the same among these peers, all of which call it."""
    child = Group(hub, wish.timeout)
    try:
        wishes = share((wish.color, wish.key, child.messenger.address))
        ranks = [rank for rank, (color, _, _) in enumerate(wishes) if color == wish.color]
        ranks = [] if wish.color is None else sorted(ranks, key=lambda rank: wishes[rank][1])
        addresses = {peers[rank]: wishes[rank][2] for rank in ranks}
        segment = _share_segment(peers, share, child, ranks if wish.may_share_memory else [])
        if ranks:
            child.connect(addresses, segment)
            return child
    except BaseException:
        child.close("the device could not be opened")
        raise
    child.close("this rank is in no part of the split")
    return None


def add_segment(call: Call, group: Group) -> None:
    """Gives a group that began without a segment one, at the end of a call of its own."""
    if segment := _share_segment(group.peers, call.share, group, list(range(group.size))):
        group.use_segment(segment)


def _share_segment(
    peers: list[Peer], share: Share, child: Group, ranks: list[Rank]
) -> _native.Segment | None:
    """Gives those of the parent's `ranks` that share a host a segment. Every rank calls it."""
    hub, own = child.hub, peers.index(child.hub.own)
    ranks = [rank for rank in ranks if peers[rank] in hub.neighbours]
    owner = ranks[0] if len(ranks) > 1 else None
    segment, descriptor, problem = None, -1, ""
    try:
        if owner == own:
            try:
                descriptor = shared_memory.create_segment(len(ranks))
            except OSError as error:
                problem = str(error)
        descriptors = share(descriptor)
        if owner is not None and descriptors[owner] >= 0:
            pid = hub.peers[peers[owner]].pid
            try:
                segment = shared_memory.attach_segment(
                    pid, descriptors[owner], len(ranks), hub.is_crowded, child.sequence, child.check
                )
            except OSError as error:
                problem = str(error)
        # The owner's descriptor stays open until all have used it.
        problems = share(problem)
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    if found := [problems[rank] for rank in ranks if problems[rank]]:
        if owner == own:
            shared_memory.warn_of_fallback(found[0])
        return None
    return segment
