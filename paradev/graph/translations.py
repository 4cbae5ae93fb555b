"""Built-in ops in JAX's terms. Inputs are cast first, since JAX promotes otherwise than numpy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paradev.graph import primitives
from paradev.graph.ir import Body, Node

_DTYPES = {np.dtype(code) for code in "?bBhHiIlLfd"}
# On integers these can raise or warn, or XLA defines their edge cases otherwise.
_FLOAT_UFUNCS = {"divide", "power", "reciprocal", "sqrt", "exp", "expm1", "log", "log1p", "log2"}
_FLOAT_UFUNCS |= {"log10", "logaddexp", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "sign"}
_FLOAT_UFUNCS |= {"arctan2", "sinh", "cosh", "tanh", "floor", "ceil", "isnan", "isinf", "isfinite"}
_UFUNCS = {"add", "subtract", "multiply", "negative", "positive", "absolute", "square", "maximum"}
_UFUNCS |= {"minimum", "matmul", "equal", "not_equal", "less", "less_equal", "greater"}
_UFUNCS |= {"greater_equal", "logical_and", "logical_or", "logical_xor", "logical_not"}
_REARRANGEMENTS = {"reshape", "ravel", "transpose", "swapaxes", "moveaxis", "expand_dims"}
_REARRANGEMENTS |= {"squeeze", "broadcast_to"}
_REDUCTIONS = {"sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "logsumexp"}

Translation = Callable[..., Any]
"""Takes the node, and its inputs as JAX's arrays or Python scalars."""


def _ufunc(node: Node, *inputs: Any) -> Any:
    loop = _loop(node, [getattr(x, "dtype", type(x)) for x in inputs])
    return getattr(jnp, node.op)(*map(jnp.asarray, inputs, loop))


def _loop(node: Node, dtypes: Sequence[Any]) -> Any:
    return getattr(np, node.op).resolve_dtypes((*dtypes, None))[:-1]


def _in_result_dtype(function: Callable[..., Any]) -> Translation:
    return lambda node, *inputs: function(
        *[jnp.asarray(x, node.dtypes[0]) for x in inputs], **node.attrs
    )


def _reduction(node: Node, x: Any) -> Any:
    function = jax.nn.logsumexp if node.op == "logsumexp" else getattr(jnp, node.op)
    return function(jnp.asarray(x, node.dtypes[0]), **node.attrs)


def _transposed(node: Node, g: Any, *operands: Any) -> Any:
    """The cotangent of one operand of a product."""
    attrs = dict(node.attrs)
    product, index = _PRODUCTS[attrs.pop("of")], attrs.pop("index")
    factors = [jnp.asarray(x, g.dtype) for x in operands]

    def linear(x: Any) -> Any:
        return product(*factors[:index], x, *factors[index + 1 :], **attrs)

    return jax.linear_transpose(linear, factors[index])(g)[0]


def _sum_like(node: Node, x: Any, like: Any) -> Any:
    added = jnp.ndim(x) - jnp.ndim(like)
    axes = [*range(added), *(added + axis for axis, n in enumerate(jnp.shape(like)) if n == 1)]
    return jnp.sum(x, tuple(axes)).reshape(jnp.shape(like))


def _spread_like(node: Node, y: Any, like: Any) -> Any:
    axis = node.attrs["axis"]
    is_whole = axis is None or node.attrs["keepdims"] or not jnp.ndim(like)
    spread = jnp.broadcast_to(y if is_whole else jnp.expand_dims(y, axis), jnp.shape(like))
    return spread / (spread.size // max(y.size, 1) or 1) if node.attrs["is_mean"] else spread


_PRODUCTS: dict[str, Callable[..., Any]] = {
    "matmul": jnp.matmul,
    "dot": jnp.dot,
    "outer": jnp.outer,
    "tensordot": jnp.tensordot,
    "einsum": lambda *operands, subscripts, optimize=False: jnp.einsum(subscripts, *operands),
}
_TRANSLATIONS: dict[str, Translation] = {
    **{name: _in_result_dtype(product) for name, product in _PRODUCTS.items()},
    **{name: _in_result_dtype(getattr(jnp, name)) for name in _REARRANGEMENTS},
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(_UFUNCS | _FLOAT_UFUNCS, _ufunc),
    **dict.fromkeys(("astype", "conform", "copy", "stop_gradient"), lambda node, x, *_: x),
    "concatenate": _in_result_dtype(lambda *arrays, **attrs: jnp.concatenate(arrays, **attrs)),
    "stack": _in_result_dtype(lambda *arrays, **attrs: jnp.stack(arrays, **attrs)),
    "where": lambda node, mask, *xs: jnp.where(mask, *[jnp.asarray(x, node.dtypes[0]) for x in xs]),
    "getitem": lambda node, x: x[node.attrs["key"]],
    "zeros_like": lambda node, x: jnp.zeros_like(x),
    "ones_like": lambda node, x: jnp.ones_like(x),
    "reshape_like": lambda node, x, like: jnp.reshape(x, jnp.shape(like)),
    "broadcast_like": lambda node, x, like: jnp.broadcast_to(x, jnp.shape(like)),
    "sum_like": _sum_like,
    "spread_like": _spread_like,
    "cofactor": _transposed,
    "logsumexp_slopes": lambda node, x, y: jax.nn.softmax(x, node.attrs["axis"]),
}


def can_translate(node: Node, dtypes: dict[str, Any]) -> bool:
    """`dtypes` are those of the graph's values."""
    known = [dtypes[x] for x in node.inputs if isinstance(x, str)]
    if node._operands or any(primitives.is_weak(d) or d not in _DTYPES for d in known):
        return False
    if node._op is primitives.check_shape:  # The first run on each shape has made it.
        return True
    if node.op not in _TRANSLATIONS or not node._op.is_builtin or node.dtypes[0] not in _DTYPES:
        return False
    if node.op in _UFUNCS or node.op in _FLOAT_UFUNCS:
        if node.attrs:
            return False
        loop = _loop(node, [dtypes[x] if isinstance(x, str) else type(x) for x in node.inputs])
        is_known = len(set(loop)) == 1 and loop[0] in _DTYPES
        return is_known and (
            loop[0].kind == "f" or (node.op in _UFUNCS and _is_exact(node, loop[0]))
        )
    if node.op == "getitem":
        return len(node.inputs) == 1
    # What becomes of a NaN or of too large a float as an integer is up to the compiler.
    return node.dtypes[0].kind in "fb" or all(dtype.kind != "f" for dtype in known)


def _is_exact(node: Node, dtype: np.dtype[Any]) -> bool:
    """numpy compares with a Python integer by value, even one that the dtype cannot hold."""
    if dtype.kind == "b":
        return node.op.startswith("logical_") or node.op.endswith("equal")
    limits = np.iinfo(dtype)
    return all(limits.min <= x <= limits.max for x in node.inputs if isinstance(x, int))


def evaluate(body: Body, arrays: Sequence[Any]) -> tuple[Any, ...]:
    values = {name: arrays[place] for name, place in body.inputs.items()}
    for node in body.nodes:
        if node.outputs:
            inputs = [values[x] if isinstance(x, str) else x for x in node.inputs]
            result = _TRANSLATIONS[node.op](node, *inputs)
            values[node.outputs[0]] = jnp.asarray(result).astype(node.dtypes[0])
    return tuple([values[name] for name in body.outputs])
