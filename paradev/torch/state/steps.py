"""The adapter that watches what a step depends on, though it is not among a State's contents.

That is open iterators, torch's global generators, optimisers that the State was not given, and
DistributedDataParallel wrappers.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import io
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from paradev.checkpoints.hashes import checksum
from paradev.executor.context import Context
from paradev.recovery.hooks import HookAdapter, LoopHooks
from paradev.recovery.objects import live_objects
from paradev.recovery.state import StateStore
from paradev.status import FailedPreconditionError
from paradev.torch.randomness import global_generators
from paradev.torch.sharding.optimizer import Part, ShardedOptimizer, inner_optimizers
from paradev.torch.state.contents import Live, has_memory, parameters_in, updates_only
from paradev.torch.state.shards import TorchSum

_open_iterators: weakref.WeakKeyDictionary[StateStore, _OpenIterators] = weakref.WeakKeyDictionary()

_REMEDY = (
    "Put `stream = paradev.torch.StepStream(source)` in the State in its place, and call "
    "`stream.take(step)` inside `with step:`."
)
# What may lie between an iterator and its source: attributes, closures and bound methods.
_LINKS = (dict, tuple, types.CellType, types.FunctionType, types.MethodType)
_MOST_LINKS = 4
_NOTABLE_BYTES = 2**26

_Watches = dict[int, tuple[str, Callable[[], bool]]]
"""By the id of an iterator, its source's name and whether it is still open."""


class _TorchLoop(LoopHooks):
    """Restores torch's global generators in a rollback, and warns of what the State lacks."""

    def __init__(self, context: Context, store: StateStore) -> None:
        self._context, self._store = context, store
        self._iterators = _open_iterators.setdefault(store, _OpenIterators())
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        """Torch's global ones, with their states at the start of the step."""
        self._judged: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_drawn = False
        self._parts: dict[str, Part] = {
            name: each._part
            for name, each in store.holders.items()
            if isinstance(each, ShardedOptimizer)
        }

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._iterators.begin_loop(self._store)
        self._warn_of_frozen_weights()
        with contextlib.ExitStack() as stack:
            for name, part in self._parts.items():
                stack.enter_context(part.in_loop(self._context, self._store.blocks[name]))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
            stack.enter_context(register_optimizer_step_post_hook(self._on_update))
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                from paradev.torch.state import ddp

                fields = self._store.live_fields()
                stack.enter_context(ddp.standing_in(self._context, fields))
            yield

    def begin_step(self) -> None:
        self._generators = [(g, g.get_state()) for g in global_generators()]
        self._iterators.begin_step()
        if self._store.step:  # No recovery makes the first blocks any more.
            for part in self._parts.values():
                part.earlier = {}

    def check_step(self) -> None:
        self._iterators.check_step()
        if not self._has_drawn:
            drawn = [g for g, state in self._generators if not state.equal(g.get_state())]
            self._has_drawn = bool(drawn)
            if missing := [g for g in drawn if not self._holds(g)]:
                self._warn(
                    "drew from torch's global generator outside step.sum. A resume or a spare "
                    "would draw other numbers. Add `%s` to the State.",
                    _name_of(missing[0]),
                )

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        with self._iterators.undoing(self._store):
            for generator, state in self._generators:
                generator.set_state(state)
            yield

    def copying(self) -> contextlib.AbstractContextManager[None]:
        return self._iterators.copying(self._store)

    def check_save(self) -> None:
        self._iterators.check_save()

    def _warn_of_frozen_weights(self) -> None:
        if self._store.frozen is None:
            parameters = parameters_in(self._store.live_fields())
            owned = (p for p in parameters if type(p) is torch.nn.Parameter and has_memory(p))
            if (size := sum(p.nbytes for p in owned if not p.requires_grad)) >= _NOTABLE_BYTES:
                self._store.notices.warn(
                    "unlisted",
                    f"each step copies {size >> 20} MiB of frozen weights, in case it changes "
                    "them. If none does, give the State frozen=[model]. Otherwise frozen=[] ends "
                    "this warning.",
                )

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if self._context.group.step is None:
            return
        if isinstance(optimizer, ShardedOptimizer) and not optimizer._part.is_in_loop:
            raise FailedPreconditionError(
                "a step ran a ShardedOptimizer that the loop's State was not made with, so it "
                "could not be undone. Give it to State(...) as a field, or in a field's list or "
                "dict, and not in per_rank, a block or another object."
            )
        if self._store.frozen:
            self._store.frozen.protect(optimizer)

    def _on_update(self, optimizer: Optimizer, *_: object) -> None:
        group = self._context.group
        if optimizer in inner_optimizers:
            return
        if group.step is None or group.gate.barred_because or optimizer in self._judged:
            return
        self._judged.add(optimizer)
        held = set(parameters_in(self._store.holdings()))
        is_covered = updates_only(optimizer, held)
        has_state = any(optimizer.state.values())
        if not self._holds(optimizer) and (has_state or not is_covered):
            self._warn(
                "ran an optimiser, %s, that the State does not hold. A rollback would not undo "
                "it, and a resume or a spare would start it afresh. Give the State the optimiser "
                "and its model.",
                type(optimizer).__name__,
            )

    def _holds(self, value: object) -> bool:
        return any(found is value for found in live_objects(self._store.holdings()))

    def _warn(self, message: str, subject: str) -> None:
        self._store.notices.warn(message, f"step {self._store.step} {message % subject}")


