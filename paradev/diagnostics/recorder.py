"""The memory in which a process records its ops, as `native/recorder.h` lays it out.

It is a memfd, which other processes of the host open through /proc while its owner lives. They can
then read it whatever becomes of the owner, and it has no name to leak.
"""

from __future__ import annotations

import contextlib
import enum
import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple

from paradev.process import syscalls

LAYOUT = struct.Struct("qqqQIHHI164s")
"""The fields of `Record`. The last is the same for every repeat of an op, and is decoded once."""
_WORK = struct.Struct("=IQ5qBBB13s32s64s")
FLIGHT_RECORDS, TRACE_RECORDS = 256, 1 << 15
_FLIGHT = 128
_TRACE = _FLIGHT + FLIGHT_RECORDS * LAYOUT.size
# Pages are only allocated when written, so the trace ring costs nothing while no trace is on.
_BYTES = _TRACE + TRACE_RECORDS * LAYOUT.size
_WORD = struct.Struct("Q")


ANY_MEMBER = 2**64 - 1
"""Stands for the sender in the record of a receive from any source, until a message has come."""


class Category(enum.IntEnum):
    COLLECTIVE = 0
    EXECUTED = 1
    """An op that ends with an exchange of statuses."""
    COMPUTE = 2
    SEND = 3
    RECEIVE = 4
    STEP = 5
    UPKEEP = 6
    """Work on a State between steps: a safe point or a redistribution."""
    ITEM = 7
    """The user's function on one item of a map."""


class Record(NamedTuple):
    """One op of one rank. Times are in nanoseconds on the machine's monotonic clock."""

    start: int
    arrival: int
    """When it was ready for its peers or, for a receive, when the message came. May be 0."""
    end: int
    """0 while it is unfinished."""
    number: int
    """Of the call, step or item. For upkeep, the next step's. For a pair, the peer's member id."""
    device: int
    ranks: int
    turn: int
    thread: int
    work: bytes


class Work(NamedTuple):
    """What an op did, which is the same for all its repeats."""

    category: Category
    kind: str
    name: str
    data: str
    """Like `float32[128, 10] and 3 more`."""
    nbytes: int
    failed: bool


def unpack(data: bytes) -> list[Record]:
    return list(map(Record._make, LAYOUT.iter_unpack(data)))


def work_of(raw: bytes) -> Work:
    arrays, nbytes, *shape, category, failed, axes, dtype, kind, name = _WORK.unpack(raw)
    lengths = [*map(str, shape[:axes]), *["..."] * (axes > len(shape))]
    data = _text(dtype) + (f"[{', '.join(lengths)}]" if axes else "")
    if data.startswith("_"):  # one of our own messages
        data = ""
    elif arrays > 1:
        data += f" and {arrays - 1} more"
    return Work(Category(category), _text(kind), _text(name), data, nbytes, bool(failed))


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore") + ("..." if field[-1] else "")


class _Word:
    """A counter at the head of the memory."""

    def __init__(self, index: int) -> None:
        self._offset = index * _WORD.size

    def __get__(self, rings: Rings, owner: type) -> int:
        value: int = _WORD.unpack_from(rings.memory, self._offset)[0]
        return value

    def __set__(self, rings: Rings, value: int) -> None:
        rings.memory[self._offset : self._offset + _WORD.size] = _WORD.pack(value)


class Rings:
    """One process's two rings of records: a short one that is always on, and the trace's.

    The owner's native code writes them under its GIL. Readers take no lock, since the owner may be
    dead or stopped.
    """

    begun, traced = _Word(0), _Word(1)
    """How many records each ring has had."""
    shipped = _Word(2)
    """How many of the trace's records their owner has sent away."""
    is_tracing = _Word(3)
    witness, witness_file, dump_time = _Word(4), _Word(5), _Word(6)
    """See stacks.py."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, _BYTES)

    def recent(self, count: int = FLIGHT_RECORDS) -> list[Record]:
        """Gives the records last begun, oldest first."""
        begun = self.begun
        return unpack(self._read(_FLIGHT, FLIGHT_RECORDS, max(begun - count, 0), begun))

    def trace_from(self, index: int) -> tuple[int, bytes]:
        """Gives the index of the first record from `index` on that is left, and the records."""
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
    """Gives this process's rings. Recording begins with the first call."""
    if (pid := os.getpid()) not in _known:
        from paradev.native import _native  # It imports numpy, which a mere reader does not need.

        os.register_at_fork(after_in_child=lambda: _native.record_into(None))
        try:
            with open(syscalls.memfd_create(_name(pid)), "r+b") as file:
                file.truncate(_BYTES)
                rings = Rings(file.fileno())  # The mapping keeps a descriptor of its own.
        except OSError:  # Then only this process can read it.
            rings = Rings(-1)
        _native.record_into(_known.setdefault(pid, rings).memory)
    return _known[pid]


def of(pid: int) -> Rings | None:
    """Gives the rings of a process on this host. Once found, they outlive it."""
    if pid not in _known and (rings := attach(pid)):
        _known[pid] = rings
    return _known.get(pid)


def attach(pid: int) -> Rings | None:
    """Maps the rings of a living process on this host, for as long as the caller keeps them."""
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError, ValueError):
                if os.readlink(link) == f"/memfd:{_name(pid)} (deleted)":
                    with link.open("r+b") as file:
                        return Rings(file.fileno())
    return None


def _name(pid: int) -> str:
    return f"paradev-recorder-{pid}"


os.register_at_fork(after_in_child=_known.clear)
