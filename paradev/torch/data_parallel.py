"""Making a one-process training loop data parallel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from paradev.parallel_device import ParallelDevice
from paradev.status import FailedPreconditionError, InvalidArgumentError
from paradev.torch import pitfalls
from paradev.torch.batches import ShardedLoader, in_lockstep
from paradev.torch.dealer import Dealer
from paradev.torch.gradients import Averager, copy_from_rank_0, share_buffers
from paradev.torch.randomness import OwnStreams

# By parameter, so that a model's new DataParallel takes the place of its last.
_hooks = WeakIdKeyDictionary()
_dealers = WeakIdKeyDictionary()  # by device
_streams = WeakIdKeyDictionary()  # by device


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
        device.all_reduce(dict.fromkeys(parameters, 0), name="the names of the parameters")
        for name, parameter in parameters.items():  # One at a time, for the sake of memory.
            copy_from_rank_0(device, {name: parameter}, "weights")
        share_buffers(model, device)
        self._dealer: Dealer = _dealers.setdefault(device, Dealer())
        self._averager = Averager(model, device, self._dealer, _hooks, self._on_pass)
        self._dealer.add_settler(self._averager.settle)
        self._streams: OwnStreams = _streams.setdefault(device, OwnStreams(device))
        self._streams.compare_seeds(device)
        if device.size > 1:
            self._streams.attach(model)
        self._is_first_pass, self._has_drawn = True, False

    @property
    def examples(self) -> int:
        """In the whole batch that `shard` or `lockstep` dealt last."""
        if not (deal := self._dealer.deal):
            raise FailedPreconditionError("examples is known inside a shard or lockstep loop only")
        return sum(deal.counts)

    def shard(self, loader: Any, *, fill: bool = True) -> ShardedLoader:
        """A loader that gives each rank its part of every batch of `loader`, a DataLoader.

        A rank with no part of a short batch gets a filler whose gradients do not count, or without
        `fill` skips that batch.
        """
        # It cannot train on one row, which the whole batch would not have asked of it.
        has_norm = any(isinstance(each, torch.nn.BatchNorm1d) for each in self._model.modules())
        least = 2 if has_norm else 1
        return ShardedLoader(
            self._device, self._dealer, self._streams, loader, fill=fill, least=least
        )

    def lockstep(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields this rank's own batches, then fillers for as long as any other rank has more."""
        return in_lockstep(self._device, self._dealer, self._streams, batches)

    def mean(self, value: Any) -> Any:
        """The mean over the whole batch, of each rank's mean over its part. Collective."""
        weight = deal.own if (deal := self._dealer.deal) else None
        return self._device.all_reduce(value, "mean", weight=weight, name="mean over the batch")

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward passes in this block send nothing. The next one outside it averages the sum."""
        outer, self._averager.is_accumulating = self._averager.is_accumulating, True
        try:
            yield
        finally:
            self._averager.is_accumulating = outer

    def _on_pass(self) -> None:
        found = self._averager.pitfalls
        if self._dealer.note_pass():
            found.warn(pitfalls.STORED)
        # A loader of the script's own draws a seed for each epoch, so once proves nothing there.
        had_drawn, self._has_drawn = self._has_drawn, self._streams.has_drawn_alike()
        if self._has_drawn and (self._dealer.deal or had_drawn):
            found.warn(pitfalls.DRAWS)
        if self._is_first_pass:
            self._is_first_pass = False
            found.inspect(self._model, _hooks)
