"""Where a rank's Python threads are.

A rank that can run Python says so itself. For one that holds the GIL, a neighbour signals its
*witness*: the progress thread, which is then idle. faulthandler writes the stacks from there
without the GIL, and none of the user's system calls is interrupted. The signal is one that a
process without the handler ignores.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import os
import re
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from paradev.diagnostics import recorder
from paradev.process import syscalls
from paradev.process.frames import is_ours

Frame = tuple[str, int, str]

_SIGNAL = signal.SIGURG
_SHOWN_FRAMES, _SHOWN_THREADS = 8, 4
_FRESH_SECONDS, _PATIENCE_SECONDS, _POLL_SECONDS = 0.3, 0.4, 0.01


def appoint_witness() -> None:
    """Lets neighbours get this process's stacks, unless the user has taken the signal."""
    own = recorder.own()
    if own.witness or signal.getsignal(_SIGNAL) != signal.SIG_DFL:
        return
    for thread in threading.enumerate():
        if thread.name == "paradev-progress" and thread.native_id:
            with contextlib.suppress(OSError):
                descriptor = syscalls.memfd_create("paradev-stacks")
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)  # since readers empty it
                faulthandler.register(_SIGNAL, descriptor, all_threads=True)
                own.witness_file, own.witness = descriptor, thread.native_id


def of_this_process() -> str:
    frames = sys._current_frames()
    stacks = {
        thread.name: [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_stack(frames[thread.ident])
        ]
        for thread in threading.enumerate()
        if thread.ident in frames
    }
    return _format(stacks)


def of_silent_neighbour(pid: int) -> str:
    """Gives the stacks of a process that does not answer, or "" where they cannot be had."""
    theirs = recorder.of(pid)
    if not theirs or not theirs.witness:
        return ""
    with contextlib.suppress(OSError):
        # A witness that is stopped or starved would run later, while the stacks are changing.
        if _state(f"{pid}/task/{theirs.witness}") == "S":
            return _format(_parse(_request_dump(pid, theirs)))
    return ""


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return _state(str(pid)) in "Tt"
    return False


def _state(task: str) -> str:
    """Gives a thread's state. One that wants the GIL wakes often, so one look could mislead."""
    for _ in range(40):
        state = chr(Path(f"/proc/{task}/stat").read_bytes().rpartition(b")")[2][1])
        if state != "R":
            break
        time.sleep(_POLL_SECONDS / 3)
    return state


def _request_dump(pid: int, theirs: recorder.Rings) -> str:
    from paradev.native import _native  # It imports numpy, which the supervisor does not need.

    with open(f"/proc/{pid}/fd/{theirs.witness_file}", "r+b", buffering=0) as file:
        # Every waiting neighbour comes at about the same time, and one dump serves them all.
        now = time.monotonic_ns()
        if now - theirs.dump_time > _FRESH_SECONDS * 1e9:
            theirs.dump_time = now
            file.truncate(0)
            _native.signal_thread(pid, theirs.witness, _SIGNAL)
        dump = b""
        for _ in range(int(_PATIENCE_SECONDS / _POLL_SECONDS)):
            time.sleep(_POLL_SECONDS)
            file.seek(0)
            before, dump = dump, file.read()
            if dump and dump == before:
                break
    return dump.decode(errors="replace")


def _parse(dump: str) -> dict[str, list[Frame]]:
    """faulthandler lists the newest thread first, and knows no names."""
    threads = re.findall(r"hread (0x\w+).*\n((?:  .*\n)*)", dump)[::-1]
    pattern = re.compile(r'File "(.*)", line (\d+) in (.*)')
    return {
        "MainThread" if thread == threads[0][0] else thread: [
            (path, int(line), function) for path, line, function in pattern.findall(frames)
        ]
        for thread, frames in threads
    }


def _format(stacks: dict[str, list[Frame]]) -> str:
    """`stacks` begin at the innermost frame. Threads that run only our code are left out."""
    shown = []
    for name, frames in stacks.items():
        theirs = [frame for frame in frames if not is_ours(frame[0])]
        if any(path != threading.__file__ for path, _, _ in theirs):
            summary = [(*frame, None) for frame in reversed(theirs[:_SHOWN_FRAMES])]
            lines = traceback.StackSummary.from_list(summary).format()
            shown.append(f"thread {name}:\n{''.join(lines)}")
    return "".join(shown[:_SHOWN_THREADS]).rstrip()
