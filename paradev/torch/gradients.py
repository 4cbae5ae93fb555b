"""The hooks that have a model's backward passes average its gradients over a device."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from paradev.core.pending import PendingOp
from paradev.parallel_device import ParallelDevice
from paradev.status import Code, StatusError
from paradev.torch import background
from paradev.torch.buckets import Averaging, Slot, plan_buckets
from paradev.torch.dealer import Dealer
from paradev.torch.pitfalls import DRIFT, DriftWatch, Pitfalls


class Averager:
    """Making it is not collective. `on_pass` is called as each averaged backward pass begins.

    `hooks` has handles by parameter. This model's take the place of those that are there.
    """

    def __init__(
        self,
        model: Any,
        device: ParallelDevice,
        dealer: Dealer,
        hooks: Any,
        on_pass: Callable[[], None],
    ) -> None:
        self._model, self._device, self._dealer, self._on_pass = model, device, dealer, on_pass
        self._slots = [Slot(name, parameter) for name, parameter in model.named_parameters()]
        self.pitfalls = Pitfalls(device)
        self._drift = DriftWatch(model, functools.partial(self.pitfalls.warn, DRIFT))
        self._trained: list[Slot] = []
        self._buckets: list[list[Slot]] = []
        self.is_accumulating = self._has_unreduced = False
        self._running: weakref.ref[Averaging] | None = None
        for slot in self._slots:
            self._add_hook(slot, hooks)

    def settle(self) -> None:
        """Averages what has accumulated."""
        if self._has_unreduced:
            self._finish(self._begin())

    def _add_hook(self, slot: Slot, hooks: Any) -> None:
        parameter, is_trained = slot.parameter, slot.parameter.requires_grad
        if parameter.is_floating_point() or parameter.is_complex():
            parameter.requires_grad_(True)  # A frozen parameter may thaw later.
            if parameter in hooks:
                hooks[parameter].remove()
            register = parameter.register_post_accumulate_grad_hook
            hooks[parameter] = register(lambda _: self._on_gradient(slot))
            parameter.requires_grad_(is_trained)

    def _on_gradient(self, slot: Slot) -> None:
        group = self._device._group
        if group.size == 1 or group.barred_because:  # `step.sum` adds gradients in its own way.
            return
        averaging = self._running and self._running()
        if not averaging:
            if self.is_accumulating:
                self._has_unreduced = True
                return
            # Autograd holds the only lasting reference, and drops it if the pass fails.
            self._on_pass()
            averaging = self._begin()
            on_drop = weakref.finalize(averaging, self._give_up, averaging.started)
            on_drop.atexit = False
            self._running = weakref.ref(averaging)
            finish = functools.partial(self._finish, averaging, on_drop)
            torch.autograd.Variable._execution_engine.queue_callback(finish)
        averaging.note_ready(slot)

    def _begin(self) -> Averaging:
        trained = [slot for slot in self._slots if slot.parameter.requires_grad]
        if trained != self._trained:
            self._trained, self._buckets = trained, plan_buckets(trained)
        self._has_unreduced = False
        scale, name = 1.0, "gradients"
        if deal := self._dealer.deal:
            size, total = self._device.size, sum(deal.counts)
            if len(deal.counts) != size:  # The device has shrunk since, and lost some examples.
                total = self._device.all_reduce(deal.own, name="examples") or 1
            scale, name = deal.own * size / total, f"gradients of batch {deal.number}"
        return Averaging(self._device, self._buckets, scale, name, self._drift.probe())

    def _finish(self, averaging: Averaging, on_drop: Any = None) -> None:
        self._running = None
        if on_drop:
            on_drop.detach()
        averaging.finish()
        self._drift.compare(averaging.probe, averaging.probe_means)
        share_buffers(self._model, self._device)

    def _give_up(self, started: list[PendingOp]) -> None:
        """Or the peers would wait for the rest of this pass, and then take the next for it."""
        if self._device._group.step is None:  # A step that fails frees the peers itself.
            with contextlib.suppress(StatusError):
                self._device.abort_collectives(Code.ABORTED, "the backward pass failed")
            background.first_failure(started)


def share_buffers(model: Any, device: ParallelDevice) -> None:
    if buffers := dict(model.named_buffers()):
        copy_from_rank_0(device, buffers, "buffers")


def copy_from_rank_0(device: ParallelDevice, tensors: dict[str, Any], name: str) -> None:
    own = {key: tensor.detach() for key, tensor in tensors.items()}
    theirs = device.broadcast(own, name=name)
    for key, tensor in tensors.items():
        tensor.data.copy_(theirs[key])  # Unseen by autograd, which may have saved the tensor.
