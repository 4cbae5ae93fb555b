"""Writes graphs as protobuf and reads them. A file names ops and holds data, all of it checked."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
import xxhash
from google.protobuf.message import DecodeError

from paradev.core.dispatch import WEAK_SCALARS
from paradev.graph import ir
from paradev.graph import schema_pb2 as schema
from paradev.graph.ir import Interface, Node, Operand
from paradev.graph.tracing.tracer import Tracer
from paradev.ops import registry
from paradev.ops.numpy_calls import NumpyOp
from paradev.status import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnimplementedError,
)
from paradev.values.arrays import Array, DType, is_ml_dtype, ml_dtype

VERSION = 1
MOST_BYTES = 2**30
MOST_NODES = 1_000_000
_FORMAT = "paradev.graph"
_OPENING = schema.Export(format=_FORMAT).SerializeToString()
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
# The opening, the version and the checksum, and then the tag and the length of the library.
_HEAD = re.compile(
    rb"(%b(?:\x10%b)?(?:\x19.{8})?)(?:\x22(%b))?" % (re.escape(_OPENING), _VARINT, _VARINT), re.S
)
_LONGEST_HEAD, _CHUNK_BYTES = 64, 2**18
_DEEPEST = 24  # Protobuf reads 100 levels of messages, and each of these takes two.
_DTYPE = re.compile(r"[<|][biufcSUmM]\d{1,6}(\[\w{1,12}\])?")


def dump(graphs: Sequence[tuple[Tracer, Interface | None]]) -> bytes:
    """Gives the file for a graph and, after it, its functions."""
    _check_node_count(sum(len(tracer.nodes) for tracer, _ in graphs))
    stored = [_stored_nodes(tracer) for tracer, _ in graphs]
    constants = [n.attrs["value"] for nodes in stored for n in nodes if n.op == "constant"]
    _check_size(sum(value.nbytes for value in constants))
    first, *functions = [_encode_graph(*g, nodes) for g, nodes in zip(graphs, stored, strict=True)]
    library = schema.Library(graph=first, functions=functions).SerializeToString(deterministic=True)
    checksum = xxhash.xxh3_64_intdigest(library)
    whole = schema.Export(format=_FORMAT, version=VERSION, checksum=checksum, library=library)
    _check_size(whole.ByteSize())
    return whole.SerializeToString()


def essence(tracer: Tracer, interface: Interface | None) -> bytes:
    """Gives bytes that are the same for two graphs that differ only in the lines that made them."""
    message = _encode_graph(tracer, interface, _stored_nodes(tracer))
    for node in message.nodes:
        node.site = ""
    return message.SerializeToString(deterministic=True)


def read(source: object) -> list[schema.Graph]:
    """Checks a file or its bytes, and gives its graph and then its functions, still to decode."""
    try:
        library = _read(source)
    except MemoryError:
        raise ResourceExhaustedError("there is not enough memory to read this graph") from None
    graphs = [library.graph, *library.functions]
    _check_node_count(sum(len(each.nodes) for each in graphs))
    return graphs


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ResourceExhaustedError(
            f"an exported graph may have {MOST_BYTES:,} bytes, and this has {size:,} or more. Pass "
            "large tensors as arguments, so that they are not stored in it."
        )


def _check_node_count(count: int) -> None:
    if count > MOST_NODES:
        raise ResourceExhaustedError(
            f"an exported graph may have {MOST_NODES:,} nodes, and this has {count:,}"
        )


def _stored_nodes(tracer: Tracer) -> list[Node]:
    """Gives the nodes, with a constant in place of each captured tensor."""

    def constant(node: Node) -> Node:
        value = tracer.tensors[tracer.inputs[node.name]].numpy()
        return Node(node.name, ir.constant, (), {"value": value}, (), (), node.site)

    return [constant(node) if node.name in tracer.inputs else node for node in tracer.nodes]


def _encode_graph(tracer: Tracer, interface: Interface | None, nodes: list[Node]) -> schema.Graph:
    message, what, context = schema.Graph(name=tracer.name), "", tracer.context
    try:
        for node in nodes:
            what = f"node {node.name!r}"
            if isinstance(node._op, NumpyOp):  # A file that could name any function could do harm.
                raise InvalidArgumentError(
                    f"{node.op} has no op for a file to name. Give it one with "
                    "@paradev.register_op(name, numpy=function, dtype=rule)."
                )
            message.nodes.add(
                name=node.name,
                op=node.op,
                inputs=[encode(x) for x in node.inputs],
                attrs={name: encode(value) for name, value in node.attrs.items()},
                operands=node._operands,
                site=node.site,
            )
        if interface:
            what = "an argument or a result"
            fields = interface._asdict()
            fields.update(arguments=encode(interface.arguments), results=encode(interface.results))
            message.interface.CopyFrom(schema.Interface(**fields))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"cannot export {what} of {tracer.name}: {error}") from None
    if tracer.uses_rank:
        message.seat.rank, message.seat.size = context.device.rank, context.device.size
    return message


def _read(source: object) -> schema.Library:
    if isinstance(source, bytes | bytearray | memoryview):
        _check_size(memoryview(source).nbytes)
        return _opened(io.BytesIO(bytes(source)))
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgumentError(f"a graph is loaded from bytes or a path, not {source!r:.80}")
    try:
        with open(os.path.expanduser(source), "rb") as file:
            return _opened(file if file.seekable() else _drained(file))
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else InvalidArgumentError
        raise kind(f"cannot read a graph: {error}") from None


def _drained(pipe: BinaryIO) -> BinaryIO:
    """Reads a pipe in pieces, since a read reserves all that it asks for."""
    file = io.BytesIO()
    is_export = file.write(opening := pipe.read(len(_OPENING))) and opening == _OPENING
    while is_export and file.write(pipe.read(_CHUNK_BYTES)):
        _check_size(file.tell())
    return file


def _opened(file: BinaryIO) -> schema.Library:
    """Checks the library before it is held, so that a damaged one costs no memory."""
    _check_size(size := file.seek(0, io.SEEK_END))
    file.seek(0)
    if not (head := _HEAD.match(opening := file.read(_LONGEST_HEAD))):
        raise InvalidArgumentError(
            f"this is not a graph that paradev exported: it begins with {opening[:15]!r}"
        )
    try:
        whole = schema.Export.FromString(head[1])
        if whole.version > VERSION:
            raise UnimplementedError(
                f"the graph has format version {whole.version}, and this paradev reads up to "
                f"{VERSION}. Upgrade paradev."
            )
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[2] or b""))
        if (held := size - file.seek(head.end())) != length:
            raise DecodeError(f"it should hold {length:,} bytes, and holds {held:,}")
        hasher = xxhash.xxh3_64()
        while chunk := file.read(_CHUNK_BYTES):
            hasher.update(chunk)
        if not whole.version or hasher.intdigest() != whole.checksum:
            raise DecodeError("its checksum does not match")
        file.seek(head.end())
        return schema.Library.FromString(file.read(length))
    except DecodeError as error:
        raise DataLossError(f"the exported graph is damaged or cut short: {error}") from None


def decode_graph(tracer: Tracer, message: schema.Graph) -> Interface | None:
    """Checks each node and adds it to an empty tracer. Gives the interface of a function."""
    context, what = tracer.context, ""
    if message.HasField("seat"):
        seat = message.seat.rank, message.seat.size
        if seat != (context.rank, context.size):
            raise FailedPreconditionError(
                f"{tracer.name} holds what only rank {seat[0]} of {seat[1]} should compute, so it "
                f"cannot run on {context.device}. Export it from each rank."
            )
        tracer.uses_rank = True
    try:
        for node in message.nodes:
            what = f"node {node.name!r:.80}"
            tracer.append(_decode_node(tracer, node))
        if message.HasField("interface"):
            what = "the interface"
            return _decode_interface(tracer, message.interface)
    except NotFoundError as error:
        raise NotFoundError(f"cannot load {what} of {tracer.name}: {error}") from None
    except (InvalidArgumentError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise DataLossError(f"{what} of the exported graph is not valid: {error}") from None
    return None


def _decode_node(tracer: Tracer, message: schema.Node) -> Node:
    tracer.check_free(message.name)
    op = ir.PRIMITIVES.get(message.op) or registry.find(message.op)
    inputs = tuple(map(decode, message.inputs))
    for x in inputs:
        if type(x) not in WEAK_SCALARS and not (type(x) is str and x in tracer.symbols):
            raise ValueError(f"its input {x!r:.80} is no earlier value")
    if message.operands > len(inputs):
        raise ValueError("it has more operands than inputs")
    attrs = {name: decode(message.attrs[name]) for name in sorted(message.attrs)}
    if op is ir.constant and type(attrs.get("value")) is not np.ndarray:
        raise ValueError("its value is no array")
    node = Node(message.name, op, inputs, attrs, (), (), message.site, message.operands)
    own, filled = ir.split_inputs(node, ir.input_values(node, tracer.symbols))
    dtypes = tracer.output_dtypes(op, inputs[: len(own)], filled)
    outputs = ir.output_names(node.name, len(dtypes))
    return Node(node.name, op, inputs, attrs, outputs, dtypes, node.site, node._operands)


def _decode_interface(tracer: Tracer, message: schema.Interface) -> Interface:
    inputs, outputs = list(message.inputs), list(message.outputs)
    arguments, results = decode(message.arguments), decode(message.results)
    known = {name for node in tracer.nodes[: message.node_count] for name in node.outputs}
    if not known.issuperset(inputs + outputs) or list(map(type, arguments)) != [tuple, dict]:
        raise ValueError("it names a value that the function lacks")
    ir.fill(arguments, inputs)  # Each operand must have its place.
    ir.fill(results, outputs)
    return Interface(arguments, inputs, results, outputs, message.node_count)


# Attrs and constants. Only the kinds of value listed here can come out of a file.


def encode(value: object, depth: int = 0) -> schema.Value:
    def items(found: Iterable[object]) -> schema.Values:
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
    """Undoes `encode`. Raises ValueError or TypeError for what that cannot have made."""
    kind = value.WhichOneof("kind")
    if kind is None:
        raise ValueError("a value is of no known kind")
    held = getattr(value, kind)
    return _DECODERS[kind](list(map(decode, held.items)) if type(held) is schema.Values else held)


def _dtype_name(dtype: DType) -> str:
    if is_ml_dtype(dtype):
        return dtype.name
    if not _DTYPE.fullmatch(name := dtype.newbyteorder("<").str):
        raise InvalidArgumentError(f"the dtype {dtype} cannot be stored")
    return name


def _dtype(name: str) -> DType:
    return np.dtype(name) if _DTYPE.fullmatch(name) else ml_dtype(name)


def _encode_array(array: Array) -> schema.Array:
    name = _dtype_name(array.dtype)
    data = array.astype(_dtype(name), copy=False).tobytes("A")
    return schema.Array(dtype=name, shape=array.shape, data=data, is_fortran=array.flags.fnc)


def _array(message: schema.Array) -> Array:
    flat = np.frombuffer(message.data, _dtype(message.dtype)).copy()
    return flat.reshape(tuple(message.shape), order="F" if message.is_fortran else "C")


_DECODERS: dict[str, Callable[..., object]] = {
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
