"""Work that runs beside the backward pass, on torch's own memory.

A plain collective is issued with `wait=False`. The backend's all-reduce is more than that: it
converts tensors, may make several calls, and completes a future. So it is the function of an op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from paradev.core.pending import PendingOp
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


def run_unless_overlapped(device: ParallelDevice, pending: PendingOp) -> None:
    """Runs a pending call here, if shared memory would leave a second thread no core."""
    cores = cores_per_rank(list(device._group.hub.neighbours.values()))
    if device._group.transport == "shared memory" and cores <= torch.get_num_threads():
        first_failure([pending])  # The next join raises it again.


def first_failure(started: Iterable[PendingOp]) -> Exception | None:
    """Joins them all, so that none is left for `close` to raise."""
    first = None
    for pending in started:
        try:
            pending.join()
        except Exception as error:
            first = first or error
    return first
