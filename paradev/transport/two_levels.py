"""The channel that goes within each host, then among hosts, then within each host again.

Among hosts the link carries the data. Within one, shared memory does, or else the link too. MPI
only moves bytes, since its own collectives cannot be abandoned and choose their order by length.

Every transfer that may meet a different one begins by the same route, and a rank sends before it
waits. So some rank finds a mismatch, and none can finish: it would need word from all.
"""

from __future__ import annotations

import struct
from typing import Any

from paradev.native import _native
from paradev.transport.channel import Streams, copy_own
from paradev.transport.link import Link
from paradev.transport.placement import Placement, Route
from paradev.transport.shared_memory import SharedMemoryChannel
from paradev.values.arrays import Array

_ENTRY = struct.Struct("QQ")  # A rank, and the length of its data.
_MOST_LANES = 8  # More ranks of a host would not fill its network any better.


class TwoLevelChannel:
    def __init__(
        self,
        link: Link,
        within: SharedMemoryChannel | None,
        sequence: _native.Sequence,
        placement: Placement,
        peers: list[int],
        rank: int,
    ) -> None:
        self._link, self._within, self._peers, self._rank = link, within, peers, rank
        host = placement.host_of(rank)
        self._hosts = placement.hosts[host:] + placement.hosts[:host]
        """Beginning with this one. The first rank of each is its leader."""
        self._neighbours = self._hosts[0]
        self._leader, *self._followers = neighbours = [peers[r] for r in self._neighbours]
        self._seat = seat = self._neighbours.index(rank)
        lanes = min(_MOST_LANES, *map(len, self._hosts))
        self._route = Route(None, None, [])
        if seat < lanes:
            self._route = placement.route(host, lambda other: peers[placement.hosts[other][seat]])
        segment = within.segment if within else None
        self._reducer = _native.Reducer(
            sequence, segment, link, len(peers), neighbours, seat, lanes, *self._route
        )
        self.express_all_reduce = self._reducer.express_all_reduce

    def express_rows(self, kind: str, x: Any, name: Any, timeout: Any, /) -> Any:
        return NotImplemented

    def share(self, fingerprint: int, data: bytes) -> list[bytes]:
        link = self._link
        link.begin(fingerprint)
        # Empty data takes no room, so a barrier's messages do not grow with the ranks.
        entries = self._collect(fingerprint, data and _ENTRY.pack(self._rank, len(data)) + data)
        entries = self._spread(fingerprint, b"" if self._seat else self._share_among_hosts(entries))
        link.finish()
        shared, end = [b""] * len(self._peers), 0
        while end < len(entries):
            rank, length = _ENTRY.unpack_from(entries, end)
            end += _ENTRY.size + length
            shared[rank] = entries[end - length : end]
        return shared

    def reduce(self, fingerprint: int, op: str, inputs: Streams, outputs: Streams) -> None:
        """A list for each rank is reduced like one for all, of which each rank keeps a part."""
        kept: list[Array | None] = []
        for arrays, targets in zip(inputs, outputs, strict=True):
            kept += targets or [None] * len(arrays)
        self._reducer.reduce(fingerprint, op, [[a for arrays in inputs for a in arrays]], [kept])

    def move(self, fingerprint: int, sends: Streams, receives: Streams) -> None:
        self._link.begin(fingerprint)
        if len(sends) == 1:
            self._move_to_all(fingerprint, sends[0], receives)
        elif self._within:
            near = self._neighbours
            self._within.move(fingerprint, [sends[r] for r in near], [receives[r] for r in near])
            self._swap(range(len(sends)), sends, receives, set(near))
        else:
            copy_own(sends[self._rank], receives[self._rank])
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

    def suspects(self) -> list[int]:
        """The peer for which a rank waits may itself be waiting, so all have to be asked."""
        return [rank for rank in range(len(self._peers)) if rank != self._rank]

    def has_entered(self, rank: int) -> bool:
        if self._within and rank in self._neighbours:
            return self._within.has_entered(self._neighbours.index(rank))
        return False

    def _collect(self, fingerprint: int, entry: bytes) -> bytes:
        """Gives the leader the entries of its host."""
        if self._within:
            return b"".join(self._within.share(fingerprint, entry))
        if self._seat:
            self._link.tell(self._leader, entry)
            return b""
        return b"".join([entry, *map(self._link.hear, self._followers)])

    def _share_among_hosts(self, entries: bytes) -> bytes:
        link, (deputy, ward, partners) = self._link, self._route
        if deputy is not None:
            link.tell(deputy, entries)
            return link.hear(deputy)
        if ward is not None:
            entries += link.hear(ward)
        for partner, _ in partners:
            link.tell(partner, entries)
            entries += link.hear(partner)
        if ward is not None:
            link.tell(ward, entries)
        return entries

    def _spread(self, fingerprint: int, entries: bytes) -> bytes:
        """Gives every rank its leader's entries."""
        if self._within:
            self._link.finish()
            return self._within.share(fingerprint, entries)[0]
        if self._seat:
            return self._link.hear(self._leader)
        for follower in self._followers:
            self._link.tell(follower, entries)
        return entries

    def _move_to_all(self, fingerprint: int, own: list[Array], receives: Streams) -> None:
        """The data enters each host once."""
        link, near, hosts = self._link, self._neighbours, self._hosts
        if self._within:
            self._within.move(fingerprint, [own], [receives[rank] for rank in near])
        else:
            copy_own(own, receives[self._rank])
            self._swap(near, [own] * len(receives), receives, set())

        def held_by(start: int, stop: int) -> list[Array]:
            return [a for ranks in hosts[start:stop] for rank in ranks for a in receives[rank]]

        reach = 1
        while not self._seat and reach < len(hosts):  # Each turn doubles what a leader holds.
            dest, source = self._peers[hosts[-reach][0]], self._peers[hosts[reach][0]]
            count = min(reach, len(hosts) - reach)
            link.swap(dest, held_by(0, count), source, held_by(reach, reach + count))
            reach *= 2
        far = held_by(1, len(hosts))
        if self._within:
            link.finish()
            kept: Streams = [far if self._seat else [], *[[]] * len(self._followers)]
            self._within.move(fingerprint, [[] if self._seat else far], kept)
        elif self._seat:
            link.swap(self._leader, [], self._leader, far)
        else:
            for follower in self._followers:
                link.swap(follower, far, follower, [])

    def _swap(
        self, ranks: range | list[int], sends: Streams, receives: Streams, served: set[int]
    ) -> None:
        """Swaps directly with each of these ranks, except those that are `served` already."""
        own = ranks.index(self._rank)
        for step in range(1, len(ranks)):
            dest, source = ranks[(own + step) % len(ranks)], ranks[own - step]
            sent = [] if dest in served else sends[dest]
            received = [] if source in served else receives[source]
            if sent or received:
                self._link.swap(self._peers[dest], sent, self._peers[source], received)
