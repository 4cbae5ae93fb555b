"""Describes what to launch, and what came of it."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from paradev.launcher.faults import Fault

DEFAULT_GRACE = 15.0
DEFAULT_HOST_TIMEOUT = 20.0


class LaunchError(Exception):
    """The job could not start. None of the user's code has run."""


class Host(NamedTuple):
    name: str
    slots: int | None = None
    """How many processes it takes. Unsaid, it is one, or an even share if no host says."""


class Turn(NamedTuple):
    """Says what came before a launch."""

    launch: int
    """How many launches did, for whatever reason."""
    restarts: int


@dataclass(frozen=True)
class JobSpec:
    """Describes a job. `program` would follow `python`: a script or `-m module`, then arguments."""

    program: Sequence[str]
    ranks: int
    grace: float = DEFAULT_GRACE
    restarts: int = 0
    launcher: str | None = None
    env: Mapping[str, str] = field(default_factory=os.environ.copy, repr=False)
    stdin: int | None = None
    """The descriptor that rank 0 reads; None for no input."""
    spares: int = 0
    """Processes after the ranks, which sleep until they replace one."""
    faults: Sequence[Fault | str] = ()
    hosts: Sequence[Host] = ()
    """Without any, the job runs on this host."""
    host_timeout: float = DEFAULT_HOST_TIMEOUT
    launcher_flags: Sequence[tuple[str, ...]] = ()
    """Each is a flag and its values, such as ("--mca", "btl", "self,tcp")."""
    cores: Mapping[str | None, int] = field(default_factory=dict)
    """How many a scheduler has granted on each host. None stands for a job on this host alone."""
    host_variables: Collection[str] = ()
    """Variables of `env` that a scheduler sets anew on each host, so that ours must not travel."""
    elastic: str | None = None
    """The hostfile that the job follows. `hosts` is what it said at the start."""
    most_ranks: int | None = None
    """The limit of an elastic job, which otherwise takes every slot."""
    guard: bool = False
    """Whether the program runs under `paradev.guard`."""

    @property
    def processes(self) -> int:
        return self.ranks + self.spares

    def __post_init__(self) -> None:
        if self.ranks < 1:
            raise LaunchError(f"the number of ranks must be 1 or more, not {self.ranks}")
        if self.spares < 0:
            raise LaunchError(f"the number of spares must be 0 or more, not {self.spares}")
        if self.restarts < 0:
            raise LaunchError(f"the number of restarts must be 0 or more, not {self.restarts}")
        if not 0 <= self.grace < math.inf:
            raise LaunchError(f"the grace period must be finite and 0 or more, not {self.grace}")
        if not 1 <= self.host_timeout <= 86_400:
            raise LaunchError(f"the host timeout must be 1 to 86400 s, not {self.host_timeout}")
        if list(self.program) in ([], ["-m"]):
            raise LaunchError("nothing to run: give a script, or -m and a module")
        script = self.program[0]
        if script != "-m" and not os.path.isfile(script):
            problem = "is not a file" if os.path.exists(script) else "does not exist"
            if self.launcher_flags and len(flag := self.launcher_flags[-1]) == 1:
                problem += f". If it is the value of {flag[0]}, write {flag[0]}={script}"
            raise LaunchError(f"the script {script!r} {problem}")


@dataclass(frozen=True)
class RankOutcome:
    """Says how one rank or spare ended."""

    rank: int
    status: int | None
    """The process's exit code, or minus its signal. None if it never arrived."""
    traceback: str
    """The uncaught exception as Python prints it, if there was one."""
    failed: bool
    """It raised, exited non-zero or died, other than by the supervisor's hand."""
    lost: bool
    """The survivors carried on without it, so it does not count against the job."""
    ended_by_supervisor: bool
    in_reserve: bool = False
    """It is a spare that was never admitted."""


@dataclass(frozen=True)
class JobResult:
    """Says how a job's last attempt ended. `code` is the exit code of `paradev run`."""

    code: int
    ranks: tuple[RankOutcome, ...]
    attempt: int
    interrupted: bool
    unfired: tuple[Fault, ...]
