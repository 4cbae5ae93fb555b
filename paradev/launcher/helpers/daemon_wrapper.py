"""Runs the programs by which Open MPI reaches other hosts, so that no signal to them ends a job.

Open MPI unblocks every signal for ssh, and a daemon that ssh starts inherits nothing. This file is
run as a script, since the launcher splits these commands at their spaces.

    daemon_wrapper.py daemon COMMAND...
    daemon_wrapper.py ssh FILE COMMAND...
"""

import os
import signal
import subprocess
import sys
import threading
import time

sys.modules["paradev"] = _package = type(sys)("paradev")  # As `command_for` does.
_package.__path__ = [__file__.rsplit(os.sep, 3)[0]]

from paradev.launcher.helpers import descendants, signals  # noqa: E402

_LOOK_SECONDS = 0.5


def main(role: str, *words: str) -> None:
    signals.ignore_job_signals()
    if role == "daemon":
        _fork_a_waker()
        for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these.
            signal.signal(number, signal.SIG_DFL)
        os.execvp(words[0], words)
    started, *command = words
    with subprocess.Popen(command) as ssh, signals.keeping_awake([ssh.pid]):
        status = ssh.wait()
    # Once the file exists, the launcher has its own connection to the daemon, which tells it of a
    # real loss. ssh also fails if only its server, or a shell there, was signalled.
    sys.exit(0 if os.path.exists(started) else status)


def _fork_a_waker() -> None:
    """Keeps the daemon awake. Once its children have gone, a stopped one would stay for ever."""
    daemon = os.getpid()
    if not os.fork():
        descendants.signal_when_orphaned(signal.SIGKILL)
        if os.getppid() == daemon:
            with signals.keeping_awake(pids := {daemon}):
                while len(pids) == 1:  # Open MPI 5's forks, and leaves the work to its child.
                    time.sleep(_LOOK_SECONDS)
                    pids.update(set(descendants.children_of(daemon)) - {os.getpid()})
                threading.Event().wait()
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
