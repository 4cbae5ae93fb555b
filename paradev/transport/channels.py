"""The data path of a device: three transfers, from which every collective is made.

A device of one has a `SoloChannel`, one within a host a `SharedMemoryChannel`, and any other a
`TwoLevelChannel`. `Channels` chooses, anew whenever the device's ranks change.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate, chain
from typing import NoReturn, Protocol

from paradev.native import _native
from paradev.process.ids import Peer, Rank
from paradev.transport.hub import Hub
from paradev.transport.mailbox import FIRST_FREE_TAG
from paradev.transport.shared_memory import SharedMemoryChannel
from paradev.transport.topology import Route, Topology
from paradev.values.arrays import Array

Streams = list[list[Array]]

_MOST_LANES = 8  # More ranks of a host would not fill its network any better.


class Channel(Protocol):
    """Carries a device's data. Every rank takes part in every transfer, on C-contiguous arrays.

    Only the thread that is inside the device's call uses a channel, so there is no lock.
    If the fingerprints differ, some rank gets `MismatchError`, and none writes anything or returns.
    A transfer that waits calls the device's check, which ends the wait by raising.
    """

    @property
    def carrier(self) -> _native.Carrier:
        """Makes the transfers."""

    def abandon(self) -> None:
        """Ends this rank's part in the current call, wherever it stands."""

    def interrupt(self) -> None:
        """Has a running transfer call the check soon. Any thread may call this."""

    def suspects(self) -> list[Rank]:
        """Gives the ranks that may be holding up the current call."""

    def has_entered(self, rank: Rank) -> bool:
        """Says whether a rank is known to have reached the current call."""


class SoloChannel:
    """The channel of a device with one rank, which only copies."""

    def __init__(self, sequence: _native.Sequence) -> None:
        self.carrier = _native.Carrier(sequence)

    def abandon(self) -> None:
        pass

    def interrupt(self) -> None:
        pass

    def suspects(self) -> list[Rank]:
        return []

    def has_entered(self, rank: Rank) -> bool:
        return True


class TwoLevelChannel:
    """The channel that goes within each host, then among hosts, then within each host again.

    The work is done in native/, where levels.h explains it.
    """

    def __init__(
        self,
        link: _native.Link,
        within: SharedMemoryChannel | None,
        topology: Topology,
        peers: list[Peer],
        rank: Rank,
    ) -> None:
        self._link, self._within, self._peers, self._rank = link, within, peers, rank
        host = topology.host_of(rank)
        hosts = topology.hosts[host:] + topology.hosts[:host]
        self._neighbours = hosts[0]
        seat, lanes = self._neighbours.index(rank), min(_MOST_LANES, *map(len, hosts))
        route = Route(None, None, [])
        if seat < lanes:
            route = topology.route(host, lambda other: peers[topology.hosts[other][seat]])
        segment = within.carrier if within else None
        ranks, host_starts = list(chain(*hosts)), [0, *accumulate(map(len, hosts))]
        self.carrier = _native.Levels(link, segment, peers, ranks, host_starts, seat, lanes, *route)

    def abandon(self) -> None:
        self._link.abandon()
        if self._within:
            self._within.abandon()

    def interrupt(self) -> None:
        self._link.interrupt()
        if self._within:
            self._within.interrupt()

    def suspects(self) -> list[Rank]:
        # The peer for which a rank waits may itself be waiting, so all have to be asked.
        return [rank for rank in range(len(self._peers)) if rank != self._rank]

    def has_entered(self, rank: Rank) -> bool:
        if self._within and rank in self._neighbours:
            return self._within.has_entered(self._neighbours.index(rank))
        return False


class Channels:
    """Makes a device's channels, and owns what outlasts them: the segment and the link.

    It has no lock. Only one channel is in use at a time, since opening the next moves the ranks in
    the segment: no transfer may be running then.
    """

    def __init__(
        self,
        hub: Hub,
        sequence: _native.Sequence,
        check: Callable[[], float],
        lose: Callable[[Peer], NoReturn],
    ) -> None:
        self._hub, self._sequence, self._check, self._lose = hub, sequence, check, lose
        self._addresses: dict[Peer, int] = {}
        self._seated: list[Peer] = []
        self._segment: _native.Segment | None = None
        self._link: _native.Link | None = None
        self._post: _native.Post | None = None
        self.transport = "none"
        """What carries the data, in words for the user."""

    def connect(self, addresses: dict[Peer, int], segment: _native.Segment | None) -> None:
        """Takes the hub address of every peer that may become a rank.

        `segment` has a seat for each of them that is on this host, in the same order.
        """
        self._addresses = addresses
        self._seated = [peer for peer in addresses if peer in self._hub.neighbours]
        self._segment = segment
        kinds = ["shared memory"] if segment else []
        if len(addresses) > (len(self._seated) if segment else 1):
            self._link = self._link or self._make_link(addresses)
            kinds.append("mpi")
        self.transport = " and ".join(kinds) or "none"

    def serve(self, post: _native.Post) -> None:
        """Gives the device's sends and receives their ways to the peers, until `close`."""
        self._post = post
        if self._segment:
            post.attach(self._segment, self._seated)
        hub, addresses = self._hub, self._addresses
        if hub.envelopes and addresses:
            post.reach(hub.envelopes, addresses, addresses[hub.own], hub.is_crowded, hub.wake)

    def place(self, peers: list[Peer], *, reduces: bool) -> Topology:
        """Gives the topology that a channel for these ranks should follow."""
        # Where the order of addition is not at stake, the tree takes fewer turns than a leader.
        if not self._segment and (not reduces or len(peers) == 2):
            return Topology(peers)
        return Topology(self._hub.peers[peer].machine for peer in peers)

    def open(self, peers: list[Peer], topology: Topology) -> Channel:
        """Gives a channel for these ranks, which takes the place of the last."""
        if len(peers) == 1 or not (self._segment or self._link):
            return SoloChannel(self._sequence)
        rank, within = peers.index(self._hub.own), None
        neighbours = topology.hosts[topology.host_of(rank)]
        if self._segment and len(neighbours) > 1:
            seats = [self._seated.index(peers[neighbour]) for neighbour in neighbours]
            within = SharedMemoryChannel(self._segment, seats, neighbours.index(rank))
            if len(neighbours) == len(peers):
                return within
        assert self._link
        return TwoLevelChannel(self._link, within, topology, peers, rank)

    def close(self) -> None:
        if self._post:
            self._post.close()
        if self._link:
            with self._hub.lock:
                self._link.close(self._hub.dead)
        self._segment = self._link = None

    def _make_link(self, addresses: dict[Peer, int]) -> _native.Link:
        hub, clock = self._hub, self._hub.clock
        assert hub.wire
        tag_count = hub.wire.largest_tag - FIRST_FREE_TAG
        tags = [FIRST_FREE_TAG + addresses.get(peer, 0) % tag_count for peer in range(hub.size)]
        return _native.Link(
            *(hub.wire.native, self._sequence, tags, tags[hub.own], hub.piece_bytes),
            *(clock.monotonic, clock.wait_until, self._check, self._lose),
        )
