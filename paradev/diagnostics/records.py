"""One op of one rank, as native/recorder.h lays it out."""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

LAYOUT = struct.Struct("qqqQIHHI164s")
"""The fields of `Record`. The last is the same for every repeat of an op, and is decoded once."""
_WORK = struct.Struct("=IQ5qBBB13s32s64s")


class Category(enum.IntEnum):
    COLLECTIVE = 0
    EXECUTED = 1
    """An op that ends with an exchange of statuses."""
    COMPUTE = 2
    SEND = 3
    RECEIVE = 4
    STEP = 5


class Record(NamedTuple):
    start: int
    arrival: int
    """When it was ready for its peers or, for a receive, when the message came. May be 0."""
    end: int
    """0 while it is unfinished."""
    number: int
    """Of the call or the step. For a pair, the peer's member id."""
    device: int
    ranks: int
    turn: int
    thread: int
    work: bytes


class Work(NamedTuple):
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
