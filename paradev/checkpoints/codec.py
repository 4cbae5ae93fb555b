"""Nests of values as a JSON tree, with the arrays set aside.

Each node is `[kind, payload]`. To store a new type, add a row to `_KINDS`. That needs no new
format version, since a release refuses a file with a kind that it does not know.
"""

from __future__ import annotations

import json
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paradev.checkpoints import columns, stand_ins
from paradev.checkpoints.dtypes import build_dtype, describe_dtype
from paradev.checkpoints.errors import NewerFormatError, UnstorableError
from paradev.status import InvalidArgumentError
from paradev.values.arrays import copy_with, unusual_strides
from paradev.values.containers import is_namedtuple, namedtuple_classes, stand_in

KeyPath = tuple[Any, ...]

_MAX_DEPTH = 100
# Making these takes time that grows faster than their size in a file.
_MAX_SEED_WORDS = 1024
_MAX_STAND_IN_FIELDS = 10_000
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
            if kind.type in _COMPACT_FORMS and len(value) >= columns.LEAST_LENGTH:
                node = _COMPACT_FORMS[kind.type](self, value, path)
                if node:
                    return node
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
    """Rebuilds values from `buffers`, with the namedtuple classes that `template` holds.

    It takes each buffer out as it goes, so a small file cannot ask for many copies of one.
    """

    def __init__(self, buffers: dict[str, NDArray[np.uint8]], template: Any = None) -> None:
        self.buffers = buffers
        self.stand_ins: set[tuple[str, tuple[str, ...]]] = set()
        self.classes = {(cls.__name__, cls._fields): cls for cls in namedtuple_classes(template)}

    def decode(self, node: list[Any]) -> Any:
        name, payload = node
        if name not in _DECODERS:
            raise NewerFormatError(f"it holds a value of the unknown kind {name!r:.80}")
        return _DECODERS[name](self, payload)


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
    return decoder.buffers.pop(name).tobytes()


def _encode_array(encoder: Encoder, array: NDArray[Any], path: KeyPath) -> Any:
    payload = {
        "dtype": describe_dtype(array.dtype),
        "shape": list(array.shape),
        "data": encoder.set_aside(path, array),
    }
    if not encoder.canonical and (strides := unusual_strides(array)):
        payload["strides"] = strides
    return payload


def _decode_array(decoder: Decoder, payload: Any) -> NDArray[Any]:
    dtype = build_dtype(payload["dtype"])
    buffer = decoder.buffers.pop(payload["data"])
    array: NDArray[Any] = np.ndarray(payload["shape"], dtype, buffer)
    if array.nbytes != buffer.nbytes:
        raise ValueError(f"an array of {array.nbytes} bytes has a tensor of {buffer.nbytes}")
    if not array.nbytes:  # Items of no size may be too many to visit.
        return np.ndarray(array.shape, dtype)
    return copy_with(array, payload.get("strides"))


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
    if isinstance(seeds := bits.seed_seq, np.random.SeedSequence):  # `spawn` draws on it.
        if _words(seeds.state) > _MAX_SEED_WORDS:
            raise UnstorableError(f"its seed sequence has over {_MAX_SEED_WORDS} words")
        # Its entropy is not compared, since `jumped` makes that up.
        parts["seed_sequence"] = seeds.n_children_spawned if encoder.canonical else seeds.state
    return _encode_items(encoder, parts, path)


