"""What a step depends on, though it is not among a State's contents.

That is open iterators, torch's global generators, optimisers that the State was not given, and
DistributedDataParallel wrappers. A loop tells this class of each step and recovery.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from paradev.executor.context import Context
from paradev.recovery import torch_shards
from paradev.recovery.foreign import live_objects
from paradev.recovery.open_iterators import OpenIterators
from paradev.recovery.state import Store

_open_iterators: weakref.WeakKeyDictionary[Store, OpenIterators] = weakref.WeakKeyDictionary()


class Outsiders:
    def __init__(self, context: Context, store: Store) -> None:
        self._context, self._store = context, store
        self._iterators = _open_iterators.setdefault(store, OpenIterators())
        self._torch = sys.modules.get("torch")
        self._generators: list[tuple[Any, Any]] = []
        """Torch's global ones, with their states at the start of the step."""
        self._judged: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_drawn = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For the length of a loop."""
        self._iterators.begin_loop(self._store)
        with contextlib.ExitStack() as stack:
            if self._torch:
                optimizers = sys.modules["torch.optim.optimizer"]
                stack.enter_context(optimizers.register_optimizer_step_post_hook(self._on_update))
                if (
                    self._torch.distributed.is_available()
                    and self._torch.distributed.is_initialized()
                ):
                    from paradev.torch import ddp

                    stack.enter_context(
                        ddp.standing_in(self._context.device, self._store.live_fields())
                    )
            yield

    def begin_step(self) -> None:
        if self._torch:
            self._generators = [(g, g.get_state()) for g in torch_shards.global_generators()]
        self._iterators.begin_step()

    def check_step(self) -> None:
        """Raises if the step that has just run must not commit."""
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
        """Goes around the State's rollback."""
        with self._iterators.undoing(self._store):
            for generator, state in self._generators:
                generator.set_state(state)
            yield

    def copying(self) -> contextlib.AbstractContextManager[None]:
        """Goes around the copy of the job's state, which may load a checkpoint."""
        return self._iterators.copying(self._store)

    def check_save(self) -> None:
        """Raises if a checkpoint made now would resume at another place."""
        if self._store.checkpoints:
            self._iterators.check_save()

    def _on_update(self, optimizer: Any, *_: object) -> None:
        group = self._context.group
        if group.step is None or group.barred_because or optimizer in self._judged:
            return
        self._judged.add(optimizer)
        held = set(torch_shards.parameters_in([self._store.fields, self._store.per_rank]))
        is_covered = all(held.issuperset(each["params"]) for each in optimizer.param_groups)
        has_memory = any(optimizer.state.values())
        if not self._holds(optimizer) and (has_memory or not is_covered):
            self._warn(
                "ran an optimiser, %s, that the State does not hold. A rollback would not undo "
                "it, and a resume or a spare would start it afresh. Give the State the optimiser "
                "and its model.",
                type(optimizer).__name__,
            )

    def _holds(self, value: Any) -> bool:
        fields = [self._store.fields, self._store.per_rank]
        return any(found is value for found in live_objects(fields))

    def _warn(self, message: str, subject: str) -> None:
        self._store.notices.warn(message, f"step {self._store.step} {message % subject}")


def _name_of(generator: Any) -> str:
    if generator.device.type == "cpu":
        return "torch.default_generator"
    return f"torch.cuda.default_generators[{generator.device.index}]"
