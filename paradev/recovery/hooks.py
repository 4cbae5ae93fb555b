"""What a loop tells a library whose global state a step depends on, though no State holds it.

`torch/state/steps.py` has the adapter. Every hook runs on the loop's thread.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from paradev.executor.context import Context
from paradev.recovery.state import StateStore
from paradev.values.adapters import Slot


class LoopHooks:
    """The hooks of one loop. Those of this class do nothing."""

    def running(self) -> AbstractContextManager[None]:
        """Goes around the whole loop."""
        return nullcontext()

    def begin_step(self) -> None:
        """Raises if the step must not run."""

    def check_step(self) -> None:
        """Raises if the step that has just run must not commit."""

    def undoing(self) -> AbstractContextManager[None]:
        """Goes around the State's rollback."""
        return nullcontext()

    def copying(self) -> AbstractContextManager[None]:
        """Goes around the copy of the job's state, which may load an earlier or a later one."""
        return nullcontext()

    def check_save(self) -> None:
        """Raises if a checkpoint or a safe point made now would resume at another place."""


class SumHooks(ABC):
    """The hooks of one `step.sum`, which keep a shard from telling which ran before it."""

    @abstractmethod
    def running(self, shard: int, seed: int) -> AbstractContextManager[None]:
        """Goes around the user's function on one of this rank's shards."""

    @abstractmethod
    def finish(self) -> None:
        """Follows the sum of the function's results. It is collective."""


class HookAdapter(NamedTuple):
    """What makes a library's hooks."""

    for_loop: Callable[[Context, StateStore], LoopHooks]
    for_sum: Callable[[Context, StateStore, int], SumHooks]
    """It also takes the number of shards."""


TORCH = Slot[HookAdapter]("torch", "state.steps")
