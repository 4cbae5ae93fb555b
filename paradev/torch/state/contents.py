"""The contents of torch's objects, to the plain values that stand in for them and back."""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from paradev.checkpoints.codec import (
    ForParallelTensor,
    ForStateDict,
    ForTorchGenerator,
    ForTorchTensor,
    StandIn,
)
from paradev.recovery import generators
from paradev.recovery.objects import live_objects
from paradev.torch.leaves import from_torch, is_dense, to_torch
from paradev.torch.sharding.optimizer import ShardedOptimizer
from paradev.values import records
from paradev.values.arrays import faithful_copy
from paradev.values.containers import is_container, item_of, mapped
from paradev.values.leaves import Handle
from paradev.values.records import has_state_dict


class Stateful(Protocol):
    """A module, an optimiser, a scheduler, or anything else that follows their protocol."""

    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Live: TypeAlias = Tensor | torch.Generator | Stateful

Keep = Callable[[Tensor], Tensor]
"""Gives what a rollback needs of a tensor. That stays a tensor, so that it can stay on a GPU."""


def is_live(value: object) -> bool:
    """Says whether it is one of torch's objects that a State can hold, or has a state dict."""
    if isinstance(value, type):
        return False
    return isinstance(value, torch.Generator) or is_dense(value) or has_state_dict(value)


def has_identity(live: object) -> bool:
    """Says whether others may refer to it, as an optimiser does to a parameter."""
    if isinstance(live, Tensor) and not isinstance(live, torch.nn.Parameter):
        return bool(live.requires_grad)
    return True


def is_value(live: object) -> bool:
    """Says whether it is a tensor that a recovery makes anew, and does not fill in place."""
    return isinstance(live, Tensor) and not (has_identity(live) and live.is_leaf)


def has_memory(tensor: Tensor) -> bool:
    """Says whether its items lie at addresses, as those of a subclass or a lazy device may not."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and is_dense(tensor)
    return is_plain and bool(tensor.is_cpu or tensor.is_cuda)


def modules_in(value: object) -> list[Module]:
    """Lists the modules in a nest and their submodules, each once."""
    roots = [found for found in live_objects(value) if isinstance(found, Module)]
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def parameters_in(value: object) -> list[Tensor]:
    """Lists the parameters of a nest's modules, and the tensors that stand alone, each once."""
    lone = [found for found in live_objects(value) if isinstance(found, Tensor) and found.is_leaf]
    owned = [p for module in modules_in(value) for p in module.parameters(recurse=False)]
    return list(dict.fromkeys(lone + owned))


def updates_only(optimizer: torch.optim.Optimizer, parameters: set[Tensor]) -> bool:
    return all(parameters.issuperset(group["params"]) for group in optimizer.param_groups)


def stand_in(live: Live, *, copies: bool, keep: Keep | None = None) -> StandIn:
    """Gives an object's contents as plain values, which without `copies` are views."""
    if is_dense(live):
        if keep:
            return ForTorchTensor(keep(live))
        array = from_torch(live)
        return ForTorchTensor(faithful_copy(array) if copies and live.is_cpu else array)
    if isinstance(live, torch.Generator):
        return ForTorchGenerator(live.get_state().numpy())
    return ForStateDict(to_plain(_replicated(live).state_dict(), copies=copies, keep=keep))


def _replicated(live: Stateful) -> Stateful:
    """Leaves out what a State holds in blocks."""
    return live._part if isinstance(live, ShardedOptimizer) else live


def to_plain(value: object, *, copies: bool, keep: Keep | None = None) -> object:
    """Gives a part of a state dict with stand-ins for torch's objects, in new containers."""
    if isinstance(value, dict):
        return {key: to_plain(item, copies=copies, keep=keep) for key, item in value.items()}
    if is_container(value):
        found = mapped(value, lambda _, item: to_plain(item, copies=copies, keep=keep))
        return copy.copy(found) if found is value else found
    if isinstance(value, ForTorchTensor) and is_dense(value.content):
        return stand_in(value.content, copies=copies)
    if isinstance(value, Handle):
        return ForParallelTensor(value.numpy())
    if is_live(value):
        return stand_in(value, copies=copies, keep=keep)
    return _copied(value) if copies else value


