"""Nests of values as a JSON tree, with the arrays set aside.

Checkpoints, copies for other ranks and hashes all use this encoding, which
docs/reference/formats.md specifies. To store a new type, add a row to `_KINDS`. That needs no new
format version, since a release refuses a file with a kind that it does not know.
"""

from __future__ import annotations

import json
import re
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from paradev.status import FailedPreconditionError, InvalidArgumentError
from paradev.values import records
from paradev.values.arrays import (
    Array,
    Bytes,
    DType,
    copy_with,
    is_ml_dtype,
    ml_dtype,
    unusual_strides,
)
from paradev.values.containers import classes_in, is_namedtuple, stand_in

KeyPath = tuple[Hashable, ...]
"""A name, and the keys and indices that lead from there to a value."""

Node = list[object]
"""`[kind, payload]`. A file may hold any JSON there, so decoders take payloads untyped."""

T = TypeVar("T")

_MAX_DEPTH = 100
# Making these takes time that grows faster than their size in a file.
_MAX_SEED_WORDS = 1024
_MAX_STAND_IN_FIELDS = 10_000
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

_TYPE_STRING = re.compile(r"[<>|][a-zA-Z][0-9]{0,19}(\[\w{1,24}\])?")

# Longer runs of like values, such as a history of losses, are stored as a few arrays. A node for
# each value would cost microseconds and tens of bytes of the header.
_LONG_RUN = 1024

_COLUMN_DTYPES: dict[type, type] = {float: np.float64, int: np.int64, bool: np.bool_}
_CELLS = (float, int, bool, str, type(None), np.number, np.bool_)


@dataclass(frozen=True, eq=False)
class StandIn:
    """What is stored and sent in place of a value that belongs to a library or a process.

    It holds only plain values, so a checkpoint can be read, hashed and copied anywhere.
    """

    content: Any


class ForParallelTensor(StandIn):
    """The content is one rank's component."""


class ForTorchTensor(StandIn):
    """The content is an array."""


class ForTorchGenerator(StandIn):
    """The content is its state, as an array."""


class ForStateDict(StandIn):
    """For a module, an optimiser or the like. The content is its `state_dict()`."""


class ForJaxArray(StandIn):
    """The content is an array, and whether its type is weak."""


class ForConstant(StandIn):
    """For an enum, a function or the like in a record. The content describes it."""


class UnstorableError(Exception):
    """The format has no form for a value."""


class NewerFormatError(Exception):
    """A file needs a later release to read it."""


@dataclass(frozen=True)
class Encoded:
    """A nest as JSON. It shares only its arrays with the original, whose other parts may change."""

    tree: str
    arrays: dict[str, Array]

    def decode(self, template: object = None) -> Any:
        buffers = {name: _flat_bytes(array) for name, array in self.arrays.items()}
        return Decoder(buffers, template).decode(json.loads(self.tree))


def encode(value: object, *path: Hashable) -> Encoded:
    """Encodes a nest without copying its arrays, whose names begin with `path`."""
    arrays: dict[str, Array] = {}
    uses: Counter[str] = Counter()

    def set_aside(path: KeyPath, array: Array) -> str:
        # safetensors' names must be valid UTF-8, and distinct even for the keys 1 and "1".
        name = stem = "/".join(map(str, path)).encode(errors="backslashreplace").decode()
        while name in arrays:
            uses[stem] += 1
            name = f"{stem}#{uses[stem]}"
        arrays[name] = array
        return name

    return Encoded(
        json.dumps(Encoder(set_aside).encode(value, path), separators=(",", ":")), arrays
    )


def _flat_bytes(array: Array) -> Bytes:
    """Gives the bytes in C order. They are a view if `array` is C-contiguous."""
    if not array.nbytes:
        return np.empty(0, np.uint8)
    return np.atleast_1d(array).view(f"V{array.itemsize}").ravel().view(np.uint8)


def check_storable(value: object, name: str = "value") -> None:
    """Raises InvalidArgumentError with the path of the first leaf that cannot be stored."""
    Encoder(lambda path, array: "").encode(value, (name,))


