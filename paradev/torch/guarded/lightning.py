"""Has Lightning's `Trainer` and `Fabric` take the job's ranks for their processes.

Each reads its arguments in a connector, which has settled the accelerator, and nothing else, when
it comes to count devices. We step in there.
"""

import functools
import os
import re
from types import ModuleType
from typing import Any

import torch.distributed as dist

from paradev.process import launch
from paradev.status import InvalidArgumentError
from paradev.torch.guarded import place
from paradev.torch.guarded.place import Place


def adapt(module: ModuleType) -> None:
    connector = getattr(module, "_AcceleratorConnector", None) or module._Connector
    count_devices = connector._set_parallel_devices_and_init_accelerator
    module.ClusterEnvironment.register(JobEnvironment)

    @functools.wraps(count_devices)
    def join_the_job(self: Any) -> None:
        is_auto = self._devices_flag == "auto" and not self._parallel_devices
        if is_auto and not _is_single(self._strategy_flag):
            self._devices_flag = _devices_on_a_node(place.find(), self._num_nodes_flag)
        count_devices(self)
        devices, nodes = len(self._parallel_devices), self._num_nodes_flag
        is_one = not is_auto and devices == nodes == 1 and self._strategy_flag == "auto"
        if is_one or _is_single(self._strategy_flag):  # Perhaps only this rank is here.
            _warn_of_one_device()
            return
        job = place.find()
        self._num_nodes_flag = _count_nodes(job, devices, nodes)
        environment = self._cluster_environment_flag = JobEnvironment(job, devices)
        if isinstance(strategy := self._strategy_flag, str):
            self._strategy_flag = re.sub("^ddp_(spawn|fork|notebook)", "ddp", strategy)
        else:
            strategy.cluster_environment, strategy._start_method = environment, "popen"

    connector._set_parallel_devices_and_init_accelerator = join_the_job


def _is_single(strategy: object) -> bool:
    """Says whether a strategy, or its name, has only one process."""
    if isinstance(strategy, str):
        return strategy.startswith("single_")
    return not hasattr(strategy, "cluster_environment")


def _warn_of_one_device() -> None:
    _, size = launch.launched_size() or ("", 1)
    if size > 1 and not dist.is_initialized():  # After a joint run, it is there to evaluate.
        place.warn_of_copies(
            f"Lightning was asked for one device in a job of {size} ranks "
            '(devices="auto" and strategy="auto" would use them all)'
        )


def _devices_on_a_node(job: Place, nodes: int) -> int:
    if nodes > 1:
        return max(job.size // nodes, 1)
    # Lightning needs its nodes equal, so unequal hosts pass for one node.
    counts = set(job.counts.values())
    return counts.pop() if len(counts) == 1 else job.size


def _count_nodes(job: Place, devices: int, nodes: int) -> int:
    if nodes == 1 and set(job.counts.values()) == {devices}:
        return len(job.counts)
    if devices * nodes != job.size:
        raise InvalidArgumentError(
            f"Lightning was asked for {devices} devices on each of {nodes} nodes, but the job has "
            f"{job.size} ranks, and under --guard Lightning starts no process of its own. Leave "
            f"out devices= and num_nodes=, or launch {devices * nodes} ranks."
        )
    return nodes


class JobEnvironment:
    """Lightning's `ClusterEnvironment`, of which each of its packages has a class of its own."""

    creates_processes_externally = True

    def __init__(self, job: Place, devices: int) -> None:
        self._job, self._node, self._local = job, job.host_number, job.local_rank
        if max(job.counts.values()) > devices:  # One host stands for several nodes.
            self._node, self._local = divmod(job.rank, devices)

    @property
    def main_address(self) -> str:
        return os.environ["MASTER_ADDR"]

    @property
    def main_port(self) -> int:
        return int(os.environ["MASTER_PORT"])

    def world_size(self) -> int:
        return self._job.size

    def global_rank(self) -> int:
        return self._job.rank

    def local_rank(self) -> int:
        return self._local

    def node_rank(self) -> int:
        return self._node

    def set_world_size(self, size: int) -> None:
        """The launcher has decided."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """The connector has checked them."""

    def teardown(self) -> None:
        """It holds nothing."""
