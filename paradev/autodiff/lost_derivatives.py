"""Notices a derivative that is lost out of sight: in another thread, or in a kernel."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from paradev.autodiff.flattening import can_vary, leaves_of
from paradev.core.dispatch import Follower, Use
from paradev.ops.derivatives import CONSTANT
from paradev.ops.registry import Op

_warned: set[str] = set()


class Escapes:
    """What other threads compute from followed tensors. That is fine, unless it comes back."""

    def __init__(self, is_followed: Callable[[Any], bool]) -> None:
        self.has_any = False
        self._is_followed, self._thread = is_followed, threading.get_ident()
        self._found: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __call__(self, op: Op, inputs: Sequence[Any], result: Any) -> None:
        if threading.get_ident() == self._thread or op.derivative is CONSTANT:
            return
        if any(self._is_followed(x) or id(x) in self._found for x in inputs):
            self._found.update({id(y): y for y in leaves_of(result) if can_vary(y)})
            self.has_any = True

    def stop(self) -> None:
        """Lets go of the differentiator, since a cycle would delay freeing its tensors."""
        self._is_followed = lambda x: False

    def check(self, values: Sequence[Any]) -> None:
        if any(id(x) in self._found for x in values):
            _warn_once(
                "a tensor that another thread computed counts as a constant, so the derivative "
                "lacks its part. Compute it in the thread that differentiates, or pass it through "
                "paradev.stop_gradient."
            )


class KernelWatch(Follower):
    """Stands in for a differentiator while a user's kernel runs."""

    def __init__(self, op: Op, is_followed: Callable[[Any], bool]) -> None:
        self._op, self._is_followed = op, is_followed

    def interpret(self, use: Use) -> Any:
        if use.op.derivative is not CONSTANT:
            for x in use.inputs:
                self.check_read(x, "")
        return use.proceed()

    def check_read(self, tensor: Any, how: str) -> None:
        if self._is_followed(tensor):
            _warn_once(
                f"the kernel of {self._op.name} uses a tensor that is being differentiated and is "
                "none of its inputs, so the derivative lacks that part. Pass it as an input."
            )


def _warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        logging.getLogger("paradev").warning("paradev: %s", text)
