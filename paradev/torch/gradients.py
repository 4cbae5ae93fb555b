"""Averaging a model's gradients over a device, while each backward pass runs.

Buckets are a function of the model alone, and start in order, so ranks agree on them whatever each
one's pass has used. A bucket is a dict of views of the gradients: nothing is gathered into a flat
buffer. Its means land in arrays that become the new `.grad`s, and the old ones are freed at once.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from paradev.core.pending import PendingOp
from paradev.parallel_device import ParallelDevice
from paradev.status import Code, StatusError
from paradev.torch import background
from paradev.torch.batches import Dealer
from paradev.torch.leaves import as_gradient, from_torch, to_torch
from paradev.torch.pitfalls import DRIFT, DriftWatch, Pitfalls
from paradev.values.arrays import Array
from paradev.values.leaves import contiguous

# Each bucket costs a hand-over between threads, and the last overlaps with nothing.
BUCKET_BYTES = 8 * 2**20

_USAGE = "(usage)"
_DENSE, _SPARSE, _LATE = range(3)


class _Entry:
    """A parameter, and the array for its mean gradient."""

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name, self.parameter = name, parameter
        self._array: Array | None = None

    def array_for(self, gradient: Array) -> Array:
        """Gives the last pass's array, to spare page faults, unless a tensor still lies on it."""
        is_free = self._array is not None and sys.getrefcount(self._array) == 2
        array = self._array if is_free else None
        if array is None or (array.dtype, array.shape) != (gradient.dtype, gradient.shape):
            array = self._array = np.empty(gradient.shape, gradient.dtype)
        return array


def _plan_buckets(entries: Iterable[_Entry]) -> list[list[_Entry]]:
    """Fills buckets from the last parameter to the first, as gradients usually come."""
    buckets: list[list[_Entry]] = []
    room = 0
    for entry in reversed(list(entries)):
        if not buckets or entry.parameter.nbytes > room:
            buckets.append([])
            room = BUCKET_BYTES
        buckets[-1].append(entry)
        room -= entry.parameter.nbytes
    return buckets


class _Pass:
    """The averaging of one backward pass, in which this rank's gradients count `scale` times.

    The numbers of `probe` are averaged too, into `probe_means`.
    """

    def __init__(
        self,
        device: ParallelDevice,
        buckets: list[list[_Entry]],
        scale: float,
        name: str,
        probe: tuple[int, int],
    ) -> None:
        self._device, self._buckets, self._scale = device, buckets, scale
        self._average: Callable[..., Any] = functools.partial(
            device.all_reduce, op="mean", name=name
        )
        self._places = {entry: i for i, entry in enumerate(s for b in buckets for s in b)}
        self._usage = np.zeros((len(self._places) + 1, 3), np.float32)
        self._usage[-1, :2] = self.probe = probe
        self.probe_means: list[float] = []
        self._awaited = [set(bucket) for bucket in buckets]
        self._bucket_of = {entry: i for i, bucket in enumerate(buckets) for entry in bucket}
        self._means: dict[_Entry, Array] = {}
        self.started: list[PendingOp] = []

    def note_ready(self, entry: _Entry) -> None:
        # First, so that the user's own hooks on this parameter still find its gradient.
        while len(self.started) < self._bucket_of[entry] and not self._awaited[len(self.started)]:
            self._start_next()
        self._awaited[self._bucket_of[entry]].discard(entry)

    def finish(self) -> None:
        """Leaves the means in `.grad`, or after a failure None."""
        try:
            self._finish()
        except BaseException:
            for entry in self._places:
                entry.parameter.grad = None
            raise

    def _finish(self) -> None:
        while len(self.started) < len(self._buckets) - 1:
            self._start_next()
        inputs, outputs = self._take(self._buckets[-1])
        for entry, place in self._places.items():
            # A re-entrant checkpoint can add to a gradient after its bucket has left.
            self._usage[place, _LATE] = entry.parameter.grad is not None
        usage = np.empty_like(self._usage)
        inputs[_USAGE], outputs[_USAGE] = self._usage, usage
        if failure := background.first_failure(self.started):
            raise failure
        self._average(inputs, out=outputs)
        late = []
        *rows, self.probe_means = usage.tolist()
        for entry, (is_dense, is_sparse, is_late) in zip(self._places, rows, strict=True):
            if is_dense or is_sparse:
                mean = to_torch(self._means[entry])
                mean = as_gradient(mean, entry.parameter, is_sparse=not is_dense)
                if is_late:
                    late.append((entry, mean))
                else:
                    entry.parameter.grad = mean
            elif is_late:
                late.append((entry, None))
        if late:
            self._add_late(late)

    def _add_late(self, late: list[tuple[_Entry, Tensor | None]]) -> None:
        inputs, outputs = self._take([entry for entry, _ in late])
        self._average(inputs, out=outputs)
        for entry, earlier in late:
            mean = as_gradient(to_torch(self._means[entry]), entry.parameter, is_sparse=False)
            entry.parameter.grad = mean if earlier is None else mean.add_(earlier)

    def _start_next(self) -> None:
        inputs, outputs = self._take(self._buckets[len(self.started)])
        self.started.append(self._average(inputs, out=outputs, wait=False))
        background.run_unless_overlapped(self._device, self.started[-1])

    def _take(self, bucket: list[_Entry]) -> tuple[dict[str, Array], dict[str, Array]]:
        inputs, outputs = {}, {}
        for entry in bucket:
            parameter = entry.parameter
            gradient, parameter.grad = parameter.grad, None
            if gradient is None or not self._scale:  # Zero times NaN would count.
                gradient = parameter.new_zeros(parameter.shape, device="cpu")
            else:
                self._usage[self._places[entry], _SPARSE if gradient.is_sparse else _DENSE] = 1
                gradient = gradient.to_dense() if gradient.is_sparse else gradient
                gradient = gradient if self._scale == 1 else gradient * self._scale
            inputs[entry.name] = array = contiguous(from_torch(gradient))
            outputs[entry.name] = self._means[entry] = entry.array_for(array)
        return inputs, outputs


