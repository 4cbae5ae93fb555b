"""Decides which ranks to signal, when, and what a job's exit code is. It does no I/O."""

import math
import signal
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import takewhile

from paradev.launcher.spec import RankOutcome

SECONDS_BEFORE_KILL = 1.0
FINALIZE_SECONDS = 1.0
STATUS_SECONDS = 5.0
PATIENCE_SECONDS = 5.0
"""The least time for which a rank may seem to hold up the others, however short the grace."""
START_SECONDS = 120.0
OPENING_SECONDS = 1800.0
"""As a device's default timeout, for a script that starts MPI itself."""
LONGEST_FINALIZE_SECONDS = 30.0
# A rank gets these for what another has done, and may report one before the culprit reports.
_PEERS_ERRORS = ("AbortedError", "DeadlineExceededError", "UnavailableError", "UnknownError")


@dataclass
class _Rank:
    """Holds what the policy knows of one rank or spare."""

    alive: bool = True
    """Until its status is known, which is a moment after its process has gone."""
    status_due: float = math.inf
    status: int | None = None
    failure_code: int = 0
    traceback: str = ""
    error: str = ""
    """The name of its uncaught exception's type."""
    resilient: bool = False
    """It expects to go on after losing a peer, so a failure starts no grace period."""
    starting: bool = False
    """Inside MPI's own start-up."""
    opening: bool = False
    """It has begun to open its first device, and not succeeded."""
    opening_seconds: float = OPENING_SECONDS
    opened: bool = False
    finished: bool = False
    """Its script has succeeded, and it only waits for its peers."""
    frozen: bool = False
    finalizing: bool = False
    reached_finalize: bool = False
    lost: bool = False
    """The survivors have carried on without it."""
    condemned: bool = False
    """The policy has signalled it to end."""
    out_of_reach: bool = False
    """Its host was lost. It may yet be running, so its peers wait until their own deadline."""
    in_reserve: bool = False
    """A spare that has not been admitted."""

    @property
    def fails_job(self) -> bool:
        return bool(self.failure_code) and not self.lost and not self.in_reserve

    @property
    def can_recover(self) -> bool:
        return self.resilient and not self.failure_code and not self.in_reserve

    @property
    def is_done(self) -> bool:
        return self.finished or self.reached_finalize

    @property
    def is_member(self) -> bool:
        return not self.lost and not self.in_reserve


