"""Records: instances of dataclasses, and of the classes that are registered with JAX.

A record is taken apart into its attributes, and put together without `__init__`. That may take
other arguments, and `__post_init__` has already had its effect on the values. Only where a nest
holds a class that JAX knows do its own two functions serve, since they say which parts are static.
"""

from __future__ import annotations

import dataclasses
import datetime
import enum
import functools
import inspect
import numbers
import pathlib
import sys
import types
import zlib
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from paradev.values.arrays import byte_chunks
from paradev.values.leaves import ARRAY_KINDS, Kind, as_array, kind_of

_LITERALS = (type(None), str, bytes, numbers.Number, np.generic, np.dtype, pathlib.PurePath)
_LONGEST_SPELLING = 120


class _Class(NamedTuple):
    """What holds for all instances of a class."""

    is_dataclass: bool
    is_its_attributes: bool
    """Whether they hold nothing else, as those of a subclass of dict do."""
    defaults: dict[str, object]
    """Those of the fields that `__init__` leaves to the class."""
    caches: frozenset[str]
    """The attributes that come and go, and are no part of the value."""
    statics: frozenset[str]
    slots: dict[str, Any]


@functools.lru_cache(maxsize=1024)
def _class_of(cls: Any) -> _Class | None:
    """Gives None if it cannot be a record's, as paradev's own and Python's containers cannot."""
    package = str(cls.__module__).partition(".")[0]
    is_ours = package == "paradev" and not issubclass(cls, Unknown)
    is_namedtuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    if is_ours or is_namedtuple or package in ("builtins", "collections", "numpy"):
        return None
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    members = [pair for base in cls.__mro__[:-1] for pair in vars(base).items()]
    is_native = any(name == "__new__" and type(x) is not staticmethod for name, x in members)
    caches = [name for name, x in members if isinstance(x, functools.cached_property)]
    return _Class(
        dataclasses.is_dataclass(cls),
        not (is_native or issubclass(cls, enum.Enum)),
        {f.name: f.default for f in fields if not f.init and f.default is not dataclasses.MISSING},
        frozenset([*caches, "__orig_class__"]),
        frozenset(field.name for field in fields if field.metadata.get("static")),
        {name: x for name, x in reversed(members) if isinstance(x, types.MemberDescriptorType)},
    )


def _facts(value: Any) -> _Class | None:
    return _class_of(value.__class__)


def _is_registered(value: object) -> bool:
    trees = sys.modules.get("jax.tree_util")
    return trees is not None and not trees.all_leaves([value])


def is_record(value: object) -> bool:
    found = _facts(value)
    if found is None:
        return False
    if found.is_dataclass and found.is_its_attributes:
        return True
    # JAX's sparse arrays are registered too, but their indices must not be added.
    return _is_registered(value) and not hasattr(value, "todense")


def is_storable(value: object) -> bool:
    """Says whether it is a record that a State keeps by its attributes."""
    found = _facts(value)
    if not (found and found.is_its_attributes and (found.is_dataclass or _is_registered(value))):
        return False
    return not (has_state_dict(value) and sys.modules.get("torch"))  # That would be a live object.


def has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def own_attributes(value: object) -> dict[str, Any]:
    """Gives those in any object's dict and in its slots."""
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or ())


def attributes(record: object) -> dict[Any, Any]:
    found, own = _facts(record), own_attributes(record)
    assert found
    for name in found.caches:
        own.pop(name, None)
    return found.defaults | own if found.defaults else own


def assembled(cls: type, values: Mapping[Any, object]) -> Any:
    record: object = object.__new__(cls)
    _write(record, values)
    return record


def refill(record: object, values: Mapping[Any, object]) -> None:
    """Gives the record these attributes, and no others."""
    for name in own_attributes(record).keys() - values.keys():
        object.__delattr__(record, name)
    _write(record, values)


def _write(record: object, values: Mapping[Any, object]) -> None:
    """Passes setters by. They have had their effect, and a file must not be able to call one."""
    found = _facts(record)
    assert found
    for name, value in values.items():
        if name in found.slots:
            found.slots[name].__set__(record, value)
        else:
            object.__getattribute__(record, "__dict__")[name] = value


class Shell(NamedTuple):
    """A record without the fields that hold its values."""

    cls: type
    statics: dict[str, object]
    """What is the same on every rank, whatever its type."""
    tree: Any = None
    """JAX's description, if the class is registered."""

    @staticmethod
    def of(record: object) -> tuple[Shell, dict[Hashable, object]]:
        """Takes a record apart, and also gives those fields."""
        cls = type(record)
        if _is_registered(record):
            flatten = sys.modules["jax.tree_util"].tree_flatten_with_path
            children, tree = flatten(record, is_leaf=lambda part: part is not record)
            fields: dict[Hashable, object] = {
                getattr(key, "name", index): child for index, ((key,), child) in enumerate(children)
            }
            return Shell(cls, {"": tree.node_data()[1]}, tree), fields
        found, own = _facts(record), attributes(record)
        assert found
        statics = {name: own.pop(name) for name in found.statics if name in own}
        return Shell(cls, statics), own

    def filled(self, fields: dict[Hashable, object]) -> Any:
        if self.tree is None:
            return assembled(self.cls, {**fields, **self.statics})
        return self.tree.unflatten(list(fields.values()))


