"""Products of vectors, matrices and tensors.

A product is linear in each operand. So one more op, `cofactor`, gives the cotangents of them all,
and its own derivatives are products and cofactors again.
"""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paradev.ops.builtin.elementwise import add_ufunc
from paradev.ops.builtin.shapes import sum_to
from paradev.ops.derivatives import Applied, Changes, Derivative, Tensor, total
from paradev.ops.registry import builtin, same_dtype

Labels = list[int]
_WORTH_PLANNING = 2048
"""From this many elements, BLAS repays the time that einsum takes to choose it."""


def _replaced(operands: Sequence[Tensor], index: int, operand: Tensor) -> list[Tensor]:
    return [*operands[:index], operand, *operands[index + 1 :]]


def _product_rule(name: str, applied: Applied, tangents: Changes) -> Changes:
    varied = [_replaced(applied.inputs, i, d) for i, d in enumerate(tangents) if d is not None]
    return [total([applied.call(name, *operands, **applied.attrs) for operands in varied])]


def _product(name: str) -> Derivative:
    def reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
        inputs = (cotangents[0], *applied.inputs)
        attrs = {key: value for key, value in applied.attrs.items() if key != "dtype"}
        return [
            applied.call("cofactor", *inputs, of=name, index=index, **attrs) if is_needed else None
            for index, is_needed in enumerate(needed)
        ]

    return Derivative(reverse, functools.partial(_product_rule, name))


add_ufunc(np.matmul, _product("matmul"))


def _product_dtype(left: Any, right: Any, **attrs: Any) -> Any:
    return np.dot(np.zeros(1, left), np.zeros(1, right)).dtype


@builtin(np.dot, _product_dtype, derivative=_product("dot"))
def dot(left: Any, right: Any, /) -> Any:
    return np.dot(left, right)


@builtin(np.vdot, _product_dtype, derivative=_product("vdot"))
def vdot(left: Any, right: Any, /) -> Any:
    return np.vdot(left, right)


@builtin(np.outer, _product_dtype, derivative=_product("outer"))
def outer(left: Any, right: Any, /) -> Any:
    return np.outer(left, right)


@builtin(np.tensordot, _product_dtype, derivative=_product("tensordot"))
def tensordot(left: Any, right: Any, /, axes: Any = 2) -> Any:
    return np.tensordot(left, right, axes)


def _bind_einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise TypeError('the subscripts must come first, as a string such as "ij,jk->ik"')
    return operands, {"subscripts": subscripts, "optimize": optimize}


def _common_dtype(*dtypes: Any, **attrs: Any) -> Any:
    return np.result_type(*dtypes)


@builtin(np.einsum, _common_dtype, _bind_einsum, derivative=_product("einsum"))
def einsum(*operands: Any, subscripts: str, optimize: Any = False) -> Any:
    arrays = [np.asarray(operand) for operand in operands]
    result = np.einsum(subscripts, *arrays, optimize=optimize)
    return np.asarray(result, np.result_type(*arrays))


def _cofactor_reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Changes:
    attrs = dict(applied.attrs)
    name, index = attrs.pop("of"), attrs.pop("index")
    g, operands = applied.inputs[0], _replaced(applied.inputs[1:], index, cotangents[0])
    return [applied.call(name, *operands, **attrs) if needed[0] else None] + [
        applied.call("cofactor", g, *operands, of=name, index=other, **attrs)
        if is_needed and other != index
        else None
        for other, is_needed in enumerate(needed[1:])
    ]


def _cofactor_forward(applied: Applied, tangents: Changes) -> Changes:
    return _product_rule("cofactor", applied, _replaced(tangents, 1 + applied.attrs["index"], None))


@builtin(None, same_dtype, derivative=Derivative(_cofactor_reverse, _cofactor_forward))
def cofactor(g: Any, /, *operands: Any, of: str, index: int, **attrs: Any) -> Any:
    """The cotangent of one operand of the product `of`. That operand only lends its shape."""
    result = _COFACTORS[of](g, index, *map(np.asarray, operands), **attrs)
    return result if result.dtype == g.dtype else result.astype(g.dtype)


