"""The jobs and tasks of a cluster, and the names of their devices."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paradev.status import InvalidArgumentError, NotFoundError

_JOB_NAME = r"[A-Za-z][\w-]*"
_DEVICE_NAME = re.compile(
    rf"/job:({_JOB_NAME})(?:/replica:0)?/task:(\d{{1,10}})(?:/(?:device:)?(\w+):0)?"
)
_DEFAULT_JOB = "worker"


class TaskId(NamedTuple):
    """A process's name in its cluster, which it keeps through splits and shrinks."""

    job: str
    number: int
    device_type: str = "CPU"

    def __str__(self) -> str:
        return f"/job:{self.job}/replica:0/task:{self.number}/device:{self.device_type}:0"

    @classmethod
    def named(cls, name: object, device_type: str = "CPU") -> TaskId:
        """Parses a name. The replica and the device may be left out: a task has one of each."""
        match = _DEVICE_NAME.fullmatch(name) if isinstance(name, str) else None
        if not match or (match[3] or "CPU").upper() not in ("CPU", device_type):
            raise InvalidArgumentError(
                f"a device name reads /job:J/replica:0/task:T/device:{device_type}:0, not "
                f"{name!r:.200}"
            )
        return cls(match[1], int(match[2]), device_type)


def rank_named(name: object, tasks: Sequence[TaskId]) -> int:
    """Finds a device name among a device's tasks, which are in rank order."""
    if (task := TaskId.named(name, tasks[0].device_type)) not in tasks:
        raise NotFoundError(f"this device has no {task}. Its tasks are {_census(tasks)}.")
    return tasks.index(task)


def checked_job(name: object, tasks: Sequence[TaskId]) -> str:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a job is named by a string, not {name!r:.80}")
    if all(task.job != name for task in tasks):
        raise NotFoundError(f"this device has no job {name!r}. Its tasks are {_census(tasks)}.")
    return name


def _census(tasks: Sequence[TaskId]) -> str:
    counts = Counter(task.job for task in tasks)
    return ", ".join(f"{count} of {job}" for job, count in counts.items())


@dataclass(frozen=True)
class Layout:
    """The jobs of a cluster. A task's rank is its number plus the tasks of earlier jobs."""

    jobs: tuple[tuple[str, int], ...]
    """Each job's name and number of tasks, in the order of their ranks."""

    def __post_init__(self) -> None:
        for name, count in Counter(name for name, _ in self.jobs).items():
            if not re.fullmatch(_JOB_NAME, name):
                raise InvalidArgumentError(
                    f"a job's name is a letter, then letters, digits, _ or -, not {name!r:.80}"
                )
            if count > 1:
                raise InvalidArgumentError(f"the cluster has {count} jobs named {name!r}")

    @classmethod
    def of_one_job(cls, size: int) -> Layout:
        """Gives the layout of a device that was given no cluster."""
        return cls(((_DEFAULT_JOB, size),))

    def __str__(self) -> str:
        return ", ".join(f"{name}: {count}" for name, count in self.jobs)

    @property
    def size(self) -> int:
        return sum(count for _, count in self.jobs)

    def tasks(self) -> list[TaskId]:
        """Gives the tasks in rank order."""
        return [TaskId(name, number) for name, count in self.jobs for number in range(count)]

    def rank_of(self, task: TaskId) -> int:
        first = 0
        for name, count in self.jobs:
            if name == task.job and 0 <= task.number < count:
                return first + task.number
            first += count
        raise InvalidArgumentError(
            f"the cluster ({self}) has no task {task.number} in a job {task.job!r}"
        )

    def check_fits(self, size: int) -> None:
        if size != self.size:
            raise InvalidArgumentError(
                f"the cluster has {self.size} task(s) ({self}), but the device has {size} "
                f"rank(s). Launch one rank for each task, as with `paradev run -n {self.size}`."
            )
