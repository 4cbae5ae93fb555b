"""The user's `out=`: checking it against a result, and writing the result into it."""

from __future__ import annotations

import numpy as np

from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, DType
from paradev.values.leaves import ADAPTED_KINDS, Kind, adapter_of, as_array, kind_of, object_name
from paradev.values.nests import OpenNest

Writes = list[tuple[Array, Array]]
"""Each array of an `out`, with the one whose values it is to get."""


def checked_target(out: object, dtype: DType, shape: tuple[int, ...], role: str = "out") -> Array:
    """Gives a leaf of an `out` as an array. `role` names it in an error."""
    kind = kind_of(out)
    if kind is not Kind.ARRAY and kind not in ADAPTED_KINDS:
        raise InvalidArgumentError(f"{role} must be a writable array, not {type(out).__name__}")
    target = as_array(out, kind) if kind is Kind.ARRAY else adapter_of(kind).target(out)
    if not target.flags.writeable:
        raise InvalidArgumentError(f"{role} is read-only")
    if (target.dtype.newbyteorder("="), target.shape) != (dtype.newbyteorder("="), shape):
        raise InvalidArgumentError(
            f"{role} must be {dtype}{list(shape)}, not {target.dtype}{list(target.shape)}"
        )
    return target


def checked_writes(out: object, value: object, role: str = "out") -> Writes:
    """Matches the arrays of `out` with those of a value. Where `out` has None, so must that."""
    targets, sources = OpenNest(out), OpenNest(value)
    if targets.keys != sources.keys:
        raise InvalidArgumentError(f"{role} must have the same keys and nesting as the result")
    writes = []
    for target, source in zip(targets.leaves, sources.leaves, strict=True):
        if source is None and target is None:
            continue
        if (kind := kind_of(source)) is Kind.OBJECT:
            raise InvalidArgumentError(f"{role} cannot hold a value that is {object_name(source)}")
        array = as_array(source, kind)
        writes.append((checked_target(target, array.dtype, array.shape, role), array))
    return writes


def write(writes: Writes) -> None:
    for target, array in writes:
        target[...] = array  # numpy copies nothing if the two are the same memory.


def copy_into(out: object, value: object) -> None:
    """Writes a nest into the arrays of `out`, none of which changes unless all fit."""
    write(checked_writes(out, value))


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def can_stand_for(target: Array, array: Array) -> bool:
    """Whether a transfer can write into the target what it would write into the array."""
    is_alike = (type(target), target.dtype, target.shape) == (np.ndarray, array.dtype, array.shape)
    return is_alike and target.flags.c_contiguous and target.flags.aligned