def load(target: Live, saved: StandIn) -> None:
    """Gives `target` the saved contents, in place."""
    if isinstance(saved, ForTorchTensor):
        fill(target, from_plain(None, saved))
    elif isinstance(saved, ForTorchGenerator):
        generator: torch.Generator = target
        generator.set_state(to_torch(saved.content.copy()))
    else:
        target = _replicated(target)
        present: Any = target.state_dict()
        content = saved.content
        if isinstance(target, Module) and isinstance(content, dict):
            content = {key: _unless_held(present.get(key), item) for key, item in content.items()}
        content = from_plain(present, content)
        target.load_state_dict(content)
        if isinstance(target, torch.optim.Optimizer):
            _restore_dtypes_and_layouts(target, content)
        elif isinstance(target, torch.amp.GradScaler) and target.is_enabled():
            target._per_optimizer_states.clear()  # It would refuse to unscale or step again.


def _unless_held(present: Any, saved: Any) -> object:
    """Gives a module its own tensor in place of a view of it, which `from_plain` would copy."""
    is_array = isinstance(saved, ForTorchTensor) and isinstance(saved.content, np.ndarray)
    if not (is_array and is_dense(present) and has_memory(present) and present.is_cpu):
        return saved
    is_same = from_torch(present).__array_interface__ == saved.content.__array_interface__
    return ForTorchTensor(present) if is_same else saved


def fill(tensor: Tensor, values: Tensor) -> None:
    """Copies into a tensor, even an expanded one, to which torch itself refuses to write."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor.data[once].copy_(values[once])


def from_plain(present: object, saved: object) -> Any:
    """Undoes `to_plain`, sharing nothing with `saved`, in the kinds of dict that `present` has.

    A tensor that was kept for a rollback is used up, so that it needs no room for another copy.
    """
    if isinstance(saved, ForTorchTensor):
        return saved.content if is_dense(saved.content) else to_torch(faithful_copy(saved.content))
    if isinstance(saved, dict):
        known = present if isinstance(present, dict) else {}
        items = {key: from_plain(known.get(key), item) for key, item in saved.items()}
        if isinstance(present, Counter | OrderedDict):
            items = type(present)(items)
            vars(items).update(vars(present))  # A module keeps its layers' versions there.
        return items
    if isinstance(saved, list | tuple):
        olds = present if isinstance(present, list | tuple) else ()
        parts = [from_plain(item_of(olds, i), item) for i, item in enumerate(saved)]
        return parts if isinstance(saved, list) else tuple.__new__(type(saved), parts)
    if records.is_storable(saved):
        return records.assembled(type(saved), from_plain(None, records.attributes(saved)))
    return _copied(saved)


def _copied(value: object) -> object:
    if type(value) is np.ndarray:
        return faithful_copy(value)
    return copy.deepcopy(value) if generators.is_part(value) else value


def _restore_dtypes_and_layouts(optimizer: torch.optim.Optimizer, content: dict[str, Any]) -> None:
    """Undoes the cast of an optimiser's state to its parameter's dtype, which changes bits.

    A fused step also takes the state to have its parameter's layout, which early files do not hold.
    """
    for group, saved_group in zip(optimizer.param_groups, content["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            for key, saved in content["state"].get(index, {}).items():
                if is_dense(saved):
                    state = optimizer.state[parameter]
                    state[key] = saved.to(state[key].device)
                    if saved.shape == parameter.shape and not parameter.is_contiguous():
                        blank = torch.empty_like(parameter, dtype=saved.dtype)
                        state[key] = blank.copy_(saved)
