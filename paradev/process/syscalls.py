"""Linux's calls that Python lacks, or has only if it was built against a recent C library.

conda-forge's builds are not, so paradev makes these calls itself on every Python.
"""

import ctypes
import errno
import os

# Calls since Linux 5.1 have one number on all architectures.
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1
_MOST_READ_BYTES = 1 << 30  # Linux cuts a read short at 2 GiB.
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


def read_memory(pid: int, source: int, target: int, nbytes: int) -> None:
    """Copies from an address of that process to an address of this one."""
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    for start in range(0, nbytes, _MOST_READ_BYTES):
        count = min(nbytes - start, _MOST_READ_BYTES)
        local, remote = [(ctypes.c_size_t * 2)(base + start, count) for base in (target, source)]
        if _checked(_libc.process_vm_readv(pid, local, one, remote, one, no_flags)) != count:
            raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def _syscall(*arguments: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, arguments)))


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
