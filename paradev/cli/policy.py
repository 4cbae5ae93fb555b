"""Decides which ranks to signal, when, and what a job's exit code is. It does no I/O.

The supervisor reports what happens, and after each batch of news sends the signals that `advance`
returns. A job is *running* until a failure or an interrupt starts the *grace* period. When that
runs out the job is *ending*: the remaining ranks get TERM, and soon KILL.
"""

import math
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from paradev.cli.spec import RankOutcome

SECONDS_BEFORE_KILL = 1.0
FINALIZE_SECONDS = 1.0
STATUS_SECONDS = 5.0
START_SECONDS = 5.0


@dataclass
class _Rank:
    alive: bool = True
    """Until its status is known, which is a moment after its process has gone."""
    status_due: float = math.inf
    status: int | None = None
    failure_code: int = 0
    traceback: str = ""
    resilient: bool = False
    starting: bool = False
    finalizing: bool = False
    reached_finalize: bool = False
    lost: bool = False
    condemned: bool = False
    out_of_reach: bool = False
    """Its host was lost. Nothing tells its peers, who may wait until their own deadline."""
    in_reserve: bool = False
    """A spare that has not been admitted."""

    @property
    def fails_job(self) -> bool:
        return bool(self.failure_code) and not self.lost and not self.in_reserve

    @property
    def can_recover(self) -> bool:
        return self.resilient and not self.failure_code and not self.in_reserve


