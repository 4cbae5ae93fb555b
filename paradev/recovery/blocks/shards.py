"""What the shards of a `step.sum` stand for: the whole list, or each rank's own blocks.

`list(state.u)` is another list on each rank. Dealt like a list that they share, only a part of it
would be summed. No rank can tell the two apart alone, so where the State has blocks they take a
round to find out. Without blocks, a sketch of the shards goes with the sum's own round.
"""

from __future__ import annotations

import collections
import itertools
import operator
import weakref
import zlib
from collections.abc import Iterable, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple

import numpy as np

from paradev.checkpoints.hashes import checksum
from paradev.collectives.call import Call
from paradev.executor.context import Context
from paradev.recovery.blocks.field import BlockField
from paradev.recovery.blocks.keys import Key, run_of
from paradev.recovery.blocks.views import Blocks
from paradev.status import InvalidArgumentError, minority
from paradev.values import containers

_MOST_SKETCHED = 256
_PLAIN_READS = list.__getitem__, tuple.__getitem__, collections.deque.__getitem__

Copies = list[tuple[BlockField, list[weakref.ref[Any]]]]
"""For each `padded` of a step, its field and the arrays that it gave."""


class Shards(NamedTuple):
    """Of `total` shards, `items` has this rank's at least, and begins with number `first`."""

    items: Sequence[Any]
    total: int
    first: int = 0
    sketch: object = None
    """What the ranks must yet be seen to agree on."""
    keys: Sequence[Key] | None = None
    hint: int = 0
    """A sketch that may differ with no harm: of buffers, or of paths to each rank's own copies."""


class _Claim(NamedTuple):
    """What one rank can say of its shards."""

    content: tuple[int, int] | None
    """Their number and hash, unless they have none, or are sure to be this rank's own."""
    fields: list[str]
    """The fields for whose own blocks they could stand, one by one."""
    suspects: list[str]
    """Those from whose blocks they may have been worked out, even if all ranks have the same."""


def resolve(
    context: Context, fields: Mapping[str, BlockField], copies: Copies, given: Iterable[Any]
) -> Shards:
    """It is collective if there are `fields`, unless it is given `Blocks`."""
    items: Sequence[Any]
    is_lazy = False  # An unknown sequence may load only what is asked of it.
    if type(given) is list or type(given) is range:
        items = given
    elif isinstance(given, Blocks):
        given._dealt.check_dealt_for(context, "step.sum")
        keys = given._field.keys
        return Shards(keys.all, len(keys.all), sketch=keys.digest, keys=keys.all)
    elif isinstance(given, Sequence) and type(given).__getitem__ not in _PLAIN_READS:
        items, is_lazy = given, True
    else:
        items = list(given)
    group = context.group
    if group.size == 1 or (not fields and (is_lazy or not items)):
        return Shards(items, len(items), sketch=0)
    if not fields:
        if _can_change(items[0]) or _can_change(items[-1]):
            return Shards(items, len(items), sketch=0, hint=_sketch(items))
        if type(items[0]) is int:
            return Shards(items, len(items), sketch=_sketch(items))
        sample = items if len(items) <= _MOST_SKETCHED else [items[0], items[-1]]
        names = list(map(_without_folders, sample))
        return Shards(items, len(items), sketch=_sketch(names), hint=_sketch(items))
    if is_lazy:
        own = _Claim(_content(list(itertools.islice(items, 1)), len(items)), [], [])
    else:
        own = _claim(fields, copies, given, items)
    if (name := context.blocking("step.sum", lambda call: _agreed_field(call, own))) is None:
        return Shards(items, len(items))
    all_keys = fields[name].keys.all
    first = run_of(len(all_keys), group.rank, group.size).start
    return Shards(items, len(all_keys), first, keys=all_keys)


