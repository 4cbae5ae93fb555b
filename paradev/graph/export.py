"""Graphs to protobuf and back. A file names ops and holds data, and all of it is checked."""

from __future__ import annotations

import io
import os
import re
from typing import Any, BinaryIO

import numpy as np
import xxhash
from google.protobuf.message import DecodeError

from paradev.core.dispatch import WEAK_SCALARS
from paradev.executor.context import Context
from paradev.graph import primitives
from paradev.graph import schema_pb2 as schema
from paradev.graph.graph import Graph
from paradev.graph.ir import Node, fill, split_inputs
from paradev.graph.slicing import Interface
from paradev.graph.tracing.tracer import Tracer, output_names
from paradev.graph.values import decode, encode
from paradev.ops import registry
from paradev.status import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnimplementedError,
)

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


def dump(graph: Graph) -> bytes:
    graphs = [graph, *graph.functions.values()]
    _check_node_count(sum(len(each._tracer.nodes) for each in graphs))
    stored = [[_stored(each._tracer, node) for node in each.nodes] for each in graphs]
    constants = [n.attrs["value"] for nodes in stored for n in nodes if n.op == "constant"]
    _check_size(sum(value.nbytes for value in constants))
    first, *functions = map(_encode_graph, graphs, stored)
    library = schema.Library(graph=first, functions=functions).SerializeToString(deterministic=True)
    checksum = xxhash.xxh3_64_intdigest(library)
    whole = schema.Export(format=_FORMAT, version=VERSION, checksum=checksum, library=library)
    _check_size(whole.ByteSize())
    return whole.SerializeToString()


def essence(graph: Graph) -> bytes:
    """The same for two graphs that differ only in the lines that made them."""
    message = _encode_graph(graph, [_stored(graph._tracer, node) for node in graph.nodes])
    for node in message.nodes:
        node.site = ""
    return message.SerializeToString(deterministic=True)


def load(device: Any, source: Any) -> Graph:
    try:
        library = _read(source)
    except MemoryError:
        raise ResourceExhaustedError("there is not enough memory to read this graph") from None
    _check_node_count(sum(len(each.nodes) for each in (library.graph, *library.functions)))
    graph = _decode_graph(device, library.graph)
    for function in library.functions:
        graph.add_function(_decode_graph(device, function))
    return graph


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


def _stored(tracer: Tracer, node: Node) -> Node:
    if node.name not in tracer.inputs:
        return node
    value = tracer.tensors[tracer.inputs[node.name]].numpy()
    return Node(node.name, primitives.constant, (), {"value": value}, (), (), node.site)


def _encode_graph(graph: Graph, nodes: list[Node]) -> schema.Graph:
    message, what, context = schema.Graph(name=graph.name), "", graph._tracer.context
    try:
        for node in nodes:
            what = f"node {node.name!r}"
            message.nodes.add(
                name=node.name,
                op=node.op,
                inputs=[encode(x) for x in node.inputs],
                attrs={name: encode(value) for name, value in node.attrs.items()},
                operands=node._operands,
                site=node.site,
            )
        if interface := graph._interface:
            what = "an argument or a result"
            fields = interface._asdict()
            fields.update(arguments=encode(interface.arguments), results=encode(interface.results))
            message.interface.CopyFrom(schema.Interface(**fields))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"cannot export {what} of {graph.name}: {error}") from None
    if graph._tracer.uses_rank:
        message.seat.rank, message.seat.size = context.device.rank, context.device.size
    return message


def _read(source: Any) -> schema.Library:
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
    """In pieces, since a read reserves all that it asks for."""
    file = io.BytesIO()
    is_export = file.write(opening := pipe.read(len(_OPENING))) and opening == _OPENING
    while is_export and file.write(pipe.read(_CHUNK_BYTES)):
        _check_size(file.tell())
    return file


def _opened(file: BinaryIO) -> schema.Library:
    """The library is checked before it is held, so that a damaged one costs no memory."""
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


def _decode_graph(device: Any, message: schema.Graph) -> Graph:
    graph = Graph(device, message.name)
    tracer, what = graph._tracer, ""
    if message.HasField("seat"):
        seat = message.seat.rank, message.seat.size
        if not isinstance(tracer.context, Context) or seat != (device.rank, device.size):
            raise FailedPreconditionError(
                f"{graph.name} holds what only rank {seat[0]} of {seat[1]} should compute, so it "
                f"cannot run on {device}. Export it from each rank."
            )
        tracer.uses_rank = True
    try:
        for node in message.nodes:
            what = f"node {node.name!r:.80}"
            tracer.append(_decode_node(tracer, node))
        if message.HasField("interface"):
            what = "the interface"
            graph._interface = _decode_interface(tracer, message.interface)
    except NotFoundError as error:
        raise NotFoundError(f"cannot load {what} of {graph.name}: {error}") from None
    except (InvalidArgumentError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise DataLossError(f"{what} of the exported graph is not valid: {error}") from None
    return graph


def _decode_node(tracer: Tracer, message: schema.Node) -> Node:
    tracer.check_free(message.name)
    op = primitives.by_name.get(message.op) or registry.find(message.op)
    inputs = tuple(map(decode, message.inputs))
    for x in inputs:
        if type(x) not in WEAK_SCALARS and not (type(x) is str and x in tracer.symbols):
            raise ValueError(f"its input {x!r:.80} is no earlier value")
    if message.operands > len(inputs):
        raise ValueError("it has more operands than inputs")
    attrs = {name: decode(message.attrs[name]) for name in sorted(message.attrs)}
    if op is primitives.constant and type(attrs.get("value")) is not np.ndarray:
        raise ValueError("its value is no array")
    node = Node(message.name, op, inputs, attrs, (), (), message.site, message.operands)
    values = [tracer.symbols[x] if isinstance(x, str) else x for x in inputs]
    own, filled = split_inputs(node, values)
    dtypes = tracer.output_dtypes(op, inputs[: len(own)], filled)
    outputs = output_names(node.name, len(dtypes))
    return Node(node.name, op, inputs, attrs, outputs, dtypes, node.site, node._operands)


def _decode_interface(tracer: Tracer, message: schema.Interface) -> Interface:
    inputs, outputs = list(message.inputs), list(message.outputs)
    arguments, results = decode(message.arguments), decode(message.results)
    known = {name for node in tracer.nodes[: message.node_count] for name in node.outputs}
    if not known.issuperset(inputs + outputs) or list(map(type, arguments)) != [tuple, dict]:
        raise ValueError("it names a value that the function lacks")
    fill(arguments, inputs)  # Each operand must have its place.
    fill(results, outputs)
    return Interface(arguments, inputs, results, outputs, message.node_count)
