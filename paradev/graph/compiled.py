"""Traced code as one op: compiling it, differentiating it, and keeping a function's traces.

These stand together because they recur. A traced function runs as a `Compiled` op, whose
derivative rules are traced functions in turn. That is what gives derivatives of any order.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from paradev.autodiff.accumulator import ForwardAccumulator
from paradev.autodiff.differentiator import is_followed
from paradev.autodiff.tape import GradientTape
from paradev.core.dispatch import Dispatcher, Use, active
from paradev.core.tensor import ParallelTensor
from paradev.diagnostics import tracing
from paradev.executor.context import Context
from paradev.graph import ir, passes
from paradev.graph.ir import Body, Operand, ValueType
from paradev.graph.runtime.kernel import DtypeRule, GraphKernel, check_jax_installed
from paradev.graph.tracing.captures import Guards
from paradev.graph.tracing.recording import Arguments, ByIdentity, Recording, record, result_leaf
from paradev.graph.tracing.tracer import Tracer
from paradev.ops import kernels
from paradev.ops.derivatives import Applied, Changes, Derivative
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array

Tensors = Sequence[ParallelTensor]

_NO_ATTRS: dict[str, object] = {}
_MOST_TRACES = 256
_SUSPICIOUS_COUNT = 32
_SUSPICIOUS_COST = 50_000  # A few milliseconds.


class GraphOp(Op):
    def __reduce__(self) -> tuple[object, ...]:
        """A worker needs no derivative."""
        fields = self.name, self.kernel, self.dtype_rule, self.output_count
        return functools.partial(Op, is_builtin=False, takes_context=self.takes_context), fields


class Compiled:
    """This runs a graph as one op, which is dispatched like any other, from any thread.

    There is one body, or on a controller one for each rank.
    """

    def __init__(
        self,
        context: Dispatcher,
        name: str,
        bodies: Sequence[Body],
        derivative: Derivative | None = None,
    ) -> None:
        self._context, self._name, self._bodies = context, name, bodies
        options = context.options
        if jit := options.jit_level > 0:
            check_jax_installed()
        self.communicates = any(_may_communicate(n._op) for body in bodies for n in body.nodes)
        is_worth = all(passes.is_worth_optimizing(body, options) for body in bodies)
        ready = _each_once(passes.optimize, bodies) if is_worth else bodies
        is_common = len(bodies) == 1 and (context.is_controller or context.size == 1)
        self._kernel = GraphKernel(ready, is_worth, is_common, jit)
        self._is_plain = options.device_type == "CPU" and all(map(_is_plain, self._kernel.ops()))
        dtypes = _output_dtypes(name, bodies)
        self.op = GraphOp(
            name,
            self._kernel,
            None if any(dtype is None for dtype in dtypes) else DtypeRule(dtypes),
            len(dtypes),
            is_builtin=False,
            takes_context=len(bodies) > 1 or not self._is_plain,
            derivative=derivative,
        )

    def __call__(self, tensors: Tensors) -> Tensors:
        if not active.stack:
            result = self._run(self.op, tensors, _NO_ATTRS)
        elif self.op.derivative is None and (self.communicates or any(map(is_followed, tensors))):
            return self._differentiable(tensors)[: self.op.output_count]
        else:
            result = Use(self._context, self.op, tensors, _NO_ATTRS, self._run).proceed()
        return (result,) if self.op.output_count == 1 else result or ()

    @functools.cached_property
    def _differentiable(self) -> Compiled:
        """The op for tapes and accumulators, which also gives all its intermediate values."""
        bodies = _each_once(_keeping_all, self._bodies)
        derivative = _derivative(self._context, self._name, bodies, self.communicates)
        return Compiled(self._context, self._name, bodies, derivative)

    def _run(self, op: Op, tensors: Tensors, attrs: ir.Attrs) -> Any:
        direct = self._run_directly if self._is_plain else None
        return self._context.run_graph(op, tensors, self.communicates, direct)

    def _run_directly(self, context: Context, values: Sequence[Array]) -> Sequence[Array]:
        """As a built-in op does, it skips the task, the queue and the copying of outputs."""
        return tracing.timed(self._name, self._kernel.program())(context, values)


def _may_communicate(op: Op) -> bool:
    return op.is_collective or (op.takes_context and not op.is_builtin)


def _is_plain(op: Op) -> bool:
    """Says whether the op's kernel is all that it takes to run it on the CPU."""
    return op.is_builtin and not (op.is_collective or op.takes_context or kernels.has_choice(op))


def _each_once(change: Callable[[Body], Body], bodies: Sequence[Body]) -> list[Body]:
    """Changes each body. Ranks that shared one still do, so that it is sent only once."""
    changed = {key: change(body) for key, body in {id(body): body for body in bodies}.items()}
    return [changed[id(body)] for body in bodies]


