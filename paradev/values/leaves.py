"""The kinds of value that travel as arrays, and how each gets there and back."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np

from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array

# Torch and ml_dtypes share these names, but convert them only by way of integers.
_NARROW_FLOATS = ("bfloat16", "float8_")


class Handle:
    """The base of `ParallelTensor`, which lives further up."""

    __slots__ = ()

    def numpy(self) -> Array:
        raise NotImplementedError


class Kind(enum.IntEnum):
    ARRAY = enum.auto()
    NUMPY_SCALAR = enum.auto()
    PYTHON_SCALAR = enum.auto()
    TENSOR = enum.auto()
    TORCH = enum.auto()
    OBJECT = enum.auto()


Wrap = Callable[[Array], Any]
"""Makes a tensor of the calling device from an array that nothing else holds."""


def kind_of(value: object) -> Kind:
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
    torch = sys.modules.get("torch")
    is_tensor = torch and isinstance(value, torch.Tensor)
    return Kind.TORCH if is_tensor and _is_dense(value, torch) else Kind.OBJECT


def _is_dense(tensor: Any, torch: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def is_object_array(value: object) -> TypeGuard[Array]:
    """Such an array has rows like any other, but travels pickled."""
    return type(value) is np.ndarray and value.dtype.hasobject


def object_name(value: Any) -> str:
    """What a value of `Kind.OBJECT` is, for an error that refuses it."""
    if is_object_array(value):
        return f"an array of dtype {value.dtype}"
    if type(value) is int:
        return "an integer beyond 64 bits"
    if type(value).__module__.startswith("torch") and hasattr(value, "layout"):
        return "a sparse, nested or quantized torch tensor"
    return "None" if value is None else f"of type {type(value).__name__}"


def as_array(value: Any, kind: Kind) -> Array:
    """A view where one is possible."""
    if kind is Kind.TENSOR:
        value = value.numpy()
    elif kind is Kind.TORCH:
        value = _from_torch(value)
    return np.asarray(value)


def contiguous(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def restore(array: Array, kind: Kind, wrap: Wrap, like: Any = None) -> Any:
    if kind is Kind.ARRAY:
        return array
    if kind is Kind.TENSOR:
        return wrap(array)
    if kind is Kind.TORCH:
        return to_torch(array, like)
    if array.ndim:
        return array
    return array.item() if kind is Kind.PYTHON_SCALAR else array[()]


def _from_torch(tensor: Any) -> Any:
    name = str(tensor.dtype).removeprefix("torch.")
    try:
        if not name.startswith(_NARROW_FLOATS):
            return tensor.numpy(force=True)
        import ml_dtypes

        integer = getattr(sys.modules["torch"], f"int{8 * tensor.dtype.itemsize}")
        return tensor.resolve_neg().view(integer).numpy(force=True).view(getattr(ml_dtypes, name))
    except (TypeError, RuntimeError) as error:
        raise InvalidArgumentError(f"cannot read this torch tensor: {error}") from error


def to_torch(array: Array, like: Any = None) -> Any:
    """A view, unless `like` is a tensor on another device."""
    import torch

    if (name := array.dtype.name).startswith(_NARROW_FLOATS):
        tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    else:
        tensor = torch.from_numpy(array)
    return tensor if like is None else tensor.to(like.device)


def as_gradient(total: Any, parameter: Any, *, is_sparse: bool) -> Any:
    """A dense sum in the form that autograd gives, which fused and sparse optimisers rely on."""
    if is_sparse:
        return total.to(parameter.device).to_sparse(1)
    if parameter.is_cpu and parameter.is_contiguous():
        return total
    return sys.modules["torch"].empty_like(parameter).copy_(total)
