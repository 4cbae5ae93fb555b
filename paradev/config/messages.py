"""The messages that users make, and what each field does here or why it can do nothing.

Importing this module imports protobuf.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping

from paradev.config import parsing
from paradev.config.layout import Layout, TaskId
from paradev.config.schema_pb2 import (
    ClusterDef,
    ConfigProto,
    OptimizerOptions,
    RunOptions,
    ServerDef,
)
from paradev.config.settings import Config, DeviceOptions, Ignored, Placement, RunSettings
from paradev.status import InvalidArgumentError

__all__ = ["ConfigProto", "RunOptions", "ServerDef", "create_config", "create_run_options"]

_MPI_CONNECTS = "MPI connects the ranks"
_NO_SUCH_LEVEL = "there is no such level"


def create_config(
    xla: bool = False, gpu_memory_allow_growth: bool = False, cpus: int = 1
) -> ConfigProto:
    """Makes the config that TensorFlow's `TF_CreateConfig` does.

    `xla` has graphs compiled with XLA. The other two are accepted for compatibility: a rank
    has one CPU and paradev allocates no GPU memory, so opening a device warns of other values.

    ```python
    config = paradev.create_config(xla=True)
    config.operation_timeout_in_ms = 30_000
    device = paradev.ParallelDevice(config=config)
    ```
    """
    if not isinstance(cpus, numbers.Integral) or not 0 <= cpus < 2**31:
        raise InvalidArgumentError(f"cpus must be a number of devices, not {cpus!r}")
    config = ConfigProto(device_count={"CPU": int(cpus)}, inter_op_parallelism_threads=1)
    config.gpu_options.allow_growth = bool(gpu_memory_allow_growth)
    level = OptimizerOptions.ON_1 if xla else OptimizerOptions.OFF
    config.graph_options.optimizer_options.global_jit_level = level
    return config


def create_run_options(full_trace: bool = False) -> RunOptions:
    """Makes the options that TensorFlow's `TF_CreateRunOptions` does.

    With `full_trace`, the ops that run under them are traced.

    ```python
    with device.run_options(paradev.create_run_options(full_trace=True)):
        device.barrier()
    ```
    """
    return RunOptions(trace_level=RunOptions.FULL_TRACE if full_trace else RunOptions.NO_TRACE)


def of_config(source: object) -> Config:
    """Gives the plain form of a ConfigProto or a ServerDef."""
    kinds: list[type[ConfigProto | ServerDef]] = [ConfigProto, ServerDef]
    message, ignored = parsing.parse(source, kinds)
    if isinstance(message, ServerDef):
        return _of_server(message, ignored)
    layout = None
    if message.HasField("cluster_def"):
        layout = _layout(message.cluster_def, "cluster_def", ignored)
    return Config(_device_options(message, "", ignored), layout, None, ignored)


def of_run_options(source: object) -> tuple[RunSettings, Ignored]:
    """Gives the plain form of RunOptions, and their fields that have no effect."""
    message, ignored = parsing.parse(source, (RunOptions,))
    level = message.trace_level
    if level not in RunOptions.TraceLevel.values():
        level, ignored["trace_level"] = RunOptions.NO_TRACE, _NO_SUCH_LEVEL
    elif level == RunOptions.HARDWARE_TRACE:
        ignored["trace_level"] = "there is no hardware trace, so software is traced"
    return RunSettings(level, _not_negative(message, "timeout_in_ms") / 1000 or None), ignored


def _of_server(server: ServerDef, ignored: Ignored) -> Config:
    session, prefix = server.default_session_config, "default_session_config."
    layout = task = None
    if server.HasField("cluster"):
        layout = _layout(server.cluster, "cluster", ignored)
        if session.HasField("cluster_def") and session.cluster_def != server.cluster:
            ignored[prefix + "cluster_def"] = "the ServerDef has a cluster of its own"
    elif session.HasField("cluster_def"):
        layout = _layout(session.cluster_def, prefix + "cluster_def", ignored)
    if server.job_name or server.task_index:
        if layout is None:
            raise InvalidArgumentError("the ServerDef has a job_name or task_index, but no cluster")
        task = TaskId(server.job_name, server.task_index)
        layout.rank_of(task)
    if server.protocol not in ("", "mpi"):
        ignored["protocol"] = _MPI_CONNECTS
    if server.port:
        ignored["port"] = "paradev opens no port"
    return Config(_device_options(session, prefix, ignored), layout, task, ignored)


def _layout(cluster: ClusterDef, path: str, ignored: Ignored) -> Layout:
    for job in cluster.job:
        if gaps := set(range(len(job.tasks))).difference(job.tasks):
            raise InvalidArgumentError(
                f"job {job.name!r:.80} has no task {min(gaps)}. Tasks are numbered from 0 without "
                "gaps, since a task's rank follows from its number."
            )
        if any(job.tasks.values()):
            ignored[f"{path}.job.tasks.value"] = f"{_MPI_CONNECTS}, so addresses are not used"
    layout = Layout(tuple((job.name, len(job.tasks)) for job in cluster.job))
    if not layout.size:
        raise InvalidArgumentError(f"{path} has no tasks, so it fits no launch")
    return layout


def _device_options(config: ConfigProto, prefix: str, ignored: Ignored) -> DeviceOptions:
    device_type = _device_type(config.device_count, prefix, ignored)
    if config.inter_op_parallelism_threads > 1:
        ignored[prefix + "inter_op_parallelism_threads"] = "an executor runs one op at a time"
    if config.gpu_options.allow_growth:
        ignored[prefix + "gpu_options.allow_growth"] = "paradev allocates no GPU memory"
    jit_level = config.graph_options.optimizer_options.global_jit_level
    if jit_level not in OptimizerOptions.GlobalJitLevel.values():
        jit_level = OptimizerOptions.DEFAULT
        ignored[prefix + "graph_options.optimizer_options.global_jit_level"] = _NO_SUCH_LEVEL
    is_strict = config.HasField("allow_soft_placement") and not config.allow_soft_placement
    return DeviceOptions(
        jit_level=jit_level,
        min_graph_nodes=config.graph_options.rewrite_options.min_graph_nodes,
        optimizes_graphs=not config.experimental.disable_optimize_for_static_graph,
        log_device_placement=config.log_device_placement,
        placement=Placement.EXPLICIT if is_strict else Placement.SILENT,
        allows_streaming=not config.experimental.disable_eager_executor_streaming_enqueue,
        timeout=_not_negative(config, "operation_timeout_in_ms") / 1000 or None,
        intra_op_threads=_not_negative(config, "intra_op_parallelism_threads"),
        device_type=device_type,
    )


def _device_type(counts: Mapping[str, int], prefix: str, ignored: Ignored) -> str:
    """Gives the one type asked for besides the CPU. Only a rank can tell if it has a plugin."""
    others = [kind for kind, count in counts.items() if count == 1 and kind.upper() != "CPU"]
    chosen = others[0] if len(others) == 1 else "CPU"
    for kind, count in sorted(counts.items()):
        if count != (1 if kind == chosen or kind.upper() == "CPU" else 0):
            ignored[f'{prefix}device_count["{kind}"]'] = "each rank has one device, and one CPU"
    return chosen.upper()


def _not_negative(message: ConfigProto | RunOptions, field: str) -> int:
    value: int = getattr(message, field)
    if value < 0:
        raise InvalidArgumentError(f"{field} must be 0 (the default) or more, not {value}")
    return value
