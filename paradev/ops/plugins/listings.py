"""The ops and kernels of this process, as objects or as protobuf messages.

protobuf is slow to import, so a message is built from dicts, and only once it is asked for.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from paradev.ops import kernels, registry
from paradev.ops.definitions import ArgumentType, Attr, OpDef
from paradev.ops.kernels import KernelDef
from paradev.ops.registry import Op
from paradev.values.arrays import DType

if TYPE_CHECKING:
    from paradev.ops.schema_pb2 import KernelList, OpList

Names = str | Iterable[str] | None
Fields = dict[str, Any]
"""The fields of a message of `schema.proto`. One that is None is absent."""

_VERSION = 1


@overload
def list_ops(names: Names = None, *, proto: Literal[False] = False) -> list[OpDef]: ...
@overload
def list_ops(names: Names = None, *, proto: Literal[True]) -> OpList: ...
def list_ops(names: Names = None, *, proto: bool = False) -> list[OpDef] | OpList:
    """Gives the definitions of one op, of several, or of all.

    Each has `name`, `inputs`, `outputs`, `attrs`, `types` and `shape`. An op that was not made by
    `define_op` has its kernel's parameters, with no types. With `proto`, the result is an `OpList`
    message of `paradev/ops/schema.proto`.

    ```python
    (definition,) = paradev.list_ops("cumsum")
    assert list(definition.attrs) == ["axis", "dtype"]
    ```
    """
    if not proto:
        return [op.described() for op in _named(names)]
    from paradev.ops.schema_pb2 import OpList

    return OpList(version=_VERSION, op=map(_op, _named(names)))


@overload
def list_kernels(
    names: Names = None, device_type: str | None = None, *, proto: Literal[False] = False
) -> list[KernelDef]: ...
@overload
def list_kernels(
    names: Names = None, device_type: str | None = None, *, proto: Literal[True]
) -> KernelList: ...
def list_kernels(
    names: Names = None, device_type: str | None = None, *, proto: bool = False
) -> list[KernelDef] | KernelList:
    """Gives the kernels of one op, of several, or of all, with each op's best first.

    Each has `op`, `device_type`, `dtypes`, `priority`, `takes_context` and `function`. With
    `proto`, the result is a `KernelList` message of `paradev/ops/schema.proto`.

    ```python
    assert [kernel.priority for kernel in paradev.list_kernels("cumsum", "CPU")] == [0]
    ```
    """
    wanted = None if device_type is None else kernels.checked_device_type(device_type)
    found = [
        kernel
        for op in _named(names)
        for kernel in kernels.all_of(op)
        if not op.is_collective and wanted in (None, kernel.device_type)
    ]
    if not proto:
        return found
    from paradev.ops.schema_pb2 import KernelList

    return KernelList(version=_VERSION, kernel=map(_kernel, found))


def _named(names: Names) -> list[Op]:
    if names is None:
        return sorted(registry.all_ops(), key=lambda op: op.name)
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    return list(map(registry.find, [names] if is_one else names))


def _kernel(kernel: KernelDef) -> Fields:
    return {
        "op": kernel.op,
        "device_type": kernel.device_type,
        "constraint": _allowed(kernel.dtypes),
        "priority": kernel.priority,
    }


def _op(op: Op) -> Fields:
    definition = op.described()
    return {
        "name": op.name,
        "input_arg": [_argument(*item) for item in definition.inputs.items()],
        "output_arg": [_argument(*item) for item in definition.outputs.items()],
        "attr": [_attr(*item) for item in definition.attrs.items()],
        "type": _allowed(definition.types),
        "has_shape_rule": definition.shape is not None,
        "is_differentiable": op.derivative is not None,
        "is_collective": op.is_collective,
    }


def _argument(name: str, kind: ArgumentType) -> Fields:
    return {
        "name": name.lstrip("*"),
        "dtype": str(kind) if isinstance(kind, np.dtype) else None,
        "type_attr": kind if isinstance(kind, str) else None,
        "is_variadic": name.startswith("*"),
    }


def _attr(name: str, attr: Attr) -> Fields:
    return {
        "name": name,
        "type": attr.type,
        "default_value": None if attr.is_required else _value(attr.default),
        "allowed_values": [_value(each) for each in attr.allowed or ()],
    }


def _value(value: object) -> Fields:
    match value:
        case None:
            return {}
        case bool():
            return {"b": value}
        case int() if -(2**63) <= value < 2**63:
            return {"i": value}
        case float():
            return {"f": value}
        case str():
            return {"s": value}
        case np.dtype():
            return {"dtype": str(value)}
        case list() | tuple():
            return {"list": {"item": [_value(item) for item in value]}}
        case _ if callable(value):
            return {"function": getattr(value, "__name__", type(value).__name__)}
    return {"other": repr(value)}


def _allowed(dtypes: Mapping[str, Iterable[DType] | None]) -> list[Fields]:
    return [
        {"name": name.lstrip("*"), "allowed": [str(dtype) for dtype in each or ()]}
        for name, each in dtypes.items()
    ]