def _decode_generator(decoder: Decoder, payload: Any) -> np.random.Generator:
    parts = dict(_decode_items(decoder, payload))
    name = parts["state"]["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise NewerFormatError(f"it holds the unknown bit generator {name!r}")
    seeds = None
    if arguments := parts.get("seed_sequence"):
        if _words(arguments) > _MAX_SEED_WORDS:
            raise ValueError(f"a seed sequence has over {_MAX_SEED_WORDS} words")
        seeds = np.random.SeedSequence(**arguments)
    bits = getattr(np.random, name)(0)
    bits.__setstate__((parts["state"], seeds))
    return np.random.Generator(bits)


def _words(seeds: Mapping[str, Any]) -> int:
    """The size of a seed sequence's pool, or of its longest integer."""

    def longest(value: Any) -> int:
        if isinstance(value, list | tuple):
            return max(map(longest, value), default=0)
        return value.bit_length() // 32 if isinstance(value, int) else 0

    return max(int(seeds["pool_size"]), longest(list(seeds.values())))


def _encode_sequence(encoder: Encoder, values: Sequence[Any], path: KeyPath) -> Any:
    return [encoder.encode(value, (*path, index)) for index, value in enumerate(values)]


def _compact_sequence(encoder: Encoder, values: Sequence[Any], path: KeyPath) -> list[Any] | None:
    node: list[Any]
    if (array := columns.as_array(values)) is not None:
        name = "scalars" if isinstance(values[0], np.generic) else "numbers"
        node = [name, _encode_array(encoder, array, path)]
    elif (row := columns.transposed(values, any_order=encoder.canonical)) is not None:
        node = ["rows", encoder.encode(row, path)]
    else:
        return None
    return ["as_tuple", node] if type(values) is tuple else node


def _compact_dict(encoder: Encoder, mapping: dict[Any, Any], path: KeyPath) -> list[Any] | None:
    if set(map(type, mapping)) not in ({int}, {str}):
        return None
    keys = sorted(mapping) if encoder.canonical else list(mapping)
    values = _compact_sequence(encoder, list(map(mapping.__getitem__, keys)), (*path, "<values>"))
    return values and ["table", [encoder.encode(keys, (*path, "<keys>")), values]]


def _decode_column(decoder: Decoder, payload: Any) -> NDArray[Any]:
    array = _decode_array(decoder, payload)
    if array.ndim != 1 or array.dtype.kind not in "biufc":
        raise ValueError("a list of numbers must be a flat array of them")
    return array


def _decode_rows(decoder: Decoder, node: Any) -> list[Any]:
    row = decoder.decode(node)
    cells = row.values() if type(row) is dict else row
    if not all(type(column) is list and columns.are_cells(column) for column in cells):
        raise ValueError("a column must be a list of numbers or strings")
    return columns.rows_of(row)


def _decode_list(decoder: Decoder, node: Any) -> list[Any]:
    if type(values := decoder.decode(node)) is not list:
        raise ValueError(f"a list is needed in place of a {type(values).__name__}")
    return values


def _decode_table(decoder: Decoder, nodes: Any) -> dict[Any, Any]:
    keys, values = (_decode_list(decoder, node) for node in nodes)
    return dict(zip(keys, values, strict=True))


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
    key = payload["name"], fields
    if cls := decoder.classes.get(key):
        return tuple.__new__(cls, values)
    if key not in decoder.stand_ins:
        decoder.stand_ins.add(key)
        if sum(len(names) + 1 for _, names in decoder.stand_ins) > _MAX_STAND_IN_FIELDS:
            raise ValueError(f"its unknown namedtuples have over {_MAX_STAND_IN_FIELDS} fields")
    return stand_in(*key, values)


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
_COMPACT_FORMS: dict[type | None, Callable[[Encoder, Any, KeyPath], list[Any] | None]] = {
    list: _compact_sequence,
    tuple: _compact_sequence,
    dict: _compact_dict,
}
_DECODERS: dict[str, Callable[[Decoder, Any], Any]] = {
    **{kind.name: kind.decode for kind in _KINDS},
    "numbers": lambda decoder, payload: _decode_column(decoder, payload).tolist(),
    "scalars": lambda decoder, payload: list(_decode_column(decoder, payload)),
    "rows": _decode_rows,
    "as_tuple": lambda decoder, node: tuple(_decode_list(decoder, node)),
    "table": _decode_table,
}
_KINDS_BY_NAME = {kind.name: kind for kind in _KINDS}
_KINDS_BY_TYPE = {kind.type: kind for kind in _KINDS}
