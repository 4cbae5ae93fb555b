"""What each rank of a trial leaves in the trial's folder. Files outlast a rank that is killed."""

import faulthandler
import json
import os
import signal
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

SHOW_STACK = signal.SIGUSR2


@dataclass
class Verdict:
    is_final: bool = False
    outcome: str = "passed"
    """Or failed, skipped or xfailed."""
    text: str = ""
    """The traceback, or the reason."""
    blames: list[int] = field(default_factory=list)
    """The ranks whose departure caused this failure, if that is all it is."""
    findings: dict[str, Any] = field(default_factory=dict)


class RankFiles:
    """One rank's files."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.rank = rank
        self._verdict, self._stack = folder / f"{rank}.json", folder / f"{rank}.stack"

    @classmethod
    def take(cls, folder: Path) -> "RankFiles":
        """The calling rank's own. From now on the rank can be asked for its stack."""
        files = cls(folder, int(os.environ["PARADEV_MEMBER"]))
        faulthandler.register(SHOW_STACK, os.open(files._stack, os.O_WRONLY | os.O_CREAT, 0o600))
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
