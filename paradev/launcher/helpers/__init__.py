"""The processes between the supervisor and a user's script. `launcher/__init__.py` has the tree.

All of them outlast the signals that ask a job to stop, and wake each other: see `signals.py`. They
use only the standard library and `paradev.process`, and skip `site` and paradev's `__init__`, so
that they start fast.
"""

import sys


def command_for(target: str, *args: str) -> list[str]:
    """Gives the command that calls `module:function` of this package, by default `main`."""
    module, _, function = target.partition(":")
    function = function or "main"
    code = (
        "import sys; sys.modules['paradev'] = package = type(sys)('paradev'); "
        "package.__path__ = sys.argv[1:2]; "
        f"from {__name__}.{module} import {function}; {function}(*sys.argv[2:])"
    )
    return [sys.executable, "-S", "-P", "-c", code, *sys.modules["paradev"].__path__, *args]
