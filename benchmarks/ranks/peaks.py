"""A rank's peak memory, with its share of what safe points hold outside it."""

import os
import re
import socket
from collections.abc import Callable
from pathlib import Path

from turns import WORLD

from paradev.process import vault

_NEIGHBOURS = WORLD.allgather(socket.gethostname()).count(socket.gethostname())


def _status(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _held_bytes() -> float:
    """What the host's vault holds, for each of its ranks."""
    held, total = vault.connect(), 0
    for name in held.names() if held else ():
        if (descriptor := held.open(name)) is not None:
            total += os.fstat(descriptor).st_blocks * 512
            os.close(descriptor)
    return total / _NEIGHBOURS


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def watch_memory() -> Callable[[], float]:
    """Gives a function for this rank's peak growth from now on, held copies included."""
    reset_peak()
    resident, shared = _status("VmRSS"), _status("RssShmem")

    def peak() -> float:
        unmapped = max(0, _held_bytes() - (_status("RssShmem") - shared))
        return _status("VmHWM") - resident + unmapped

    return peak
