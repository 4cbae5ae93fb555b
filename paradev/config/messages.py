"""The messages that users make. Importing this module imports protobuf."""

import numbers

from paradev.config.schema_pb2 import ConfigProto, OptimizerOptions, RunOptions, ServerDef
from paradev.status import InvalidArgumentError

__all__ = ["ConfigProto", "RunOptions", "ServerDef", "create_config", "create_run_options"]


def create_config(
    xla: bool = False, gpu_memory_allow_growth: bool = False, cpus: int = 1
) -> ConfigProto:
    """The message that TensorFlow's `TF_CreateConfig` makes."""
    if not isinstance(cpus, numbers.Integral) or not 0 <= cpus < 2**31:
        raise InvalidArgumentError(f"cpus must be a number of devices, not {cpus!r}")
    config = ConfigProto(device_count={"CPU": int(cpus)}, inter_op_parallelism_threads=1)
    config.gpu_options.allow_growth = bool(gpu_memory_allow_growth)
    level = OptimizerOptions.ON_1 if xla else OptimizerOptions.OFF
    config.graph_options.optimizer_options.global_jit_level = level
    return config


def create_run_options(full_trace: bool = False) -> RunOptions:
    """The message that TensorFlow's `TF_CreateRunOptions` makes."""
    return RunOptions(trace_level=RunOptions.FULL_TRACE if full_trace else RunOptions.NO_TRACE)