def is_static(leaf: object) -> bool:
    """Says whether a leaf inside a record is to be kept as it is, since it is no quantity.

    A quantity that cannot travel as an array, such as a Fraction, is not: it must be refused.
    """
    if isinstance(leaf, enum.Enum):
        return True
    if (kind := kind_of(leaf)) is Kind.JAX:
        return str(getattr(leaf, "dtype", "")).startswith("key")
    is_quantity = isinstance(leaf, numbers.Number | Mapping | datetime.timedelta)
    return kind is Kind.OBJECT and not (leaf is None or is_quantity or _is_like_an_array(leaf))


def _is_like_an_array(value: object) -> bool:
    has_shape = hasattr(type(value), "shape") and not isinstance(value, np.dtype)
    return has_shape or hasattr(type(value), "__array__")


def is_constant(value: object) -> bool:
    """Says whether an object can be taken not to change: it has a name, or is hashed by value."""
    if _is_like_an_array(value):
        return False
    hasher: object = type(value).__hash__
    is_named = hasattr(value, "__name__") or isinstance(value, functools.partial)
    return is_named or _is_torch_dtype(value) or hasher not in (None, object.__hash__)


def _is_torch_dtype(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def spelled(value: object) -> str:
    """Describes any value in a line, which is the same for equal values in all processes."""
    try:
        text = _spelled(value)
    except RecursionError:
        text = type(value).__qualname__
    if len(text) <= _LONGEST_SPELLING:
        return text
    return f"{text[:_LONGEST_SPELLING]}... #{zlib.crc32(text.encode(errors='replace')):08x}"


def _spelled(value: Any) -> str:
    """Unlike `repr` or a pickle, it has no addresses, and no order that hashing has decided."""
    name = type(value).__qualname__
    if isinstance(value, enum.Enum):
        return f"{name}.{value.name}"
    if isinstance(value, _LITERALS) or _is_torch_dtype(value):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_spelled, value))})"
    if isinstance(value, set | frozenset | dict):
        items = value.items() if isinstance(value, dict) else value
        return f"{{{', '.join(sorted(map(_spelled, items)))}}}"
    if (kind := kind_of(value)) in ARRAY_KINDS:
        array, checksum = as_array(value, kind), 0
        for chunk in byte_chunks(array):
            checksum = zlib.crc32(chunk.data, checksum)
        return f"{array.dtype}{list(array.shape)} #{checksum:08x}"
    if isinstance(value, types.ModuleType) or (callable(value) and hasattr(value, "__name__")):
        return str(getattr(value, "__qualname__", value.__name__))
    if is_storable(value):
        return name + _spelled(attributes(value))
    try:
        parts = value.__reduce_ex__(4)[1:]
    except Exception:  # Pickling runs the object's own code. A lock is just a lock.
        return name
    return name + _spelled([list(x) if hasattr(x, "__next__") else x for x in parts if x])


@dataclasses.dataclass(eq=False, repr=False)
class Unknown:
    """The base of what stands for a stored record whose class this process lacks."""

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__qualname__}({fields})"

    def __reduce__(self) -> tuple[object, ...]:
        return stand_in, (type(self).__qualname__, vars(self))


def stand_in(name: str, values: Mapping[str, object]) -> object:
    return assembled(_stand_in_class(name), values)


@functools.cache
def _stand_in_class(name: str) -> type:
    return type(name, (Unknown,), {"__module__": __name__})


def find_class(module: str, name: str, fields: Collection[object]) -> type | None:
    """Gives this process's record class of that qualified name. It imports nothing.

    A file chooses the name, so a class with a finaliser is passed over: that would run on the
    file's values. One of another module may be a mere namesake, unless it has these fields.
    """

    def fits(cls: Any) -> bool:
        if hasattr(cls, "__del__") or inspect.isabstract(cls) or not makes_records(cls):
            return False
        declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        return cls.__module__ == module or all(field.name in fields for field in declared)

    named = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(named, type) and fits(named):
        return named
    found = [cls for cls in subclasses(object) if cls.__qualname__ == name and fits(cls)]
    return max(reversed(found), key=lambda cls: cls.__module__ == module, default=None)


def makes_records(cls: type) -> bool:
    found = _class_of(cls)
    if not (found and found.is_its_attributes) or issubclass(cls, Unknown):
        return False
    return found.is_dataclass or _is_registered(object.__new__(cls))


def subclasses(base: type) -> list[type]:
    """Lists those at any depth. Of two siblings, the newer comes later."""
    found, seen = [base], set[int]()
    for cls in found:
        children: list[type] = type.__subclasses__(cls)
        found += [child for child in children if id(child) not in seen]
        seen.update(map(id, children))
    return found
