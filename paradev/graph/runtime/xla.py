"""Compiles the stretches of a graph between its collectives with XLA, through JAX.

numpy stays the judge of what is valid. The first run on each set of shapes goes through numpy too,
which raises whatever the shapes call for. Ops that can fail on values are not translated at all.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paradev.graph import ir
from paradev.graph.ir import Body, Node, ValueType, sources
from paradev.graph.runtime.program import Program
from paradev.ops.registry import Op
from paradev.values.arrays import Array

_SHORTEST_STRETCH = 2


def outline(body: Body) -> Body:
    """Gives the body with one node in place of each stretch of ops that can be translated."""
    dtypes = body.dtypes()
    nodes = [node for node in body.nodes if node._op in ir.GIVEN]
    runs: list[tuple[bool, list[Node]]] = []
    for node in body.nodes:
        if node._op not in ir.GIVEN:
            is_taken = _can_translate(node, dtypes)
            if not runs or runs[-1][0] != is_taken:
                runs.append((is_taken, []))
            runs[-1][1].append(node)
    last_runs = {x: at for at, (_, run) in enumerate(runs) for node in run for x in sources(node)}
    last_runs.update(dict.fromkeys(body.outputs, len(runs)))
    for at, (is_taken, run) in enumerate(runs):
        made = dict.fromkeys(name for node in run for name in node.outputs)
        outputs = tuple(name for name in made if last_runs.get(name, at) > at)
        if not is_taken or len(made) < _SHORTEST_STRETCH or not outputs:
            nodes += run
            continue
        inputs = tuple(dict.fromkeys(x for node in run for x in sources(node) if x not in made))
        stretch = Stretch(Body(run, {name: i for i, name in enumerate(inputs)}, outputs))
        op = Op("xla", stretch, None, len(outputs))
        nodes.append(Node("", op, inputs, {}, outputs, tuple(dtypes[name] for name in outputs)))
    return Body(nodes, body.inputs, body.outputs)


class Stretch:
    """This is the kernel of a stretch, with an executable for each set of its inputs' shapes."""

    def __init__(self, body: Body) -> None:
        self._body, self._in_numpy = body, Program(body)
        self._executables: dict[tuple[ir.Shape, ...], jax.stages.Compiled | None] = {}
        self._cpu = jax.devices("cpu")[0]

    def __call__(self, *arrays: Array) -> object:
        shapes = tuple([array.shape for array in arrays])
        # These settings hold for this thread and this block alone.
        with jax.enable_x64(True), jax.default_device(self._cpu):
            if shapes not in self._executables:
                self._executables[shapes] = self._compile(arrays, self._in_numpy(None, arrays))
            executable = self._executables[shapes]
            results = executable(*arrays) if executable else self._in_numpy(None, arrays)
        return results[0] if len(results) == 1 else results

    def _compile(
        self, arrays: Sequence[Array], expected: Sequence[Array]
    ) -> jax.stages.Compiled | None:
        """Gives None if JAX cannot take the stretch on these shapes."""
        forms = [(array.shape, array.dtype) for array in expected]
        try:
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                lowered = jax.jit(lambda *xs: _evaluate(self._body, xs)).lower(*arrays)
            if [(info.shape, np.dtype(info.dtype)) for info in lowered.out_info] != forms:
                raise ValueError("its results have other shapes than numpy's")
            return lowered.compile()
        except (TypeError, ValueError, IndexError, OverflowError, NotImplementedError) as error:
            first = self._body.nodes[0]
            message = "paradev: the stretch from %r (%s) stays in numpy: %s"
            logging.getLogger("paradev").info(message, first.name, first.site, error)
            return None


# Built-in ops in JAX's terms. Inputs are cast first, since JAX promotes otherwise than numpy.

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

Translation = Callable[..., jax.Array]
"""Takes the node, and its inputs as JAX's arrays or Python scalars."""


def _ufunc(node: Node, *inputs: jax.Array) -> jax.Array:
    loop = _loop(node, [getattr(x, "dtype", type(x)) for x in inputs])
    return getattr(jnp, node.op)(*map(jnp.asarray, inputs, loop))


def _loop(node: Node, dtypes: Sequence[ValueType]) -> Any:
    """Gives the dtypes to which numpy casts the inputs of a ufunc."""
    return getattr(np, node.op).resolve_dtypes((*dtypes, None))[:-1]


def _in_result_dtype(function: Callable[..., jax.Array]) -> Translation:
    return lambda node, *inputs: function(
        *[jnp.asarray(x, node.dtypes[0]) for x in inputs], **node.attrs
    )


def _reduction(node: Node, x: jax.Array) -> jax.Array:
    function = jax.nn.logsumexp if node.op == "logsumexp" else getattr(jnp, node.op)
    return function(jnp.asarray(x, node.dtypes[0]), **node.attrs)


def _transposed(node: Node, g: jax.Array, *operands: jax.Array) -> jax.Array:
    """Gives the cotangent of one operand of a product."""
    attrs = dict(node.attrs)
    product, index = _PRODUCTS[attrs.pop("of")], attrs.pop("index")
    factors = [jnp.asarray(x, g.dtype) for x in operands]

    def linear(x: jax.Array) -> jax.Array:
        return product(*factors[:index], x, *factors[index + 1 :], **attrs)

    return jax.linear_transpose(linear, factors[index])(g)[0]


def _sum_like(node: Node, x: jax.Array, like: jax.Array) -> jax.Array:
    added = jnp.ndim(x) - jnp.ndim(like)
    axes = [*range(added), *(added + axis for axis, n in enumerate(jnp.shape(like)) if n == 1)]
    return jnp.sum(x, tuple(axes)).reshape(jnp.shape(like))


def _spread_like(node: Node, y: jax.Array, like: jax.Array) -> jax.Array:
    axis = node.attrs["axis"]
    is_whole = axis is None or node.attrs["keepdims"] or not jnp.ndim(like)
    spread = jnp.broadcast_to(y if is_whole else jnp.expand_dims(y, axis), jnp.shape(like))
    return spread / (spread.size // max(y.size, 1) or 1) if node.attrs["is_mean"] else spread


_PRODUCTS: dict[str, Callable[..., jax.Array]] = {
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


def _can_translate(node: Node, dtypes: Mapping[str, Any]) -> bool:
    """Says whether XLA gives what numpy would. `dtypes` are those of the graph's values."""
    known = [dtypes[x] for x in node.inputs if isinstance(x, str)]
    if node._operands or any(ir.is_number(d) or d not in _DTYPES for d in known):
        return False
    if node._op is ir.check_shape:  # The first run on each shape has made it.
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
    return dtypes[node.outputs[0]].kind in "fb" or all(dtype.kind != "f" for dtype in known)


def _is_exact(node: Node, dtype: np.dtype[np.integer]) -> bool:
    """numpy compares with a Python integer by value, even one that the dtype cannot hold."""
    if dtype.kind == "b":
        return node.op.startswith("logical_") or node.op.endswith("equal")
    limits = np.iinfo(dtype)
    return all(limits.min <= x <= limits.max for x in node.inputs if isinstance(x, int))


def _evaluate(body: Body, arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    values = {name: arrays[place] for name, place in body.inputs.items()}
    for node in body.nodes:
        if node.outputs:
            result = _TRANSLATIONS[node.op](node, *ir.input_values(node, values))
            values[node.outputs[0]] = jnp.asarray(result).astype(node.dtypes[0])
    return tuple([values[name] for name in body.outputs])
