"""Collectives as nodes. Each leaf is an input, and the attr `nest` shows where it belongs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paradev.core.dispatch import without_options
from paradev.executor.context import Context
from paradev.graph.ir import Node, fill, split_inputs
from paradev.graph.primitives import is_weak, python_type
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError
from paradev.values.nests import Nest


def arguments(attrs: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
    """What the collective is passed, which for a barrier is nothing. Takes `nest` from `attrs`."""
    return [fill(attrs.pop("nest"), inputs)] if "nest" in attrs else []


def leaves(result: Any) -> list[Any]:
    return [leaf for leaf in Nest(result).leaves if leaf is not None]


def result_form(op: Op, nest: Any, attrs: Mapping[str, Any], size: int) -> Any:
    if not attrs.get("parts"):
        return nest
    if op.name in ("scatter", "all_to_all"):
        if not isinstance(nest, list | tuple) or len(nest) != size:
            raise InvalidArgumentError(f"{op.name}: parts=True takes a list of {size} items")
        nest = nest[0]
    return nest if op.name == "scatter" else [nest] * size


def origins(op: Op, attrs: Mapping[str, Any], size: int) -> list[int]:
    """For each output, the input that it is like."""
    return [operand.index for operand in leaves(result_form(op, attrs.get("nest"), attrs, size))]


def output_dtypes(op: Op, dtypes: Sequence[Any], attrs: Mapping[str, Any], size: int) -> Any:
    own = without_options(dict(attrs))
    op.check_arguments(arguments(own, dtypes), own)
    if own.get("out") is not None:
        raise InvalidArgumentError(f"{op.name}: a graph makes new tensors, so it takes no out=")
    keeps_numbers = own.get("parts") or op.name in ("all_reduce", "reduce", "broadcast")

    def one(dtype: Any) -> Any:
        found = None if dtype is None else op.output_dtypes([np.dtype(dtype)], own)
        if found and keeps_numbers and is_weak(dtype) and found[0].kind != "b":
            return python_type(found[0])
        return found[0] if found else None

    return tuple([one(dtypes[place]) for place in origins(op, attrs, size)])


def run(node: Node, context: Context, *values: Any) -> list[Any]:
    op, (inputs, attrs) = node._op, split_inputs(node, values)
    name, timeout = attrs.pop("name", None), attrs.pop("timeout", None)
    passed = arguments(attrs, inputs)
    result = context.blocking(
        op.name, lambda call: op.kernel(call, context.wrap, *passed, **attrs), name, timeout
    )
    found = leaves(result) if node.outputs else []
    outputs = [x if is_weak(d) else np.asarray(x) for x, d in zip(found, node.dtypes, strict=False)]
    if attrs.get("parts") and not _are_as_traced(found, node.dtypes):
        raise InvalidArgumentError(
            f"{op.name}: in a graph, all parts must have the same nesting and dtypes"
        )
    return outputs


def _are_as_traced(found: Sequence[Any], dtypes: Sequence[Any]) -> bool:
    """Only a list of parts can bring what this rank did not expect."""
    return len(found) == len(dtypes) and all(
        dtype is None or np.asarray(x).dtype == dtype
        for x, dtype in zip(found, dtypes, strict=True)
    )
