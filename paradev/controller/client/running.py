"""`device.run` from a controller.

The function is no single collective: it may make any number, or none. So a rank on which it fails
aborts them to free its peers, and the controller then resets them.
"""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any

from paradev.controller.client import requests
from paradev.controller.client.lanes import Lane, Request
from paradev.controller.client.tensors import RemoteTensor
from paradev.controller.protocol import ALWAYS, NUMBERED
from paradev.executor import calls
from paradev.process.shielding import shield
from paradev.values.arrays import Array
from paradev.values.nests import Nest

if TYPE_CHECKING:
    from paradev.controller.client.context import ControllerContext


def run(context: ControllerContext, arguments: Any, function: Any, what: str = "run") -> Any:
    queue = context.thread.queue
    lane = queue.lane()
    calls.check_function(function)
    arrays: list[Array] = []
    call, kept = context.pickle(lane, (function, arguments), "the function or an argument", arrays)
    context.session.note_resumption()
    lane.stream.settle(lane.serial)  # It must start on every rank or on none.
    whole = RemoteTensor(context, lane.stream, calls.OBJECT)

    def send(mode: int) -> Request:
        by_member = dict.fromkeys(context.members, arrays) if arrays else None
        request = lane.request(
            what, "run", (whole._number, call), mode | ALWAYS, kept, arrays=by_member
        )
        if mode & NUMBERED:  # No other lane's collective may come between it and the reset.
            context.turns.holds.add(request)
        return request

    with shield:  # Wherever Ctrl-C strikes, a function that has started is cancelled.
        request = context.turns.take(lane, send, may_go_alone=not queue.is_pipelined)
        try:
            forms = requests.replies(request, outlasts_deaths=True)
        except BaseException:
            _realign(context, lane, request)
            raise
        finally:
            context.turns.holds.discard(request)
    return _handles(context, lane, whole, forms)


def _realign(context: ControllerContext, lane: Lane, request: Request) -> None:
    lane.cancel(request)
    is_lasting = context.is_aborted or any(f.is_lasting for f in list(request.failures.values()))
    if request.mode & NUMBERED and not is_lasting and not context.closed_because:
        context.turns.follow(lambda lane: lane.request("run", "realign", (), NUMBERED | ALWAYS))


def _handles(context: ControllerContext, lane: Lane, whole: RemoteTensor, forms: list[Any]) -> Any:
    keys, _, nesting = forms[0]
    if any(form[0] != keys for form in forms):
        whole._serial = lane.enqueue("run", "hold", (whole._number,), ALWAYS)
        return whole
    tensors: list[RemoteTensor | None] = []
    for dtypes in zip(*(form[1] for form in forms), strict=True):
        found = {dtype for dtype in dtypes if dtype is not None}
        dtype = next(iter(found)) if len(found) == 1 else None
        tensors.append(RemoteTensor(context, lane.stream, dtype) if found else None)
    numbers = [None if tensor is None else tensor._number for tensor in tensors]
    serial = lane.enqueue("run", "spread", (whole._number, numbers), ALWAYS)
    for tensor in tensors:
        if tensor is not None:
            tensor._serial = serial
    return Nest(pickle.loads(nesting)).rebuild(tensors)
