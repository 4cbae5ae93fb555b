"""Tells paradev's own code from its user's, in stacks and tracebacks."""

import os
import sys
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_passed_over: tuple[str, ...] = (_PACKAGE,)


def is_ours(filename: str) -> bool:
    """Says whether that source file is part of paradev."""
    return filename.startswith(_PACKAGE)


def look_past(*paths: str) -> None:
    """Has `call_site` pass over these files or folders too, whose code calls for the user."""
    global _passed_over
    _passed_over = tuple({*_passed_over, *paths})


def call_site() -> str:
    """Gives the innermost line of the user's code, as in `train.py:52`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_passed_over):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}" if frame else ""
