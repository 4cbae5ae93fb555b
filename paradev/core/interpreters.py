"""What stands between a call of an op and its execution: tapes, accumulators and tracers.

Each thread has a stack of interpreters. An op goes to the newest, which runs with only the older
ones active. So the ops that an interpreter issues itself are seen by those outside it, and
transformations nest without knowing of each other.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError

if TYPE_CHECKING:
    from paradev.core.dispatch import Dispatcher


@dataclass(slots=True)
class Use:
    """One call of an op.

    A compute op's inputs are tensors of `context` and Python scalars. A collective or a packing op
    has the user's value as its one input, whatever nest that is.
    """

    context: Dispatcher
    op: Op
    inputs: Sequence[Any]
    attrs: dict[str, Any]
    run: Callable[[Op, Sequence[Any], dict[str, Any]], Any]

    def proceed(self) -> Any:
        """Gives what the user's call would, by way of the older interpreters."""
        stack = active.stack
        if not stack:
            return self.run(self.op, self.inputs, self.attrs)
        active.stack = stack[:-1]
        try:
            return stack[-1].interpret(self)
        finally:
            active.stack = stack


class Interpreter(Protocol):
    def interpret(self, use: Use) -> Any:
        """Gives the result of `use.proceed()`, or stands in for it."""


class _Active(threading.local):
    stack: tuple[Interpreter, ...] = ()
    tracer: Any = None
    """The oldest of the stack, while ops are recorded in a graph and not run."""


active = _Active()
onlookers: list[Callable[[Op, Sequence[Any], Any], None]] = []
"""Each is shown the op, inputs and result of the compute ops of all threads."""


def push(interpreter: Interpreter) -> None:
    active.stack += (interpreter,)


def remove(interpreter: Interpreter) -> None:
    active.stack = tuple(other for other in active.stack if other is not interpreter)


def under(interpreter: Interpreter, use: Use) -> Use:
    """The same use, with the interpreter active while the op itself runs."""

    def run(*arguments: Any) -> Any:
        push(interpreter)
        try:
            return use.run(*arguments)
        finally:
            remove(interpreter)

    return replace(use, run=run)


def refuse_in_trace(what: str) -> None:
    if active.tracer:
        raise FailedPreconditionError(
            f"{what} cannot be part of a graph, and would happen only once, while tracing. Call it "
            "outside the traced function, or in the kernel of an op (see paradev.register_op)."
        )