@dataclass(frozen=True)
class Encoder:
    """Makes trees. `set_aside` takes each array, and gives the string that stands for it.

    A `canonical` tree is for comparing: it leaves out what equal values may differ in.
    """

    set_aside: Callable[[KeyPath, Array], str]
    canonical: bool = False

    def encode(self, value: Any, path: KeyPath) -> Node:
        try:
            if len(path) > _MAX_DEPTH:
                raise UnstorableError(f"it contains itself, or lies over {_MAX_DEPTH} levels deep")
            kind = _kind_of(value)
            if kind.type in _COMPACT_FORMS and len(value) >= _LONG_RUN:
                node = _COMPACT_FORMS[kind.type](self, value, path)
                if node:
                    return node
            return [kind.name, kind.encode(self, value, path)]
        except UnstorableError as error:
            where = str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
            raise InvalidArgumentError(
                f"cannot store {where}: {error}\n"
                "State may hold numpy arrays, scalars and generators, None, numbers, str and "
                "bytes, ParallelTensors, JAX's arrays, and torch's tensors, generators, modules, "
                "optimisers and schedulers, in dicts, lists, tuples, dataclasses and JAX's pytrees."
            ) from None


class Decoder:
    """Rebuilds values from `buffers`, with the classes that `template` holds.

    It takes each buffer out as it goes, so a small file cannot ask for many copies of one. If
    it `shares`, arrays in C order are views of the buffers.
    """

    def __init__(
        self, buffers: dict[str, Bytes], template: object = None, *, shares: bool = False
    ) -> None:
        self.buffers, self.shares = buffers, shares
        self.unknown_classes: set[tuple[str, tuple[str, ...]]] = set()
        found = list(classes_in(template))
        self.classes = {(c.__name__, c._fields): c for c in found if hasattr(c, "_fields")}
        self.record_classes = {
            (cls.__module__, cls.__qualname__): cls for cls in found if records.makes_records(cls)
        }

    def note_unknown(self, name: str, fields: tuple[str, ...]) -> None:
        """Limits the classes that a file can have made."""
        if (name, fields) not in self.unknown_classes:
            self.unknown_classes.add((name, fields))
            if sum(len(names) + 1 for _, names in self.unknown_classes) > _MAX_STAND_IN_FIELDS:
                raise ValueError(f"its unknown classes have over {_MAX_STAND_IN_FIELDS} fields")

    def decode(self, node: Node) -> Any:
        name, payload = node
        if name not in _DECODERS:
            raise NewerFormatError(f"it holds a value of the unknown kind {name!r:.80}")
        return _DECODERS[name](self, payload)


class _Kind(NamedTuple):
    """One type that can be stored: its name in a file, and its way there and back."""

    name: str
    type: type | None  # matched exactly, since a subclass would not come back as itself
    encode: Callable[[Encoder, Any, KeyPath], object]
    decode: Callable[[Decoder, Any], object]


def _kind_of(value: object) -> _Kind:
    if kind := _KINDS_BY_TYPE.get(type(value)):
        return kind
    if isinstance(value, np.generic):
        return _KINDS_BY_NAME["scalar"]
    if is_namedtuple(value):
        return _KINDS_BY_NAME["namedtuple"]
    if type(value) is np.random.Generator:  # Late, since this imports numpy.random.
        return _KINDS_BY_NAME["generator"]
    if records.is_storable(value):
        return _KINDS_BY_NAME["record"]
    raise UnstorableError(f"its type is {type(value).__module__}.{type(value).__qualname__}")


def _inline(
    name: str, value_type: type[T], to_json: Callable[[T], object], from_json: Callable[[Any], T]
) -> _Kind:
    """Makes the kind of a leaf that the tree holds whole."""
    return _Kind(
        name,
        value_type,
        lambda encoder, value, path: to_json(value),
        lambda decoder, payload: from_json(payload),
    )


def _standing_in(name: str, cls: type[StandIn]) -> _Kind:
    return _Kind(
        name,
        cls,
        lambda encoder, value, path: encoder.encode(value.content, path),
        lambda decoder, node: cls(decoder.decode(node)),
    )


def _encode_float(value: float) -> str:
    return struct.pack(">d", value).hex()


