"""The I/O around the ledger: telling peers of failures, and waiting for their side of the story.

`stalls.py` finds out where the ranks are, `deadlocks.py` whether they wait for each other, and
`errors.py` words what the user sees.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Mapping

from paradev.collectives.call import Call, Calls, Interruption, Phase, Watch
from paradev.collectives.failures import errors
from paradev.collectives.failures.deadlocks import Charge, Waits
from paradev.collectives.failures.stalls import FlightRecords, RollCall
from paradev.collectives.gate import hold_everywhere
from paradev.collectives.ledger import (
    Abort,
    Casualty,
    Departure,
    Manner,
    Noticed,
    Report,
    Reset,
    is_deadline,
)
from paradev.collectives.messenger import Messenger
from paradev.native import _native
from paradev.process import launch
from paradev.process.clock import Deadline
from paradev.process.ids import Member, Peer, Rank
from paradev.status import (
    CancelledError,
    Code,
    DeadlineExceededError,
    Status,
    StatusError,
    name_ranks,
    status_of,
)

# How long a rank that finds a peer gone waits for word from busy ranks, which may be failing too.
_SETTLING_SECONDS = 0.03
# How long it then waits for a lower rank to name the culprits, in case that one has been stopped.
_DEFERRING_SECONDS = 0.5

unexcused_losses: set[Member] = set()
"""The members that an error has named since this process's last call that succeeded."""


def excuse_losses() -> None:
    """Tells the supervisor that the program has caught a loss and gone on without the rank.

    A program that only tidies up and leaves must still fail, so that the job is restarted. The sign
    of going on is a later call that succeeds on any device, outside `except` and `finally` blocks.
    """
    if unexcused_losses and sys.exception() is None:
        lost = sorted(unexcused_losses)
        unexcused_losses.difference_update(lost)
        launch.tell_supervisor("recovered", lost=lost)


def _note_losses(members: Iterable[Member]) -> None:
    if launch.is_supervised():
        unexcused_losses.update(members)
        hold_everywhere("unexcused losses", lambda: unexcused_losses)  # to see the next success