def _name_of(generator: torch.Generator) -> str:
    if generator.device.type == "cpu":
        return "torch.default_generator"
    return f"torch.cuda.default_generators[{generator.device.index}]"


class _OpenIterators:
    """Follows the iterables of one State. It outlasts a loop, whose last step may be undone.

    `load_state_dict` of a torchdata loader or a Hugging Face dataset only says where the next
    `iter()` starts. A program that opens a new iterator after each recovery is right, and one that
    reads on from the old one skips or repeats batches. So a recovery notes the iterators that are
    open, and the next step may commit only if they have gone.
    """

    def __init__(self) -> None:
        self._sources: list[tuple[str, Live]] = []
        self._stale: _Watches = {}
        self._starts: dict[str, int] = {}
        self._undone: dict[str, set[int]] = {}
        """The positions at which each source may be, if it was not read since the rollback."""
        self._lagging: dict[str, int] = {}
        """For a source whose state dict does not show what was loaded, the step that reads it."""
        self._lost: str | None = None
        """A source whose lagging state dict has been taken for its position."""

    def begin_loop(self, store: StateStore) -> None:
        self._sources = _sources_in(store)
        for name, source in self._sources:
            if not isinstance(source, Iterator) or _iterators_within(source):
                store.notices.warn(
                    ("iterable", name),
                    f"{name} is iterable, and an iterator that is open over it does not follow a "
                    f"rollback or a resume, which will then raise. {_REMEDY}",
                )

    def begin_step(self) -> None:
        if self._lost:
            raise _lost_position(self._lost)
        self._starts = self._positions()
        undone, self._undone = self._undone, {}
        for name, positions in undone.items():
            if name in self._starts and self._starts[name] not in positions:
                raise FailedPreconditionError(
                    f"{name} has moved outside `with step:`, so the batch of the step that was "
                    f"undone would be skipped. {_REMEDY}"
                )

    def check_step(self) -> None:
        if any(is_open() for _, is_open in self._stale.values()):
            gc.collect()  # A loader's iterator may refer to itself.
            for name, is_open in self._stale.values():
                if is_open():
                    raise FailedPreconditionError(
                        f"{name} was given the position of a rollback, a checkpoint or another "
                        "rank, but an iterator over it has been open since before, which would "
                        f"skip or repeat batches. {_REMEDY}"
                    )
        self._stale = {}

    @contextlib.contextmanager
    def undoing(self, store: StateStore) -> Iterator[None]:
        self._sources = _sources_in(store)
        self._stale |= self._open_now()
        self._lost = self._lost or self._lagging_at(store.step)
        yield
        for name, position in self._positions().items():
            start = self._starts.get(name, position)
            self._undone[name] = {position, start}
            if position != start:
                self._lagging[name] = store.step

    @contextlib.contextmanager
    def copying(self, store: StateStore) -> Iterator[None]:
        step, found, before = store.step, self._open_now(), self._positions()
        self._lost = self._lost or self._lagging_at(step)
        yield
        if store.step != step:
            self._stale |= found
            self._undone = {}
            after = self._positions()
            self._lagging = {name: store.step for name in after if after[name] == before[name]}

    def check_save(self) -> None:
        lagging = (name for name, positions in self._undone.items() if len(positions) > 1)
        if name := self._lost or next(lagging, None):
            raise _lost_position(name)

    def _lagging_at(self, step: int) -> str | None:
        return next((name for name, until in self._lagging.items() if until == step), None)

    def _positions(self) -> dict[str, int]:
        return {name: checksum(source.state_dict()) for name, source in self._sources}

    def _open_now(self) -> _Watches:
        return {
            id(iterator): (name, _watch(iterator))
            for name, source in self._sources
            for iterator in _iterators_within(source) + _iterators_over(source)
            if _has_begun(iterator)
        }


