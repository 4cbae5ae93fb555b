"""Tells paradev's own code from its user's, in stacks and tracebacks."""

import os
import sys
from types import CodeType, FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_passed_over: tuple[str, ...] = (_PACKAGE,)


def is_ours(filename: str) -> bool:
    """Says whether that source file is part of paradev."""
    return filename.startswith(_PACKAGE)


def look_past(*paths: str) -> None:
    """Has `call_site` pass over these files or folders too, whose code calls for the user."""
    global _passed_over
    _passed_over = tuple({*_passed_over, *paths})


def calling_frame(own_frames: int) -> FrameType | None:
    """Gives the innermost frame of the user's. It skips as many as the caller knows to be ours."""
    frame: FrameType | None = sys._getframe(1 + own_frames)
    while frame and frame.f_code.co_filename.startswith(_passed_over):
        frame = frame.f_back
    return frame


def call_site() -> str:
    """Gives the innermost line of the user's code, as in `train.py:52`."""
    frame = calling_frame(1)
    return _site(frame.f_code, frame.f_lineno) if frame else ""


def site_at(code: CodeType, offset: int) -> str:
    """The same for a place that was noted earlier. Finding its line is the dear part."""
    return _site(code, next(line for start, end, line in code.co_lines() if start <= offset < end))


def _site(code: CodeType, line: int | None) -> str:
    return f"{code.co_filename.rpartition(os.sep)[2]}:{line}"
