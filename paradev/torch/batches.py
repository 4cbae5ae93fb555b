"""Dealing batches among ranks, so that each example counts once and all take every step.

A rank with no examples still has to run its optimiser, so it gets a filler of weight zero. Weights
are told as a batch is yielded, since a DataLoader's sampler runs ahead of its user.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from paradev.collectives.moves import row_bounds
from paradev.parallel_device import ParallelDevice
from paradev.recovery.seeds import derived_seed
from paradev.status import InvalidArgumentError
from paradev.torch.randomness import OwnStreams, all_seeded

B = TypeVar("B")


class Deal(NamedTuple):
    """How many examples of a batch each rank has."""

    number: int
    counts: list[int]
    own: int


class Dealer:
    """Knows which batch a device is at, and so how much each rank's gradients count.

    There is one for each device, since one loop may feed several models, and loops may nest.
    """

    def __init__(self) -> None:
        self.deal: Deal | None = None
        self._has_unused_weights = False
        """Whether a batch was dealt unevenly, in a loop that has had no backward pass so far."""
        self._passes = 0
        self._open_loops: dict[object, Deal] = {}
        self._settlers: list[weakref.WeakMethod[Callable[[], None]]] = []

    def add_settler(self, settle: Callable[[], None]) -> None:
        """Takes a method that averages what has accumulated, while its weights still hold."""
        self._settlers = [*(each for each in self._settlers if each()), weakref.WeakMethod(settle)]

    def note_pass(self) -> bool:
        """Says whether its batch seems to have been stored, and so to have lost its weights."""
        was_stored = self._has_unused_weights and self.deal is None
        self._passes, self._has_unused_weights = self._passes + 1, False
        return was_stored

    @contextlib.contextmanager
    def looping(self) -> Iterator[Callable[[Deal], None]]:
        """Gives the function that all ranks call with each batch."""
        loop, passes = object(), self._passes

        def announce(deal: Deal) -> None:
            try:
                if _weights(deal) != _weights(self.deal):
                    self._settle()
            finally:
                self.deal = self._open_loops[loop] = deal
                if self._passes == passes and _weights(deal) and torch.is_grad_enabled():
                    self._has_unused_weights = True

        try:
            yield announce
            self._settle()  # An optimiser's step on the leftovers may follow the loop.
            self.deal = None
        finally:
            # An outer loop's batch counts again. With none, that of `next(iter(loader))` stays.
            last = self._open_loops.pop(loop, None)
            if self.deal is None or self.deal is last:
                self.deal = next(reversed(self._open_loops.values()), self.deal)

    def _settle(self) -> None:
        for reference in self._settlers:
            if settle := reference():
                settle()


def _weights(deal: Deal | None) -> list[int] | None:
    """Gives None if all ranks count equally."""
    return deal.counts if deal and len(set(deal.counts)) > 1 else None


class _OwnParts:
    """The batch sampler of the inner loader. It lasts, so that persistent workers can."""

    def __init__(self) -> None:
        self.remaining: list[list[object]] = []

    def __iter__(self) -> Iterator[list[object]]:
        return iter(self.remaining)


class ShardedLoader:
    """What `DataParallel.shard` gives: a loader of this rank's part of each batch.

    An epoch has the batches that rank 0's loader would have given. Iterating is collective. It has
    the loader's length, `dataset`, `batch_size`, `sampler` and `batch_sampler`.
    """

    def __init__(
        self,
        device: ParallelDevice,
        dealer: Dealer,
        streams: OwnStreams,
        loader: DataLoader,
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
        self._loader, self._parts, self._inner = loader, _OwnParts(), copy.copy(loader)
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
        """Keeps the ranks from augmenting alike. Workers have seeds of their own."""
        if self._loader.num_workers or self._device.size == 1:
            return contextlib.nullcontext()
        return all_seeded(derived_seed(seed, self._device.member, number))

    def _draw(self) -> tuple[int, list[list[object]]]:
        """Draws as the loader itself would, so that a seeded script shuffles as it did alone."""
        loader = self._loader
        if self._seed is None or not loader.persistent_workers:
            blank = torch.empty((), dtype=torch.int64)
            self._seed = int(blank.random_(generator=loader.generator))
        return self._seed, [list(batch) for batch in loader.batch_sampler]

    def _own(self, batch: list[object]) -> list[object]:
        rank = self._device.rank
        start, stop = self._bounds(batch)[rank : rank + 2]
        return batch[start:stop] or (batch if self._fill else [])

    def _bounds(self, batch: list[object]) -> list[int]:
        """Cuts a batch, among fewer ranks rather than in parts of less than `least` examples."""
        size = self._device.size
        takers = max(1, min(size, len(batch) // self._least))
        return [*row_bounds(len(batch), takers), *[len(batch)] * (size - takers)]


def _check_same_dataset(device: ParallelDevice, dataset: object) -> None:
    """Checks that rank 0's indices mean the same everywhere, unlike after an unseeded split."""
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
    device: ParallelDevice, dealer: Dealer, streams: OwnStreams, batches: Iterable[B]
) -> Iterator[B]:
    """Runs `DataParallel.lockstep`."""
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
            assert batch is not None
            yield batch


def _examples_in(batch: Any) -> int:
    """Gives the length of a batch's first array."""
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
