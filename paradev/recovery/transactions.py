"""Work that counts on every survivor or on none: a step, a copy of the state, or a save.

Each rank does its part. One agreement then says whether it counts, who is still a member, and which
spares join.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from paradev.collectives.group import Group
from paradev.collectives.ledger import Abort, Deadlock, Manner
from paradev.collectives.letters import Key
from paradev.collectives.membership import Purpose
from paradev.collectives.membership.agenda import Agenda
from paradev.collectives.membership.consensus import Decision
from paradev.collectives.membership.messages import MessageTracker, Tally
from paradev.executor.context import Context
from paradev.recovery.spares import Spares
from paradev.status import (
    Code,
    Status,
    StatusError,
    clipped,
    error_for,
    merge_failures,
    name_ranks,
    quoted_traceback,
    status_of,
)

Commit = Callable[[], None]


_PEER_CODES = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.ABORTED)


class Outcome(NamedTuple):
    """What one rank says at the end of a transaction. It is the content of that rank's vote."""

    wants_to_stop: bool
    got_sigterm: bool
    write_error: Status | None
    wants_pause: bool = False
    wants_safe_point: bool = False
    is_final: bool = False
    """Whether the stop is to hold for later runs too."""
    save_names: frozenset[str] = frozenset()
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

    def failed(self, error: BaseException, groups: list[Group]) -> Outcome:
        """Adds this rank's failure. `groups` are those of the device and its parts."""
        # Only errors that the runtime makes for several ranks have statuses.
        shared = error if isinstance(error, StatusError) and error.statuses else None
        is_retryable = comes_of_a_peer(error, groups)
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


# Nearly every outcome is this one, so it travels as None, which is much quicker to pickle.
_PLAIN_YES = Outcome(wants_to_stop=False, got_sigterm=False, write_error=None)


