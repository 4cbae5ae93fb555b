"""The ops that have no function in numpy. On plain arrays they give plain arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from paradev.ops import registry
from paradev.ops.builtin.indexing import split_key
from paradev.ops.definitions import Axes
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array
from paradev.values.leaves import Handle

T = TypeVar("T", bound=Handle)
"""A `ParallelTensor`, which is defined further up."""
Seed = ArrayLike | Sequence[ArrayLike]

# A tensor can be read as an array, so the overloads overlap. The first that fits is right.
# mypy: disable-error-code="overload-overlap"


@overload
def logsumexp(x: T, axis: Axes = None, *, keepdims: bool = False) -> T: ...
@overload
def logsumexp(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array: ...
def logsumexp(x: object, axis: Axes = None, *, keepdims: bool = False) -> object:
    """Gives `log(sum(exp(x)))` of a tensor or a plain array, without overflow.

    ```python
    logits = device.tensor([[1000.0, 1000.0]])
    log_shares = logits - paradev.logsumexp(logits, axis=1, keepdims=True)
    assert np.allclose(np.exp(log_shares), 0.5)
    ```
    """
    return _call("logsumexp", [x], axis=axis, keepdims=keepdims)


@overload
def scatter_add(x: T, index: object, values: ArrayLike) -> T: ...
@overload
def scatter_add(x: ArrayLike, index: object, values: T) -> T: ...
@overload
def scatter_add(x: ArrayLike, index: object, values: ArrayLike) -> Array: ...
def scatter_add(x: object, index: object, values: object) -> object:
    """Gives a copy of a tensor or a plain array, with `values` added to `x[index]`.

    Repeats add up, as in `np.add.at`, but in float32 at least.

    ```python
    counts = paradev.scatter_add(device.tensor([0, 0, 0]), [2, 0, 2], 1)
    assert counts.tolist() == [1, 0, 2]
    ```
    """
    key, indices = split_key(index)
    return _call("scatter_add", [x, values, *indices], key=key)


@overload
def uniform_like(x: T, seed: Seed) -> T: ...
@overload
def uniform_like(x: ArrayLike, seed: Seed) -> Array: ...
def uniform_like(x: object, seed: Seed) -> object:
    """Draws `np.random.default_rng(seed).random(x.shape)`, for a tensor or a plain array.

    The draw has the dtype of `x`, or float64 if that is not floating point. A seed is an integer,
    an integer tensor, or a tuple of them. Equal seeds give equal numbers, so put the step and the
    rank in it.

    ```python
    x, step = device.mirror(np.ones(6)), 0
    ranks = device.pack(list(range(device.size)))
    dropped = np.where(paradev.uniform_like(x, (step, ranks)) < 0.5, 0, 2 * x)
    ```
    """
    return _call("uniform_like", [x, *_words(seed)])


@overload
def normal_like(x: T, seed: Seed) -> T: ...
@overload
def normal_like(x: ArrayLike, seed: Seed) -> Array: ...
def normal_like(x: object, seed: Seed) -> object:
    """Draws `np.random.default_rng(seed).standard_normal(x.shape)`, as `uniform_like` draws.

    ```python
    weights = 0.01 * paradev.normal_like(device.tensor(np.zeros((4, 2))), seed=0)
    ```
    """
    return _call("normal_like", [x, *_words(seed)])


def _words(seed: Seed) -> Sequence[object]:
    return seed if isinstance(seed, tuple | list) else [seed]


def _call(name: str, inputs: list[object], **attrs: object) -> object:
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
