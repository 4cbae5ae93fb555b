"""The keys of a field's blocks, and the ranks among which they are dealt."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import xxhash

from paradev.status import InvalidArgumentError

Key = Any
"""An int, a str, or a tuple of keys."""


def run_of(count: int, rank: int, size: int) -> range:
    """Gives the places of a rank's keys. The first ranks get the odd ones, as in `step.sum`."""
    share, odd = divmod(count, size)
    return range(rank * share + min(rank, odd), (rank + 1) * share + min(rank + 1, odd))


def owner_of(place: int, count: int, size: int) -> int:
    """Gives the rank whose run has this place."""
    share, odd = divmod(count, size)
    return place // (share + 1) if place < odd * (share + 1) else (place - odd) // share


def plain_key(key: object) -> Key:
    """Gives a user's key in Python's own types, so that equal keys look and hash alike."""
    if type(key) is int or type(key) is str:
        return key
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    if isinstance(key, str):
        return str.__str__(key)
    if _is_integer(key):
        return int(key)  # type: ignore[call-overload]
    raise InvalidArgumentError(f"a key is an int, a str or a tuple of them, not {key!r:.80}")


def hash_of(key: Key) -> int:
    """Hashes a plain key, alike in every process."""
    return xxhash.xxh3_128_intdigest(ascii(key).encode())


def name_keys(keys: Sequence[Key], most: int = 8) -> str:
    return ", ".join(map(repr, keys[:most])) + f" and {len(keys) - most} more" * (len(keys) > most)


class Keys:
    """All the keys of a field, in the user's order. It never changes."""

    def __init__(self, keys: Iterable[Key], grid: tuple[int, ...] | None = None) -> None:
        self.all = tuple(keys)
        self.places = {key: place for place, key in enumerate(self.all)}
        self.grid = grid
        """The number of tiles along each axis, if they are tiles."""

    @classmethod
    def listed(cls, given: object) -> Keys:
        """Checks the argument of `Blocks`."""
        if _is_integer(given):
            given = range(given)  # type: ignore[call-overload]
        # The order of a set differs among processes. That of a dict's keys does not.
        is_unordered = isinstance(given, Set) and not hasattr(given, "mapping")
        if (
            not isinstance(given, Iterable)
            or isinstance(given, str | bytes | Mapping)
            or is_unordered
        ):
            raise InvalidArgumentError(f"Blocks takes a count or a list of keys, not {given!r:.80}")
        keys = cls(map(plain_key, given))
        if not keys.all:
            raise InvalidArgumentError("Blocks needs at least one key")
        if twice := [key for place, key in enumerate(keys.all) if keys.places[key] != place]:
            raise InvalidArgumentError(f"Blocks was given the key {twice[0]!r} twice")
        return keys

    @classmethod
    def of_grid(cls, given: Any) -> Keys:
        """Checks the argument of `Tiles`."""
        counts = list(given) if isinstance(given, Iterable) else [given]
        if not counts or not all(_is_integer(count) and count > 0 for count in counts):
            raise InvalidArgumentError(
                f"Tiles takes a count of tiles along each axis, such as (4, 2), not {given!r:.80}"
            )
        grid = tuple(map(int, counts))
        return cls(itertools.product(*map(range, grid)), grid)

    @functools.cached_property
    def digest(self) -> str:
        return f"{hash_of(self.all):032x}"

    def of_rank(self, rank: int, size: int) -> tuple[Key, ...]:
        run = run_of(len(self.all), rank, size)
        return self.all[run.start : run.stop]

    def owner(self, key: Key, size: int) -> int:
        return owner_of(self.places[key], len(self.all), size)


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
