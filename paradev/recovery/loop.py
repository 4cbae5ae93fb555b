"""The loop behind `device.steps`. It runs each action of its agenda as a transaction."""

from __future__ import annotations

import contextlib
import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Literal

from paradev.collectives import probes
from paradev.collectives.membership.agenda import Action, Agenda, LoopOptions
from paradev.diagnostics import tracing
from paradev.executor.context import Context
from paradev.process import launch, vault
from paradev.recovery import hooks
from paradev.recovery.replicas import Replicas
from paradev.recovery.safe_points import SafePoints
from paradev.recovery.spares import Spares
from paradev.recovery.state import State, StateStore, checked_count
from paradev.recovery.step import Step
from paradev.recovery.transactions import Commit, Outcome, Transactions
from paradev.status import FailedPreconditionError, InvalidArgumentError, UnavailableError

# How long a job that can go on without a spare waits for one that is still starting.
_SPARE_SECONDS = 5.0
_NO_HOOKS = hooks.LoopHooks()
_ENDINGS = Action.FINISH, Action.PAUSE


def steps(
    context: Context,
    spares: Spares,
    state: State,
    count: int | None,
    min_ranks: int | None,
    max_retries: int,
) -> Iterator[Step]:
    """Checks the arguments of `device.steps` at once. All else waits until it is iterated."""
    if not isinstance(state, State):
        raise InvalidArgumentError(f"steps takes a paradev.State, not {type(state).__name__}")
    store, max_retries = state._store, checked_count(max_retries, "max_retries", 0)
    count = None if count is None else checked_count(count, "count", 0)
    least = 1 if min_ranks is None else checked_count(min_ranks, "min_ranks", 1)
    options = LoopOptions(
        count, least, max_retries, store.save_every, bool(store.checkpoints), _safe_every(store)
    )
    return _Loop(context, spares, store, options).run(None if min_ranks is None else least)


def _safe_every(store: StateStore) -> int | Literal["auto"]:
    if (held := vault.connect()) is None:
        return 0
    if store.safe_every is None:
        return "auto" if store.blocks or held.is_elastic else 0
    return store.safe_every


