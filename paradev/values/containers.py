"""The containers that a State can hold, and walks over them that skip long runs of numbers."""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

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


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def namedtuple_classes(nest: Any) -> Iterator[Any]:
    """The class of each namedtuple in `nest`, and each such class that stands in it itself."""
    if is_namedtuple(nest):
        yield type(nest)
    elif isinstance(nest, type):
        yield nest
    if isinstance(nest, dict | list | tuple):
        for child in nest.items() if isinstance(nest, dict) else nest:
            yield from namedtuple_classes(child)


def defined_classes() -> list[type]:
    """Every namedtuple class of this process. Those that their modules still name come last."""
    found: list[type] = [tuple]
    for cls in found:
        found += type.__subclasses__(cls)
    named = [
        cls
        for cls in found
        if isinstance(getattr(cls, "_fields", None), tuple) and cls.__module__ != __name__
    ]
    return sorted(named, key=_is_named_by_its_module)


def _is_named_by_its_module(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {}).get(cls.__name__) is cls


def stand_in(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """A namedtuple that looks like the saved one, for when its class is not at hand."""
    return _stand_in_class(name, fields)._make(values)


@functools.cache
def _stand_in_class(name: str, fields: tuple[str, ...]) -> Any:
    # Loaded state is sent to other ranks, and pickle cannot find this class by its name.
    def reduce(self: tuple[Any, ...]) -> Any:
        return stand_in, (name, fields, tuple(self))

    base = collections.namedtuple("base", fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": reduce, "__module__": __name__})