def _decode_float(bits: str) -> float:
    number: float = struct.unpack(">d", bytes.fromhex(bits))[0]
    return number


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


def _encode_array(encoder: Encoder, array: Array, path: KeyPath) -> object:
    payload = {
        "dtype": _encode_dtype(array.dtype),
        "shape": list(array.shape),
        "data": encoder.set_aside(path, array),
    }
    if not encoder.canonical and (strides := unusual_strides(array)):
        payload["strides"] = strides
    return payload


def _decode_array(decoder: Decoder, payload: Any) -> Array:
    dtype = _decode_dtype(payload["dtype"])
    buffer = decoder.buffers.pop(payload["data"])
    array: Array = np.ndarray(payload["shape"], dtype, buffer)
    if array.nbytes != buffer.nbytes:
        raise ValueError(f"an array of {array.nbytes} bytes has a tensor of {buffer.nbytes}")
    if not array.nbytes:  # Items of no size may be too many to visit.
        return np.ndarray(array.shape, dtype)
    if decoder.shares and "strides" not in payload:
        return array
    return copy_with(array, payload.get("strides"))


def _encode_scalar(encoder: Encoder, scalar: np.generic, path: KeyPath) -> object:
    return _encode_array(encoder, np.array(scalar), path)


def _decode_scalar(decoder: Decoder, payload: Any) -> object:
    array = _decode_array(decoder, payload)
    array.flags.writeable = False  # a structured scalar is a view, and hashable only if read-only
    return array[()]


def _encode_generator(encoder: Encoder, generator: np.random.Generator, path: KeyPath) -> object:
    bits = generator.bit_generator
    if not any(type(bits) is getattr(np.random, name) for name in _BIT_GENERATORS):
        raise UnstorableError(f"its bit generator, {type(bits).__name__}, is not one of numpy's")
    parts: dict[str, object] = {"state": bits.state}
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
    """Gives the size of a seed sequence's pool, or of its longest integer."""

    def longest(value: object) -> int:
        if isinstance(value, list | tuple):
            return max(map(longest, value), default=0)
        return value.bit_length() // 32 if isinstance(value, int) else 0

    return max(int(seeds["pool_size"]), longest(list(seeds.values())))


def _encode_sequence(encoder: Encoder, values: Sequence[object], path: KeyPath) -> object:
    return [encoder.encode(value, (*path, index)) for index, value in enumerate(values)]


def _compact_sequence(encoder: Encoder, values: Sequence[object], path: KeyPath) -> Node | None:
    node: Node
    if (array := _number_column(values)) is not None:
        name = "scalars" if isinstance(values[0], np.generic) else "numbers"
        node = [name, _encode_array(encoder, array, path)]
    elif (row := _transposed(values, any_order=encoder.canonical)) is not None:
        node = ["rows", encoder.encode(row, path)]
    else:
        return None
    return ["as_tuple", node] if type(values) is tuple else node


def _compact_dict(encoder: Encoder, mapping: dict[Any, object], path: KeyPath) -> Node | None:
    if set(map(type, mapping)) not in ({int}, {str}):
        return None
    keys = sorted(mapping) if encoder.canonical else list(mapping)
    values = _compact_sequence(encoder, list(map(mapping.__getitem__, keys)), (*path, "<values>"))
    return values and ["table", [encoder.encode(keys, (*path, "<keys>")), values]]


def _decode_column(decoder: Decoder, payload: Any) -> Array:
    array = _decode_array(decoder, payload)
    if array.ndim != 1 or array.dtype.kind not in "biufc":
        raise ValueError("a list of numbers must be a flat array of them")
    return array


def _decode_rows(decoder: Decoder, node: Node) -> list[object]:
    row = decoder.decode(node)
    cells = row.values() if type(row) is dict else row
    if not all(type(column) is list and _are_cells(column) for column in cells):
        raise ValueError("a column must be a list of numbers or strings")
    return _rows_of(row)


def _decode_list(decoder: Decoder, node: Node) -> list[object]:
    if type(values := decoder.decode(node)) is not list:
        raise ValueError(f"a list is needed in place of a {type(values).__name__}")
    return values


