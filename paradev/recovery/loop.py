"""The loop behind `device.steps`.

A step, a copy of the state and a save are all transactions: each rank does its part, and one
agreement then says whether it counts, who is still a member, and which spares join.
"""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from paradev.collectives import probes, verdicts
from paradev.collectives.ledger import Manner
from paradev.context import Context
from paradev.recovery.consensus import Decision
from paradev.recovery.membership import Membership, Purpose, manner_of_loss
from paradev.recovery.outcome import Ballot, fatal_error
from paradev.recovery.replicas import Replicas
from paradev.recovery.spares import Spares
from paradev.recovery.state import Store
from paradev.recovery.step import Step
from paradev.status import (
    Code,
    FailedPreconditionError,
    StatusError,
    UnavailableError,
    error_for,
)
from paradev.transport import launch, mpi

# How long a job that can go on without a spare waits for one that is still starting.
_SPARE_SECONDS = 5.0


class Loop:
    def __init__(
        self,
        context: Context,
        membership: Membership,
        spares: Spares,
        store: Store,
        max_retries: int,
    ) -> None:
        self.context, self.store = context, store
        self.wants_to_stop = False
        self._group, self._membership, self._spares = context.group, membership, spares
        self._max_retries, self._retries = max_retries, 0
        self._replicas = Replicas(context.device, store, spares.is_spare)
        self._can_survive = mpi.is_running() and mpi.survives_deaths()
        self._got_sigterm = self._is_terminating = self._is_stopping = False
        self._needs_copy = True
        self._has_shrunk = False
        self._children: list[Context] = []
        self._own_error: BaseException | None = None

    def run(self, count: int | None, min_ranks: int | None) -> Iterator[Step]:
        if self._spares.is_spare:
            self._spares.sleep_until_admitted()
        else:
            self._check_request(min_ranks)
        self._spares.wake()
        with self._running():
            self._fill_ranks(min_ranks or 1)
            saved = self.store.step
            while not self._is_stopping and (count is None or self.store.step < count):
                step = Step(self)
                yield step
                if not step._is_entered:
                    raise FailedPreconditionError("enter each step, by `with step:`")
                is_due = step.committed and self.store.step % self.store.save_every == 0
                self._fill_ranks(min_ranks or 1)
                if is_due and not self._is_stopping and self.store.step != count:
                    self._save(min_ranks or 1, must_be_durable=False)
            if self.store.step != saved:
                self._save(0, must_be_durable=True)
            self._spares.waiting = []  # They wait in this loop, so they cannot join another.
        if self._is_terminating:
            raise SystemExit(128 + signal.SIGTERM)
        if self._got_sigterm:  # It came after the last vote.
            signal.raise_signal(signal.SIGTERM)

    def begin_step(self) -> None:
        self._begin(self.store.step)
        self.store.mark()
        probes.reach(probes.Point.STEP, self._group)

    def end_step(self, error: BaseException | None) -> None:
        if error is None:
            try:
                self.context.device.sync()
                self.store.freeze()
            except Exception as late:
                error = late
        elif isinstance(error, ValueError) and "read-only" in str(error):
            error.add_note(
                "The arrays of a State are read-only, so that a step can be undone. Write "
                "`state.x = state.x - y` in place of `state.x -= y`."
            )

        def commit() -> None:
            self.store.step += 1

        number = self.store.step
        try:
            self._conclude(error, f"step {number}", commit)
        finally:
            if self.store.step == number:
                self.store.roll_back()

    def _check_request(self, min_ranks: int | None) -> None:
        size = self._group.size
        if min_ranks and min_ranks > size:
            raise FailedPreconditionError(f"min_ranks is {min_ranks}, but the device has {size}")
        is_helpless = not self._can_survive and not launch.restarts()
        if min_ranks and min_ranks < size and is_helpless and self._group.rank == 0:
            logging.getLogger("paradev").warning(
                "paradev: min_ranks=%d asks to survive the loss of a rank, but this job ends with "
                "its first. Run `paradev run -n %d SCRIPT` on Open MPI 5, or on any MPI give the "
                "State a checkpoint and run `paradev run -n %d --restarts 3 SCRIPT`.",
                *(min_ranks, size, size),
            )

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        def on_sigterm(number: int, frame: object) -> None:
            self._got_sigterm = True

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGTERM, on_sigterm)
                stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
            if self._can_survive:
                launch.tell_supervisor("resilient", on=True)
                stack.callback(launch.tell_supervisor, "resilient", on=False)
            stack.push(
                lambda kind, *_: self._replicas.close(is_quiet=kind not in (None, GeneratorExit))
            )
            yield

    def _fill_ranks(self, min_ranks: int) -> None:
        """Takes in spares after a loss, and gives the state to all that lack it."""
        group, spares = self._group, self._spares
        while self._needs_copy or self._has_shrunk:
            if self._needs_copy:
                self._attempt("copying the state", self._copy)
                continue
            self._has_shrunk = False
            if spares.waiting and group.size < spares.full_size:
                seconds = group.timeout if group.size < min_ranks else _SPARE_SECONDS
                # Well within the deadline, since peers may have seen the spare already.
                spares.wait_for(spares.full_size - group.size, min(seconds, group.timeout / 2))
                self._attempt("admitting a spare", lambda: None)
        if group.size < min_ranks:
            self._save(0, must_be_durable=True)
            raise UnavailableError(
                f"after {self.store.step} steps only {group.size} of the ranks are left, and "
                f"min_ranks is {min_ranks}"
            )

    def _copy(self) -> Callable[[], None]:
        install = self._replicas.copy()

        def commit() -> None:
            install()
            self._needs_copy = False

        return commit

    def _save(self, min_ranks: int, *, must_be_durable: bool) -> None:
        def work() -> None:
            self._replicas.compare_and_save(must_be_durable=must_be_durable)

        while True:
            is_saved = self._attempt("checking and saving the state", work)
            self._fill_ranks(min_ranks)
            if is_saved:
                return

    def _attempt(self, label: str, work: Callable[[], Callable[[], None] | None]) -> bool:
        """`work` may give a function to call on commit."""
        self._begin(None)
        error, commit = None, None
        try:
            commit = work()
        except Exception as caught:
            error = caught
        return self._conclude(error, label, commit)

    def _begin(self, number: int | None) -> None:
        self._group.step, self._group.sequence.salt = number, 0 if number is None else number + 1
        self._children = _descendants(self.context)

    def _conclude(
        self, error: BaseException | None, label: str, commit: Callable[[], None] | None
    ) -> bool:
        """Ends a transaction. True if it committed, and False if it is to be tried again."""
        group = self._group
        try:
            decision, ballot = self._vote(error)
        finally:
            group.step, group.sequence.salt = None, 0
        ranks = {peer: rank for rank, peer in enumerate(group.peers)}
        ballots: dict[int, Ballot] = {ranks[p]: vote.content for p, vote in decision.votes.items()}
        is_good = len(ballots) == len(ranks) and not any(b.failure for b in ballots.values())
        if is_good:
            self._retries = 0
            self._is_terminating |= any(b.got_sigterm for b in ballots.values())
            self._is_stopping |= self._is_terminating or any(
                b.wants_to_stop for b in ballots.values()
            )
            if commit:
                commit()
        fatal = None if is_good else self._fatal_error(decision, ballots, label)
        self._renew(decision, ballots, is_fatal=fatal is not None)
        own_error, self._own_error = self._own_error, None
        if fatal:
            if own_error and not ballot.is_retryable:
                raise own_error
            raise fatal from None
        for rank, cast in ballots.items():
            if cast.write_error:
                raise error_for(cast.write_error.code, cast.write_error.message, [rank])
        return is_good

    def _vote(self, error: BaseException | None) -> tuple[Decision, Ballot]:
        group = self._group
        self._own_error = error
        ballot = Ballot(
            wants_to_stop=self.wants_to_stop,
            got_sigterm=self._got_sigterm,
            write_error=self._replicas.write_error(),
            ready_spares=self._spares.ready(),
        )

        def on_trouble(cause: BaseException) -> Ballot:
            nonlocal ballot
            self._own_error, ballot = cause, ballot.failed(cause, group)
            for context in self.context, *self._children:
                if not context.group.closed_because:
                    context.device._membership.interrupt(Code.ABORTED, "gave up the step")
            has_death = any(peer in group.hub.dead for peer in group.peers)
            if not isinstance(cause, Exception) or (has_death and not self._can_survive):
                raise cause
            with contextlib.suppress(Exception):
                self.context.device.sync()  # An async queue holds the same failure.
            return ballot

        if error:
            decision = self._membership.decide_in_trouble(Purpose.COMMIT, on_trouble(error))
        else:
            decision = self._membership.decide(Purpose.COMMIT, ballot, on_trouble)
        return decision, ballot

    def _fatal_error(
        self, decision: Decision, ballots: dict[int, Ballot], label: str
    ) -> StatusError | None:
        group = self._group
        if fatal := fatal_error(ballots, group.size, label):
            return fatal
        gone = {group.peers.index(peer): departure for peer, departure in decision.gone.items()}
        if self._can_survive:
            gone = {rank: how for rank, how in gone.items() if how.manner is Manner.RAISED}
        if gone:
            places = {rank: group.place_of(rank) for rank in gone}
            return verdicts.departure_error(gone, places, group.size, label)
        self._retries += 1
        if self._retries <= self._max_retries:
            return None
        cause = next((ballot.failure for ballot in ballots.values() if ballot.failure), None)
        message = f"{label} failed {self._retries} times, last with: "
        self._retries = 0
        return error_for(
            cause.code if cause else Code.UNAVAILABLE,
            message + (cause.message if cause else "a rank was lost"),
        )

    def _renew(self, decision: Decision, ballots: dict[int, Ballot], *, is_fatal: bool) -> None:
        spares = self._spares
        room = 0 if is_fatal or self._is_stopping else spares.full_size - len(ballots)
        newcomers: tuple[int, ...] = ()
        if room > 0 and spares.waiting:
            ready = {peer for ballot in ballots.values() for peer in ballot.ready_spares}
            newcomers = tuple(sorted(ready.intersection(spares.waiting))[:room])
        if decision.is_smooth and not newcomers:
            return
        lost = self._membership.adopt(decision, newcomers)
        self._has_shrunk |= bool(lost)
        if newcomers:
            spares.welcome(newcomers)
            self._needs_copy = True
        if self._can_survive:
            self._membership.excuse([p for p in lost if manner_of_loss(decision, p) is Manner.DIED])
        for child in [] if decision.is_smooth else self._children:
            if not child.group.closed_because:
                child.device._membership.shrink(tells_supervisor=False)


def _descendants(context: Context) -> list[Any]:
    return [found for child in context.children for found in (child, *_descendants(child))]
