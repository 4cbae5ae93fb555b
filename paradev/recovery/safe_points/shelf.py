"""A file in the vault, which holds one rank's two slots for one loop.

It begins with each slot's phase and the place of its index. An index says where each piece lies.
A new safe point goes into the gaps that the last one leaves, so memory is reused, and the two
share the pieces that have not changed. A phase is stored by one small write, after all that it
vouches for and before anything that it gives up, so the writer may be killed at any moment.
"""

from __future__ import annotations

import errno
import mmap
import os
import pickle
import struct
import sys
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paradev.collectives.membership.agenda import Stamp
from paradev.process import memory
from paradev.recovery.safe_points.pieces import Fragment, Packed
from paradev.recovery.safe_points.protocol import Phase, Piece, Point, Sighting, Slots
from paradev.values.arrays import Bytes

_Extent = tuple[int, int]
"""A first byte and a length."""

_RECORD = struct.Struct("3q")
_PAGE = mmap.PAGESIZE
# Below this, mapping a piece costs more than the copy that it saves.
_MAPPED_BYTES = 2**18
# Memory that is there to be had is looked at again after this much growth. The reserve covers
# what the host's other ranks take meanwhile.
_GROWTH_BYTES, _RESERVE_BYTES = 2**22, 2**26


class _Index(NamedTuple):
    point: Point
    places: dict[Piece, list[_Extent]]


class Shelf:
    """Reads such a file, or writes it if it is this rank's. It owns the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._file = descriptor
        head = os.pread(descriptor, 2 * _RECORD.size, 0).ljust(2 * _RECORD.size, b"\0")
        records = list(_RECORD.iter_unpack(head))
        self._index_places: list[_Extent] = [(start, length) for _, start, length in records]
        self._indices: list[_Index | None] = [
            pickle.loads(os.pread(descriptor, length, start)) if phase else None
            for phase, start, length in records
        ]
        stamps = [index.point.stamp if index else None for index in self._indices]
        self._slots = Slots([Phase(phase) for phase, _, _ in records], stamps)
        self._kept: dict[Piece, list[_Extent]] = {}
        self._new: dict[Piece, list[_Extent]] = {}
        self._gaps: deque[_Extent] = deque()
        self.most_bytes = os.fstat(descriptor).st_size
        """The greatest length that the file is known to have had."""
        self._room = 0
        """How much may be written before the host is asked for memory."""

    def close(self) -> None:
        os.close(self._file)

    @property
    def held_bytes(self) -> int:
        return os.fstat(self._file).st_blocks * 512

    def sightings(self, name: str) -> list[Sighting]:
        pairs = zip(self._indices, self._slots.phases, strict=True)
        return [Sighting(name, at.point, phase, list(at.places)) for at, phase in pairs if at]

    def pieces(self, stamp: Stamp) -> dict[Piece, Packed]:
        """Gives what it has of that safe point, to be read while it is open."""
        found = (index for index in self._indices if index and index.point.stamp == stamp)
        return {piece: self._packed(at) for index in found for piece, at in index.places.items()}

    def _packed(self, extents: list[_Extent]) -> Packed:
        return Packed(_total(extents), lambda: map(self._read, extents))

    def _read(self, extent: _Extent) -> Bytes:
        start, length = extent
        if length < _MAPPED_BYTES:
            return np.frombuffer(os.pread(self._file, length, start), np.uint8)
        lead, flags = start % _PAGE, mmap.MAP_SHARED | mmap.MAP_POPULATE
        pages = mmap.mmap(self._file, lead + length, flags, mmap.PROT_READ, offset=start - lead)
        return np.frombuffer(pages, np.uint8, offset=lead)

    def clear(self, last: Stamp | None) -> None:
        """Makes room for a new safe point, by giving up all but the `last`."""
        if (slot := self._slots.confirm(last)) is not None:  # The host that knew may be lost.
            self._store_phase(slot)
        slot = self._slots.clear(last)
        self._indices[slot] = None
        self._store_phase(slot)
        kept = self._indices[1 - slot]
        self._kept, self._new = kept.places if kept else {}, {}
        used = [extent for extents in self._kept.values() for extent in extents]
        used += [self._index_places[1 - slot]] * bool(kept)
        self._gaps = deque(_gaps_between(used))
        self._room = self.held_bytes - _total(used)

    def put(self, fragment: Fragment) -> None:
        piece, size, start, data = fragment
        if not size:
            self._new[piece] = self._kept[piece]
            return
        if not start:
            self._new[piece] = self._allot(size, min(size, _PAGE))
        for first, length in self._new[piece]:
            if start < length and len(data):
                self._write(data[: length - start].data, first + start)
                data = data[length - start :]
            start = max(0, start - length)

    def fill(self, point: Point) -> None:
        """Declares this rank's part of the safe point whole."""
        index = _Index(point, self._new)
        text = pickle.dumps(index, 5)
        [place] = self._allot(len(text), len(text))
        self._write(memoryview(text), place[0])
        slot = self._slots.fill(point.stamp)
        self._indices[slot], self._index_places[slot] = index, place
        self._store_phase(slot)

    def count(self) -> None:
        """Notes the agreement. It gives memory back only if the pieces have shrunk by much."""
        slot = self._slots.count()
        self._store_phase(slot)
        index = self._indices[slot]
        if index and self.held_bytes > 2.25 * sum(map(_total, index.places.values())) + 2**20:
            self.trim(index.point.stamp)

    def trim(self, last: Stamp | None) -> None:
        """Gives back the memory of all but that safe point."""
        self.clear(last)
        os.ftruncate(self._file, min(self._gaps.pop()[0], os.fstat(self._file).st_size))
        for start, length in self._gaps:
            first, end = start + -start % _PAGE, (start + length) // _PAGE * _PAGE
            if first < end:
                with mmap.mmap(self._file, end - first, offset=first) as pages:
                    pages.madvise(mmap.MADV_REMOVE)

    def _allot(self, size: int, least: int) -> list[_Extent]:
        """Takes `size` bytes from the first gaps of at least `least`."""
        extents = []
        while size:
            start, length = self._gaps.popleft()
            if length >= least:
                extents.append((start, taken := min(size, length)))
                size -= taken
                self._gaps.appendleft((start + taken, length - taken))
        return extents

    def _write(self, data: memoryview, start: int) -> None:
        self._room -= len(data)
        if self._room < 0:  # The kernel would kill a process sooner than refuse the write.
            if memory.available_bytes() < len(data) + _RESERVE_BYTES:
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            self._room = _GROWTH_BYTES
        self.most_bytes = max(self.most_bytes, start + len(data))
        while data:
            written = os.pwrite(self._file, data, start)
            data, start = data[written:], start + written

    def _store_phase(self, slot: int) -> None:
        record = _RECORD.pack(self._slots.phases[slot], *self._index_places[slot])
        os.pwrite(self._file, record, slot * _RECORD.size)


def _total(extents: list[_Extent]) -> int:
    return sum(length for _, length in extents)


def _gaps_between(used: list[_Extent]) -> Iterator[_Extent]:
    """Yields the free parts of a file in order. The last has no end."""
    end = 2 * _RECORD.size
    for start, length in sorted(used):
        if start > end:
            yield end, start - end
        end = start + length
    yield end, sys.maxsize
