"""The kernel's counts of the processes that it has killed for lack of memory."""

import contextlib
import re
from pathlib import Path

from paradev.process import cgroups

_COUNTERS = ("memory.events", "memory.oom_control")  # Version 2's, then version 1's.


class MemoryKills:
    def __init__(self, pid: int) -> None:
        """Counts for the children of that process."""
        groups = cgroups.folders("memory", pid)[:1]
        self._counters = {group / name: "its cgroup" for group in groups for name in _COUNTERS}
        self._counters[Path("/proc/vmstat")] = "its host"
        self._before = self._count()[0]

    def since_then(self) -> str | None:
        """Where memory has run out since this object was made, if it has."""
        count, where = self._count()
        return where if count > self._before else None

    def _count(self) -> tuple[int, str]:
        """The nearest count that can be read. The host's includes other people's jobs."""
        for path, where in self._counters.items():
            with contextlib.suppress(OSError):
                if found := re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE):
                    return int(found[1]), where
        return 0, ""
