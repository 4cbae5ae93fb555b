"""From plain values to tensors and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from paradev.collectives import moves
from paradev.collectives.call import Call
from paradev.collectives.leaves import Handle, Kind, as_array, kind_of
from paradev.collectives.nests import Nest
from paradev.context import Context
from paradev.status import InvalidArgumentError
from paradev.tensor import ParallelTensor
from paradev.transport.channel import Array


class _Values(Nest):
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


def local(context: Context, value: Any, dtype: Any) -> Any:
    return _Values(value).map(lambda leaf: None if leaf is None else context.copy_of(leaf, dtype))


def mirror(call: Call, context: Context, value: Any) -> Any:
    tensors = local(context, value, None) if call.group.rank == 0 else None
    return moves.broadcast(call, context.wrap, tensors, 0, is_checked=False)


def shard(context: Context, value: Any) -> Any:
    def own_rows(leaf: Any) -> ParallelTensor | None:
        if leaf is None:
            return None
        parts = moves.split_rows(_viewed(context, leaf), context.group.size)
        return context.copy_of(parts[context.group.rank])

    return _Values(value).map(own_rows)


def pack(context: Context, values: Any) -> Any:
    size = context.group.size
    if not isinstance(values, list | tuple) or len(values) != size:
        found = (
            f"{len(values)} values" if isinstance(values, list | tuple) else type(values).__name__
        )
        raise InvalidArgumentError(f"pack takes a list of {size} values, one per rank, not {found}")
    nests = [_Values(value) for value in values]
    if any(nest.keys != nests[0].keys for nest in nests):
        raise InvalidArgumentError("pack: the values must have the same keys and nesting")
    for index, leaves in enumerate(zip(*(nest.leaves for nest in nests), strict=True)):
        if any(isinstance(leaf, Handle) for leaf in leaves):
            raise InvalidArgumentError(
                "pack takes plain values, and this is a ParallelTensor already"
            )
        dtypes = [_dtype_name(context, leaf) for leaf in leaves]
        if len(set(dtypes)) > 1:
            name = nests[0].name(index)
            raise InvalidArgumentError(f"pack: {name} must have one dtype, not {', '.join(dtypes)}")
    return local(context, values[context.group.rank], None)


def _dtype_name(context: Context, leaf: Any) -> str:
    return "None" if leaf is None else str(_viewed(context, leaf).dtype.newbyteorder("="))


def _viewed(context: Context, leaf: Any) -> Array:
    """Spares a copy of what is mostly for other ranks."""
    kind = kind_of(leaf)
    return context.copy_of(leaf).numpy() if kind is Kind.OBJECT else as_array(leaf, kind)


def unpack(call: Call, context: Context, value: Any) -> list[Any]:
    def component(leaf: Any) -> Any:
        if leaf is not None and not (type(leaf) is ParallelTensor and leaf._context is context):
            what = (
                "another device's" if isinstance(leaf, Handle) else f"a plain {type(leaf).__name__}"
            )
            raise InvalidArgumentError(
                f"unpack takes this device's tensors, not {what}. To collect plain values, use "
                "all_gather(x, parts=True)."
            )
        return None if leaf is None else leaf.numpy()

    call.subject = value
    parts: list[Any] = moves.gather(
        call, context.wrap, Nest(value).map(component), None, parts=True
    )
    return parts
