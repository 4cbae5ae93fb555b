"""Linear algebra: products of tensors, and then linear systems, inverses and determinants.

A product is linear in each operand. So one more op, `cofactor`, gives the cotangents of them all,
and its own derivatives are products and cofactors again.
"""

# numpy's stubs leave the results of indexing and of most methods untyped.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from paradev.ops.builtin.elementwise import add_ufunc
from paradev.ops.builtin.shapes import sum_to
from paradev.ops.definitions import InputDType
from paradev.ops.derivatives import (
    CONSTANT,
    Applied,
    Changes,
    Derivative,
    Tensor,
    per_input,
    summed,
    total,
)
from paradev.ops.registry import Arguments, Trait, builtin, common_dtype
from paradev.values.arrays import Array, DType

T = TypeVar("T")
Labels = list[int]
_WORTH_PLANNING = 2048
"""From this many elements, BLAS repays the time that einsum takes to choose it."""


def _replaced(operands: Sequence[T], index: int, operand: T) -> list[T]:
    return [*operands[:index], operand, *operands[index + 1 :]]


def _varied(name: str, applied: Applied, d: Tensor, index: int) -> Tensor:
    """Gives one term of the product rule."""
    return applied.call(name, *_replaced(applied.inputs, index, d), **applied.attrs)


def _product(name: str) -> Derivative:
    def pull(applied: Applied, g: Tensor, index: int) -> Tensor:
        attrs = {key: value for key, value in applied.attrs.items() if key != "dtype"}
        return applied.call("cofactor", g, *applied.inputs, of=name, index=index, **attrs)

    return Derivative(per_input(pull), summed(functools.partial(_varied, name)))


def _cofactor_pull(applied: Applied, h: Tensor, place: int) -> Tensor | None:
    attrs = dict(applied.attrs)
    name, index = attrs.pop("of"), attrs.pop("index")
    g, operands = applied.inputs[0], _replaced(applied.inputs[1:], index, h)
    if place == 0:
        return applied.call(name, *operands, **attrs)
    if place - 1 == index:
        return None
    return applied.call("cofactor", g, *operands, of=name, index=place - 1, **attrs)


def _cofactor_push(applied: Applied, d: Tensor, place: int) -> Tensor | None:
    return None if place - 1 == applied.attrs["index"] else _varied("cofactor", applied, d, place)


@builtin(
    derivative=Derivative(per_input(_cofactor_pull), summed(_cofactor_push)), traits=Trait.PRODUCT
)
def cofactor(g: Array, /, *operands: Array, of: str, index: int, **attrs: object) -> Array:
    """Gives the cotangent of one operand of the product `of`. That operand only lends its shape."""
    result = _COFACTORS[of](g, index, *map(np.asarray, operands), **attrs)
    return result if result.dtype == g.dtype else result.astype(g.dtype)


def _product_dtype(left: InputDType, right: InputDType, **attrs: object) -> DTypeLike:
    return np.asarray(np.dot(np.zeros(1, left), np.zeros(1, right))).dtype


add_ufunc(np.matmul, _product("matmul"), Trait.PRODUCT)


def _of_matmul(g: Array, index: int, left: Array, right: Array) -> Array:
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


@builtin(np.dot, dtype=_product_dtype, derivative=_product("dot"), traits=Trait.PRODUCT)
def dot(left: Array, right: Array, /) -> Array:
    return np.dot(left, right)


def _of_dot(g: Array, index: int, left: Array, right: Array) -> Array:
    if not (left.ndim and right.ndim):
        return _of_tensordot(g, index, left, right, 0)
    if right.ndim <= 2:
        return _of_matmul(g, index, left, right)
    return _of_tensordot(g, index, left, right, (-1, -2))


@builtin(np.vdot, dtype=_product_dtype, derivative=_product("vdot"))
def vdot(left: Array, right: Array, /) -> np.generic:
    return np.vdot(left, right)


def _of_vdot(g: Array, index: int, *pair: Array) -> Array:
    return (g * pair[1 - index]).reshape(pair[index].shape)


@builtin(np.outer, dtype=_product_dtype, derivative=_product("outer"))
def outer(left: Array, right: Array, /) -> Array:
    return np.outer(left, right)


def _of_outer(g: Array, index: int, left: Array, right: Array) -> Array:
    if index:
        return (left.ravel() @ g).reshape(right.shape)
    return (g @ right.ravel()).reshape(left.shape)


