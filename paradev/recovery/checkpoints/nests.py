"""Nests of values as a JSON tree, with the arrays set aside.

Each node is `[kind, payload]`. To store a new type, add a row to `_KINDS`. That needs no new
format version, since a release refuses a file with a kind that it does not know.
"""

from __future__ import annotations

import json
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paradev.recovery.checkpoints import stand_ins
from paradev.recovery.checkpoints.dtypes import build_dtype, describe_dtype
from paradev.recovery.checkpoints.errors import NewerFormatError, UnstorableError
from paradev.recovery.checkpoints.namedtuples import is_namedtuple, namedtuple_classes, stand_in
from paradev.status import InvalidArgumentError

KeyPath = tuple[Any, ...]

_MAX_DEPTH = 100
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def check_storable(value: Any, name: str = "value") -> None:
    """Raises InvalidArgumentError with the path of the first leaf that cannot be stored."""
    Encoder(lambda path, array: "").encode(value, (name,))


@dataclass(frozen=True)
class Encoder:
    """Makes trees. `set_aside` takes each array, and gives the string that stands for it.

    A `canonical` tree is for comparing: it leaves out what equal values may differ in.
    """

    set_aside: Callable[[KeyPath, NDArray[Any]], str]
    canonical: bool = False

    def encode(self, value: Any, path: KeyPath) -> list[Any]:
        try:
            if len(path) > _MAX_DEPTH:
                raise UnstorableError(f"it contains itself, or lies over {_MAX_DEPTH} levels deep")
            kind = _kind_of(value)
            return [kind.name, kind.encode(self, value, path)]
        except UnstorableError as error:
            where = path[0] + "".join(f"[{key!r}]" for key in path[1:])
            raise InvalidArgumentError(
                f"cannot store {where}: {error}\n"
                "State may hold numpy arrays, scalars and generators, None, numbers, str and "
                "bytes, ParallelTensors, and torch's tensors, generators, modules, optimisers and "
                "schedulers, in dicts, lists and tuples."
            ) from None


class Decoder:
    """Rebuilds values over `buffers`, with the namedtuple classes that `template` holds."""

    def __init__(self, buffers: Mapping[str, NDArray[np.uint8]], template: Any = None) -> None:
        self.buffers = buffers
        self.classes = {(cls.__name__, cls._fields): cls for cls in namedtuple_classes(template)}

    def decode(self, node: list[Any]) -> Any:
        name, payload = node
        if name not in _KINDS_BY_NAME:
            raise NewerFormatError(f"it holds a value of the unknown kind {name!r}")
        return _KINDS_BY_NAME[name].decode(self, payload)


class _Kind(NamedTuple):
    name: str
    type: type | None  # matched exactly, since a subclass would not come back as itself
    encode: Callable[[Encoder, Any, KeyPath], Any]
    decode: Callable[[Decoder, Any], Any]


def _kind_of(value: Any) -> _Kind:
    if kind := _KINDS_BY_TYPE.get(type(value)):
        return kind
    if isinstance(value, np.generic):
        return _KINDS_BY_NAME["scalar"]
    if is_namedtuple(value):
        return _KINDS_BY_NAME["namedtuple"]
    if type(value) is np.random.Generator:  # Last, since this imports numpy.random.
        return _KINDS_BY_NAME["generator"]
    raise UnstorableError(f"its type is {type(value).__module__}.{type(value).__qualname__}")


def _inline(
    name: str, value_type: type, to_json: Callable[[Any], Any], from_json: Callable[[Any], Any]
) -> _Kind:
    """The kind of a leaf that the tree holds whole."""
    return _Kind(
        name,
        value_type,
        lambda encoder, value, path: to_json(value),
        lambda decoder, payload: from_json(payload),
    )


def _standing_in(name: str, cls: type[stand_ins.StandIn]) -> _Kind:
    return _Kind(
        name,
        cls,
        lambda encoder, value, path: encoder.encode(value.content, path),
        lambda decoder, node: cls(decoder.decode(node)),
    )


def _encode_float(value: float) -> str:
    return struct.pack(">d", value).hex()


def _decode_float(bits: str) -> Any:
    return struct.unpack(">d", bytes.fromhex(bits))[0]


def _encode_complex(value: complex) -> list[str]:
    return [_encode_float(value.real), _encode_float(value.imag)]


def _encode_text(text: str) -> str:
    # JSON's own escapes would fuse two lone surrogates into one character.
    return text.encode("unicode_escape").decode("ascii")


def _decode_text(escaped: str) -> str:
    return escaped.encode("ascii").decode("unicode_escape")


def _encode_bytes(encoder: Encoder, value: bytes, path: KeyPath) -> str:
    return encoder.set_aside(path, np.frombuffer(value, np.uint8))


def _decode_bytes(decoder: Decoder, name: str) -> bytes:
    return decoder.buffers[name].tobytes()


def _encode_array(encoder: Encoder, array: NDArray[Any], path: KeyPath) -> Any:
    return {
        "dtype": describe_dtype(array.dtype),
        "shape": list(array.shape),
        "data": encoder.set_aside(path, array),
    }


