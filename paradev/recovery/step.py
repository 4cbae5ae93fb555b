"""One attempt at a step, as the user's loop sees it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from paradev.executor.context import Context
from paradev.recovery import seeds
from paradev.recovery.state import checked_count
from paradev.recovery.torch_shards import TorchShards
from paradev.recovery.tree_sum import TreeSum
from paradev.status import FailedPreconditionError, InvalidArgumentError

if TYPE_CHECKING:
    from paradev.recovery.loop import Loop

S = TypeVar("S")


@contextlib.contextmanager
def _collectives_barred(context: Context) -> Iterator[None]:
    contexts = context.family()
    for each in contexts:
        each.drain()
    try:
        for each in contexts:
            each.group.stop_express()
            each.group.barred_because = (
                "the function given to step.sum cannot make collectives: ranks call it unequally "
                "often"
            )
        yield
        for each in context.family():
            each.drain()  # so that a collective in an async queue meets the bar too
    finally:
        for each in contexts:
            each.group.barred_because = None


class Step:
    """Use it in a `with` block, which commits on every survivor or on none."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._number, self._seed = loop.store.step, loop.store.seed
        self._is_entered = self._is_open = self._committed = False
        self._sums = 0
        self._branch: tuple[int, ...] = (seeds.STEP, self._number)
        self._rng: np.random.Generator | None = None

    @property
    def number(self) -> int:
        """From 0. A step that did not commit comes again with the same number."""
        return self._number

    @property
    def committed(self) -> bool:
        return self._committed

    @property
    def rng(self) -> np.random.Generator:
        """A stream that depends only on the seed and the step, and within `sum` on the shard."""
        if self._rng is None:
            self._rng = seeds.generator(self._seed, *self._branch)
        return self._rng

    def stop(self) -> None:
        """On any rank, ends the loop on all after this step, or outside the block the next."""
        self._loop.wants_to_stop = True

    def shards(self, length: int, batch_size: int, count: int) -> list[NDArray[np.int64]]:
        """This step's batch of indices below `length`, in `count` parts, the same on every rank.

        Each epoch covers each index once, so its last batch may be short. No part is empty.
        """
        length = checked_count(length, "length", 1)
        batch_size = checked_count(batch_size, "batch_size", 1)
        count = checked_count(count, "count", 1)
        self._loop.store.note_shards(length, batch_size, count)
        return seeds.shards(self._seed, self._number, length, batch_size, count)

    def sum(self, function: Callable[[S], Any], shards: Iterable[S]) -> Any:
        """The sum of `function(shard)`, with the same bits on any number of ranks. Collective.

        The gradients that it leaves on the State's torch parameters are summed too, into `.grad`.
        """
        context = self._loop.context
        if not self._is_open or self._branch[0] == seeds.SHARD:
            raise FailedPreconditionError(
                "call step.sum inside `with step:`, and not within itself"
            )
        if not isinstance(shards, Sequence):  # A sequence may load only what is asked of it.
            shards = list(shards)
        if not shards:
            raise InvalidArgumentError("step.sum needs at least one shard")
        tree, outer = TreeSum(context, len(shards)), (self._branch, self._rng)
        self._sums += 1
        torch_shards = None
        if "torch" in sys.modules:
            fields = {"objects": self._loop.store.live_fields()}
            torch_shards = TorchShards(context, fields, len(shards))
        try:
            with _collectives_barred(context):
                for index in tree.own_shards():
                    self._branch, self._rng = (seeds.SHARD, self._number, self._sums, index), None
                    with self._isolating(torch_shards, index):
                        tree.add(index, functools.partial(function, shards[index]))
        finally:
            self._branch, self._rng = outer
        total = tree.total()
        if torch_shards:
            torch_shards.finish()
        return total

    def _isolating(
        self, torch_shards: TorchShards | None, shard: int
    ) -> contextlib.AbstractContextManager[None]:
        if not torch_shards:
            return contextlib.nullcontext()
        branch = seeds.TORCH_SHARD, self._number, self._sums, shard
        return torch_shards.running(shard, seeds.derived_seed(self._seed, *branch))

    def _check_entered(self) -> None:
        if not self._is_entered:
            raise FailedPreconditionError("enter each step, by `with step:`")

    def __enter__(self) -> Self:
        if self._is_entered:
            raise FailedPreconditionError("a step is entered once: take the next from the loop")
        self._is_entered = self._is_open = True
        try:
            self._loop.begin_step()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        self._is_open = False
        try:
            self._loop.end_step(error)
        finally:
            self._committed = self._loop.store.step > self._number
        return True
