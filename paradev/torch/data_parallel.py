"""Making a one-process training loop data parallel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from paradev.parallel_device import ParallelDevice
from paradev.status import FailedPreconditionError, InvalidArgumentError
from paradev.torch import pitfalls, sharding
from paradev.torch.batches import Dealer, ShardedLoader, in_lockstep
from paradev.torch.gradients import Averager, copy_from_rank_0, share_buffers
from paradev.torch.randomness import OwnStreams

T = TypeVar("T")

# By parameter, so that a model's new DataParallel takes the place of its last.
_hooks = WeakIdKeyDictionary()
_dealers = WeakIdKeyDictionary()  # by device
_streams = WeakIdKeyDictionary()  # by device


class DataParallel:
    """Gives `model` rank 0's weights, and has each backward pass leave the ranks' mean gradients.

    ```python
    from paradev.torch import DataParallel

    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    parallel = DataParallel(model, device)
    for x in parallel.shard(torch.utils.data.DataLoader(torch.ones(20, 3), batch_size=8)):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        print(parallel.examples, parallel.mean(loss.item()))
    ```

    It wraps nothing: go on using `model`. Making it is collective, and it takes the place of the
    model's last. For several models, pass one `torch.nn.ModuleList`, or give each its own.

    Inside `shard` and `lockstep`, each rank's gradients are weighted by its number of examples in
    the batch that was fetched last. So do not fetch ahead or store batches. With any other loader,
    ranks count equally. Use it from one thread.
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
        sharding.devices.update((parameter, device) for parameter in parameters.values())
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
        """The number of examples in the whole batch that `shard` or `lockstep` dealt last."""
        if not (deal := self._dealer.deal):
            raise FailedPreconditionError("examples is known inside a shard or lockstep loop only")
        return sum(deal.counts)

    def shard(self, loader: DataLoader, *, fill: bool = True) -> ShardedLoader:
        """Gives a loader of this rank's part of each batch that rank 0's `loader` would give.

        ```python
        for x, y in parallel.shard(validation_loader, fill=False):
            correct += (model(x).argmax(1) == y).sum()
        correct = device.all_reduce(correct)
        ```

        Any finite sampler works, and so do workers. It refuses a `DistributedSampler`, and datasets
        whose length or `random_split` differs among ranks.

        A rank with no part of a short batch gets a filler whose gradients do not count, so that it
        still takes the optimiser's step. Without `fill` it skips that batch, as evaluation wants.
        """
        # It cannot train on one row, which the whole batch would not have asked of it.
        has_norm = any(isinstance(each, torch.nn.BatchNorm1d) for each in self._model.modules())
        least = 2 if has_norm else 1
        return ShardedLoader(
            self._device, self._dealer, self._streams, loader, fill=fill, least=least
        )

    def lockstep(self, batches: Iterable[T]) -> Iterator[T]:
        """Yields this rank's own batches, then fillers for as long as any other rank has more.

        ```python
        for x in parallel.lockstep(read_batches(f"part-{device.rank}")):
            model(x).mean().backward()
        ```

        It is for sources without indices, of which each rank reads its own share. A batch's size is
        the length of its first tensor.
        """
        return in_lockstep(self._device, self._dealer, self._streams, batches)

    def mean(self, value: T) -> T:
        """Gives the mean over the whole batch, from each rank's mean over its part.

        ```python
        scheduler.step(parallel.mean(loss))
        ```

        It is collective. Use it for logs, and for anything that all ranks must decide alike.
        """
        weight = deal.own if (deal := self._dealer.deal) else None
        mean: T = self._device.all_reduce(value, "mean", weight=weight, name="mean over the batch")
        return mean

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Keeps the backward passes of a `with` block from sending anything.

        ```python
        with parallel.accumulating():
            model(first_half).mean().backward()
        model(second_half).mean().backward()
        ```

        The next pass outside it averages the sum, and so does the end of a `shard` or `lockstep`
        loop. Accumulating without it is right too, only slower.
        """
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
