"""Attrs and constants as protobuf. Only the kinds of value listed here can come out of a file."""

from __future__ import annotations

import re
from typing import Any

import ml_dtypes
import numpy as np

from paradev.graph import schema_pb2 as schema
from paradev.graph.ir import Operand
from paradev.status import InvalidArgumentError

_DEEPEST = 24  # Protobuf reads 100 levels of messages, and each of these takes two.
_DTYPE = re.compile(r"[<|][biufcSUmM]\d{1,6}(\[\w{1,12}\])?")


def encode(value: Any, depth: int = 0) -> schema.Value:
    def items(found: Any) -> schema.Values:
        if depth >= _DEEPEST:
            raise InvalidArgumentError(f"it is nested more than {_DEEPEST} deep")
        return schema.Values(items=[encode(item, depth + 1) for item in found])

    match value:
        case None:
            return schema.Value(none=True)
        case Operand(index):
            return schema.Value(operand=index)
        case str():
            return schema.Value(text=value)
        case np.ndarray():
            return schema.Value(array=_encode_array(value))
        case np.generic():
            return schema.Value(scalar=_encode_array(np.asarray(value)))
        case bool():
            return schema.Value(flag=value)
        case int():
            return schema.Value(integer=str(int(value)))
        case float():
            return schema.Value(real=value)
        case complex():
            return schema.Value(complex=items([value.real, value.imag]))
        case tuple() | range():
            return schema.Value(tuple=items(value))
        case list():
            return schema.Value(list=items(value))
        case dict():
            return schema.Value(dict=items([part for pair in value.items() for part in pair]))
        case slice():
            return schema.Value(slice=items([value.start, value.stop, value.step]))
        case np.dtype() | type() if not np.dtype(value).hasobject:
            return schema.Value(dtype=_dtype_name(np.dtype(value)))
    if value is Ellipsis:
        return schema.Value(ellipsis=True)
    raise InvalidArgumentError(f"{value!r:.80} is no number, string, dtype, array or nest of those")


def decode(value: schema.Value) -> Any:
    """Raises ValueError or TypeError for what `encode` cannot have made."""
    kind = value.WhichOneof("kind")
    if kind is None:
        raise ValueError("a value is of no known kind")
    held = getattr(value, kind)
    return _DECODERS[kind](list(map(decode, held.items)) if type(held) is schema.Values else held)


def _dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name
    if not _DTYPE.fullmatch(name := dtype.newbyteorder("<").str):
        raise InvalidArgumentError(f"the dtype {dtype} cannot be stored")
    return name


def _dtype(name: str) -> np.dtype[Any]:
    found = name if _DTYPE.fullmatch(name) else vars(ml_dtypes).get(name)
    if not (found is name or (isinstance(found, type) and issubclass(found, np.generic))):
        raise ValueError(f"{name!r:.40} is not a dtype")
    return np.dtype(found)


def _encode_array(array: Any) -> schema.Array:
    name = _dtype_name(array.dtype)
    data = array.astype(_dtype(name), copy=False).tobytes("A")
    return schema.Array(dtype=name, shape=array.shape, data=data, is_fortran=np.isfortran(array))


def _array(message: schema.Array) -> Any:
    flat = np.frombuffer(message.data, _dtype(message.dtype)).copy()
    return flat.reshape(tuple(message.shape), order="F" if message.is_fortran else "C")


_DECODERS: dict[str, Any] = {
    "none": lambda _: None,
    "ellipsis": lambda _: ...,
    "flag": bool,
    "integer": int,
    "real": float,
    "complex": lambda parts: complex(*parts),
    "text": str,
    "dtype": _dtype,
    "array": _array,
    "scalar": lambda message: _array(message)[()],
    "tuple": tuple,
    "list": list,
    "dict": lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    "slice": lambda parts: slice(*parts),
    "operand": Operand,
}
