"""From plain values to tensors and back. Interpreters see these as ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from paradev.collectives import moves
from paradev.collectives.call import Call
from paradev.core.dispatch import Dispatcher, array_of
from paradev.core.tensor import ParallelTensor, StandIn
from paradev.executor.context import Context
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array
from paradev.values.leaves import Handle, Kind, as_array, kind_of
from paradev.values.nests import Nest


class Values(Nest):
    """A nest in which a list of numbers is one array, as it is to numpy."""

    def __init__(self, value: Any) -> None:
        super().__init__(value, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(value: Any) -> bool:
    return (
        type(value) is list
        and bool(value)
        and all(
            isinstance(x, int | float | complex | np.generic) or _is_list_of_numbers(x)
            for x in value
        )
    )


def local(context: Dispatcher, value: Any, dtype: Any = None) -> Any:
    return Values(value).map(lambda leaf: None if leaf is None else context.copy_of(leaf, dtype))


def mirror(context: Context, value: Any) -> Any:
    def body(call: Call) -> Any:
        tensors = local(context, value) if call.group.rank == 0 else None
        return moves.broadcast(call, context.wrap, tensors, 0, is_checked=False)

    return context.blocking("mirror", body)


def shard(context: Context, value: Any) -> Any:
    def own_rows(leaf: Any) -> ParallelTensor | None:
        if leaf is None:
            return None
        parts = moves.split_rows(viewed(leaf), context.group.size)
        return context.copy_of(parts[context.group.rank])

    return Values(value).map(own_rows)


def pack(context: Context, values: Any) -> Any:
    checked_parts(values, context.group.size)
    return local(context, values[context.group.rank])


def checked_parts(values: Any, size: int) -> list[Values]:
    if not isinstance(values, list | tuple) or len(values) != size:
        found = (
            f"{len(values)} values" if isinstance(values, list | tuple) else type(values).__name__
        )
        raise InvalidArgumentError(f"pack takes a list of {size} values, one per rank, not {found}")
    nests = [Values(value) for value in values]
    if any(nest.keys != nests[0].keys for nest in nests):
        raise InvalidArgumentError("pack: the values must have the same keys and nesting")
    for index, leaves in enumerate(zip(*(nest.leaves for nest in nests), strict=True)):
        if any(isinstance(leaf, Handle) and not isinstance(leaf, StandIn) for leaf in leaves):
            raise InvalidArgumentError(
                "pack takes plain values, and this is a ParallelTensor already"
            )
        dtypes = [_dtype_name(leaf) for leaf in leaves]
        if len(set(dtypes)) > 1:
            name = nests[0].name(index)
            raise InvalidArgumentError(f"pack: {name} must have one dtype, not {', '.join(dtypes)}")
    return nests


def _dtype_name(leaf: Any) -> str:
    return "None" if leaf is None else str(viewed(leaf).dtype.newbyteorder("="))


def viewed(leaf: Any) -> Array:
    """Spares a copy of what is mostly for other ranks."""
    kind = kind_of(leaf)
    return array_of(leaf) if kind is Kind.OBJECT else as_array(leaf, kind)


def unpack(context: Context, value: Any) -> list[Any]:
    def body(call: Call) -> list[Any]:
        call.subject = value
        own = own_tensors(context, value).map(lambda leaf: None if leaf is None else leaf._held())
        parts: list[Any] = moves.gather(call, context.wrap, own, None, parts=True)
        return parts

    return context.blocking("unpack", body)


def own_tensors(context: Dispatcher, value: Any) -> Nest:
    nest = Nest(value)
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


TENSOR = Op("tensor", local, None)
MIRROR = Op("mirror", mirror, None)
SHARD = Op("shard", shard, None)
PACK = Op("pack", pack, None)
UNPACK = Op("unpack", unpack, None)
