"""Plain values on their way from a controller to its workers, and back."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from paradev.collectives.moves import split_rows
from paradev.controller.client import requests
from paradev.controller.client.tensors import RemoteTensor
from paradev.core.dispatch import array_of
from paradev.core.tensor import ParallelTensor
from paradev.executor import packing
from paradev.executor.packing import Values
from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array
from paradev.values.nests import Nest

if TYPE_CHECKING:
    from paradev.controller.client.context import ControllerContext

_INLINE_BYTES = 16 << 10  # Up to here, values ride in the batch that all workers get.


def copy_of(context: ControllerContext, value: Any, dtype: Any) -> ParallelTensor:
    if not isinstance(value, RemoteTensor) or value._context.session is not context.session:
        return _send(context, "tensor", [[array_of(value, dtype, copy=None)]])[0]
    value._context.check_open()
    if not set(context.members) <= set(value._context.members):
        raise InvalidArgumentError(
            "a tensor of another device has no component on some of this device's ranks"
        )
    lane = context.thread.queue.lane()
    wanted = None if dtype is None else array_of([], dtype).dtype
    copy = RemoteTensor(context, lane.stream, value._dtype if wanted is None else wanted)
    arguments = copy._number, context.number_on(lane, value), wanted
    if context.thread.queue.is_pipelined:
        copy._serial = lane.enqueue("tensor", "copy", arguments, kept=value)
        value._context.borrowers[lane] = copy._serial
    else:
        request = lane.request("tensor", "copy", arguments, kept=value)
        copy._serial = request.serial
        requests.replies(request)
    return copy


def tensor(context: ControllerContext, value: Any, dtype: Any = None) -> Any:
    nest = Values(value)
    if any(isinstance(leaf, ParallelTensor) for leaf in nest.leaves):
        return nest.map(lambda leaf: None if leaf is None else copy_of(context, leaf, dtype))
    arrays = [array_of(leaf, dtype, copy=None) for leaf in _present(nest)]
    return _rebuilt(nest, _send(context, "tensor", [arrays]))


def mirror(context: ControllerContext, value: Any) -> Any:
    tensors = tensor(context, value)
    if any(isinstance(leaf, ParallelTensor) for leaf in Values(value).leaves):
        return context.device.broadcast(tensors)
    return tensors


def shard(context: ControllerContext, value: Any) -> Any:
    nest, size = Values(value), len(context.members)
    columns = [split_rows(array_of(leaf, copy=None), size) for leaf in _present(nest)]
    parts = [[column[rank] for column in columns] for rank in range(size)]
    return _rebuilt(nest, _send(context, "shard", parts))


def pack(context: ControllerContext, values: Any) -> Any:
    nests = packing.checked_parts(values, len(context.members))
    parts = [[array_of(leaf, copy=None) for leaf in _present(nest)] for nest in nests]
    return _rebuilt(nests[0], _send(context, "pack", parts))


def unpack(context: ControllerContext, value: Any) -> list[Any]:
    nest, lane = packing.own_tensors(context, value), context.thread.queue.lane()
    numbers = [context.number_on(lane, leaf) for leaf in _present(nest)]
    request = lane.request("unpack", "fetch", (numbers,), kept=value)
    found = []
    for reply, member in zip(requests.replies(request), context.members, strict=True):
        arrays = iter(request.arrays[member])
        found.append(_rebuilt(nest, [pickle.loads(p) if p else next(arrays) for p in reply]))
    return found


def _send(context: ControllerContext, what: str, parts: list[list[Array]]) -> list[RemoteTensor]:
    """`parts` has one list of arrays for all ranks, or one for each."""
    lane, members = context.thread.queue.lane(), context.members
    tensors = [RemoteTensor(context, lane.stream, array.dtype) for array in parts[0]]
    numbers = [tensor._number for tensor in tensors]
    by_member = dict(zip(members, parts * len(members), strict=False))
    if sum(array.nbytes for part in parts for array in part) > _INLINE_BYTES:
        serial = lane.upload(what, numbers, by_member)
    else:
        copies = [[array.copy() for array in part] for part in parts]
        inline = copies[0] if len(parts) == 1 else dict(zip(members, copies, strict=True))
        serial = lane.enqueue(what, "receive", (numbers, inline))
    for index, tensor in enumerate(tensors):
        tensor._serial = serial
        tensor._forms = {m: (part[index].dtype, part[index].shape) for m, part in by_member.items()}
    return tensors


def _present(nest: Nest) -> list[Any]:
    return [leaf for leaf in nest.leaves if leaf is not None]


def _rebuilt(nest: Nest, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    return nest.map(lambda leaf: None if leaf is None else next(remaining))


BY_NAME: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (tensor, mirror, shard, pack, unpack)
}
