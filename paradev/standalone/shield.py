"""Runs the programs by which Open MPI reaches other hosts, so that no signal to them ends a job.

Open MPI unblocks every signal for ssh, and a daemon that ssh starts inherits nothing. This file is
run as a script, since the launcher splits these commands at their spaces.

    shield.py daemon COMMAND...
    shield.py agent FILE COMMAND...
"""

import os
import signal
import subprocess
import sys

sys.path.append(os.path.dirname(os.path.dirname(__file__)))

from standalone import signals  # type: ignore[import-not-found]


def main(role: str, *words: str) -> None:
    signals.deafen()
    if role == "daemon":
        for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these.
            signal.signal(number, signal.SIG_DFL)
        os.execvp(words[0], words)
    started, *agent = words
    status = subprocess.call(agent)
    # Once the file exists, the launcher has its own connection to the daemon, which tells it of a
    # real loss. ssh also fails if only its server, or a shell there, was signalled.
    sys.exit(0 if os.path.exists(started) else status)


if __name__ == "__main__":
    main(*sys.argv[1:])
