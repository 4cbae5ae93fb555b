"""The kinds of value that travel as arrays, and how each gets there and back."""

from __future__ import annotations

import enum
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import NotImplementedType
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from paradev.values.adapters import Slot
from paradev.values.arrays import Array

Reduction = tuple[Callable[..., object], tuple[object, ...]]
"""A function and its arguments, as `__reduce__` gives them."""


class Handle:
    """The base of `ParallelTensor`, which lives further up."""

    __slots__ = ()

    def numpy(self) -> Array:
        raise NotImplementedError


class Kind(enum.IntEnum):
    """What a leaf is, and so what is made of its array at the other end. Ranks send the number."""

    ARRAY = enum.auto()
    NUMPY_SCALAR = enum.auto()
    PYTHON_SCALAR = enum.auto()
    TENSOR = enum.auto()
    TORCH = enum.auto()
    OBJECT = enum.auto()
    JAX = enum.auto()


class Traits(NamedTuple):
    """What a JAX array is beyond its items. `from_array` takes it in place of a leaf."""

    dtype: str
    is_weak: bool
    beside: Any = None
    """An array on whose devices it belongs."""


Pin = Callable[[], object]
"""Gives a leaf again, or an equal one if its library has deleted it and that can be undone."""


class LeafAdapter(ABC):
    """What paradev must know of another library's arrays, to take them as it takes numpy's."""

    @abstractmethod
    def is_leaf(self, value: object, /) -> bool:
        """Says whether it is one of the library's arrays, and a numpy array can stand for it."""

    @abstractmethod
    def to_array(self, leaf: object, /) -> Array:
        """Gives a view of a leaf where one is possible, and otherwise a copy."""

    @abstractmethod
    def from_array(self, array: Array, like: object = None, /) -> object:
        """Makes a leaf that may share `array`'s memory, on the device of the leaf `like`."""

    @abstractmethod
    def copy(self, leaf: object, /) -> object:
        """Gives a leaf that later writes to this one do not reach."""

    @abstractmethod
    def describe(self, leaf: object, /) -> str:
        """Gives a leaf's dtype and shape, as in `float32[2, 3]`, without reading it."""

    def traits(self, leaf: object, /) -> Traits | None:
        """Gives what `from_array` needs to make the like of a leaf in another process."""
        return None

    def pin(self, leaf: object, /) -> Pin | None:
        """Keeps the contents of an immutable leaf from being freed. None if they have been."""
        return lambda: leaf

    def describe_refused(self, value: object, /) -> str | None:
        """Says what it is, if it is one of the library's arrays but no leaf."""
        return None

    @abstractmethod
    def target(self, leaf: object, /) -> Array:
        """Gives a view of an `out`, or else a subclass of array that passes an assignment on.

        It raises InvalidArgumentError if the leaf cannot be written to.
        """

    def reduce(self, leaf: object, /) -> Reduction | NotImplementedType | None:
        """Says how to pickle a leaf, as `reducer_override` does. None sends just its array."""
        return None

    def generator_reader(self, value: object, /) -> Callable[[], Array] | None:
        """Gives what reads a random generator's state. The library's module means its default."""
        return None


# To add a library, give it a `Kind`, a row here, and a module with its adapter.
_SLOTS = {
    Kind.TORCH: Slot[LeafAdapter]("torch", "leaves"),
    Kind.JAX: Slot[LeafAdapter]("jax", "leaves"),
}

ADAPTED_KINDS = frozenset(_SLOTS)
"""The kinds of other libraries' arrays."""
ARRAY_KINDS = ADAPTED_KINDS | {Kind.ARRAY, Kind.TENSOR}
TENSOR_KINDS = ARRAY_KINDS - {Kind.JAX}
"""The kinds that become tensors unasked. A traced function and `run` keep JAX's as they are."""

Wrap = Callable[[Array], Any]
"""Makes a tensor of the calling device from an array that nothing else holds."""


def kind_of(value: object) -> Kind:
    """Classifies a leaf. Whatever cannot travel as an array is an `OBJECT`, and is pickled."""
    if isinstance(value, np.ndarray):
        # A mask or a unit would be lost on the way, so such arrays travel whole.
        is_plain = type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject
        return Kind.ARRAY if is_plain else Kind.OBJECT
    if isinstance(value, Handle):
        return Kind.TENSOR
    if isinstance(value, np.generic):
        return Kind.OBJECT if isinstance(value, str | bytes) else Kind.NUMPY_SCALAR
    if isinstance(value, int):
        return Kind.PYTHON_SCALAR if -(2**63) <= value < 2**63 else Kind.OBJECT
    if isinstance(value, float | complex):
        return Kind.PYTHON_SCALAR
    for kind, slot in _SLOTS.items():
        if sys.modules.get(slot.library) and slot.adapter.is_leaf(value):
            return kind
    return Kind.OBJECT


def adapter_of(kind: Kind) -> LeafAdapter:
    """Gives the adapter for one of `ADAPTED_KINDS`, and imports its library if need be."""
    return _SLOTS[kind].adapter


def is_jax_array(value: object) -> bool:
    adapter = _SLOTS[Kind.JAX].if_in_use()
    return adapter is not None and adapter.is_leaf(value)


def generator_reader(value: object) -> Callable[[], Array] | None:
    """Gives what reads the state of another library's generator, or None for other values."""
    return next(filter(None, (each.generator_reader(value) for each in _adapters_in_use())), None)


def _adapters_in_use() -> list[LeafAdapter]:
    return [adapter for slot in _SLOTS.values() if (adapter := slot.if_in_use())]


def is_object_array(value: object) -> TypeGuard[Array]:
    """Says whether it is an array of objects, which has rows but travels pickled."""
    return type(value) is np.ndarray and value.dtype.hasobject


def object_name(value: object) -> str:
    """Says what a value of `Kind.OBJECT` is, for an error that refuses it."""
    if is_object_array(value):
        return f"an array of dtype {value.dtype}"
    if type(value) is int:
        return "an integer beyond 64 bits"
    for adapter in _adapters_in_use():
        if name := adapter.describe_refused(value):
            return name
    return "None" if value is None else f"of type {type(value).__name__}"


def as_array(value: Any, kind: Kind) -> Array:
    """Gives a leaf of that kind as an array, which is a view where one is possible."""
    if kind is Kind.TENSOR:
        value = value.numpy()
    elif kind in _SLOTS:
        return _SLOTS[kind].adapter.to_array(value)
    return np.asarray(value)


def contiguous(array: Array) -> Array:
    """Gives the array itself if native code can read it, and otherwise a copy."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def restore(array: Array, kind: Kind, wrap: Wrap, like: object = None) -> Any:
    """Undoes `as_array`. Another library's array goes to the device of the leaf `like`."""
    if kind is Kind.ARRAY:
        return array
    if kind is Kind.TENSOR:
        return wrap(array)
    if kind in _SLOTS:
        return _SLOTS[kind].adapter.from_array(array, like)
    if array.ndim:
        return array
    return array.item() if kind is Kind.PYTHON_SCALAR else array[()]
