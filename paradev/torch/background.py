"""Collectives that run on the executor's thread, on torch's own memory.

`start_execute("all_reduce", x)` would copy `x`. A function that is given to an op is not copied,
and its collectives keep their place in the order of the device's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from paradev.core.pending import FinishedOp, PendingOp
from paradev.ops.plugins.registration import register_op
from paradev.parallel_device import ParallelDevice
from paradev.transport.peers import cores_per_rank


@register_op("torch_collective", outputs=0)
def _run(*, work: Callable[[], object]) -> None:
    work()


def start(device: ParallelDevice, work: Callable[[], object]) -> PendingOp:
    return device.start_execute("torch_collective", work=work)


def run_now(device: ParallelDevice, work: Callable[[], object]) -> None:
    """Runs `work` on this thread, in a way that pairs with a peer's `start`."""
    device.execute("torch_collective", work=work)


def start_or_run(device: ParallelDevice, work: Callable[[], object]) -> PendingOp:
    """Starts `work`, or runs it here if shared memory would leave a second thread no core."""
    hub = device._group.hub
    cores = cores_per_rank(list(hub.neighbours.values()))
    if device._group.transport != "shared memory" or cores > torch.get_num_threads():
        return start(device, work)
    try:
        run_now(device, work)
    except Exception as error:
        return FinishedOp(None, error)
    return FinishedOp(None)


def first_failure(started: Iterable[PendingOp]) -> Exception | None:
    """Joins them all, so that none is left for `close` to raise."""
    first = None
    for pending in started:
        try:
            pending.join()
        except Exception as error:
            first = first or error
    return first
