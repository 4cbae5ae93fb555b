"""A call's arguments: the tensors that a graph takes, and the rest, which choose the graph."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from paradev.core.dispatch import Dispatcher, dispatchers
from paradev.core.tensor import ParallelTensor, StandIn
from paradev.graph.ir import identity
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError, StatusError
from paradev.values.leaves import Kind, kind_of

_PLAIN_KINDS = (Kind.ARRAY, Kind.NUMPY_SCALAR, Kind.TORCH, Kind.TENSOR)
_NAMESPACE = "paradev.function"


@functools.cache
def flattener() -> Callable[[Any], tuple[list[Any], Any]]:
    """The order of a dict's keys counts, since traced code may loop over them."""
    import optree

    setting = contextlib.ExitStack()
    setting.enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))
    atexit.register(setting.close)
    return functools.partial(optree.tree_flatten, none_is_leaf=True, namespace=_NAMESPACE)


class Arguments:
    __slots__ = ("context", "key", "leaves", "places", "spec", "tensors")

    def __init__(self, op: Op, args: Any, kwargs: Any, context: Dispatcher | None) -> None:
        """`op` is only there for its name."""
        self.leaves, self.spec = leaves, spec = flattener()((args, kwargs))
        self.context = context = context or _device_of(op.name, leaves)
        self.tensors: list[ParallelTensor] = []
        self.places: list[int] = []
        # A shrink changes the size, which the traced code may have read, and with it the ranks.
        key: list[Any] = [spec, context.device.size]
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

    def names(self, function: Callable[..., Any]) -> list[str]:
        """For each leaf, the name of its parameter and the keys that lead to it."""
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

    def __init__(self, value: Any) -> None:
        self._id, self.target = id(value), weakref.ref(value)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return type(other) is ByIdentity and self.target() is other.target() is not None


def _static_key(name: str, value: Any) -> Hashable:
    kind: Any = type(value)
    is_hashable = kind.__hash__ is not None
    if kind.__hash__ is object.__hash__ or (not is_hashable and hasattr(value, "__dict__")):
        with contextlib.suppress(TypeError):
            if not isinstance(value, np.ndarray):
                return ByIdentity(value)
    with contextlib.suppress(TypeError):
        if not isinstance(value, np.ndarray):
            return identity(value)
    raise InvalidArgumentError(
        f"{name} cannot take {value!r:.80}. An argument is a tensor, an array, a hashable Python "
        "value, or a nest of those in dicts, lists and tuples."
    )


def _device_of(name: str, leaves: list[Any]) -> Dispatcher:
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
