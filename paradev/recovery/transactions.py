"""Work that counts on every survivor or on none: a step, a copy of the state, or a save.

Each rank does its part. One agreement then says whether it counts, who is still a member, and which
spares join.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from paradev.collectives.failures import verdicts
from paradev.collectives.failures.ledger import Manner
from paradev.executor.context import Context
from paradev.recovery.agenda import Agenda
from paradev.recovery.consensus import Decision
from paradev.recovery.mail import Mail
from paradev.recovery.membership import Membership, Purpose, manner_of_loss
from paradev.recovery.outcome import Ballot, exhaustion_error, fatal_error
from paradev.recovery.spares import Spares
from paradev.status import Code, StatusError, error_for
from paradev.transport import mpi

Commit = Callable[[], None]

# Nearly every ballot is this one, so it travels as None, which is much quicker to pickle.
_PLAIN_YES = Ballot(wants_to_stop=False, got_sigterm=False, write_error=None)


class Transactions:
    def __init__(
        self,
        context: Context,
        membership_of: Callable[[Context], Membership],
        spares: Spares,
        agenda: Agenda,
    ) -> None:
        self.can_survive = mpi.is_running() and mpi.survives_deaths()
        can_recover = self.can_survive or agenda.terms.has_checkpoint
        self.mail = Mail(context, agenda, can_recover=can_recover)
        self._context, self._group, self._membership = (
            context,
            context.group,
            membership_of(context),
        )
        self._membership_of, self._spares, self._agenda = membership_of, spares, agenda
        self._retries = 0
        self._shared_parts: list[Context] = []

    def begin(self, step: int | None) -> None:
        self._label_calls(step)
        self._group.failures.inquest.expects_losses = self.can_survive
        self.mail.begin_transaction()
        self._shared_parts = self._context.family()[1:]

    def sync(self) -> None:
        """Work that is still queued is part of the transaction, and so is its failure."""
        for context in self._context.family():
            context.device.sync()

    def conclude(
        self, label: str, ballot: Ballot, error: BaseException | None, commit: Commit
    ) -> None:
        """Calls `commit` if all went well, and raises if trying again cannot help."""
        is_last_try = self._retries >= self._agenda.terms.max_retries
        if is_last_try or self._spares.waiting:
            ballot = ballot._replace(is_last_try=is_last_try, ready_spares=self._spares.ready())
        is_step = self._group.step is not None
        if tally := self.mail.tally(is_exact=not is_step):
            ballot = ballot._replace(tally=tally)
        try:
            decision, own_error = self._vote(ballot, error)
        finally:
            self._label_calls(None)
            self._group.failures.inquest.expects_losses = False
        ballots: dict[int, Ballot] = {
            rank: decision.votes[peer].content or _PLAIN_YES
            for rank, peer in enumerate(self._group.peers)
            if peer in decision.votes
        }
        fatal: BaseException | None = None
        commits = len(ballots) == self._group.size and not any(b.failure for b in ballots.values())
        if commits:
            self._retries = 0
            commit()
            for cast in ballots.values():
                self._agenda.is_terminating |= cast.got_sigterm
                self._agenda.is_over |= cast.got_sigterm or cast.wants_to_stop
        else:
            self._retries += 1
            self._sort_new_parts(ballots)
            fatal = self._fatal_error(decision, ballots, label)
            if fatal and own_error:
                fatal = own_error
        tallies = [cast.tally for cast in ballots.values() if cast.tally]
        self.mail.count(tallies, is_exact=not is_step, has_committed=commits)
        fatal = fatal or _write_error(ballots)
        newcomers = () if fatal else self._newcomers(ballots)
        if newcomers and is_step:
            # The user's code after the block comes first, and a newcomer would not run it.
            self._agenda.has_vacancy, newcomers = True, ()
        if newcomers or not decision.is_smooth:
            peers_before = self._group.peers
            with contextlib.ExitStack() as stack:
                for context in self._context.family():
                    stack.enter_context(context.pairs.keeping_messages())
                self._renew(decision, newcomers)
            waiting = [key for cast in ballots.values() for key in cast.waiting_mail]
            self.mail.follow_renewal(peers_before, waiting)
        if fatal:
            # What a failed peer made this rank raise meanwhile would only be clutter.
            fatal.__suppress_context__ |= fatal is not own_error
            raise fatal

    def _label_calls(self, step: int | None) -> None:
        """So that collectives of different steps cannot pair up."""
        self._group.step, self._group.sequence.salt = step, 0 if step is None else step + 1

    def _vote(
        self, ballot: Ballot, error: BaseException | None
    ) -> tuple[Decision, BaseException | None]:
        """Also gives this rank's error, unless that only came of a lost or failed peer."""
        own_error = None

        def on_trouble(cause: BaseException) -> Ballot:
            nonlocal own_error
            failed = ballot.failed(cause, [context.group for context in self._context.family()])
            new_parts = tuple(map(_identity, self._new_parts()))
            failed = failed._replace(new_parts=new_parts, waiting_mail=self.mail.waiting())
            own_error = None if failed.is_retryable else cause
            self._abandon(cause)
            return failed

        if error is None:
            content = None if ballot == _PLAIN_YES else ballot
            decision = self._membership.decide(Purpose.COMMIT, content, on_trouble)
        else:
            decision = self._membership.decide_in_trouble(Purpose.COMMIT, on_trouble(error))
        return decision, own_error

    def _abandon(self, cause: BaseException) -> None:
        """Frees the peers so that they come to vote. Raises if this rank will not."""
        group, contexts = self._group, self._context.family()
        for context in contexts:
            self._membership_of(context).interrupt(Code.ABORTED, "gave up the step")
        has_death = any(peer in group.hub.dead for peer in group.peers)
        if not contexts or not isinstance(cause, Exception) or (has_death and not self.can_survive):
            raise cause
        for context in contexts * 2:  # A queue reports what blocks it, and then what went unseen.
            with contextlib.suppress(Exception):
                context.device.sync()

    def _fatal_error(
        self, decision: Decision, ballots: dict[int, Ballot], label: str
    ) -> StatusError | None:
        group = self._group
        if fatal := fatal_error(ballots, group.size, label):
            return fatal
        gone = {
            group.peers.index(peer): departure
            for peer, departure in decision.gone.items()
            if departure.manner is Manner.RAISED or not self.can_survive
        }
        if gone:
            places = {rank: group.place_of(rank) for rank in gone}
            error = verdicts.departure_error(gone, places, group.size, label)
            group.failures.inquest.explain(error)
            return error
        return exhaustion_error(ballots, group.size, label, self._agenda.terms.max_retries)

    def _new_parts(self) -> list[Context]:
        return [part for part in self._context.family()[1:] if part not in self._shared_parts]

    def _sort_new_parts(self, ballots: dict[int, Ballot]) -> None:
        """Closes the devices that a failed transaction split off on some of their ranks only."""
        held = {self._group.peers[rank]: cast.new_parts for rank, cast in ballots.items()}
        for part in self._new_parts():
            if any(_identity(part) not in held[peer] for peer in part.group.peers if peer in held):
                part.end(None)
        self._shared_parts = self._context.family()[1:]

    def _newcomers(self, ballots: dict[int, Ballot]) -> tuple[int, ...]:
        room = self._spares.full_size - len(ballots)
        if not room or self._agenda.is_over:
            return ()
        ready = {peer for ballot in ballots.values() for peer in ballot.ready_spares}
        return tuple(sorted(ready.intersection(self._spares.waiting))[:room])

    def _renew(self, decision: Decision, newcomers: tuple[int, ...]) -> None:
        spares, agenda = self._spares, self._agenda
        lost = self._membership.adopt(decision, newcomers)
        if newcomers:
            spares.welcome(newcomers)
            agenda.needs_copy = True
        is_short = bool(spares.waiting) and self._group.size < spares.full_size
        agenda.has_vacancy = is_short and (agenda.has_vacancy or bool(lost))
        if self.can_survive:
            self._membership.excuse([p for p in lost if manner_of_loss(decision, p) is Manner.DIED])
        for part in [] if decision.is_smooth else self._shared_parts:
            if not part.group.closed_because:
                self._membership_of(part).shrink(tells_supervisor=False)


def _identity(part: Context) -> tuple[int, int]:
    """The same on all its ranks: the peer that was its first, and that one's address for it."""
    return next(iter(part.group.addresses.items()))


def _write_error(ballots: dict[int, Ballot]) -> StatusError | None:
    for rank, ballot in ballots.items():
        if ballot.write_error:
            return error_for(ballot.write_error.code, ballot.write_error.message, [rank])
    return None
