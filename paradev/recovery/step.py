"""One attempt at a step, as the user's loop sees it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from paradev.checkpoints.store import folder_for
from paradev.collectives.call import Call
from paradev.executor.context import Context
from paradev.native import _native
from paradev.recovery import hooks, seeds
from paradev.recovery.blocks import exchange, halos, recycling
from paradev.recovery.blocks.field import BlockField
from paradev.recovery.blocks.keys import Key, hash_of, plain_key
from paradev.recovery.blocks.shards import Copies, resolve
from paradev.recovery.blocks.views import Blocks, Tiles
from paradev.recovery.state import StateStore, checked_count
from paradev.recovery.tree_sum import TreeSum
from paradev.status import FailedPreconditionError, InvalidArgumentError

S = TypeVar("S")
T = TypeVar("T")

_BARRED = "the function given to step.sum cannot make collectives: ranks call it unequally often"
_UNLIKE = (
    "the shards of step.sum hold other values on other ranks. Each rank takes only its share of "
    "the list, so pass all the shards on every rank, or keep each rank's data in Blocks. If only "
    "the function's own buffers differ, or the paths of copies of the same files, this does no "
    "harm."
)


def _without_collectives(context: Context, work: Callable[[], object]) -> None:
    contexts = context.family()
    for each in contexts:
        each.drain()
    with contextlib.ExitStack() as stack:
        for each in contexts:
            stack.enter_context(each.group.gate.barring(_BARRED))
        # The tree frees several results at once, which malloc would hand back to the system.
        _native.call_recycling(work)
        for each in context.family():
            each.drain()  # so that a collective in an async queue meets the bar too


class Step:
    """One attempt at a step, which `device.steps` yields. Enter it by `with step:`.

    ```python
    data = np.arange(100.0)
    state = paradev.State({"total": 0.0})
    for step in device.steps(state, count=10):
        with step:
            shards = step.shards(len(data), batch_size=20, count=4)
            state.total += step.sum(lambda rows: data[rows].sum(), shards)
        if step.committed and device.rank == 0:
            print(step.number, state.total)
    ```

    The block ends in one agreement, so it commits on every survivor or on none. If a rank was lost,
    the State is rolled back, the device shrinks, and a step with the same number follows. An
    exception in the block keeps its type on its own rank, and the others get a `StatusError` with
    its traceback. Use a step only on the thread that runs its loop.
    """

    def __init__(
        self,
        context: Context,
        store: StateStore,
        begin: Callable[[], None],
        end: Callable[[BaseException | None, frozenset[str]], bool],
        stop: Callable[[bool], None],
        *,
        is_replay: bool,
    ) -> None:
        self._context, self._store = context, store
        self._begin, self._end, self._stop = begin, end, stop
        self._number, self._seed = store.step, store.seed
        self._is_replay = is_replay
        self._is_entered = self._is_open = self._committed = False
        self._sums = 0
        self._save_names: frozenset[str] = frozenset()
        self._copies: Copies = []
        self._branch: tuple[int, ...] = (seeds.STEP, self._number)
        self._rng: np.random.Generator | None = None
        self._end_recycling: Callable[[], object] | None = None

    @property
    def number(self) -> int:
        """The step's number, from 0. One that did not commit comes again with the same."""
        return self._number

    @property
    def committed(self) -> bool:
        """Whether the block counted.

        Log under `if step.committed`: after a discarded block, its variables may be stale or unset.
        """
        return self._committed

    @property
    def is_replay(self) -> bool:
        """Whether this step had committed before the job went back to an earlier one.

        It is for output only, as in `if step.committed and not step.is_replay`. The step must make
        its changes to the State again.
        """
        return self._is_replay

    @property
    def rng(self) -> np.random.Generator:
        """A generator that depends only on the seed and the step, and is the same on every rank.

        Inside the function given to `sum`, each shard has one of its own.
        """
        if self._rng is None:
            self._rng = seeds.generator(self._seed, *self._branch)
        return self._rng

    def rng_for(self, key: Key) -> np.random.Generator:
        """Gives a generator that depends only on the seed, the step and `key`, on any rank.

        ```python
        state = paradev.State({"x": paradev.Blocks(4, lambda key: np.zeros(3))}, seed=7)
        for step in device.steps(state, count=2):
            with step:
                for key in state.x:
                    state.x[key] = state.x[key] + step.rng_for(key).normal(size=3)
        ```

        Each call begins the stream anew. `key` is any int, string or tuple of them, so that
        `(key, "noise")` gives a block a second stream.
        """
        return seeds.generator(self._seed, seeds.KEY, self._number, hash_of(plain_key(key)))

    def stop(self, *, final: bool = False) -> None:
        """Ends the loop on all ranks after this step, with a save. Any one rank may call it.

        ```python
        state = paradev.State({"error": 1.0})
        for step in device.steps(state):
            with step:
                state.error /= 2
                if state.error < 0.01:
                    step.stop()
        ```

        Called after the block, it allows one more step. A later run goes on from the checkpoint,
        unless the stop was `final`: then this loop takes no more steps, whatever its `count`.
        """
        self._stop(final)

    def save(self, name: str) -> None:
        """Keeps the State under `name` if this step commits, in place of the last of that name.

        ```python
        state = paradev.State({"x": 0.0, "best": np.inf}, checkpoint="runs/search")
        for step in device.steps(state, count=20):
            with step:
                state.x = step.rng.normal()
                if abs(state.x) < state.best:
                    state.best = abs(state.x)
                    step.save("best")
        print(paradev.load_checkpoint("runs/search", "best")["x"])
        ```

        Any one rank may call it, inside the block. The State is saved as the block leaves it. The
        block's end waits for that, so the save is durable once the step is `committed`. It needs a
        State with a `checkpoint`. A name is any text that fits in a file's name.
        """
        folder_for(name)
        if not self._store.checkpoints:
            raise FailedPreconditionError(
                f"step.save({name!r}) has nowhere to save. Give the State a folder or a URL, as in "
                "State(fields, checkpoint='runs/a')."
            )
        if not self._is_open:
            raise FailedPreconditionError("call step.save inside `with step:`")
        self._save_names |= {str.__str__(name)}  # A subclass might not pickle.

    def shards(self, length: int, batch_size: int, count: int) -> list[NDArray[np.int64]]:
        """Gives this step's batch of indices below `length`, as up to `count` arrays.

        ```python
        for step in device.steps(paradev.State({}, seed=7), count=3):
            with step:
                print([len(rows) for rows in step.shards(10, batch_size=4, count=2)])
        ```

        They depend only on the seed and the step, and so are the same on every rank. Each epoch
        covers each index once, so its last batch may be short. No array is empty.
        """
        length = checked_count(length, "length", 1)
        batch_size = checked_count(batch_size, "batch_size", 1)
        count = checked_count(count, "count", 1)
        self._store.note_shards(length, batch_size, count)
        return seeds.shards(self._seed, self._number, length, batch_size, count)

    def sum(self, function: Callable[[S], T], shards: Iterable[S]) -> T:
        """Deals the shards among the ranks, and gives all of them the sum of `function(shard)`.

        ```python
        for step in device.steps(paradev.State({}), count=1):
            with step:
                total = step.sum(lambda n: {"sum": np.full(2, n), "count": 1}, range(8))
                assert total["count"] == 8
        ```

        It is collective. Results are added in a binary tree over the shard numbers, so the sum has
        the same bits on any number of ranks. Every rank passes the same shards, or else a field of
        `Blocks`: then `function(key)` runs on each block's owner, and the keys fix the tree.

        The function returns an array, a scalar or a nest of them, with the same keys, dtypes and
        shapes for every shard. `None` leaves stay `None`, and half precision is added in float32.
        It may reuse its buffers. It must not change the State, and it cannot make collectives.

        The gradients that it leaves on the State's torch parameters are summed too, into `.grad`.
        """
        context = self._context
        if not self._is_open or self._branch[0] == seeds.SHARD:
            raise FailedPreconditionError(
                "call step.sum inside `with step:`, and not within itself"
            )
        items, count, first, sketch, keys, hint = resolve(
            context, self._store.users_blocks, self._copies, shards
        )
        if not count:
            raise InvalidArgumentError("step.sum needs at least one shard")
        tree, outer = TreeSum(context, count, sketch, keys, hint), (self._branch, self._rng)
        self._sums += 1
        adapter = hooks.TORCH.if_in_use()
        sum_hooks = adapter and adapter.for_sum(context, self._store, count)

        def add_own() -> None:
            for index in tree.own_shards:
                self._branch, self._rng = (seeds.SHARD, self._number, self._sums, index), None
                if sum_hooks:
                    branch = seeds.TORCH_SHARD, self._number, self._sums, index
                    with sum_hooks.running(index, seeds.derived_seed(self._seed, *branch)):
                        tree.add(index, function, items[index - first])
                else:
                    tree.add(index, function, items[index - first])

        try:
            _without_collectives(context, add_own)
        finally:
            self._branch, self._rng = outer
        total: T = tree.total()
        if tree.do_hints_differ:
            self._store.notices.warn("unlike shards", _UNLIKE)
        if sum_hooks:
            sum_hooks.finish()
        return total

    def exchange(
        self, blocks: Blocks, messages: Mapping[tuple[Any, Any], object]
    ) -> dict[Any, dict[Any, Any]]:
        """Takes `{(from_key, to_key): value}`, and gives `{to_key: {from_key: value}}`.

        ```python
        state = paradev.State({"ring": paradev.Blocks(4, lambda key: [key])})
        for step in device.steps(state, count=3):
            with step:
                messages = {(key, (key + 1) % 4): seen[-1] for key, seen in state.ring.items()}
                for key, inbox in step.exchange(state.ring, messages).items():
                    state.ring[key].extend(inbox.values())
        ```

        It is collective. Each rank sends from its own keys to any, and gets a dict for each of its
        own, with the senders in the order of the keys. A value is anything that can be pickled. It
        arrives as a private copy with its arrays in C order, even from a block of the same rank.
        """
        wrap = self._context.wrap
        return self._collective(
            "step.exchange",
            blocks,
            Blocks,
            lambda call, field: exchange.exchange(call, field, messages, wrap),
        )

    def padded(
        self,
        tiles: Tiles,
        width: int | Sequence[int | tuple[int, int]],
        mode: str | Sequence[str] = "constant",
        value: complex | Sequence[complex | tuple[complex, complex]] = 0,
    ) -> dict[Any, NDArray[Any]]:
        """Gives a copy of each of this rank's tiles, as `np.pad` of the whole would surround it.

        ```python
        state = paradev.State({"u": paradev.Tiles((4,), lambda key: np.full(5, key[0] * 1.0))})
        for step in device.steps(state, count=3):
            with step:
                for key, u in step.padded(state.u, 1, "wrap").items():
                    state.u[key] = (u[:-2] + u[2:]) / 2
        ```

        It is collective. `mode` is `"constant"`, which puts `value` beyond the whole, `"edge"` or
        `"wrap"`. Each option is one for all axes of the grid, or a sequence with one for each. An
        axis's width and value may be a pair, for before and after. Axes beyond the grid's are
        padded only if `width` lists them.
        """
        padded = self._collective(
            "step.padded",
            tiles,
            Tiles,
            lambda call, field: halos.padded(call, field, width, mode, value),
        )
        self._copies.append((tiles._field, list(map(weakref.ref, padded.values()))))
        return padded

    def _collective(
        self, kind: str, blocks: Blocks, wanted: type[Blocks], work: Callable[[Call, BlockField], T]
    ) -> T:
        """Runs a call on a field of blocks. One rank's bad argument fails it on all."""
        if not self._is_open:
            raise FailedPreconditionError(f"call {kind} inside `with step:`")

        def body(call: Call) -> T:
            if not isinstance(blocks, wanted):
                raise InvalidArgumentError(
                    f"it takes a State's field of {wanted.__name__}, not {type(blocks).__name__}"
                )
            field = blocks._dealt
            field.check_dealt_for(self._context, kind)
            call.facts["field"], call.facts["keys"] = field.terms
            return work(call, field)

        return self._context.blocking(kind, body)

    def _check_entered(self) -> None:
        if not self._is_entered:
            raise FailedPreconditionError("enter each step, by `with step:`")

    def __enter__(self) -> Self:
        if self._is_entered:
            raise FailedPreconditionError("a step is entered once: take the next from the loop")
        self._is_entered = self._is_open = True
        try:
            self._begin()
            if self._store.blocks:
                self._end_recycling = recycling.start()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        self._is_open, is_saved = False, True
        try:
            is_saved = self._end(error, self._save_names)
        finally:
            if self._end_recycling:
                self._end_recycling()
            self._committed = is_saved and self._store.step > self._number
        return True
