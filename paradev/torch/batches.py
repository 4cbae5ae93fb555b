"""Dealing batches among ranks, so that each example counts once and all take every step.

A rank with no examples still has to run its optimiser, so it gets a filler of weight zero. Weights
are told as a batch is yielded, since a DataLoader's sampler runs ahead of its user.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from paradev.collectives.moves import row_bounds
from paradev.parallel_device import ParallelDevice
from paradev.recovery.seeds import derived_seed
from paradev.status import InvalidArgumentError
from paradev.torch.dealer import Deal, Dealer
from paradev.torch.randomness import OwnStreams, all_seeded


class _Parts:
    """The batch sampler of the inner loader. It lasts, so that persistent workers can."""

    def __init__(self) -> None:
        self.remaining: list[list[Any]] = []

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self.remaining)


class ShardedLoader:
    """An epoch has the batches that rank 0's loader would have given. Iterating is collective.

    A batch is dealt among fewer ranks rather than in parts of less than `least` examples.
    """

    def __init__(
        self,
        device: ParallelDevice,
        dealer: Dealer,
        streams: OwnStreams,
        loader: Any,
        *,
        fill: bool,
        least: int,
    ) -> None:
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            raise InvalidArgumentError(
                "shard takes a DataLoader over a dataset with indices. For any other source, have "
                "each rank read its own share, and pass that to lockstep."
            )
        sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
        if not isinstance(sampler, Sized):  # An endless one would fill the memory.
            raise InvalidArgumentError(
                "shard needs a DataLoader with a batch_size, and a sampler that has a length"
            )
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise InvalidArgumentError(
                "shard divides each batch itself, so with a DistributedSampler only rank 0's share "
                "of the data would be used. Give the DataLoader shuffle=True instead."
            )
        self._device, self._dealer, self._fill, self._least = device, dealer, fill, least
        self._loader, self._parts, self._inner = loader, _Parts(), copy.copy(loader)
        # A DataLoader refuses assignment, and a new one would lose a subclass's ways.
        vars(self._inner).update(batch_sampler=self._parts, in_order=True, _iterator=None)
        self._streams = streams
        self._seed: int | None = None
        self.dataset, self.batch_size = loader.dataset, loader.batch_size
        self.sampler, self.batch_sampler = loader.sampler, loader.batch_sampler

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        device, size = self._device, 0
        _check_same_dataset(device, self.dataset)
        before = torch.get_rng_state()
        drawn = (
            (*self._draw(), not before.equal(torch.get_rng_state())) if device.rank == 0 else None
        )
        seed, batches, has_drawn = device.broadcast(drawn, name="epoch")
        self._streams.compare_seeds(device, parts_ways=has_drawn)
        # Workers add their ids to a seed that is drawn from this, so no two ranks' coincide.
        self._inner.generator = torch.Generator().manual_seed(seed + device.member)
        with self._dealer.looping() as announce:
            for number, batch in enumerate(batches):
                if size != device.size:  # at first, and after a shrink
                    size = device.size
                    self._parts.remaining = list(filter(None, map(self._own, batches[number:])))
                    loaded = iter(self._inner)
                counts = [b - a for a, b in itertools.pairwise(self._bounds(batch))]
                announce(Deal(number, counts, counts[device.rank]))
                if counts[device.rank] or self._fill:
                    with self._seeding(seed, number):
                        part = next(loaded)
                    self._streams.begin_batch()
                    yield part

    def _seeding(self, seed: int, number: int) -> contextlib.AbstractContextManager[None]:
        """Or the ranks would augment their examples alike. Workers have seeds of their own."""
        if self._loader.num_workers or self._device.size == 1:
            return contextlib.nullcontext()
        return all_seeded(derived_seed(seed, self._device.member, number))

    def _draw(self) -> tuple[int, list[list[Any]]]:
        """Draws as the loader itself would, so that a seeded script shuffles as it did alone."""
        loader = self._loader
        if self._seed is None or not loader.persistent_workers:
            blank = torch.empty((), dtype=torch.int64)
            self._seed = int(blank.random_(generator=loader.generator))
        return self._seed, [list(batch) for batch in loader.batch_sampler]

    def _own(self, batch: list[Any]) -> list[Any]:
        rank = self._device.rank
        start, stop = self._bounds(batch)[rank : rank + 2]
        return batch[start:stop] or (batch if self._fill else [])

    def _bounds(self, batch: list[Any]) -> list[int]:
        size = self._device.size
        takers = max(1, min(size, len(batch) // self._least))
        return [*row_bounds(len(batch), takers), *[len(batch)] * (size - takers)]


def _check_same_dataset(device: ParallelDevice, dataset: Any) -> None:
    """Rank 0's indices must mean the same everywhere. An unseeded `random_split` breaks that."""
    own = f"{len(dataset)} examples" if isinstance(dataset, Sized) else "no length"
    while isinstance(dataset, Subset):
        own += f", subset {zlib.crc32(np.asarray(dataset.indices, np.int64).tobytes()):08x}"
        dataset = dataset.dataset
    found = device.all_gather(own, parts=True, name="dataset")
    for rank, theirs in enumerate(found):
        if theirs != found[0]:
            raise InvalidArgumentError(
                f"shard needs the same dataset on every rank, but rank 0 has {found[0]} and rank "
                f"{rank} has {theirs}. Call torch.manual_seed before random_split. If each rank "
                "has data of its own, use lockstep."
            )


def in_lockstep(
    device: ParallelDevice, dealer: Dealer, streams: OwnStreams, batches: Iterable[Any]
) -> Iterator[Any]:
    sized = ((batch, _examples_in(batch)) for batch in batches if batch is not None)
    filled = (pair for pair in sized if pair[1])  # An empty batch must not pass for the end.
    streams.compare_seeds(device)
    with dealer.looping() as announce:
        for number in itertools.count():
            batch, own = next(filled, (None, 0))
            counts = device.all_gather(own, name="lockstep").tolist()
            if not any(counts):
                break
            if not all(counts):
                lender = counts.index(max(counts))
                filler = device.broadcast(batch if device.rank == lender else None, lender)
                batch = batch if own else filler
            announce(Deal(number, counts, own))
            streams.begin_batch()
            yield batch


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