class _Loop:
    """One call of `device.steps` on one rank.

    The agenda says what comes next, and is the same on every member. `Transactions` decides if
    each action counts, `Replicas` copies, compares and saves the state, and `SafePoints` holds it.
    It owns all four, and SIGTERM's handler while it runs.
    It has no lock: all runs on the thread that iterates it.
    """

    def __init__(
        self, context: Context, spares: Spares, store: StateStore, options: LoopOptions
    ) -> None:
        self._context, self._store = context, store
        self._stop_at = math.inf
        """The number of the step that this rank wants to be the last. A replay goes up to it."""
        self._final_at = math.inf
        """Likewise, for a stop that later runs are to keep to."""
        self._group, self._spares = context.group, spares
        self._agenda = Agenda(options, bool(store.blocks), bool(store.per_rank))
        self._transactions = Transactions(context, spares, self._agenda)
        self._mail = self._transactions.mail
        held = vault.connect()
        self._points = SafePoints(context, store, self._agenda, held) if held else None
        self._replicas = Replicas(context, store, self._agenda, self._points, spares.is_spare)
        self._hooks = self._find_hooks()
        self._got_sigterm = False

    def run(self, min_ranks: int | None) -> Iterator[Step]:
        """Yields each attempt at a step, and does the other actions between them."""
        agenda, store, group = self._agenda, self._store, self._group
        if self._spares.is_spare:
            self._spares.sleep_until_admitted()
        else:
            self._check_request(min_ranks)
        self._spares.wake()
        self._replicas.note_members()  # One rank gives the warnings, from the first on.
        with self._running(), self._hooks.running():
            while (action := agenda.next_action(store.step, group.size)) not in _ENDINGS:
                self._replicas.note_members()
                if action is Action.STEP:
                    is_replay = store.step < store.reached and store.step != agenda.unseen_step
                    calls = self._begin_step, self._end_step, self._stop
                    step = Step(self._context, store, *calls, is_replay=is_replay)
                    self._mail.begin_turn()
                    try:
                        yield step
                    except GeneratorExit:
                        if step.committed or not step._is_entered:  # Or its error says enough.
                            self._warn_of_unsaved_steps()
                            store.loops += 1
                        raise
                    step._check_entered()
                    if store.step == step.number:
                        self._mail.undo_turn(is_over=True)
                    elif not is_replay:
                        agenda.unseen_step = None if step.committed else step.number
                else:
                    self._do_between_steps(action)
        if agenda.is_terminating:
            raise SystemExit(128 + signal.SIGTERM)
        if action is Action.PAUSE and self._points:
            self._points.vault.pause()
        store.loops += agenda.terms.steps != 0  # One of no steps only loads or deals.

    def _find_hooks(self) -> hooks.LoopHooks:
        adapter = hooks.TORCH.if_in_use()
        return adapter.for_loop(self._context, self._store) if adapter else _NO_HOOKS

    def _begin_step(self) -> None:
        self._span = tracing.step(self._store.step, self._store.step < self._store.reached)
        self._transactions.begin(self._store.step, is_in_turn=True)
        self._replicas.begin_step()
        self._store.mark()
        self._hooks.begin_step()
        probes.reach(probes.Point.STEP, self._group.calls)

    def _stop(self, is_final: bool) -> None:
        self._stop_at = min(self._stop_at, self._store.step)
        if is_final:
            self._final_at = min(self._final_at, self._store.step)

    def _end_step(self, error: BaseException | None, save_names: frozenset[str]) -> bool:
        """Concludes a step, and says whether the named saves that are due have been made."""
        store, points, number = self._store, self._points, self._store.step
        if error is None:
            try:
                self._transactions.sync()
                self._hooks.check_step()
                store.freeze()
                store.check_blocks(self._context)
            except Exception as late:
                error = late
        elif isinstance(error, ValueError) and "read-only" in str(error):
            error.add_note(
                "The arrays of a State are read-only, so that a step can be undone. Write "
                "`state.x = state.x - y` in place of `state.x -= y`."
            )

        def commit() -> None:
            store.step += 1
            self._agenda.reach(store.step)
            if points:
                points.progress.note(store.step)

        try:
            outcome = self._outcome(number >= self._stop_at, bool(points and points.is_due()))
            if outcome.wants_to_stop or save_names:
                outcome = outcome._replace(is_final=number >= self._final_at, save_names=save_names)
            self._transactions.conclude(f"step {number}", outcome, error, commit)
        finally:
            self._span.end(store.step == number)
            if store.step == number:
                self._mail.undo_turn(is_over=False)
                if self._hooks is _NO_HOOKS:  # The step itself may have imported torch.
                    self._hooks = self._find_hooks()
                with self._hooks.undoing():
                    store.roll_back()
            self._mail.end_block()
            store.unmark()
        if store.step == self._agenda.final_step:
            store.final_loops = store.loops + 1
        # Here and not at the next step, so that a `break` or an error after the block loses none.
        while self._agenda.named_saves and self._agenda.name_to_save():
            if any(field.has_lost_blocks(self._context) for field in store.blocks.values()):
                return False  # The loop will go back, and come here again.
            self._save_by_name(is_in_turn=True)
            self._mail.refuse_lost()
        return True

    def _warn_of_unsaved_steps(self) -> None:
        """Warns in place of a save, which needs ranks that may not have left the loop."""
        store, saved = self._store, self._agenda.saved_step
        if store.checkpoints and store.step != saved:
            store.notices.warn(
                "left",
                f"the loop was left after {store.step} steps, and only {saved} are saved. Unlike "
                "`break`, step.stop() ends it with a save.",
            )

    def _check_request(self, min_ranks: int | None) -> None:
        size = self._group.size
        if self._group.step is not None:
            raise FailedPreconditionError("steps cannot be nested: this device is in a step")
        if min_ranks and min_ranks > size:
            raise FailedPreconditionError(f"min_ranks is {min_ranks}, but the device has {size}")
        is_helpless = not self._transactions.can_survive and not launch.restarts()
        if min_ranks and min_ranks < size and is_helpless and self._group.rank == 0:
            logging.getLogger("paradev").warning(
                "paradev: min_ranks=%d asks to survive the loss of a rank, but this job ends with "
                "its first. Run `paradev run -n %d SCRIPT` on Open MPI 5, or on any MPI give the "
                "State a checkpoint and run `paradev run -n %d --restarts 3 SCRIPT`.",
                *(min_ranks, size, size),
            )

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Holds SIGTERM until a step's end, and tells the supervisor that losses are borne."""

        def on_sigterm(number: int, frame: object) -> None:
            self._got_sigterm = True

        def hand_back_sigterm(handler: Callable[..., object] | int) -> None:
            # A scheduler's signal and the supervisor's both arrive. The second must not cut short
            # the exit that the first has begun.
            if not (self._agenda.is_terminating and handler is signal.SIG_DFL):
                signal.signal(signal.SIGTERM, handler)
            if self._got_sigterm and not self._agenda.is_terminating:
                signal.raise_signal(signal.SIGTERM)

        def wind_up(kind: type | None, *_: object) -> None:
            self._spares.waiting = []  # They wait in this loop, so they cannot join another.
            self._mail.end_loop()
            for field in self._store.blocks.values():
                field.recover = None
            if self._points:
                self._points.close(has_finished=kind is None)
            self._replicas.close(is_quiet=kind not in (None, GeneratorExit))

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGTERM, on_sigterm)
                stack.callback(hand_back_sigterm, before or signal.SIG_DFL)
            if self._transactions.can_survive:
                stack.enter_context(launch.resilient())
            stack.push(wind_up)
            yield

    def _do_between_steps(self, action: Action) -> None:
        if action is Action.COPY:
            with self._hooks.copying():
                self._attempt("copying the state", lambda: self._replicas.copy(self._mail))
        elif action is Action.ADMIT:
            self._attempt("admitting a spare", self._await_spares)
        elif action is Action.COUNT_MAIL:
            self._attempt("counting the messages under way", lambda: _do_nothing)
        elif action is Action.SAFE_POINT:
            with tracing.safe_point(self._store.step):
                self._attempt("taking a safe point", self._take_safe_point)
        elif action is Action.SAVE_BY_NAME:
            self._save_by_name(is_in_turn=False)
        elif action is Action.GIVE_UP:
            raise UnavailableError(
                f"after {self._store.step} steps only {self._group.size} of the ranks are left, "
                f"and min_ranks is {self._agenda.terms.min_ranks}"
            )
        else:
            self._attempt("checking and saving the state", lambda: self._save(action))

    def _take_safe_point(self) -> Commit:
        assert self._points
        self._hooks.check_save()
        return self._points.take(lambda: self._replicas.contents(self._mail))

    def _save(self, action: Action) -> Commit:
        if self._store.checkpoints:
            self._hooks.check_save()
        return self._replicas.compare_and_save(must_be_durable=action is Action.SAVE_DURABLY)

    def _save_by_name(self, *, is_in_turn: bool) -> None:
        name = self._agenda.name_to_save()
        assert name

        def save() -> Commit:
            self._hooks.check_save()
            return self._replicas.save_by_name(name)

        self._attempt(f"saving the state as {name!r}", save, is_in_turn=is_in_turn)

    def _await_spares(self) -> Commit:
        group, spares = self._group, self._spares
        seconds = group.timeout if group.size < self._agenda.terms.min_ranks else _SPARE_SECONDS
        # Well within the deadline, since peers may have seen the spare already.
        spares.wait_for(spares.full_size - group.size, min(seconds, group.timeout / 2))

        def commit() -> None:
            self._agenda.has_vacancy = False

        return commit

    def _attempt(self, label: str, work: Callable[[], Commit], *, is_in_turn: bool = False) -> None:
        self._transactions.begin(None, is_in_turn=is_in_turn)
        try:
            commit = work()
        except Exception as error:
            self._transactions.conclude(label, self._outcome(), error, _do_nothing)
        else:
            self._transactions.conclude(label, self._outcome(), None, commit)

    def _outcome(self, wants_to_stop: bool = False, wants_safe_point: bool = False) -> Outcome:
        error = self._replicas.write_error()
        wants_pause = self._points is not None and self._points.vault.wants_pause
        return Outcome(wants_to_stop, self._got_sigterm, error, wants_pause, wants_safe_point)


def _do_nothing() -> None:
    pass