class Policy:
    """The state machine of one attempt. It has no clock and no lock, and one thread calls it.

    The supervisor reports what happens, and after each batch of events sends the signals that
    `advance` returns. A job is *running* until a failure or an interrupt starts the *grace* period.
    When that runs out the job is *ending*: the remaining ranks get TERM, and soon KILL.

    Each rule that `advance` runs is a condition with a timer, and acts once the condition has held
    for that long without a break. These hold throughout:

    - The exit code is that of the first rank to depart whose failure counts. Departures are noted
      as the processes go, since a cause's status may arrive after the errors that it caused.
    - A failure does not count if the survivors recovered from it, if the rank was a spare in
      reserve, or if the policy had condemned the rank before.
    - A condemned rank gets KILL, and is given up if even that does not end it. So a job that is
      ending finishes, whatever its ranks do.
    """

    def __init__(
        self, size: int, grace: float, announce: Callable[[str, list[int]], None], spares: int = 0
    ) -> None:
        """`announce(message, ranks)` gets messages in which `{}` stands for the ranks."""
        self._ranks = [_Rank(in_reserve=rank >= size) for rank in range(size + spares)]
        self._grace, self._patience = grace, max(grace, PATIENCE_SECONDS)
        self._announce = announce
        self._departures: list[int] = []
        self._signals: list[tuple[int, int]] = []
        self._notices: list[str] = []
        self._gone: set[int] = set()
        self._passed_on: set[int] = set()
        self._unhandled: set[int] = set()
        self._timers: dict[str, float] = {}
        self._now = 0.0
        self._abort_code: int | None = None
        self._dropped_spares: list[int] = []
        self.interrupted_by: int | None = None
        self.has_paused = False
        """The ranks have stopped at a safe point, so a relaunch follows however they end."""

    @property
    def deadline(self) -> float:
        """When `advance` must be called even if nothing happens."""
        statuses = (state.status_due for state in self._ranks)
        return min([*self._timers.values(), *statuses])

    @property
    def finished(self) -> bool:
        return not any(state.alive for state in self._ranks)

    @property
    def is_ending(self) -> bool:
        """Whether the ranks have paused, been interrupted, or met a failure that ends the job."""
        return self.has_paused or self._must_stop(list(self._running()))

    def vanished(self, rank: int, now: float) -> None:
        """Notes that the process has gone. Its peers may fail before its status arrives."""
        self._note_departure(rank)
        self._gone.add(rank)
        if self._ranks[rank].alive:
            self._ranks[rank].status_due = now + STATUS_SECONDS

    def failed(self, rank: int, code: int, traceback: str, error: str = "") -> None:
        """Notes that the script has failed, though its process may linger."""
        state = self._ranks[rank]
        state.traceback, state.error = traceback, error
        if not state.condemned:
            self._note_departure(rank)
            state.failure_code = code
            if not traceback:
                self._announce(f"{{}} exited with code {code}", [rank])

    def ended(self, rank: int, status: int | None, out_of_memory: str | None = None) -> None:
        state = self._ranks[rank]
        if not state.alive:
            return
        state.alive, state.status, state.status_due = False, status, math.inf
        self._note_departure(rank)
        if status == 0 or state.condemned:
            return
        if status is None:
            code, message = 1, "ended without a status"
        elif status < 0:
            code, message = 128 - status, f"died of {signal_name(-status)}"
            if out_of_memory:
                message += f", probably for lack of memory, which has run out in {out_of_memory}"
        else:
            code, message = status, f"exited with code {status}"
        if code != state.failure_code or status is None:
            self._announce(f"{{}} {message}", [rank])
        state.failure_code = state.failure_code or code

    def out_of_reach(self, ranks: list[int], host: str, will_relaunch: bool = False) -> None:
        """With a relaunch to come, the grace period would only be spent waiting for the lost."""
        ranks = [rank for rank in ranks if self._ranks[rank].alive]
        self._announce(f"{{}} went with {host}", ranks)
        for rank in ranks:
            state = self._ranks[rank]
            state.alive, state.status_due, state.out_of_reach = False, math.inf, True
            state.failure_code = state.failure_code or int(not state.condemned)
            self._note_departure(rank)
            self._notices.append(f"absent {rank}")
        is_needed = any(self._ranks[r].fails_job and not self._ranks[r].is_done for r in ranks)
        if will_relaunch and is_needed and self.interrupted_by is None:
            self._condemn(self._present(), signal.SIGKILL)

    def paused(self, rank: int) -> None:
        self.has_paused |= not self._ranks[rank].lost

    def never_arrived(self, spares: list[int]) -> None:
        self._announce("the launcher did not start spare {}", spares)
        self._dropped_spares = spares

    def aborted(self, rank: int, code: int) -> None:
        if self._abort_code is None:
            self._abort_code = (code % 256 or 1) if code else 0
            self._announce(f"{{}} called MPI_Abort with code {code}", [rank])
            self._ranks[rank].failure_code = self._abort_code
            self._condemn(self._present(), signal.SIGKILL)

    def recovered(self, reporter: int, lost: Iterable[int]) -> None:
        # An evicted rank that wakes has no say.
        if self._ranks[reporter].lost or self._abort_code is not None:
            return
        newly_lost = [rank for rank in lost if rank != reporter and not self._ranks[rank].lost]
        for rank in newly_lost:
            self._ranks[rank].lost = True
        if newly_lost:
            self._announce("the job carries on without {}", newly_lost)

    def admitted(self, rank: int) -> None:
        if self._ranks[rank].in_reserve:
            self._ranks[rank].in_reserve = False
            self._announce("spare {} joined the job", [rank])

    def set_resilient(self, rank: int, on: bool) -> None:
        self._ranks[rank].resilient = on

    def set_starting(self, rank: int, on: bool) -> None:
        self._ranks[rank].starting = on

    def opening(self, rank: int, seconds: float) -> None:
        self._ranks[rank].opening, self._ranks[rank].opening_seconds = True, seconds

    def opened(self, rank: int) -> None:
        self._ranks[rank].opening, self._ranks[rank].opened = False, True

    def script_finished(self, rank: int) -> None:
        self._ranks[rank].finished = True

    def set_frozen(self, rank: int, on: bool) -> None:
        self._ranks[rank].frozen = on

    def set_finalizing(self, rank: int, on: bool) -> None:
        self._ranks[rank].finalizing = on
        self._ranks[rank].reached_finalize = True

    def interrupt(self, number: int) -> None:
        if self.interrupted_by is None:
            self.interrupted_by = number
            self._signals += [(rank, number) for rank in self._present()]
            self._announce(
                f"sent {signal_name(number)} to {{}}; waiting up to {self._grace:g} s "
                "(Ctrl-C ends the job now)",
                self._present(),
            )
        elif number == signal.SIGINT:  # TERM often comes twice, to a process and to its group.
            self._announce("killing {}", self._present())
            self._condemn(self._present(), signal.SIGKILL)

    def pass_on(self, number: int) -> None:
        """Forwards a signal whose meaning is the script's. A spare's has not got that far."""
        self._passed_on.add(number)
        self._signals += [(r, number) for r in self._present() if not self._ranks[r].in_reserve]

    def unhandled(self, rank: int, number: int) -> None:
        """Notes that a rank has no handler for a signal, which may not have reached us yet."""
        if not self._ranks[rank].in_reserve:
            self._unhandled.add(number)

    @property
    def has_passed_on_in_vain(self) -> bool:
        """Whether the script has no handler for such a signal, which then counts as TERM."""
        return bool(self._passed_on & self._unhandled)

    def resumed(self) -> None:
        """Notes that a controller has caught Ctrl-C, so that the next one is a first again."""
        if self.interrupted_by == signal.SIGINT:
            self.interrupted_by = None

    def advance(self, now: float) -> list[tuple[int, int]]:
        """Runs the timers. Returns the signals to send, as (rank, signal)."""
        for rank, state in enumerate(self._ranks):
            if now >= state.status_due:
                self.ended(rank, None)
        self._now = now
        self._time_start()
        self._time_exit()
        self._time_grace()
        signals, self._signals = self._signals, []
        return signals

    def take_notices(self) -> list[str]:
        """Gives the lines that every rank must be told. See `transport/notices.py`."""
        dead = [f"dead {rank}" for rank in sorted(self._gone) if not self._ranks[rank].is_done]
        notices, self._notices = [*dead, *self._notices], []
        self._gone.clear()
        return notices

    def spares_in_the_way(self) -> list[int]:
        """Gives the spares that were lost before the first device opened, if that waits for them.

        MPI starts on all processes or on none, so the job must be launched again without them.
        """
        if self._dropped_spares or self.interrupted_by or self._abort_code is not None:
            return self._dropped_spares
        members = [state for state in self._ranks if state.is_member]
        if any(s.failure_code and not (s.opening and s.traceback) for s in members):
            return []
        if not any(state.starting or state.opening for state in members):
            return []
        gave_up = all(s.opening for s in members) and any(s.failure_code for s in members)

        shared_errors = {*_PEERS_ERRORS, *(state.error for state in members)}
        before_members = list(takewhile(lambda r: not self._ranks[r].is_member, self._departures))

        def is_lost(rank: int) -> bool:
            spare = self._ranks[rank]
            if spare.condemned:
                return False
            if spare.opening and spare.traceback:  # It may only have the error that members have.
                return rank in before_members and spare.error not in shared_errors
            is_late = gave_up and not spare.opening
            return not spare.alive or spare.frozen or bool(spare.failure_code) or is_late

        spares = (r for r, state in enumerate(self._ranks) if state.in_reserve and not state.opened)
        return [rank for rank in spares if is_lost(rank)]

    def exit_code(self, launcher_code: int) -> int:
        if self._abort_code or self._dropped_spares:
            return self._abort_code or 1
        for state in (self._ranks[rank] for rank in self._departures):
            if state.fails_job:
                # Only a launcher that has killed the ranks knows why.
                unexplained = state.status is None and not state.traceback
                return (unexplained and launcher_code) or state.failure_code
        cut_short = any(s.condemned and not s.lost and not s.in_reserve for s in self._ranks)
        return 128 + self.interrupted_by if self.interrupted_by and cut_short else 0

    def outcomes(self) -> tuple[RankOutcome, ...]:
        return tuple(
            RankOutcome(
                rank, s.status, s.traceback, bool(s.failure_code), s.lost, s.condemned, s.in_reserve
            )
            for rank, s in enumerate(self._ranks)
        )

    def _present(self) -> list[int]:
        return [r for r, s in enumerate(self._ranks) if s.alive and s.status_due == math.inf]

    def _note_departure(self, rank: int) -> None:
        if rank not in self._departures:
            self._departures.append(rank)

    def _running(self) -> dict[int, _Rank]:
        return {r: self._ranks[r] for r in self._present() if not self._ranks[r].condemned}

    def _has_lasted(self, timer: str, holds: object, seconds: float) -> bool:
        if not holds:
            self._timers.pop(timer, None)
        elif self._now >= self._timers.setdefault(timer, self._now + seconds):
            del self._timers[timer]
            return True
        return False

    def _time_start(self) -> None:
        """Bounds MPI's start, which needs all ranks and has no deadline of its own."""
        running = self._running()
        waiting = [rank for rank, state in running.items() if state.starting and not state.frozen]
        spares = self.spares_in_the_way() if running else []
        has_failed = any(state.fails_job for state in self._ranks)
        if self._has_lasted("spares", spares, PATIENCE_SECONDS) or (spares and has_failed):
            self._announce("spare {} did not get through the start", spares)
            self._dropped_spares = spares
            self._condemn(self._present(), signal.SIGKILL)
        if spares or has_failed:
            waiting = []

        gone = [rank for rank, state in enumerate(self._ranks) if not state.alive]
        if self._has_lasted("deserted start", waiting and gone, self._patience):
            self._fail(gone, "{} left without starting MPI, which every rank must start", waiting)
        frozen = [rank for rank, state in running.items() if state.frozen]
        if self._has_lasted("frozen start", waiting and frozen, self._patience):
            self._fail(frozen, "{} stayed stopped while the others were starting MPI", running)
        seconds = max([START_SECONDS, *(running[rank].opening_seconds for rank in waiting)])
        if self._has_lasted("start", waiting, seconds):
            late = [rank for rank in running if rank not in waiting] or waiting
            if all(running[rank].in_reserve for rank in late):
                for rank in late:
                    self.set_frozen(rank, True)
            else:
                self._fail(late, f"{{}} did not start MPI within {seconds:g} s", running)

    def _time_exit(self) -> None:
        """Bounds the ranks' wait for each other at their end, which one may never reach."""
        running = self._running()
        members = {rank: state for rank, state in running.items() if state.is_member}
        is_over = running and all(state.is_done for state in members.values())
        if self._has_lasted("over", is_over, self._patience):
            spares = [rank for rank, state in running.items() if state.in_reserve]
            self._announce("ending spare {}, which the job no longer needs", spares)
            self._condemn(spares, signal.SIGKILL)
            # Members are freed and not killed, since exit handlers and open files are left.
            self._signals += [(r, signal.SIGCONT) for r, state in members.items() if state.frozen]
            self._notices += [f"absent {rank}" for rank in range(len(self._ranks))]

        frozen = [rank for rank, state in members.items() if state.frozen and not state.is_done]
        others = [s for rank, s in enumerate(self._ranks) if s.is_member and rank not in frozen]
        are_left_alone = others and all(not state.alive or state.finalizing for state in others)
        if self._has_lasted("frozen exit", frozen and are_left_alone, self._patience):
            self._fail(frozen, "{} stayed frozen after the others had finished", frozen)

        all_finalize = running and all(state.finalizing for state in running.values())
        # MPI_Finalize can wait for ever for a rank that left without calling it.
        deserted = any(not state.alive and not state.reached_finalize for state in self._ranks)
        is_stranded = self._has_lasted("stranded", all_finalize and deserted, FINALIZE_SECONDS)
        longest = self._patience + LONGEST_FINALIZE_SECONDS
        if self._has_lasted("finalize", all_finalize, longest) or is_stranded:
            self._condemn(running, signal.SIGTERM)

    def _time_grace(self) -> None:
        """Ends the ranks that remain after the grace period: by TERM, and then by KILL."""
        running = list(self._running())
        if self._has_lasted("grace", running and self._must_stop(running), self._grace):
            self._announce(f"ending {{}} after the grace period of {self._grace:g} s", running)
            if self.interrupted_by is None and any(self._ranks[r].opened for r in running):
                failed = [rank for rank, state in enumerate(self._ranks) if state.fails_job]
                self._announce("to carry on without {}, call device.shrink()", failed)
            self._condemn(running, signal.SIGTERM)
        if self._has_lasted("pause", running and self.has_paused, self._patience):
            self._announce("ending {}, which did not stop for the resize", running)
            self._condemn(running, signal.SIGTERM)
        condemned = [rank for rank in self._present() if self._ranks[rank].condemned]
        if self._has_lasted("kill", condemned, SECONDS_BEFORE_KILL):
            self._condemn(condemned, signal.SIGKILL)
            for rank in condemned:  # One that is stuck in the kernel does not even die of that.
                self._ranks[rank].status_due = self._now + STATUS_SECONDS

    def _fail(self, culprits: list[int], message: str, doomed: Collection[int]) -> None:
        self._announce(message, culprits)
        for rank in culprits:
            state = self._ranks[rank]
            state.failure_code, state.in_reserve = state.failure_code or 1, False
            self._note_departure(rank)
        self._condemn(doomed, signal.SIGKILL)

    def _must_stop(self, running: list[int]) -> bool:
        if self.interrupted_by is not None:
            return True
        # A lost rank may still be printing its traceback, so it gets a grace period of its own.
        if {self._ranks[r].lost for r in running if not self._ranks[r].finalizing} == {True}:
            return True
        if any(state.out_of_reach and state.fails_job for state in self._ranks):
            return True
        if any(self._ranks[rank].can_recover for rank in running):
            return False
        return any(state.fails_job for state in self._ranks)

    def _condemn(self, ranks: Collection[int], number: int) -> None:
        for rank in self._present():
            if rank in ranks:
                self._ranks[rank].condemned = True
                self._signals.append((rank, number))


def signal_name(number: int) -> str:
    names = {member.value: member.name for member in signal.Signals}
    return names.get(number, f"signal {number}")
