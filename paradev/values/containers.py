"""The containers that a State and a checkpoint can hold, and the walks that all their users share.

`Nest` is for what travels between ranks: it takes any container, and visits every leaf. A State
may hold a million losses in a list, and must know which containers are one object. So these walks
take only the types that can be stored, skip runs of *atoms*, and keep what they do not change.

A file's namedtuples get their classes from here, without importing anything that the file names.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeGuard

import numpy as np

from paradev.values import records

Container = dict[Hashable, object] | list[object] | tuple[object, ...]
"""Or a record, whose items are its attributes."""

_CONTAINERS = (dict, OrderedDict, list, tuple)
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


@functools.lru_cache(maxsize=256)
def _is_atomic(kind: type) -> bool:
    return kind in _ATOMS or (issubclass(kind, np.generic) and not issubclass(kind, np.void))


def is_atom(value: Any) -> bool:
    """Says whether it has no parts and cannot change."""
    return type(value) in _ATOMS or _is_atomic(value.__class__)


def are_atoms(values: Iterable[object]) -> bool:
    kinds = set(map(type, values))
    return kinds <= _ATOMS or all(map(_is_atomic, kinds))


def is_container(value: object) -> TypeGuard[Container]:
    return type(value) in _CONTAINERS or is_namedtuple(value) or records.is_storable(value)


def opened(container: Any) -> Container:
    """Gives a record's attributes as a dict, and any other container as it is."""
    if isinstance(container, dict | list | tuple):
        return container
    return records.attributes(container)


def is_fixed(container: object) -> bool:
    """Says whether it keeps its items, as a tuple and a frozen dataclass do."""
    options = getattr(container, "__dataclass_params__", None)
    return isinstance(container, tuple) or bool(options and options.frozen)


def entries(container: Container) -> Iterable[tuple[Hashable, object]]:
    container = opened(container)
    return container.items() if isinstance(container, dict) else enumerate(container)


def item_of(container: object, key: Hashable) -> object:
    """Gives None if it has no such item, or is no container."""
    if records.is_storable(container):
        return getattr(container, key, None) if isinstance(key, str) else None
    if isinstance(container, dict):
        return container.get(key)
    if isinstance(container, list | tuple) and type(key) is int and 0 <= key < len(container):
        item: object = container[key]
        return item
    return None


def leaves(nest: object) -> Iterator[object]:
    """Yields what lies in nested containers and is neither one of them nor an atom."""
    if is_container(nest):
        nest = opened(nest)
        items = nest.values() if isinstance(nest, dict) else nest
        for item in () if are_atoms(items) else items:
            yield from leaves(item)
    elif not is_atom(nest):
        yield nest


def mapped(container: Container, function: Callable[[Hashable, object], object]) -> Container:
    """Replaces each item but the atoms by `function(key, item)`, in a copy if any changes."""
    if (fields := opened(container)) is not container:
        new: Any = mapped(fields, function)
        return container if new is fields else records.assembled(type(container), new)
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


def classes_in(nest: object) -> Iterator[Any]:
    """Yields the class of each namedtuple and record in `nest`, and each class that it holds."""
    if records.is_storable(nest):
        yield type(nest)
        nest = [part for part in records.attributes(nest).values() if not isinstance(part, type)]
    elif is_namedtuple(nest):
        yield type(nest)
    elif isinstance(nest, type):
        yield nest
    if isinstance(nest, dict | list | tuple):
        for child in nest.items() if isinstance(nest, dict) else nest:
            yield from classes_in(child)


def defined_classes() -> list[type]:
    """Lists this process's namedtuple classes. Those that their modules still name come last."""
    named = [
        cls
        for cls in records.subclasses(tuple)
        if isinstance(getattr(cls, "_fields", None), tuple) and cls.__module__ != __name__
    ]
    return sorted(named, key=_is_named_by_its_module)


def _is_named_by_its_module(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {}).get(cls.__name__) is cls


def stand_in(name: str, fields: tuple[str, ...], values: tuple[object, ...]) -> object:
    """Makes a namedtuple that looks like the saved one, for when its class is not at hand."""
    return _stand_in_class(name, fields)._make(values)


@functools.cache
def _stand_in_class(name: str, fields: tuple[str, ...]) -> Any:
    # Loaded state is sent to other ranks, and pickle cannot find this class by its name.
    def reduce(self: tuple[object, ...]) -> object:
        return stand_in, (name, fields, tuple(self))

    base = collections.namedtuple("base", fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": reduce, "__module__": __name__})
