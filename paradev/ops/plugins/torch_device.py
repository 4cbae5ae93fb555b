"""The device type TORCH, whose values are torch tensors on torch's default device.

This is a library like any plugin's, and is loaded only when the type is chosen. Its kernels cover
floating point, where torch and numpy mean the same. They decline whatever else they are given, and
all that torch refuses, so that numpy gives the answer or the error.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
from numpy.typing import DTypeLike

from paradev.ops.definitions import Axes, Shape
from paradev.ops.plugins.registration import DTypeLimits, register_device, register_kernel
from paradev.ops.registry import Kernel
from paradev.status import FailedPreconditionError
from paradev.values.arrays import Array

try:
    import torch
except ModuleNotFoundError as error:
    raise FailedPreconditionError(
        'the device type TORCH needs torch: pip install "paradev[torch]"'
    ) from error

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}
_NUMPY_DTYPES = {dtype: name for name, dtype in _TORCH_DTYPES.items()}
_REAL = (np.float32, np.float64)


def _copy_to_device(array: Array, memory: torch.Tensor) -> None:
    # torch takes no array that is read-only, or has a negative stride on an axis of length 1.
    is_usable = array.flags.writeable and min(array.strides, default=0) >= 0
    memory.copy_(torch.from_numpy(array if is_usable else array.copy()))


register_device(
    "TORCH",
    SimpleNamespace(
        allocate=lambda shape, dtype: torch.empty(shape, dtype=_TORCH_DTYPES[dtype]),
        copy_to_device=_copy_to_device,
        copy_to_host=lambda memory, array: torch.from_numpy(array).copy_(memory.detach()),
        describe=lambda memory: (memory.shape, _NUMPY_DTYPES[memory.dtype]),
        supports=_TORCH_DTYPES.__contains__,
    ),
    version=(1, 0),
)


def _add(op: str, function: Kernel, dtypes: DTypeLimits = _REAL) -> None:
    @functools.wraps(function, assigned=())
    def kernel(*inputs: object, **attrs: object) -> object:
        try:
            return function(*inputs, **attrs)
        except (RuntimeError, TypeError, ValueError, IndexError, OverflowError, AttributeError):
            return NotImplemented

    register_kernel(op, "TORCH", dtypes=dtypes, priority=0)(kernel)


def _kernel(dtypes: DTypeLimits = _REAL) -> Callable[[Kernel], None]:
    return lambda function: _add(function.__name__.rstrip("_"), function, dtypes)


def _promoted(*inputs: object) -> list[torch.Tensor]:
    """Casts to one dtype. As in numpy, a 0-d tensor counts fully, and a Python scalar does not."""
    dtypes = [x.dtype for x in inputs if isinstance(x, torch.Tensor)]
    dtype = functools.reduce(torch.promote_types, dtypes)
    return [torch.as_tensor(x, dtype=dtype) for x in inputs]


def _elementwise(function: Kernel) -> Kernel:
    def kernel(*inputs: object, dtype: DTypeLike | None = None) -> object:
        return function(*_promoted(*inputs)) if dtype is None else NotImplemented

    return kernel


_SAME_NAMES = """
    add subtract multiply divide maximum minimum negative positive absolute reciprocal square sqrt
    exp expm1 log log1p log2 log10 logaddexp sin cos tan arcsin arccos arctan sinh cosh tanh
    floor ceil trunc isnan isinf isfinite not_equal less less_equal greater greater_equal matmul
"""
for _name in _SAME_NAMES.split():
    _add(_name, _elementwise(getattr(torch, _name)))
_add("power", _elementwise(torch.pow))
_add("equal", _elementwise(torch.eq))


def _axes(x: torch.Tensor, axis: Axes) -> tuple[int, ...]:
    return np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def _reduction(function: Kernel) -> Kernel:
    def kernel(
        x: torch.Tensor, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
    ) -> object:
        if dtype is not None or not x.numel() or isinstance(axis, list):
            return NotImplemented
        axes = _axes(x, axis)  # To torch, no axes means all.
        return function(x, axes, keepdims) if axes else x

    return kernel


for _name, _function in {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}.items():
    _add(_name, _reduction(getattr(torch, _function)))
_add("logsumexp", _reduction(torch.logsumexp))


@_kernel()
def logsumexp_slopes(x: torch.Tensor, y: torch.Tensor, axis: Axes) -> object:
    if not (axes := _axes(x, axis)):
        return NotImplemented
    powers = (x - x.amax(axes, keepdim=True)).exp()
    return powers / powers.sum(axes, keepdim=True)


@_kernel({"condition": [np.bool_], "x": _REAL, "y": _REAL})
def where(condition: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> object:
    return torch.where(condition, *_promoted(x, y))


@_kernel([*_REAL, np.bool_])
def astype(x: torch.Tensor, dtype: DTypeLike, copy: bool = True) -> object:
    return x.to(_TORCH_DTYPES[np.dtype(dtype)]) if np.dtype(dtype) in _REAL else NotImplemented


@_kernel(None)
def reshape(x: torch.Tensor, shape: int | Shape) -> object:
    return x.reshape(shape)


@_kernel(None)
def transpose(x: torch.Tensor, axes: Shape | None = None) -> object:
    return x.permute(tuple(reversed(range(x.ndim)) if axes is None else axes))


@_kernel(None)
def zeros_like(x: torch.Tensor, dtype: DTypeLike | None = None) -> object:
    return torch.zeros_like(x) if dtype is None else NotImplemented


@_kernel(None)
def ones_like(x: torch.Tensor, dtype: DTypeLike | None = None) -> object:
    return torch.ones_like(x) if dtype is None else NotImplemented


# What the derivatives of the ops above are made of.


@_kernel(None)
def reshape_like(x: torch.Tensor, like: torch.Tensor) -> object:
    return x.reshape(like.shape)


@_kernel()
def conform(x: torch.Tensor, like: torch.Tensor) -> object:
    return x.to(like.dtype) if x.shape == like.shape else NotImplemented


@_kernel()
def broadcast_like(x: torch.Tensor, like: torch.Tensor) -> object:
    return torch.as_tensor(x, dtype=like.dtype).expand(like.shape)


@_kernel()
def sum_like(x: torch.Tensor, like: torch.Tensor) -> object:
    return x.sum_to_size(like.shape).to(like.dtype)


@_kernel()
def spread_like(
    y: torch.Tensor, like: torch.Tensor, *, axis: Axes, keepdims: bool, is_mean: bool
) -> object:
    axes = _axes(like, axis)
    y = y.reshape([1 if index in axes else n for index, n in enumerate(like.shape)])
    return (y / math.prod(like.shape[i] for i in axes) if is_mean else y).expand(like.shape)


@_kernel()
def cofactor(
    g: torch.Tensor, *operands: torch.Tensor, of: str, index: int, **attrs: object
) -> object:
    if of != "matmul" or min(x.ndim for x in operands) < 2:
        return NotImplemented
    d, left, right = _promoted(g, *operands)
    found = left.mT @ d if index else d @ right.mT
    return found.sum_to_size(operands[index].shape).to(g.dtype)