class Transactions:
    """Runs one loop's transactions, one at a time, on the loop's thread.

    It owns the count of retries, and is the only one to change the members while the loop runs.
    """

    def __init__(self, context: Context, spares: Spares, agenda: Agenda) -> None:
        self.can_survive = context.group.hub.survives_deaths
        can_recover = (
            self.can_survive or agenda.terms.has_checkpoint or bool(agenda.terms.safe_every)
        )
        self.mail = MessageTracker(context.pairs, context.family, agenda, can_recover=can_recover)
        self._context, self._group = context, context.group
        self._membership = context.membership
        self._spares, self._agenda = spares, agenda
        self._retries = 0
        self._is_in_turn = False
        self._shared_parts: list[Context] = []

    def begin(self, step: int | None, *, is_in_turn: bool) -> None:
        """Begins the step of that number, or with None some other work.

        It `is_in_turn` if the user's code after a block is still to come.
        """
        self._is_in_turn = is_in_turn
        self._group.set_step(step)  # so that collectives of different steps cannot pair up
        self._group.failures.expect_losses(self.can_survive)
        self.mail.begin_transaction()
        self._shared_parts = self._context.family()[1:]

    def sync(self) -> None:
        """Waits for pending work, which is part of the transaction, as is its failure."""
        for context in self._context.family():
            context.finish_turn()

    def conclude(
        self, label: str, outcome: Outcome, error: BaseException | None, commit: Commit
    ) -> None:
        """Calls `commit` if all went well, and raises if trying again cannot help."""
        is_last_try = self._retries >= self._agenda.terms.max_retries
        if is_last_try or self._spares.waiting:
            outcome = outcome._replace(is_last_try=is_last_try, ready_spares=self._spares.ready())
        is_in_turn = self._is_in_turn
        if tally := self.mail.tally(is_exact=not is_in_turn):
            outcome = outcome._replace(tally=tally)
        try:
            decision, own_error = self._vote(outcome, error)
        finally:
            self._group.set_step(None)
            self._group.failures.expect_losses(False)
        outcomes: dict[int, Outcome] = {
            rank: decision.votes[peer].content or _PLAIN_YES
            for rank, peer in enumerate(self._group.peers)
            if peer in decision.votes
        }
        fatal: BaseException | None = None
        commits = len(outcomes) == self._group.size and not any(
            each.failure for each in outcomes.values()
        )
        if commits:
            self._retries = 0
            commit()
            for each in outcomes.values():
                if each is not _PLAIN_YES:
                    self._grant(each)
        else:
            self._retries += 1
            self._sort_new_parts(outcomes)
            fatal = self._fatal_error(decision, outcomes, label)
            if fatal and own_error:
                fatal = own_error
        tallies = [each.tally for each in outcomes.values() if each.tally]
        self.mail.count(tallies, is_exact=not is_in_turn, has_committed=commits)
        fatal = fatal or _write_error(outcomes)
        newcomers = () if fatal else self._newcomers(outcomes)
        if newcomers and is_in_turn:
            # The user's code after the block comes first, and a newcomer would not run it.
            self._agenda.has_vacancy, newcomers = True, ()
        if newcomers or not decision.is_smooth:
            peers_before = self._group.peers
            with contextlib.ExitStack() as stack:
                for context in self._context.family():
                    stack.enter_context(context.pairs.keeping_messages())
                self._renew(decision, newcomers)
            waiting = [key for each in outcomes.values() for key in each.waiting_mail]
            self.mail.follow_renewal(peers_before, waiting)
        if fatal:
            # What a failed peer made this rank raise meanwhile would only be clutter.
            fatal.__suppress_context__ |= fatal is not own_error
            raise fatal

    def _grant(self, wishes: Outcome) -> None:
        agenda = self._agenda
        agenda.is_terminating |= wishes.got_sigterm
        agenda.is_over |= wishes.got_sigterm
        agenda.is_pausing |= wishes.wants_pause
        agenda.is_safe_point_due |= wishes.wants_safe_point
        agenda.named_saves |= {(agenda.step, name) for name in wishes.save_names}
        if wishes.wants_to_stop:
            agenda.stop(is_final=wishes.is_final)

    def _vote(
        self, outcome: Outcome, error: BaseException | None
    ) -> tuple[Decision, BaseException | None]:
        """Gives the decision, and this rank's error unless that came of a lost or failed peer."""
        own_error = None

        def on_trouble(cause: BaseException) -> Outcome:
            nonlocal own_error
            failed = outcome.failed(cause, [context.group for context in self._context.family()])
            new_parts = tuple(map(_identity, self._new_parts()))
            failed = failed._replace(new_parts=new_parts, waiting_mail=self.mail.waiting())
            own_error = None if failed.is_retryable else cause
            self._abandon(cause)
            return failed

        if error is None:
            content = None if outcome == _PLAIN_YES else outcome
            decision = self._membership.decide(Purpose.COMMIT, content, on_trouble)
        else:
            decision = self._membership.decide_in_trouble(Purpose.COMMIT, on_trouble(error))
        return decision, own_error

    def _abandon(self, cause: BaseException) -> None:
        """Frees the peers so that they come to vote. Raises if this rank will not."""
        group, contexts = self._group, self._context.family()
        for context in contexts:
            context.membership.interrupt(Code.ABORTED, "gave up the step")
        has_death = any(peer in group.hub.dead for peer in group.peers)
        if not contexts or not isinstance(cause, Exception) or (has_death and not self.can_survive):
            raise cause
        for context in contexts:
            context.cancel_pending("was cancelled, since its step was rolled back")
        for context in contexts * 2:  # A queue reports what blocks it, and then what went unseen.
            with contextlib.suppress(Exception):
                context.device.sync()

    def _fatal_error(
        self, decision: Decision, outcomes: dict[int, Outcome], label: str
    ) -> StatusError | None:
        group = self._group
        if fatal := _merged_failure(outcomes, group.size, label):
            return fatal
        gone = {
            group.peers.index(peer): departure
            for peer, departure in decision.gone.items()
            if departure.manner is Manner.RAISED or not self.can_survive
        }
        if gone:
            return group.failures.loss_error(gone, label)
        return _exhaustion_error(outcomes, group.size, label, self._agenda.terms.max_retries)

    def _new_parts(self) -> list[Context]:
        return [part for part in self._context.family()[1:] if part not in self._shared_parts]

    def _sort_new_parts(self, outcomes: dict[int, Outcome]) -> None:
        """Closes the devices that a failed transaction split off on some of their ranks only."""
        held = {self._group.peers[rank]: each.new_parts for rank, each in outcomes.items()}
        for part in self._new_parts():
            if any(_identity(part) not in held[peer] for peer in part.group.peers if peer in held):
                part.end(None)
        self._shared_parts = self._context.family()[1:]

    def _newcomers(self, outcomes: dict[int, Outcome]) -> tuple[int, ...]:
        room = self._spares.full_size - len(outcomes)
        if not room or self._agenda.is_over:
            return ()
        ready = {peer for outcome in outcomes.values() for peer in outcome.ready_spares}
        return tuple(sorted(ready.intersection(self._spares.waiting))[:room])

    def _renew(self, decision: Decision, newcomers: tuple[int, ...]) -> None:
        spares, agenda = self._spares, self._agenda
        lost = self._membership.adopt(decision, newcomers)
        if newcomers:
            spares.welcome(newcomers)
            agenda.needs_copy = True
        if lost or newcomers:
            agenda.note_new_ranks(frozenset(self._group.machines), has_newcomers=bool(newcomers))
        is_short = bool(spares.waiting) and self._group.size < spares.full_size
        agenda.has_vacancy = is_short and (agenda.has_vacancy or bool(lost))
        if self.can_survive:
            self._membership.excuse_deaths(decision, lost)
        if not decision.is_smooth:
            shrink_parts(self._shared_parts)