class Averager:
    """Hooks a model's parameters, so that its backward passes leave the ranks' mean gradients.

    It owns the buckets and the running pass. The hooks run on autograd's thread while the script
    waits in `backward`, so there is no lock. Making it is not collective.

    `on_pass` is called as each averaged pass begins. `hooks` has handles by parameter, and this
    model's take the place of those that are there.
    """

    def __init__(
        self,
        model: Module,
        device: ParallelDevice,
        dealer: Dealer,
        hooks: WeakIdKeyDictionary,
        on_pass: Callable[[], None],
    ) -> None:
        self._model, self._device, self._dealer, self._on_pass = model, device, dealer, on_pass
        self._entries = [_Entry(name, parameter) for name, parameter in model.named_parameters()]
        self.pitfalls = Pitfalls(device)
        self._drift = DriftWatch(model, functools.partial(self.pitfalls.warn, DRIFT))
        self._trained: list[_Entry] = []
        self._buckets: list[list[_Entry]] = []
        self.is_accumulating = self._has_unreduced = False
        self._running: weakref.ref[_Pass] | None = None
        for entry in self._entries:
            self._add_hook(entry, hooks)

    def settle(self) -> None:
        """Averages what has accumulated."""
        if self._has_unreduced:
            self._finish(self._begin())

    def _add_hook(self, entry: _Entry, hooks: WeakIdKeyDictionary) -> None:
        parameter, is_trained = entry.parameter, entry.parameter.requires_grad
        if parameter.is_floating_point() or parameter.is_complex():
            parameter.requires_grad_(True)  # A frozen parameter may thaw later.
            if parameter in hooks:
                hooks[parameter].remove()
            register = parameter.register_post_accumulate_grad_hook
            hooks[parameter] = register(lambda _: self._on_gradient(entry))
            parameter.requires_grad_(is_trained)

    def _on_gradient(self, entry: _Entry) -> None:
        group = self._device._group
        if (
            group.size == 1 or group.gate.barred_because
        ):  # `step.sum` adds gradients in its own way.
            return
        running = self._running and self._running()
        if not running:
            if self.is_accumulating:
                self._has_unreduced = True
                return
            # Autograd holds the only lasting reference, and drops it if the pass fails.
            self._on_pass()
            running = self._begin()
            on_drop = weakref.finalize(running, self._give_up, running.started)
            on_drop.atexit = False
            self._running = weakref.ref(running)
            finish = functools.partial(self._finish, running, on_drop)
            torch.autograd.Variable._execution_engine.queue_callback(finish)
        running.note_ready(entry)

    def _begin(self) -> _Pass:
        trained = [entry for entry in self._entries if entry.parameter.requires_grad]
        if trained != self._trained:
            self._trained, self._buckets = trained, _plan_buckets(trained)
        self._has_unreduced = False
        scale, name = 1.0, "gradients"
        if deal := self._dealer.deal:
            size, total = self._device.size, sum(deal.counts)
            if len(deal.counts) != size:  # The device has shrunk since, and lost some examples.
                total = self._device.all_reduce(deal.own, name="examples") or 1
            scale, name = deal.own * size / total, f"gradients of batch {deal.number}"
        return _Pass(self._device, self._buckets, scale, name, self._drift.probe())

    def _finish(self, running: _Pass, on_drop: weakref.finalize[..., _Pass] | None = None) -> None:
        self._running = None
        if on_drop:
            on_drop.detach()
        running.finish()
        self._drift.compare(running.probe, running.probe_means)
        share_buffers(self._model, self._device)

    def _give_up(self, started: list[PendingOp]) -> None:
        """Aborts, or the peers would wait for the rest of this pass, and take the next for it."""
        if self._device._group.step is None:  # A step that fails frees the peers itself.
            with contextlib.suppress(StatusError):
                self._device.abort_collectives(Code.ABORTED, "the backward pass failed")
            background.first_failure(started)


def share_buffers(model: Module, device: ParallelDevice) -> None:
    if buffers := dict(model.named_buffers()):
        copy_from_rank_0(device, buffers, "buffers")


def copy_from_rank_0(device: ParallelDevice, tensors: dict[str, Tensor], name: str) -> None:
    own = {key: tensor.detach() for key, tensor in tensors.items()}
    theirs = device.broadcast(own, name=name)
    for key, tensor in tensors.items():
        tensor.data.copy_(theirs[key])  # Unseen by autograd, which may have saved the tensor.
