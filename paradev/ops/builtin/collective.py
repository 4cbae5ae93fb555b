"""Collectives as ops. Their kernels take a `Call`, then a way to make tensors, then the value."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from paradev.collectives import moves, reductions
from paradev.collectives.call import Call
from paradev.ops.builtin import transposes
from paradev.ops.builtin.transposes import move, reduction
from paradev.ops.derivatives import CONSTANT, Derivative
from paradev.ops.registry import Kernel, Op, add
from paradev.values.leaves import Wrap

ops: dict[str, Op] = {}


def _collective(derivative: Derivative) -> Callable[[Kernel], None]:
    def register(kernel: Kernel) -> None:
        name, parameters = kernel.__name__, list(inspect.signature(kernel).parameters.values())[2:]
        reduces = any(parameter.name == "op" for parameter in parameters)

        def dtype_rule(*dtypes: Any, op: Any = "sum", **attrs: Any) -> Any:
            return [
                reductions.result_dtype(d, op) if reduces else d.newbyteorder("=") for d in dtypes
            ]

        signature = inspect.Signature(parameters)
        ops[name] = add(
            Op(
                name,
                kernel,
                dtype_rule,
                signature=signature,
                is_collective=True,
                derivative=derivative,
            )
        )

    return register


@_collective(reduction("all_reduce", "all_reduce"))
def all_reduce(
    call: Call, wrap: Wrap, x: Any, *, op: Any = "sum", out: Any = None, weight: Any = None
) -> Any:
    return reductions.all_reduce(call, wrap, x, op, out, weight)


@_collective(reduction("reduce", "broadcast"))
def reduce(
    call: Call,
    wrap: Wrap,
    x: Any,
    *,
    op: Any = "sum",
    root: Any = 0,
    out: Any = None,
    weight: Any = None,
) -> Any:
    return reductions.reduce(call, wrap, x, op, root, out, weight)


@_collective(reduction("reduce_scatter", "all_gather"))
def reduce_scatter(call: Call, wrap: Wrap, x: Any, *, op: Any = "sum", weight: Any = None) -> Any:
    return reductions.reduce_scatter(call, wrap, x, op, weight)


@_collective(move("all_gather", transposes.of_all_gather, transposes.of_all_gather_parts))
def all_gather(call: Call, wrap: Wrap, x: Any, *, parts: bool = False) -> Any:
    return moves.gather(call, wrap, x, None, parts)


@_collective(move("gather", transposes.of_gather, transposes.of_gather_parts))
def gather(call: Call, wrap: Wrap, x: Any, *, root: Any = 0, parts: bool = False) -> Any:
    return moves.gather(call, wrap, x, root, parts)


@_collective(move("broadcast", transposes.of_broadcast))
def broadcast(call: Call, wrap: Wrap, x: Any, *, root: Any = 0) -> Any:
    return moves.broadcast(call, wrap, x, root)


@_collective(move("scatter", transposes.of_scatter, transposes.of_scatter_parts))
def scatter(call: Call, wrap: Wrap, x: Any, *, root: Any = 0, parts: bool = False) -> Any:
    return moves.scatter(call, wrap, x, root, parts)


@_collective(move("all_to_all", transposes.of_all_to_all, transposes.of_all_to_all_parts))
def all_to_all(call: Call, wrap: Wrap, x: Any, *, parts: bool = False) -> Any:
    return moves.all_to_all(call, wrap, x, parts)


@_collective(CONSTANT)
def barrier(call: Call, wrap: Wrap) -> None:
    call.meet()
