"""The I/O around the ledger: telling peers of failures, and waiting for their side of the story."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from paradev.collectives.call import Call, Watch
from paradev.collectives.failures import errors, going_on
from paradev.collectives.failures.stalls import FlightRecords
from paradev.collectives.failures.ledger import Abort, Departure, Manner, Noticed, Report, Reset
from paradev.collectives.failures.roll_call import RollCall
from paradev.native import _native
from paradev.process import clock
from paradev.process.shielding import shield
from paradev.process.waiting import wait_until
from paradev.status import (
    CancelledError,
    Code,
    DeadlineExceededError,
    Status,
    StatusError,
    name_ranks,
    status_of,
)

if TYPE_CHECKING:
    from paradev.collectives.group import Group

# How long a rank that finds a peer gone waits for word from busy ranks, which may be failing too.
_SETTLING_SECONDS = 0.03
# How long it then waits for a lower rank to name the culprits, in case that one has been stopped.
_DEFERRING_SECONDS = 0.5


class Interruption(BaseException):
    """Leaves a call that the ledger shows to have failed."""


class Failures:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._roll_call = RollCall(group)
        self.inquest = FlightRecords(group)
        self._concluded: BaseException | None = None  # by a collective inside the running op
        self._places: dict[int, str] = {}
        self.has_raised = False
        """Whether the user has met a lasting failure in this epoch."""
        self.latest_local_abort: Abort | None = None

    def renew(self) -> None:
        self.has_raised = False
        self.inquest.renew()

    def end_call(self) -> None:
        self._concluded = None

    def abort(self, status: Status, culprits: list[int], *, is_weak: bool = False) -> Abort:
        """`culprits` are ranks."""
        group = self._group
        with group.hub.lock:
            cause = group.ledger.pair_stoppage()
            if is_weak and isinstance(cause, Abort) and not cause.is_weak:
                group.announce(cause)  # Or this one could overtake its cause on the way to a peer.
            peers = tuple(group.peers[rank] for rank in culprits)
            abort = Abort(group.ledger.epoch, group.finished + 1, status, peers, is_weak)
            group.announce(abort)
            if not is_weak:
                self.has_raised, self.latest_local_abort = True, abort
        return abort

    def overlap(self, kind: str) -> StatusError:
        """Two threads are in collectives at once, so nothing says how they pair with a peer's."""
        status = Status(
            Code.FAILED_PRECONDITION,
            "two threads made collectives on one device at once, so their order may differ between "
            "ranks. Give each thread its own device.",
        )
        return errors.abort_error(self.abort(status, [self._group.rank]), self._group.peers, kind)

    def check_call(self) -> None:
        ledger, number = self._group.ledger, self._group.sequence.number
        if ledger.reports(number) or (not ledger.is_clean and ledger.stoppage(number)):
            raise Interruption

    def check_stoppage(self) -> None:
        ledger = self._group.ledger
        if not ledger.is_clean and ledger.stoppage(self._group.sequence.number):
            raise Interruption

    def has_reports(self) -> bool:
        self._group.hub.poll()
        return bool(self._group.ledger.reports(self._group.sequence.number))

    def is_aborted(self) -> bool:
        """Whether the user knows of an abort, so that ops have no statuses to exchange."""
        return self.has_raised and isinstance(self._group.ledger.pair_stoppage(), Abort)

    def spares_ops(self, number: int) -> bool:
        ledger = self._group.ledger
        stoppage = ledger.stoppage(number)
        return (
            isinstance(stoppage, Abort)
            and not _is_deadline(stoppage)
            and not ledger.reports(number)
            and self._concluded is None
        )

    def check_deadline(
        self, watch: Watch, suspects: Callable[[], list[int]], number: int | None
    ) -> None:
        """Warns, and later aborts, naming those among the suspects that are not in the call."""
        is_over = watch.waited >= watch.timeout
        if not is_over and not watch.is_warning_due():
            return
        places, silent = self._roll_call.absentees(suspects(), number)
        who = name_ranks(places) if places else "data, though every rank has arrived"
        lines = "".join(f"\n  rank {rank}: {place}" for rank, place in sorted(places.items()))
        if not is_over:
            if places:
                lines += self.inquest.stall_warning(places, silent, is_shared=number is not None)
                logging.getLogger("paradev").warning(
                    "paradev: %s on rank %d has waited %.3g s for %s%s",
                    *(watch.label, self._group.rank, watch.waited, who, lines),
                )
            return
        message = f"{watch.label} waited {watch.timeout:g} s for {who}{lines}"
        if self._group.is_lobby:
            raise DeadlineExceededError(message, places)
        # Taken now and sent along, since the late rank will have moved on when it hears of this.
        record = self.inquest.record(places, stuck=places, silent=silent)
        self.abort(Status(Code.DEADLINE_EXCEEDED, message, record), sorted(places))
        raise Interruption

    def report(
        self, call: Call, status: Status | None, *, is_final: bool, absentees: tuple[int, ...] = ()
    ) -> None:
        group = self._group
        group.sequence.fail()
        group.announce(Report(group.sequence.number, call.describe(), status, is_final, absentees))

    def conclude(self, error: BaseException, call: Call) -> BaseException:
        """What to raise, now that `error` has ended this rank's part in a call."""
        group = self._group
        is_own = not isinstance(error, Interruption | _native.MismatchError)
        group.sequence.fail()
        group.channel.abandon()
        if self._concluded is not None:
            return error if is_own else self._concluded
        if group.closed_because and is_own:
            return error
        failure = self._exchange_reports(error if is_own else None, call)
        if is_own and failure is not error and not _is_ours(error):
            if isinstance(failure, StatusError) and set(failure.ranks) - {group.rank}:
                error.add_note(str(failure))
            failure = error
        self._concluded = failure
        self.inquest.mark(failure)
        return failure

    def ensure_report(self, error: BaseException, call: Call) -> None:
        """A signal handler's exception can get past `conclude`, and peers must not wait for it."""
        group, number = self._group, self._group.sequence.number
        if self._concluded is None and not group.closed_because:
            group.channel.abandon()
            if not (group.hub.own in group.ledger.reports(number) or group.ledger.stoppage(number)):
                self.report(call, status_of(error), is_final=True)

    def _exchange_reports(self, error: BaseException | None, call: Call) -> BaseException:
        """Tells this rank's side, hears the others', and gives the error that all agree on."""
        if error is not None:
            must_not_wait = isinstance(error, CancelledError | KeyboardInterrupt)
            is_final, is_lobby = call.is_final or must_not_wait, self._group.is_lobby
            absentees = error.ranks if is_lobby and isinstance(error, DeadlineExceededError) else ()
            self.report(call, status_of(error), is_final=is_final, absentees=absentees)
        elif not self._group.ledger.stoppage(self._group.sequence.number):
            self.report(call, None, is_final=False)
        try:
            self._await_reports()
        except StatusError as impatience:
            return impatience if error is None else error
        return self._verdict(has_own_error=error is not None)

    def _await_reports(self) -> None:
        """Returns when all are in, or a lasting failure means that some may never come."""
        group, ledger = self._group, self._group.ledger
        number, watch = group.sequence.number, group.watch()

        def suspects() -> list[int]:
            return [r for r, peer in enumerate(group.peers) if peer not in ledger.reports(number)]

        def is_settled() -> bool:
            with group.hub.lock:
                group.hub.poll()
                return ledger.has_all_reports(number) or bool(ledger.stoppage(number))

        def check() -> None:
            group.check_cancelled()
            self.check_deadline(watch, suspects, None)

        with contextlib.suppress(Interruption):  # The deadline is now a lasting failure.
            wait_until(is_settled, check)

    def _verdict(self, has_own_error: bool) -> StatusError:
        group, number = self._group, self._group.sequence.number
        label = group.watch().label
        with group.hub.lock:
            stoppage, by_peer = group.ledger.stoppage(number), group.ledger.reports(number)
            reports = {r: by_peer[peer] for r, peer in enumerate(group.peers) if peer in by_peer}
        has_original = any(report.status for report in reports.values())
        if stoppage and len(reports) < group.size and not has_own_error:
            # A peer's error explains why it then left or aborted, but not an earlier failure.
            is_explained = has_original and not self.has_raised and not _is_deadline(stoppage)
            if not is_explained:
                return self.stoppage_error(stoppage, label)
        if has_original:
            return errors.report_error(reports, group.rank, group.size, label)
        mismatch, topic = errors.mismatch_error(reports, group.size, label)
        if topic == "thread":  # The threads' calls are now out of step for good.
            self.abort(Status(mismatch.code, mismatch.message), list(mismatch.ranks))
        return mismatch

    def stoppage_error(self, stoppage: Abort | Departure, label: str) -> StatusError:
        self.has_raised = True
        if not isinstance(stoppage, Abort):
            return self.departure_error(self._settle_culprits(), label)
        error = errors.abort_error(stoppage, self._group.peers, label)
        if not stoppage.is_weak:
            self.inquest.explain(error, stoppage.status.traceback if _is_deadline(stoppage) else "")
        return error

    def departure_error(self, culprits: tuple[int, ...], label: str) -> StatusError:
        group = self._group
        gone = {group.peers.index(peer): group.ledger.departures[peer] for peer in culprits}
        # This rank's own count moves on with each call that fails, so only the first guess holds.
        places = {r: self._places.setdefault(group.peers[r], group.place_of(r)) for r in gone}
        error = errors.departure_error(gone, places, group.size, label)
        self.inquest.explain(error)
        lost = [
            peer for peer in culprits if group.ledger.departures[peer].manner is not Manner.LEFT
        ]
        going_on.note_losses(group.hub.peers[peer].member for peer in lost)
        return error

    def _settle_culprits(self) -> tuple[int, ...]:
        """Who to blame for a departure, such that all survivors say the same."""
        group, ledger = self._group, self._group.ledger
        if self.inquest.expects_losses:  # The agreement that follows settles who is lost.
            return ledger.culprits()
        start = clock.awake()

        def known_culprits() -> tuple[int, ...]:
            return tuple(peer for peer in ledger.settled_culprits() if peer in ledger.departures)

        def is_settled() -> bool:
            with group.hub.lock:
                group.hub.poll()
                waited = clock.awake() - start
                if named := ledger.settled_culprits():
                    return named == known_culprits() or waited > _DEFERRING_SECONDS
                defers = ledger.has_spokesman_before(group.hub.own)
                patience = _DEFERRING_SECONDS if defers else _SETTLING_SECONDS
                return ledger.everyone_is_accounted_for() or waited > patience

        if group.hub.own not in ledger.noticers():
            group.announce(Noticed(ledger.epoch, ()))
        wait_until(is_settled, lambda: None)
        with group.hub.lock:
            if not ledger.settled_culprits():
                group.announce(Noticed(ledger.epoch, ledger.culprits()))
            return known_culprits() or ledger.culprits()

    def reset(self, timeout: float) -> None:
        """Waits for every rank to do the same, then begins a new epoch."""
        group, ledger = self._group, self._group.ledger
        is_taken = False
        try:
            with group.hub.lock:
                is_taken = group.sequence.take("reset_collectives", None, timeout)
            if not is_taken:
                raise self.overlap("reset_collectives")
            self.latest_local_abort = None
            reason = f"rank {group.rank} called reset_collectives(), which every rank must do"
            self.abort(Status(Code.FAILED_PRECONDITION, reason), [group.rank], is_weak=True)
            group.announce(Reset(ledger.epoch, group.sequence.number))
            gave_up = self._await_resets(Watch("reset_collectives", timeout))
            with group.hub.lock:
                number = group.sequence.number if gave_up else ledger.highest_reset_number()
                group.renew(ledger.epoch + 1, group.peers, number)
                if gave_up:
                    group.announce(gave_up._replace(epoch=ledger.epoch, start=0))
                failure = ledger.failed_reset()
            if failure:
                raise self.stoppage_error(failure, "reset_collectives")
        finally:
            with shield:
                if is_taken:
                    group.release()

    def _await_resets(self, watch: Watch) -> Abort | None:
        """Gives the deadline or this rank's own abort, if either comes first."""
        group, ledger = self._group, self._group.ledger

        def is_complete() -> bool:
            group.hub.poll()
            return not ledger.missing_resets()

        def check() -> None:
            group.check_open()
            with group.hub.lock:
                missing = ledger.missing_resets()
                gone = tuple(peer for peer in missing if peer in ledger.departures)
            if gone:
                raise self.departure_error(ledger.causes_among(gone), watch.label)
            if self.latest_local_abort:
                raise Interruption
            self.check_deadline(watch, lambda: [group.peers.index(p) for p in missing], None)

        try:
            wait_until(is_complete, check)
        except Interruption:
            return self.latest_local_abort
        return None


def _is_deadline(stoppage: Abort | Departure) -> bool:
    return isinstance(stoppage, Abort) and stoppage.status.code is Code.DEADLINE_EXCEEDED


def _is_ours(error: BaseException) -> bool:
    """A user's exception keeps its type, even a subclass of ours."""
    return isinstance(error, StatusError) and type(error).__module__ == "paradev"
