"""A graph as one op, which is dispatched like any other."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from paradev.autodiff.differentiator import is_followed
from paradev.core.dispatch import Dispatcher
from paradev.core.interpreters import Use, active
from paradev.core.tensor import ParallelTensor
from paradev.diagnostics import tracing
from paradev.executor.context import Context
from paradev.graph import passes
from paradev.graph.ir import Body, may_communicate
from paradev.graph.runtime import xla
from paradev.graph.runtime.kernel import DtypeRule, GraphKernel
from paradev.ops import kernels
from paradev.ops.derivatives import Derivative
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError

_NO_ATTRS: dict[str, Any] = {}


class GraphOp(Op):
    def __reduce__(self) -> Any:
        """A worker needs no derivative."""
        fields = self.name, self.kernel, self.dtype_rule, self.output_count
        return functools.partial(Op, is_builtin=False, takes_context=self.takes_context), fields


class Compiled:
    def __init__(
        self,
        context: Dispatcher,
        name: str,
        bodies: Sequence[Body],
        derivative: Derivative | None = None,
    ) -> None:
        """There is one body, or on a controller one for each rank."""
        self._context, self._name, self._bodies = context, name, bodies
        options, is_local = context.options, isinstance(context, Context)
        if options.jit_level > 0:
            xla.check_installed()
        self.communicates = any(may_communicate(n._op) for body in bodies for n in body.nodes)
        distinct = {id(body): body for body in bodies}
        is_worth = all(passes.is_worth_optimizing(body, options) for body in distinct.values())
        ready = {key: passes.optimize(body) if is_worth else body for key, body in distinct.items()}
        is_common = len(bodies) == 1 and (not is_local or context.device.size == 1)
        self._kernel = GraphKernel(
            [ready[id(body)] for body in bodies], is_worth, is_common, options.jit_level > 0
        )
        ops = [node._op for body in ready.values() for node in body.nodes]
        is_plain = all(op.is_builtin and not (op.is_collective or op.takes_context) for op in ops)
        is_plain &= options.device_type == "CPU" and not any(map(kernels.has_choice, ops))
        self._is_direct = is_local and is_plain
        dtypes = _output_dtypes(name, list(distinct.values()))
        self.op = GraphOp(
            name,
            self._kernel,
            None if any(dtype is None for dtype in dtypes) else DtypeRule(dtypes),
            len(dtypes),
            is_builtin=False,
            takes_context=len(bodies) > 1 or not is_plain,
            derivative=derivative,
        )

    def __call__(self, tensors: Sequence[ParallelTensor]) -> Sequence[ParallelTensor]:
        if not active.stack:
            result = self._run(self.op, tensors, _NO_ATTRS)
        elif self.op.derivative is None and (self.communicates or any(map(is_followed, tensors))):
            return self._differentiable(tensors)[: self.op.output_count]
        else:
            result = Use(self._context, self.op, tensors, _NO_ATTRS, self._run).proceed()
        return (result,) if self.op.output_count == 1 else result or ()

    @functools.cached_property
    def _differentiable(self) -> Compiled:
        from paradev.graph import derivatives  # Its rules are traced functions in turn.

        bodies, derivative = derivatives.derive(self._name, self._bodies, self.communicates)
        return Compiled(self._context, self._name, bodies, derivative)

    def _run(self, op: Op, tensors: Sequence[Any], attrs: dict[str, Any]) -> Any:
        context: Any = self._context
        queue = context.thread.queue
        if self._is_direct and queue.is_direct:
            values = [x._value for x in tensors if x._value is not None]
            if len(values) == len(tensors):
                return self._run_here(context, values)
        # The op must have a number among the collectives, so that its failure frees the peers.
        if self.communicates and not getattr(queue, "is_pipelined", False):
            return context.run_for_all(op, tensors, attrs, False, None)
        return context.run_eagerly(op, tensors, attrs)

    def _run_here(self, context: Context, values: Sequence[Any]) -> Any:
        """As a built-in op does, it skips the task, the queue and the copying of outputs."""
        context.check_open()
        try:
            results = tracing.timed(self._name, self._kernel.program())(context, values)
        except BaseException:
            context.count_failure()
            raise
        outputs = tuple([ParallelTensor(context, np.asarray(result)) for result in results])
        return outputs[0] if len(outputs) == 1 else outputs


def _output_dtypes(name: str, bodies: Sequence[Body]) -> list[Any]:
    def of(body: Body) -> list[Any]:
        known = {
            n: d for node in body.nodes for n, d in zip(node.outputs, node.dtypes, strict=True)
        }
        return [None if known[n] is None else np.dtype(known[n]) for n in body.outputs]

    first, *others = map(of, bodies)
    if any(list(map(str, other)) != list(map(str, first)) for other in others):
        raise InvalidArgumentError(
            f"{name} was traced for each rank's shapes, and the traces do not give the same "
            "tensors. Keep the number and dtypes of its tensors independent of the shapes."
        )
    return first
