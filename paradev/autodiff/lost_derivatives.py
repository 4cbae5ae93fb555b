"""Notices a derivative that would be lost: in another thread, in a kernel, or in `device.run`."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Sequence

from paradev.autodiff.stand_ins import can_vary, leaves_of
from paradev.core.dispatch import Follower, Use
from paradev.core.tensor import ParallelTensor
from paradev.ops.derivatives import CONSTANT
from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError

_warned: set[str] = set()


class OtherThreads:
    """This notes what other threads compute from followed tensors, and warns if that comes back.

    Every thread calls it after each op, without a lock. It only ever adds to what it has found.
    """

    def __init__(self, is_followed: Callable[[object], bool]) -> None:
        self.has_any = False
        self._is_followed, self._thread = is_followed, threading.get_ident()
        self._found: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def __call__(self, op: Op, inputs: Sequence[object], result: object) -> None:
        if threading.get_ident() == self._thread or op.derivative is CONSTANT:
            return
        if any(self._is_followed(x) or id(x) in self._found for x in inputs):
            self._found.update({id(y): y for y in leaves_of(result) if can_vary(y)})
            self.has_any = True

    def stop(self) -> None:
        """Lets go of the differentiator, since a cycle would delay freeing its tensors."""
        self._is_followed = lambda x: False

    def check(self, values: Sequence[object]) -> None:
        if any(id(x) in self._found for x in values):
            _warn_once(
                "a tensor that another thread computed counts as a constant, so the derivative "
                "lacks its part. Compute it in the thread that differentiates, or pass it through "
                "paradev.stop_gradient."
            )


class KernelCheck(Follower):
    """This warns if a user's kernel, while it runs, uses a followed tensor from its closure."""

    def __init__(self, op: Op, is_followed: Callable[[object], bool]) -> None:
        self._op, self._is_followed = op, is_followed

    def interpret(self, use: Use) -> object:
        if use.op.derivative is not CONSTANT:
            for x in use.inputs:
                self.check_read(x, "")
        return use.proceed()

    def check_read(self, tensor: object, how: str) -> None:
        if self._is_followed(tensor):
            _warn_once(
                f"the kernel of {self._op.name} uses a tensor that is being differentiated and is "
                "none of its inputs, so the derivative lacks that part. Pass it as an input."
            )


class RunCheck(Follower):
    """This keeps followed tensors out of `device.run`, be they its arguments or in its closure."""

    def __init__(self, differentiator: Follower) -> None:
        self._differentiator = differentiator

    def interpret(self, use: Use) -> object:
        if use.op.derivative is not CONSTANT:
            for x in leaves_of(tuple(use.inputs)):
                if isinstance(x, ParallelTensor):
                    self.check_read(x, "")
        return use.proceed()

    def check_read(self, tensor: ParallelTensor, how: str) -> None:
        self._differentiator.check_read(tensor, "using it in device.run")


def lost_by(how: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"this tensor is being differentiated, and {how} would lose its derivative. Keep to ops on "
        "tensors, such as np.stack in place of np.array. To use its value as a constant, pass it "
        "through paradev.stop_gradient first."
    )


def _warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        logging.getLogger("paradev").warning("paradev: %s", text)
