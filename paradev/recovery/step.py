"""One attempt at a step, as the user's loop sees it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from paradev.context import Context
from paradev.recovery.state import checked_count
from paradev.recovery.transactions import family
from paradev.recovery.tree_sum import TreeSum
from paradev.status import FailedPreconditionError, InvalidArgumentError

if TYPE_CHECKING:
    from paradev.recovery.loop import Loop

S = TypeVar("S")

# Each use of the seed has its own branch, so that no two streams coincide.
_ORDER_STREAM, _STEP_STREAM, _SHARD_STREAM = range(3)


def _generator(seed: int, *branch: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=branch)))


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, length: int) -> NDArray[np.int64]:
    order = _generator(seed, _ORDER_STREAM, epoch).permutation(length)
    order.flags.writeable = False
    return order


@contextlib.contextmanager
def _collectives_barred(context: Context) -> Iterator[None]:
    contexts = family(context)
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
        for each in family(context):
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
        self._branch: tuple[int, ...] = (_STEP_STREAM, self._number)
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
            self._rng = _generator(self._seed, *self._branch)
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
        epoch, index = divmod(self._number, -(-length // batch_size))
        batch = _epoch_order(self._seed, epoch, length)[index * batch_size :][:batch_size]
        return np.array_split(batch, min(checked_count(count, "count", 1), len(batch)))

    def sum(self, function: Callable[[S], Any], shards: Iterable[S]) -> Any:
        """The sum of `function(shard)`, with the same bits on any number of ranks. Collective."""
        context = self._loop.context
        if not self._is_open or self._branch[0] == _SHARD_STREAM:
            raise FailedPreconditionError(
                "call step.sum inside `with step:`, and not within itself"
            )
        shards = list(shards)
        if not shards:
            raise InvalidArgumentError("step.sum needs at least one shard")
        tree, outer = TreeSum(context, len(shards)), (self._branch, self._rng)
        self._sums += 1
        try:
            with _collectives_barred(context):
                for index in tree.own_shards():
                    self._branch, self._rng = (_SHARD_STREAM, self._number, self._sums, index), None
                    tree.add(index, functools.partial(function, shards[index]))
        finally:
            self._branch, self._rng = outer
        return tree.total()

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
