"""Keeps a job's own processes alive and running, whatever is sent to all of them.

Schedulers and systemd signal every process of a job. Ranks can save only while MPI's launcher and
its daemons live, and those answer a signal by killing the ranks.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from paradev.process import syscalls

STOP_REQUESTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
JOB_SIGNALS = (*STOP_REQUESTS, *USER_SIGNALS)

_WAKING_SECONDS = 1.0


def send(pidfd: int, number: int) -> None:
    """Signals a process, unless it has gone."""
    with contextlib.suppress(ProcessLookupError):
        syscalls.pidfd_send_signal(pidfd, number)


def freeze(pidfd: str, seconds: str) -> None:
    """Stops a process for a while. One helper sends both signals, so they cannot change places."""
    syscalls.pidfd_send_signal(int(pidfd), signal.SIGSTOP)
    time.sleep(float(seconds))
    syscalls.pidfd_send_signal(int(pidfd), signal.SIGCONT)


def outlast_job_signals() -> None:
    """Makes this process survive them, and leaves its children their defaults."""
    for number in JOB_SIGNALS:
        # Children would inherit SIG_IGN, but not a handler.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)


@contextlib.contextmanager
def blocked_for_children() -> Iterator[None]:
    """Blocks them, so that a process or thread started here is safe before it has any handler."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_job_signals() -> None:
    """Makes the program that this process is about to become ignore them.

    Launchers set handlers of their own but keep the mask, and shells do the opposite. Open MPI
    would also pass TSTP and CONT on to the ranks.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [*JOB_SIGNALS, signal.SIGTSTP, signal.SIGCONT])
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def was_told_to_stop(pid: int) -> bool:
    """Tells whether a request to stop is pending for a process that blocks such requests."""
    pending = int(_status(pid).get("ShdPnd", "0"), 16)
    return any(pending >> (number - 1) & 1 for number in STOP_REQUESTS)


@contextlib.contextmanager
def keeping_awake(
    pids: Collection[int], find_more: Callable[[], Iterable[int]] = tuple
) -> Iterator[None]:
    """Continues any of these processes that is stopped while this one runs. `pids` may change.

    One must be seen stopped twice, since it may just have been the first of a suspended job.
    `find_more` is asked for others at each look, on the waking thread.
    """
    is_over = threading.Event()

    def watch() -> None:
        stopped: set[int] = set()
        while not is_over.wait(_WAKING_SECONDS):
            before, stopped = stopped, set(filter(_is_stopped, [*pids, *find_more()]))
            for pid in before & stopped:
                wake(pid)

    with blocked_for_children():  # Signals are for the main thread.
        threading.Thread(target=watch, name="paradev-waking", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def wake(pid: int) -> None:
    if _is_stopped(pid):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGCONT)


def stopped_with_argument(word: str) -> Iterator[int]:
    """Yields the stopped processes that have this word in their command line."""
    for pid in filter(_is_stopped, map(int, filter(str.isdigit, os.listdir("/proc")))):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            if os.fsencode(word) in file.read().split(b"\0"):
                yield pid


def _is_stopped(pid: int) -> bool:
    return _status(pid).get("State", "").startswith("T")  # A debugger's stop is "t".


def _status(pid: int) -> dict[str, str]:
    """Gives the kernel's facts about a process, and none once it has gone."""
    try:
        with open(f"/proc/{pid}/status", errors="replace") as file:
            return {name: text.strip() for name, _, text in (line.partition(":") for line in file)}
    except OSError:
        return {}
