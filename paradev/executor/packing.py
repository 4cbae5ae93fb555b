"""From plain values to tensors and back, on a rank. Interpreters see these calls as ops.

`run` is one of them: components go into the user's function, and what comes out stays on the rank,
behind tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from paradev.collectives import moves
from paradev.collectives.call import Call
from paradev.core.dispatch import OBJECT, Dispatcher, array_of
from paradev.core.tensor import ParallelTensor, StandIn
from paradev.executor.context import Context
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, dtype_name
from paradev.values.leaves import TENSOR_KINDS, Handle, Kind, as_array, kind_of
from paradev.values.nests import Nest, OpenNest


class Values(OpenNest):
    """A nest in which a list of numbers is one array, as it is to numpy."""

    def __init__(self, value: object) -> None:
        super().__init__(value, is_leaf=_is_array)


def _is_array(value: object) -> bool:
    return _is_list_of_numbers(value) or hasattr(type(value), "__array__")


def _is_list_of_numbers(value: object) -> bool:
    return (
        type(value) is list
        and bool(value)
        and all(
            isinstance(x, int | float | complex | np.generic) or _is_list_of_numbers(x)
            for x in value
        )
    )


def local(context: Dispatcher, value: object, dtype: DTypeLike | None = None) -> object:
    return Values(value).map(lambda leaf: None if leaf is None else context.copy_of(leaf, dtype))


def mirror(context: Context, value: object) -> object:
    def body(call: Call) -> object:
        tensors = local(context, value) if call.view.rank == 0 else None
        return moves.broadcast(call, context.wrap, tensors, 0, is_checked=False)

    return context.blocking("mirror", body)


def shard(context: Context, value: object) -> object:
    def own_rows(leaf: object) -> ParallelTensor | None:
        if leaf is None:
            return None
        parts = moves.split_rows(viewed(leaf), context.group.size)
        return context.copy_of(parts[context.group.rank])

    return Values(value).map(own_rows)


def pack(context: Context, values: Sequence[object]) -> object:
    checked_parts(values, context.group.size)
    return local(context, values[context.group.rank])


def checked_parts(values: object, size: int) -> list[Values]:
    if not isinstance(values, list | tuple) or len(values) != size:
        found = (
            f"{len(values)} values" if isinstance(values, list | tuple) else type(values).__name__
        )
        raise InvalidArgumentError(f"pack takes a list of {size} values, one per rank, not {found}")
    nests = [Values(value) for value in values]
    if any(nest.keys != nests[0].keys for nest in nests):
        raise InvalidArgumentError("pack: the values must have the same keys and nesting")
    first, *others = [nest.statics for nest in nests]
    if odd := sorted(topic for other in others for topic, _ in first.items() ^ other.items()):
        raise InvalidArgumentError(f"pack: the values must have the same {odd[0]}")
    for index, leaves in enumerate(zip(*(nest.leaves for nest in nests), strict=True)):
        if any(isinstance(leaf, Handle) and not isinstance(leaf, StandIn) for leaf in leaves):
            raise InvalidArgumentError(
                "pack takes plain values, and this is a ParallelTensor already"
            )
        dtypes = ["None" if leaf is None else dtype_name(viewed(leaf).dtype) for leaf in leaves]
        if len(set(dtypes)) > 1:
            name = nests[0].name(index)
            raise InvalidArgumentError(f"pack: {name} must have one dtype, not {', '.join(dtypes)}")
    return nests


def viewed(leaf: object) -> Array:
    """Views a leaf as an array, which spares a copy of what is mostly for other ranks."""
    kind = kind_of(leaf)
    return array_of(leaf) if kind is Kind.OBJECT else as_array(leaf, kind)


def unpack(context: Context, value: object) -> list[object]:
    def body(call: Call) -> list[object]:
        call.subject = value
        own = own_tensors(context, value).map(lambda leaf: None if leaf is None else leaf._held())
        parts: list[object] = moves.all_gather(call, context.wrap, own, parts=True)
        return parts

    return context.blocking("unpack", body)


def own_tensors(context: Dispatcher, value: object) -> Nest:
    nest = OpenNest(value)
    for leaf in nest.leaves:
        if leaf is not None and not (isinstance(leaf, ParallelTensor) and leaf._context is context):
            what = (
                "another device's" if isinstance(leaf, Handle) else f"a plain {type(leaf).__name__}"
            )
            raise InvalidArgumentError(
                f"unpack takes this device's tensors, not {what}. To collect plain values, use "
                "all_gather(x, parts=True)."
            )
    return nest


class Held(ParallelTensor):
    """Any Python value, which `unpack` and `run` give back as it is. A number is a tensor too."""

    __slots__ = ("_content",)

    def __init__(self, context: Context, content: object) -> None:
        is_number = kind_of(content) is Kind.PYTHON_SCALAR
        super().__init__(context, array_of(content) if is_number else None)
        self._content, self._dtype = content, OBJECT
        context.has_objects |= not is_number

    def _held(self) -> object:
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


def run(context: Context, arguments: object, function: Callable[..., object]) -> object:
    context.check_open()
    check_function(function)
    result = invoke(function, context.device, *components(arguments))
    return results(result).map(lambda leaf: handle(context, leaf))


def invoke(
    function: Callable[..., object],
    device: object,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """Calls the function. Below this frame is the user's code, which a worker may interrupt."""
    return function(device, *args, **kwargs)


def components(value: object) -> Any:
    """Replaces each tensor by its component. A container that holds none stays the same object."""
    nest = Nest(value, lambda part: not _holds(part, (Kind.TENSOR,)))
    return nest.map(lambda leaf: leaf._held() if isinstance(leaf, ParallelTensor) else leaf)


def _holds(value: Any, kinds: Collection[Kind]) -> bool:
    import optree

    return any(kind_of(leaf) in kinds for leaf in optree.tree_iter(value))


def results(value: object) -> Nest:
    """Takes a result's dicts, tuples and lists of arrays apart. Any other list is one object."""
    return Nest(value, lambda part: isinstance(part, list) and not _holds(part, TENSOR_KINDS))


def handle(context: Context, value: object) -> ParallelTensor | None:
    if value is None or (isinstance(value, ParallelTensor) and value._context is context):
        return value
    if kind_of(value) in (Kind.OBJECT, Kind.PYTHON_SCALAR, Kind.JAX):
        return Held(context, value)
    return context.copy_of(value)


TENSOR = Op("tensor", local, None)
MIRROR = Op("mirror", mirror, None)
SHARD = Op("shard", shard, None)
PACK = Op("pack", pack, None)
UNPACK = Op("unpack", unpack, None)
RUN = Op("run", run, None)
