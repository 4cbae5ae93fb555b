"""The containers that a State can hold, and walks over them that skip long runs of numbers."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from paradev.values.namedtuples import is_namedtuple

_CONTAINERS = (dict, OrderedDict, list, tuple)
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


@functools.lru_cache(maxsize=256)
def _is_atomic(kind: type) -> bool:
    return kind in _ATOMS or (issubclass(kind, np.generic) and not issubclass(kind, np.void))


def is_atom(value: Any) -> bool:
    """Whether it has no parts and cannot change."""
    return type(value) in _ATOMS or _is_atomic(value.__class__)


def are_atoms(values: Iterable[Any]) -> bool:
    kinds = set(map(type, values))
    return kinds <= _ATOMS or all(map(_is_atomic, kinds))


def is_container(value: Any) -> bool:
    return type(value) in _CONTAINERS or is_namedtuple(value)


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def item_of(container: Any, key: Any) -> Any:
    """None if it has no such item, or is no container."""
    if isinstance(container, dict):
        return container.get(key)
    is_there = isinstance(container, list | tuple) and type(key) is int and key < len(container)
    return container[key] if is_there and key >= 0 else None


def mapped(container: Any, function: Callable[[Any, Any], Any]) -> Any:
    """Its like with `function(key, item)` for each item but atoms, or itself if none changes."""
    values = container.values() if isinstance(container, dict) else container
    if are_atoms(values):
        return container
    items = [item if is_atom(item) else function(key, item) for key, item in entries(container)]
    if all(map(operator.is_, items, values)):
        return container
    if isinstance(container, dict):
        return type(container)(zip(container, items, strict=True))
    return items if isinstance(container, list) else tuple.__new__(type(container), items)
