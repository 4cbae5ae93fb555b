"""Reductions along the axes of one component."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from paradev.ops.derivatives import (
    CONSTANT,
    Applied,
    Changes,
    Derivative,
    Tensor,
    is_real,
    linear,
    over_nonzero,
    widened,
)
from paradev.ops.registry import Kernel, builtin, same_dtype

_SAFE_LOG = 60
"""Within this of 0, the terms that count in a sum of exponentials are normal float32 numbers."""

Reduction = Callable[..., Any]
Reducer = Callable[[Tensor, str], Tensor]
"""Applies the named reduction, and gives a result that broadcasts against its input."""


def shares_of_extreme(x: Tensor, extreme: Tensor, reduce: Reducer) -> Tensor:
    """The slopes of a maximum or minimum. A tie is shared."""
    is_extreme = x == extreme
    return is_extreme / reduce(is_extreme, "sum")


def _spread(applied: Applied, y: Tensor, is_mean: bool = False) -> Tensor:
    attrs = applied.attrs
    axis, keepdims = attrs.get("axis"), attrs.get("keepdims", False)
    x = applied.inputs[0]
    return applied.call("spread_like", y, x, axis=axis, keepdims=keepdims, is_mean=is_mean)


def _gather_back(
    applied: Applied, h: Tensor, g: Tensor, like: Tensor, is_mean: bool, **attrs: Any
) -> Tensor:
    return applied.call("mean" if is_mean else "sum", h, **attrs)


@builtin(None, same_dtype, derivative=linear("spread_like", _gather_back))
def spread_like(y: Any, like: Any, /, *, axis: Any, keepdims: bool, is_mean: bool) -> Any:
    """The transpose of a sum or a mean of `like`."""
    result = np.empty(like.shape, y.dtype)
    if y.ndim and not keepdims:
        y = y.reshape(_kept_shape(like.shape, axis))
    if is_mean and like.size:
        y = y.astype(widened(y.dtype), copy=False) / (like.size // y.size)
    result[...] = y
    return result


@functools.lru_cache(1024)
def _kept_shape(shape: tuple[int, ...], axis: Any) -> tuple[int, ...]:
    axes = normalize_axis_tuple(axis, len(shape))
    return tuple([1 if index in axes else length for index, length in enumerate(shape)])


def _sloped(slopes: Callable[[Applied, Tensor, Reducer], Tensor]) -> Derivative:
    """`slopes` gives the derivative of its output by each element of the input."""

    def found(applied: Applied) -> Tensor:
        axis = applied.attrs.get("axis")
        return slopes(
            applied,
            applied.inputs[0],
            lambda x, name: applied.call(name, x, axis=axis, keepdims=True),
        )

    def reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        return [_kept(applied, cotangents[0]) * found(applied)]

    def forward(applied: Applied, tangents: Changes) -> Changes:
        attrs = {key: value for key, value in applied.attrs.items() if key in ("axis", "keepdims")}
        return [applied.call("sum", tangents[0] * found(applied), **attrs)]

    return Derivative(reverse, forward)


def _kept(applied: Applied, y: Tensor) -> Tensor:
    """An output or its cotangent, such that it broadcasts against the input."""
    is_aligned = applied.attrs.get("keepdims") or applied.attrs.get("axis") is None
    return y if is_aligned else _spread(applied, y)


def _of_variance(applied: Applied, x: Tensor, reduce: Reducer) -> Tensor:
    mean = reduce(x, "mean")
    freedom = reduce(np.ones_like(x, bool), "sum") - applied.attrs.get("ddof", 0)
    return (x - mean) * applied.call("conform", 2 / freedom, mean)


def _of_deviation(applied: Applied, x: Tensor, reduce: Reducer) -> Tensor:
    """0 where there is no spread, which is the kink's subgradient."""
    # The mean of equal values may be rounded, and only a second centring gives them exact zeros.
    slopes = _of_variance(applied, x - reduce(x, "mean"), reduce)
    return over_nonzero(slopes, 2 * _kept(applied, *applied.outputs))


def _of_product(applied: Applied, x: Tensor, reduce: Reducer) -> Tensor:
    return applied.call("prod_slopes", x, axis=applied.attrs.get("axis"))


