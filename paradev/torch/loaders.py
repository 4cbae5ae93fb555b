"""A loader whose batches depend only on the step's number."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from paradev.collectives.moves import row_bounds
from paradev.recovery import seeds
from paradev.recovery.state import checked_count
from paradev.recovery.step import Step
from paradev.status import InvalidArgumentError
from paradev.torch.randomness import all_seeded

_NOTICES = {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


class _Order(NamedTuple):
    """What a worker is to load."""

    rows: list[int]
    seed: int


class _Place(NamedTuple):
    """All that decides which shards a rank loads."""

    seed: int
    step: int
    rank: int
    size: int


class StepLoader:
    """Loads the shards that `step.shards` names, ahead of time if it has workers.

    `options` are those of a DataLoader about workers and pinning, such as `num_workers`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        count: int,
        *,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise InvalidArgumentError(
                "StepLoader needs a dataset with indices and a length, to load a step again"
            )
        if refused := options.keys() & {"shuffle", "sampler", "batch_sampler", "drop_last"}:
            raise InvalidArgumentError(
                f"StepLoader takes no {min(refused)}: the State's seed fixes its batches"
            )
        self._sizes = (
            checked_count(len(dataset), "the length of the dataset", 1),
            checked_count(batch_size, "batch_size", 1),
            checked_count(count, "count", 1),
        )
        if options.get("num_workers") and multiprocessing.get_start_method(allow_none=True) is None:
            # Under Python 3.14's default, each new worker would import the script again.
            options.setdefault("multiprocessing_context", "fork")
        self._reader, self._options = _Reader(dataset, collate_fn), options
        self._stream: Iterator[Any] = iter(())
        self._next: _Place | None = None

    def shards(self, step: Step) -> Shards:
        """This step's batch in up to `count` parts, for `step.sum`."""
        group = step._context.group
        step._store.note_shards(*self._sizes)
        place = _Place(step._seed, step.number, group.rank, group.size)
        orders = _orders(place.seed, place.step, self._sizes)
        if place != self._next:  # a retry, a shrink or a resume
            self._stream = iter(())  # The old workers end before new ones start.
            self._stream = self._prefetch(place)
        self._next = None  # in case loading fails half way
        loaded = {index: next(self._stream) for index in _own(place, len(orders))}
        self._next = place._replace(step=place.step + 1)
        return Shards(self._reader, orders, loaded)

    def _prefetch(self, place: _Place) -> Iterator[Any]:
        if place.rank >= min(self._sizes):  # It would search for ever for a shard of its own.
            return iter(())
        options = {**self._options, "in_order": True, "generator": torch.Generator()}
        options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
        sampler = _own_orders(place, self._sizes)
        loader: Iterable[Any] = DataLoader(
            self._reader, None, sampler=sampler, collate_fn=_as_is, **options
        )
        return iter(loader)


class Shards(Sequence[Any]):
    """The shards of one step. Those that are not this rank's are loaded if they are asked for."""

    def __init__(self, reader: _Reader, orders: list[_Order], loaded: dict[int, Any]) -> None:
        self._reader, self._orders, self._loaded = reader, orders, loaded
        self.examples = sum(len(order.rows) for order in orders)
        """In all the shards together."""

    def __len__(self) -> int:
        return len(self._orders)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        # Given out once, since a function may change its shard in place.
        return (
            self._loaded.pop(index) if index in self._loaded else self._reader[self._orders[index]]
        )


class _Reader:
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, order: _Order) -> Any:
        with all_seeded(order.seed):
            if read_many := getattr(self._dataset, "__getitems__", None):
                return self._collate(read_many(order.rows))
            return self._collate([self._dataset[row] for row in order.rows])


def _start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    """A scheduler signals every process. Were a worker to die of it, the last step would fail."""
    rank: Any = multiprocessing.parent_process()

    def obey_only_the_rank() -> None:
        while signal.sigwaitinfo(_NOTICES).si_pid != rank.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _NOTICES)
    threading.Thread(target=obey_only_the_rank, daemon=True).start()
    if users_own:
        users_own(number)


def _orders(seed: int, step: int, sizes: tuple[int, int, int]) -> list[_Order]:
    return [
        _Order(rows.tolist(), seeds.derived_seed(seed, seeds.LOADING, step, index))
        for index, rows in enumerate(seeds.shards(seed, step, *sizes))
    ]


def _own(place: _Place, count: int) -> range:
    return range(*row_bounds(count, place.size)[place.rank : place.rank + 2])


def _own_orders(place: _Place, sizes: tuple[int, int, int]) -> Iterator[_Order]:
    for step in itertools.count(place.step):
        orders = _orders(place.seed, step, sizes)
        yield from (orders[index] for index in _own(place, len(orders)))


def _as_is(shard: Any) -> Any:
    return shard