def comes_of_a_peer(error: BaseException, groups: list[Group]) -> bool:
    """Whether an error only says that a peer was lost or had failed, so that a retry may help."""
    if not (isinstance(error, StatusError) and error.statuses and error.code in _PEER_CODES):
        return False
    is_deadlock = isinstance(error.statuses[0], Deadlock)  # perhaps of a device opened apart
    return not is_deadlock and not any(map(_was_aborted_by_the_program, groups))


def shrink_parts(parts: list[Context]) -> None:
    """Has the devices that were split from one follow its shrink."""
    for part in parts:
        if not part.group.closed_because:
            part.membership.shrink(tells_supervisor=False)


def _identity(part: Context) -> tuple[int, int]:
    """Names a split device alike on all its ranks: by its first peer, and that one's address."""
    return next(iter(part.group.messenger.addresses.items()))


def _write_error(outcomes: dict[int, Outcome]) -> StatusError | None:
    for rank, outcome in outcomes.items():
        if outcome.write_error:
            return error_for(outcome.write_error.code, outcome.write_error.message, [rank])
    return None


def _merged_failure(outcomes: dict[int, Outcome], size: int, label: str) -> StatusError | None:
    """Makes the error for a rank that has none of its own to raise. `outcomes` are by rank."""
    fatal = {r: each for r, each in outcomes.items() if each.failure and not each.is_retryable}
    if not fatal:
        return None
    culprits = [rank for rank, outcome in fatal.items() if outcome.is_own] or list(fatal)
    statuses = [(r in outcomes and outcomes[r].failure) or Status() for r in range(size)]
    lead = statuses[culprits[0]]
    message = merge_failures(label, dict.fromkeys(culprits, lead)).message
    trace = quoted_traceback(culprits[0], lead.traceback.rstrip("\n"))
    return error_for(lead.code, message + trace, culprits, statuses)


def _exhaustion_error(
    outcomes: dict[int, Outcome], size: int, label: str, max_retries: int
) -> StatusError | None:
    """Makes the error for a failure that could be retried, if it has been too often."""
    if not any(outcome.is_last_try for outcome in outcomes.values()):
        return None
    if lost := [rank for rank in range(size) if rank not in outcomes]:
        cause = Status(Code.UNAVAILABLE, f"the loss of {name_ranks(lost)}")
    else:
        failures = [outcome.failure for outcome in outcomes.values() if outcome.failure]
        cause = min(failures, key=lambda failure: failure.code is Code.ABORTED)
    message = f"{label} failed, with max_retries={max_retries} used up. The last cause: "
    return error_for(cause.code, message + cause.message, lost)


def _was_aborted_by_the_program(group: Group) -> bool:
    """Whether it was aborted on request or for a deadlock, and not for a late or failed peer."""
    stoppage = group.ledger.pair_stoppage()
    if not isinstance(stoppage, Abort) or stoppage.is_weak:
        return False
    status = stoppage.status
    return isinstance(status, Deadlock) or status.code is not Code.DEADLINE_EXCEEDED
