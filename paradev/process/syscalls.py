"""Linux's calls that a Python has only if it was built against a recent C library.

conda-forge's builds are not, so paradev makes these calls itself on every Python.
"""

import ctypes
import os

# Calls since Linux 5.1 have one number on all architectures.
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def pidfd_open(pid: int) -> int:
    """Gives a descriptor that is readable once the process has ended. It is not inherited."""
    return _syscall(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    """Signals the process, and never another that has been given its id since."""
    _syscall(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def memfd_create(name: str) -> int:
    """Gives a descriptor of a new file in memory that has no path. It is not inherited."""
    return _checked(_libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC))


def prctl(option: int, value: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def _syscall(*arguments: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, arguments)))


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
