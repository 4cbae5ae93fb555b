"""Collectives that run beside the backward pass."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from paradev.core.pending import PendingOp
from paradev.parallel_device import ParallelDevice
from paradev.transport.peers import cores_per_rank


def lacks_a_core(device: ParallelDevice) -> bool:
    """Says whether a second thread's work in shared memory would only slow the first."""
    cores = cores_per_rank(list(device._group.hub.neighbours.values()))
    return device._group.transport == "shared memory" and cores <= torch.get_num_threads()


def run_unless_overlapped(device: ParallelDevice, pending: PendingOp) -> None:
    if lacks_a_core(device):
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
