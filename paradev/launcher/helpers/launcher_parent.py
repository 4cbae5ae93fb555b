"""The parent of MPI's launcher. It cleans up after a job, even if the supervisor is killed.

Its stdin is a pipe from the supervisor, whose closing ends the job.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence

from paradev.launcher.helpers import descendants, segments, signals
from paradev.process import syscalls


def main(folder: str, memory_folder: str, *command: str) -> None:
    with segments.removing_leftovers():
        guard(command, subprocess.DEVNULL, [folder, memory_folder])


def guard(command: Sequence[str], stdin: int, folders: Sequence[str]) -> None:
    try:
        descendants.adopt_orphans()
        signals.outlast_job_signals()
        descendants.signal_when_orphaned(signal.SIGCONT)  # Nobody else would wake us to clean up.
        launcher = subprocess.Popen(command, stdin=stdin, preexec_fn=_prepare_launcher)
        pidfd = syscalls.pidfd_open(launcher.pid)
        threading.Thread(target=_kill_when_dismissed, args=(pidfd,), daemon=True).start()
        with signals.keeping_awake([launcher.pid]):
            status = launcher.returncode = descendants.reap_until(launcher.pid)
    finally:
        descendants.end_descendants()
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    sys.exit(status if status >= 0 else 128 - status)


def _prepare_launcher() -> None:
    descendants.signal_when_orphaned(signal.SIGKILL)
    signals.ignore_job_signals()


def _kill_when_dismissed(pidfd: int) -> None:
    os.read(0, 1)
    with contextlib.suppress(ProcessLookupError):
        syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
