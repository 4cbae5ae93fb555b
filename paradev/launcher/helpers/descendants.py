"""Keeps hold of a process's descendants, so that none outlives it."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Iterator

from paradev.process import syscalls

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_BEFORE_KILL = 1.0
_DYING_MILLISECONDS = 100
_POLL_SECONDS = 0.005


def adopt_orphans() -> None:
    """Makes orphaned descendants our children, even those in sessions of their own."""
    syscalls.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_when_orphaned(number: int) -> None:
    syscalls.prctl(_PR_SET_PDEATHSIG, number)


def reap_until(pid: int, on_stop: Callable[[bool], None] = lambda is_stopped: None) -> int:
    """Reaps children until `pid` ends. Returns its exit code, or minus its signal."""
    while True:
        child, status = os.waitpid(-1, os.WUNTRACED | os.WCONTINUED)
        if child != pid:
            continue
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            return os.waitstatus_to_exitcode(status)
        on_stop(os.WIFSTOPPED(status))


def exit_like(status: int) -> None:
    """Exits with the code that a shell gives for such a result of `reap_until`."""
    raise SystemExit(status if status >= 0 else 128 - status)


def end_all(patience: float = 0.0) -> None:
    """Sends TERM after `patience` seconds, then KILL, generation by generation.

    Only our own unreaped children are signalled, whose ids cannot have been reused. TERM comes
    first since multiprocessing's tracker ignores it, and uses the time to remove its files.
    """
    start = time.monotonic() + patience
    kill_times: dict[int, float] = {}
    while _reap_and_see_if_any_remain():
        now = time.monotonic()
        for pid in children_of(os.getpid()) if now >= start else ():
            if pid not in kill_times:
                kill_times[pid] = now + _SECONDS_BEFORE_KILL
                os.kill(pid, signal.SIGTERM)
            elif now >= kill_times[pid]:
                os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


def end_marked(variable: str, value: str) -> None:
    """Kills the processes that started with this in their environment, whoever's they now are."""
    mark = os.fsencode(f"{variable}={value}")
    for name in filter(str.isdigit, os.listdir("/proc")):
        # The pidfd comes first, so that a reused id cannot lead the signal astray.
        with (
            contextlib.suppress(OSError),
            open(syscalls.pidfd_open(int(name)), "rb", buffering=0) as process,
            open(f"/proc/{name}/environ", "rb") as environment,
        ):
            if mark in environment.read().split(b"\0"):
                syscalls.pidfd_send_signal(process.fileno(), signal.SIGKILL)
                poller = select.poll()
                poller.register(process, select.POLLIN)
                poller.poll(_DYING_MILLISECONDS)


def children_of(pid: int) -> Iterator[int]:
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                _state, parent, *_ = stat.read().rpartition(b")")[2].split()
        except OSError:  # It has just ended, or is hidden from this user.
            continue
        if int(parent) == pid:
            yield int(name)


def _reap_and_see_if_any_remain() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
