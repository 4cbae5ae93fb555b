"""Joining a cluster in several attempts.

Opening a device begins with a collective of MPI's, which cannot be withdrawn. So a rank makes one
offer, which stands through every attempt and pause: a late rank joins whenever it comes, and ranks
need not be in the same attempt. Each attempt that fails is logged, and the last one raises.
"""

from __future__ import annotations

import contextlib
import logging
import numbers
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from paradev.cluster.device_config import DeviceConfig
from paradev.collectives.call import checked_timeout
from paradev.config.layout import Layout
from paradev.process import launch
from paradev.status import DeadlineExceededError, InvalidArgumentError, name_ranks
from paradev.transport import mpi

T = TypeVar("T")

_FIRST_PAUSE, _GROWTH, _LONGEST_PAUSE = 1e-3, 1.3, 10.0
_GROWING_PAUSES = 36  # The next would be longer than the longest.
_MOST_NAMED = 8

_meetings: Counter[int] = Counter()  # by communicator, so that old signatures do not count


class Schedule(NamedTuple):
    """How long each attempt lasts, and how many follow the first."""

    timeout: float
    retries: int

    @staticmethod
    def pause_before(retry: int) -> float:
        """Retries count from 0."""
        return _FIRST_PAUSE * _GROWTH**retry if retry < _GROWING_PAUSES else _LONGEST_PAUSE

    @property
    def total(self) -> float:
        growing = min(self.retries, _GROWING_PAUSES)
        pauses = sum(map(self.pause_before, range(growing)))
        return (
            (self.retries + 1) * self.timeout + pauses + (self.retries - growing) * _LONGEST_PAUSE
        )


class _Arrivals:
    """Knows who has come to open a device, before there is a hub through which to ask them.

    The user's communicator is not ours to send on, so each rank signs in with the launcher's name
    service instead.
    """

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
        """Gives the ranks that have not come, or none if the launcher has no name service."""
        return [rank for rank, name in enumerate(self._names) if not mpi.is_published(name)]

    def is_first(self) -> bool:
        """Says whether no lower rank has come, which would speak for this one."""
        return not any(map(mpi.is_published, self._names[: self._rank]))


def join(
    open_device: Callable[[DeviceConfig], T],
    source: object,
    comm: object,
    timeout: float,
    retries: int,
) -> T:
    """Opens a device with the config in `source`, waiting for the others through all attempts."""
    if isinstance(retries, bool) or not isinstance(retries, numbers.Integral) or retries < 0:
        raise InvalidArgumentError(f"retries must be a whole number from 0, not {retries!r}")
    schedule = Schedule(checked_timeout(timeout), int(retries))
    config, arrivals = DeviceConfig(source), _Arrivals(comm)
    config.patience, layout = schedule.total, config.layout
    try:
        with _logging_attempts(schedule, arrivals, layout):
            return open_device(config)
    except DeadlineExceededError as error:
        missing = arrivals.missing()
        cause = _absence(missing, layout) if missing else error.message
        attempts = f"{retries + 1} attempt{'s' if retries else ''} of {timeout:g} s"
        message = f"could not join the cluster in {attempts}: {cause}"
        raise DeadlineExceededError(message, missing) from error


@contextlib.contextmanager
def _logging_attempts(
    schedule: Schedule, arrivals: _Arrivals, layout: Layout | None
) -> Iterator[None]:
    is_over = threading.Event()

    def keep_time() -> None:
        for retry in range(schedule.retries):
            if is_over.wait(min(schedule.timeout, threading.TIMEOUT_MAX)):
                return
            pause = schedule.pause_before(retry)
            if arrivals.is_first():
                logging.getLogger("paradev").warning(
                    "paradev: attempt %d of %d to join the cluster failed, retrying in %.3g s: %s",
                    *(retry + 1, schedule.retries + 1, pause, _absence(arrivals.missing(), layout)),
                )
            is_over.wait(pause)

    thread = threading.Thread(target=keep_time, name="paradev-join", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _absence(missing: list[int], layout: Layout | None) -> str:
    if not missing:
        return "some rank has not come"
    tasks = layout.tasks() if layout else []
    lines = [f"\n  rank {rank}: {tasks[rank]}" for rank in missing if rank < len(tasks)]
    return f"missing {name_ranks(missing)}{''.join(lines[:_MOST_NAMED])}"
