"""Averaging the gradients of one backward pass, while it runs.

Buckets are a function of the model alone, and start in order, so ranks agree on them whatever each
one's pass has used. A bucket is a dict of views of the gradients: nothing is gathered into a flat
buffer. Its means land in arrays that become the new `.grad`s, and the old ones are freed at once.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from paradev.core.pending import PendingOp
from paradev.parallel_device import ParallelDevice
from paradev.torch import background
from paradev.torch.leaves import as_gradient, from_torch, to_torch
from paradev.values.arrays import Array
from paradev.values.leaves import contiguous

# Each bucket costs a hand-over between threads, and the last overlaps with nothing.
BUCKET_BYTES = 8 * 2**20

_USAGE = "(usage)"
_DENSE, _SPARSE, _LATE = range(3)


class Slot:
    """A parameter, and the array for its mean gradient."""

    def __init__(self, name: str, parameter: Any) -> None:
        self.name, self.parameter = name, parameter
        self._array: Array | None = None

    def array_for(self, gradient: Array) -> Array:
        """The last pass's, which spares its page faults, unless a tensor still lies on it."""
        is_free = self._array is not None and sys.getrefcount(self._array) == 2
        array = self._array if is_free else None
        if array is None or (array.dtype, array.shape) != (gradient.dtype, gradient.shape):
            array = self._array = np.empty(gradient.shape, gradient.dtype)
        return array


def plan_buckets(slots: Iterable[Slot]) -> list[list[Slot]]:
    """From the last parameter to the first, as gradients usually come."""
    buckets: list[list[Slot]] = []
    room = 0
    for slot in reversed(list(slots)):
        if not buckets or slot.parameter.nbytes > room:
            buckets.append([])
            room = BUCKET_BYTES
        buckets[-1].append(slot)
        room -= slot.parameter.nbytes
    return buckets


class Averaging:
    """This rank's gradients count `scale` times in a mean over the ranks.

    The numbers of `probe` are averaged too, into `probe_means`.
    """

    def __init__(
        self,
        device: ParallelDevice,
        buckets: list[list[Slot]],
        scale: float,
        name: str,
        probe: tuple[int, int],
    ) -> None:
        self._device, self._buckets, self._scale = device, buckets, scale
        self._average = functools.partial(device.all_reduce, op="mean", name=name)
        self._places = {slot: i for i, slot in enumerate(s for b in buckets for s in b)}
        self._usage = np.zeros((len(self._places) + 1, 3), np.float32)
        self._usage[-1, :2] = self.probe = probe
        self.probe_means: list[float] = []
        self._awaited = [set(bucket) for bucket in buckets]
        self._bucket_of = {slot: i for i, bucket in enumerate(buckets) for slot in bucket}
        self._means: dict[Slot, Array] = {}
        self.started: list[PendingOp] = []

    def note_ready(self, slot: Slot) -> None:
        # First, so that the user's own hooks on this parameter still find its gradient.
        while len(self.started) < self._bucket_of[slot] and not self._awaited[len(self.started)]:
            self._start_next()
        self._awaited[self._bucket_of[slot]].discard(slot)

    def finish(self) -> None:
        """Leaves the means in `.grad`, or after a failure None."""
        try:
            self._finish()
        except BaseException:
            for slot in self._places:
                slot.parameter.grad = None
            raise

    def _finish(self) -> None:
        while len(self.started) < len(self._buckets) - 1:
            self._start_next()
        inputs, outputs = self._take(self._buckets[-1])
        for slot, place in self._places.items():
            # A re-entrant checkpoint can add to a gradient after its bucket has left.
            self._usage[place, _LATE] = slot.parameter.grad is not None
        usage = np.empty_like(self._usage)
        inputs[_USAGE], outputs[_USAGE] = self._usage, usage
        if failure := background.first_failure(self.started):
            raise failure
        self._average(inputs, out=outputs)
        late = []
        *rows, self.probe_means = usage.tolist()
        for slot, (is_dense, is_sparse, is_late) in zip(self._places, rows, strict=True):
            if is_dense or is_sparse:
                mean = to_torch(self._means[slot])
                mean = as_gradient(mean, slot.parameter, is_sparse=not is_dense)
                if is_late:
                    late.append((slot, mean))
                else:
                    slot.parameter.grad = mean
            elif is_late:
                late.append((slot, None))
        if late:
            self._add_late(late)

    def _add_late(self, late: list[tuple[Slot, Any]]) -> None:
        inputs, outputs = self._take([slot for slot, _ in late])
        self._average(inputs, out=outputs)
        for slot, earlier in late:
            mean = as_gradient(to_torch(self._means[slot]), slot.parameter, is_sparse=False)
            slot.parameter.grad = mean if earlier is None else mean.add_(earlier)

    def _start_next(self) -> None:
        inputs, outputs = self._take(self._buckets[len(self.started)])
        # No reference to `self`, whose end tells of a failed pass.
        work = functools.partial(self._average, inputs, out=outputs)
        self.started.append(background.start_or_run(self._device, work))

    def _take(self, bucket: list[Slot]) -> tuple[dict[str, Array], dict[str, Array]]:
        inputs, outputs = {}, {}
        for slot in bucket:
            parameter = slot.parameter
            gradient, parameter.grad = parameter.grad, None
            if gradient is None or not self._scale:  # Zero times NaN would count.
                gradient = parameter.new_zeros(parameter.shape, device="cpu")
            else:
                self._usage[self._places[slot], _SPARSE if gradient.is_sparse else _DENSE] = 1
                gradient = gradient.to_dense() if gradient.is_sparse else gradient
                gradient = gradient if self._scale == 1 else gradient * self._scale
            inputs[slot.name] = array = contiguous(from_torch(gradient))
            outputs[slot.name] = self._means[slot] = slot.array_for(array)
        return inputs, outputs
