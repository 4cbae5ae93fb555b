"""Reductions along the axes of one component."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from paradev.ops.definitions import Axes, InputDType, Shape
from paradev.ops.derivatives import (
    CONSTANT,
    Applied,
    Derivative,
    Tensor,
    is_real,
    linear,
    over_nonzero,
    per_input,
    summed,
    widened,
)
from paradev.ops.registry import Kernel, NumpyFunction, builtin
from paradev.values.arrays import Array

_SAFE_LOG = 60
"""Within this of 0, the terms that count in a sum of exponentials are normal float32 numbers."""

Reduction = Callable[..., Array]
Reducer = Callable[[Tensor, str], Tensor]
"""Applies the named reduction, and gives a result that broadcasts against its input."""


def shares_of_extreme(x: Tensor, extreme: Tensor, reduce: Reducer) -> Tensor:
    """Gives the slopes of a maximum or minimum. A tie is shared."""
    is_extreme = x == extreme
    return is_extreme / reduce(is_extreme, "sum")


def _spread(applied: Applied, y: Tensor, is_mean: bool = False) -> Tensor:
    attrs = applied.attrs
    axis, keepdims = attrs.get("axis"), attrs.get("keepdims", False)
    x = applied.inputs[0]
    return applied.call("spread_like", y, x, axis=axis, keepdims=keepdims, is_mean=is_mean)


def _gather_back(
    applied: Applied, h: Tensor, g: Tensor, like: Tensor, is_mean: bool, **attrs: object
) -> Tensor:
    return applied.call("mean" if is_mean else "sum", h, **attrs)


@builtin(transpose=_gather_back)
def spread_like(y: Array, like: Array, /, *, axis: Axes, keepdims: bool, is_mean: bool) -> Array:
    """Transposes a sum or a mean of `like`."""
    result = np.empty(like.shape, y.dtype)
    if y.ndim and not keepdims:
        y = y.reshape(_kept_shape(like.shape, axis))
    if is_mean and like.size:
        y = y.astype(widened(y.dtype), copy=False) / (like.size // y.size)
    result[...] = y
    return result


@functools.lru_cache(1024)
def _kept_shape(shape: Shape, axis: int | tuple[int, ...]) -> Shape:
    axes = normalize_axis_tuple(axis, len(shape))
    return tuple([1 if index in axes else length for index, length in enumerate(shape)])


def _sloped(slopes: Callable[[Applied, Tensor, Reducer], Tensor]) -> Derivative:
    """Makes the rules of a reduction from its slope along each element of the input."""

    def found(applied: Applied) -> Tensor:
        def reduce(x: Tensor, name: str) -> Tensor:
            return applied.call(name, x, axis=applied.attrs.get("axis"), keepdims=True)

        return slopes(applied, applied.inputs[0], reduce)

    def push(applied: Applied, d: Tensor, index: int) -> Tensor:
        attrs = {key: value for key, value in applied.attrs.items() if key in ("axis", "keepdims")}
        return applied.call("sum", d * found(applied), **attrs)

    return Derivative(per_input(lambda a, g, index: _kept(a, g) * found(a)), summed(push))


def _kept(applied: Applied, y: Tensor) -> Tensor:
    """Shapes an output or its cotangent so that it broadcasts against the input."""
    is_aligned = applied.attrs.get("keepdims") or applied.attrs.get("axis") is None
    return y if is_aligned else _spread(applied, y)


def _of_variance(applied: Applied, x: Tensor, reduce: Reducer) -> Tensor:
    mean = reduce(x, "mean")
    freedom = reduce(np.ones_like(x, bool), "sum") - applied.attrs.get("ddof", 0)
    return (x - mean) * applied.call("conform", 2 / freedom, mean)


def _of_deviation(applied: Applied, x: Tensor, reduce: Reducer) -> Tensor:
    """Gives 0 where there is no spread, which is the kink's subgradient."""
    # The mean of equal values may be rounded, and only a second centring gives them exact zeros.
    slopes = _of_variance(applied, x - reduce(x, "mean"), reduce)
    return over_nonzero(slopes, 2 * _kept(applied, *applied.outputs))


