"""Where each rank's rows lie in a joined array, as ops, since rules read no shape and no rank."""

from __future__ import annotations

from typing import Any

import numpy as np

from paradev.collectives.moves import row_bounds
from paradev.ops.derivatives import CONSTANT, Applied, Tensor, linear
from paradev.ops.registry import builtin, same_dtype


def _index_dtype(*dtypes: Any, **attrs: Any) -> Any:
    return np.int64


@builtin(None, _index_dtype, derivative=CONSTANT)
def row_counts(x: Any, /, *, parts: int) -> Any:
    """How many rows each of so many parts gets. A 0-d value is one row."""
    return np.diff(row_bounds(len(x) if x.ndim else 1, parts))


@builtin(None, _index_dtype, derivative=CONSTANT)
def row_range(counts: Any, part: Any, /) -> Any:
    start = counts[:part].sum()
    return np.arange(start, start + counts[part])


@builtin(None, _index_dtype, derivative=CONSTANT)
def padded_rows(counts: Any, /) -> Any:
    """Indices that give parts of these lengths, each filled up with any rows to the longest."""
    starts = np.cumsum(counts) - counts
    return np.minimum(np.add.outer(starts, np.arange(counts.max())).ravel(), counts.sum() - 1)


@builtin(None, _index_dtype, derivative=CONSTANT)
def unpadded_rows(counts: Any, widths: Any, /) -> Any:
    """Indices of the first `counts` rows of parts that are `widths` long."""
    padding = widths - counts
    return np.arange(counts.sum()) + np.repeat(np.cumsum(padding) - padding, counts)


@builtin(None, same_dtype, derivative=CONSTANT)
def zero_rows(like: Any, counts: Any, /) -> Any:
    return np.zeros((counts.sum(), *like.shape[1:]), like.dtype)


def _keep_back(applied: Applied, h: Tensor, x: Tensor, like: Tensor, is_kept: Tensor) -> Tensor:
    return applied.call("keep_like", h, x, is_kept)


@builtin(None, same_dtype, derivative=linear("keep_like", _keep_back))
def keep_like(x: Any, like: Any, is_kept: Any, /) -> Any:
    """`x` on the ranks that keep it, and on the others zeros of the shape of `like`."""
    return x if is_kept else np.zeros(like.shape, x.dtype)
