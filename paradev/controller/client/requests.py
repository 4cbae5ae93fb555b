"""Waiting for the replies to an instruction."""

from __future__ import annotations

import math
from typing import Any

from paradev.collectives.call import checked_timeout
from paradev.controller.client import errors
from paradev.controller.client.lanes import Request
from paradev.controller.protocol import ALWAYS
from paradev.core.pending import PendingOp
from paradev.process import clock
from paradev.process.shielding import shield
from paradev.status import Code, DeadlineExceededError, StatusError

# How long a failure waits for word from ranks that were cancelled because of it.
_STRAGGLER_SECONDS = 2.0


def wait(request: Request, timeout: float = math.inf, **options: bool) -> bool:
    """False if the timeout came first."""
    lane, until, has_failed = request.stream.lane, clock.awake() + timeout, False

    def is_enough() -> bool:
        nonlocal until, has_failed
        if request.failures and not has_failed:
            until, has_failed = min(until, clock.awake() + _STRAGGLER_SECONDS), True
        return until < math.inf and clock.awake() >= until

    lane.wait_for(request.serial, is_enough, **options)
    return has_failed or clock.awake() < until or request.serial <= lane.finished


def error_of(request: Request) -> StatusError | None:
    """For a request that has been waited for. A failure ahead of it is raised."""
    stream, context = request.stream, request.stream.lane.context
    if request.serial > stream.failed_at and not request.mode & ALWAYS:
        stream.raise_failure()
    answered = request.replies.keys() | request.failures.keys()
    lost = context.session.dead.intersection(context.members) - answered
    failures = request.failures.copy()  # A straggler's may be arriving.
    codes = {failure.status.code for failure in failures.values()}
    if lost and codes <= {Code.CANCELLED}:
        return errors.died(context, lost, request.what, request.site)
    if codes:
        return errors.merged(failures, context.members, request.what, request.site)
    return None


def replies(request: Request, **options: bool) -> list[Any]:
    """In rank order."""
    wait(request, **options)
    members = request.stream.lane.context.members
    if not request.replies.keys() >= set(members) and (error := error_of(request)):
        raise error
    return [request.replies[member] for member in members]


def needs_no_collecting(request: Request) -> bool:
    is_wanted = not request.is_cancelled or any(
        failure.status.code is not Code.CANCELLED for failure in list(request.failures.values())
    )
    return request.serial <= request.stream.lane.finished and not (request.failures and is_wanted)


class RemoteOp(PendingOp):
    def __init__(self, request: Request, result: Any, uncollected: dict[Request, None]) -> None:
        """Joining takes the request out of `uncollected`."""
        self._request, self._result, self._uncollected = request, result, uncollected
        self._error: StatusError | None = None
        self._is_over = False

    @property
    def done(self) -> bool:
        lane = self._request.stream.lane
        lagging = set(lane.lagging(self._request.serial))
        return not lagging or bool(lagging & lane.context.session.dead)

    def join(self, timeout: float | None = None) -> Any:
        request = self._request
        if timeout is not None and timeout != 0:
            timeout = checked_timeout(timeout)
        if not self._is_over:
            if not self.done:
                request.stream.lane.context.check_open()
            limit = math.inf if timeout is None else timeout
            try:
                is_over = wait(request, limit, has_deadline=timeout is None)
            except (StatusError, KeyboardInterrupt):
                self._uncollected.pop(request, None)
                raise
            if not is_over:
                raise DeadlineExceededError(
                    f"{request.what} has not ended on every rank after {timeout:g} s. It goes on, "
                    "and can be joined again or cancelled."
                )
            self._uncollected.pop(request, None)
            self._error, self._is_over = error_of(request), True
        if self._error:
            raise self._error.with_traceback(None)
        return self._result

    def cancel(self) -> None:
        with shield:
            self._request.stream.lane.cancel(self._request)