def _output_dtypes(name: str, bodies: Sequence[Body]) -> list[ValueType]:
    def of(body: Body) -> list[ValueType]:
        found = map(body.dtypes().__getitem__, body.outputs)
        return [None if dtype is None else np.dtype(dtype) for dtype in found]

    first, *others = map(of, {id(body): body for body in bodies}.values())
    if any(list(map(str, other)) != list(map(str, first)) for other in others):
        raise InvalidArgumentError(
            f"{name} was traced for each rank's shapes, and the traces do not give the same "
            "tensors. Keep the number and dtypes of its tensors independent of the shapes."
        )
    return first


# The derivative of a graph


def _keeping_all(body: Body) -> Body:
    body = passes.drop_dead_nodes(body)
    made = [value for node in body.nodes if node._op not in ir.GIVEN for value in node.outputs]
    results = set(body.outputs)
    return Body(body.nodes, body.inputs, [*body.outputs, *(v for v in made if v not in results)])


def _derivative(
    context: Dispatcher, name: str, bodies: Sequence[Body], communicates: bool
) -> Derivative:
    """Makes the rules for bodies that give all their intermediate values.

    A rule replays the graph over those, so nothing runs twice, and the ops' own rules do the rest.
    """

    def replayed(inputs: Tensors, outputs: Tensors) -> Tensors:
        tracer: Tracer = active.tracer
        body = bodies[tracer.rank() if len(bodies) > 1 else 0]
        values = dict(zip(body.outputs, outputs, strict=True))
        for value, dtype in body.dtypes().items():
            if ir.is_number(dtype):
                [values[value]] = tracer.add(ir.item, [values[value]], {})
        values.update({value: inputs[place] for value, place in body.inputs.items()})
        tracer.replay(body.nodes, values, has_run=True)
        return tuple([values[value] for value in body.outputs])

    def pull(inputs: Tensors, outputs: Tensors, cotangents: Changes, needed: list[bool]) -> Changes:
        pairs = zip(inputs, needed, strict=True)
        sources = tuple([x if is_needed else None for x, is_needed in pairs])
        with GradientTape() as tape:
            tape.watch(sources)
            results = replayed(inputs, outputs)
        return tape.gradient(results, sources, cotangents)

    def push(inputs: Tensors, outputs: Tensors, tangents: Changes) -> Changes:
        with ForwardAccumulator(inputs, tangents) as accumulator:
            results = replayed(inputs, outputs)
        return tuple(map(accumulator._tangent, results))

    def as_rule(function: Traced) -> Callable[..., Changes]:
        def rule(applied: Applied, *rest: Sequence[object]) -> Changes:
            arguments = map(tuple, (applied.inputs, applied.outputs, *rest))
            found: Changes = function._call(tuple(arguments), {}, context)
            return found

        return rule

    reverse, forward = Traced(pull, f"gradient of {name}"), Traced(push, f"tangent of {name}")
    return Derivative(as_rule(reverse), as_rule(forward), communicates, is_composite=True)


# A function and its traces


class Traced:
    """This is a Python function that runs as a graph, and is traced when no trace fits a call.

    It keeps no trace itself. Each device does, so that they go when the device closes.
    """

    def __init__(self, python: Callable[..., object], name: str) -> None:
        self.name, self._python = name, python
        self._label = Op(name, python, None)
        self._has_collectives = False
        self._warnings: set[str] = set()

    def _call(
        self, args: Sequence[object], kwargs: Mapping[str, object], context: Dispatcher | None
    ) -> Any:
        if active.tracer:
            return self._python(*args, **kwargs)
        arguments = Arguments(self._label, args, kwargs, context)
        context = arguments.context
        traces = context.traces.get(self)
        if traces is None:
            context.check_open()
            traces = context.traces.setdefault(self, TraceCache())
        try:
            trace = traces.find(arguments) or self._trace(arguments, traces)
        except Exception as error:
            self._fail(context, error)
        return trace.call(arguments.tensors)

    def _trace(self, arguments: Arguments, traces: TraceCache) -> Trace:
        changed = traces.what_changed(arguments) if traces.made + 1 == _SUSPICIOUS_COUNT else ""
        trace = traces.add(arguments, Trace(self._python, self.name, arguments))
        self._has_collectives |= trace.compiled.communicates
        if trace.unknowable:
            self._warn_once(
                f"reads {trace.unknowable}, so it is traced again at every call. Read that "
                "outside, and pass the value as a tensor or a numpy value."
            )
        elif traces.made == _SUSPICIOUS_COUNT:
            self._warn_once(
                f"has been traced {traces.made} times{changed and f', now since {changed} changed'}"
                ". Each new Python value among its arguments, and each change of a variable that "
                "it reads, costs a trace. Pass what changes as a tensor or a numpy value."
            )
        if trace.guards.cost > _SUSPICIOUS_COST:
            self._warn_once(
                "reads large values from outside, which every call checks for changes. The largest "
                f"is {trace.guards.costliest().name}. Make it a tensor, a tuple or a "
                "read-only array."
            )
        return trace

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            logging.getLogger("paradev").warning("paradev: %s %s", self.name, text)

    def _fail(self, context: Dispatcher, error: Exception) -> NoReturn:
        """Raises a trace's error as the op's, in which peers that needed no trace may wait."""
        if self._has_collectives:
            context.fail_collective(self.name, error)
        cause = error.__cause__, error.__suppress_context__
        try:
            context.reject(self.name, error)
        finally:
            error.__cause__, error.__suppress_context__ = cause


