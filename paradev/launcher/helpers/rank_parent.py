"""The parent of one rank. It tells the supervisor how the rank ended, and itself exits with 0.

Open MPI announces an exit with 0 to the surviving ranks, but not an exit with any other code.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import threading
import time
from functools import partial

from paradev.launcher.helpers import descendants, rank_socket, signals
from paradev.process import syscalls

TYPE_CHECKING = False  # Importing typing would slow the start of every rank.
if TYPE_CHECKING:
    from paradev.launcher.helpers.local_ranks import RankPlan

# Time for a helper such as `tee` to finish once its rank has ended.
_HELPER_PATIENCE_SECONDS = 0.2
# How long after, and how long before, the supervisor's own signal ours may come from one sender.
_LATE_SIGNAL_SECONDS = 0.05
_EARLY_SIGNAL_SECONDS = 2.0


def main(*places: str) -> None:
    """Runs one rank. `places` holds each host's name, and then the job's folder there."""
    signals.outlast_job_signals()
    folder = dict(zip(places[::2], places[1::2], strict=True))[socket.gethostname()]
    descendants.adopt_orphans()
    with open(os.path.join(folder, rank_socket.PLAN_FILE)) as file:
        plan: RankPlan = json.load(file)
    with rank_socket.connect(folder) as supervisor:
        member = os.environ[plan["rank_variable"]]
        rank_socket.send(supervisor, "hello", int(member))
        if start := rank_socket.receive(supervisor):
            if plan["cwd"]:
                os.chdir(plan["cwd"])
            plan["env"]["PARADEV_MEMBER"] = member
            _run_rank(supervisor, plan, start[1])
    signals.wake(os.getppid())


def _run_rank(supervisor: socket.socket, plan: RankPlan, descriptors: list[int]) -> None:
    rank = _start_rank(plan["command"], plan["env"], descriptors)
    heard: dict[int, float] = {}
    for number in signals.JOB_SIGNALS:
        signal.signal(number, lambda number, _: heard.update({number: time.monotonic()}))
    pidfd = syscalls.pidfd_open(rank.pid)
    rank_socket.send(supervisor, "started", descriptors=[pidfd])
    is_alone = threading.Event()
    handle = partial(_handle_requests, supervisor, pidfd, heard, is_alone)
    with signals.blocked_for_children():  # Only the main thread runs handlers.
        threading.Thread(target=handle, daemon=True).start()
    with signals.keeping_awake([os.getppid()]):  # MPI cannot start or end without its daemon.
        on_stop = partial(rank_socket.send, supervisor, "stopped")
        status = rank.returncode = descendants.reap_until(rank.pid, on_stop)
        rank_socket.send(supervisor, "ended", status)
        descendants.end_all(_HELPER_PATIENCE_SECONDS)
        rank_socket.send(supervisor, "tidy")
        if not plan["fault_tolerant"]:
            # Were we to leave, the launcher would kill the survivors before they saw an error.
            is_alone.wait()
    if is_alone.is_set():  # All who would tidy may have been killed.
        import shutil  # Every rank would pay for it at the start.

        for folder in plan["folders"]:
            shutil.rmtree(folder, ignore_errors=True)


def _start_rank(
    command: list[str], changes: dict[str, str | None], descriptors: list[int]
) -> subprocess.Popen[bytes]:
    stdin, stdout, stderr, *pipes = descriptors
    env = {**os.environ, **changes}
    names = "supervisor", *rank_socket.PIPES_TO_A_RANK, "vault"
    for name, pipe in zip(names, pipes, strict=True):
        os.set_inheritable(pipe, True)
        env[f"PARADEV_{name.upper()}_FD"] = str(pipe)
    rank = subprocess.Popen(
        command,
        env={name: value for name, value in env.items() if value is not None},
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        close_fds=False,  # MPICH reaches its launcher through an inherited descriptor.
        preexec_fn=_prepare_rank,
    )
    for descriptor in descriptors:
        os.close(descriptor)
    return rank


def _prepare_rank() -> None:
    descendants.signal_when_orphaned(signal.SIGKILL)
    # Ctrl-C is a fatal error while Python starts up. The bootstrap lets it through afterwards.
    # What our launcher has blocked for itself must not be blocked for the rank.
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGINT])


def _handle_requests(
    supervisor: socket.socket, pidfd: int, heard: dict[int, float], is_alone: threading.Event
) -> None:
    """Passes signals on, unless they went to every process. Kills the rank when left alone."""
    while request := rank_socket.receive(supervisor):
        _, number = request[0]
        assert isinstance(number, int)
        time.sleep(_LATE_SIGNAL_SECONDS)
        if time.monotonic() > heard.pop(number, -_EARLY_SIGNAL_SECONDS) + _EARLY_SIGNAL_SECONDS:
            signals.send(pidfd, number)
    is_alone.set()
    signals.send(pidfd, signal.SIGKILL)
