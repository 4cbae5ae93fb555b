"""Runs a job for a process that has other work, from a supervisor process that ends with it."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import IO

from paradev.launcher import slurm
from paradev.launcher.launch import launch_in_foreground
from paradev.launcher.spec import JobSpec, LaunchError
from paradev.process import syscalls

_STOPPING_SECONDS = 5.0
# Ranks are expected to leave by themselves when the caller has gone, unless they are stuck.
_ORPHAN_SECONDS = 3.0


class BackgroundJob:
    """Owns the supervisor of a job on this host.

    Two threads copy the job's output to `sys.stdout` and `sys.stderr`, so a notebook shows it.
    """

    def __init__(self, program: Sequence[str], ranks: int, env: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(ranks), *program],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the caller alone.
        )
        self.last_errors: deque[str] = deque(maxlen=40)
        """The last lines of the job's stderr. They are complete after `end`."""
        self._threads = [
            threading.Thread(target=self._forward, args=(pipe, name), daemon=True)
            for pipe, name in ((self._process.stdout, "stdout"), (self._process.stderr, "stderr"))
        ]
        for thread in self._threads:
            thread.start()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> None:
        """Gives the job a moment to end by itself, and then kills it."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOPPING_SECONDS)
        finally:
            self._process.kill()  # Ranks end with their supervisor.
            self._process.wait()
            for thread in self._threads:
                thread.join(_STOPPING_SECONDS)

    def _forward(self, pipe: IO[str], name: str) -> None:
        with pipe:
            for line in pipe:
                if name == "stderr":
                    self.last_errors.append(line)
                with contextlib.suppress(OSError, ValueError):
                    print(line, end="", file=getattr(sys, name), flush=True)


def _supervise(caller: str, ranks: str, *program: str) -> int | str:
    pidfd = syscalls.pidfd_open(int(caller))

    def end_with_caller() -> None:
        select.select([pidfd], [], [])
        time.sleep(_ORPHAN_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_caller, daemon=True).start()
    slurm.widen_to_step(os.environ)
    try:
        return launch_in_foreground(JobSpec(program, int(ranks)))
    except LaunchError as error:
        return f"paradev: {error}"


if __name__ == "__main__":
    sys.exit(_supervise(*sys.argv[1:]))
