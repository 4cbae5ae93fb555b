"""Who has come to open a device, before there is any link on which to ask them.

The user's communicator is not ours to send on, so each rank signs in with the launcher's name
service instead.
"""

from __future__ import annotations

import zlib
from collections import Counter

from paradev.process import launch
from paradev.transport import mpi

_meetings: Counter[int] = Counter()  # by communicator, so that old signatures do not count


class Arrivals:
    def __init__(self, comm: object) -> None:
        """Signs this rank in. It starts MPI where opening a device would."""
        self._names: list[str] = []
        self._rank = 0
        if comm is None and not (launch.is_launched() or mpi.is_running()):
            return
        parent = mpi.start() if comm is None else mpi.checked_communicator(comm)
        members, self._rank = mpi.launch_ranks(parent), parent.rank
        key = zlib.crc32(repr(members).encode())
        _meetings[key] += 1
        names = [f"paradev-{key}-{_meetings[key]}-{member}" for member in members]
        if len(names) > 1 and mpi.publish(names[self._rank]):
            self._names = names

    def missing(self) -> list[int]:
        """Empty where the launcher has no name service."""
        return [rank for rank, name in enumerate(self._names) if not mpi.is_published(name)]

    def is_first(self) -> bool:
        """Whether no lower rank has come, which would speak for this one."""
        return not any(map(mpi.is_published, self._names[: self._rank]))