class Failures:
    """Turns what has gone wrong on a device into the same error on every rank.

    Any thread may call `abort`. The methods that take a call run on that call's thread. What they
    share with the messenger's handlers is in the ledger, under the hub's lock.
    """

    def __init__(self, messenger: Messenger, calls: Calls) -> None:
        self._messenger, self._ledger, self._calls = messenger, messenger.ledger, calls
        self._roll_call = RollCall(messenger, calls)
        self._records = FlightRecords(messenger)
        self.waits = Waits(calls)
        self._places: dict[Peer, str] = {}
        self.has_raised = False
        """Whether the user has met a lasting failure in this epoch."""
        self.latest_local_abort: Abort | None = None

    def begin_epoch(self) -> None:
        self.has_raised, self.waits.failed_reset = False, None
        self._records.begin_epoch()

    def expect_losses(self, are_expected: bool) -> None:
        """Says whether a loop will retry after a loss, so that its error needs less care."""
        self._records.expects_losses = are_expected

    def abort(self, status: Status, culprits: list[Rank], *, is_weak: bool = False) -> Abort:
        """Fails the running and later collectives on every rank, until the next epoch."""
        messenger = self._messenger
        with messenger.lock:
            cause = self._ledger.pair_stoppage()
            if is_weak and isinstance(cause, Abort) and not cause.is_weak:
                messenger.announce(cause)  # Or this one could overtake its cause on the way.
            peers = tuple(messenger.view.peers[rank] for rank in culprits)
            abort = Abort(messenger.view.epoch, self._calls.finished + 1, status, peers, is_weak)
            messenger.announce(abort)
            if not is_weak:
                self.has_raised, self.latest_local_abort = True, abort
        return abort

    def overlap(self, kind: str) -> StatusError:
        """Aborts, since nothing says how two threads' calls at once pair with a peer's."""
        status = Status(
            Code.FAILED_PRECONDITION,
            "two threads made collectives on one device at once, so their order may differ between "
            "ranks. Give each thread its own device. A reduction's function must make no "
            "collective either.",
        )
        view = self._messenger.view
        return errors.abort_error(self.abort(status, [view.rank]), view.peers, kind)

    def has_reports(self) -> bool:
        """Whether the running call has failed on some rank."""
        self._messenger.hub.poll()
        return bool(self._ledger.reports(self._calls.sequence.number))

    def is_aborted(self) -> bool:
        """Whether the user knows of an abort, so that ops have no statuses to exchange."""
        return self.has_raised and isinstance(self._ledger.pair_stoppage(), Abort)

    def leaves_result_good(self, op: Call) -> bool:
        """Whether all that has gone wrong with an op is an abort on request."""
        stoppage = self._ledger.stoppage(op.number)
        return (
            isinstance(stoppage, Abort)
            and not is_deadline(stoppage)
            and not self._ledger.reports(op.number)
            and op.failure is None
        )

    def check_deadline(
        self, watch: Watch, suspects: Callable[[], list[Rank]], number: int | None
    ) -> None:
        """Warns, and later aborts, naming those among the suspects that are not in the call."""
        if number is not None:
            self.waits.in_collective(watch)
        is_over = watch.has_passed
        if not is_over and not watch.is_warning_due():
            return
        places, silent = self._roll_call.absentees(suspects(), number)
        who, lines = _absent(places)
        if not is_over:
            if places:
                lines += self._records.stall_warning(places, silent, is_shared=number is not None)
                logging.getLogger("paradev").warning(
                    "paradev: %s on rank %d has waited %.3g s for %s%s",
                    *(watch.label, self._messenger.view.rank, watch.waited, who, lines),
                )
            return
        message = f"{watch.label} waited {watch.seconds:g} s for {who}{lines}"
        if self._messenger.is_lobby:
            raise DeadlineExceededError(message, places)
        # Taken now and sent along, since the late rank will have moved on when it hears of this.
        record = self._records.record(places, stuck=places, silent=silent)
        self.abort(Status(Code.DEADLINE_EXCEEDED, message, record), sorted(places))
        raise Interruption

    def overdue_error(self, watch: Watch, suspects: list[Rank]) -> StatusError:
        """The error of a wait that is no call of the group's, and so aborts nothing."""
        places, silent = self._roll_call.absentees(suspects, None)
        who, lines = _absent(places)
        message = f"{watch.label} waited {watch.seconds:g} s for {who}{lines}"
        error = DeadlineExceededError(message, sorted(places))
        self._records.explain(error, self._records.record(places, stuck=places, silent=silent))
        return error

    def deadlock_error(self, charge: Charge) -> StatusError:
        """The same for a deadlock, in a group of all the hub's peers."""
        error = DeadlineExceededError(charge.status.message, charge.culprits)
        self._records.explain(error, self._records.record(charge.culprits))
        return error

    def report(
        self, call: Call, status: Status | None, *, is_final: bool, absentees: tuple[Rank, ...] = ()
    ) -> None:
        self._calls.sequence.fail()
        self._messenger.announce(Report(call.number, call.describe(), status, is_final, absentees))

    def conclude(self, error: BaseException, call: Call) -> BaseException:
        """Gives what to raise, now that `error` has ended this rank's part in a call."""
        messenger, outermost = self._messenger, call.outer or call
        # After an inner call, the op's own closing exchange is still to come.
        is_final = call.phase is Phase.TRANSFERRING and not call.outer
        call.phase, self._calls.running = Phase.FAILING, call
        with messenger.lock:
            for peer in self._ledger.untold_deaths():
                messenger.announce(Casualty(peer))
        is_own = not isinstance(error, Interruption | _native.MismatchError)
        self._calls.sequence.fail()
        self._calls.channel.abandon()
        if outermost.failure is not None:
            return error if is_own else outermost.failure
        if messenger.closed_because and is_own:
            return error
        failure = self._exchange_reports(error if is_own else None, call, is_final)
        if is_own and failure is not error and not _is_ours(error):
            if isinstance(failure, StatusError) and set(failure.ranks) - {messenger.view.rank}:
                error.add_note(str(failure))
            failure = error
        outermost.failure = failure
        self._records.mark(failure)
        return failure

    def ensure_report(self, error: BaseException, call: Call) -> None:
        """A signal handler's exception can get past `conclude`, and peers must not wait for it."""
        messenger, ledger, number = self._messenger, self._ledger, call.number
        if call.failure is None and not messenger.closed_because:
            self._calls.channel.abandon()
            if not (messenger.hub.own in ledger.reports(number) or ledger.stoppage(number)):
                self.report(call, status_of(error), is_final=True)

    def _exchange_reports(
        self, error: BaseException | None, call: Call, is_final: bool
    ) -> BaseException:
        """Tells this rank's side, hears the others', and gives the error that all agree on."""
        if error is not None:
            is_final |= isinstance(error, CancelledError | KeyboardInterrupt)  # These never wait.
            is_lobby = self._messenger.is_lobby
            absentees = error.ranks if is_lobby and isinstance(error, DeadlineExceededError) else ()
            self.report(call, status_of(error), is_final=is_final, absentees=absentees)
        elif not self._ledger.stoppage(call.number):
            self.report(call, None, is_final=False)
        try:
            self._await_reports(call.number, call.watch)
        except StatusError as impatience:
            return impatience if error is None else error
        return self._agreed_error(call, has_own_error=error is not None)

    def _await_reports(self, number: int, watch: Watch) -> None:
        """Returns when all are in, or a lasting failure means that some may never come."""
        ledger = self._ledger

        def suspects() -> list[Rank]:
            return [r for r, peer in enumerate(ledger.peers) if peer not in ledger.reports(number)]

        def check() -> None:
            self._calls.check_cancelled()
            self.waits.for_reports(watch)
            self.check_deadline(watch, suspects, None)

        with contextlib.suppress(Interruption):  # The deadline has become a lasting failure.
            self._messenger.wait_until(
                lambda: ledger.has_all_reports(number) or ledger.stoppage(number), check
            )

    def _agreed_error(self, call: Call, has_own_error: bool) -> StatusError:
        view, label = self._messenger.view, call.watch.label
        with self._messenger.lock:
            stoppage, by_peer = (
                self._ledger.stoppage(call.number),
                self._ledger.reports(call.number),
            )
            reports = {r: by_peer[peer] for r, peer in enumerate(view.peers) if peer in by_peer}
        has_original = any(report.status for report in reports.values())
        if stoppage and len(reports) < view.size and not has_own_error:
            # A peer's error explains why it then left or aborted, but not an earlier failure.
            is_explained = has_original and not self.has_raised and not is_deadline(stoppage)
            if not is_explained:
                return self.stoppage_error(stoppage, label)
        if has_original:
            return errors.report_error(reports, view.rank, view.size, label)
        mismatch, topic = errors.mismatch_error(reports, view.size, label)
        if topic == "thread":  # The threads' calls are now out of step for good.
            self.abort(Status(mismatch.code, mismatch.message), list(mismatch.ranks))
        return mismatch

    def stoppage_error(self, stoppage: Abort | Departure, label: str) -> StatusError:
        """The error of a wait, named `label`, that a lasting failure has ended."""
        self.has_raised = True
        if not isinstance(stoppage, Abort):
            return self.departure_error(self._settle_culprits(), label)
        error = errors.abort_error(stoppage, self._messenger.view.peers, label)
        if not stoppage.is_weak:
            self._records.explain(error, stoppage.status.traceback if is_deadline(stoppage) else "")
        return error

    def departure_error(self, culprits: tuple[Peer, ...], label: str) -> StatusError:
        """The error of a wait that needs these peers, which the ledger shows to be gone."""
        peers, departures = self._messenger.view.peers, self._ledger.departures
        gone = {peers.index(peer): departures[peer] for peer in culprits}
        # This rank's own count moves on with each call that fails, so only the first guess holds.
        places = {r: self._places.setdefault(peers[r], self._calls.place_of(r)) for r in gone}
        error = self.loss_error(gone, label, places)
        lost = [peer for peer in culprits if departures[peer].manner is not Manner.LEFT]
        _note_losses(map(self._messenger.member_of, lost))
        return error

    def loss_error(
        self, gone: Mapping[Rank, Departure], label: str, places: Mapping[Rank, str] | None = None
    ) -> StatusError:
        """The error for ranks that are gone, with the flight record."""
        places = places or {rank: self._calls.place_of(rank) for rank in gone}
        error = errors.departure_error(gone, places, self._messenger.view.size, label)
        self._records.explain(error)
        return error

    def _settle_culprits(self) -> tuple[Peer, ...]:
        """Finds whom to blame for a departure, such that all survivors say the same."""
        messenger, ledger, own = self._messenger, self._ledger, self._messenger.hub.own
        if self._records.expects_losses:  # The agreement that follows settles who is lost.
            return ledger.culprits()
        wait = Deadline(_DEFERRING_SECONDS, messenger.hub.clock.awake)

        def known_culprits() -> tuple[Peer, ...]:
            return tuple(peer for peer in ledger.settled_culprits() if peer in ledger.departures)

        def is_settled() -> bool:
            if named := ledger.settled_culprits():
                return named == known_culprits() or wait.has_passed
            patience = _DEFERRING_SECONDS if ledger.has_noticer_before(own) else _SETTLING_SECONDS
            return ledger.everyone_is_accounted_for() or wait.waited > patience

        if own not in ledger.noticers():
            messenger.announce(Noticed(ledger.epoch, ()))
        messenger.wait_until(is_settled)
        with messenger.lock:
            if not ledger.settled_culprits():
                messenger.announce(Noticed(ledger.epoch, ledger.culprits()))
            return known_culprits() or ledger.culprits()

    def meet_for_reset(self, call: Call) -> Abort | None:
        """Waits for every rank to reset. Gives the deadline, deadlock or own abort that ends it."""
        messenger, ledger, rank = self._messenger, self._ledger, call.view.rank
        self.latest_local_abort = None
        reason = f"rank {rank} called reset_collectives(), which every rank must do"
        self.abort(Status(Code.FAILED_PRECONDITION, reason), [rank], is_weak=True)
        messenger.announce(Reset(ledger.epoch, call.number))
        watch = Watch(call.kind, self._calls.timeout_for(call.timeout), messenger.hub.clock)

        def check() -> None:
            messenger.check_open()
            with messenger.lock:
                missing = ledger.missing_resets()
                gone = tuple(peer for peer in missing if peer in ledger.departures)
            if gone:
                raise self.departure_error(ledger.causes_among(gone), watch.label)
            self.waits.in_reset(watch)
            if self.latest_local_abort or self.waits.failed_reset:
                raise Interruption
            self.check_deadline(watch, lambda: [ledger.peers.index(p) for p in missing], None)

        try:
            messenger.wait_until(lambda: not ledger.missing_resets(), check)
        except Interruption:
            return self.latest_local_abort or self.waits.failed_reset
        return self.waits.failed_reset


def _absent(places: Mapping[Rank, str]) -> tuple[str, str]:
    """Words whom a wait is for, and where each of them is."""
    who = name_ranks(places) if places else "data, though every rank has arrived"
    return who, "".join(f"\n  rank {rank}: {place}" for rank, place in sorted(places.items()))


def _is_ours(error: BaseException) -> bool:
    """A user's exception keeps its type, even a subclass of ours."""
    return isinstance(error, StatusError) and type(error).__module__ == "paradev"
