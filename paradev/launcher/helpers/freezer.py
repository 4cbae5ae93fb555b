"""Stops a process for a while. One process sends both signals, so they cannot change places."""

import signal
import time

from paradev.process import syscalls


def main(pidfd: str, seconds: str) -> None:
    syscalls.pidfd_send_signal(int(pidfd), signal.SIGSTOP)
    time.sleep(float(seconds))
    syscalls.pidfd_send_signal(int(pidfd), signal.SIGCONT)
