"""Undoing a step's changes to torch's objects, in place. It costs a copy of them in each step."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from paradev.recovery import foreign, torch_shards, traits

Undo = Callable[[], None]


def capture(objects: list[Any]) -> list[Undo]:
    """To be called in order: memory and traits come first, since contents must fit them."""
    torch = sys.modules["torch"]
    parameters = torch_shards.parameters_in(objects)
    for parameter in parameters:
        parameter.grad = None  # Or a step's result would depend on whether it is a retry.
    tensors = dict.fromkeys(parameters + [x for x in objects if isinstance(x, torch.Tensor)])
    undos = [_capture_place(tensor) for tensor in tensors if foreign.has_memory(tensor)]
    for live in objects:
        if isinstance(live, torch.optim.Optimizer):
            undos.append(_capture_groups(live))
        if marked := traits.of(live):
            undos.append(functools.partial(traits.restore, live, marked))
        undos.append(functools.partial(foreign.load, live, foreign.stand_in(live, copies=True)))
    return undos


def _capture_place(tensor: Any) -> Undo:
    """`t_()`, `resize_` and `p.data = ...` change where a tensor's items lie."""
    return functools.partial(setattr, tensor, "data", tensor.detach())


def _capture_groups(optimizer: Any) -> Undo:
    """`load_state_dict` refuses to take away a group that the step added."""
    return functools.partial(setattr, optimizer, "param_groups", list(optimizer.param_groups))
