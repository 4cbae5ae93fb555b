"""Data for a loop of steps, which a retried or resumed step gets again.

A `StepLoader` works its batch out from the step's number, and so has no position. A `StepStream`'s
position is the number of items taken. Its source's own state dict is only a short cut to there,
since some lose items: a shuffle buffer's contents are not in it. So the last item is read again and
compared, and if it differs the source is read from its start.
"""

from __future__ import annotations

import copy
import functools
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from paradev.checkpoints.hashes import checksum
from paradev.recovery import seeds
from paradev.recovery.objects import live_objects
from paradev.recovery.state import checked_count
from paradev.recovery.step import Step
from paradev.recovery.tree_sum import own_shards
from paradev.status import DataLossError, FailedPreconditionError, InvalidArgumentError
from paradev.torch.randomness import all_seeded
from paradev.torch.state.shards import shards_are_even
from paradev.values.records import has_state_dict

_NOTICES = {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}

_END = object()

T = TypeVar("T")


class _Request(NamedTuple):
    """What a worker is to load."""

    rows: list[int]
    seed: int


class _Turn(NamedTuple):
    """All that decides which shards a rank loads."""

    seed: int
    step: int
    rank: int
    size: int


class StepLoader:
    """Loads the rows that `step.shards` names, from a dataset with indices and a length.

    ```python
    from paradev.torch import StepLoader

    dataset = torch.utils.data.TensorDataset(torch.ones(40, 3))
    loader = StepLoader(dataset, batch_size=8, count=4)
    for step in device.steps(paradev.State({}), count=5):
        with step:
            shards = loader.shards(step)
            mean = step.sum(lambda shard: shard[0].sum(), shards) / shards.examples
    ```

    Each batch has `batch_size` rows, in up to `count` shards that `collate_fn` puts together. A
    rank loads only its own. Torch's, numpy's and Python's global generators are seeded for each
    shard, so augmentations repeat too.

    `options` are those of a DataLoader about workers and pinning. With `num_workers` it loads
    ahead, and starts its workers again after a retry. They are forked, unless you choose a start
    method. They outlast a signal to every process of the job, so that the last step can commit.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        count: int,
        *,
        collate_fn: Callable[[list[Any]], object] = default_collate,
        **options: object,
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
        self._stream: Iterator[object] = iter(())
        self._next: _Turn | None = None

    def shards(self, step: Step) -> Shards:
        """Gives this step's batch as a sequence for `step.sum`. Its `examples` counts the rows."""
        group = step._context.group
        step._store.note_shards(*self._sizes)
        turn = _Turn(step._seed, step.number, group.rank, group.size)
        requests = _requests(turn.seed, turn.step, self._sizes)
        if turn != self._next:  # a retry, a shrink or a resume
            self._stream = iter(())  # The old workers end before new ones start.
            self._stream = self._prefetch(turn)
        self._next = None  # in case loading fails half way
        own = own_shards(len(requests), turn.rank, turn.size)
        loaded = {index: next(self._stream) for index in own}
        self._next = turn._replace(step=turn.step + 1)
        return Shards(self._reader, requests, loaded)

    def _prefetch(self, turn: _Turn) -> Iterator[object]:
        if turn.rank >= min(self._sizes):  # It would search for ever for a shard of its own.
            return iter(())
        options: dict[str, Any] = self._options | {"in_order": True, "generator": torch.Generator()}
        options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
        sampler = _own_requests(turn, self._sizes)
        loader: Iterable[object] = DataLoader(
            self._reader, None, sampler=sampler, collate_fn=_as_is, **options
        )
        return iter(loader)


class Shards(Sequence[Any]):
    """The shards of one step. Those that are not this rank's are loaded if they are asked for."""

    def __init__(
        self, reader: _Reader, requests: list[_Request], loaded: dict[int, object]
    ) -> None:
        self._reader, self._requests, self._loaded = reader, requests, loaded
        self.examples = sum(len(request.rows) for request in requests)
        """In all the shards together."""

    def __len__(self) -> int:
        return len(self._requests)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if index in self._loaded:  # It is given out once, since a function may change it in place.
            return self._loaded.pop(index)
        return self._reader[self._requests[index]]


class _Reader:
    def __init__(self, dataset: Dataset, collate: Callable[[list[object]], object]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, request: _Request) -> object:
        with all_seeded(request.seed):
            if read_many := getattr(self._dataset, "__getitems__", None):
                return self._collate(read_many(request.rows))
            return self._collate([self._dataset[row] for row in request.rows])


def _start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    """Makes a worker outlast a scheduler's signal, or the job's last step would fail."""
    rank = multiprocessing.parent_process()
    assert rank

    def obey_only_the_rank() -> None:
        while signal.sigwaitinfo(_NOTICES).si_pid != rank.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _NOTICES)
    threading.Thread(target=obey_only_the_rank, daemon=True).start()
    if users_own:
        users_own(number)


def _requests(seed: int, step: int, sizes: tuple[int, int, int]) -> list[_Request]:
    return [
        _Request(rows.tolist(), seeds.derived_seed(seed, seeds.LOADING, step, index))
        for index, rows in enumerate(seeds.shards(seed, step, *sizes))
    ]


def _own_requests(turn: _Turn, sizes: tuple[int, int, int]) -> Iterator[_Request]:
    for step in itertools.count(turn.step):
        requests = _requests(turn.seed, step, sizes)
        yield from (requests[index] for index in own_shards(len(requests), turn.rank, turn.size))


def _as_is(shard: object) -> object:
    return shard


