"""Chooses a device's channel, anew whenever its ranks change."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from paradev.native import _native
from paradev.transport.channel import Channel, SoloChannel
from paradev.transport.hub import Hub
from paradev.transport.link import Link
from paradev.transport.placement import Placement
from paradev.transport.shared_memory import SharedMemoryChannel
from paradev.transport.two_levels import TwoLevelChannel


class Channels:
    """What lasts from one channel to the next: this host's segment, and the link over MPI."""

    def __init__(
        self,
        hub: Hub,
        sequence: _native.Sequence,
        check: Callable[[], float],
        lose: Callable[[int], NoReturn],
    ) -> None:
        self._hub, self._sequence, self._check, self._lose = hub, sequence, check, lose
        self._seats: list[int] = []
        self._segment: _native.Segment | None = None
        self._link: Link | None = None
        self.transport = "none"
        """In words for the user."""

    def connect(self, addresses: dict[int, int], segment: _native.Segment | None) -> None:
        """`addresses` has every peer that may become a rank, and `segment` a seat for each of
        them that is on this host."""
        self._seats = [peer for peer in addresses if peer in self._hub.neighbours]
        self._segment = segment
        kinds = ["shared memory"] if segment else []
        if len(addresses) > (len(self._seats) if segment else 1):
            self._link = Link(self._hub, addresses, self._sequence, self._check, self._lose)
            kinds.append("mpi")
        self.transport = " and ".join(kinds) or "none"

    def place(self, peers: list[int], *, reduces: bool) -> Placement:
        # Where the order of addition is not at stake, the tree takes fewer turns than a leader.
        if not self._segment and (not reduces or len(peers) == 2):
            return Placement(peers)
        return Placement(self._hub.peers[peer].machine for peer in peers)

    def open(self, peers: list[int], placement: Placement) -> Channel:
        """A channel for these ranks, which takes the place of the last."""
        if len(peers) == 1 or not (self._segment or self._link):
            return SoloChannel()
        rank, within = peers.index(self._hub.own), None
        neighbours = placement.hosts[placement.host_of(rank)]
        if self._segment and len(neighbours) > 1:
            seats = [self._seats.index(peers[neighbour]) for neighbour in neighbours]
            within = SharedMemoryChannel(self._segment, seats, neighbours.index(rank))
            if len(neighbours) == len(peers):
                return within
        assert self._link
        return TwoLevelChannel(self._link, within, self._sequence, placement, peers, rank)

    def close(self) -> None:
        if self._link:
            with self._hub.lock:
                self._link.close()
        self._segment = self._link = None
