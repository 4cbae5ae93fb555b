"""What the launcher and the supervisor tell a rank, and what it tells them."""

import contextlib
import itertools
import json
import os
import select
from pathlib import Path

_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "a PMI launcher, such as MPICH's mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}
# Launchers that do not say how many ranks they started still leave one of these.
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PMI_PORT", "PALS_RANKID", "ALPS_APP_PE")
# Unlike those, srun sets none of these.
_MPIRUN_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS")
# Escaping at most doubles a piece of a line.
_PIECE_LENGTH = select.PIPE_BUF // 2 - 64

_long_lines = itertools.count()


def launched_size() -> tuple[str, int] | None:
    """The launcher that started this process and its number of ranks, if it says."""
    if is_interactive_step():
        return None
    for variable, launcher in _SIZE_VARIABLES.items():
        if os.environ.get(variable, "").isdigit():
            return launcher, int(os.environ[variable])
    return None


def is_launched() -> bool:
    if is_interactive_step():
        return False
    return launched_size() is not None or any(name in os.environ for name in _RANK_VARIABLES)


def is_interactive_step() -> bool:
    """Whether this was typed into the shell of `srun --pty`, whose variables describe the shell."""
    if "SLURM_PTY_PORT" not in os.environ or any(name in os.environ for name in _MPIRUN_VARIABLES):
        return False
    try:  # A shell at a prompt gives each command a process group. A task's script does not.
        return os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, ValueError, OSError):  # A container may hide the shell.
        return True


def is_supervised() -> bool:
    # A rank's subprocess inherits the variable, but not the pipe.
    return Path(f"/proc/self/fd/{os.environ.get('PARADEV_SUPERVISOR_FD')}").is_fifo()


def grace_seconds() -> float:
    """How long a failed rank stays, so that its peers can catch their errors."""
    return float(os.environ.get("PARADEV_GRACE", 15))


def tell_supervisor(event: str, **details: object) -> None:
    """An event of any size arrives whole, whatever other threads and signal handlers send."""
    if not is_supervised():
        return
    lines = [line := json.dumps({"event": event, **details})]
    if len(line) >= select.PIPE_BUF:  # Only shorter writes are atomic.
        key, starts = f"{os.getpid()} {next(_long_lines)}", range(0, len(line), _PIECE_LENGTH)
        pieces = ({"text": line[i : i + _PIECE_LENGTH], "last": i == starts[-1]} for i in starts)
        lines = [json.dumps({"event": "piece", "of": key, **piece}) for piece in pieces]
    with contextlib.suppress(BrokenPipeError):  # The job is being ended anyway.
        for line in lines:
            os.write(int(os.environ["PARADEV_SUPERVISOR_FD"]), f"{line}\n".encode())


def spares() -> int:
    """How many of the launched ranks, the last ones, wait to replace a lost rank."""
    return int(os.environ.get("PARADEV_SPARES", 0)) if is_supervised() else 0


def restarts() -> int:
    return int(os.environ.get("PARADEV_RESTARTS", 0)) if is_supervised() else 0
