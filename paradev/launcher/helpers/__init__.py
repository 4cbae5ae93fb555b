"""The processes between the supervisor and a user's script.

    supervisor ─ launcher parent ─ mpirun ─┬─ rank parent ─ rank (bootstrap, then the script)
                                    └─ rank parent ─ rank

On several hosts, a host agent on each takes the supervisor's place for the rank parents there.

    supervisor ─ launcher parent ─ mpirun ┄ host agent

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
