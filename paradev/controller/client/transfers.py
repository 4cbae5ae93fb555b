"""The ops of `packing` on a controller: values and functions on their way to the workers."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from paradev.collectives.moves import split_rows
from paradev.controller.client.context import (
    NUMPY,
    ControllerContext,
    RemoteTensor,
    present,
    refilled,
)
from paradev.controller.client.lanes import Lane, Request
from paradev.controller.protocol import ALWAYS, ATTENDED, NUMBERED
from paradev.core.dispatch import OBJECT, array_of
from paradev.core.tensor import ParallelTensor
from paradev.executor import packing
from paradev.executor.packing import Values
from paradev.ops.numpy_calls import NumpyCall, Result
from paradev.ops.registry import Kernel, Op
from paradev.process.shielding import shield
from paradev.values.arrays import Array
from paradev.values.nests import Nest

T = TypeVar("T")

_ResultForm = tuple[str, list[np.dtype | None], bytes]
"""What a worker says of a function's result: its keys, its leaves' dtypes, its pickled nesting."""


def tensor(context: ControllerContext, value: object, dtype: DTypeLike | None = None) -> object:
    nest = Values(value)
    if any(isinstance(leaf, ParallelTensor) for leaf in nest.leaves):
        return nest.map(lambda leaf: None if leaf is None else context.copy_of(leaf, dtype))
    arrays = [array_of(leaf, dtype, copy=None) for leaf in present(nest)]
    return refilled(nest, context.upload("tensor", [arrays]))


def mirror(context: ControllerContext, value: object) -> object:
    tensors = tensor(context, value)
    if any(isinstance(leaf, ParallelTensor) for leaf in Values(value).leaves):
        return context.device.broadcast(tensors)
    return tensors


def shard(context: ControllerContext, value: object) -> object:
    nest, size = Values(value), len(context.workers.members)
    columns = [split_rows(array_of(leaf, copy=None), size) for leaf in present(nest)]
    parts = [[column[rank] for column in columns] for rank in range(size)]
    return refilled(nest, context.upload("shard", parts))


def pack(context: ControllerContext, values: object) -> object:
    nests = packing.checked_parts(values, len(context.workers.members))
    parts = [[array_of(leaf, copy=None) for leaf in present(nest)] for nest in nests]
    return refilled(nests[0], context.upload("pack", parts))


def unpack(context: ControllerContext, value: object, is_common: bool = False) -> list[object]:
    """If the value `is_common` to all ranks, only the first one's is fetched."""
    nest, lane = packing.own_tensors(context, value), context.thread.queue.lane()
    numbers = [context.number_on(lane, leaf) for leaf in present(nest)]
    sender = context.workers.members[0] if is_common else None
    request = lane.request("unpack", "fetch", (numbers, sender), kept=value)
    found = []
    for reply, member in zip(request.results(), context.workers.members, strict=True):
        if reply is not None:
            arrays = iter(request.arrays[member])
            found.append(refilled(nest, [pickle.loads(p) if p else next(arrays) for p in reply]))
    return found


def run(context: ControllerContext, arguments: object, function: Callable[..., object]) -> object:
    context.send_kernels(context.thread.queue.lane())
    return call_on_ranks(context, arguments, function, "run")


def call_on_ranks(
    context: ControllerContext,
    arguments: object,
    function: Callable[..., object],
    what: str,
    *,
    is_local: bool = False,
) -> object:
    """Runs a function on each rank, and gives handles to its result."""
    lane = context.thread.queue.lane()
    collect = functools.partial(Request.results, outlasts_deaths=True)
    whole, forms = call_whole(context, lane, arguments, function, what, collect, is_local=is_local)
    return _handles(context, lane, whole, forms)


