"""The derivatives of `prod` to any order. They never divide, so zeros are no exception."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from paradev.ops.derivatives import Applied, Changes, Derivative, Tensor, total
from paradev.ops.registry import builtin, same_dtype


def _along(applied: Applied, index: int, direction: Tensor) -> Tensor:
    """The derivative by one input. It is symmetric, and so serves both modes."""
    inputs = list(applied.inputs)
    if index:
        inputs[index] = direction
    else:
        inputs.append(direction)
    return applied.call("prod_slopes", *inputs, **applied.attrs)


def _reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    return [
        _along(applied, n, cotangents[0]) if wanted else None for n, wanted in enumerate(needed)
    ]


def _forward(applied: Applied, tangents: Changes) -> Changes:
    return [total([_along(applied, n, d) for n, d in enumerate(tangents) if d is not None])]


@builtin(None, same_dtype, derivative=Derivative(_reverse, _forward))
def prod_slopes(x: Any, /, *directions: Any, axis: Any) -> Any:
    """For each element the product of the others, differentiated once along each direction."""
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim) if x.ndim else ()
    front = tuple(range(len(axes)))
    shape = np.moveaxis(x, axes, front).shape
    count, width = math.prod(shape[: len(axes)]), math.prod(shape[len(axes) :])
    # A number has a term for each subset of the directions. The wide exponent of a long double
    # holds partial products that the dtype cannot. Ones fill up to a power of two.
    terms = np.zeros((2 ** len(directions), 2 ** (count - 1).bit_length(), width), np.longdouble)
    terms[0] = 1
    for index, given in enumerate((x, *directions)):
        terms[2**index // 2, :count] = np.moveaxis(given, axes, front).reshape(count, width)
    slopes = _of_others(terms)[-1, :count].reshape(shape)
    return np.moveaxis(slopes, front, axes).astype(x.dtype)


def _of_others(terms: Any) -> Any:
    others = np.zeros_like(terms)
    if terms.shape[1] == 1:
        others[0] = 1
    else:
        even, odd = terms[:, ::2], terms[:, 1::2]
        beyond_pair = _of_others(_times(even, odd))
        others[:, ::2], others[:, 1::2] = _times(beyond_pair, odd), _times(beyond_pair, even)
    return others


def _times(left: Any, right: Any) -> Any:
    """Leibniz's rule: each direction goes to one factor or the other."""
    product = np.zeros_like(left)
    for subset in range(len(left)):
        for part in range(subset + 1):
            if part & subset == part:
                product[subset] += left[part] * right[subset ^ part]
    return product
