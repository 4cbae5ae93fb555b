"""The derivative rules of a graph's op.

Under a tape or an accumulator the op also gives all its intermediate values. A rule replays the
graph over those, so nothing runs twice, and the ops' own rules make the derivative. That replay is
itself a traced function, which gives the higher orders.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paradev.autodiff.accumulator import ForwardAccumulator
from paradev.autodiff.tape import GradientTape
from paradev.core.interpreters import active
from paradev.graph import passes, primitives
from paradev.graph.function import Function
from paradev.graph.ir import Body
from paradev.graph.replay import replay
from paradev.ops.derivatives import Applied, Changes, Derivative


def derive(name: str, bodies: Sequence[Body], communicates: bool) -> tuple[list[Body], Derivative]:
    """The bodies with their added outputs, and the rules for those."""
    distinct = {id(body): _keeping_all(body) for body in bodies}
    kept = [distinct[id(body)] for body in bodies]

    def replayed(inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, ...]:
        tracer = active.tracer
        body = kept[tracer.rank() if len(kept) > 1 else 0]
        values = dict(zip(body.outputs, outputs, strict=True))
        for node in body.nodes:
            for value, dtype in zip(node.outputs, node.dtypes, strict=True):
                if primitives.is_weak(dtype):
                    [values[value]] = tracer.add(primitives.item, [values[value]], {})
        values.update({value: inputs[place] for value, place in body.inputs.items()})
        replay(tracer, body.nodes, values, has_run=True)
        return tuple([values[value] for value in body.outputs])

    def pull(inputs: Any, outputs: Any, cotangents: Any, needed: Any) -> Any:
        sources = tuple(
            [x if is_needed else None for x, is_needed in zip(inputs, needed, strict=True)]
        )
        with GradientTape() as tape:
            tape.watch(sources)
            results = replayed(inputs, outputs)
        return tape.gradient(results, sources, cotangents)

    def push(inputs: Any, outputs: Any, tangents: Any) -> Any:
        with ForwardAccumulator(inputs, tangents) as accumulator:
            results = replayed(inputs, outputs)
        return tuple(map(accumulator._tangent, results))

    traced_pull = Function(pull, f"gradient of {name}")
    traced_push = Function(push, f"tangent of {name}")

    def reverse(applied: Applied, cotangents: Changes, needed: Sequence[bool]) -> Any:
        arguments = map(tuple, (applied.inputs, applied.outputs, cotangents, needed))
        return traced_pull._call(tuple(arguments), {}, applied.context)

    def forward(applied: Applied, tangents: Changes) -> Any:
        arguments = map(tuple, (applied.inputs, applied.outputs, tangents))
        return traced_push._call(tuple(arguments), {}, applied.context)

    return kept, Derivative(reverse, forward, communicates)


def _keeping_all(body: Body) -> Body:
    body = passes.drop_dead_nodes(body)
    given = (primitives.placeholder, primitives.constant)
    made = [value for node in body.nodes if node._op not in given for value in node.outputs]
    results = set(body.outputs)
    return Body(body.nodes, body.inputs, [*body.outputs, *(v for v in made if v not in results)])
