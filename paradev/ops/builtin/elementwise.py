"""numpy's ufuncs, and the other ops that work element by element."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.ops.derivatives import (
    CONSTANT,
    Applied,
    Changes,
    Derivative,
    Tensor,
    is_real,
    over_nonzero,
    pointwise,
)
from paradev.ops.registry import Op, add, builtin, promoted, same_dtype

_STEPWISE = """
    floor_divide sign floor ceil rint trunc isnan isinf isfinite
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
"""


def add_ufunc(ufunc: np.ufunc, derivative: Derivative) -> None:
    def dtype_rule(*dtypes: Any, dtype: Any = None) -> Any:
        signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),)
        return ufunc.resolve_dtypes((*dtypes, None), signature=signature)[-1]

    parameter = inspect.Parameter
    inputs = [parameter(f"x{n + 1}", parameter.POSITIONAL_ONLY) for n in range(ufunc.nin)]
    attr = parameter("dtype", parameter.KEYWORD_ONLY, default=None)
    signature = inspect.Signature([*inputs, attr])
    add(Op(ufunc.__name__, ufunc, dtype_rule, signature=signature, derivative=derivative), ufunc)


def _smooth(ufunc: np.ufunc, *partials: Callable[..., Tensor]) -> None:
    add_ufunc(ufunc, pointwise(*partials))


def _by_base(d: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    if isinstance(b, int | float):
        return d * (2 * a) if b == 2 else d * (b * a ** (b - 1 if b else 1))
    # The slope of a ** 0 is 0 even where a is, and 0 ** -1 would make it NaN.
    return d * b * np.where((a == 0) & (b == 0), 1, a) ** (b - 1.0)


def _by_exponent(d: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    return d * y * np.log(a + (a == 0))


def _by_winner(d: Tensor, own: Tensor, other: Tensor, y: Tensor) -> Tensor:
    """A tie is shared."""
    return np.where(own == y, np.where(other == y, d * 0.5, d), 0)


def _by_share(d: Tensor, own: Tensor, other: Tensor, y: Tensor) -> Tensor:
    """`exp(own - y)` would be wrong where `y` is so large that rounding makes it `own`."""
    return d * np.exp(-np.logaddexp(0, other - own))


def _by_angle(a: Tensor, b: Tensor) -> Tensor:
    """`a / (a * a + b * b)`, though those squares may overflow or vanish."""
    radius = np.hypot(a, b)
    return over_nonzero(over_nonzero(a, radius), radius)


for _name in _STEPWISE.split():
    add_ufunc(getattr(np, _name), CONSTANT)

_smooth(np.add, lambda d, a, b, y: d, lambda d, a, b, y: d)
_smooth(np.subtract, lambda d, a, b, y: d, lambda d, a, b, y: -d)
_smooth(np.multiply, lambda d, a, b, y: d * b, lambda d, a, b, y: d * a)
_smooth(np.divide, lambda d, a, b, y: d / b, lambda d, a, b, y: -d * y / b)
_smooth(np.remainder, lambda d, a, b, y: d, lambda d, a, b, y: -d * (a // b))
_smooth(np.power, _by_base, _by_exponent)
_smooth(np.maximum, _by_winner, lambda d, a, b, y: _by_winner(d, b, a, y))
_smooth(np.minimum, _by_winner, lambda d, a, b, y: _by_winner(d, b, a, y))
_smooth(
    np.hypot, lambda d, a, b, y: d * over_nonzero(a, y), lambda d, a, b, y: d * over_nonzero(b, y)
)
_smooth(np.logaddexp, _by_share, lambda d, a, b, y: _by_share(d, b, a, y))
_smooth(
    np.arctan2,
    lambda d, a, b, y: d * _by_angle(b, a),
    lambda d, a, b, y: -d * _by_angle(a, b),
)
_smooth(np.negative, lambda d, x, y: -d)
_smooth(np.positive, lambda d, x, y: d)
_smooth(np.conjugate, lambda d, x, y: d)
_smooth(np.absolute, lambda d, x, y: d * np.sign(x))
_smooth(np.fabs, lambda d, x, y: d * np.sign(x))
_smooth(np.reciprocal, lambda d, x, y: -d * y * y)
_smooth(np.square, lambda d, x, y: d * (2 * x))
_smooth(np.sqrt, lambda d, x, y: d / (2 * y))
_smooth(np.exp, lambda d, x, y: d * y)
_smooth(np.exp2, lambda d, x, y: d * y * math.log(2))
_smooth(np.expm1, lambda d, x, y: d * np.exp(x))
_smooth(np.log, lambda d, x, y: d / x)
_smooth(np.log1p, lambda d, x, y: d / (1 + x))
_smooth(np.log2, lambda d, x, y: d / (x * math.log(2)))
_smooth(np.log10, lambda d, x, y: d / (x * math.log(10)))
_smooth(np.sin, lambda d, x, y: d * np.cos(x))
_smooth(np.cos, lambda d, x, y: -d * np.sin(x))
_smooth(np.tan, lambda d, x, y: d * (1 + y * y))
_smooth(np.arcsin, lambda d, x, y: d / np.sqrt(1 - x * x))
_smooth(np.arccos, lambda d, x, y: -d / np.sqrt(1 - x * x))
_smooth(np.arctan, lambda d, x, y: d / (1 + x * x))
_smooth(np.sinh, lambda d, x, y: d * np.cosh(x))
_smooth(np.cosh, lambda d, x, y: d * np.sinh(x))
_smooth(np.tanh, lambda d, x, y: d * (1 - y * y))
_smooth(np.arcsinh, lambda d, x, y: d / np.hypot(x, 1))
_smooth(np.arccosh, lambda d, x, y: d / np.sqrt(x * x - 1))
_smooth(np.arctanh, lambda d, x, y: d / (1 - x * x))

_CHOICE = pointwise(
    None, lambda d, c, a, b, y: np.where(c, d, 0), lambda d, c, a, b, y: np.where(c, 0, d)
)


@builtin(np.where, lambda condition, x, y: promoted(x, y), derivative=_CHOICE)
def where(condition: Any, x: Any, y: Any, /) -> Any:
    return np.where(condition, x, y)


def _bind_clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    bounds = {"min": a_min if min is None else min, "max": a_max if max is None else max}
    given = {side: bound for side, bound in bounds.items() if bound is not None}
    return (a, *given.values()), {"sides": tuple(given)}


def _first_equal(index: int) -> Callable[..., Tensor]:
    """The slope of an op that gives one of its inputs. A tie goes to the first."""

    def partial(d: Tensor, *values: Tensor) -> Tensor:
        is_chosen = values[index] == values[-1]
        for earlier in values[:index]:
            is_chosen = is_chosen & (earlier != values[-1])
        return np.where(is_chosen, d, 0)

    return partial


def _clipped_dtype(x: Any, *bounds: Any, **attrs: Any) -> Any:
    samples = [bound(1) if isinstance(bound, type) else np.zeros(1, bound) for bound in bounds]
    return clip(np.zeros(1, x), *samples, **attrs).dtype


def _clip_rules(applied: Applied) -> Any:
    return pointwise(*map(_first_equal, range(len(applied.inputs))))


def _clip_reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Any:
    return _clip_rules(applied).reverse(applied, cotangents, needed)


@builtin(
    np.clip,
    _clipped_dtype,
    _bind_clip,
    derivative=Derivative(_clip_reverse, lambda a, tangents: _clip_rules(a).forward(a, tangents)),
)
def clip(x: Any, /, *bounds: Any, sides: tuple[str, ...] = ("min", "max")) -> Any:
    given = dict(zip(sides, bounds, strict=True))
    return np.clip(x, given.get("min"), given.get("max"))


_UNCHANGED = pointwise(lambda d, x, y: d)


def _cast_dtype(source: Any, dtype: Any, copy: bool = True) -> Any:
    return np.empty(0, source).astype(dtype).dtype


@builtin(np.astype, _cast_dtype, derivative=_UNCHANGED)
def astype(x: Any, /, dtype: Any, *, copy: bool = True) -> Any:
    return np.asarray(x).astype(dtype, copy=False)


@builtin(np.copy, same_dtype, derivative=_UNCHANGED)
def copy(x: Any, /) -> Any:
    """A new tensor, which can share the memory of the old since neither changes."""
    return x


@builtin(None, same_dtype, derivative=CONSTANT)
def stop_gradient(x: Any, /) -> Any:
    return x


@builtin(None, same_dtype)
def custom_gradient(y: Any, /, *inputs: Any) -> Any:
    """Each function that has a custom gradient ends in this op, with rules of its own."""
    return y


@builtin(np.round, lambda x, decimals=0: np.round(np.zeros(1, x)).dtype, derivative=CONSTANT)
def round_(x: Any, /, decimals: int = 0) -> Any:
    return np.round(x, decimals)


def _dtype_or_same(source: Any, *others: Any, dtype: Any = None) -> Any:
    return source if dtype is None else dtype


@builtin(np.zeros_like, _dtype_or_same, derivative=CONSTANT)
def zeros_like(x: Any, /, dtype: Any = None) -> Any:
    x = np.asarray(x)
    return np.zeros(x.shape, x.dtype if dtype is None else dtype)


@builtin(np.ones_like, _dtype_or_same, derivative=CONSTANT)
def ones_like(x: Any, /, dtype: Any = None) -> Any:
    x = np.asarray(x)
    return np.ones(x.shape, x.dtype if dtype is None else dtype)


def _drawn_dtype(source: Any, *seeds: Any) -> Any:
    if not seeds or any(np.dtype(seed).kind not in "iu" for seed in seeds):
        raise TypeError("a seed is made of integers")
    return source if is_real(np.dtype(source)) else np.float64


def _generator(seeds: Sequence[Any]) -> np.random.Generator:
    return np.random.default_rng([int(word) for seed in seeds for word in np.ravel(seed)])


@builtin(None, _drawn_dtype, derivative=CONSTANT)
def uniform_like(x: Any, /, *seeds: Any) -> Any:
    dtype = np.dtype(_drawn_dtype(np.asarray(x).dtype, int))
    drawn = np.asarray(_generator(seeds).random(np.shape(x))).astype(dtype, copy=False)
    drawn[drawn == 1] = 0  # A narrow dtype rounds some up.
    return drawn


@builtin(None, _drawn_dtype, derivative=CONSTANT)
def normal_like(x: Any, /, *seeds: Any) -> Any:
    dtype = _drawn_dtype(np.asarray(x).dtype, int)
    return np.asarray(_generator(seeds).standard_normal(np.shape(x))).astype(dtype, copy=False)
