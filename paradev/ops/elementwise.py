"""numpy's ufuncs, and the other ops that work element by element."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from paradev.ops.registry import Op, add, builtin, promoted

_UFUNCS = """
    add subtract multiply divide floor_divide remainder power negative positive absolute sign
    reciprocal square sqrt exp expm1 log log1p log2 log10 logaddexp sin cos tan arcsin arccos arctan
    arctan2 sinh cosh tanh floor ceil rint maximum minimum conjugate isnan isinf isfinite
    equal not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert
"""


def add_ufunc(ufunc: np.ufunc) -> None:
    def dtype_rule(*dtypes: Any, dtype: Any = None) -> Any:
        signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),)
        return ufunc.resolve_dtypes((*dtypes, None), signature=signature)[-1]

    parameter = inspect.Parameter
    inputs = [parameter(f"x{n + 1}", parameter.POSITIONAL_ONLY) for n in range(ufunc.nin)]
    attr = parameter("dtype", parameter.KEYWORD_ONLY, default=None)
    add(Op(ufunc.__name__, ufunc, dtype_rule, signature=inspect.Signature([*inputs, attr])), ufunc)


for _name in _UFUNCS.split():
    add_ufunc(getattr(np, _name))


@builtin(np.where, lambda condition, x, y: promoted(x, y))
def where(condition: Any, x: Any, y: Any, /) -> Any:
    return np.where(condition, x, y)


def _bind_clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    bounds = {"min": a_min if min is None else min, "max": a_max if max is None else max}
    given = {side: bound for side, bound in bounds.items() if bound is not None}
    return (a, *given.values()), {"sides": tuple(given)}


@builtin(np.clip, lambda x, *bounds, **attrs: promoted(np.dtype(x), *bounds), _bind_clip)
def clip(x: Any, /, *bounds: Any, sides: tuple[str, ...] = ("min", "max")) -> Any:
    given = dict(zip(sides, bounds, strict=True))
    return np.clip(x, given.get("min"), given.get("max"))


@builtin(np.astype, lambda source, dtype: np.empty(0, source).astype(dtype).dtype)
def astype(x: Any, /, dtype: Any) -> Any:
    return np.asarray(x).astype(dtype)


def _dtype_or_same(source: Any, dtype: Any = None) -> Any:
    return source if dtype is None else dtype


@builtin(np.zeros_like, _dtype_or_same)
def zeros_like(x: Any, /, dtype: Any = None) -> Any:
    return np.zeros_like(x, dtype)


@builtin(np.ones_like, _dtype_or_same)
def ones_like(x: Any, /, dtype: Any = None) -> Any:
    return np.ones_like(x, dtype)
