"""`device.run` on one rank: components go in, and what comes out stays there behind handles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from paradev.core.dispatch import array_of
from paradev.core.tensor import ParallelTensor
from paradev.executor.context import Context
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array
from paradev.values.leaves import Kind, kind_of
from paradev.values.nests import Nest

OBJECT = np.dtype(object)


class Held(ParallelTensor):
    """Any Python value, which `unpack` and `run` give back as it is. A number is a tensor too."""

    __slots__ = ("_content",)

    def __init__(self, context: Context, content: Any) -> None:
        is_number = kind_of(content) is Kind.PYTHON_SCALAR
        super().__init__(context, array_of(content) if is_number else None)
        self._content, self._dtype = content, OBJECT

    def _held(self) -> Any:
        self._context.check_open()
        return self._content

    def _wait(self) -> Array:
        if self._value is None:
            refuse_object(type(self._content).__name__)
        return super()._wait()

    def __repr__(self) -> str:
        return f"ParallelTensor({self._content!r:.200}, rank={self._context.device.rank})"


def refuse_object(type_name: str) -> NoReturn:
    raise InvalidArgumentError(
        f"this handle holds a {type_name}, not an array. Pass it to device.run or device.unpack."
    )


def check_function(function: object) -> None:
    if not callable(function):
        raise InvalidArgumentError(
            f"run takes a function of the rank's device and the arguments, not {function!r:.80}"
        )


def run(context: Context, arguments: Any, function: Callable[..., Any]) -> Any:
    context.check_open()
    check_function(function)
    result = invoke(function, context.device, *components(arguments))
    return results(result).map(lambda leaf: handle(context, leaf))


RUN = Op("run", run, None)


def invoke(function: Callable[..., Any], device: Any, args: Any, kwargs: Any) -> Any:
    """Below this frame is the user's code, which a worker may interrupt."""
    return function(device, *args, **kwargs)


def components(value: Any) -> Any:
    """A container that holds no tensor stays the same object."""
    nest = Nest(value, lambda part: not _holds(part, (Kind.TENSOR,)))
    return nest.map(lambda leaf: leaf._held() if isinstance(leaf, ParallelTensor) else leaf)


def _holds(value: Any, kinds: tuple[Kind, ...]) -> bool:
    import optree

    return any(kind_of(leaf) in kinds for leaf in optree.tree_iter(value))


def results(value: Any) -> Nest:
    """Dicts and tuples come apart, and so do lists of arrays. Any other list is one object."""
    arrays = (Kind.ARRAY, Kind.TENSOR, Kind.TORCH)
    return Nest(value, lambda part: isinstance(part, list) and not _holds(part, arrays))


def handle(context: Context, value: Any) -> ParallelTensor | None:
    if value is None or (isinstance(value, ParallelTensor) and value._context is context):
        return value
    if kind_of(value) in (Kind.OBJECT, Kind.PYTHON_SCALAR):
        return Held(context, value)
    return context.copy_of(value)
