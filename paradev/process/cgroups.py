"""The control groups that hold this process, and the limits that they put on its CPU time.

A container's limit leaves every core visible, so a program that counts cores takes too many.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROCESS = Path("/proc/self")


class Quota(NamedTuple):
    """One group's limit on CPU time."""

    group: int
    """The same for every process that shares this quota, in whatever namespace."""
    cores: float


def usable_cores() -> int:
    """Says how many threads this process and its children can keep running."""
    limits = [len(os.sched_getaffinity(0)), *(quota.cores for quota in cpu_quotas())]
    return max(1, int(min(limits)))


def cpu_quotas() -> Iterator[Quota]:
    for folder in folders("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # Version 2's, then version 1's.
        match " ".join(_text(folder / name) for name in names).split():
            case [allowed, period] if allowed.isdecimal():  # No limit is "max" or "-1".
                yield Quota(folder.stat().st_ino, int(allowed) / int(period))


def folders(controller: str, pid: int | None = None) -> list[Path]:
    """Gives the folder of our group in that controller's hierarchy, then its visible ancestors.

    With `pid`, the group is that process's.
    """
    process = _PROCESS if pid is None else _PROCESS.with_name(str(pid))
    groups = {}
    for line in _text(process / "cgroup").split("\n")[:-1]:
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    # A controller belongs to version 2, which has no name here, unless version 1 has taken it.
    is_version_1 = controller in groups
    if (group := groups.get(controller, groups.get(""))) is None or ".." in group.parts:
        return []
    found: list[Path] = []
    for line in _text(_PROCESS / "mountinfo").split("\n")[:-1]:
        _, _, _, root, place, *_, kind, _, options = map(_unescaped, line.split(" "))
        holds_it = kind == "cgroup" and controller in options.split(",")
        if (holds_it if is_version_1 else kind == "cgroup2") and group.is_relative_to(root):
            below = group.relative_to(root)
            found = max(found, [Path(place, part) for part in (below, *below.parents)], key=len)
    return found


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), field)
