"""Runs a job under a deadline, and says what went wrong on which rank.

A rank fails by its verdict, or by leaving none. One that a fault was meant to take out is excused,
and so is a spare that never joined. The last attempt counts, but no restart hides an assertion.
"""

import faulthandler
import json
import math
import numbers
import os
import re
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from paradev.launcher.faults import Fault, kills, resolve, stalls_for_ever
from paradev.launcher.interrupts import Interrupts
from paradev.launcher.launch import launch
from paradev.launcher.output import Transcript
from paradev.launcher.policy import signal_name
from paradev.launcher.spec import JobSpec, RankOutcome
from paradev.status import name_ranks

_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.02
_STACK_SECONDS = 5.0
_RUNNER_FRAME = re.compile(r"/(_pytest|pluggy|pytest)/|<frozen runpy>|helpers/bootstrap\.py")
_SHOW_STACK = signal.SIGUSR2


class Terms(NamedTuple):
    """The job that a trial is, with the arguments of the mark `ranks`."""

    n: int
    faults: Sequence[Fault | str] = ()
    timeout: float = 60
    spares: int = 0
    restarts: int = 0

    def check(self) -> None:
        counts = {"ranks": (self.n, 1), "spares": (self.spares, 0), "restarts": (self.restarts, 0)}
        for noun, (count, least) in counts.items():
            if not isinstance(count, numbers.Integral) or count < least:
                raise ValueError(
                    f"the number of {noun} must be a whole number, {least} or more, not {count!r}"
                )
        if not isinstance(self.timeout, numbers.Real) or not 0 < self.timeout < math.inf:
            raise ValueError(
                f"timeout must be a finite number of seconds above 0, not {self.timeout!r}"
            )
        resolve(self.faults, self.n + self.spares)


@dataclass
class Verdict:
    """What one rank has to say of its part in a trial."""

    is_final: bool = False
    outcome: str = "passed"
    """Or failed, skipped or xfailed."""
    text: str = ""
    """The traceback, or the reason."""
    blames: list[int] = field(default_factory=list)
    """The ranks whose departure caused this failure, if that is all it is."""
    has_failed_check: bool = False
    """Whether an assertion failed, which is the test's own finding and no cause for a restart."""
    counts: dict[str, int] = field(default_factory=dict)
    """In a sweep, how often the rank came to each moment at which a fault can fire."""
    digest: str = ""
    shown: str = ""
    """In a sweep, the hash of the function's result, and the start of its repr."""


class RankFiles:
    """Holds one rank's verdict and stack in the trial's folder. Files outlast a killed rank."""

    def __init__(self, folder: Path, attempt: int, rank: int) -> None:
        self.rank = rank
        self._verdict = folder / f"{attempt}-{rank}.json"
        self._stack = self._verdict.with_suffix(".stack")

    @staticmethod
    def latest_attempt(folder: Path) -> int:
        return max((int(file.name.split("-")[0]) for file in folder.glob("*.stack")), default=0)

    @classmethod
    def take(cls, folder: Path) -> "RankFiles":
        """Gives the calling rank's own, and lets the rank be asked for its stack."""
        files = cls(folder, int(os.environ["PARADEV_ATTEMPT"]), int(os.environ["PARADEV_MEMBER"]))
        faulthandler.register(_SHOW_STACK, os.open(files._stack, os.O_WRONLY | os.O_CREAT, 0o600))
        return files

    def write(self, verdict: Verdict) -> None:
        draft = self._verdict.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(verdict)))
        draft.replace(self._verdict)

    def read(self) -> Verdict:
        is_written = self._verdict.exists()
        return Verdict(**json.loads(self._verdict.read_text())) if is_written else Verdict()

    def stack(self) -> str:
        return self._stack.read_text(errors="replace") if self._stack.exists() else ""


