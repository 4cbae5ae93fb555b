"""Runs a graph on one rank as straight-line Python, with one line for each node.

The source is made only of names that are counted out here. Kernels, attrs and scalars reach it
as globals, so no text of a graph, which may come from a file, is ever read as code.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence

import numpy as np

from paradev.executor.context import Context
from paradev.graph import ir
from paradev.graph.ir import Body, Node, sources, split_inputs
from paradev.ops import kernels
from paradev.ops.device_types import DeviceType, on_host
from paradev.ops.kernels import NUMPY_REFUSALS, refusal
from paradev.status import InvalidArgumentError, StatusError, error_for
from paradev.values.arrays import Array

# Within the package, so that it is never taken for the user's line.
_FILENAME = os.path.join(os.path.dirname(__file__), "<program>")
_FIRST_NODE_LINE = 2

_Runner = Callable[..., Sequence[object]]
"""Takes a node, the rank's backend and the values of the node's inputs, and gives its outputs."""


class Program:
    """A program is a body as a Python function, which frees each value after its last use.

    It does not change once it is made, so any thread may call it.
    """

    def __init__(self, body: Body, plugin: DeviceType | None = None) -> None:
        self._plugin = plugin
        self._globals: dict[str, object] = {"asarray": np.asarray}
        self._global_names: dict[int, str] = {}
        self._steps: list[tuple[Node, list[str]]] = []
        """The node of each line, and the expressions for its inputs."""
        made: dict[str, Callable[[Context | None, Sequence[Array]], tuple[Array, ...]]] = {}
        exec(compile(self._source(body), _FILENAME, "exec"), self._globals, made)
        self._run = made["run"]

    def __call__(self, context: Context | None, given: Sequence[Array]) -> tuple[Array, ...]:
        try:
            return self._run(context, given)
        except Exception as error:
            if explained := self._explained(error):
                raise explained from None
            raise

    def _source(self, body: Body) -> str:
        lines = ["def run(context, given):"]
        last_uses = {name: node for node in body.nodes for name in (*node.outputs, *sources(node))}
        for name in body.outputs:
            last_uses.pop(name, None)
        places = {name: f"given[{int(place)}]" for name, place in body.inputs.items()}
        spare: list[str] = []
        for node in body.nodes:
            if node._op is ir.constant:
                places[node.outputs[0]] = self._global(node.attrs["value"])
            if node._op in ir.GIVEN:
                continue
            arguments = [places[x] if isinstance(x, str) else self._global(x) for x in node.inputs]
            ended = [places[x] for x in dict.fromkeys(sources(node)) if last_uses.get(x) is node]
            ended = [variable for variable in ended if variable.startswith("v")]
            for name in node.outputs:  # Assigning to an input's variable frees it too.
                reusable = ended or spare
                places[name] = reusable.pop() if reusable else f"v{len(lines)}_{len(places)}"
            ended += [places[name] for name in node.outputs if last_uses.get(name) is node]
            line = self._statement(node, arguments, [places[name] for name in node.outputs])
            lines.append(" " + line + (f"; del {', '.join(ended)}" if ended else ""))
            self._steps.append((node, arguments))
            spare += ended
        lines.append(f" return ({''.join(places[name] + ', ' for name in body.outputs)})")
        return "\n".join(lines)

    def _statement(self, node: Node, arguments: list[str], targets: list[str]) -> str:
        if runner := self._runner(node):
            bound = self._global(functools.partial(runner, node))
            return f"[{', '.join(targets)}] = {bound}({', '.join(['context', *arguments])})"
        attrs = [f"**{self._global(dict(node.attrs))}"] if node.attrs else []
        call = f"{self._global(node._op.kernel)}({', '.join(arguments + attrs)})"
        if len(targets) != 1:
            return f"[{', '.join(targets)}] = map(asarray, {call})" if targets else call
        return f"{targets[0]} = " + (call if ir.is_number(node.dtypes[0]) else f"asarray({call})")

    def _runner(self, node: Node) -> _Runner | None:
        """Chooses how a node runs. None stands for a plain call of its kernel."""
        op = node._op
        if op.is_collective or isinstance(op, ir.Primitive):
            if self._plugin:
                return _run_on_host
        elif self._plugin or op.is_users or kernels.has_choice(op):
            return _run_as_task
        if op.is_collective:
            return _run_collective
        if op.takes_context or not op.is_builtin:
            return _run_as_op
        return _run_with_operands if node._operands else None

    def _global(self, value: object) -> str:
        name = self._global_names.setdefault(id(value), f"k{len(self._global_names)}")
        self._globals[name] = value
        return name

    def _explained(self, error: Exception) -> Exception | None:
        """Names the node that failed, in a new error or in a note on this one."""
        trace = error.__traceback__ and error.__traceback__.tb_next
        if not trace or not 0 <= trace.tb_lineno - _FIRST_NODE_LINE < len(self._steps):
            return None
        node, arguments = self._steps[trace.tb_lineno - _FIRST_NODE_LINE]
        if not node.name:  # one of XLA's stretches, which has named its own node
            return None
        if isinstance(error, NUMPY_REFUSALS) and node._op.is_builtin:
            frame = trace.tb_frame
            values = [eval(argument, frame.f_globals, frame.f_locals) for argument in arguments]
            error = refusal(node._op, values, error)
        elif (
            not isinstance(error, StatusError) or error.ranks or type(error).__module__ != "paradev"
        ):
            error.add_note(ir.where(node))
            return None
        return error_for(error.code, f"{error.message}\n{ir.where(node)}")


def _run_with_operands(node: Node, context: Context, *values: Array) -> list[Array]:
    inputs, attrs = split_inputs(node, values)
    result = node._op.kernel(*inputs, **attrs)
    return [np.asarray(x) for x in ([result] if node._op.output_count == 1 else result)]


def _run_as_op(node: Node, context: Context, *values: Array) -> list[Array]:
    inputs, attrs = split_inputs(node, values)
    tensors = [context.wrap(x) if isinstance(x, np.ndarray) else x for x in inputs]
    result = context.issue(node._op, tensors, attrs, reports_for_all=False)
    return [x.numpy() for x in ([result] if node._op.output_count == 1 else result or ())]


def _run_as_task(node: Node, context: Context | None, *values: Array) -> Sequence[object]:
    """Runs the node on a plugin's device, or by a kernel that a user has registered."""
    cut = len(values) - node._operands
    inputs, attrs = split_inputs(node, [*values[:cut], *map(on_host, values[cut:])])
    if context is None or not context.is_in_kernel:  # The kernel came after the graph was made.
        return kernels.run_alone(node._op, inputs, attrs)
    return context.run_node(node._op, inputs, attrs, node.name)


