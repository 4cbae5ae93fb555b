"""Frozen weights that every rank has already, which a copy of the state therefore leaves out.

A hash travels in the place of each. The receiver puts in a view of its own tensor, so that it needs
no memory for another.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paradev.checkpoints import digest
from paradev.checkpoints.codec import ForStateDict, ForTorchTensor
from paradev.recovery.objects import TORCH, Frozen
from paradev.values import containers


class CommonWeights:
    """It serves one try at a copy, since a try that fails may have changed some of them."""

    def __init__(self, frozen: Frozen | None) -> None:
        self._tensors = frozen.tensors() if frozen else []
        self.hashes = [digest(_view(tensor)) for tensor in self._tensors]
        self._common: dict[str, object] = {}

    def agree(self, everyones: list[list[str]]) -> None:
        """Keeps those that all ranks have in one place of the list, and so no load will change."""
        for tensor, *hashes in zip(self._tensors, *everyones, strict=False):
            if len(set(hashes)) == 1:
                self._common[hashes[0]] = tensor

    def left_out(self, values: dict[str, object]) -> Any:
        def replace(saved: ForTorchTensor) -> object:
            found = digest(saved)
            return ForTorchTensor(found) if found in self._common else saved

        return _replaced(values, replace) if self._common else values

    def put_in(self, values: dict[str, object]) -> Any:
        def replace(saved: ForTorchTensor) -> object:
            return _view(self._common[saved.content]) if isinstance(saved.content, str) else saved

        return _replaced(values, replace) if self._common else values


def _view(tensor: object) -> object:
    return TORCH.adapter.stand_in(tensor, copies=False)


def _replaced(value: object, replace: Callable[[ForTorchTensor], object]) -> object:
    if isinstance(value, ForTorchTensor):
        return replace(value)
    if isinstance(value, ForStateDict):
        return ForStateDict(_replaced(value.content, replace))
    if containers.is_container(value):
        return containers.mapped(value, lambda _, item: _replaced(item, replace))
    return value
