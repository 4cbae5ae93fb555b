"""A controller's sends and receives. Each rank makes the same call, with peers of its own."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paradev.controller.client import outs, transfers
from paradev.controller.client.context import ControllerContext, RemoteTensor
from paradev.controller.client.lanes import Request
from paradev.controller.client.queues import RemoteOp
from paradev.controller.protocol import ALWAYS
from paradev.core.dispatch import OBJECT
from paradev.core.pending import FinishedOp, PendingOp, checked_patience, still_pending
from paradev.parallel_device import ParallelDevice
from paradev.process import clock
from paradev.status import StatusError
from paradev.values.arrays import Array

_ANSWER_SECONDS = 0.1


class PairCall(NamedTuple):
    """A method of a rank's device, with its arguments. `each` has an item for each rank."""

    method: str
    args: tuple[object, ...]
    each: Mapping[str, Sequence[object]]
    options: Mapping[str, object]


def make(context: ControllerContext, call: PairCall) -> object:
    return transfers.call_on_ranks(context, ((call,), {}), _make_on_rank, call.method)


class RemotePair(PendingOp):
    """A call that is pending on each rank, and so holds up no lane.

    No rank waits for it, so the controller asks them how far it is, one question at a time. The
    first that fails ends it for all.
    """

    def __init__(self, context: ControllerContext, call: PairCall, out: list[Any] | None) -> None:
        queue = context.thread.queue
        self._context, self._what, self._out = context, call.method, out
        self._lane, self._uncollected = queue.lane(), queue.uncollected
        self._members, self._is_cancelled = context.workers.members, False
        self._outcome: FinishedOp | None = None
        arrays: list[Array] = []
        started = call._replace(options={**call.options, "wait": False})
        data, kept = context.pickle(self._lane, (_make_on_rank, started), "the value", arrays)
        self._handle = RemoteTensor(context, self._lane.stretch, OBJECT)
        by_member = dict.fromkeys(self._members, arrays) if arrays else None
        arguments = self._handle._number, data
        request = self._lane.request(self._what, "start", arguments, kept=kept, arrays=by_member)
        self._handle._serial = request.serial
        queue.forget_finished()
        self._await(request)

    @property
    def done(self) -> bool:
        if self._question.done and not self._has_ended():
            self._ask_again()
        return self._question.done and self._has_ended()

    def join(self, timeout: float | None = None) -> object:
        deadline = clock.Deadline(checked_patience(timeout), clock.awake)
        try:
            while not self.done:
                if deadline.has_passed:
                    raise still_pending(f"{self._what} has not ended on every rank", timeout)
                time.sleep(clock.nap_after(deadline.waited))
        except KeyboardInterrupt:
            self.cancel()
            raise
        self._outcome = self._outcome or self._conclude()
        return self._outcome.join()

    def cancel(self) -> None:
        self._is_cancelled = True
        if not self._context.workers.is_closed:
            self._lane.enqueue(self._what, "cancel", (self._handle._number,), ALWAYS)

    def _await(self, request: Request) -> None:
        self._request, request.is_call = request, True
        self._question = RemoteOp(request, None, self._uncollected)
        self._uncollected[request] = None

    def _has_ended(self) -> bool:
        """Reads the answers to a question that is done. One that is missing means a failure."""
        answers = [self._request.replies.get(member) for member in self._context.workers.members]
        return None in answers or all(answers) or self._context.workers.is_closed

    def _ask_again(self) -> None:
        lane, last = self._lane, self._request
        request = lane.request(self._what, "progress", (self._handle._number,), ALWAYS)
        request.site, request.is_cancelled = last.site, self._is_cancelled
        self._await(request)
        self._uncollected.pop(last, None)
        if lane.unfinished == 1:  # An idle lane answers at once.
            request.wait(_ANSWER_SECONDS, has_deadline=False, outlasts_deaths=True)

    def _conclude(self) -> FinishedOp:
        try:
            self._question.join()
        except StatusError as error:
            self.cancel()
            if self._out and self._request.replies and self._request.serial <= self._lane.finished:
                self._fill(self._out)  # What other ranks have received would be lost.
            return FinishedOp(None, error)
        return FinishedOp(self._fill(self._out) if self._out else self._results())

    def _results(self) -> object:
        return transfers.call_on_ranks(
            self._context, ((self._handle,), {}), _result, self._what, is_local=True
        )

    def _fill(self, out: list[Any]) -> list[Any]:
        found = transfers.unpack(self._context, self._results())
        by_member = dict(zip(self._members, out, strict=True))
        outs.write([by_member[member] for member in self._context.workers.members], found)
        return out


def _make_on_rank(device: ParallelDevice, call: PairCall) -> object:
    own = {name: items[device.rank] for name, items in call.each.items()}
    return getattr(device, call.method)(*call.args, **own, **call.options)


def _result(device: ParallelDevice, pending: PendingOp) -> object:
    """A failure has been reported already, so here it only leaves the rank without a result."""
    try:
        return pending.join(0)
    except StatusError:
        return None
