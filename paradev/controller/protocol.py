"""What a controller and its workers say to each other.

Messages are plain tuples of built-in values, since those pickle several times faster than named
ones. Whatever comes from the user is pickled apart, so that it can fail only its own op.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from paradev.config.layout import TaskId
from paradev.config.settings import DeviceOptions, ExecutorSettings
from paradev.process.frames import is_ours
from paradev.status import Status, StatusError, status_of

# To a worker.
BATCH = "batch"  # lane, device, the first serial, instructions
CANCEL = "cancel"  # lane, device, the first and the last serial
ABORT = "abort"  # device, status
DEFINE = "define"  # an op's number, its name if it is registered, the op pickled or why it is not
FORGET = "forget"  # an op's number
STOP = "stop"

# From a worker.
HELLO = "hello"  # what opening the device came to
ACK = "ack"  # lane, the last serial that is over, its reply or failure, the members if they changed

Instruction = tuple[str, tuple[object, ...], int, list[int] | None]
"""The name of a method of `Handlers`, its arguments, its mode, and the tensors to free first."""

# The bits of a mode.
REPLIES = 1
"""The controller waits for this one, and its failure is its own. Otherwise a failure is that of
all behind it on the lane."""
NUMBERED = 2
"""It takes a place among the device's collectives, even if it is dropped."""
ALWAYS = 4
"""It runs behind a failure, and cannot be dropped."""
ALONE = 8
"""Another lane is using the device's collectives, so this one may not."""
ATTENDED = 16
"""The controller's only thread waits for this one, so no other work can come and free it."""


DEVICE = 0
"""Stands for the device itself, among the numbers of tensors."""


class Greeting(NamedTuple):
    """What a controller needs to know of a device that its workers have opened."""

    switches: ExecutorSettings
    timeout: float
    options: DeviceOptions
    tasks: dict[int, TaskId]
    pids: dict[int, int]
    """The process ids of the members on this host."""


Form = tuple[np.dtype, tuple[int, ...]] | str | None
"""A component's dtype and shape, or the name of a type that is no array, or None if it has none."""


class Failure(NamedTuple):
    """How an instruction failed on one worker."""

    status: Status
    ranks: tuple[int, ...] = ()
    statuses: tuple[Status, ...] = ()
    """Not empty if the ranks have already settled among themselves what went wrong."""
    text: str = ""
    is_lasting: bool = False
    """Whether this rank knows of an abort or a loss, which only the user may clear."""
    notes: tuple[str, ...] = ()
    """Such as the flight record."""


def failure_of(error: BaseException, is_lasting: bool = False) -> Failure:
    trace = error.__traceback__
    while trace and is_ours(trace.tb_frame.f_code.co_filename):  # They would bury the user's.
        trace = trace.tb_next
    error.__traceback__ = trace
    if isinstance(error, StatusError):
        notes = tuple(map(str, getattr(error, "__notes__", ())))
        return Failure(status_of(error), error.ranks, error.statuses, str(error), is_lasting, notes)
    return Failure(status_of(error), is_lasting=is_lasting)