def _run_on_host(node: Node, context: Context, *values: Array) -> Sequence[object]:
    """Runs a collective or a primitive, whose inputs may lie on a plugin's device."""
    op = node._op
    if op.is_collective:
        return _run_collective(node, context, *map(on_host, values))
    needs_only_shapes = op in (ir.dimension, ir.check_shape)
    inputs, attrs = split_inputs(node, values if needs_only_shapes else [*map(on_host, values)])
    result = op.kernel(*inputs, **attrs)
    return [result] if op.output_count else []


def _run_collective(node: Node, context: Context, *values: Array) -> Sequence[object]:
    op, (inputs, attrs) = node._op, split_inputs(node, values)
    name, timeout = attrs.pop("name", None), attrs.pop("timeout", None)
    passed = ir.collective_arguments(attrs, inputs)
    result = context.blocking(
        op.name, lambda call: op.kernel(call, context.wrap, *passed, **attrs), name, timeout
    )
    found = ir.present_leaves(result) if node.outputs else []
    pairs = zip(found, node.dtypes, strict=False)
    outputs = [x if ir.is_number(dtype) else np.asarray(x) for x, dtype in pairs]
    # Only a list of parts can bring what this rank did not expect.
    if attrs.get("parts") and not _are_as_traced(found, node.dtypes):
        raise InvalidArgumentError(
            f"{op.name}: in a graph, all parts must have the same nesting and dtypes"
        )
    return outputs


def _are_as_traced(found: Sequence[object], dtypes: Sequence[ir.ValueType]) -> bool:
    return len(found) == len(dtypes) and all(
        dtype is None or np.asarray(x).dtype == dtype
        for x, dtype in zip(found, dtypes, strict=True)
    )