def _decode_table(decoder: Decoder, nodes: list[Node]) -> dict[object, object]:
    keys, values = (_decode_list(decoder, node) for node in nodes)
    return dict(zip(keys, values, strict=True))


def _encode_items(encoder: Encoder, mapping: Mapping[T, object], path: KeyPath) -> object:
    items = [
        [encoder.encode(key, (*path, "<key>")), encoder.encode(value, (*path, key))]
        for key, value in mapping.items()
    ]
    return sorted(items, key=lambda item: json.dumps(item[0])) if encoder.canonical else items


def _decode_items(decoder: Decoder, items: list[list[Node]]) -> list[tuple[Any, Any]]:
    return [(decoder.decode(key), decoder.decode(value)) for key, value in items]


def _encode_namedtuple(encoder: Encoder, value: NamedTuple, path: KeyPath) -> object:
    fields = zip(value._fields, value, strict=True)
    return {
        "name": type(value).__name__,
        "fields": [[field, encoder.encode(item, (*path, field))] for field, item in fields],
    }


def _decode_namedtuple(decoder: Decoder, payload: Any) -> object:
    fields = tuple(field for field, _ in payload["fields"])
    values = tuple(decoder.decode(node) for _, node in payload["fields"])
    key = payload["name"], fields
    if cls := decoder.classes.get(key):
        return tuple.__new__(cls, values)
    decoder.note_unknown(*key)
    return stand_in(*key, values)


def _encode_record(encoder: Encoder, value: object, path: KeyPath) -> object:
    return {
        "module": "" if encoder.canonical else type(value).__module__,
        "name": type(value).__qualname__,
        "fields": _encode_items(encoder, records.attributes(value), path),
    }


def _decode_record(decoder: Decoder, payload: Any) -> object:
    fields = dict(_decode_items(decoder, payload["fields"]))
    key = module, name = payload["module"], payload["name"]
    if key not in decoder.record_classes:
        decoder.record_classes[key] = records.find_class(module, name, fields)
    if (cls := decoder.record_classes[key]) is None:
        decoder.note_unknown(name, ())
        return records.stand_in(name, fields)
    try:
        return records.assembled(cls, fields)
    except AttributeError as error:  # The file is sound, and must not be passed over as damaged.
        raise FailedPreconditionError(f"a stored {name} does not fit its class: {error}") from None