def _claim(
    fields: Mapping[str, BlockField], copies: Copies, given: object, items: Sequence[Any]
) -> _Claim:
    # Blocks may hold equal values on all ranks, so only their identity gives them away.
    is_own = isinstance(given, ValuesView) and isinstance(getattr(given, "_mapping", None), Blocks)
    sources = [(field, list(field.values.values())) for field in fields.values()]
    sources += [(field, [array() for array in arrays]) for field, arrays in copies]
    names = [field.name for field, values in sources if _are_same(items, values)]
    if names and (is_own or not containers.are_atoms(items)):
        return _Claim(None, names, [])
    suspects = [name for name, field in fields.items() if len(field.values) == len(items) > 1]
    if suspects and _content(items[0], 1) != _content(items[-1], 1):
        suspects = []
    by_keys = [name for name, field in fields.items() if _follow_keys(items, field)]
    return _Claim(_content(items, len(items)), names + by_keys, names + suspects)


def _are_same(items: Sequence[object], values: list[object]) -> bool:
    return len(items) == len(values) and all(map(operator.is_, items, values))


def _follow_keys(items: Sequence[object], field: BlockField) -> bool:
    """Says whether each is one of this rank's keys in turn, or a tuple that begins with it."""
    return len(items) == len(field.values) and all(
        _is_key(item, key) or (type(item) is tuple and bool(item) and _is_key(item[0], key))
        for item, key in zip(items, field.values, strict=True)
    )


def _is_key(item: Any, key: Key) -> bool:
    """Compares without `==` on anything that could be an array."""
    if item is key:
        return True
    if type(item) is tuple and type(key) is tuple:
        return len(item) == len(key) and all(map(_is_key, item, key))
    return type(item) is type(key) and bool(item == key)


def _content(items: object, count: int) -> tuple[int, int] | None:
    try:
        return count, checksum(items)
    except Exception:  # Pickling runs the user's code.
        return None


def _agreed_field(call: Call, own: _Claim) -> str | None:
    """Names the field whose blocks the shards stand for, or gives None if they are shared."""
    claims: list[_Claim] = call.share(own, "shards")
    contents = {rank: claim.content for rank, claim in enumerate(claims)}
    odd = minority(contents)
    if not odd and own.content:
        if not set(own.suspects).intersection(*(claim.suspects for claim in claims)):
            return None
        found = "are as many as each rank's blocks and all alike, so they may be its own or shared"
    elif names := set(own.fields).intersection(*(claim.fields for claim in claims)):
        return min(names)
    else:
        found = "differ among the ranks" if odd else "cannot be pickled, and so cannot be compared"
    raise InvalidArgumentError(
        f"the shards {found}. To sum over blocks, pass the field itself, as in "
        "step.sum(function, state.u), and return zeros for a key that should not count. Other "
        "shards must be the same on every rank, such as range(n).",
        odd,
    )


def _can_change(item: object) -> bool:
    """Says whether the part of it that `_glimpse` reads can be written to."""
    if type(item) is tuple:
        return any(map(_can_change, item[:4]))
    return type(item) is np.ndarray or type(item) is list


def _without_folders(item: object) -> object:
    """Each rank may keep its copy of a file in a folder of its own."""
    if type(item) is tuple:
        return tuple(map(_without_folders, item[:4]))
    return item.rpartition("/")[2] if type(item) is str else item


def _sketch(items: Sequence[Any]) -> int:
    """Hashes what can be read in a few microseconds, which is alike if the shards are."""
    kinds = set(map(type, items)) if len(items) <= _MOST_SKETCHED else None
    if kinds == {int}:
        return hash(tuple(items))  # Unlike a string's, it is the same in every process.
    if kinds == {str}:
        return zlib.crc32("\0".join(items).encode(errors="replace"))
    return zlib.crc32(_glimpse(items[0]) + _glimpse(items[-1]))


def _glimpse(item: object) -> bytes:
    if type(item) is np.ndarray:
        return item.flat[:8].tobytes() if item.dtype.kind in "biufc" and item.itemsize <= 8 else b""
    if type(item) is tuple or type(item) is list:
        return b",".join([_glimpse(part) for part in item[:4] if type(part) is not list])
    if type(item) is str:
        return ascii(item[-80:]).encode()
    return (
        ascii(item).encode() if isinstance(item, int | float | np.number | slice | range) else b""
    )
