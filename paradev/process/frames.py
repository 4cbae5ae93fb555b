"""Tells paradev's own code from its user's, in stacks and tracebacks."""

import os
import sys
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_ours(filename: str) -> bool:
    """Says whether that source file is part of paradev."""
    return filename.startswith(_PACKAGE)


def call_site() -> str:
    """Gives the innermost line of the user's code, as in `train.py:52`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}" if frame else ""