def _of_matmul(g: Any, index: int, left: Any, right: Any) -> Any:
    if left.ndim == right.ndim == 2:
        return left.T @ g if index else g @ right.T
    shape = right.shape if index else left.shape
    if right.ndim == 1:
        right, g = right[:, None], g[..., None]
    if left.ndim == 1:
        left, g = left[None], g[..., None, :]
    if index and right.ndim == 2:  # One large product, in place of a batch and its sum.
        batch = list(range(g.ndim - 1))
        return np.tensordot(left, g, (batch, batch)).reshape(shape)
    if index:
        return sum_to(left.mT @ g, right.shape)
    return sum_to(g @ right.mT, left.shape).reshape(shape)


def _of_dot(g: Any, index: int, left: Any, right: Any) -> Any:
    if not (left.ndim and right.ndim):
        return _of_tensordot(g, index, left, right, 0)
    if right.ndim <= 2:
        return _of_matmul(g, index, left, right)
    return _of_tensordot(g, index, left, right, (-1, -2))


def _of_outer(g: Any, index: int, left: Any, right: Any) -> Any:
    if index:
        return (left.ravel() @ g).reshape(right.shape)
    return (g @ right.ravel()).reshape(left.shape)


def _of_tensordot(g: Any, index: int, left: Any, right: Any, axes: Any = 2) -> Any:
    first, second = list(range(left.ndim)), list(range(left.ndim, left.ndim + right.ndim))
    paired = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    for own, other in zip(*map(np.ravel, paired), strict=True):
        second[other] = first[own]
    output = [label for label in first + second if (first + second).count(label) == 1]
    return _contract_back(g, index, [left, right], [first, second], output)


def _of_einsum(g: Any, index: int, *operands: Any, subscripts: str, optimize: Any = False) -> Any:
    terms, arrow, result = subscripts.replace(" ", "").partition("->")
    if not arrow:
        lone = [letter for letter in terms if letter.isalpha() and terms.count(letter) == 1]
        result = "..." + "".join(sorted(lone))
    letters = sorted(set(terms) & set(string.ascii_letters))

    def labels(term: str, array: Any) -> Labels:
        """Those of an ellipsis count from its right end, as broadcasting does."""
        before, _, after = term.partition("...")
        hidden = range(len(letters), len(letters) + array.ndim - len(before + after))
        return [*map(letters.index, before), *reversed(hidden), *map(letters.index, after)]

    inputs = list(map(labels, terms.split(","), operands))
    return _contract_back(g, index, operands, inputs, labels(result, g))


def _contract_back(
    g: Any, index: int, operands: Sequence[Any], inputs: list[Labels], output: Labels
) -> Any:
    operand, own = operands[index], inputs[index]
    factors = _replaced(list(zip(operands, inputs, strict=True)), index, (g, output))
    lengths = dict(zip(own, operand.shape, strict=True))
    # An axis that was broadcast is summed over, and one that no other factor has is broadcast.
    known = {label for _, labels in factors for label in labels}
    kept = [label for label, length in lengths.items() if label in known and length != 1]
    is_large = len(factors) > 1 and max(array.size for array, _ in factors) >= _WORTH_PLANNING
    found = np.einsum(*[item for factor in factors for item in factor], kept, optimize=is_large)
    if found.shape == operand.shape and kept == own:
        return found
    result = np.zeros(operand.shape, found.dtype)
    missing = [axis for axis, label in enumerate(lengths) if label not in kept]
    np.einsum(result, own, list(lengths))[...] = np.expand_dims(found, missing)  # a diagonal's view
    return result


_COFACTORS: dict[str, Callable[..., Any]] = {
    "matmul": _of_matmul,
    "dot": _of_dot,
    "vdot": lambda g, index, *pair: (g * pair[1 - index]).reshape(pair[index].shape),
    "outer": _of_outer,
    "tensordot": _of_tensordot,
    "einsum": _of_einsum,
}