def _along(applied: Applied, direction: Tensor, index: int) -> Tensor:
    """Gives the derivative by one input. It is symmetric, and so serves both modes."""
    inputs = list(applied.inputs)
    if index:
        inputs[index] = direction
    else:
        inputs.append(direction)
    return applied.call("prod_slopes", *inputs, **applied.attrs)


@builtin(derivative=Derivative(per_input(_along), summed(_along)))
def prod_slopes(x: Array, /, *directions: Array, axis: Axes) -> Array:
    """Gives for each element the product of the others, differentiated along each direction.

    These are the derivatives of `prod` to any order. They never divide, so zeros are no exception.
    """
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim) if x.ndim else ()
    front = tuple(range(len(axes)))
    shape = np.moveaxis(x, axes, front).shape
    count, width = math.prod(shape[: len(axes)]), math.prod(shape[len(axes) :])
    # A number has a term for each subset of the directions. The wide exponent of a long double
    # holds partial products that the dtype cannot. Ones fill up to a power of two.
    terms = np.zeros((2 ** len(directions), 2 ** (count - 1).bit_length(), width), np.longdouble)
    terms[0] = 1
    for index, given in enumerate((x, *directions)):
        terms[2**index // 2, :count] = np.moveaxis(given, axes, front).reshape(count, width)
    slopes = _of_others(terms)[-1, :count].reshape(shape)
    return np.moveaxis(slopes, front, axes).astype(x.dtype)


def _of_others(terms: Array) -> Array:
    others = np.zeros_like(terms)
    if terms.shape[1] == 1:
        others[0] = 1
    else:
        even, odd = terms[:, ::2], terms[:, 1::2]
        beyond_pair = _of_others(_times(even, odd))
        others[:, ::2], others[:, 1::2] = _times(beyond_pair, odd), _times(beyond_pair, even)
    return others


def _times(left: Array, right: Array) -> Array:
    """Multiplies by Leibniz's rule: each direction goes to one factor or the other."""
    product = np.zeros_like(left)
    for subset in range(len(left)):
        for part in range(subset + 1):
            if part & subset == part:
                product[subset] += left[part] * right[subset ^ part]
    return product


def _of_product(applied: Applied, x: Tensor, reduce: Reducer) -> Tensor:
    return applied.call("prod_slopes", x, axis=applied.attrs.get("axis"))


def _plain(function: Reduction) -> Kernel:
    def kernel(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
        return function(np.asarray(x), axis, keepdims=keepdims)

    return kernel


def _with_dtype(function: Reduction) -> Kernel:
    def kernel(
        x: Array, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> Array:
        return function(np.asarray(x), axis, dtype, keepdims=keepdims)

    return kernel


def _with_ddof(function: Reduction) -> Kernel:
    def kernel(
        x: Array,
        /,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Array:
        return function(np.asarray(x), axis, dtype, ddof=ddof, keepdims=keepdims)

    return kernel


_UFUNCS: dict[NumpyFunction, np.ufunc] = {np.sum: np.add, np.max: np.maximum, np.min: np.minimum}


def _add(
    function: NumpyFunction, form: Callable[[Reduction], Kernel], derivative: Derivative
) -> None:
    def dtype_rule(
        source: InputDType, dtype: DTypeLike | None = None, **attrs: object
    ) -> DTypeLike:
        if dtype is not None and np.dtype(dtype).hasobject:
            return dtype
        chosen = {} if dtype is None else {"dtype": dtype}
        return np.asarray(function(np.zeros(1, source), **chosen)).dtype

    ufunc = _UFUNCS.get(function)  # It, or else the method, spares numpy's dispatch.
    kernel = form(ufunc.reduce if ufunc else getattr(np.ndarray, function.__name__))
    kernel.__name__ = function.__name__
    builtin(function, dtype=dtype_rule, derivative=derivative)(kernel)


_EXTREME = _sloped(lambda a, x, reduce: shares_of_extreme(x, _kept(a, *a.outputs), reduce))

_add(np.argmax, _plain, CONSTANT)
_add(np.argmin, _plain, CONSTANT)
_add(np.any, _plain, CONSTANT)
_add(np.all, _plain, CONSTANT)
_add(np.max, _plain, _EXTREME)
_add(np.min, _plain, _EXTREME)
_add(np.sum, _with_dtype, linear("sum", lambda applied, g, x, **_: _spread(applied, g)))
_add(np.mean, _with_dtype, linear("mean", lambda applied, g, x, **_: _spread(applied, g, True)))
_add(np.prod, _with_dtype, _sloped(_of_product))
_add(np.var, _with_ddof, _sloped(_of_variance))
_add(np.std, _with_ddof, _sloped(_of_deviation))


def _real_dtype(source: InputDType, **attrs: object) -> DTypeLike:
    dtype = np.dtype(source)
    if not is_real(dtype) and dtype.kind not in "biu":
        raise TypeError("it takes real numbers")
    return dtype if is_real(dtype) else np.float64


def _of_softmax(applied: Applied, d: Tensor, index: int) -> Tensor | None:
    """Multiplies by the Jacobian, which is symmetric and so serves both modes."""
    if index:
        return None
    shares = applied.outputs[0]
    weighted = d * shares
    whole = applied.call("sum", weighted, axis=applied.attrs["axis"], keepdims=True)
    return weighted - shares * whole


@builtin(derivative=Derivative(per_input(_of_softmax), summed(_of_softmax)))
def logsumexp_slopes(x: Array, y: Array, /, *, axis: Axes) -> Array:
    """Gives the softmax of `x`. Its logsumexp `y` only saves work."""
    shares = np.exp(x - (y if y.ndim in (0, x.ndim) else y.reshape(_kept_shape(x.shape, axis))))
    # Rounding takes the log of the sum out of a large `y`, as in a row that is masked with -1e9.
    if x.itemsize < 4 or not np.maximum.reduce(np.abs(y), None, initial=0) < _SAFE_LOG:
        shares = shares / np.add.reduce(shares, axis, widened(x.dtype), keepdims=True)
    return np.asarray(shares, x.dtype)


def _of_logsumexp(applied: Applied, x: Tensor, reduce: Reducer) -> Tensor:
    return applied.call("logsumexp_slopes", x, *applied.outputs, axis=applied.attrs.get("axis"))


@builtin(dtype=_real_dtype, derivative=_sloped(_of_logsumexp))
def logsumexp(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    x = np.asarray(x)
    dtype = np.dtype(_real_dtype(x.dtype))
    x = x.astype(widened(dtype), copy=False)
    with np.errstate(all="ignore"):
        # Finding each peak costs as much as the rest, and only sums far from 1 need the shift.
        result = np.log(np.add.reduce(np.exp(x), axis, keepdims=True))
        is_safe = np.abs(result) < _SAFE_LOG
        if not is_safe.all():
            peak = x.max(axis, keepdims=True, initial=-np.inf)
            peak = np.where(np.isfinite(peak), peak, 0)
            shifted = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
            result = np.where(is_safe, result, shifted)
    return np.asarray(result if keepdims else result.squeeze(axis), dtype)


def _sum_backwards(
    applied: Applied, g: Tensor, x: Tensor, axis: int | None = None, dtype: DTypeLike | None = None
) -> Tensor:
    sums = applied.call("cumsum", np.flip(g, axis), axis=axis)
    return applied.call("reshape_like", np.flip(sums, axis), x)


def _running_dtype(
    source: InputDType, axis: int | None = None, dtype: DTypeLike | None = None
) -> DTypeLike:
    return np.cumsum(np.zeros(1, source), dtype=dtype).dtype


@builtin(np.cumsum, dtype=_running_dtype, transpose=_sum_backwards)
def cumsum(x: Array, /, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    return np.cumsum(x, axis, dtype)
