"""The channel within a host. The work is done in native/.

The segment is a memfd, which peers open through /proc. It never has a name, so nothing is left
behind, and the size of /dev/shm does not limit it.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from paradev.native import _native
from paradev.process import syscalls
from paradev.process.ids import Rank, Seat

_has_warned = False


def create_segment(seats: int) -> int:
    """Gives the descriptor of a new segment with a region for each seat."""
    descriptor = syscalls.memfd_create("paradev")
    try:
        os.fchmod(descriptor, 0o600)
        # Reserved now, a lack of memory is an error here and not a bus error later.
        os.posix_fallocate(descriptor, 0, seats * _native.REGION_BYTES)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def attach_segment(
    pid: int,
    descriptor: int,
    seats: int,
    crowded: bool,
    sequence: _native.Sequence,
    check: Callable[[], float],
) -> _native.Segment:
    """Maps the segment that process `pid` holds open as `descriptor`."""
    with open(f"/proc/{pid}/fd/{descriptor}", "r+b", buffering=0) as file:
        return _native.Segment(file.fileno(), seats, crowded, sequence, check)


def warn_of_fallback(reason: str) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        logging.getLogger("paradev").warning(
            "paradev cannot share memory between ranks (%s), so it uses MPI alone", reason
        )


class SharedMemoryChannel:
    """The channel of ranks that share a host. `seats` has the seat of each."""

    def __init__(self, segment: _native.Segment, seats: list[Seat], rank: Rank) -> None:
        segment.seat(seats, rank)
        self.carrier = segment
        self._others = [other for other in range(len(seats)) if other != rank]
        self.abandon = segment.withdraw
        self.interrupt = segment.interrupt
        self.has_entered = segment.has_entered

    def suspects(self) -> list[Rank]:
        return [rank for rank in self._others if self.carrier.lags(rank)]
