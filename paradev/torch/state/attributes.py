"""What a module or a parameter has beyond its state dict. Checkpoints note it as `traits`.

That is `training` and other plain attributes, buffers that are not persistent, the dtypes and
shapes of those that are, and each parameter's `requires_grad` and layout.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from paradev.checkpoints import digest
from paradev.torch.leaves import is_dense
from paradev.torch.state import contents
from paradev.values import containers

Key = tuple[str, str, str]
"""The name of a submodule, the sort of attribute, and its name."""
Attributes = dict[Key, object]
Changes = dict[Key, tuple[Any, ...]]
"""Each new value in a tuple, which is empty for an attribute that is gone."""

_ATTRIBUTE, _BUFFER, _PARAMETER, _OPAQUE = "attribute", "buffer", "parameter", "opaque"
# Their attributes describe one rank's part in the exchange of gradients.
_WRAPPERS = ("torch.nn.parallel.", "torch.distributed.", "paradev.")
# A larger attribute is a data set rather than state, and a copy in each step would be felt.
_MOST_BYTES, _MOST_PARTS, _MOST_LEVELS = 2**24, 1000, 8
_UNKNOWN_TO_NUMPY = ("torch.complex32", "torch.float4", "torch.bits")


def of(live: object, keep: contents.Keep | None = None) -> Attributes:
    """Gives an object's attributes, in a form that shares nothing with it."""
    if isinstance(live, Tensor):
        return {("", _PARAMETER, ""): (live.requires_grad, live.stride())} if live.is_leaf else {}
    found: Attributes = {}
    for prefix, module in live.named_modules() if isinstance(live, Module) else ():
        own = {} if _is_wrapper(module.__class__) else vars(module)
        own = {name: item for name, item in own.items() if name not in _machinery()}
        own["training"] = getattr(module, "training", None)  # A scripted module keeps it elsewhere.
        for name, buffer in module._buffers.items():
            if name in module._non_persistent_buffers_set:
                own[name] = buffer
            elif buffer is None:
                found[prefix, _BUFFER, name] = None
            elif not torch.nn.parameter.is_lazy(buffer):
                form = tuple(buffer.shape), str(buffer.dtype), buffer.device.type
                found[prefix, _BUFFER, name] = form
        for name, value in own.items():
            if containers.is_atom(value):
                found[prefix, _ATTRIBUTE, name] = value, None
            elif _is_plain(value, may_leave_cpu=True):
                place = value.device.type if isinstance(value, Tensor) else None
                plain = contents.to_plain(value, copies=True, keep=keep)
                found[prefix, _ATTRIBUTE, name] = plain, place
            else:
                found[prefix, _OPAQUE, name] = None
        for name, parameter in module._parameters.items():
            if is_dense(parameter) and not torch.nn.parameter.is_lazy(parameter):
                found[prefix, _PARAMETER, name] = parameter.requires_grad, parameter.stride()
    return found


def hashes(attributes: Attributes) -> dict[Key, str]:
    return {key: digest(contents.to_plain(x, copies=False)) for key, x in attributes.items()}


def changes(before: dict[Key, str], attributes: Attributes) -> Changes:
    """Gives only what a run has changed, so that a script may begin otherwise when it resumes."""
    found = _differences(before, attributes)
    # An attribute may say that something exists, such as a cache, which cannot be carried along.
    unsafe = {prefix for (prefix, sort, _), value in found.items() if sort == _OPAQUE and value}
    return {
        (prefix, sort, name): value
        for (prefix, sort, name), value in found.items()
        if sort != _ATTRIBUTE or prefix not in unsafe or name == "training"
    }


def restore(live: object, attributes: Attributes) -> None:
    """Returns an object to the attributes that `of` gave earlier."""
    found = _differences(hashes(of(live)), attributes)
    for prefix, sort, name in list(found):
        if sort == _OPAQUE and (prefix, sort, name) in attributes:
            found.pop((prefix, _ATTRIBUTE, name), None)
    apply(live, found)


def apply(live: object, found: Changes) -> None:
    """Makes the changes that `changes` found, perhaps in another process."""
    modules = dict(live.named_modules()) if isinstance(live, Module) else {}
    for (prefix, sort, name), change in found.items():
        module = modules.get(prefix)
        if sort == _PARAMETER and change:
            parameter = module._parameters.get(name) if module is not None else live
            if isinstance(parameter, Tensor) and not torch.nn.parameter.is_lazy(parameter):
                _set_parameter(parameter, *change[0])
        elif module is None or sort in (_PARAMETER, _OPAQUE):
            continue
        elif not change:
            with contextlib.suppress(AttributeError):
                delattr(module, name)
        elif sort == _BUFFER:
            module.register_buffer(name, change[0] and _blank(*change[0]))
        else:
            value, place = contents.from_plain(None, change[0][0]), change[0][1]
            is_elsewhere = place and value.device.type != place
            setattr(module, name, value.to(place) if is_elsewhere else value)


def _differences(before: dict[Key, str], attributes: Attributes) -> Changes:
    gone: Changes = {key: () for key in before if key not in attributes}
    present = hashes(attributes)
    return gone | {key: (x,) for key, x in attributes.items() if present[key] != before.get(key)}


def _set_parameter(parameter: Tensor, requires_grad: bool, strides: tuple[int, ...]) -> None:
    if parameter.requires_grad != requires_grad:
        parameter.requires_grad_(requires_grad)
    if parameter.stride() != strides and len(strides) == parameter.ndim and 0 not in strides:
        data = parameter.data
        parameter.data = data.new_empty_strided(data.shape, strides).copy_(data)


def _blank(shape: tuple[int, ...], dtype: str, place: str) -> Tensor:
    """Makes a buffer for the state dict to fill."""
    return torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=place)


def _is_plain(value: Any, *, may_leave_cpu: bool = False, depth: int = 0) -> bool:
    """Says whether a value can be stored, and is small enough to copy in each step."""
    if type(value) in (list, tuple, dict):
        if type(value) is dict and not containers.are_atoms(value):
            return False
        items = value.values() if type(value) is dict else value
        is_modest = depth < _MOST_LEVELS and len(items) <= _MOST_PARTS
        return containers.are_atoms(items) or (
            is_modest and all(_is_plain(item, depth=depth + 1) for item in items)
        )
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return not value.dtype.hasobject and value.nbytes <= _MOST_BYTES
    if type(value) is Tensor:
        if not contents.has_memory(value) or (value.requires_grad and value.is_leaf):
            return False
        is_readable = not str(value.dtype).startswith(_UNKNOWN_TO_NUMPY)
        return is_readable and value.nbytes <= _MOST_BYTES and (may_leave_cpu or value.is_cpu)
    return containers.is_atom(value) or type(value) is np.random.Generator


@functools.cache
def _is_wrapper(cls: type) -> bool:
    return any(base.__module__.startswith(_WRAPPERS) for base in cls.__mro__)


@functools.cache
def _machinery() -> frozenset[str]:
    return frozenset({*vars(Module()), "_compiled_call_impl"})
