"""Runs a job under a deadline, and says what went wrong on which rank.

A rank fails by its verdict, or by leaving none. One that a fault was meant to take out is excused.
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

from paradev.launcher.faults import Fault, kills, stalls_for_ever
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
    collectives: int = 0
    """In a sweep, how many the rank made."""
    digest: str = ""
    shown: str = ""
    """In a sweep, the hash of the function's result, and the start of its repr."""


class RankFiles:
    """Holds one rank's verdict and stack in the trial's folder. Files outlast a killed rank."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.rank = rank
        self._verdict, self._stack = folder / f"{rank}.json", folder / f"{rank}.stack"

    @classmethod
    def take(cls, folder: Path) -> "RankFiles":
        """Gives the calling rank's own, and lets the rank be asked for its stack."""
        files = cls(folder, int(os.environ["PARADEV_MEMBER"]))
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

    def describe_failures(self) -> str:
        """Describes each failure, if any, with causes before what followed from them."""
        if not self.verdicts:
            return "the faults left no rank alive, so none could pass"
        alike: dict[str, list[int]] = {}
        for rank, verdict in sorted(self.verdicts.items(), key=lambda item: bool(item[1].blames)):
            if verdict.outcome == "failed":
                alike.setdefault(verdict.text, []).append(rank)
        return "\n\n".join(f"{name_ranks(ranks)} {text}" for text, ranks in alike.items())

    def describe_unfired(self) -> str:
        return "\n".join(f"the fault {fault} never fired" for fault in self.unfired)


def check_limits(ranks: object, timeout: object) -> None:
    if not isinstance(ranks, numbers.Integral) or int(ranks) < 1:
        raise ValueError(f"the number of ranks must be a whole number, 1 or more, not {ranks!r}")
    if not isinstance(timeout, numbers.Real) or not 0 < float(timeout) < math.inf:
        raise ValueError(f"timeout must be a finite number of seconds above 0, not {timeout!r}")


def run_trial(
    program: list[str], folder: Path, ranks: int, faults: Sequence[Fault | str], timeout: float
) -> TrialResult:
    """Runs `program`, each rank of which must leave a final verdict in `folder`."""
    # Survivors of a planned death have all of the trial's time.
    grace = timeout + 2 * _STACK_SECONDS if faults else _GRACE_SECONDS
    spec, transcript = JobSpec(program, ranks, grace, faults=faults), _Transcript()
    with Interrupts() as interrupts:
        watchdog = _Watchdog(
            [RankFiles(folder, rank) for rank in range(ranks)], timeout, interrupts
        )
        watcher = threading.Thread(target=watchdog.watch, name="paradev-trial")
        watcher.start()
        try:
            result = launch(spec, transcript, interrupts, watchdog.fired.append)
        finally:
            watchdog.is_over.set()
            watcher.join()
    verdicts = {end.rank: verdict for end in result.ranks if (verdict := watchdog.judge(end))}
    return TrialResult(verdicts, result.unfired, transcript.text())


class _Watchdog:
    """Ends a trial that is late, or held up only by a planned hang, and then judges its ranks.

    `watch` runs on a thread of its own, while the supervisor's appends to `fired`. `judge` runs
    after that thread has ended.
    """

    def __init__(self, files: list[RankFiles], timeout: float, interrupts: Interrupts) -> None:
        self._files, self._timeout, self._interrupts = files, timeout, interrupts
        self.fired: list[Fault] = []
        self.is_over = threading.Event()
        self._late: dict[int, Verdict] = {}

    def watch(self) -> None:
        deadline = time.monotonic() + self._timeout
        while not self.is_over.wait(_POLL_SECONDS):
            if any(map(stalls_for_ever, self.fired)) and not self._unfinished():
                self._interrupts.send(signal.SIGKILL)
                return
            if time.monotonic() >= deadline:
                self._end_late_trial()
                return

    def judge(self, end: RankOutcome) -> Verdict | None:
        """Gives a rank's final verdict, or None if the rank is excused."""
        files = self._files[end.rank]
        verdict = self._late.get(end.rank) or files.read()
        was_evicted = end.lost and any(fault.rank == end.rank for fault in self.fired)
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

    def _victims(self) -> set[int]:
        return {fault.rank for fault in self.fired if kills(fault) or stalls_for_ever(fault)}

    def _unfinished(self) -> list[RankFiles]:
        victims = self._victims()
        return [f for f in self._files if f.rank not in victims and not f.read().is_final]

    def _unfinished_in_time(self) -> bool:
        victims = self._victims()
        return any(not v.is_final for rank, v in self._late.items() if rank not in victims)

    @staticmethod
    def _has_died(end: RankOutcome) -> bool:
        """Tells whether it died of itself, and not of the signals that end a late trial."""
        return end.status not in (None, -_SHOW_STACK) and not end.ended_by_supervisor

    def _end_late_trial(self) -> None:
        self._late = {files.rank: files.read() for files in self._files}
        self._interrupts.send(_SHOW_STACK)
        self.is_over.wait(_STACK_SECONDS)
        self._interrupts.send(signal.SIGINT)  # A second interrupt kills every rank.


class _Transcript(Transcript):
    def traceback(self, ranks: Sequence[int], text: str) -> None:
        """Leaves it out, since it is in the rank's outcome."""

    def notice(self, message: str) -> None:
        if not message.startswith(("sent ", "killing ")):  # The watchdog's own doing.
            super().notice(message)