def call_whole(
    context: ControllerContext,
    lane: Lane,
    arguments: object,
    function: Callable[..., object],
    what: str,
    collect: Callable[[Request], T],
    *,
    is_local: bool = False,
    outlasts_deaths: bool = False,
) -> tuple[RemoteTensor, T]:
    """Runs a function on each rank. Gives its whole result, and what `collect` waits for.

    The function is no single collective: it may make any number, or none. So a rank on which it
    fails aborts them to free its peers, and the controller then resets them. One that `is_local`
    waits for no peer, and needs none of that.
    """
    queue = context.thread.queue
    packing.check_function(function)
    arrays: list[Array] = []
    call, kept = context.pickle(lane, (function, arguments), "the function or an argument", arrays)
    context.session.note_resumption()
    lane.wait_for(lane.serial, outlasts_deaths=outlasts_deaths)  # It starts on all ranks or none.
    if lane.stretch.failures:
        lane.stretch.raise_failure()
    whole = RemoteTensor(context, lane.stretch, OBJECT)

    def send(mode: int) -> Request:
        by_member = dict.fromkeys(context.workers.members, arrays) if arrays else None
        mode |= ALWAYS if context.session.has_other_users else ALWAYS | ATTENDED
        request = lane.request(what, "run", (whole._number, call), mode, kept, arrays=by_member)
        if mode & NUMBERED:  # No other lane's collective may come between it and the reset.
            context.turns.holds.add(request)
        return request

    with shield:  # Wherever Ctrl-C strikes, a function that has started is cancelled.
        if is_local:
            request = send(0)
        else:
            request = context.turns.take(lane, send, may_go_alone=not queue.is_pipelined)
        try:
            return whole, collect(request)
        except BaseException:
            _realign(context, lane, request)
            raise
        finally:
            context.turns.holds.discard(request)


def call_numpy(
    context: ControllerContext, inputs: Sequence[ParallelTensor], call: NumpyCall
) -> Result:
    """Values that are no arrays come here if all ranks have the same, and else get handles."""
    lane = context.thread.queue.lane()
    numbers = [context.number_on(lane, x) for x in inputs]
    data, kept = context.pickle(lane, call, f"an argument of {call.name}")
    whole = RemoteTensor(context, lane.stretch, OBJECT)
    arguments = whole._number, numbers, data
    replies = lane.request(call.name, "call_numpy", arguments, kept=(inputs, kept)).results()
    forms, places, others = zip(*replies, strict=True)
    nest = Nest(found := _handles(context, lane, whole, forms))
    result = Result(nest, [] if found is whole else places[0])
    if found is not whole and len(set(others)) == 1:
        plain, arrays = iter(pickle.loads(others[0])), set(result.places)
        nest.leaves = [x if at in arrays else next(plain) for at, x in enumerate(nest.leaves)]
    return result


def _realign(context: ControllerContext, lane: Lane, request: Request) -> None:
    lane.cancel(request)
    is_lasting = context.is_aborted or any(f.is_lasting for f in list(request.failures.values()))
    if request.mode & NUMBERED and not is_lasting and not context.workers.closed_because:
        context.turns.follow(lambda lane: lane.request("run", "realign", (), NUMBERED | ALWAYS))


def _handles(
    context: ControllerContext, lane: Lane, whole: RemoteTensor, forms: Sequence[_ResultForm]
) -> object:
    """Gives a tensor for each leaf of the result, or the whole if the ranks' nestings differ."""
    keys, _, nesting = forms[0]
    if any(form[0] != keys for form in forms):
        whole._serial = lane.enqueue("run", "hold", (whole._number,), ALWAYS)
        return whole
    tensors: list[RemoteTensor | None] = []
    for dtypes in zip(*(form[1] for form in forms), strict=True):
        found = {dtype for dtype in dtypes if dtype is not None}
        dtype = next(iter(found)) if len(found) == 1 else None
        tensors.append(RemoteTensor(context, lane.stretch, dtype) if found else None)
    numbers = [None if tensor is None else tensor._number for tensor in tensors]
    serial = lane.enqueue("run", "spread", (whole._number, numbers), ALWAYS)
    for tensor in tensors:
        if tensor is not None:
            tensor._serial = serial
    return Nest(pickle.loads(nesting)).rebuild(tensors)


PACKERS: dict[Op, Kernel] = {
    packing.TENSOR: tensor,
    packing.MIRROR: mirror,
    packing.SHARD: shard,
    packing.PACK: pack,
    packing.UNPACK: unpack,
    packing.RUN: run,
    NUMPY: call_numpy,
}
