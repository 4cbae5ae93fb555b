"""Issues a graph's ops again inside a trace, where tapes and accumulators see each one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paradev.graph import collectives, primitives
from paradev.graph.ir import Node, split_inputs
from paradev.graph.tracing.tracer import Tracer


def replay(
    tracer: Tracer, nodes: Sequence[Node], values: dict[str, Any], *, has_run: bool = False
) -> None:
    """Adds each node's outputs to `values`. If the graph has run, they are there, and only the
    interpreters see the ops."""
    outer = tracer.replaying
    try:
        for node in nodes:
            if isinstance(node._op, primitives.Primitive) and (
                node.outputs[0] in values if node.outputs else has_run
            ):
                continue
            is_recalled = has_run and node._op is not primitives.constant
            tracer.replaying = node
            tracer.recalled = [values[name] for name in node.outputs] if is_recalled else None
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
