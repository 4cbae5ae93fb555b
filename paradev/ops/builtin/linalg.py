"""Linear systems, inverses and determinants, of square matrices or stacks of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from paradev.ops.derivatives import CONSTANT, Applied, Changes, Derivative, Tensor, total
from paradev.ops.registry import builtin


def _solved_dtype(*dtypes: Any) -> Any:
    return np.linalg.solve(np.eye(1, dtype=dtypes[0]), np.ones(1, dtypes[-1])).dtype


def _solve_reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    (a, b), (y,) = applied.inputs, applied.outputs
    by_b = applied.call("solve_columns", a.mT, cotangents[0])
    by_a = applied.call("sum_like", -by_b @ y.mT, a) if needed[0] else None
    return [by_a, applied.call("sum_like", by_b, b)]


def _solve_forward(applied: Applied, tangents: Changes) -> Changes:
    (da, db), (y,) = tangents, applied.outputs
    change = total([db, None if da is None else -da @ y])
    return [applied.call("solve_columns", applied.inputs[0], change)]


@builtin(None, _solved_dtype, derivative=Derivative(_solve_reverse, _solve_forward))
def solve_columns(a: Any, b: Any, /) -> Any:
    """`np.linalg.solve` for a `b` that is no vector, since rules cannot tell whether it is."""
    if np.ndim(b) < 2:
        raise ValueError("the right-hand side needs two axes or more")
    return np.linalg.solve(a, b)


def _inv_reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    (y,) = applied.outputs
    return [-y.mT @ cotangents[0] @ y.mT]


@builtin(np.linalg.inv, _solved_dtype, derivative=Derivative(_inv_reverse))
def inv(a: Any, /) -> Any:
    return np.linalg.inv(a)


def _times_inverse(g: Tensor, applied: Applied) -> Changes:
    return [g[..., None, None] * applied.call("inv", *applied.inputs).mT]


@builtin(
    np.linalg.det,
    _solved_dtype,
    derivative=Derivative(lambda a, gs, needed: _times_inverse(gs[0] * a.outputs[0], a)),
)
def det(a: Any, /) -> Any:
    return np.linalg.det(a)


@builtin(
    None,
    lambda dtype: np.finfo(_solved_dtype(dtype)).dtype,
    derivative=Derivative(lambda a, gs, needed: _times_inverse(gs[0], a)),
)
def det_log(a: Any, /) -> Any:
    return np.linalg.slogdet(a).logabsdet


@builtin(None, _solved_dtype, derivative=CONSTANT)
def det_sign(a: Any, /) -> Any:
    return np.linalg.slogdet(a).sign