def _decode_array(decoder: Decoder, payload: Any) -> NDArray[Any]:
    dtype = build_dtype(payload["dtype"])
    return np.ndarray(payload["shape"], dtype, buffer=decoder.buffers[payload["data"]])


def _encode_scalar(encoder: Encoder, scalar: np.generic, path: KeyPath) -> Any:
    return _encode_array(encoder, np.array(scalar), path)


def _decode_scalar(decoder: Decoder, payload: Any) -> Any:
    array = _decode_array(decoder, payload)
    array.flags.writeable = False  # a structured scalar is a view, and hashable only if read-only
    return array[()]


def _encode_generator(encoder: Encoder, generator: np.random.Generator, path: KeyPath) -> Any:
    bits = generator.bit_generator
    if not any(type(bits) is getattr(np.random, name) for name in _BIT_GENERATORS):
        raise UnstorableError(f"its bit generator, {type(bits).__name__}, is not one of numpy's")
    parts: dict[str, Any] = {"state": bits.state}
    # `spawn` draws on the seed sequence. It is not compared, since `jumped` makes a random one.
    if isinstance(bits.seed_seq, np.random.SeedSequence) and not encoder.canonical:
        parts["seed_sequence"] = bits.seed_seq.state
    return _encode_items(encoder, parts, path)


def _decode_generator(decoder: Decoder, payload: Any) -> np.random.Generator:
    parts = dict(_decode_items(decoder, payload))
    name = parts["state"]["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise NewerFormatError(f"it holds the unknown bit generator {name!r}")
    seeds = np.random.SeedSequence(**parts.get("seed_sequence", {"entropy": 0}))
    bits = getattr(np.random, name)(seeds)
    bits.state = parts["state"]
    return np.random.Generator(bits)


def _encode_sequence(encoder: Encoder, values: Iterable[Any], path: KeyPath) -> Any:
    return [encoder.encode(value, (*path, index)) for index, value in enumerate(values)]


def _encode_items(encoder: Encoder, mapping: Mapping[Any, Any], path: KeyPath) -> Any:
    items = [
        [encoder.encode(key, (*path, "<key>")), encoder.encode(value, (*path, key))]
        for key, value in mapping.items()
    ]
    return sorted(items, key=lambda item: json.dumps(item[0])) if encoder.canonical else items


def _decode_items(decoder: Decoder, items: Any) -> list[tuple[Any, Any]]:
    return [(decoder.decode(key), decoder.decode(value)) for key, value in items]


def _encode_namedtuple(encoder: Encoder, value: Any, path: KeyPath) -> Any:
    fields = zip(value._fields, value, strict=True)
    return {
        "name": type(value).__name__,
        "fields": [[field, encoder.encode(item, (*path, field))] for field, item in fields],
    }


def _decode_namedtuple(decoder: Decoder, payload: Any) -> Any:
    fields = tuple(field for field, _ in payload["fields"])
    values = tuple(decoder.decode(node) for _, node in payload["fields"])
    cls = decoder.classes.get((payload["name"], fields))
    return stand_in(payload["name"], fields, values) if cls is None else cls._make(values)


_KINDS = (
    _inline("none", type(None), lambda _: None, lambda _: None),
    _inline("bool", bool, bool, bool),
    # Python limits the length of a decimal integer, but not of a hexadecimal one.
    _inline("int", int, hex, lambda digits: int(digits, 16)),
    _inline("float", float, _encode_float, _decode_float),
    _inline("complex", complex, _encode_complex, lambda parts: complex(*map(_decode_float, parts))),
    _inline("str", str, _encode_text, _decode_text),
    # These two scalars would lose their trailing NULs on the way through an array.
    _inline("numpy_str", np.str_, _encode_text, lambda text: np.str_(_decode_text(text))),
    _inline("numpy_bytes", np.bytes_, bytes.hex, lambda text: np.bytes_(bytes.fromhex(text))),
    _Kind("bytes", bytes, _encode_bytes, _decode_bytes),
    _Kind("array", np.ndarray, _encode_array, _decode_array),
    _Kind("scalar", None, _encode_scalar, _decode_scalar),
    _Kind("generator", None, _encode_generator, _decode_generator),
    _Kind("list", list, _encode_sequence, lambda d, nodes: list(map(d.decode, nodes))),
    _Kind("tuple", tuple, _encode_sequence, lambda d, nodes: tuple(map(d.decode, nodes))),
    _Kind("namedtuple", None, _encode_namedtuple, _decode_namedtuple),
    _Kind("dict", dict, _encode_items, lambda d, items: dict(_decode_items(d, items))),
    _Kind(
        "ordered_dict",
        OrderedDict,
        _encode_items,
        lambda d, items: OrderedDict(_decode_items(d, items)),
    ),
    _standing_in("parallel_tensor", stand_ins.ForParallelTensor),
    _standing_in("torch_tensor", stand_ins.ForTorchTensor),
    _standing_in("torch_generator", stand_ins.ForTorchGenerator),
    _standing_in("state_dict", stand_ins.ForStateDict),
)
_KINDS_BY_NAME = {kind.name: kind for kind in _KINDS}
_KINDS_BY_TYPE = {kind.type: kind for kind in _KINDS}
