"""Listings as protobuf."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from paradev.ops import schema_pb2 as schema
from paradev.ops.definitions import Attr
from paradev.ops.kernels import KernelDef
from paradev.ops.registry import Op

_VERSION = 1


def op_list(ops: Iterable[Op]) -> schema.OpList:
    return schema.OpList(version=_VERSION, op=map(_op, ops))


def kernel_list(kernels: Iterable[KernelDef]) -> schema.KernelList:
    listed = [
        schema.KernelDef(
            op=k.op, device_type=k.device_type, constraint=_allowed(k.dtypes), priority=k.priority
        )
        for k in kernels
    ]
    return schema.KernelList(version=_VERSION, kernel=listed)


def _op(op: Op) -> schema.OpDef:
    definition = op.described()
    return schema.OpDef(
        name=op.name,
        input_arg=[_argument(*item) for item in definition.inputs.items()],
        output_arg=[_argument(*item) for item in definition.outputs.items()],
        attr=[_attr(*item) for item in definition.attrs.items()],
        type=_allowed(definition.types),
        has_shape_rule=definition.shape is not None,
        is_differentiable=op.derivative is not None,
        is_collective=op.is_collective,
    )


def _argument(name: str, kind: Any) -> schema.ArgDef:
    return schema.ArgDef(
        name=name.lstrip("*"),
        dtype=str(kind) if isinstance(kind, np.dtype) else None,
        type_attr=kind if isinstance(kind, str) else None,
        is_variadic=name.startswith("*"),
    )


def _attr(name: str, attr: Attr) -> schema.AttrDef:
    return schema.AttrDef(
        name=name,
        type=attr.type,
        default_value=None if attr.is_required else _value(attr.default),
        allowed_values=map(_value, attr.allowed or ()),
    )


def _value(value: Any) -> schema.AttrValue:
    match value:
        case None:
            return schema.AttrValue()
        case bool():
            return schema.AttrValue(b=value)
        case int() if -(2**63) <= value < 2**63:
            return schema.AttrValue(i=value)
        case float():
            return schema.AttrValue(f=value)
        case str():
            return schema.AttrValue(s=value)
        case np.dtype():
            return schema.AttrValue(dtype=str(value))
        case list() | tuple():
            return schema.AttrValue(list=schema.AttrValue.List(item=map(_value, value)))
        case _ if callable(value):
            return schema.AttrValue(function=getattr(value, "__name__", type(value).__name__))
    return schema.AttrValue(other=repr(value))


def _allowed(dtypes: Mapping[str, Any]) -> list[schema.DtypeConstraint]:
    return [
        schema.DtypeConstraint(name=name.lstrip("*"), allowed=map(str, each or ()))
        for name, each in dtypes.items()
    ]
