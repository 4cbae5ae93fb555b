"""Which batch a device is at, and so how much each rank's gradients count.

It is kept by device, since one loop may feed several models, and loops may nest.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch


class Deal(NamedTuple):
    """How many examples of a batch each rank has."""

    number: int
    counts: list[int]
    own: int


class Dealer:
    def __init__(self) -> None:
        self.deal: Deal | None = None
        self._has_unused_weights = False
        """Whether a batch was dealt unevenly, in a loop that has had no backward pass so far."""
        self._passes = 0
        self._open_loops: dict[object, Deal] = {}
        self._settlers: list[weakref.WeakMethod[Callable[[], None]]] = []

    def add_settler(self, settle: Callable[[], None]) -> None:
        """`settle` is a method that averages what has accumulated, while its weights still hold."""
        self._settlers = [*(each for each in self._settlers if each()), weakref.WeakMethod(settle)]

    def note_pass(self) -> bool:
        """Says whether its batch seems to have been stored, and so to have lost its weights."""
        was_stored = self._has_unused_weights and self.deal is None
        self._passes, self._has_unused_weights = self._passes + 1, False
        return was_stored

    @contextlib.contextmanager
    def looping(self) -> Iterator[Callable[[Deal], None]]:
        """Gives the function that all ranks call with each batch."""
        loop, passes = object(), self._passes

        def announce(deal: Deal) -> None:
            try:
                if _weights(deal) != _weights(self.deal):
                    self._settle()
            finally:
                self.deal = self._open_loops[loop] = deal
                if self._passes == passes and _weights(deal) and torch.is_grad_enabled():
                    self._has_unused_weights = True

        try:
            yield announce
            self._settle()  # An optimiser's step on the leftovers may follow the loop.
            self.deal = None
        finally:
            # An outer loop's batch counts again. With none, that of `next(iter(loader))` stays.
            last = self._open_loops.pop(loop, None)
            if self.deal is None or self.deal is last:
                self.deal = next(reversed(self._open_loops.values()), self.deal)

    def _settle(self) -> None:
        for reference in self._settlers:
            if settle := reference():
                settle()


def _weights(deal: Deal | None) -> list[int] | None:
    """None if all ranks count equally."""
    return deal.counts if deal and len(set(deal.counts)) > 1 else None
