"""Issues a graph's ops again inside a trace, where tapes and accumulators see each one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paradev.graph import collectives, primitives
from paradev.graph.nodes import Node, split_inputs
from paradev.graph.tracer import Tracer


def replay(tracer: Tracer, nodes: Sequence[Node], values: dict[str, Any]) -> None:
    """Adds each node's outputs to `values`. Those that are there already are not computed again."""
    outer = tracer.replaying
    try:
        for node in nodes:
            is_known = bool(node.outputs) and node.outputs[0] in values
            if is_known and isinstance(node._op, primitives.Primitive):
                continue
            tracer.replaying = node
            tracer.recalled = [values[name] for name in node.outputs] if is_known else None
            values.update(zip(node.outputs, issue(tracer, node, values), strict=True))
    finally:
        tracer.replaying, tracer.recalled = outer, None


def issue(tracer: Tracer, node: Node, values: dict[str, Any]) -> Sequence[Any]:
    op, context = node._op, tracer.context
    inputs, attrs = split_inputs(
        node, [values[x] if isinstance(x, str) else x for x in node.inputs]
    )
    if isinstance(op, primitives.Primitive):
        return tracer.add(op, inputs, attrs)
    if op.is_collective:
        nests = collectives.arguments(attrs, inputs)
        return collectives.leaves(context.execute(op, nests, attrs))
    result = context.apply(op, inputs, attrs)
    return [result] if op.output_count == 1 else result or ()