@dataclass(frozen=True)
class TrialResult:
    verdicts: dict[int, Verdict]
    """Of every rank that is not excused."""
    unfired: tuple[Fault, ...]
    output: str
    idle_spares: dict[int, Verdict] = field(default_factory=dict)
    """Those that never joined. Their failures fail nothing, but may explain others."""

    def describe_failures(self) -> str:
        """Describes each failure, if any, with causes before what followed from them."""
        if not self.verdicts:
            return "the faults left no rank alive, so none could pass"
        alike: dict[str, list[int]] = {}
        for rank, verdict in sorted(self.verdicts.items(), key=lambda item: bool(item[1].blames)):
            if verdict.outcome == "failed":
                alike.setdefault(verdict.text, []).append(rank)
        parts = [f"{name_ranks(ranks)} {text}" for text, ranks in alike.items()]
        for rank, verdict in self.idle_spares.items():
            if parts and verdict.outcome == "failed":
                parts.append(f"spare {rank}, which ran alone as a device of one, {verdict.text}")
        return "\n\n".join(parts)

    def describe_unfired(self) -> str:
        return "\n".join(f"the fault {fault} never fired" for fault in self.unfired)


def run_trial(program: list[str], folder: Path, terms: Terms) -> TrialResult:
    """Runs `program`, each rank of which must leave a final verdict in `folder`."""
    # Survivors of a planned death have all of the trial's time, unless a restart needs some.
    is_patient = terms.faults and not terms.restarts
    grace = terms.timeout + 2 * _STACK_SECONDS if is_patient else _GRACE_SECONDS
    spec = JobSpec(
        program,
        int(terms.n),
        grace,
        restarts=int(terms.restarts),
        spares=int(terms.spares),
        faults=terms.faults,
    )
    transcript = _Transcript()
    with Interrupts() as interrupts:
        watchdog = _Watchdog(folder, terms, interrupts)
        watcher = threading.Thread(target=watchdog.watch, name="paradev-trial")
        watcher.start()
        try:
            result = launch(spec, transcript, interrupts, watchdog.note_fault)
        finally:
            watchdog.is_over.set()
            watcher.join()
    watchdog.attempt = result.attempt
    idle = {end.rank: watchdog.files(end.rank).read() for end in result.ranks if end.in_reserve}
    verdicts = watchdog.earlier_checks() or {
        end.rank: verdict
        for end in result.ranks
        if not end.in_reserve and (verdict := watchdog.judge(end))
    }
    return TrialResult(verdicts, result.unfired, transcript.text(), idle)


