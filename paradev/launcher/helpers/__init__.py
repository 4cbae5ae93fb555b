"""The processes between the supervisor and a user's script.

    supervisor ─ guardian ─ mpirun ─┬─ keeper ─ rank (bootstrap, then the script)
                                    └─ keeper ─ rank

On several hosts, a deputy on each takes the supervisor's place for the keepers there.

    supervisor ─ courier ─ mpirun ┄ deputy

All of them outlast the signals that ask a job to stop, and wake each other: see `signals.py`.

They use the standard library alone, and skip paradev's `__init__`, so that they start fast.
"""

import sys


def command_for(module: str, *args: str) -> list[str]:
    """The command that calls `main(*args)` of a module in this package."""
    code = (
        "import sys; sys.modules['paradev'] = package = type(sys)('paradev'); "
        "package.__path__ = sys.argv[1:2]; "
        f"from {__name__}.{module} import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-S", "-P", "-c", code, *sys.modules["paradev"].__path__, *args]
