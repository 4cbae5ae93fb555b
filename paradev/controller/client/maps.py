"""`device.map` on a controller. Its ranks make the map among themselves, and one reports."""

from __future__ import annotations

import functools
import pickle
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from paradev.collectives.raised import Raised
from paradev.controller.client import transfers
from paradev.controller.client.context import ControllerContext
from paradev.controller.client.lanes import Lane, Request
from paradev.controller.pickling import pickled
from paradev.controller.protocol import ALWAYS
from paradev.parallel_device import ParallelDevice
from paradev.process.frames import call_site
from paradev.recovery import mapping
from paradev.recovery.state import checked_count
from paradev.status import InvalidArgumentError

_dumps = functools.partial(pickled, what="an item or a result of map")


def run(
    context: ControllerContext,
    function: Callable[[Any], object],
    items: Iterable[object] | None,
    retries: int,
) -> list[Any]:
    if not callable(function):
        raise InvalidArgumentError(f"map takes a function of one item: {function!r:.80}")
    if not isinstance(items, Iterable):
        raise InvalidArgumentError(f"a controller's map needs items to iterate, not {items!r:.80}")
    args = function, list(items), checked_count(retries, "retries", 0)
    lane = context.thread.queue.lane()
    context.send_kernels(lane)
    whole, _ = transfers.call_whole(
        context, lane, (args, {}), _map_on_rank, "map", _await_survivors, outlasts_deaths=True
    )
    lane.enqueue("map", "hold", (whole._number,), ALWAYS)
    outcome: list[Any] | Raised = _from_a_survivor(lane, whole._number).value
    if isinstance(outcome, Raised):
        raise outcome.rebuilt()
    return outcome


def _await_survivors(request: Request) -> None:
    lane = request.stretch.lane
    lane.patience = max(lane.patience, 3 * lane.workers.timeout())  # The ranks evict a stuck one.
    request.wait(outlasts_deaths=True)
    has_failed = any(member in request.failures for member in lane.workers.members)
    if (has_failed or not request.replies) and (error := request.error()):
        raise error


def _from_a_survivor(lane: Lane, number: int) -> Any:
    """Fetches what all ranks hold alike, from the next if one dies meanwhile."""
    workers = lane.workers
    while living := [member for member in workers.members if member not in workers.session.dead]:
        request = lane.request("map", "fetch", ([number], living[0]), ALWAYS)
        _await_survivors(request)
        if reply := request.replies.get(living[0]):
            return pickle.loads(reply[0])
    raise workers.died(workers.session.dead, "map", call_site())


class _Outcome:
    """The results or the exception, in an object that `run` does not take apart."""

    def __init__(self, value: list[Any] | Raised) -> None:
        self.value = value


def _map_on_rank(
    device: ParallelDevice, function: Callable[[Any], object], items: list[object], retries: int
) -> _Outcome:
    """An exception is returned, as raising it would reset a device that it has left sound."""
    assert device._local
    context = device._local.context
    try:
        return _Outcome(mapping.run(context, device._spares, function, items, retries, _dumps))
    except Exception as error:
        return _Outcome(_portable(error, context.rank))


def _portable(error: Exception, rank: int) -> Raised:
    """Notes the traceback of one that the function raised here. A peer's has that note already."""
    raised = Raised.of(error, rank, _dumps)
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if mapping.call_function.__code__ in codes:
        raised.notes.append(raised.traceback.lstrip())
    return raised
