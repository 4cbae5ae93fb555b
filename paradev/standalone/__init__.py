"""The processes between the supervisor and a user's script.

    supervisor ─ guardian ─ mpirun ─┬─ keeper ─ rank (bootstrap, then the script)
                                    └─ keeper ─ rank

On several hosts, a deputy on each takes the supervisor's place for the keepers there.

    supervisor ─ courier ─ mpirun ┄ deputy

All of them outlast the signals that ask a job to stop, and wake each other: see `signals.py`.

They use the standard library alone and are loaded apart from paradev, so that they start fast.
Hence the imports in this package are relative.
"""

import os
import sys


def command_for(module: str, *args: str) -> list[str]:
    """The command that calls `main(*args)` of a module in this package."""
    code = (
        "import sys; sys.path.append(sys.argv[1]); "
        f"from standalone.{module} import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-S", "-P", "-c", code, os.path.dirname(__path__[0]), *args]
