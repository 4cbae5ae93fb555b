"""The backend "paradev" of `torch.distributed`, and how a script's world gets it.

| Module | Its job |
|---|---|
| `group` | the process group, with the methods that torch calls |
| `transfers` | each of torch's collectives as calls of a device |
| `works` | the order of a group's calls, and their handles and futures |
| `store` | the default store |
| `entries` | what every method needs that torch calls |
"""

from __future__ import annotations

import inspect
import multiprocessing
import os
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

import paradev_autoload
from paradev.collectives import opening
from paradev.parallel_device import ParallelDevice
from paradev.process import launch
from paradev.status import FailedPreconditionError, UnimplementedError
from paradev.torch.process_group.group import DEVICE_TYPES, NAME, ProcessGroup
from paradev.torch.process_group.store import SharedStore

__all__ = ["NAME", "ProcessGroup", "export_ranks", "init_process_group", "register"]

_PLACE = {"RANK", "WORLD_SIZE"}
_WITHOUT_SPAWN = 'replace `spawn(main, ...)` with `main(int(os.environ["RANK"]), ...)`.'


def init_process_group(
    original: Callable[..., None], *arguments: object, **options: object
) -> None:
    """Opens a device and makes it torch's world. MPI has introduced the ranks, so no port opens."""
    given = inspect.signature(original).bind(NAME, *arguments, **options).arguments
    if dist.is_initialized():
        return original(**given)  # Torch says what is wrong.
    if multiprocessing.parent_process() and paradev_autoload.launched_ranks():
        # It would start MPI under its parent's name, as would its siblings.
        raise FailedPreconditionError(
            'the backend "paradev" cannot start in a process that a rank has spawned. The launcher '
            f"has made the ranks already: {_WITHOUT_SPAWN}"
        )
    launch.check_world()
    export_ranks()
    timeout = given.get("timeout") or dist.default_pg_timeout
    device = ParallelDevice(timeout=timeout.total_seconds())
    try:
        if not device._spares.is_spare:  # Until it joins, a spare is alone, whatever it asks for.
            _check_launch(device, given)
            os.environ.update(RANK=str(device.rank), WORLD_SIZE=str(device.size))
        if device._spares.waiting:  # A script that opens a device next will take its steps there.
            opening.offer_spares(device._group, device._spares.release)
        if device.size == 1:
            os.environ.setdefault("LOCAL_RANK", "0")
        store = SharedStore(device)
        store.set_timeout(timeout)
        register(lambda *_: ProcessGroup(device))
        # With a device_id, torch would look for a native backend to connect eagerly.
        given.update(init_method=None, store=store, device_id=None)
        original(**given | {"rank": device.rank, "world_size": device.size})
        # Torch has put a prefix before the store, through which a Python one loses its queues.
        dist.distributed_c10d._world.pg_map[dist.group.WORLD] = NAME, store
    except BaseException as error:
        device.__exit__(type(error), error, None)
        raise
    finally:
        register()


def _refuse(*_: object) -> NoReturn:
    raise UnimplementedError(
        'a new group of the backend "paradev" needs a world of that backend, or `--guard`'
    )


def register(make: Callable[..., ProcessGroup] = _refuse) -> None:
    """Makes the backend's name known to torch. New groups come from `ProcessGroup.new_group`."""
    dist.Backend.register_backend(NAME, make, devices=DEVICE_TYPES)


def export_ranks() -> None:
    """Leaves what the script or its wrapper has set, but not what the launcher was started with."""
    ours, inherited = paradev_autoload.launched_ranks(), launch.environment_at_start(os.getppid())
    is_foreign = any(os.environ.get(k, ours[k]) != ours[k] for k in ours.keys() & _PLACE)
    for name, value in ours.items():
        if is_foreign or os.environ.get(name) in (None, inherited.get(name)):
            os.environ[name] = value


def _check_launch(device: ParallelDevice, given: dict[str, object]) -> None:
    rank, size = given.get("rank", -1), given.get("world_size", -1)
    is_launched, own = launch.is_launched(), (device.rank, device.size)
    variables = {} if is_launched else dict(os.environ)
    rank = int(variables.get("RANK", device.rank)) if rank == -1 else rank
    size = int(variables.get("WORLD_SIZE", device.size)) if size == -1 else size
    if (rank, size) == own:
        return
    remedy = (
        "The launcher has numbered the ranks, so leave out rank= and world_size=. If the script "
        "takes them from RANK and WORLD_SIZE, those were inherited: unset them before the launch."
        if is_launched
        else "It needs ranks that MPI has started, which those of torchrun, "
        f"torch.multiprocessing and a pod are not. Run `paradev run -n {size} SCRIPT` or "
        f"`mpirun -n {size} python SCRIPT`, and {_WITHOUT_SPAWN}"
    )
    raise FailedPreconditionError(
        f'the backend "paradev" was asked for rank {rank} of {size}, but to MPI this process is '
        f"rank {device.rank} of {device.size}. {remedy}"
    )
