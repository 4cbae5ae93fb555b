"""How this process was started: what its launcher and supervisor tell it, and what it tells them.

A launcher speaks through environment variables, which a rank's subprocesses inherit, and so do the
jobs that those launch. So the variables alone prove nothing: what counts is who set them.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import select
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from paradev.status import FailedPreconditionError

_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "a PMI launcher, such as MPICH's mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}
# Launchers that do not say how many ranks they started still leave one of these.
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PMI_PORT", "PALS_RANKID", "ALPS_APP_PE")
# Unlike those, srun sets none of these.
_MPIRUN_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS")
_TORCHRUN_VARIABLES = ("TORCHELASTIC_RUN_ID", "RANK")
_MPI_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_HOLDER = "PARADEV_MPI_STARTED_BY"
# Escaping at most doubles a piece of a line.
_PIECE_LENGTH = select.PIPE_BUF // 2 - 64

_long_lines = itertools.count()
_resilient_blocks: set[object] = set()


def launched_size() -> tuple[str, int] | None:
    """Gives the launcher that started this process and its number of ranks, if it says."""
    if is_interactive_step():
        return None
    for variable, launcher in _SIZE_VARIABLES.items():
        if os.environ.get(variable, "").isdigit():
            return launcher, int(os.environ[variable])
    return None


def is_launched() -> bool:
    """Says whether a launcher of MPI jobs started this process or an ancestor."""
    if is_interactive_step():
        return False
    return launched_size() is not None or any(name in os.environ for name in _RANK_VARIABLES)


def is_interactive_step() -> bool:
    """Says whether this was typed into the shell of `srun --pty`, whose variables it inherits."""
    if "SLURM_PTY_PORT" not in os.environ or any(name in os.environ for name in _MPIRUN_VARIABLES):
        return False
    try:  # A shell at a prompt gives each command a process group. A task's script does not.
        return os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, ValueError, OSError):  # A container may hide the shell.
        return True


def is_supervised() -> bool:
    """Says whether this is a rank of `paradev run`. Its subprocess does not inherit the pipe."""
    return Path(f"/proc/self/fd/{os.environ.get('PARADEV_SUPERVISOR_FD')}").is_fifo()


def grace_seconds() -> float:
    """Says how long a failed rank stays, so that its peers can catch their errors."""
    return float(os.environ.get("PARADEV_GRACE", 15))


@contextlib.contextmanager
def resilient() -> Iterator[None]:
    """While any such block runs, a peer's failure does not start this rank's grace period."""
    _resilient_blocks.add(block := object())
    try:
        tell_supervisor("resilient", on=True)
        yield
    finally:
        _resilient_blocks.discard(block)
        tell_supervisor("resilient", on=bool(_resilient_blocks))


def tell_supervisor(event: str, **details: object) -> None:
    """Sends an event of any size whole, whatever other threads and signal handlers send."""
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
    """Says how many of the launched ranks, the last ones, wait to replace a lost rank."""
    return int(os.environ.get("PARADEV_SPARES", 0)) if is_supervised() else 0


def restarts() -> int:
    return int(os.environ.get("PARADEV_RESTARTS", 0)) if is_supervised() else 0


def take_our_place(is_running: bool) -> None:
    """Keeps a rank's child from starting MPI in the rank's place, where it would wait for ever.

    A launcher admits one process for each rank. `is_running` says that it has admitted this one.
    """
    if not is_launched():
        return
    holder = os.environ.get(_HOLDER)
    # Further descendants may be the ranks of another job.
    is_child = holder and (holder == str(os.getppid()) or _is_from_multiprocessing())
    if is_child and not is_running:
        raise FailedPreconditionError(
            f"a child of a rank (pid {holder}) tried to open a device, but only the rank itself "
            "can. If it is a worker of multiprocessing or of a DataLoader, put the script's work "
            'under `if __name__ == "__main__":`. From Python 3.14, such workers import the script.'
        )
    os.environ[_HOLDER] = str(os.getpid())


def _is_from_multiprocessing() -> bool:
    if (module := sys.modules.get("multiprocessing")) is None:
        return False
    # While it imports the script, a child does not know its parent yet.
    return bool(module.parent_process()) or hasattr(module.current_process(), "_inheriting")


def check_world() -> None:
    """Refuses to take one of torchrun's workers, which to MPI is alone, for a whole job."""
    size = os.environ.get("WORLD_SIZE", "")
    if not size.isdigit() or int(size) < 2 or is_supervised():
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if _is_torchruns_worker():
            raise FailedPreconditionError(
                f"torchrun started {size} processes, but they are not MPI's ranks, so each would "
                f"be a job of one and do all the work. Run `paradev run -n {size} SCRIPT` or "
                f"`mpirun -n {size} python SCRIPT` in place of torchrun."
            )
    elif not is_launched() and "PARADEV_SUPERVISOR_FD" not in os.environ:
        _warn_of_being_alone(size)


def environment_at_start(pid: int) -> dict[str, str]:
    """Gives a process's first variables, or none if it has gone or is another user's."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return dict(entry.partition("=")[::2] for entry in entries)


@functools.cache
def _warn_of_being_alone(size: str) -> None:
    logging.getLogger("paradev").warning(
        "paradev: WORLD_SIZE is %s, but no MPI launcher started this process, so it is a job of "
        "one. For several ranks, run `paradev run -n %s SCRIPT`. For one, unset WORLD_SIZE.",
        *(size, size),
    )


def _is_torchruns_worker() -> bool:
    """Says whether only wrappers, such as a shell script, stand between it and torchrun."""
    pid = os.getppid()
    while _agrees(environment := environment_at_start(pid), _MPI_RANK_VARIABLES):
        if not _agrees(environment, _TORCHRUN_VARIABLES):
            return True
        if Path(f"/proc/{pid}/exe").resolve().name.startswith("python"):
            return False
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return False


def _agrees(environment: Mapping[str, str], names: Iterable[str]) -> bool:
    return all(environment.get(name) == os.environ.get(name) for name in names)