@builtin(np.tensordot, dtype=_product_dtype, derivative=_product("tensordot"), traits=Trait.PRODUCT)
def tensordot(left: Array, right: Array, /, axes: Any = 2) -> Array:
    return np.tensordot(left, right, axes)


def _of_tensordot(g: Array, index: int, left: Array, right: Array, axes: Any = 2) -> Array:
    first, second = list(range(left.ndim)), list(range(left.ndim, left.ndim + right.ndim))
    paired = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    for own, other in zip(*map(np.ravel, paired), strict=True):
        second[other] = first[own]
    output = [label for label in first + second if (first + second).count(label) == 1]
    return _contract_back(g, index, [left, right], [first, second], output)


def _bind_einsum(subscripts: object, *operands: object, optimize: object = False) -> Arguments:
    if not isinstance(subscripts, str):
        raise TypeError('the subscripts must come first, as a string such as "ij,jk->ik"')
    return operands, {"subscripts": subscripts, "optimize": optimize}


@builtin(
    np.einsum,
    dtype=common_dtype,
    bind=_bind_einsum,
    derivative=_product("einsum"),
    traits=Trait.PRODUCT,
)
def einsum(*operands: Array, subscripts: str, optimize: bool = False) -> Array:
    arrays = [np.asarray(operand) for operand in operands]
    result = np.einsum(subscripts, *arrays, optimize=optimize)
    return np.asarray(result, np.result_type(*arrays))


def _of_einsum(
    g: Array, index: int, *operands: Array, subscripts: str, optimize: bool = False
) -> Array:
    terms, arrow, result = subscripts.replace(" ", "").partition("->")
    if not arrow:
        lone = [letter for letter in terms if letter.isalpha() and terms.count(letter) == 1]
        result = "..." + "".join(sorted(lone))
    letters = sorted(set(terms) & set(string.ascii_letters))

    def labels(term: str, array: Array) -> Labels:
        """Numbers the axes. Those of an ellipsis count from its right end, as broadcasting does."""
        before, _, after = term.partition("...")
        hidden = range(len(letters), len(letters) + array.ndim - len(before + after))
        return [*map(letters.index, before), *reversed(hidden), *map(letters.index, after)]

    inputs = list(map(labels, terms.split(","), operands))
    return _contract_back(g, index, operands, inputs, labels(result, g))


def _contract_back(
    g: Array, index: int, operands: Sequence[Array], inputs: list[Labels], output: Labels
) -> Array:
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


_COFACTORS: dict[str, Callable[..., Array]] = {
    "matmul": _of_matmul,
    "dot": _of_dot,
    "vdot": _of_vdot,
    "outer": _of_outer,
    "tensordot": _of_tensordot,
    "einsum": _of_einsum,
}


def _solved_dtype(*dtypes: InputDType) -> DType:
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


@builtin(
    dtype=_solved_dtype, derivative=Derivative(_solve_reverse, _solve_forward), traits=Trait.INVERTS
)
def solve_columns(a: Array, b: Array, /) -> Array:
    """Solves for a `b` that is no vector, since rules cannot tell whether it is."""
    if np.ndim(b) < 2:
        raise ValueError("the right-hand side needs two axes or more")
    return np.linalg.solve(a, b)


def _inv_pull(applied: Applied, g: Tensor, index: int) -> Tensor:
    (y,) = applied.outputs
    return -y.mT @ g @ y.mT


@builtin(
    np.linalg.inv,
    dtype=_solved_dtype,
    derivative=Derivative(per_input(_inv_pull)),
    traits=Trait.INVERTS,
)
def inv(a: Array, /) -> Array:
    return np.linalg.inv(a)


def _det_log_pull(applied: Applied, g: Tensor, index: int) -> Tensor:
    return g[..., None, None] * applied.call("inv", *applied.inputs).mT


def _det_pull(applied: Applied, g: Tensor, index: int) -> Tensor:
    return _det_log_pull(applied, g * applied.outputs[0], index)


@builtin(np.linalg.det, dtype=_solved_dtype, derivative=Derivative(per_input(_det_pull)))
def det(a: Array, /) -> Array:
    return np.linalg.det(a)


@builtin(
    dtype=lambda dtype: np.finfo(_solved_dtype(dtype)).dtype,
    derivative=Derivative(per_input(_det_log_pull)),
)
def det_log(a: Array, /) -> Array:
    return np.linalg.slogdet(a).logabsdet


@builtin(dtype=_solved_dtype, derivative=CONSTANT)
def det_sign(a: Array, /) -> Array:
    return np.linalg.slogdet(a).sign
