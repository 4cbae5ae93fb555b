"""Work that counts on every survivor or on none: a step, a copy of the state, or a save.

Each rank does its part. One agreement then says whether it counts, who is still a member, and which
spares join.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from paradev.collectives import verdicts
from paradev.collectives.ledger import Manner
from paradev.context import Context
from paradev.recovery.agenda import Agenda
from paradev.recovery.consensus import Decision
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
        # A split within the transaction may come about on some ranks only.
        self._shared_parts = family(self._context)[1:]

    def sync(self) -> None:
        """Work that is still queued is part of the transaction, and so is its failure."""
        for context in family(self._context):
            context.device.sync()

    def conclude(
        self, label: str, ballot: Ballot, error: BaseException | None, commit: Commit
    ) -> None:
        """Calls `commit` if all went well, and raises if trying again cannot help."""
        is_last_try = self._retries >= self._agenda.terms.max_retries
        if is_last_try or self._spares.waiting:
            ballot = ballot._replace(is_last_try=is_last_try, ready_spares=self._spares.ready())
        is_step = self._group.step is not None
        try:
            decision, own_error = self._vote(ballot, error)
        finally:
            self._label_calls(None)
        ballots: dict[int, Ballot] = {
            rank: decision.votes[peer].content or _PLAIN_YES
            for rank, peer in enumerate(self._group.peers)
            if peer in decision.votes
        }
        fatal: BaseException | None = None
        if len(ballots) == self._group.size and not any(b.failure for b in ballots.values()):
            self._retries = 0
            commit()
            for cast in ballots.values():
                self._agenda.is_terminating |= cast.got_sigterm
                self._agenda.is_over |= cast.got_sigterm or cast.wants_to_stop
        else:
            self._retries += 1
            fatal = self._fatal_error(decision, ballots, label)
            if fatal and own_error:
                fatal = own_error
        fatal = fatal or _write_error(ballots)
        newcomers = () if fatal else self._newcomers(ballots)
        if newcomers and is_step:
            # The user's code after the block comes first, and a newcomer would not run it.
            self._agenda.has_vacancy, newcomers = True, ()
        self._renew(decision, newcomers)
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
            failed = ballot.failed(cause, [context.group for context in family(self._context)])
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
        group, contexts = self._group, family(self._context)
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

    def _newcomers(self, ballots: dict[int, Ballot]) -> tuple[int, ...]:
        room = self._spares.full_size - len(ballots)
        if not room or self._agenda.is_over:
            return ()
        ready = {peer for ballot in ballots.values() for peer in ballot.ready_spares}
        return tuple(sorted(ready.intersection(self._spares.waiting))[:room])

    def _renew(self, decision: Decision, newcomers: tuple[int, ...]) -> None:
        if decision.is_smooth and not newcomers:
            return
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


def family(context: Context) -> list[Context]:
    """A device and all that were split from it, if open, in an order that every rank shares."""
    if context.group.closed_because:
        return []
    found = [context]
    for child in context.children:
        found += family(child)
    return found


def _write_error(ballots: dict[int, Ballot]) -> StatusError | None:
    for rank, ballot in ballots.items():
        if ballot.write_error:
            return error_for(ballot.write_error.code, ballot.write_error.message, [rank])
    return None
