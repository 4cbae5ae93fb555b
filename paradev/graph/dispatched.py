"""A program whose nodes run on a plugin's device, or by the kernels that users have registered."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from paradev.core.dispatch import WEAK_SCALARS
from paradev.executor.context import Context
from paradev.executor.preparing import compute_task
from paradev.graph import collectives, primitives
from paradev.graph.ir import Body, Node, split_inputs
from paradev.graph.runtime.program import Program
from paradev.ops import kernels, running
from paradev.ops.device_types import DeviceType, on_host
from paradev.ops.registry import Kernel


class DispatchedProgram(Program):
    def __init__(self, body: Body, plugin: DeviceType | None) -> None:
        self._plugin = plugin
        super().__init__(body)

    def _statement(self, node: Node, arguments: list[str], targets: list[str]) -> str:
        op = node._op
        step: Kernel | None
        if not (op.is_collective or isinstance(op, primitives.Primitive)):
            is_plain = not (self._plugin or op.is_users or kernels.has_choice(op))
            step = None if is_plain else _compute
        else:
            step = _on_host if self._plugin else None
        if step is None:
            return super()._statement(node, arguments, targets)
        bound = self._global(functools.partial(step, node))
        return f"[{', '.join(targets)}] = {bound}({', '.join(['context', *arguments])})"


def keeps_numpys_kernels(body: Body) -> bool:
    return not any(node._op.is_builtin and kernels.has_choice(node._op) for node in body.nodes)


def _compute(node: Node, context: Context | None, *values: Any) -> Sequence[Any]:
    cut = len(values) - node._operands
    inputs, attrs = split_inputs(node, [*values[:cut], *map(on_host, values[cut:])])
    if context is None or not context.thread.task:  # The graph was compiled before the kernel came.
        return running.run_alone(node._op, inputs, attrs)
    tensors = [x if type(x) in WEAK_SCALARS else context.tensor_type(context, x) for x in inputs]
    task, _ = compute_task(context, node._op, tensors, attrs, False, None)
    task.node_name, outputs = node.name, task.outputs
    task.run()
    return [context.stored(tensor) for tensor in outputs]


def _on_host(node: Node, context: Context, *values: Any) -> Sequence[Any]:
    op = node._op
    if op.is_collective:
        return collectives.run(node, context, *map(on_host, values))
    needs_only_shapes = op in (primitives.dimension, primitives.check_shape)
    inputs, attrs = split_inputs(node, values if needs_only_shapes else [*map(on_host, values)])
    result = op.kernel(*inputs, **attrs)
    return [result] if op.output_count else []
