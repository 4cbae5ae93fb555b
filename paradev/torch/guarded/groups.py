"""Gives our backend to a script that asks `torch.distributed` for one of the CPU's."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from unittest import mock

import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

import paradev_autoload
from paradev.parallel_device import ParallelDevice
from paradev.process import launch
from paradev.torch import process_group
from paradev.torch.guarded import place
from paradev.torch.process_group import NAME, ProcessGroup
from paradev_autoload.guarded import is_for_cpu


def adapt(torch: ModuleType) -> None:
    paradev_autoload.install()  # Its `init_process_group` asks the guard.
    device_mesh.init_process_group = dist.init_process_group
    # Every `new_group` ends here, by whichever name it was imported.
    distributed_c10d._new_group_with_tag = _choosing(distributed_c10d._new_group_with_tag)
    dist.is_mpi_available = lambda: True
    if launch.is_launched():
        process_group.export_ranks()
    if job := place.on_one_host():
        job.export()


def _choosing(original: Callable[..., object]) -> Callable[..., object]:
    """Lets a group's backend differ from the world's.

    Torch leaves a new group to the world's method `new_group`, whatever backend was asked for, and
    makes it itself if there is none.
    """

    @functools.wraps(original)
    def new_group(*arguments: object, **options: object) -> object:
        given = inspect.signature(original).bind(*arguments, **options).arguments
        world, backend = dist.group.WORLD, given.get("backend")
        if world is None or not backend:
            return original(**given)
        if not is_for_cpu(backend):
            maker = None
        elif isinstance(world, ProcessGroup):
            return original(**given | {"backend": NAME})
        elif given.get("use_local_synchronization") or not _is_the_job(world):
            return original(**given)  # Our device opens only on all the job's ranks at once.
        else:
            maker, given["backend"] = staticmethod(_beside(world.rank()).new_group), NAME
        with mock.patch.object(type(world), "new_group", maker, create=True):
            return original(**given)

    return new_group


def _is_the_job(world: dist.ProcessGroup) -> bool:
    _, size = launch.launched_size() or ("", 1)
    return bool(world.size() == size)


@functools.cache
def _beside(rank: int) -> ProcessGroup:
    """Our group of all ranks, numbered as another backend's world numbers them."""
    process_group.register()
    return ProcessGroup(ParallelDevice().split(0, rank))