class Trace:
    """A trace is a function compiled for one call, and knows which other calls it is good for."""

    def __init__(self, python: Callable[..., object], name: str, arguments: Arguments) -> None:
        context, tensors = arguments.context, list(arguments.tensors)
        traced: list[tuple[int, Tracer, Recording]] = []

        def for_rank(rank: int) -> Body:
            """A controller traces again for each rank whose shapes would be read otherwise."""
            for other, tracer, recording in traced:
                shapes = [tensors[place]._shapes() for place in tracer.measured]
                if not tracer.uses_rank and all(found[rank] == found[other] for found in shapes):
                    return recording.body
            tracer = Tracer(context, name, tensors, rank)
            traced.append((rank, tracer, record(python, arguments, tracer)))
            return traced[-1][2].body

        ranks = range(context.size if context.is_controller else 1)
        bodies = [for_rank(rank) for rank in ranks]
        first, *others = recordings = [recording for _, _, recording in traced]
        self._spec, self._leaves = first.spec, first.leaves
        self.guards = Guards(guard for recording in recordings for guard in recording.guards)
        self.unknowable = max(recording.unknowable for recording in recordings)
        if any(repr((r.spec, r.leaves)) != repr((first.spec, first.leaves)) for r in others):
            raise InvalidArgumentError(
                f"{name} was traced for each rank's shapes, and returned other Python values on "
                "each. Return such a number as a tensor, as in device.tensor(len(x))."
            )
        self.compiled = Compiled(context, name, bodies if others else bodies[:1])
        count = len(arguments.tensors)
        self._captured = tensors[count:]
        measured = {place for _, tracer, _ in traced for place in tracer.measured if place < count}
        self._shapes = [(place, tensors[place]._shapes()) for place in measured]
        self._is_all_tensors = all(type(leaf) is Operand for leaf in self._leaves)

    def fits(self, tensors: Tensors) -> bool:
        """Says whether the tensors have those shapes that the code read."""
        return all(tensors[place]._shapes() == shapes for place, shapes in self._shapes)

    def is_fresh(self) -> bool:
        """Says whether all else that the code read is unchanged."""
        return not self.unknowable and self.guards.hold()

    def call(self, tensors: list[ParallelTensor]) -> object:
        outputs = self.compiled(tensors + self._captured)
        if self._is_all_tensors:
            return self._spec.unflatten(outputs)
        return self._spec.unflatten([result_leaf(leaf, outputs) for leaf in self._leaves])


class TraceCache:
    """This holds a function's traces on one device, by the key of their arguments.

    Any thread may use it. Writers hold its lock. Readers take none, so lists are replaced whole.
    """

    def __init__(self) -> None:
        self.made = 0
        self._by_key: dict[Hashable, list[Trace]] = {}
        self._lock = threading.Lock()
        self._owners: dict[Hashable, list[weakref.ref[object]]] = {}
        """The objects that a key names by identity. Its traces go when one of them does."""

    def __len__(self) -> int:
        return sum(map(len, list(self._by_key.values())))

    def find(self, arguments: Arguments) -> Trace | None:
        for trace in self._by_key.get(arguments.key, ()):
            if trace.fits(arguments.tensors) and trace.is_fresh():
                return trace
        return None

    def what_changed(self, arguments: Arguments) -> str:
        """Names a variable for which these arguments need a new trace, if that is why they do."""
        older = [t for t in self._by_key.get(arguments.key, ()) if t.fits(arguments.tensors)]
        broken = older and older[0].guards.first_broken()
        return broken.name if broken else ""

    def add(self, arguments: Arguments, trace: Trace) -> Trace:
        """Keeps a trace. It drops stale ones, any that another thread just made, and the oldest."""
        key, by_key, owners = arguments.key, self._by_key, self._owners

        def forget(_: object) -> None:
            by_key.pop(key, None)
            owners.pop(key, None)

        older = by_key.get(key, [])
        kept = [t for t in older if not t.fits(arguments.tensors) and t.is_fresh()]
        with self._lock:
            self.made += 1
            by_key.pop(key, None)
            by_key[key] = [trace, *kept[: _MOST_TRACES - 1]]
            held = [part.target() for part in key if type(part) is ByIdentity]
            owners[key] = [weakref.ref(owner, forget) for owner in held]
            for oldest in list(by_key):
                if len(self) <= _MOST_TRACES:
                    break
                by_key.pop(oldest, None)
                owners.pop(oldest, None)
        return trace