def _encode_dtype(dtype: DType) -> object:
    if dtype.hasobject:
        raise UnstorableError(f"dtype {dtype} has no fixed size")
    if dtype.subdtype is not None:
        return {"base": _encode_dtype(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is not None:
        return {
            "fields": [_encode_field(dtype, name) for name in dtype.names],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if is_ml_dtype(dtype):
        return {"ml_dtypes": dtype.type.__name__, "byteorder": dtype.str[0]}
    if dtype.type.__module__ != "numpy":
        raise UnstorableError(f"dtype {dtype} belongs to neither numpy nor ml_dtypes")
    return dtype.str


def _encode_field(dtype: DType, name: str) -> list[object]:
    assert dtype.fields is not None
    field_dtype, offset, *titles = dtype.fields[name]
    title = titles[0] if titles else None
    if not isinstance(title, str | None):
        raise UnstorableError(f"the title of its field {name!r} is not a string")
    return [name, _encode_dtype(field_dtype), offset, title]


def _decode_dtype(description: object) -> DType:
    dtype: DType
    match description:
        case str():
            if not _TYPE_STRING.fullmatch(description):  # numpy would parse a whole program.
                raise ValueError(f"{description!r:.80} is no type string")
            dtype = np.dtype(description)
        case {"base": base, "shape": shape}:
            dtype = np.dtype((_decode_dtype(base), tuple(shape)))
        case {"fields": fields, "itemsize": itemsize, "aligned": aligned}:
            layout: Any = {
                "names": [field[0] for field in fields],
                "formats": [_decode_dtype(field[1]) for field in fields],
                "offsets": [field[2] for field in fields],
                "titles": [field[3] for field in fields],
                "itemsize": itemsize,
            }
            dtype = np.dtype(layout, align=aligned)
        case {"ml_dtypes": name, "byteorder": byteorder}:
            dtype = _decode_ml_dtype(name, byteorder)
        case _:
            raise NewerFormatError(f"it holds the unknown dtype {description!s:.200}")
    if dtype.hasobject:
        raise ValueError("bytes from a file must never be taken for pointers")
    return dtype


def _decode_ml_dtype(name: str, byteorder: Literal["<", ">", "|"]) -> DType:
    import ml_dtypes

    if name not in ml_dtypes.__all__:
        raise NewerFormatError(f"it holds {name}, which ml_dtypes {ml_dtypes.__version__} lacks")
    native = ml_dtype(name)
    return native if native.str[0] == byteorder else native.newbyteorder(byteorder)


def _number_column(values: Sequence[Any]) -> Array | None:
    """Gives the values as an array, if they are numbers of one type that it holds exactly."""
    kind = type(values[0])
    is_numpy = issubclass(kind, np.generic) and values[0].dtype.kind in "biufc"
    if (is_numpy or kind in _COLUMN_DTYPES) and set(map(type, values)) == {kind}:
        with suppress(OverflowError):
            return np.array(values, _COLUMN_DTYPES.get(kind, kind))
    return None


def _are_cells(values: Sequence[object]) -> bool:
    """Says whether none is a container or an array, whose names in the file follow their paths."""
    return all(issubclass(kind, _CELLS) for kind in set(map(type, values)))


def _transposed(rows: Sequence[Any], *, any_order: bool) -> object:
    """Gives rows of one form as a single row of that form, whose cells are the columns."""
    first = rows[0]
    kind = type(first)
    if not (kind in (dict, list, tuple) or is_namedtuple(first)) or not first:
        return None
    # A namedtuple is known by its name and fields, since ranks may have other classes for it.
    kinds = {(each.__name__, getattr(each, "_fields", each)) for each in set(map(type, rows))}
    if len(kinds) > 1 or set(map(len, rows)) != {len(first)}:
        return None
    if kind is dict:
        form = frozenset if any_order else tuple
        if any(type(key) is not str for key in first) or len(set(map(form, rows))) > 1:
            return None
    keys = first if kind is dict else range(len(first))
    columns = [list(map(itemgetter(key), rows)) for key in keys]
    if not all(map(_are_cells, columns)):
        return None
    if kind is dict:
        return dict(zip(first, columns, strict=True))
    return columns if kind is list else tuple.__new__(kind, columns)


def _rows_of(columns: Any) -> list[object]:
    kind = type(columns)
    if kind is dict:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    rows = zip(*columns, strict=True)
    return list(map(list, rows)) if kind is list else [tuple.__new__(kind, row) for row in rows]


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
    _Kind("record", None, _encode_record, _decode_record),
    _Kind("dict", dict, _encode_items, lambda d, items: dict(_decode_items(d, items))),
    _Kind(
        "ordered_dict",
        OrderedDict,
        _encode_items,
        lambda d, items: OrderedDict(_decode_items(d, items)),
    ),
    _standing_in("parallel_tensor", ForParallelTensor),
    _standing_in("torch_tensor", ForTorchTensor),
    _standing_in("torch_generator", ForTorchGenerator),
    _standing_in("state_dict", ForStateDict),
    _standing_in("jax_array", ForJaxArray),
    _standing_in("constant", ForConstant),
)
_COMPACT_FORMS: dict[type | None, Callable[[Encoder, Any, KeyPath], Node | None]] = {
    list: _compact_sequence,
    tuple: _compact_sequence,
    dict: _compact_dict,
}
_DECODERS: dict[object, Callable[[Decoder, Any], object]] = {
    **{kind.name: kind.decode for kind in _KINDS},
    "numbers": lambda decoder, payload: _decode_column(decoder, payload).tolist(),
    "scalars": lambda decoder, payload: list(_decode_column(decoder, payload)),
    "rows": _decode_rows,
    "as_tuple": lambda decoder, node: tuple(_decode_list(decoder, node)),
    "table": _decode_table,
}
_KINDS_BY_NAME = {kind.name: kind for kind in _KINDS}
_KINDS_BY_TYPE = {kind.type: kind for kind in _KINDS}
