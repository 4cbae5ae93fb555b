"""numpy's ufuncs, and the other ops that work element by element."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from paradev.ops.definitions import InputDType
from paradev.ops.derivatives import CONSTANT, Derivative, Tensor, is_real, over_nonzero, pointwise
from paradev.ops.registry import Arguments, Op, Trait, add, builtin, promoted
from paradev.values.arrays import Array, DType

_STEPWISE = """
    floor_divide sign floor ceil rint trunc isnan isinf isfinite
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
"""


UnaryPartial = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes a change `d`, the input and the output, and multiplies `d` by the slope."""
BinaryPartial = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Takes a change `d`, both inputs and the output, and multiplies `d` by the slope along one."""


def add_ufunc(ufunc: np.ufunc, derivative: Derivative, traits: Trait = Trait.NONE) -> None:
    """Registers an op whose kernel is the ufunc itself."""

    def dtype_rule(*dtypes: InputDType, dtype: DTypeLike | None = None) -> DTypeLike:
        signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),)
        return ufunc.resolve_dtypes((*dtypes, None), signature=signature)[-1]

    parameter = inspect.Parameter
    inputs = [parameter(f"x{n + 1}", parameter.POSITIONAL_ONLY) for n in range(ufunc.nin)]
    attr = parameter("dtype", parameter.KEYWORD_ONLY, default=None)
    signature = inspect.Signature([*inputs, attr])
    name = ufunc.__name__
    op = Op(name, ufunc, dtype_rule, signature=signature, derivative=derivative, traits=traits)
    add(op, ufunc)


def _unary(ufunc: np.ufunc, by_x: UnaryPartial) -> None:
    add_ufunc(ufunc, pointwise(by_x))


def _binary(ufunc: np.ufunc, by_a: BinaryPartial, by_b: BinaryPartial) -> None:
    add_ufunc(ufunc, pointwise(by_a, by_b))


def _symmetric(ufunc: np.ufunc, by_a: BinaryPartial) -> None:
    _binary(ufunc, by_a, lambda d, a, b, y: by_a(d, b, a, y))


def _by_base(d: Tensor, a: Tensor, b: Tensor | float, y: Tensor) -> Tensor:
    if isinstance(b, int | float):
        return d * (2 * a) if b == 2 else d * (b * a ** (b - 1 if b else 1))
    # The slope of a ** 0 is 0 even where a is, and 0 ** -1 would make it NaN.
    return d * b * np.where((a == 0) & (b == 0), 1, a) ** (b - 1.0)


def _by_exponent(d: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    return d * y * np.log(a + (a == 0))


def _by_winner(d: Tensor, own: Tensor, other: Tensor, y: Tensor) -> Tensor:
    """Passes the change to the input that was chosen. A tie is shared."""
    return np.where(own == y, np.where(other == y, d * 0.5, d), 0)


def _by_share(d: Tensor, own: Tensor, other: Tensor, y: Tensor) -> Tensor:
    # `exp(own - y)` would be wrong where `y` is so large that rounding makes it `own`.
    return d * np.exp(-np.logaddexp(0, other - own))


def _by_angle(a: Tensor, b: Tensor) -> Tensor:
    """Gives `a / (a * a + b * b)`, though those squares may overflow or vanish."""
    radius = np.hypot(a, b)
    return over_nonzero(over_nonzero(a, radius), radius)


for _name in _STEPWISE.split():
    add_ufunc(getattr(np, _name), CONSTANT)

_binary(np.add, lambda d, a, b, y: d, lambda d, a, b, y: d)
_binary(np.subtract, lambda d, a, b, y: d, lambda d, a, b, y: -d)
_binary(np.multiply, lambda d, a, b, y: d * b, lambda d, a, b, y: d * a)
_binary(np.divide, lambda d, a, b, y: d / b, lambda d, a, b, y: -d * y / b)
_binary(np.remainder, lambda d, a, b, y: d, lambda d, a, b, y: -d * (a // b))
_binary(np.power, _by_base, _by_exponent)
_binary(np.arctan2, lambda d, a, b, y: d * _by_angle(b, a), lambda d, a, b, y: -d * _by_angle(a, b))
_symmetric(np.maximum, _by_winner)
_symmetric(np.minimum, _by_winner)
_symmetric(np.hypot, lambda d, a, b, y: d * over_nonzero(a, y))
_symmetric(np.logaddexp, _by_share)
_unary(np.negative, lambda d, x, y: -d)
_unary(np.positive, lambda d, x, y: d)
_unary(np.conjugate, lambda d, x, y: d)
_unary(np.absolute, lambda d, x, y: d * np.sign(x))
_unary(np.fabs, lambda d, x, y: d * np.sign(x))
_unary(np.reciprocal, lambda d, x, y: -d * y * y)
_unary(np.square, lambda d, x, y: d * (2 * x))
_unary(np.sqrt, lambda d, x, y: d / (2 * y))
_unary(np.exp, lambda d, x, y: d * y)
_unary(np.exp2, lambda d, x, y: d * y * math.log(2))
_unary(np.expm1, lambda d, x, y: d * np.exp(x))
_unary(np.log, lambda d, x, y: d / x)
_unary(np.log1p, lambda d, x, y: d / (1 + x))
_unary(np.log2, lambda d, x, y: d / (x * math.log(2)))
_unary(np.log10, lambda d, x, y: d / (x * math.log(10)))
_unary(np.sin, lambda d, x, y: d * np.cos(x))
_unary(np.cos, lambda d, x, y: -d * np.sin(x))
_unary(np.tan, lambda d, x, y: d * (1 + y * y))
_unary(np.arcsin, lambda d, x, y: d / np.sqrt(1 - x * x))
_unary(np.arccos, lambda d, x, y: -d / np.sqrt(1 - x * x))
_unary(np.arctan, lambda d, x, y: d / (1 + x * x))
_unary(np.sinh, lambda d, x, y: d * np.cosh(x))
_unary(np.cosh, lambda d, x, y: d * np.sinh(x))
_unary(np.tanh, lambda d, x, y: d * (1 - y * y))
_unary(np.arcsinh, lambda d, x, y: d / np.hypot(x, 1))
_unary(np.arccosh, lambda d, x, y: d / np.sqrt(x * x - 1))
_unary(np.arctanh, lambda d, x, y: d / (1 - x * x))

_CHOICE = pointwise(
    None, lambda d, c, a, b, y: np.where(c, d, 0), lambda d, c, a, b, y: np.where(c, 0, d)
)


@builtin(np.where, dtype=lambda condition, x, y: promoted(x, y), derivative=_CHOICE)
def where(condition: Array, x: Array, y: Array, /) -> Array:
    return np.where(condition, x, y)


def _bind_clip(
    a: object, a_min: object = None, a_max: object = None, *, min: object = None, max: object = None
) -> Arguments:
    bounds = {"min": a_min if min is None else min, "max": a_max if max is None else max}
    given = {side: bound for side, bound in bounds.items() if bound is not None}
    return (a, *given.values()), {"sides": tuple(given)}


def _first_equal(index: int) -> Callable[..., Tensor]:
    """Makes a partial of an op that gives one of its inputs. A tie goes to the first."""

    def partial(d: Tensor, *values: Tensor) -> Tensor:
        is_chosen = values[index] == values[-1]
        for earlier in values[:index]:
            is_chosen = is_chosen & (earlier != values[-1])
        return np.where(is_chosen, d, 0)

    return partial


def _clipped_dtype(x: InputDType, *bounds: InputDType, **attrs: tuple[str, ...]) -> DType:
    samples = [bound(1) if isinstance(bound, type) else np.zeros(1, bound) for bound in bounds]
    return clip(np.zeros(1, x), *samples, **attrs).dtype


_CLIPPED = pointwise(*map(_first_equal, range(3)))


@builtin(np.clip, dtype=_clipped_dtype, bind=_bind_clip, derivative=_CLIPPED)
def clip(x: Array, /, *bounds: Array, sides: tuple[str, ...] = ("min", "max")) -> Array:
    given = dict(zip(sides, bounds, strict=True))
    return np.clip(x, given.get("min"), given.get("max"))


_UNCHANGED = pointwise(lambda d, x, y: d)


def _cast_dtype(source: InputDType, dtype: DTypeLike, copy: bool = True) -> DTypeLike:
    return np.empty(0, source).astype(dtype).dtype


@builtin(np.astype, dtype=_cast_dtype, derivative=_UNCHANGED)
def astype(x: Array, /, dtype: DTypeLike, *, copy: bool = True) -> Array:
    return np.asarray(x).astype(dtype, copy=False)


@builtin(np.copy, derivative=_UNCHANGED, traits=Trait.IDENTITY)
def copy(x: Array, /) -> Array:
    """Makes a new tensor, which can share the memory of the old since neither changes."""
    return x


@builtin(derivative=CONSTANT, traits=Trait.IDENTITY)
def stop_gradient(x: Array, /) -> Array:
    return x


@builtin(traits=Trait.IDENTITY)
def custom_gradient(y: Array, /, *inputs: Array) -> Array:
    """Each function that has a custom gradient ends in this op, with rules of its own."""
    return y


@builtin(np.round, dtype=lambda x, decimals=0: np.round(np.zeros(1, x)).dtype, derivative=CONSTANT)
def round_(x: Array, /, decimals: int = 0) -> Array:
    return np.round(x, decimals)


def _dtype_or_same(source: InputDType, dtype: DTypeLike | None = None) -> DTypeLike:
    return source if dtype is None else dtype


@builtin(np.zeros_like, dtype=_dtype_or_same, derivative=CONSTANT)
def zeros_like(x: Array, /, dtype: DTypeLike | None = None) -> Array:
    x = np.asarray(x)
    return np.zeros(x.shape, x.dtype if dtype is None else dtype)


@builtin(np.ones_like, dtype=_dtype_or_same, derivative=CONSTANT)
def ones_like(x: Array, /, dtype: DTypeLike | None = None) -> Array:
    x = np.asarray(x)
    return np.ones(x.shape, x.dtype if dtype is None else dtype)


def _drawn_dtype(source: InputDType, *seeds: InputDType) -> DTypeLike:
    if not seeds or any(np.dtype(seed).kind not in "iu" for seed in seeds):
        raise TypeError("a seed is made of integers")
    return source if is_real(np.dtype(source)) else np.float64


def _generator(seeds: Sequence[Array]) -> np.random.Generator:
    return np.random.default_rng([int(word) for seed in seeds for word in np.ravel(seed)])


@builtin(dtype=_drawn_dtype, derivative=CONSTANT)
def uniform_like(x: Array, /, *seeds: Array) -> Array:
    dtype = np.dtype(_drawn_dtype(np.asarray(x).dtype, int))
    drawn = np.asarray(_generator(seeds).random(np.shape(x))).astype(dtype, copy=False)
    drawn[drawn == 1] = 0  # A narrow dtype rounds some up.
    return drawn


@builtin(dtype=_drawn_dtype, derivative=CONSTANT)
def normal_like(x: Array, /, *seeds: Array) -> Array:
    dtype = _drawn_dtype(np.asarray(x).dtype, int)
    return np.asarray(_generator(seeds).standard_normal(np.shape(x))).astype(dtype, copy=False)
