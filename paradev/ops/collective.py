"""Collectives as ops. Their kernels take a `Call`, then a way to make tensors, then the value."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from paradev.collectives import moves, reductions
from paradev.collectives.call import Call
from paradev.collectives.leaves import Wrap
from paradev.ops.registry import Op, add

ops: dict[str, Op] = {}


def _collective(kernel: Callable[..., Any]) -> None:
    parameters = list(inspect.signature(kernel).parameters.values())[2:]
    reduces = any(parameter.name == "op" for parameter in parameters)

    def dtype_rule(*dtypes: Any, op: Any = "sum", **attrs: Any) -> Any:
        return [reductions.result_dtype(d, op) if reduces else d.newbyteorder("=") for d in dtypes]

    signature = inspect.Signature(parameters)
    ops[kernel.__name__] = add(
        Op(kernel.__name__, kernel, dtype_rule, signature=signature, is_collective=True)
    )


@_collective
def all_reduce(
    call: Call, wrap: Wrap, x: Any, *, op: Any = "sum", out: Any = None, weight: Any = None
) -> Any:
    return reductions.all_reduce(call, wrap, x, op, out, weight)


@_collective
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


@_collective
def reduce_scatter(call: Call, wrap: Wrap, x: Any, *, op: Any = "sum", weight: Any = None) -> Any:
    return reductions.reduce_scatter(call, wrap, x, op, weight)


@_collective
def all_gather(call: Call, wrap: Wrap, x: Any, *, parts: bool = False) -> Any:
    return moves.gather(call, wrap, x, None, parts)


@_collective
def gather(call: Call, wrap: Wrap, x: Any, *, root: Any = 0, parts: bool = False) -> Any:
    return moves.gather(call, wrap, x, root, parts)


@_collective
def broadcast(call: Call, wrap: Wrap, x: Any, *, root: Any = 0) -> Any:
    return moves.broadcast(call, wrap, x, root)


@_collective
def scatter(call: Call, wrap: Wrap, x: Any, *, root: Any = 0, parts: bool = False) -> Any:
    return moves.scatter(call, wrap, x, root, parts)


@_collective
def all_to_all(call: Call, wrap: Wrap, x: Any, *, parts: bool = False) -> Any:
    return moves.all_to_all(call, wrap, x, parts)


@_collective
def barrier(call: Call, wrap: Wrap) -> None:
    call.meet()
