"""Takes a call's arguments apart, and records what a function does with them."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from paradev.core.dispatch import Dispatcher, dispatchers
from paradev.core.tensor import ParallelTensor, StandIn
from paradev.graph.ir import Body, Operand, identity
from paradev.graph.tracing.captures import Captures, Guard
from paradev.graph.tracing.tracer import Tracer
from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError, InvalidArgumentError, StatusError
from paradev.values.leaves import TENSOR_KINDS, Kind, kind_of

_PLAIN_KINDS = (*TENSOR_KINDS, Kind.NUMPY_SCALAR)
_NAMESPACE = "paradev.function"


@functools.cache
def _flattener() -> Callable[[Any], tuple[list[object], optree.PyTreeSpec]]:
    """Unlike in `Nest`, the order of a dict's keys counts, since traced code may loop over them."""
    setting = contextlib.ExitStack()
    setting.enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))
    atexit.register(setting.close)
    return functools.partial(optree.tree_flatten, none_is_leaf=True, namespace=_NAMESPACE)


class Arguments:
    """These are a call's tensors, which a graph takes, and a key of the rest, which chooses it.

    `places` says which of the `leaves` each tensor is. `op` is there only for its name.
    """

    __slots__ = ("context", "key", "leaves", "places", "spec", "tensors")

    def __init__(
        self,
        op: Op,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        context: Dispatcher | None,
    ) -> None:
        self.leaves, self.spec = leaves, spec = _flattener()((args, kwargs))
        self.context = context = context or _device_of(op.name, leaves)
        self.tensors: list[ParallelTensor] = []
        self.places: list[int] = []
        # A shrink changes the size, which the traced code may have read, and with it the ranks.
        key: list[Hashable] = [spec, context.size]
        for index, leaf in enumerate(leaves):
            if not (isinstance(leaf, ParallelTensor) and leaf._context is context):
                if kind_of(leaf) not in _PLAIN_KINDS:
                    key.append(_static_key(op.name, leaf))
                    continue
                leaf = context.place(op, leaf)
            self.tensors.append(leaf)
            self.places.append(index)
            key.append(leaf.dtype)
        self.key = tuple(key)

    def with_tensors(self, tensors: Sequence[object]) -> list[object]:
        """Gives the leaves with other values in the places of the tensors."""
        leaves = list(self.leaves)
        for index, tensor in zip(self.places, tensors, strict=True):
            leaves[index] = tensor
        return leaves

    def unflatten(self, leaves: Sequence[object]) -> Any:
        return self.spec.unflatten(leaves)

    def names(self, function: Callable[..., object]) -> list[str]:
        """Gives, for each leaf, the name of its parameter and the keys that lead to it."""
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        named = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names = []
        for is_keyword, first, *rest in self.spec.paths():
            if not is_keyword:
                first = named[first] if first < len(named) else f"argument_{first}"
            names.append("/".join(map(str, (first, *rest))).replace(":", "_"))
        return names


class ByIdentity:
    """Stands for an object in a key, and does not keep it alive."""

    __slots__ = ("_id", "target")

    def __init__(self, value: object) -> None:
        self._id, self.target = id(value), weakref.ref(value)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return type(other) is ByIdentity and self.target() is other.target() is not None


def _static_key(name: str, value: object) -> Hashable:
    hasher: object = type(value).__hash__
    if not isinstance(value, np.ndarray):
        if hasher is object.__hash__ or (hasher is None and hasattr(value, "__dict__")):
            with contextlib.suppress(TypeError):
                return ByIdentity(value)
        with contextlib.suppress(TypeError):
            return identity(value)
    raise InvalidArgumentError(
        f"{name} cannot take {value!r:.80}. An argument is a tensor, an array, a hashable Python "
        "value, or a nest of those in dicts, lists and tuples."
    )


def _device_of(name: str, leaves: list[object]) -> Dispatcher:
    for leaf in leaves:
        if isinstance(leaf, ParallelTensor) and type(leaf) is not StandIn:
            return leaf._context
    found = [context for context in list(dispatchers) if _is_open_device(context)]
    if len(found) != 1:
        raise InvalidArgumentError(
            f"{name} was passed no tensor, and {len(found)} devices are open, so nothing says "
            "where it is to run. Pass a tensor, or use paradev.function(..., device=device)."
        )
    return found[0]


def _is_open_device(context: Dispatcher) -> bool:
    with contextlib.suppress(StatusError):
        context.check_open()
        return context.device is not context
    return False


class Recording(NamedTuple):
    body: Body
    spec: optree.PyTreeSpec
    leaves: list[object]
    """Those of the result, with an `Operand` for each of the body's outputs."""
    guards: list[Guard]
    unknowable: str
    """Something that the code read, and that no guard can check."""


def record(python: Callable[..., object], arguments: Arguments, tracer: Tracer) -> Recording:
    """Runs the function on symbols, and finds what it reads besides its arguments."""
    names = arguments.names(python)
    symbols = [tracer.take(place, names[index]) for place, index in enumerate(arguments.places)]
    leaves = arguments.with_tensors(symbols)
    captures = Captures([python, *(x for x in leaves if not isinstance(x, ParallelTensor))])
    args, kwargs = arguments.unflatten(leaves)
    outputs: list[str] = []
    with tracer.recording():
        with captures.observing():
            result = python(*args, **kwargs)
        results, spec = _flattener()(result)
        for index, leaf in enumerate(results):
            if isinstance(leaf, ParallelTensor):
                results[index] = Operand(len(outputs))
                outputs.append(tracer.symbol_for(leaf)._name)
    body = Body(list(tracer.nodes), dict(tracer.inputs), outputs)
    guards, unknowable = captures.after_trace(tracer.name)
    for passed in tracer.objects:
        name = f"an op's {type(passed.value).__name__} attribute"
        if not passed.holds():
            raise FailedPreconditionError(
                f"{tracer.name} changes {name} after passing it, and a graph would see only its "
                "last value. Pass a new object each time, or a dict."
            )
        if tracer.context.is_controller:  # The workers have a copy.
            guards.append(Guard(name, passed.holds, True))
    return Recording(body, spec, results, guards, unknowable)


def result_leaf(leaf: object, outputs: Sequence[ParallelTensor]) -> object:
    """Gives a leaf of one call's result. Each call gets its own copy of an array."""
    if type(leaf) is Operand:
        return outputs[leaf.index]
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
