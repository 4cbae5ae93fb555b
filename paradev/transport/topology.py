"""Which ranks share a host, and the order of addition that follows from it.

Each host folds its ranks in rank order. Hosts stand in the order of their first ranks. The first
ones are folded in pairs until a power of two of them is left, and those in a balanced binary tree.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from paradev.process.ids import Peer, Rank

T = TypeVar("T")


class Route(NamedTuple):
    """The peers on other hosts with which a rank swaps, in the order of the tree."""

    stand_in: Peer | None
    """The peer that climbs the tree for this rank, whose host is the second of a pair."""
    stands_in_for: Peer | None
    """The peer for which this rank climbs it."""
    partners: list[tuple[Peer, bool]]
    """One for each level, and whether its side of the tree comes first."""


class Topology:
    """The hosts of a device's ranks, made from the machine of each rank. It never changes."""

    def __init__(self, machines: Iterable[Hashable]) -> None:
        by_machine: dict[Hashable, list[Rank]] = {}
        for rank, machine in enumerate(machines):
            by_machine.setdefault(machine, []).append(rank)
        self.hosts = list(by_machine.values())
        """The ranks of each host."""
        self._pairs = len(self.hosts) - (1 << len(self.hosts).bit_length() - 1)

    def host_of(self, rank: Rank) -> int:
        return next(host for host, ranks in enumerate(self.hosts) if rank in ranks)

    def route(self, host: int, peer_on: Callable[[int], Peer]) -> Route:
        """Gives the route of a rank on `host`, whose counterpart elsewhere `peer_on` names."""
        pairs = self._pairs
        is_paired = host < 2 * pairs
        if is_paired and host % 2:
            return Route(peer_on(host - 1), None, [])
        leaf = host // 2 if is_paired else host - pairs
        others = [leaf ^ 1 << level for level in range(len(self.hosts).bit_length() - 1)]
        partners = [(peer_on(other + min(other, pairs)), other < leaf) for other in others]
        return Route(None, peer_on(host + 1) if is_paired else None, partners)

    def fold(self, combine: Callable[[T, T], T], values: Sequence[T]) -> T:
        """Folds one value for each rank, in the order in which the channels do."""
        totals = [functools.reduce(combine, [values[r] for r in ranks]) for ranks in self.hosts]
        paired = 2 * self._pairs
        while len(totals) > 1:
            totals[:paired] = map(combine, totals[:paired:2], totals[1:paired:2])
            paired = len(totals)
        return totals[0]
