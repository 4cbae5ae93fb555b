"""`init_process_group("paradev")`. MPI has introduced the ranks, so no port is opened."""

from __future__ import annotations

import inspect
import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

import paradev_autoload
from paradev.parallel_device import ParallelDevice
from paradev.status import FailedPreconditionError
from paradev.torch.process_group import NAME, ProcessGroup

_WITHOUT_SPAWN = 'replace `spawn(main, ...)` with `main(int(os.environ["RANK"]), ...)`.'


def init_process_group(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    given = inspect.signature(original).bind(NAME, *arguments, **options).arguments
    if dist.is_initialized():
        return original(**given)  # Torch says what is wrong.
    if multiprocessing.parent_process() and paradev_autoload.launched_ranks():
        # It would start MPI under its parent's name, as would its siblings.
        raise FailedPreconditionError(
            'the backend "paradev" cannot start in a process that a rank has spawned. The launcher '
            f"has made the ranks already: {_WITHOUT_SPAWN}"
        )
    paradev_autoload.export_ranks()
    timeout = given.get("timeout") or dist.default_pg_timeout
    device = ParallelDevice(timeout=timeout.total_seconds())
    try:
        _check_launch(device, given)
        for name, value in ("RANK", device.rank), ("WORLD_SIZE", device.size):
            os.environ[name] = str(value)
        if device.size == 1:
            os.environ.setdefault("LOCAL_RANK", "0")
        dist.Backend.register_backend(
            NAME, lambda *_: ProcessGroup(device), devices=["cpu", "cuda"]
        )
        # With a device_id, torch would look for a native backend to connect eagerly.
        given.update(init_method=None, store=dist.HashStore(), device_id=None)
        return original(**given | {"rank": device.rank, "world_size": device.size})
    except BaseException as error:
        device.__exit__(type(error), error, None)
        raise


def _check_launch(device: ParallelDevice, given: dict[str, Any]) -> None:
    rank, size = given.get("rank", -1), given.get("world_size", -1)
    rank = int(os.environ.get("RANK", device.rank)) if rank == -1 else rank
    size = int(os.environ.get("WORLD_SIZE", device.size)) if size == -1 else size
    if (rank, size) != (device.rank, device.size):
        raise FailedPreconditionError(
            f'the backend "paradev" was asked for rank {rank} of {size}, but to MPI this process '
            f"is rank {device.rank} of {device.size}. It needs ranks that MPI has started, which "
            f"those of torchrun and torch.multiprocessing are not. Run `paradev run -n {size} "
            f"SCRIPT` or `mpirun -n {size} python SCRIPT`, and {_WITHOUT_SPAWN}"
        )
