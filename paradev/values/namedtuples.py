"""Classes for stored namedtuples, found without importing anything that a file names."""

import collections
import functools
import sys
from collections.abc import Iterator
from typing import Any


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
