"""numpy functions that are written in other ops, and so need no kernel and no rules.

They are typed as the code on arrays that they read as. At least one argument is in fact a tensor.
"""

# numpy's stubs leave the results of indexing and of most methods untyped.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from paradev.ops.definitions import Axes
from paradev.ops.derivatives import runner_of
from paradev.ops.registry import F, NumpyFunction
from paradev.values.arrays import Array, DType
from paradev.values.leaves import Handle

functions: dict[NumpyFunction, Callable[..., object]] = {
    np.amax: np.max,
    np.amin: np.min,
    np.around: np.round,
}
"""What a tensor calls in place of each numpy function."""


def _composed(numpy: NumpyFunction) -> Callable[[F], F]:
    def enter(function: F) -> F:
        functions[numpy] = function
        return function

    return enter


def _call(name: str, *inputs: Array, **attrs: object) -> Any:
    """Runs an op that has no function in numpy."""
    return runner_of(*inputs).apply_named(name, inputs, attrs)


def _arrays(values: Iterable[ArrayLike]) -> list[Array]:
    return [x if isinstance(x, Handle) else np.asarray(x) for x in values]


def _sections(x: Array, sections: Any, axis: int, is_even: bool) -> list[Array]:
    sections = np.asarray(sections).tolist()
    if not isinstance(x, Handle):  # Only the sections were a tensor.
        return (np.split if is_even else np.array_split)(x, sections, axis)
    if isinstance(sections, list):
        sections, count = tuple(sections), len(sections) + 1
    elif (count := int(sections)) < 1:
        raise TypeError(f"the number of sections must be 1 or more, not {sections}")
    attrs = {"sections": sections, "axis": axis, "is_even": is_even}
    return [_call("section", x, **attrs, index=n) for n in range(count)]


@_composed(np.split)
def split(ary: Array, indices_or_sections: ArrayLike, axis: int = 0) -> list[Array]:
    return _sections(ary, indices_or_sections, axis, True)


@_composed(np.array_split)
def array_split(ary: Array, indices_or_sections: ArrayLike, axis: int = 0) -> list[Array]:
    return _sections(ary, indices_or_sections, axis, False)


@_composed(np.matrix_transpose)
def matrix_transpose(x: Array, /) -> Array:
    return np.swapaxes(x, -1, -2)


