"""Dealing batches among ranks, so that each example counts once and all take every step.

A rank with no examples still has to run its optimiser, so it gets a filler of weight zero. Weights
are told as a batch is yielded, since a DataLoader's sampler runs ahead of its user.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from paradev.collectives.moves import row_bounds
from paradev.parallel_device import ParallelDevice
from paradev.status import InvalidArgumentError


class Deal(NamedTuple):
    """How many examples of a batch each rank has."""

    number: int
    counts: list[int]
    own: int

    @staticmethod
    def are_alike(first: Deal | None, second: Deal | None) -> bool:
        """Whether both weigh the ranks the same. No deal weighs them equally."""
        uneven = [d.counts if d and len(set(d.counts)) > 1 else None for d in (first, second)]
        return uneven[0] == uneven[1]


Weigh = Callable[[Deal | None], None]


class _Parts:
    """The batch sampler of the inner loader. It lasts, so that persistent workers can."""

    def __init__(self) -> None:
        self.remaining: list[list[Any]] = []

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self.remaining)


class ShardedLoader:
    """An epoch has the batches that rank 0's loader would have given. Iterating is collective."""

    def __init__(self, device: ParallelDevice, loader: Any, fill: bool, weigh: Weigh) -> None:
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            raise InvalidArgumentError(
                "shard takes a DataLoader over a dataset with indices. For any other source, have "
                "each rank read its own share, and pass that to lockstep."
            )
        # An endless sampler would fill the memory.
        if not isinstance(getattr(loader.batch_sampler, "sampler", loader.batch_sampler), Sized):
            raise InvalidArgumentError(
                "shard needs a DataLoader with a batch_size, and a sampler that has a length"
            )
        self._device, self._fill, self._weigh = device, fill, weigh
        self._loader, self._parts, self._inner = loader, _Parts(), copy.copy(loader)
        # A DataLoader refuses assignment, and a new one would lose a subclass's ways.
        vars(self._inner).update(batch_sampler=self._parts, in_order=True, _iterator=None)
        self._seed: int | None = None
        self.dataset, self.batch_size = loader.dataset, loader.batch_size

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        device, size = self._device, 0
        seed, batches = device.broadcast(self._draw() if device.rank == 0 else None, name="epoch")
        # Workers add their ids to a seed that is drawn from this, so no two ranks' coincide.
        self._inner.generator = torch.Generator().manual_seed(seed + device.member)
        for number, batch in enumerate(batches):
            if size != device.size:  # at first, and after a shrink
                size = device.size
                self._parts.remaining = list(filter(None, map(self._own, batches[number:])))
                loaded = iter(self._inner)
            counts = [b - a for a, b in itertools.pairwise(row_bounds(len(batch), size))]
            self._weigh(Deal(number, counts, counts[device.rank]))
            if counts[device.rank] or self._fill:
                yield next(loaded)
        self._weigh(None)

    def _draw(self) -> tuple[int, list[list[Any]]]:
        """Draws as the loader itself would, so that a seeded script shuffles as it did alone."""
        loader = self._loader
        if self._seed is None or not loader.persistent_workers:
            blank = torch.empty((), dtype=torch.int64)
            self._seed = int(blank.random_(generator=loader.generator))
        return self._seed, [list(batch) for batch in loader.batch_sampler]

    def _own(self, batch: list[Any]) -> list[Any]:
        rank = self._device.rank
        start, stop = row_bounds(len(batch), self._device.size)[rank : rank + 2]
        return batch[start:stop] or (batch if self._fill else [])


def in_lockstep(device: ParallelDevice, batches: Iterable[Any], weigh: Weigh) -> Iterator[Any]:
    iterator = iter(batches)
    for number in itertools.count():
        batch = next(iterator, None)
        own = 0 if batch is None else _examples_in(batch)
        counts = device.all_gather(own, name="lockstep").tolist()
        if not any(counts):
            break
        if not all(counts):
            lender = counts.index(max(counts))
            filler = device.broadcast(batch if device.rank == lender else None, lender)
            batch = batch if own else filler
        weigh(Deal(number, counts, own))
        yield batch
    weigh(None)


def _examples_in(batch: Any) -> int:
    """The length of its first array."""
    pending = [batch]
    while pending:
        value = pending.pop()
        if getattr(value, "ndim", 0):
            return len(value)
        if isinstance(value, Mapping | list | tuple):
            pending += reversed(list(value.values() if isinstance(value, Mapping) else value))
    raise InvalidArgumentError(
        f"lockstep cannot count the examples in a {type(batch).__name__} that holds no tensor"
    )