def _plain(function: Reduction) -> Kernel:
    def kernel(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
        return function(np.asarray(x), axis, keepdims=keepdims)

    return kernel


def _with_dtype(function: Reduction) -> Kernel:
    def kernel(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        return function(np.asarray(x), axis, dtype, keepdims=keepdims)

    return kernel


def _with_ddof(function: Reduction) -> Kernel:
    def kernel(
        x: Any, /, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        return function(np.asarray(x), axis, dtype, ddof=ddof, keepdims=keepdims)

    return kernel


_UFUNCS: dict[Any, np.ufunc] = {np.sum: np.add, np.max: np.maximum, np.min: np.minimum}


def _add(function: Reduction, form: Callable[[Reduction], Kernel], derivative: Derivative) -> None:
    def dtype_rule(source: Any, dtype: Any = None, **attrs: Any) -> Any:
        if dtype is not None and np.dtype(dtype).hasobject:
            return dtype
        chosen = {} if dtype is None else {"dtype": dtype}
        return function(np.zeros(1, source), **chosen).dtype

    ufunc = _UFUNCS.get(function)  # It, or else the method, spares numpy's dispatch.
    kernel = form(ufunc.reduce if ufunc else getattr(np.ndarray, function.__name__))
    kernel.__name__ = function.__name__
    builtin(function, dtype_rule, derivative=derivative)(kernel)


_EXTREME = _sloped(lambda a, x, reduce: shares_of_extreme(x, _kept(a, *a.outputs), reduce))

_function: Reduction
for _function in np.argmax, np.argmin, np.any, np.all:
    _add(_function, _plain, CONSTANT)
_add(np.max, _plain, _EXTREME)
_add(np.min, _plain, _EXTREME)
_add(np.sum, _with_dtype, linear("sum", lambda applied, g, x, **_: _spread(applied, g)))
_add(np.mean, _with_dtype, linear("mean", lambda applied, g, x, **_: _spread(applied, g, True)))
_add(np.prod, _with_dtype, _sloped(_of_product))
_add(np.var, _with_ddof, _sloped(_of_variance))
_add(np.std, _with_ddof, _sloped(_of_deviation))


def _real_dtype(source: Any, **attrs: Any) -> Any:
    dtype = np.dtype(source)
    if not is_real(dtype) and dtype.kind not in "biu":
        raise TypeError("it takes real numbers")
    return dtype if is_real(dtype) else np.float64


def _softmax_forward(applied: Applied, changes: Changes) -> Changes:
    """The Jacobian is symmetric, so this is the reverse rule too."""
    if changes[0] is None:
        return [None]
    shares = applied.outputs[0]
    weighted = changes[0] * shares
    return [weighted - shares * weighted.sum(applied.attrs["axis"], keepdims=True)]


_SOFTMAX = Derivative(lambda a, gs, needed: [*_softmax_forward(a, gs), None], _softmax_forward)


@builtin(None, same_dtype, derivative=_SOFTMAX)
def logsumexp_slopes(x: Any, y: Any, /, *, axis: Any) -> Any:
    """The softmax of `x`. Its logsumexp `y` only saves work."""
    shares = np.exp(x - (y if y.ndim in (0, x.ndim) else y.reshape(_kept_shape(x.shape, axis))))
    # Rounding takes the log of the sum out of a large `y`, as in a row that is masked with -1e9.
    if x.itemsize < 4 or not np.maximum.reduce(np.abs(y), None, initial=0) < _SAFE_LOG:
        shares = shares / np.add.reduce(shares, axis, widened(x.dtype), keepdims=True)
    return np.asarray(shares, x.dtype)


def _of_logsumexp(applied: Applied, x: Tensor, reduce: Reducer) -> Tensor:
    return applied.call("logsumexp_slopes", x, *applied.outputs, axis=applied.attrs.get("axis"))


@builtin(None, _real_dtype, derivative=_sloped(_of_logsumexp))
def logsumexp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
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
    applied: Applied, g: Tensor, x: Tensor, axis: Any = None, dtype: Any = None
) -> Tensor:
    sums = applied.call("cumsum", np.flip(g, axis), axis=axis)
    return applied.call("reshape_like", np.flip(sums, axis), x)


def _running_dtype(source: Any, axis: Any = None, dtype: Any = None) -> Any:
    return np.cumsum(np.zeros(1, source), dtype=dtype).dtype


@builtin(np.cumsum, _running_dtype, derivative=linear("cumsum", _sum_backwards))
def cumsum(x: Any, /, axis: Any = None, dtype: Any = None) -> Any:
    return np.cumsum(x, axis, dtype)
