"""Values in a State that belong to torch or to a device, to and from their stand-ins.

Torch's objects change in place, and refer to each other. So a State holds the user's own objects,
and gives them their earlier contents back. Torch is imported only for a stored torch tensor.
"""

from __future__ import annotations

import copy
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from paradev.checkpoints.codec import (
    ForParallelTensor,
    ForStateDict,
    ForTorchGenerator,
    ForTorchTensor,
    StandIn,
)
from paradev.recovery import generators
from paradev.values.arrays import faithful_copy
from paradev.values.containers import are_atoms, is_container, mapped
from paradev.values.leaves import Handle, Kind, as_array, kind_of, to_torch


def is_live(value: Any) -> bool:
    """Whether it is one of torch's objects that a State can hold, or follows their protocol."""
    if (torch := sys.modules.get("torch")) is None or isinstance(value, type):
        return False
    is_known = isinstance(value, torch.Generator) or kind_of(value) is Kind.TORCH
    return is_known or has_state_dict(value)


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def has_identity(live: Any) -> bool:
    """Whether others may refer to it, as an optimiser does to a parameter. Else it is a value."""
    torch = sys.modules["torch"]
    is_bare = isinstance(live, torch.Tensor) and not isinstance(live, torch.nn.Parameter)
    return not is_bare or bool(live.requires_grad)


def is_value(live: Any) -> bool:
    """Whether it is a tensor that a recovery makes anew."""
    is_tensor = isinstance(live, sys.modules["torch"].Tensor)
    return is_tensor and not (has_identity(live) and live.is_leaf)


def has_memory(tensor: Any) -> bool:
    """Whether its items lie at addresses, as those of a subclass or a lazy device may not."""
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and kind_of(tensor) is Kind.TORCH
    return is_plain and bool(tensor.is_cpu or tensor.is_cuda)


def live_objects(value: Any) -> Iterator[Any]:
    if is_container(value) and "torch" in sys.modules:
        items = value.values() if isinstance(value, dict) else value
        for item in () if are_atoms(items) else items:
            yield from live_objects(item)
    elif is_live(value):
        yield value


def stand_in(live: Any, *, copies: bool) -> StandIn:
    """Without `copies` it holds views."""
    if kind_of(live) is Kind.TORCH:
        array = as_array(live, Kind.TORCH)
        return ForTorchTensor(faithful_copy(array) if copies and live.is_cpu else array)
    if isinstance(live, sys.modules["torch"].Generator):
        return ForTorchGenerator(live.get_state().numpy())
    return ForStateDict(borrow(live.state_dict(), copies=copies))


def borrow(value: Any, *, copies: bool) -> Any:
    """The plain form of what belongs to a torch object, and may change. It has new containers."""
    if isinstance(value, dict):
        return {key: borrow(item, copies=copies) for key, item in value.items()}
    if is_container(value):
        found = mapped(value, lambda _, item: borrow(item, copies=copies))
        return copy.copy(found) if found is value else found
    if isinstance(value, Handle):
        return ForParallelTensor(value.numpy())
    if is_live(value):
        return stand_in(value, copies=copies)
    return _copied(value) if copies else value


def load(target: Any, saved: StandIn) -> None:
    torch = sys.modules["torch"]
    if isinstance(saved, ForTorchTensor):
        fill(target, to_torch(saved.content.copy()))
    elif isinstance(saved, ForTorchGenerator):
        target.set_state(to_torch(saved.content.copy()))
    else:
        content = revived(target.state_dict(), saved.content)
        target.load_state_dict(content)
        if isinstance(target, torch.optim.Optimizer):
            _restore_forms(target, content)
        elif isinstance(target, torch.amp.GradScaler) and target.is_enabled():
            target._per_optimizer_states.clear()  # It would refuse to unscale or step again.


def fill(tensor: Any, values: Any) -> None:
    """Torch refuses to write to an expanded tensor, whose items along an axis are all one."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor.data[once].copy_(values[once])


def revived(present: Any, saved: Any) -> Any:
    """A state dict that shares nothing with `saved`, in the kinds of dict that `present` has."""
    if isinstance(saved, ForTorchTensor):
        return to_torch(faithful_copy(saved.content))
    if isinstance(saved, dict):
        olds = present if isinstance(present, dict) else {}
        items: Any = {key: revived(olds.get(key), item) for key, item in saved.items()}
        if isinstance(present, Counter | OrderedDict):
            items = type(present)(items)
            vars(items).update(vars(present))  # A module keeps its layers' versions there.
        return items
    if isinstance(saved, list | tuple):
        olds = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
        parts = [revived(olds.get(i), item) for i, item in enumerate(saved)]
        return parts if isinstance(saved, list) else tuple.__new__(type(saved), parts)
    return _copied(saved)


def _copied(value: Any) -> Any:
    if type(value) is np.ndarray:
        return faithful_copy(value)
    return copy.deepcopy(value) if generators.is_part(value) else value


def _restore_forms(optimizer: Any, content: dict[str, Any]) -> None:
    """Loading casts state to its parameter's dtype, which changes bits. And a fused step takes
    it to have its parameter's layout, which the files of early releases do not hold."""
    for group, saved_group in zip(optimizer.param_groups, content["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            for key, saved in content["state"].get(index, {}).items():
                if kind_of(saved) is Kind.TORCH:
                    state = optimizer.state[parameter]
                    state[key] = saved.to(state[key].device)
                    if saved.shape == parameter.shape and not parameter.is_contiguous():
                        blank = sys.modules["torch"].empty_like(parameter, dtype=saved.dtype)
                        state[key] = blank.copy_(saved)
