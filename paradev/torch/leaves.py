"""Torch's tensors as leaves of a nest: to numpy's arrays and back."""

from __future__ import annotations

from collections.abc import Callable
from types import NotImplementedType
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from paradev.status import InvalidArgumentError
from paradev.values.arrays import Array, faithful_copy, ml_dtype
from paradev.values.leaves import LeafAdapter, Reduction, contiguous

# Torch and ml_dtypes share these names, but convert them only by way of integers.
_NARROW_FLOATS = ("bfloat16", "float8_")
_MOST_CLONED = 2**14
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_dense(value: object) -> TypeGuard[Tensor]:
    """Says whether it is a tensor that an array can stand for."""
    if not isinstance(value, Tensor):
        return False
    return value.layout is torch.strided and not (value.is_quantized or value.is_nested)


def is_plain(tensor: Tensor) -> bool:
    """Says whether a tensor's values lie in the host's memory just as they read."""
    is_known = type(tensor) in _PLAIN_TYPES and tensor.is_cpu and tensor.layout is torch.strided
    return is_known and not (tensor.is_conj() or tensor.is_neg())


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Fills any tensor from any thread, whether it needs gradients or was made for inference."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach().copy_(values)


def from_torch(tensor: Tensor) -> Array:
    """Gives a tensor's items as an array, which is a view if the tensor is on the CPU."""
    name = str(tensor.dtype).removeprefix("torch.")
    try:
        if not name.startswith(_NARROW_FLOATS):
            return np.asarray(tensor.numpy(force=True))
        integers = tensor.resolve_neg().view(getattr(torch, f"int{8 * tensor.dtype.itemsize}"))
        return np.asarray(integers.numpy(force=True)).view(ml_dtype(name))
    except (TypeError, RuntimeError) as error:
        raise InvalidArgumentError(f"cannot read this torch tensor: {error}") from error


def to_torch(array: Array, like: Tensor | None = None) -> Tensor:
    """Gives an array as a tensor, which is a view unless `like` is on another device."""
    if (name := array.dtype.name).startswith(_NARROW_FLOATS):
        tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    else:
        tensor = torch.from_numpy(array)
    return tensor if like is None else tensor.to(like.device)


def copy_of(tensor: Tensor) -> Tensor:
    """Copies a tensor on its own device."""
    # numpy keeps any strides, and its large arrays cost fewer page faults than torch's.
    if tensor.is_cpu and (tensor.numel() > _MOST_CLONED or not tensor.is_contiguous()):
        return to_torch(faithful_copy(from_torch(tensor)))
    return tensor.detach().clone()


def as_gradient(total: Tensor, parameter: Tensor, *, is_sparse: bool) -> Tensor:
    """Puts a dense sum in the form that autograd gives, as fused and sparse optimisers need."""
    if is_sparse:
        return total.to(parameter.device).to_sparse(1)
    if parameter.is_cpu and parameter.is_contiguous():
        return total
    return torch.empty_like(parameter).copy_(total)


def describe(tensor: Tensor) -> str:
    """Gives a tensor's dtype and shape, as in `float32[2, 3]`."""
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


class _StandIn(np.ndarray[Any, Any]):
    """Takes a result for a tensor of which numpy can have no view, and passes it on."""

    tensor: Tensor

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        overwrite(self.tensor, to_torch(np.asarray(self)))


class _TorchLeaves(LeafAdapter):
    is_leaf = staticmethod(is_dense)
    to_array = staticmethod(from_torch)
    from_array = staticmethod(to_torch)
    describe = staticmethod(describe)

    def copy(self, leaf: Tensor) -> Tensor:
        return leaf.clone()

    def describe_refused(self, value: object) -> str | None:
        is_tensor = type(value).__module__.startswith("torch") and hasattr(value, "layout")
        return "a sparse, nested or quantized torch tensor" if is_tensor else None

    def target(self, leaf: Tensor) -> Array:
        if leaf.is_cpu and not (leaf.is_conj() or leaf.is_neg()):
            return from_torch(leaf)
        dtype = from_torch(torch.empty(0, dtype=leaf.dtype, device="cpu")).dtype
        stand_in = _StandIn(tuple(leaf.shape), dtype)
        stand_in.tensor = leaf
        return stand_in

    def reduce(self, leaf: Tensor) -> Reduction | NotImplementedType | None:
        # A subclass, such as Parameter, pickles itself around a plain tensor.
        if type(leaf).__name__ != "Tensor":
            return NotImplemented  # type: ignore[no-any-return]
        if leaf.is_cpu:
            return None
        return _on_device, (to_torch(contiguous(from_torch(leaf))), leaf.device.type)

    def generator_reader(self, value: object) -> Callable[[], Array] | None:
        default = torch.default_generator
        generator: torch.Generator = default if value is torch else value
        return (lambda: generator.get_state().numpy()) if type(generator) is type(default) else None


def _on_device(tensor: Tensor, device_type: str) -> Tensor:
    """Moves a tensor to the receiver's own device of the sender's type, if it has one."""
    module = getattr(torch, device_type, None)
    return tensor if module and not module.is_available() else tensor.to(device_type)


ADAPTER = _TorchLeaves()
