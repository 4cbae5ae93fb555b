"""Values in a State that belong to torch or to a device, to and from their stand-ins.

Torch's objects change in place, and refer to each other. So a State holds the user's own objects,
and gives them their earlier contents back. Torch is imported only for a stored torch tensor.
"""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from paradev.collectives.leaves import Handle, Kind, Wrap, as_array, kind_of, to_torch
from paradev.recovery.checkpoints.namedtuples import is_namedtuple
from paradev.recovery.checkpoints.stand_ins import (
    ForParallelTensor,
    ForStateDict,
    ForTorchGenerator,
    ForTorchTensor,
    StandIn,
)
from paradev.status import FailedPreconditionError

_DICTS = (dict, OrderedDict)


def is_live(value: Any) -> bool:
    """Whether it is one of torch's objects that a State can hold, or follows their protocol."""
    if (torch := sys.modules.get("torch")) is None or isinstance(value, type):
        return False
    has_protocol = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_protocol or isinstance(value, torch.Generator) or kind_of(value) is Kind.TORCH


def has_identity(live: Any) -> bool:
    """Whether others may refer to it, as an optimiser does to a parameter. Else it is a value."""
    torch = sys.modules["torch"]
    is_bare = isinstance(live, torch.Tensor) and not isinstance(live, torch.nn.Parameter)
    return not is_bare or bool(live.requires_grad)


def live_objects(value: Any) -> Iterator[Any]:
    if type(value) in _DICTS or isinstance(value, list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from live_objects(item)
    elif is_live(value):
        yield value


def to_plain(value: Any, *, copies: bool, is_borrowed: bool = False) -> Any:
    """`value` with stand-ins, or itself if it needs none. Without `copies` they hold views.

    What `is_borrowed` from a state dict may change later, so nothing of it is kept.
    """
    if type(value) in _DICTS or (is_borrowed and isinstance(value, dict)):
        items = [to_plain(item, copies=copies, is_borrowed=is_borrowed) for item in value.values()]
        if is_borrowed:
            return dict(zip(value, items, strict=True))
        is_same = _are_same(items, value.values())
        return value if is_same else type(value)(zip(value, items, strict=True))
    if type(value) in (list, tuple) or is_namedtuple(value):
        items = [to_plain(item, copies=copies, is_borrowed=is_borrowed) for item in value]
        return value if not is_borrowed and _are_same(items, value) else _like(value, items)
    if isinstance(value, Handle):
        return ForParallelTensor(value.numpy())
    if is_borrowed and copies and type(value) is np.ndarray:
        return value.copy()
    if not is_live(value):
        return value
    if kind_of(value) is Kind.TORCH:
        array = as_array(value, Kind.TORCH)
        return ForTorchTensor(array.copy() if copies and value.is_cpu else array)
    if isinstance(value, sys.modules["torch"].Generator):
        return ForTorchGenerator(value.get_state().numpy())
    return ForStateDict(to_plain(value.state_dict(), copies=copies, is_borrowed=True))


def from_plain(old: Any, new: Any, wrap: Wrap, where: str) -> Any:
    """`new` without stand-ins. Their contents go into the objects that `old` has in their place."""
    if old is new:
        return new
    if isinstance(new, ForParallelTensor):
        return wrap(np.array(new.content))
    if isinstance(new, ForTorchTensor):
        is_tensor, array = kind_of(old) is Kind.TORCH, new.content
        if not (is_tensor and has_identity(old)):
            return to_torch(array.copy(), old if is_tensor else None)
        if (str(old.dtype), old.shape) != (f"torch.{array.dtype}", array.shape):
            raise _misfit(where, old, f"it is {array.dtype}{list(array.shape)} there")
    if isinstance(new, StandIn):
        try:
            load(old, new)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise _misfit(where, old, str(error)) from error
        return old
    if type(new) in _DICTS:
        olds = old if isinstance(old, dict) else {}
        items = [from_plain(olds.get(k), item, wrap, f"{where}[{k!r}]") for k, item in new.items()]
        return new if _are_same(items, new.values()) else type(new)(zip(new, items, strict=True))
    if isinstance(new, list | tuple):
        olds = dict(enumerate(old)) if isinstance(old, list | tuple) else {}
        items = [from_plain(olds.get(i), item, wrap, f"{where}[{i}]") for i, item in enumerate(new)]
        return new if _are_same(items, new) else _like(new, items)
    return new


def load(target: Any, saved: StandIn) -> None:
    if isinstance(saved, ForTorchTensor):
        target.data.copy_(to_torch(saved.content.copy()))
    elif isinstance(saved, ForTorchGenerator):
        target.set_state(to_torch(saved.content.copy()))
    else:
        content = _revived(target.state_dict(), saved.content)
        target.load_state_dict(content)
        if isinstance(target, sys.modules["torch"].optim.Optimizer):
            _restore_forms(target, content)


def _revived(present: Any, saved: Any) -> Any:
    """A state dict that shares nothing with `saved`, in the kinds of dict that `present` has."""
    if isinstance(saved, ForTorchTensor):
        return to_torch(saved.content.copy())
    if isinstance(saved, dict):
        olds = present if isinstance(present, dict) else {}
        items: Any = {key: _revived(olds.get(key), item) for key, item in saved.items()}
        if isinstance(present, Counter | OrderedDict):
            items = type(present)(items)
            vars(items).update(vars(present))  # A module keeps its layers' versions there.
        return items
    if isinstance(saved, list | tuple):
        olds = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
        return _like(saved, [_revived(olds.get(i), item) for i, item in enumerate(saved)])
    return saved.copy() if type(saved) is np.ndarray else saved


def _restore_forms(optimizer: Any, content: dict[str, Any]) -> None:
    """Loading casts state to its parameter's dtype, which changes bits. And a fused step takes
    it to have its parameter's layout, which stand-ins do not keep."""
    for group, saved_group in zip(optimizer.param_groups, content["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            for key, saved in content["state"].get(index, {}).items():
                if kind_of(saved) is Kind.TORCH:
                    state = optimizer.state[parameter]
                    state[key] = saved.to(state[key].device)
                    if saved.shape == parameter.shape and not parameter.is_contiguous():
                        blank = sys.modules["torch"].empty_like(parameter, dtype=saved.dtype)
                        state[key] = blank.copy_(saved)


def _misfit(where: str, old: Any, reason: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{where} ({type(old).__name__}) does not fit the job's state, from its checkpoint or "
        f"from another rank: {reason}"
    )


def _are_same(items: list[Any], originals: Any) -> bool:
    return all(item is original for item, original in zip(items, originals, strict=True))


def _like(sequence: Any, items: list[Any]) -> Any:
    return items if isinstance(sequence, list) else tuple.__new__(type(sequence), items)
