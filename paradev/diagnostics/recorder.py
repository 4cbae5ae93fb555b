"""The memory in which a process records its ops.

It is a memfd, which other processes of the host open through /proc while its owner lives. They can
then read it whatever becomes of the owner, and it has no name to leak.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
from pathlib import Path

from paradev.diagnostics.records import LAYOUT
from paradev.native import _native
from paradev.process import syscalls

FLIGHT_RECORDS, TRACE_RECORDS = 256, 1 << 15
_FLIGHT = 128
_TRACE = _FLIGHT + FLIGHT_RECORDS * LAYOUT.size
# Pages are only allocated when written, so the trace ring costs nothing while no trace is on.
_BYTES = _TRACE + TRACE_RECORDS * LAYOUT.size
_WORD = struct.Struct("Q")


class _Word:
    def __init__(self, index: int) -> None:
        self._offset = index * _WORD.size

    def __get__(self, rings: Rings, owner: type) -> int:
        value: int = _WORD.unpack_from(rings.memory, self._offset)[0]
        return value

    def __set__(self, rings: Rings, value: int) -> None:
        rings.memory[self._offset : self._offset + _WORD.size] = _WORD.pack(value)


class Rings:
    begun, traced = _Word(0), _Word(1)
    """How many records each ring has had."""
    shipped = _Word(2)
    """How many of the trace's records their owner has sent away."""
    is_tracing = _Word(3)
    witness, witness_file, dump_time = _Word(4), _Word(5), _Word(6)
    """See stacks.py."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, _BYTES)

    def recent(self, count: int = FLIGHT_RECORDS) -> bytes:
        """The records last begun, oldest first."""
        begun = self.begun
        return self._read(_FLIGHT, FLIGHT_RECORDS, max(begun - count, 0), begun)

    def trace_from(self, index: int) -> tuple[int, bytes]:
        """The records from `index` on that are still there, and the index of the first."""
        traced = self.traced
        first = max(index, traced - TRACE_RECORDS)
        data = self._read(_TRACE, TRACE_RECORDS, first, traced)
        # The writer may have come round meanwhile, and be in the middle of one more.
        spoilt = min(max(self.traced + 1 - TRACE_RECORDS - first, 0), traced - first)
        return first + spoilt, data[spoilt * LAYOUT.size :]

    def _read(self, base: int, capacity: int, first: int, end: int) -> bytes:
        start, size = first % capacity, LAYOUT.size
        stop = start + end - first
        head = self.memory[base + start * size : base + min(stop, capacity) * size]
        return head + self.memory[base : base + max(stop - capacity, 0) * size]


_known: dict[int, Rings] = {}  # by pid


def own() -> Rings:
    """Recording begins with the first call."""
    if (pid := os.getpid()) not in _known:
        try:
            with open(syscalls.memfd_create(_name(pid)), "r+b") as file:
                file.truncate(_BYTES)
                rings = Rings(file.fileno())  # The mapping keeps a descriptor of its own.
        except OSError:  # Then only this process can read it.
            rings = Rings(-1)
        _native.record_into(_known.setdefault(pid, rings).memory)
    return _known[pid]


def of(pid: int) -> Rings | None:
    """Those of a process on this host. Once found, they outlive it."""
    if pid not in _known and (rings := attach(pid)):
        _known[pid] = rings
    return _known.get(pid)


def attach(pid: int) -> Rings | None:
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError, ValueError):
                if os.readlink(link) == f"/memfd:{_name(pid)} (deleted)":
                    with link.open("r+b") as file:
                        return Rings(file.fileno())
    return None


def _name(pid: int) -> str:
    return f"paradev-recorder-{pid}"


def _disown() -> None:
    _native.record_into(None)
    _known.clear()


os.register_at_fork(after_in_child=_disown)
