from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Array(_message.Message):
    __slots__ = ["data", "dtype", "is_fortran", "shape"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    IS_FORTRAN_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    dtype: str
    is_fortran: bool
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., is_fortran: bool = ...) -> None: ...

class Export(_message.Message):
    __slots__ = ["checksum", "format", "library", "version"]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    checksum: int
    format: str
    library: bytes
    version: int
    def __init__(self, format: _Optional[str] = ..., version: _Optional[int] = ..., checksum: _Optional[int] = ..., library: _Optional[bytes] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ["interface", "name", "nodes", "seat"]
    INTERFACE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    SEAT_FIELD_NUMBER: _ClassVar[int]
    interface: Interface
    name: str
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    seat: Seat
    def __init__(self, name: _Optional[str] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., interface: _Optional[_Union[Interface, _Mapping]] = ..., seat: _Optional[_Union[Seat, _Mapping]] = ...) -> None: ...

class Interface(_message.Message):
    __slots__ = ["arguments", "inputs", "node_count", "outputs", "results"]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NODE_COUNT_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    arguments: Value
    inputs: _containers.RepeatedScalarFieldContainer[str]
    node_count: int
    outputs: _containers.RepeatedScalarFieldContainer[str]
    results: Value
    def __init__(self, arguments: _Optional[_Union[Value, _Mapping]] = ..., inputs: _Optional[_Iterable[str]] = ..., results: _Optional[_Union[Value, _Mapping]] = ..., outputs: _Optional[_Iterable[str]] = ..., node_count: _Optional[int] = ...) -> None: ...

class Library(_message.Message):
    __slots__ = ["functions", "graph"]
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    functions: _containers.RepeatedCompositeFieldContainer[Graph]
    graph: Graph
    def __init__(self, graph: _Optional[_Union[Graph, _Mapping]] = ..., functions: _Optional[_Iterable[_Union[Graph, _Mapping]]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ["attrs", "inputs", "name", "op", "operands", "site"]
    class AttrsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    attrs: _containers.MessageMap[str, Value]
    inputs: _containers.RepeatedCompositeFieldContainer[Value]
    name: str
    op: str
    operands: int
    site: str
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., attrs: _Optional[_Mapping[str, Value]] = ..., operands: _Optional[int] = ..., site: _Optional[str] = ...) -> None: ...

class Seat(_message.Message):
    __slots__ = ["rank", "size"]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    rank: int
    size: int
    def __init__(self, rank: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ["array", "complex", "dict", "dtype", "ellipsis", "flag", "integer", "list", "none", "operand", "real", "scalar", "slice", "text", "tuple"]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ELLIPSIS_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    NONE_FIELD_NUMBER: _ClassVar[int]
    OPERAND_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    SCALAR_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    array: Array
    complex: Values
    dict: Values
    dtype: str
    ellipsis: bool
    flag: bool
    integer: str
    list: Values
    none: bool
    operand: int
    real: float
    scalar: Array
    slice: Values
    text: str
    tuple: Values
    def __init__(self, none: bool = ..., ellipsis: bool = ..., flag: bool = ..., integer: _Optional[str] = ..., real: _Optional[float] = ..., complex: _Optional[_Union[Values, _Mapping]] = ..., text: _Optional[str] = ..., dtype: _Optional[str] = ..., array: _Optional[_Union[Array, _Mapping]] = ..., scalar: _Optional[_Union[Array, _Mapping]] = ..., tuple: _Optional[_Union[Values, _Mapping]] = ..., list: _Optional[_Union[Values, _Mapping]] = ..., dict: _Optional[_Union[Values, _Mapping]] = ..., slice: _Optional[_Union[Values, _Mapping]] = ..., operand: _Optional[int] = ...) -> None: ...

class Values(_message.Message):
    __slots__ = ["items"]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, items: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...