class Policy:
    def __init__(
        self, size: int, grace: float, announce: Callable[[str, list[int]], None], spares: int = 0
    ) -> None:
        """`announce(message, ranks)` gets messages in which `{}` stands for the ranks."""
        self._ranks = [_Rank(in_reserve=rank >= size) for rank in range(size + spares)]
        self._grace = grace
        self._announce = announce
        self._departures: list[int] = []
        self._signals: list[tuple[int, int]] = []
        self._grace_ends = self._start_ends = self._finalize_ends = self._kill_time = math.inf
        self.interrupted_by: int | None = None

    @property
    def deadline(self) -> float:
        """When `advance` must be called even if nothing happens."""
        statuses = (state.status_due for state in self._ranks)
        return min(
            self._grace_ends, self._start_ends, self._finalize_ends, self._kill_time, *statuses
        )

    @property
    def finished(self) -> bool:
        return not any(state.alive for state in self._ranks)

    def vanished(self, rank: int, now: float) -> None:
        """The process has gone. Its peers may fail of that before its status arrives."""
        self._note_departure(rank)
        if self._ranks[rank].alive:
            self._ranks[rank].status_due = now + STATUS_SECONDS

    def failed(self, rank: int, code: int, traceback: str) -> None:
        """The script has failed, though its process may linger."""
        state = self._ranks[rank]
        state.traceback = traceback
        if not state.condemned:
            self._note_departure(rank)
            state.failure_code = code
            if not traceback:
                self._announce(f"{{}} exited with code {code}", [rank])

    def ended(self, rank: int, status: int | None) -> None:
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
        else:
            code, message = status, f"exited with code {status}"
        if code != state.failure_code or status is None:
            self._announce(f"{{}} {message}", [rank])
        state.failure_code = state.failure_code or code

    def out_of_reach(self, ranks: list[int], host: str) -> None:
        ranks = [rank for rank in ranks if self._ranks[rank].alive]
        self._announce(f"{{}} went with {host}", ranks)
        for rank in ranks:
            state = self._ranks[rank]
            state.alive, state.status_due, state.out_of_reach = False, math.inf, True
            state.failure_code = state.failure_code or int(not state.condemned)
            self._note_departure(rank)

    def recovered(self, reporter: int, lost: Iterable[int]) -> None:
        if self._ranks[reporter].lost:  # An evicted rank that wakes has no say.
            return
        news = [rank for rank in lost if rank != reporter and not self._ranks[rank].lost]
        for rank in news:
            self._ranks[rank].lost = True
        if news:
            self._announce("the job carries on without {}", news)

    def admitted(self, rank: int) -> None:
        if self._ranks[rank].in_reserve:
            self._ranks[rank].in_reserve = False
            self._announce("spare {} joined the job", [rank])

    def set_resilient(self, rank: int, on: bool) -> None:
        self._ranks[rank].resilient = on

    def set_starting(self, rank: int, on: bool) -> None:
        self._ranks[rank].starting = on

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

    def resumed(self) -> None:
        """A controller has caught Ctrl-C and gone on, so the next one is a first again."""
        if self.interrupted_by == signal.SIGINT:
            self.interrupted_by = None

    def advance(self, now: float) -> list[tuple[int, int]]:
        """Runs the timers. Returns the signals to send, as (rank, signal)."""
        for rank, state in enumerate(self._ranks):
            if now >= state.status_due:
                self.ended(rank, None)
        self._time_start(now)
        running = [rank for rank in self._present() if not self._ranks[rank].condemned]
        in_grace = bool(running) and self._must_stop(running)
        stranded = bool(running) and self._wait_in_vain_to_finalize(running)
        self._grace_ends = min(self._grace_ends, now + self._grace) if in_grace else math.inf
        self._finalize_ends = (
            min(self._finalize_ends, now + FINALIZE_SECONDS) if stranded else math.inf
        )
        if now >= self._kill_time:
            self._kill_time = math.inf
            self._condemn(self._present(), signal.SIGKILL)
        elif now >= self.deadline:
            if not stranded:
                self._announce(f"ending {{}} after the grace period of {self._grace:g} s", running)
            self._condemn(running, signal.SIGTERM)
            self._grace_ends = self._finalize_ends = math.inf
            self._kill_time = now + SECONDS_BEFORE_KILL
        signals, self._signals = self._signals, []
        return signals

    def exit_code(self, launcher_code: int) -> int:
        for state in (self._ranks[rank] for rank in self._departures):
            if state.fails_job:
                # After MPI_Abort only the launcher knows the code.
                unexplained = state.status is None and not state.traceback
                return (unexplained and launcher_code) or state.failure_code
        cut_short = any(s.condemned and not s.lost and not s.in_reserve for s in self._ranks)
        return 128 + self.interrupted_by if self.interrupted_by and cut_short else 0

    def outcomes(self) -> tuple[RankOutcome, ...]:
        return tuple(
            RankOutcome(rank, s.status, s.traceback, bool(s.failure_code), s.lost, s.condemned)
            for rank, s in enumerate(self._ranks)
        )

    def _present(self) -> list[int]:
        return [r for r, s in enumerate(self._ranks) if s.alive and s.status_due == math.inf]

    def _note_departure(self, rank: int) -> None:
        if rank not in self._departures:
            self._departures.append(rank)

    def _time_start(self, now: float) -> None:
        """MPI starts on all ranks together, so a start that goes on after one has left is stuck."""
        gone = [rank for rank, state in enumerate(self._ranks) if not state.alive]
        waiting = [
            r for r in self._present() if self._ranks[r].starting and not self._ranks[r].condemned
        ]
        if not gone or not waiting or any(state.fails_job for state in self._ranks):
            self._start_ends = math.inf
            return
        self._start_ends = min(self._start_ends, now + max(self._grace, START_SECONDS))
        if now >= self._start_ends:
            self._start_ends = math.inf
            self._announce("{} left without starting MPI, which every rank must start", gone)
            for state in (self._ranks[rank] for rank in gone):
                state.failure_code, state.in_reserve = state.failure_code or 1, False
            self._condemn(waiting, signal.SIGKILL)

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

    def _wait_in_vain_to_finalize(self, running: list[int]) -> bool:
        """MPI_Finalize can wait for ever for a rank that left without calling it."""
        deserted = any(not state.alive and not state.reached_finalize for state in self._ranks)
        return deserted and all(self._ranks[rank].finalizing for rank in running)

    def _condemn(self, ranks: list[int], number: int) -> None:
        for rank in self._present():
            if rank in ranks:
                self._ranks[rank].condemned = True
                self._signals.append((rank, number))


def signal_name(number: int) -> str:
    names = {member.value: member.name for member in signal.Signals}
    return names.get(number, f"signal {number}")
