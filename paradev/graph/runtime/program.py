"""Runs a graph on one rank as straight-line Python, with one line for each node.

The source is made only of names that are counted out here. Kernels, attrs and scalars reach it
as globals, so no text of a graph, which may come from a file, is ever read as code.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from paradev.executor.context import Context
from paradev.graph import collectives, primitives
from paradev.graph.ir import Body, Node, sources, split_inputs
from paradev.graph.tracing.shapes import where
from paradev.ops.registry import Kernel
from paradev.ops.running import NUMPY_REFUSALS, refusal
from paradev.status import StatusError, error_for

# Within the package, so that it is never taken for the user's line.
_FILENAME = os.path.join(os.path.dirname(__file__), "<program>")


class Program:
    def __init__(self, body: Body) -> None:
        self._globals: dict[str, Any] = {"asarray": np.asarray}
        self._shared: dict[int, str] = {}
        self._lines = ["def run(context, given):"]
        self._steps: list[tuple[Node, list[str]]] = []
        self._write(body)
        exec(compile("\n".join(self._lines), _FILENAME, "exec"), self._globals)
        self._run = self._globals.pop("run")

    def __call__(self, context: Context | None, given: Sequence[Any]) -> tuple[Any, ...]:
        try:
            results: tuple[Any, ...] = self._run(context, given)
            return results
        except Exception as error:
            if explained := self._explained(error):
                raise explained from None
            raise

    def _write(self, body: Body) -> None:
        last_uses = {name: node for node in body.nodes for name in (*node.outputs, *sources(node))}
        for name in body.outputs:
            last_uses.pop(name, None)
        places = {name: f"given[{int(place)}]" for name, place in body.inputs.items()}
        spare: list[str] = []
        for node in body.nodes:
            if node._op is primitives.constant:
                places[node.outputs[0]] = self._global(node.attrs["value"])
            elif node._op is not primitives.placeholder:
                arguments = [
                    places[x] if isinstance(x, str) else self._global(x) for x in node.inputs
                ]
                ended = [
                    places[x] for x in dict.fromkeys(sources(node)) if last_uses.get(x) is node
                ]
                ended = [variable for variable in ended if variable.startswith("v")]
                for name in node.outputs:  # Assigning to an input's variable frees it too.
                    reusable = ended or spare
                    places[name] = (
                        reusable.pop() if reusable else f"v{len(self._lines)}_{len(places)}"
                    )
                ended += [places[name] for name in node.outputs if last_uses.get(name) is node]
                line = self._statement(node, arguments, [places[name] for name in node.outputs])
                self._lines.append(" " + line + (f"; del {', '.join(ended)}" if ended else ""))
                self._steps.append((node, arguments))
                spare += ended
        self._lines.append(f" return ({''.join(places[name] + ', ' for name in body.outputs)})")

    def _statement(self, node: Node, arguments: list[str], targets: list[str]) -> str:
        op = node._op
        if op.is_collective or op.takes_context or not op.is_builtin or node._operands:
            call = f"{self._global(_through_context(node))}({', '.join(['context', *arguments])})"
            return f"[{', '.join(targets)}] = {call}"
        attrs = [f"**{self._global(dict(node.attrs))}"] if node.attrs else []
        call = f"{self._global(op.kernel)}({', '.join(arguments + attrs)})"
        if len(targets) != 1:
            return f"[{', '.join(targets)}] = map(asarray, {call})" if targets else call
        return f"{targets[0]} = " + (
            call if primitives.is_weak(node.dtypes[0]) else f"asarray({call})"
        )

    def _global(self, value: Any) -> str:
        name = self._shared.setdefault(id(value), f"k{len(self._shared)}")
        self._globals[name] = value
        return name

    def _explained(self, error: Exception) -> Exception | None:
        """Names the node that failed, in a new error or in a note on this one."""
        trace = error.__traceback__ and error.__traceback__.tb_next
        if not trace or not 0 <= trace.tb_lineno - 2 < len(self._steps):
            return None
        node, arguments = self._steps[trace.tb_lineno - 2]
        if not node.name:  # a stretch, which has named its own node
            return None
        if isinstance(error, NUMPY_REFUSALS) and node._op.is_builtin:
            frame = trace.tb_frame
            values = [eval(argument, frame.f_globals, frame.f_locals) for argument in arguments]
            error = refusal(node._op, values, error)
        elif (
            not isinstance(error, StatusError) or error.ranks or type(error).__module__ != "paradev"
        ):
            error.add_note(where(node))
            return None
        return error_for(error.code, f"{error.message}\n{where(node)}")


def _through_context(node: Node) -> Kernel:
    """For the nodes that are more than a call of a kernel. Gives a list of outputs."""
    op = node._op

    def compute(context: Context, *values: Any) -> Sequence[Any]:
        inputs, attrs = split_inputs(node, values)
        tensors = [context.wrap(x) if isinstance(x, np.ndarray) else x for x in inputs]
        result = context.issue(op, tensors, attrs, reports_for_all=False)
        return [x.numpy() for x in ([result] if op.output_count == 1 else result or ())]

    def kernel_alone(context: Context, *values: Any) -> Sequence[Any]:
        inputs, attrs = split_inputs(node, values)
        result = op.kernel(*inputs, **attrs)
        return [np.asarray(x) for x in ([result] if op.output_count == 1 else result)]

    if op.is_collective:
        return functools.partial(collectives.run, node)
    return kernel_alone if op.is_builtin and not op.takes_context else compute