def _lost_position(name: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{name} does not show a position that it was given until it is read again, so a second "
        f"recovery or a save before that would skip or repeat batches. {_REMEDY}"
    )


def _sources_in(store: StateStore) -> list[tuple[str, Live]]:
    containers = Mapping, Sequence, Module, Tensor
    sources: dict[str, Live] = {}
    for field, value in (store.fields | store.per_rank).items():
        for found in live_objects(value):
            if isinstance(found, Iterable | Iterator) and not isinstance(found, containers):
                name = f"state.{field} ({type(found).__name__})"
                sources[f"{name} #{len(sources)}" if name in sources else name] = found
    return list(sources.items())


def _iterators_within(source: object) -> list[object]:
    """Lists the iterators that it holds. Files are left out, since loading may seek in them."""
    held = getattr(source, "__dict__", {}).values()
    return [each for each in held if _is_iterator(each) and not isinstance(each, io.IOBase)]


def _iterators_over(source: object) -> list[object]:
    """Lists the iterators that refer to it. Any wrapper reads an iterator itself directly."""
    if isinstance(source, Iterator):
        return []
    found: list[object] = []
    level, seen = [source], {id(source)}
    for _ in range(_MOST_LINKS):
        referrers = [each for each in gc.get_referrers(*level) if id(each) not in seen]
        seen.update(map(id, referrers))
        found += filter(_is_iterator, referrers)
        # A module's variables lead to all its functions, and so to generators that never read it.
        level = [
            each
            for each in referrers
            if type(each) in _LINKS and not (type(each) is dict and "__builtins__" in each)
        ]
    return [each for each in found if not _is_incidental(each)]


def _is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__")


def _is_incidental(iterator: object) -> bool:
    """Says whether it is the loop itself, say, or is only going through the State's fields."""
    if inspect.isgenerator(iterator):
        return iterator.gi_running
    return type(iterator).__name__.startswith(("dict_", "tuple_"))


def _has_begun(iterator: object) -> bool:
    """Says no for a generator that has not started, and so has yet to look up the position."""
    return not inspect.isgenerator(iterator) or iterator.gi_suspended


def _watch(iterator: object) -> Callable[[], bool]:
    """Gives a function that says whether the program could still read from it."""
    try:
        reference = weakref.ref(iterator)
    except TypeError:  # as for `map` and `islice`
        return lambda: sys.getrefcount(iterator) > 2
    return lambda: (alive := reference()) is not None and _has_begun(alive)


ADAPTER = HookAdapter(_TorchLoop, TorchSum)
