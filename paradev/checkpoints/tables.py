"""The table in a manifest, which says where each block lies, and the names of a save's files."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

MANIFEST, DRAFT, CLAIM = "safetensors", "draft", "claim"

_PART = r"[0-9]{1,10}-[0-9]{1,10}\.part"
_FILE_NAME = re.compile(
    rf"step-([0-9]{{10,}})-([0-9]{{16,}})\.({MANIFEST}|{DRAFT}|{CLAIM}|{_PART})"
)


class SaveId(NamedTuple):
    """What all the files of one save have in their names. The newest sorts last."""

    step: int
    stamp: int

    def file(self, ending: str) -> str:
        return f"step-{self.step:010}-{self.stamp:016}.{ending}"

    def part(self, rank: int, number: int) -> str:
        return self.file(f"{rank}-{number}.part")


def parse_name(name: str) -> tuple[SaveId, str] | None:
    """Gives the save that a file belongs to and the name's ending, or None for any other file."""
    match = _FILE_NAME.fullmatch(name)
    return (SaveId(int(match[1]), int(match[2])), match[3]) if match else None


class Place(NamedTuple):
    """Where the bytes of one block are."""

    part: str
    offset: int
    size: int
    checksum: str


@dataclass(frozen=True)
class FieldTable:
    """One field's keys in order, each with its place. Constant blocks have none."""

    places: dict[Hashable, Place | None]
    is_tiled: bool
    is_constant: bool


@dataclass(frozen=True)
class Table:
    """The blocks of one checkpoint, by field, and the size of each part that they lie in."""

    fields: dict[str, FieldTable]
    parts: dict[str, int]

    @classmethod
    def over(cls, fields: dict[str, FieldTable], last: Table) -> Table:
        """Makes the table of a new save. Its parts are those of `last`, or end with a block."""
        parts: dict[str, int] = {}
        for at in cls(fields, {}).places():
            parts[at.part] = max(
                at.offset + at.size, parts.get(at.part, last.parts.get(at.part, 0))
            )
        return cls(fields, parts)

    def places(self) -> Iterator[Place]:
        for field in self.fields.values():
            yield from filter(None, field.places.values())

    def used_bytes(self) -> Counter[str]:
        """Says how much of each part this checkpoint uses."""
        used: Counter[str] = Counter()
        for place in self.places():
            used[place.part] += place.size
        return used

    def fault_in(self, sizes: dict[str, int]) -> str | None:
        """Says what is wrong with the parts, going by a listing of the folder."""
        for name, size in self.parts.items():
            if name not in sizes:
                return f"its part {name} is missing"
            if sizes[name] != size:
                return f"its part {name} has {sizes[name]} bytes and should have {size}"
        return None


def dump_table(table: Table) -> str:
    numbers = {name: number for number, name in enumerate(table.parts)}
    fields = {
        name: {
            "tiled": field.is_tiled,
            "constant": field.is_constant,
            "keys": list(field.places),
            "places": [(numbers[at.part], *at[1:]) for at in field.places.values() if at],
        }
        for name, field in table.fields.items()
    }
    return json.dumps({"parts": list(table.parts.items()), "fields": fields}, separators=(",", ":"))


def parse_table(text: str) -> Table:
    """Undoes `dump_table`. What it gives names only parts, and no byte of them twice."""
    content = json.loads(text)
    for name, _ in content["parts"]:
        if not (parse_name(name) and name.endswith(".part")):
            raise ValueError(f"{name!r:.80} is not the name of a part")
    names = [name for name, _ in content["parts"]]
    fields = {name: _parse_field(field, names) for name, field in content["fields"].items()}
    table = Table(fields, {name: _count(size) for name, size in content["parts"]})
    places = sorted(table.places())
    if any(at.offset + at.size > table.parts[at.part] for at in places):
        raise ValueError("a block lies beyond the end of its part")
    if any(a.part == b.part and a.offset + a.size > b.offset for a, b in pairwise(places)):
        raise ValueError("two blocks overlap")
    return table


def _parse_field(field: Any, parts: list[str]) -> FieldTable:
    keys = list(map(_parse_key, field["keys"]))
    places: list[Place | None] = [
        Place(parts[_count(part)], _count(offset), _count(size), str(checksum))
        for part, offset, size, checksum in field["places"]
    ]
    if field["constant"]:
        places += [None] * len(keys)
    by_key = dict(zip(keys, places, strict=True))
    if len(by_key) < len(keys):
        raise ValueError("two blocks have one key")
    return FieldTable(by_key, bool(field["tiled"]), bool(field["constant"]))


def _parse_key(key: object) -> Hashable:
    if isinstance(key, list):
        return tuple(map(_parse_key, key))
    if not isinstance(key, int | str):
        raise TypeError(f"{key!r:.80} is not a key")
    return key


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r:.80} is not a count")
    return value
