"""Making a one-process training loop data parallel."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from paradev.executor.pending import PendingOp
from paradev.parallel_device import ParallelDevice
from paradev.status import Code, InvalidArgumentError, StatusError
from paradev.torch import background
from paradev.torch.batches import ShardedLoader, in_lockstep
from paradev.torch.buckets import Averaging, Slot, plan_buckets
from paradev.torch.dealer import Dealer

# By parameter, so that a model's new DataParallel takes the place of its last.
_hooks = WeakIdKeyDictionary()
_dealers = WeakIdKeyDictionary()  # by device


class DataParallel:
    """Gives `model` rank 0's weights, and has every backward pass leave the ranks' mean gradients.

    It wraps nothing: go on using `model`. Making it is collective.
    """

    def __init__(self, model: torch.nn.Module, device: ParallelDevice) -> None:
        if not isinstance(model, torch.nn.Module) or not isinstance(device, ParallelDevice):
            raise InvalidArgumentError(
                "DataParallel takes a torch module and a ParallelDevice, not "
                f"{type(model).__name__} and {type(device).__name__}"
            )
        self._model, self._device = model, device
        parameters = dict(model.named_parameters())
        self._slots = [Slot(name, parameter) for name, parameter in parameters.items()]
        self._trained: list[Slot] = []
        self._buckets: list[list[Slot]] = []
        self._dealer: Dealer = _dealers.setdefault(device, Dealer())
        self._dealer.add_settler(self._settle)
        self._is_accumulating = self._has_unreduced = False
        self._running: weakref.ref[Averaging] | None = None
        device.all_reduce(dict.fromkeys(parameters, 0), name="the names of the parameters")
        for name, parameter in parameters.items():  # One at a time, for the sake of memory.
            self._copy_from_rank_0({name: parameter}, "weights")
        self._share_buffers()
        for slot in self._slots:
            self._add_hook(slot)

    def shard(self, loader: Any, *, fill: bool = True) -> ShardedLoader:
        """A loader that gives each rank its part of every batch of `loader`, a DataLoader.

        A rank with no part of a short batch gets a filler whose gradients do not count, or without
        `fill` skips that batch.
        """
        # It cannot train on one row, which the whole batch would not have asked of it.
        has_norm = any(isinstance(each, torch.nn.BatchNorm1d) for each in self._model.modules())
        least = 2 if has_norm else 1
        return ShardedLoader(self._device, self._dealer, loader, fill=fill, least=least)

    def lockstep(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields this rank's own batches, then fillers for as long as any other rank has more."""
        return in_lockstep(self._device, self._dealer, batches)

    def mean(self, value: Any) -> Any:
        """The mean over the whole batch, of each rank's mean over its part. Collective."""
        weight = deal.own if (deal := self._dealer.deal) else None
        return self._device.all_reduce(value, "mean", weight=weight, name="mean over the batch")

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward passes in this block send nothing. The next one outside it averages the sum."""
        outer, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = outer

    def _settle(self) -> None:
        if self._has_unreduced:
            self._finish(self._begin())

    def _add_hook(self, slot: Slot) -> None:
        parameter, is_trained = slot.parameter, slot.parameter.requires_grad
        if parameter.is_floating_point() or parameter.is_complex():
            parameter.requires_grad_(True)  # A frozen parameter may thaw later.
            if parameter in _hooks:
                _hooks[parameter].remove()
            register = parameter.register_post_accumulate_grad_hook
            _hooks[parameter] = register(lambda _: self._on_gradient(slot))
            parameter.requires_grad_(is_trained)

    def _on_gradient(self, slot: Slot) -> None:
        group = self._device._group
        if group.size == 1 or group.barred_because:  # `step.sum` adds gradients in its own way.
            return
        if self._is_accumulating:
            self._has_unreduced = True
            return
        averaging = self._running and self._running()
        if not averaging:
            # Autograd holds the only lasting reference, and drops it if the pass fails.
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
        if not (deal := self._dealer.deal):
            return Averaging(self._device, self._buckets, 1, "gradients")
        size, total = self._device.size, sum(deal.counts)
        if len(deal.counts) != size:  # The device has shrunk since, and lost some examples.
            total = self._device.all_reduce(deal.own, name="examples") or 1
        name = f"gradients of batch {deal.number}"
        return Averaging(self._device, self._buckets, deal.own * size / total, name)

    def _finish(self, averaging: Averaging, on_drop: Any = None) -> None:
        self._running = None
        if on_drop:
            on_drop.detach()
        averaging.finish()
        self._share_buffers()

    def _give_up(self, started: list[PendingOp]) -> None:
        """Or the peers would wait for the rest of this pass, and then take the next for it."""
        if self._device._group.step is None:  # A step that fails frees the peers itself.
            with contextlib.suppress(StatusError):
                self._device.abort_collectives(Code.ABORTED, "the backward pass failed")
            background.first_failure(started)

    def _share_buffers(self) -> None:
        if buffers := dict(self._model.named_buffers()):
            self._copy_from_rank_0(buffers, "buffers")

    def _copy_from_rank_0(self, tensors: dict[str, Any], name: str) -> None:
        own = {key: tensor.detach() for key, tensor in tensors.items()}
        theirs = self._device.broadcast(own, name=name)
        for key, tensor in tensors.items():
            tensor.data.copy_(theirs[key])  # Unseen by autograd, which may have saved the tensor.
