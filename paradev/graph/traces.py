"""One trace of a function, the calls that it is good for, and a function's cache of them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paradev.core.tensor import ParallelTensor
from paradev.executor.context import Context
from paradev.graph.compiled import Compiled
from paradev.graph.ir import Body, Operand
from paradev.graph.tracing.captures import Surroundings
from paradev.graph.tracing.guards import Guard, Guards
from paradev.graph.tracing.recording import Arguments, ByIdentity, flattener
from paradev.graph.tracing.tracer import Tracer, component_shapes
from paradev.status import FailedPreconditionError, InvalidArgumentError

_MOST_TRACES = 256


class Recording(NamedTuple):
    body: Body
    spec: Any
    leaves: list[Any]
    """Of the result, with an `Operand` for each of the body's outputs."""
    guards: list[Guard]
    unknowable: str
    """Something that the code read, and that no guard can check."""


def record(python: Callable[..., Any], arguments: Arguments, tracer: Tracer) -> Recording:
    leaves, names = list(arguments.leaves), arguments.names(python)
    for place, index in enumerate(arguments.places):
        leaves[index] = tracer.take(place, names[index])
    surroundings = Surroundings([python, *(x for x in leaves if not isinstance(x, ParallelTensor))])
    args, kwargs = arguments.spec.unflatten(leaves)
    outputs: list[str] = []
    with tracer.recording():
        with surroundings.watching():
            result = python(*args, **kwargs)
        results, spec = flattener()(result)
        for index, leaf in enumerate(results):
            if isinstance(leaf, ParallelTensor):
                results[index] = Operand(len(outputs))
                outputs.append(str(tracer.reference(leaf)))
    body = Body(list(tracer.nodes), dict(tracer.inputs), outputs)
    guards, unknowable = surroundings.after_trace(tracer.name)
    for passed in tracer.objects:
        name = f"an op's {type(passed.value).__name__} attribute"
        if not passed.holds():
            raise FailedPreconditionError(
                f"{tracer.name} changes {name} after passing it, and a graph would see only its "
                "last value. Pass a new object each time, or a dict."
            )
        if not isinstance(tracer.context, Context):  # The workers have a copy.
            guards.append(Guard(name, passed.holds, True))
    return Recording(body, spec, results, guards, unknowable)


class Trace:
    def __init__(self, python: Callable[..., Any], name: str, arguments: Arguments) -> None:
        context, tensors = arguments.context, list(arguments.tensors)
        traced: list[tuple[int, Tracer, Recording]] = []

        def for_rank(rank: int) -> Body:
            """A controller traces again for each rank whose shapes would be read otherwise."""
            for other, tracer, recording in traced:
                shapes = [component_shapes(tensors[place]) for place in tracer.measured]
                if not tracer.uses_rank and all(found[rank] == found[other] for found in shapes):
                    return recording.body
            tracer = Tracer(context, name, tensors, rank)
            traced.append((rank, tracer, record(python, arguments, tracer)))
            return traced[-1][2].body

        ranks = range(1 if isinstance(context, Context) else context.device.size)
        bodies = [for_rank(rank) for rank in ranks]
        recordings = [recording for _, _, recording in traced]
        self._spec, self._leaves = recordings[0].spec, recordings[0].leaves
        self.guards = Guards(guard for recording in recordings for guard in recording.guards)
        self.unknowable = max(recording.unknowable for recording in recordings)
        if any(repr(recording[1:3]) != repr(recordings[0][1:3]) for recording in recordings[1:]):
            raise InvalidArgumentError(
                f"{name} was traced for each rank's shapes, and returned other Python values on "
                "each. Return such a number as a tensor, as in device.tensor(len(x))."
            )
        self.compiled = Compiled(context, name, bodies if len(traced) > 1 else bodies[:1])
        count = len(arguments.tensors)
        self._captured = tensors[count:]
        measured = {place for _, tracer, _ in traced for place in tracer.measured if place < count}
        self._shapes = [(place, component_shapes(tensors[place])) for place in measured]
        self._is_all_tensors = all(type(leaf) is Operand for leaf in self._leaves)

    def fits(self, tensors: Sequence[ParallelTensor]) -> bool:
        return all(component_shapes(tensors[place]) == shapes for place, shapes in self._shapes)

    def is_fresh(self) -> bool:
        return not self.unknowable and self.guards.hold()

    def call(self, tensors: list[ParallelTensor]) -> Any:
        outputs = self.compiled(tensors + self._captured)
        if not self._is_all_tensors:
            outputs = [result_leaf(leaf, outputs) for leaf in self._leaves]
        return self._spec.unflatten(outputs)


def result_leaf(leaf: Any, outputs: Sequence[Any]) -> Any:
    if type(leaf) is Operand:
        return outputs[leaf.index]
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class Traces:
    """A function's traces on one device. Readers take no lock, so lists are replaced whole."""

    def __init__(self) -> None:
        self.made = 0
        self._by_key: dict[Hashable, list[Trace]] = {}
        self._lock = threading.Lock()
        self._owners: dict[Hashable, list[weakref.ref[Any]]] = {}

    def __len__(self) -> int:
        return sum(map(len, list(self._by_key.values())))

    def find(self, arguments: Arguments) -> Trace | None:
        for trace in self._by_key.get(arguments.key, ()):
            if trace.fits(arguments.tensors) and trace.is_fresh():
                return trace
        return None

    def what_changed(self, arguments: Arguments) -> str:
        """The name of a variable for which these arguments need a new trace, if that is why."""
        older = [t for t in self._by_key.get(arguments.key, ()) if t.fits(arguments.tensors)]
        broken = older and older[0].guards.first_broken()
        return broken.name if broken else ""

    def add(self, arguments: Arguments, trace: Trace) -> Trace:
        """Drops the traces that are stale or that another thread has just made, and the oldest."""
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
