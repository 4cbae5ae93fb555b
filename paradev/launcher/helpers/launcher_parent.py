"""The parent of MPI's launcher. It cleans up after a job, even if the supervisor is killed.

Its stdin is a pipe from the supervisor, whose closing ends the job.
"""

import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from paradev.launcher.helpers import descendants, leftovers, signals
from paradev.process import syscalls


def main(folder: str, memory_folder: str, *command: str) -> None:
    """Runs the launcher that starts the ranks."""
    with leftovers.removing_segments():
        _run_launcher(command, subprocess.DEVNULL, [folder, memory_folder])


def agent_launcher_parent(folder: str, reader: str, writer: str, *command: str) -> None:
    """Runs the launcher that starts a host agent, and sends the agent its heartbeats.

    The supervisor cannot send them, since Ctrl-Z would then cost the job its ranks. But each byte
    from it stops them for a moment.
    """
    from paradev.launcher.helpers import tunnel  # It would slow `main`.

    resume_at = 0.0

    def withhold() -> None:
        nonlocal resume_at
        resume_at = time.monotonic() + tunnel.LATE_SECONDS

    def beat() -> None:
        while True:
            time.sleep(tunnel.BEAT_SECONDS)
            if time.monotonic() >= resume_at:
                os.write(int(writer), tunnel.BEAT)

    threading.Thread(target=beat, daemon=True).start()
    _run_launcher(command, int(reader), [folder], withhold)


def _run_launcher(
    command: Sequence[str],
    stdin: int,
    folders: Sequence[str],
    on_input: Callable[[], None] = lambda: None,
) -> None:
    try:
        descendants.adopt_orphans()
        signals.outlast_job_signals()
        descendants.signal_when_orphaned(signal.SIGCONT)  # Nobody else would wake us to clean up.
        launcher = subprocess.Popen(command, stdin=stdin, preexec_fn=_prepare_launcher)
        pidfd = syscalls.pidfd_open(launcher.pid)
        threading.Thread(target=_kill_when_dismissed, args=(pidfd, on_input), daemon=True).start()
        with signals.keeping_awake([launcher.pid]):
            status = launcher.returncode = descendants.reap_until(launcher.pid)
    finally:
        descendants.end_all()
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    descendants.exit_like(status)


def _prepare_launcher() -> None:
    descendants.signal_when_orphaned(signal.SIGKILL)
    signals.ignore_job_signals()


def _kill_when_dismissed(pidfd: int, on_input: Callable[[], None]) -> None:
    while os.read(0, 1024):
        on_input()
    signals.send(pidfd, signal.SIGKILL)
