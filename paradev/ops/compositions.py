"""numpy functions that are written in other ops, and so need no kernel and no rules."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from paradev.collectives.leaves import Handle
from paradev.ops.derivatives import Tensor

functions: dict[Any, Callable[..., Any]] = {np.amax: np.max, np.amin: np.min, np.around: np.round}


def _composed(numpy: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda function: functions.update({numpy: function})


def _sections(x: Tensor, sections: Any, axis: int, is_even: bool) -> list[Tensor]:
    sections = np.asarray(sections).tolist()
    if not isinstance(x, Handle):  # Only the sections were a tensor.
        return (np.split if is_even else np.array_split)(x, sections, axis)
    context = x._context  # type: ignore[attr-defined]
    if isinstance(sections, list):
        sections, count = tuple(sections), len(sections) + 1
    elif (count := int(sections)) < 1:
        raise TypeError(f"the number of sections must be 1 or more, not {sections}")
    attrs = {"sections": sections, "axis": axis, "is_even": is_even}
    return [context.apply_named("section", (x,), {**attrs, "index": n}) for n in range(count)]


@_composed(np.split)
def split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return _sections(ary, indices_or_sections, axis, True)


@_composed(np.array_split)
def array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return _sections(ary, indices_or_sections, axis, False)


@_composed(np.matrix_transpose)
def matrix_transpose(x: Tensor, /) -> Tensor:
    return np.swapaxes(x, -1, -2)


@_composed(np.full_like)
def full_like(a: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    like = a if dtype is None else np.zeros_like(a, dtype)
    return a._context.apply_named("broadcast_like", (fill_value, like), {})


@_composed(np.trace)
def trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@_composed(np.sort)
def sort(a: Tensor, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return np.take_along_axis(a, np.argsort(a, axis, kind, stable=stable), axis)


@_composed(np.linalg.norm)
def norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The Euclidean norm, and other orders along one axis."""
    sizes = abs(x * 1.0)
    if ord is None or ord == "fro":
        return np.sqrt(np.square(sizes).sum(axis, keepdims=keepdims))
    if not isinstance(axis, numbers.Integral):
        raise TypeError("ord= needs one axis=, as the only matrix norm here is Frobenius'")
    if ord in (np.inf, -np.inf):
        return (sizes.max if ord > 0 else sizes.min)(axis, keepdims=keepdims)
    if ord == 0:
        return np.sign(sizes).sum(axis, keepdims=keepdims)
    return (sizes**ord).sum(axis, keepdims=keepdims) ** (1 / ord)
