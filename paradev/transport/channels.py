"""The data path of a device: three transfers, from which every collective is made.

A device of one has a `SoloChannel`, one within a host a `SharedMemoryChannel`, and any other a
`TwoLevelChannel`. `Channels` chooses, anew whenever the device's ranks change.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NoReturn, Protocol

from paradev.native import _native
from paradev.process.ids import Peer, Rank
from paradev.transport.hub import Hub
from paradev.transport.link import Link
from paradev.transport.shared_memory import SharedMemoryChannel
from paradev.transport.topology import Route, Topology
from paradev.values.arrays import Array, bytes_of

Streams = list[list[Array]]

_ENTRY = struct.Struct("QQ")  # A rank, and the length of its data.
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


def _copy_own(inputs: list[Array], outputs: list[Array]) -> None:
    for source, target in zip(inputs, outputs, strict=False):
        bytes_of(target)[:] = bytes_of(source)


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

    Among hosts the link carries the data. Within one, shared memory does, or else the link too. MPI
    only moves bytes: its own collectives cannot be abandoned, and choose their order by length.

    Every transfer that may meet a different one begins by the same route, and a rank sends before
    it waits. So some rank finds a mismatch, and none can finish: it would need word from all.
    """

    def __init__(
        self,
        link: Link,
        within: SharedMemoryChannel | None,
        sequence: _native.Sequence,
        topology: Topology,
        peers: list[Peer],
        rank: Rank,
    ) -> None:
        self._link, self._within, self._peers, self._rank = link, within, peers, rank
        host = topology.host_of(rank)
        self._hosts = topology.hosts[host:] + topology.hosts[:host]
        """Beginning with this one. The first rank of each is its leader."""
        self._neighbours = self._hosts[0]
        self._leader, *self._followers = neighbours = [peers[r] for r in self._neighbours]
        self._local_rank = local_rank = self._neighbours.index(rank)
        lanes = min(_MOST_LANES, *map(len, self._hosts))
        self._route = Route(None, None, [])
        if local_rank < lanes:
            self._route = topology.route(
                host, lambda other: peers[topology.hosts[other][local_rank]]
            )
        segment = within.carrier if within else None
        self.carrier = _native.Reducer(
            *(sequence, segment, link, self, rank, len(peers)),
            *(neighbours, local_rank, lanes, *self._route),
        )

    def share(self, fingerprint: int, data: bytes) -> list[bytes]:
        link = self._link
        link.begin(fingerprint)
        # Empty data takes no room, so a barrier's messages do not grow with the ranks.
        entries = self._collect(fingerprint, data and _ENTRY.pack(self._rank, len(data)) + data)
        entries = self._spread(
            fingerprint, b"" if self._local_rank else self._share_among_hosts(entries)
        )
        link.finish()
        shared, end = [b""] * len(self._peers), 0
        while end < len(entries):
            rank, length = _ENTRY.unpack_from(entries, end)
            end += _ENTRY.size + length
            shared[rank] = entries[end - length : end]
        return shared

    def move(self, sends: Streams, receives: Streams) -> None:
        self._link.begin(0)
        if len(sends) == 1:
            self._move_to_all(sends[0], receives)
        elif self._within:
            near = self._neighbours
            self._within.carrier.move([sends[r] for r in near], [receives[r] for r in near])
            self._swap(range(len(sends)), sends, receives, set(near))
        else:
            _copy_own(sends[self._rank], receives[self._rank])
            self._swap(range(len(sends)), sends, receives, set())
        self._link.finish()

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

    def _collect(self, fingerprint: int, entry: bytes) -> bytes:
        """Gives the leader the entries of its host."""
        if self._within:
            return b"".join(self._within.carrier.share(fingerprint, entry))
        if self._local_rank:
            self._link.tell(self._leader, entry)
            return b""
        return b"".join([entry, *map(self._link.hear, self._followers)])

    def _share_among_hosts(self, entries: bytes) -> bytes:
        link, (stand_in, stands_in_for, partners) = self._link, self._route
        if stand_in is not None:
            link.tell(stand_in, entries)
            return link.hear(stand_in)
        if stands_in_for is not None:
            entries += link.hear(stands_in_for)
        for partner, _ in partners:
            link.tell(partner, entries)
            entries += link.hear(partner)
        if stands_in_for is not None:
            link.tell(stands_in_for, entries)
        return entries

    def _spread(self, fingerprint: int, entries: bytes) -> bytes:
        """Gives every rank its leader's entries."""
        if self._within:
            self._link.finish()
            return self._within.carrier.share(fingerprint, entries)[0]
        if self._local_rank:
            return self._link.hear(self._leader)
        for follower in self._followers:
            self._link.tell(follower, entries)
        return entries

    def _move_to_all(self, own: list[Array], receives: Streams) -> None:
        """Moves one list to all ranks, so that the data enters each host once."""
        link, near, hosts = self._link, self._neighbours, self._hosts
        if self._within:
            self._within.carrier.move([own], [receives[rank] for rank in near])
        else:
            _copy_own(own, receives[self._rank])
            self._swap(near, [own] * len(receives), receives, set())

        def held_by(start: int, stop: int) -> list[Array]:
            return [a for ranks in hosts[start:stop] for rank in ranks for a in receives[rank]]

        reach = 1
        while not self._local_rank and reach < len(hosts):  # Each turn doubles what a leader holds.
            dest, source = self._peers[hosts[-reach][0]], self._peers[hosts[reach][0]]
            count = min(reach, len(hosts) - reach)
            link.swap(dest, held_by(0, count), source, held_by(reach, reach + count))
            reach *= 2
        far = held_by(1, len(hosts))
        if self._within:
            link.finish()
            kept: Streams = [far if self._local_rank else [], *[[]] * len(self._followers)]
            self._within.carrier.move([[] if self._local_rank else far], kept)
        elif self._local_rank:
            link.swap(self._leader, [], self._leader, far)
        else:
            for follower in self._followers:
                link.swap(follower, far, follower, [])

    def _swap(
        self, ranks: range | list[Rank], sends: Streams, receives: Streams, served: set[Rank]
    ) -> None:
        """Swaps directly with each of these ranks, except those that are `served` already."""
        own = ranks.index(self._rank)
        for step in range(1, len(ranks)):
            dest, source = ranks[(own + step) % len(ranks)], ranks[own - step]
            sent = [] if dest in served else sends[dest]
            received = [] if source in served else receives[source]
            if sent or received:
                self._link.swap(self._peers[dest], sent, self._peers[source], received)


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
        self._seated: list[Peer] = []
        self._segment: _native.Segment | None = None
        self._link: Link | None = None
        self.transport = "none"
        """What carries the data, in words for the user."""

    def connect(self, addresses: dict[Peer, int], segment: _native.Segment | None) -> None:
        """Takes the hub address of every peer that may become a rank.

        `segment` has a seat for each of them that is on this host, in the same order.
        """
        self._seated = [peer for peer in addresses if peer in self._hub.neighbours]
        self._segment = segment
        kinds = ["shared memory"] if segment else []
        if len(addresses) > (len(self._seated) if segment else 1):
            self._link = Link(self._hub, addresses, self._sequence, self._check, self._lose)
            kinds.append("mpi")
        self.transport = " and ".join(kinds) or "none"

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
        return TwoLevelChannel(self._link, within, self._sequence, topology, peers, rank)

    def close(self) -> None:
        if self._link:
            with self._hub.lock:
                self._link.close()
        self._segment = self._link = None
