from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClusterDef(_message.Message):
    __slots__ = ["job"]
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: _containers.RepeatedCompositeFieldContainer[JobDef]
    def __init__(self, job: _Optional[_Iterable[_Union[JobDef, _Mapping]]] = ...) -> None: ...

class ConfigProto(_message.Message):
    __slots__ = ["allow_soft_placement", "cluster_def", "device_count", "experimental", "gpu_options", "graph_options", "inter_op_parallelism_threads", "intra_op_parallelism_threads", "log_device_placement", "operation_timeout_in_ms"]
    class DeviceCountEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class Experimental(_message.Message):
        __slots__ = ["disable_eager_executor_streaming_enqueue", "disable_optimize_for_static_graph"]
        DISABLE_EAGER_EXECUTOR_STREAMING_ENQUEUE_FIELD_NUMBER: _ClassVar[int]
        DISABLE_OPTIMIZE_FOR_STATIC_GRAPH_FIELD_NUMBER: _ClassVar[int]
        disable_eager_executor_streaming_enqueue: bool
        disable_optimize_for_static_graph: bool
        def __init__(self, disable_optimize_for_static_graph: bool = ..., disable_eager_executor_streaming_enqueue: bool = ...) -> None: ...
    ALLOW_SOFT_PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_DEF_FIELD_NUMBER: _ClassVar[int]
    DEVICE_COUNT_FIELD_NUMBER: _ClassVar[int]
    EXPERIMENTAL_FIELD_NUMBER: _ClassVar[int]
    GPU_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    INTER_OP_PARALLELISM_THREADS_FIELD_NUMBER: _ClassVar[int]
    INTRA_OP_PARALLELISM_THREADS_FIELD_NUMBER: _ClassVar[int]
    LOG_DEVICE_PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    OPERATION_TIMEOUT_IN_MS_FIELD_NUMBER: _ClassVar[int]
    allow_soft_placement: bool
    cluster_def: ClusterDef
    device_count: _containers.ScalarMap[str, int]
    experimental: ConfigProto.Experimental
    gpu_options: GPUOptions
    graph_options: GraphOptions
    inter_op_parallelism_threads: int
    intra_op_parallelism_threads: int
    log_device_placement: bool
    operation_timeout_in_ms: int
    def __init__(self, device_count: _Optional[_Mapping[str, int]] = ..., intra_op_parallelism_threads: _Optional[int] = ..., inter_op_parallelism_threads: _Optional[int] = ..., gpu_options: _Optional[_Union[GPUOptions, _Mapping]] = ..., allow_soft_placement: bool = ..., log_device_placement: bool = ..., graph_options: _Optional[_Union[GraphOptions, _Mapping]] = ..., operation_timeout_in_ms: _Optional[int] = ..., cluster_def: _Optional[_Union[ClusterDef, _Mapping]] = ..., experimental: _Optional[_Union[ConfigProto.Experimental, _Mapping]] = ...) -> None: ...

class GPUOptions(_message.Message):
    __slots__ = ["allow_growth"]
    ALLOW_GROWTH_FIELD_NUMBER: _ClassVar[int]
    allow_growth: bool
    def __init__(self, allow_growth: bool = ...) -> None: ...

class GraphOptions(_message.Message):
    __slots__ = ["optimizer_options", "rewrite_options"]
    OPTIMIZER_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    REWRITE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    optimizer_options: OptimizerOptions
    rewrite_options: RewriterConfig
    def __init__(self, optimizer_options: _Optional[_Union[OptimizerOptions, _Mapping]] = ..., rewrite_options: _Optional[_Union[RewriterConfig, _Mapping]] = ...) -> None: ...

class JobDef(_message.Message):
    __slots__ = ["name", "tasks"]
    class TasksEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    tasks: _containers.ScalarMap[int, str]
    def __init__(self, name: _Optional[str] = ..., tasks: _Optional[_Mapping[int, str]] = ...) -> None: ...

class OptimizerOptions(_message.Message):
    __slots__ = ["global_jit_level"]
    class GlobalJitLevel(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    DEFAULT: OptimizerOptions.GlobalJitLevel
    GLOBAL_JIT_LEVEL_FIELD_NUMBER: _ClassVar[int]
    OFF: OptimizerOptions.GlobalJitLevel
    ON_1: OptimizerOptions.GlobalJitLevel
    ON_2: OptimizerOptions.GlobalJitLevel
    global_jit_level: OptimizerOptions.GlobalJitLevel
    def __init__(self, global_jit_level: _Optional[_Union[OptimizerOptions.GlobalJitLevel, str]] = ...) -> None: ...

class RewriterConfig(_message.Message):
    __slots__ = ["min_graph_nodes"]
    MIN_GRAPH_NODES_FIELD_NUMBER: _ClassVar[int]
    min_graph_nodes: int
    def __init__(self, min_graph_nodes: _Optional[int] = ...) -> None: ...

class RunOptions(_message.Message):
    __slots__ = ["timeout_in_ms", "trace_level"]
    class TraceLevel(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    FULL_TRACE: RunOptions.TraceLevel
    HARDWARE_TRACE: RunOptions.TraceLevel
    NO_TRACE: RunOptions.TraceLevel
    SOFTWARE_TRACE: RunOptions.TraceLevel
    TIMEOUT_IN_MS_FIELD_NUMBER: _ClassVar[int]
    TRACE_LEVEL_FIELD_NUMBER: _ClassVar[int]
    timeout_in_ms: int
    trace_level: RunOptions.TraceLevel
    def __init__(self, trace_level: _Optional[_Union[RunOptions.TraceLevel, str]] = ..., timeout_in_ms: _Optional[int] = ...) -> None: ...

class ServerDef(_message.Message):
    __slots__ = ["cluster", "default_session_config", "job_name", "port", "protocol", "task_index"]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_SESSION_CONFIG_FIELD_NUMBER: _ClassVar[int]
    JOB_NAME_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TASK_INDEX_FIELD_NUMBER: _ClassVar[int]
    cluster: ClusterDef
    default_session_config: ConfigProto
    job_name: str
    port: int
    protocol: str
    task_index: int
    def __init__(self, cluster: _Optional[_Union[ClusterDef, _Mapping]] = ..., job_name: _Optional[str] = ..., task_index: _Optional[int] = ..., default_session_config: _Optional[_Union[ConfigProto, _Mapping]] = ..., protocol: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...
