"""What each rank says at the end of a step, and what follows from all that they said."""

from __future__ import annotations

from typing import NamedTuple

from paradev.collectives.failures.ledger import Abort
from paradev.collectives.group import Group
from paradev.collectives.inbox import Key
from paradev.recovery.mail import Tally
from paradev.status import Code, Status, StatusError, clipped, error_for, name_ranks, status_of

_PEER_CODES = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.ABORTED)


class Ballot(NamedTuple):
    wants_to_stop: bool
    got_sigterm: bool
    write_error: Status | None
    ready_spares: tuple[int, ...] = ()
    is_last_try: bool = False
    """A newcomer does not know of the tries before it came."""
    tally: Tally | None = None
    failure: Status | None = None
    is_retryable: bool = False
    """Whether the failure is only that a peer was lost or had failed."""
    is_own: bool = False
    """Whether the failure began on this rank."""
    new_parts: tuple[tuple[int, int], ...] = ()
    """With a failure, the devices that were split off on this rank during the transaction."""
    waiting_mail: tuple[Key, ...] = ()
    """With a failure, the pair messages from before the transaction that this rank holds."""

    def failed(self, error: BaseException, groups: list[Group]) -> Ballot:
        """`groups` are those of the device and its parts."""
        # Only errors that the runtime makes for several ranks have statuses.
        shared = error if isinstance(error, StatusError) and error.statuses else None
        is_on_request = any(map(_was_aborted_on_request, groups))
        is_retryable = bool(shared and shared.code in _PEER_CODES and not is_on_request)
        # After a loss every rank's failure goes to every other, and nobody reads its traceback.
        status = Status(shared.code, clipped(shared.message)) if shared and is_retryable else None
        status = status or status_of(error)
        if not isinstance(error, StatusError):
            status = Status(Code.ABORTED, status.message, status.traceback)
        return self._replace(
            failure=status,
            is_retryable=is_retryable,
            is_own=not shared or any(group.rank in shared.ranks for group in groups[:1]),
        )


def fatal_error(ballots: dict[int, Ballot], size: int, label: str) -> StatusError | None:
    """The error for a rank that has none of its own to raise. `ballots` are by rank."""
    fatal = {r: b for r, b in ballots.items() if b.failure and not b.is_retryable}
    if not fatal:
        return None
    culprits = [rank for rank, ballot in fatal.items() if ballot.is_own] or list(fatal)
    statuses = [(r in ballots and ballots[r].failure) or Status() for r in range(size)]
    lead = statuses[culprits[0]]
    message = f"{label} failed on {name_ranks(culprits)}: {lead.message}"
    trace = "".join(f"\n  | {line}" for line in lead.traceback.splitlines())
    return error_for(lead.code, f"{message}\nOn rank {culprits[0]}:{trace}", culprits, statuses)


def exhaustion_error(
    ballots: dict[int, Ballot], size: int, label: str, max_retries: int
) -> StatusError | None:
    """For a failure that could be retried, if it has been too often."""
    if not any(ballot.is_last_try for ballot in ballots.values()):
        return None
    if lost := [rank for rank in range(size) if rank not in ballots]:
        cause = Status(Code.UNAVAILABLE, f"the loss of {name_ranks(lost)}")
    else:
        failures = [ballot.failure for ballot in ballots.values() if ballot.failure]
        cause = min(failures, key=lambda failure: failure.code is Code.ABORTED)
    message = f"{label} failed, with max_retries={max_retries} used up. The last cause: "
    return error_for(cause.code, message + cause.message, lost)


def _was_aborted_on_request(group: Group) -> bool:
    stoppage = group.ledger.pair_stoppage()
    return (
        isinstance(stoppage, Abort)
        and not stoppage.is_weak
        and stoppage.status.code is not Code.DEADLINE_EXCEEDED
    )