class _Position(TypedDict):
    """A stream's state dict, which checkpoints store."""

    taken: int
    start: object
    """The source's state dict before its first item."""
    before_last: object
    last: int | None
    """The checksum of the last item."""


class StepStream(Generic[T]):
    """One pass over data without indices, which follows the State that holds it.

    ```python
    from paradev.torch import StepStream

    stream = StepStream(range(10))
    state = paradev.State({"stream": stream, "total": 0})
    for step in device.steps(state):
        with step:
            if items := stream.take(step, 4):
                state.total += step.sum(lambda item: item, items)
            else:
                step.stop()
    ```

    `source` must give the same items each time it is iterated, and they must pickle. Among the
    State's `fields`, every rank reads every item. In `per_rank`, each reads a source of its own.
    The global generators are seeded for each item.

    After a recovery it loads the source's state dict, and checks the last item. If there is no
    state dict or the item differs, as it does behind a shuffle buffer, it warns and reads from the
    start. If the item still differs, it raises `DataLossError`.
    """

    def __init__(self, source: Iterable[T]) -> None:
        self._has_state = has_state_dict(source)
        if not (self._has_state if isinstance(source, Iterator) else isinstance(source, Iterable)):
            raise InvalidArgumentError(
                "StepStream needs a source that can be read again, such as a dataset or a loader, "
                f"not a {type(source).__name__}. Give a class your generator as its __iter__."
            )
        self._source: Any = source
        self._position = _Position(taken=0, start=self._state(), before_last=None, last=None)
        self._iterator: Iterator[object] | None = None
        self._branch: tuple[int, ...] | None = None
        self._epoch: int | None = None

    def take(self, step: Step, count: int = 1) -> list[T]:
        """Gives the next `count` items, or as many as are left. Call it inside `with step:`."""
        count = checked_count(count, "count", 1)
        if not step._is_open or shards_are_even.get() is not None:
            raise FailedPreconditionError(
                "call stream.take inside `with step:`, so that a rollback gives its items back, "
                "and not within step.sum, which runs on only some ranks"
            )
        if self._branch is None:
            self._branch = self._branch_in(step)
        # It stays None if reading fails, since the source may have moved.
        iterator, self._iterator = self._iterator, None
        # A source that was loaded may write its state differently. So after a recovery all ranks
        # load theirs, or their States would differ.
        last_epoch, self._epoch = self._epoch, step._context.group.ledger.epoch
        if iterator is None or (self._has_state and self._epoch != last_epoch):
            iterator = self._reopen(step)
        items = []
        for _ in range(count):
            before, number = self._state(), self._position["taken"]
            if (item := self._read(step, iterator, number)) is _END:
                break
            items.append(item)
            self._position |= {"taken": number + 1, "before_last": before}
        if items:
            self._position["last"] = checksum(items[-1])
        self._iterator = iterator
        return items

    def state_dict(self) -> _Position:
        """Gives the position, which the State keeps."""
        return self._position.copy()

    def load_state_dict(self, position: _Position) -> None:
        """Goes to a position. The source is moved by the next `take`."""
        own = self._position["taken"], self._position["last"]
        if not position["taken"] or (position["taken"], position["last"]) != own:
            self._iterator = None
        self._position = position.copy()

    def _branch_in(self, step: Step) -> tuple[int, ...]:
        store = step._store
        if any(found is self for found in store.live_fields()):
            return ()
        if any(found is self for found in live_objects(store.per_rank)):
            return (step._context.device.member,)
        raise FailedPreconditionError(
            "this StepStream is not in the loop's State, so a rollback or a resume would not move "
            "it. Give it to State(...) as a field."
        )

    def _reopen(self, step: Step) -> Iterator[object]:
        position, taken = self._position, self._position["taken"]
        if self._has_state and taken > 1:
            iterator = self._open(step, position["before_last"])
            if self._gives_the_last(step, iterator):
                return iterator
        if taken > 1:
            step._store.notices.warn(
                ("stream", id(self)),
                f"the stream's {type(self._source).__name__} has no state dict that brings it back "
                f"to item {taken}, as when it has a shuffle buffer, so it is read again from its "
                "start.",
            )
        iterator = self._open(step, position["start"])
        for number in range(taken - 1):
            self._read(step, iterator, number)
        if taken and not self._gives_the_last(step, iterator):
            raise DataLossError(
                f"the stream's {type(self._source).__name__} gave another item {taken - 1} when it "
                "was read again, so batches would be skipped or repeated. Its data must stay the "
                "same, and its shuffling needs a fixed seed."
            )
        return iterator

    def _open(self, step: Step, state: object) -> Iterator[object]:
        with all_seeded(self._seed(step, 0)):
            if self._has_state:
                self._source.load_state_dict(copy.deepcopy(state))
            iterator: Iterator[object] = iter(self._source)
        return iterator

    def _gives_the_last(self, step: Step, iterator: Iterator[object]) -> bool:
        item = self._read(step, iterator, self._position["taken"] - 1)
        return item is not _END and checksum(item) == self._position["last"]

    def _read(self, step: Step, iterator: Iterator[object], number: int) -> Any:
        with all_seeded(self._seed(step, number + 1)):
            return next(iterator, _END)

    def _seed(self, step: Step, draw: int) -> int:
        # The extra zero keeps these apart from StepLoader's, whose branches are shorter.
        return seeds.derived_seed(step._seed, seeds.LOADING, 0, 0, draw, *(self._branch or ()))

    def _state(self) -> object:
        return copy.deepcopy(self._source.state_dict()) if self._has_state else None
