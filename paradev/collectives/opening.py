"""Making a group, from a communicator or by splitting another."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from paradev.collectives.call import Call
from paradev.collectives.group import Group
from paradev.transport import lifetime, shared_memory
from paradev.transport.hub import Hub


class Wish(NamedTuple):
    """What one rank asks of a new group."""

    color: int | None
    key: int
    timeout: float
    may_share_memory: bool
    settings: dict[str, object]
    """On which all ranks must agree."""


class _Lobby:
    """The group of all a hub's peers, in which they open devices. It lasts as long as the hub."""

    def __init__(self, hub: Hub, timeout: float) -> None:
        with hub.lock:
            self.group = Group(hub, timeout)
            self.group.connect(dict.fromkeys(range(hub.size), self.group.address), None)
        self.group.is_lobby = True

    def end(self, ending: BaseException | None) -> None:
        self.group.depart(ending)


def open_group(comm: object, timeout: float, wish: Callable[[], Wish]) -> Group:
    """`wish` may raise for a bad argument, which every rank then hears of."""
    hub = lifetime.hub_for(comm, timeout)
    if not isinstance(hub.lobby, _Lobby):
        hub.lobby = _Lobby(hub, timeout)
    group = hub.lobby.group.run("ParallelDevice", split, wish, timeout=timeout)
    assert group
    return group


def split(call: Call, make_wish: Callable[[], Wish]) -> Group | None:
    parent, hub, wish = call.group, call.group.hub, make_wish()
    call.facts.update(wish.settings)
    child, descriptor = Group(hub, wish.timeout), -1
    try:
        wishes = call.share((wish.color, wish.key, child.address))
        ranks = [rank for rank, (color, _, _) in enumerate(wishes) if color == wish.color]
        ranks = [] if wish.color is None else sorted(ranks, key=lambda rank: wishes[rank][1])
        addresses = {parent.peers[rank]: wishes[rank][2] for rank in ranks}
        shares = (
            wish.may_share_memory and len(ranks) > 1 and addresses.keys() <= hub.neighbours.keys()
        )
        segment, problem = None, ""
        if shares and ranks[0] == parent.rank:
            try:
                descriptor = shared_memory.create_segment(len(ranks))
            except OSError as error:
                problem = str(error)
        descriptors = call.share(descriptor)
        if shares and descriptors[ranks[0]] >= 0:
            owner = hub.peers[parent.peers[ranks[0]]].pid
            try:
                segment = shared_memory.attach_segment(
                    owner,
                    descriptors[ranks[0]],
                    len(ranks),
                    hub.is_crowded,
                    child.sequence,
                    child.check,
                )
            except OSError as error:
                problem = str(error)
        # The owner's descriptor stays open until all have used it.
        problems = call.share(problem)
        if found := [problems[rank] for rank in ranks if problems[rank]]:
            segment = None
            if ranks[0] == parent.rank:
                shared_memory.warn_of_fallback(found[0])
        if ranks:
            child.connect(addresses, segment)
            return child
    except BaseException:
        child.close("the device could not be opened")
        raise
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    child.close("this rank is in no part of the split")
    return None
