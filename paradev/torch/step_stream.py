"""A stream of batches that follows a State through rollbacks, copies and resumes.

Its position is the number of items taken. The source's own state dict is only a short cut to there,
since some lose items: a shuffle buffer's contents are not in it. So the last item is read again and
compared, and if it differs the source is read from its start.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from paradev.checkpoints.hashes import checksum
from paradev.recovery import seeds
from paradev.recovery.objects import has_state_dict, live_objects
from paradev.recovery.state import checked_count
from paradev.recovery.step import Step
from paradev.status import DataLossError, FailedPreconditionError, InvalidArgumentError
from paradev.torch.randomness import all_seeded
from paradev.torch.state.shards import shards_are_even

_END = object()


class StepStream:
    """One pass over `source`, which gives the same items each time. Put it in the State.

    If the source has `state_dict` and `load_state_dict`, a recovery need not read all of it.
    """

    def __init__(self, source: Iterable[Any]) -> None:
        self._has_state = has_state_dict(source)
        is_iterator = isinstance(source, Iterator)
        if not (is_iterator and self._has_state) and (
            is_iterator or not isinstance(source, Iterable)
        ):
            raise InvalidArgumentError(
                "StepStream needs a source that can be read again, such as a dataset or a loader, "
                f"not a {type(source).__name__}. Give a class your generator as its __iter__."
            )
        self._source: Any = source
        self._position = {"taken": 0, "start": self._state(), "before_last": None, "last": None}
        self._iterator: Iterator[Any] | None = None
        self._branch: tuple[int, ...] | None = None
        self._epoch: int | None = None

    def take(self, step: Step, count: int = 1) -> list[Any]:
        """The next `count` items, or as many as are left. Call it inside `with step:`."""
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

    def state_dict(self) -> dict[str, Any]:
        return dict(self._position)

    def load_state_dict(self, position: dict[str, Any]) -> None:
        if not position["taken"] or any(
            position[k] != self._position[k] for k in ("taken", "last")
        ):
            self._iterator = None
        self._position = dict(position)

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

    def _reopen(self, step: Step) -> Iterator[Any]:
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

    def _open(self, step: Step, state: Any) -> Iterator[Any]:
        with all_seeded(self._seed(step, 0)):
            if self._has_state:
                self._source.load_state_dict(copy.deepcopy(state))
            iterator: Iterator[Any] = iter(self._source)
        return iterator

    def _gives_the_last(self, step: Step, iterator: Iterator[Any]) -> bool:
        item = self._read(step, iterator, self._position["taken"] - 1)
        return item is not _END and checksum(item) == self._position["last"]

    def _read(self, step: Step, iterator: Iterator[Any], number: int) -> Any:
        with all_seeded(self._seed(step, number + 1)):
            return next(iterator, _END)

    def _seed(self, step: Step, draw: int) -> int:
        # The extra zero keeps these apart from StepLoader's, whose branches are shorter.
        return seeds.derived_seed(step._seed, seeds.LOADING, 0, 0, draw, *(self._branch or ()))

    def _state(self) -> Any:
        return copy.deepcopy(self._source.state_dict()) if self._has_state else None