class _Watchdog:
    """Ends a trial that is late, or held up only by a planned hang, and then judges its ranks.

    `watch` runs on a thread of its own, while the supervisor's calls `note_fault`. The ranks are
    judged after that thread has ended.
    """

    def __init__(self, folder: Path, terms: Terms, interrupts: Interrupts) -> None:
        self._folder, self._terms, self._interrupts = folder, terms, interrupts
        self._timeout, self._members = terms.timeout, range(terms.n + terms.spares)
        self.attempt = 0
        self._faults: list[tuple[int, Fault]] = []
        """Those that have fired, each with its attempt."""
        self.is_over = threading.Event()
        self._late: dict[int, Verdict] = {}

    def files(self, rank: int) -> RankFiles:
        return RankFiles(self._folder, self.attempt, rank)

    def note_fault(self, fault: Fault) -> None:
        self._faults.append((RankFiles.latest_attempt(self._folder), fault))

    def watch(self) -> None:
        deadline, spares_are_due = time.monotonic() + self._timeout, math.inf
        while not self.is_over.wait(_POLL_SECONDS):
            now, self.attempt = time.monotonic(), RankFiles.latest_attempt(self._folder)
            if self._is_held_up():
                # A spare that has joined ends with the ranks, and one that is asleep never does.
                spares_are_due = min(spares_are_due, now + _GRACE_SECONDS)
                if now >= spares_are_due or all(v.is_final for v in self._survivors().values()):
                    self._interrupts.send(signal.SIGKILL)
                    return
            if now >= deadline:
                self._end_late_trial()
                return

    def earlier_checks(self) -> dict[int, Verdict]:
        """Gives the first assertions that failed before a restart."""
        for attempt in range(self.attempt):
            found = {r: RankFiles(self._folder, attempt, r).read() for r in self._members}
            failed = {rank: verdict for rank, verdict in found.items() if verdict.has_failed_check}
            if failed.keys() & range(self._terms.n):
                for verdict in failed.values():
                    verdict.text += f"\nThat was before restart {attempt + 1}, and still counts."
                return failed
        return {}

    def judge(self, end: RankOutcome) -> Verdict | None:
        """Gives a rank's final verdict, or None if the rank is excused."""
        files = self.files(end.rank)
        verdict = self._late.get(end.rank) or files.read()
        was_evicted = end.lost and any(fault.rank == end.rank for fault in self._fired())
        if end.rank in self._victims() or was_evicted:
            return verdict if verdict.outcome == "failed" and not was_evicted else None
        was_ended = end.ended_by_supervisor or self._interrupts.last is not None
        has_overrun = end.rank in self._late and (bool(files.stack()) or not self._has_died(end))
        if has_overrun and not verdict.is_final:
            frames = (line for line in files.stack().splitlines() if not _RUNNER_FRAME.search(line))
            problem = "\n".join([f"was still running after {self._timeout:g} s", *frames])
        elif verdict.is_final and (was_ended or end.status in (0, 1)):
            is_stuck = has_overrun and not self._unfinished_in_time() and files.stack()
            if not is_stuck:
                return verdict
            problem = f"finished, but had not exited after {self._timeout:g} s\n{files.stack()}"
        elif end.ended_by_supervisor:
            problem = "was ended before it finished, after another rank failed or evicted it"
        elif end.traceback:
            problem = f"failed:\n{end.traceback}"
        elif end.status is not None and end.status < 0:
            problem = f"died of {signal_name(-end.status)}"
        else:
            problem = f"exited with code {end.status} before it finished"
        earlier = f"{verdict.text}\nand then " if verdict.outcome == "failed" else ""
        return Verdict(True, "failed", earlier + problem)

    def _fired(self) -> list[Fault]:
        return [fault for attempt, fault in self._faults if attempt == self.attempt]

    def _victims(self) -> set[int]:
        return {fault.rank for fault in self._fired() if kills(fault) or stalls_for_ever(fault)}

    def _survivors(self) -> dict[int, Verdict]:
        return {rank: self.files(rank).read() for rank in {*self._members} - self._victims()}

    def _is_held_up(self) -> bool:
        """Whether the ranks are done but for a planned hang, and no restart is to come."""
        if not any(map(stalls_for_ever, self._fired())):
            return False
        found = self._survivors()
        deciders = [v for rank, v in found.items() if rank < self._terms.n] or [*found.values()]
        has_failed = any(verdict.outcome == "failed" for verdict in deciders)
        will_restart = has_failed and self.attempt < self._terms.restarts
        return all(verdict.is_final for verdict in deciders) and not will_restart

    def _unfinished_in_time(self) -> bool:
        ranks = {*range(self._terms.n)} - self._victims()
        return any(not v.is_final for rank, v in self._late.items() if rank in ranks)

    @staticmethod
    def _has_died(end: RankOutcome) -> bool:
        """Tells whether it died of itself, and not of the signals that end a late trial."""
        return end.status not in (None, -_SHOW_STACK) and not end.ended_by_supervisor

    def _end_late_trial(self) -> None:
        self._late = {rank: self.files(rank).read() for rank in self._members}
        self._interrupts.send(_SHOW_STACK)
        self.is_over.wait(_STACK_SECONDS)
        self._interrupts.send(signal.SIGINT)  # A second interrupt kills every rank.


class _Transcript(Transcript):
    def traceback(self, ranks: Sequence[int], text: str) -> None:
        """Leaves it out, since it is in the rank's outcome."""

    def notice(self, message: str) -> None:
        if not message.startswith(("sent ", "killing ")):  # The watchdog's own doing.
            super().notice(message)
