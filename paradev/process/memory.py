"""How much memory this process's host, or its container, has."""

import functools
import os
import re
from pathlib import Path

from paradev.process import cgroups

# The files of a group's limit and its use, and the part of that which is only a cache of files.
_VERSIONS = (
    ("memory.max", "memory.current", "(?:in)?active_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)


def total_bytes() -> int:
    return min([_physical_bytes(), *(limit for limit, _, _ in _limits())])


def available_bytes() -> int:
    """Says how much more can be taken before the kernel has to swap, or to kill a process."""
    found = [1024 * _sum_of("MemAvailable:", Path("/proc/meminfo"))]
    for limit, usage, cache in _limits():
        cached = _sum_of(cache, usage.with_name("memory.stat"))
        found.append(limit - int(usage.read_text()) + cached)
    return min(found)


def _physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def _limits() -> list[tuple[int, Path, str]]:
    return [
        (int(limit), folder / usage, cache)
        for folder in cgroups.folders("memory")
        for name, usage, cache in _VERSIONS
        if os.access(folder / name, os.R_OK)
        and (limit := (folder / name).read_text().strip()).isdecimal()
        and int(limit) < _physical_bytes()
    ]


def _sum_of(label: str, path: Path) -> int:
    return sum(map(int, re.findall(rf"^{label} +(\d+)", path.read_text(), re.MULTILINE)))
