"""The adapter that watches what a step depends on, though it is not among a State's contents.

That is open iterators, torch's global generators, optimisers that the State was not given, and
DistributedDataParallel wrappers.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from paradev.executor.context import Context
from paradev.recovery.hooks import HookAdapter, LoopHooks
from paradev.recovery.objects import live_objects
from paradev.recovery.state import StateStore
from paradev.torch.randomness import global_generators
from paradev.torch.state.contents import parameters_in, updates_only
from paradev.torch.state.iterators import OpenIterators
from paradev.torch.state.shards import TorchSum

_open_iterators: weakref.WeakKeyDictionary[StateStore, OpenIterators] = weakref.WeakKeyDictionary()


class _TorchLoop(LoopHooks):
    def __init__(self, context: Context, store: StateStore) -> None:
        self._context, self._store = context, store
        self._iterators = _open_iterators.setdefault(store, OpenIterators())
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        """Torch's global ones, with their states at the start of the step."""
        self._judged: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_drawn = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._iterators.begin_loop(self._store)
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_optimizer_step_post_hook(self._on_update))
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                from paradev.torch import ddp

                fields = self._store.live_fields()
                stack.enter_context(ddp.standing_in(self._context.device, fields))
            yield

    def begin_step(self) -> None:
        self._generators = [(g, g.get_state()) for g in global_generators()]
        self._iterators.begin_step()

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
        if self._store.checkpoints:
            self._iterators.check_save()

    def _on_update(self, optimizer: Optimizer, *_: object) -> None:
        group = self._context.group
        if group.step is None or group.gate.barred_because or optimizer in self._judged:
            return
        self._judged.add(optimizer)
        held = set(parameters_in([self._store.fields, self._store.per_rank]))
        is_covered = updates_only(optimizer, held)
        has_memory = any(optimizer.state.values())
        if not self._holds(optimizer) and (has_memory or not is_covered):
            self._warn(
                "ran an optimiser, %s, that the State does not hold. A rollback would not undo "
                "it, and a resume or a spare would start it afresh. Give the State the optimiser "
                "and its model.",
                type(optimizer).__name__,
            )

    def _holds(self, value: object) -> bool:
        fields = [self._store.fields, self._store.per_rank]
        return any(found is value for found in live_objects(fields))

    def _warn(self, message: str, subject: str) -> None:
        self._store.notices.warn(message, f"step {self._store.step} {message % subject}")


def _name_of(generator: torch.Generator) -> str:
    if generator.device.type == "cpu":
        return "torch.default_generator"
    return f"torch.cuda.default_generators[{generator.device.index}]"


class _TorchHooks(HookAdapter):
    def for_loop(self, context: Context, store: StateStore) -> LoopHooks:
        return _TorchLoop(context, store)

    def for_sum(self, context: Context, store: StateStore, count: int) -> TorchSum:
        return TorchSum(context, store.live_fields(), count)


ADAPTER = _TorchHooks()
