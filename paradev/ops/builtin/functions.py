"""The ops that have no function in numpy. On plain arrays they give plain arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from paradev.ops import registry
from paradev.ops.builtin.indexing import split_key
from paradev.status import InvalidArgumentError
from paradev.values.leaves import Handle


def logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))`, without overflow."""
    return _call("logsumexp", [x], axis=axis, keepdims=keepdims)


def scatter_add(x: Any, index: Any, values: Any) -> Any:
    """A copy of `x` with `values` added to `x[index]`. As in `np.add.at`, repeats add up."""
    key, indices = split_key(index)
    return _call("scatter_add", [x, values, *indices], key=key)


def uniform_like(x: Any, seed: Any) -> Any:
    """`np.random.default_rng(seed).random(x.shape)`. A seed is an integer, a tensor or a tuple."""
    return _call("uniform_like", [x, *_words(seed)])


def normal_like(x: Any, seed: Any) -> Any:
    """`np.random.default_rng(seed).standard_normal(x.shape)`, seeded as `uniform_like` is."""
    return _call("normal_like", [x, *_words(seed)])


def _words(seed: Any) -> Sequence[Any]:
    return seed if isinstance(seed, tuple | list) else [seed]


def _call(name: str, inputs: list[Any], **attrs: Any) -> Any:
    op = registry.find(name)
    for x in inputs:
        if isinstance(x, Handle):
            return x._context.apply(op, inputs, attrs)  # type: ignore[attr-defined]
    op.output_dtypes(
        [type(x) if type(x) in (int, float) else np.asarray(x).dtype for x in inputs], attrs
    )
    try:
        return np.asarray(op.kernel(*inputs, **attrs))[()]
    except (ValueError, TypeError, IndexError) as error:
        raise InvalidArgumentError(f"{name}: {error}") from None