@_composed(np.full_like)
def full_like(a: Array, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    like = a if dtype is None else np.zeros_like(a, dtype)
    filled: Any = runner_of(a).apply_named("broadcast_like", (fill_value, like), {})
    return filled


@_composed(np.trace)
def trace(
    a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Array:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@_composed(np.sort)
def sort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: bool | None = None) -> Array:
    return np.take_along_axis(a, np.argsort(a, axis, kind, stable=stable), axis)


@_composed(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """Gives the Euclidean norm, or another order of a vector or along one axis."""
    is_euclidean = ord is None or ord == "fro"
    if not (is_euclidean or isinstance(axis, numbers.Integral) or (axis is None and x.ndim == 1)):
        raise TypeError("ord= needs a vector or one axis=: the only matrix norm here is 'fro'")
    if is_euclidean or ord == 2:
        # The kink of `abs` would hide the second derivative at an element that is 0.
        squares = np.square(abs(x) if x.dtype.kind == "c" else x * 1.0)
        return _flat_at_zero(np.sqrt, squares.sum(axis, keepdims=keepdims))
    sizes = abs(x * 1.0)
    if ord in (np.inf, -np.inf):
        return (sizes.max if ord > 0 else sizes.min)(axis, keepdims=keepdims)
    if ord == 0:
        return np.sign(sizes).sum(axis, keepdims=keepdims)
    if ord < 0:
        return (sizes**ord).sum(axis, keepdims=keepdims) ** (1 / ord)
    powers = _flat_at_zero(lambda size: size**ord, sizes)
    return _flat_at_zero(lambda whole: whole ** (1 / ord), powers.sum(axis, keepdims=keepdims))


def _flat_at_zero(root: Callable[[Array], Array], x: Array) -> Array:
    """A power's slope at 0 may be infinite, and would make that of the norm NaN."""
    is_zero = x == 0
    return np.where(is_zero, 0, root(np.where(is_zero, 1, x)))


@_composed(np.linalg.solve)
def solve(a: Array, b: Array) -> Array:
    a, b = _arrays((a, b))
    if b.ndim == 1:
        return _call("solve_columns", a, b[:, None])[..., 0]
    return _call("solve_columns", a, b)


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@_composed(np.linalg.slogdet)
def slogdet(a: Array) -> SlogdetResult:
    return SlogdetResult(_call("det_sign", a), _call("det_log", a))


def _at_least(ndim: int, values: Iterable[ArrayLike]) -> list[Array]:
    return [x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else x for x in _arrays(values)]


@_composed(np.atleast_1d)
def atleast_1d(*arys: Array) -> Array | tuple[Array, ...]:
    return _at_least(1, arys)[0] if len(arys) == 1 else tuple(_at_least(1, arys))


@_composed(np.atleast_2d)
def atleast_2d(*arys: Array) -> Array | tuple[Array, ...]:
    return _at_least(2, arys)[0] if len(arys) == 1 else tuple(_at_least(2, arys))


@_composed(np.hstack)
def hstack(tup: Sequence[ArrayLike]) -> Array:
    arrays = _at_least(1, tup)
    return np.concatenate(arrays, 0 if arrays[0].ndim == 1 else 1)


@_composed(np.vstack)
def vstack(tup: Sequence[ArrayLike]) -> Array:
    return np.concatenate(_at_least(2, tup))


@_composed(np.column_stack)
def column_stack(tup: Sequence[ArrayLike]) -> Array:
    return np.concatenate([x[:, None] if x.ndim == 1 else x for x in _at_least(1, tup)], 1)


@_composed(np.append)
def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return np.concatenate(_arrays((arr, values)), axis)


@_composed(np.diff)
def diff(a: Array, n: int = 1, axis: int = -1) -> Array:
    if n < 0:
        raise TypeError(f"the order must be 0 or more, not {n}")
    a = np.moveaxis(a, axis, 0)
    for _ in range(n):
        a = a[1:] != a[:-1] if a.dtype == bool else a[1:] - a[:-1]
    return np.moveaxis(a, 0, axis)


@_composed(np.inner)
def inner(a: Array, b: Array, /) -> Array:
    a, b = _arrays((a, b))
    return np.tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@_composed(np.vecdot)
def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    left, right = [np.moveaxis(x, axis, -1) for x in _arrays((x1, x2))]
    left = left.conj() if left.dtype.kind == "c" else left
    return (left[..., None, :] @ right[..., None])[..., 0, 0]


@_composed(np.ptp)
def ptp(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@_composed(np.count_nonzero)
def count_nonzero(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return a.astype(bool).sum(axis, keepdims=keepdims)


@_composed(np.nan_to_num)
def nan_to_num(
    x: Array, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    if x.dtype.kind in "biu":
        return x
    if x.dtype.kind != "f":
        raise TypeError(f"it takes numpy's real dtypes, not {x.dtype}")
    limits = np.finfo(x.dtype)
    result = np.where(np.isnan(x), nan, x)
    result = np.where(x == np.inf, limits.max if posinf is None else posinf, result)
    return np.where(x == -np.inf, limits.min if neginf is None else neginf, result).astype(x.dtype)


@_composed(np.isclose)
def isclose(
    a: Array, b: Array, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    b = (_arrays([b])[0] if isinstance(b, list | tuple) else b) * 1.0
    is_finite = np.isfinite(b)
    # An infinity less itself would warn. A Python scalar stays one, and so keeps giving way.
    finite: Any = (b if is_finite else 0.0) if np.isscalar(b) else np.where(is_finite, b, 0)
    is_close = (abs(a - finite) <= atol + rtol * abs(finite)) & is_finite | (a == b)
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


@_composed(np.allclose)
def allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(isclose(*args, **kwargs).all())


@_composed(np.array_equal)
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> bool:
    a, b = _arrays((a1, a2))
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b) & equal_nan)).all())


@_composed(np.result_type)
def result_type(*values: Any) -> DType:
    return np.result_type(*[x if isinstance(x, type) else getattr(x, "dtype", x) for x in values])
