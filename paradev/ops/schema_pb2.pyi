from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ArgDef(_message.Message):
    __slots__ = ["dtype", "is_variadic", "name", "type_attr"]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    IS_VARIADIC_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_ATTR_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    is_variadic: bool
    name: str
    type_attr: str
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., type_attr: _Optional[str] = ..., is_variadic: bool = ...) -> None: ...

class AttrDef(_message.Message):
    __slots__ = ["allowed_values", "default_value", "name", "type"]
    ALLOWED_VALUES_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_VALUE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    allowed_values: _containers.RepeatedCompositeFieldContainer[AttrValue]
    default_value: AttrValue
    name: str
    type: str
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., default_value: _Optional[_Union[AttrValue, _Mapping]] = ..., allowed_values: _Optional[_Iterable[_Union[AttrValue, _Mapping]]] = ...) -> None: ...

class AttrValue(_message.Message):
    __slots__ = ["b", "dtype", "f", "function", "i", "list", "other", "s"]
    class List(_message.Message):
        __slots__ = ["item"]
        ITEM_FIELD_NUMBER: _ClassVar[int]
        item: _containers.RepeatedCompositeFieldContainer[AttrValue]
        def __init__(self, item: _Optional[_Iterable[_Union[AttrValue, _Mapping]]] = ...) -> None: ...
    B_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    F_FIELD_NUMBER: _ClassVar[int]
    I_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    OTHER_FIELD_NUMBER: _ClassVar[int]
    S_FIELD_NUMBER: _ClassVar[int]
    b: bool
    dtype: str
    f: float
    function: str
    i: int
    list: AttrValue.List
    other: str
    s: str
    def __init__(self, b: bool = ..., i: _Optional[int] = ..., f: _Optional[float] = ..., s: _Optional[str] = ..., dtype: _Optional[str] = ..., function: _Optional[str] = ..., list: _Optional[_Union[AttrValue.List, _Mapping]] = ..., other: _Optional[str] = ...) -> None: ...

class DtypeConstraint(_message.Message):
    __slots__ = ["allowed", "name"]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    allowed: _containers.RepeatedScalarFieldContainer[str]
    name: str
    def __init__(self, name: _Optional[str] = ..., allowed: _Optional[_Iterable[str]] = ...) -> None: ...

class KernelDef(_message.Message):
    __slots__ = ["constraint", "device_type", "op", "priority"]
    CONSTRAINT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TYPE_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    constraint: _containers.RepeatedCompositeFieldContainer[DtypeConstraint]
    device_type: str
    op: str
    priority: int
    def __init__(self, op: _Optional[str] = ..., device_type: _Optional[str] = ..., constraint: _Optional[_Iterable[_Union[DtypeConstraint, _Mapping]]] = ..., priority: _Optional[int] = ...) -> None: ...

class KernelList(_message.Message):
    __slots__ = ["kernel", "version"]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    kernel: _containers.RepeatedCompositeFieldContainer[KernelDef]
    version: int
    def __init__(self, version: _Optional[int] = ..., kernel: _Optional[_Iterable[_Union[KernelDef, _Mapping]]] = ...) -> None: ...

class OpDef(_message.Message):
    __slots__ = ["attr", "has_shape_rule", "input_arg", "is_collective", "is_differentiable", "name", "output_arg", "type"]
    ATTR_FIELD_NUMBER: _ClassVar[int]
    HAS_SHAPE_RULE_FIELD_NUMBER: _ClassVar[int]
    INPUT_ARG_FIELD_NUMBER: _ClassVar[int]
    IS_COLLECTIVE_FIELD_NUMBER: _ClassVar[int]
    IS_DIFFERENTIABLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_ARG_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    attr: _containers.RepeatedCompositeFieldContainer[AttrDef]
    has_shape_rule: bool
    input_arg: _containers.RepeatedCompositeFieldContainer[ArgDef]
    is_collective: bool
    is_differentiable: bool
    name: str
    output_arg: _containers.RepeatedCompositeFieldContainer[ArgDef]
    type: _containers.RepeatedCompositeFieldContainer[DtypeConstraint]
    def __init__(self, name: _Optional[str] = ..., input_arg: _Optional[_Iterable[_Union[ArgDef, _Mapping]]] = ..., output_arg: _Optional[_Iterable[_Union[ArgDef, _Mapping]]] = ..., attr: _Optional[_Iterable[_Union[AttrDef, _Mapping]]] = ..., type: _Optional[_Iterable[_Union[DtypeConstraint, _Mapping]]] = ..., has_shape_rule: bool = ..., is_differentiable: bool = ..., is_collective: bool = ...) -> None: ...

class OpList(_message.Message):
    __slots__ = ["op", "version"]
    OP_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    op: _containers.RepeatedCompositeFieldContainer[OpDef]
    version: int
    def __init__(self, version: _Optional[int] = ..., op: _Optional[_Iterable[_Union[OpDef, _Mapping]]] = ...) -> None: ...
