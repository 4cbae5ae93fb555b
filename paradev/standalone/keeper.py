"""The parent of one rank. It tells the supervisor how the rank ended, and itself exits with 0.

Open MPI announces an exit with 0 to the surviving ranks, but not an exit with any other code.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading

from . import channel, family, syscalls

# Time for a helper such as `tee` to finish once its rank has ended.
_HELPER_PATIENCE_SECONDS = 0.2


def main(*places: str) -> None:
    """`places` holds each host's name, and then the job's folder there."""
    folder = dict(zip(places[::2], places[1::2], strict=True))[socket.gethostname()]
    family.adopt_orphans()
    family.outlast_polite_signals()
    with open(os.path.join(folder, channel.PLAN_FILE)) as file:
        plan = json.load(file)
    with channel.connect(folder) as supervisor:
        member = os.environ[plan["rank_variable"]]
        channel.send(supervisor, int(member))
        if (start := channel.receive(supervisor)) is None:
            return
        if plan["cwd"]:
            os.chdir(plan["cwd"])
        rank = _start_rank(plan["command"], {**plan["env"], "PARADEV_MEMBER": member}, start[1])
        pidfd = syscalls.pidfd_open(rank.pid)
        channel.send(supervisor, rank.pid, pidfd)
        watcher = threading.Thread(target=_kill_when_alone, args=(supervisor, pidfd), daemon=True)
        watcher.start()
        rank.returncode = family.reap_until(rank.pid)
        channel.send(supervisor, rank.returncode)
        family.end_descendants(_HELPER_PATIENCE_SECONDS)
        channel.send(supervisor, 0)
        if not plan["fault_tolerant"]:
            # Were we to leave, the launcher would kill the survivors before they saw an error.
            watcher.join()


def _start_rank(
    command: list[str], changes: dict[str, str | None], descriptors: list[int]
) -> subprocess.Popen[bytes]:
    stdin, stdout, stderr, events = descriptors
    os.set_inheritable(events, True)
    env = {**os.environ, **changes, "PARADEV_SUPERVISOR_FD": str(events)}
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
    family.die_with_parent()
    # Ctrl-C is a fatal error while Python starts up. The bootstrap lets it through afterwards.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _kill_when_alone(supervisor: socket.socket, pidfd: int) -> None:
    channel.receive(supervisor)
    with contextlib.suppress(ProcessLookupError):
        syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
