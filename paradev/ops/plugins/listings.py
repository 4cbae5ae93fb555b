"""The registries as users read them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from paradev.ops import kernels, registry
from paradev.ops.registry import Op

Names = str | Iterable[str] | None


def list_ops(names: Names = None, *, proto: bool = False) -> Any:
    """The definitions of those ops, or of all. With `proto`, as an `OpList` message."""
    if not proto:
        return [op.described() for op in _named(names)]
    from paradev.ops.plugins import messages

    return messages.op_list(_named(names))


def list_kernels(
    names: Names = None, device_type: str | None = None, *, proto: bool = False
) -> Any:
    """The kernels of those ops, or of all, best first. With `proto`, as a `KernelList` message."""
    wanted = None if device_type is None else kernels.checked_device_type(device_type)
    found = [
        kernel
        for op in _named(names)
        for kernel in kernels.all_of(op)
        if not op.is_collective and wanted in (None, kernel.device_type)
    ]
    if not proto:
        return found
    from paradev.ops.plugins import messages

    return messages.kernel_list(found)


def _named(names: Names) -> list[Op]:
    if names is None:
        return registry.all_ops()
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    return list(map(registry.find, [names] if is_one else names))
