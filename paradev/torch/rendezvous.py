"""`init_process_group("paradev")`. MPI has introduced the ranks, so no port is opened."""

from __future__ import annotations

import inspect
import multiprocessing
import os
from collections.abc import Callable

import torch.distributed as dist

import paradev_autoload
from paradev.collectives import opening
from paradev.parallel_device import ParallelDevice
from paradev.process import launch, torchrun
from paradev.status import FailedPreconditionError
from paradev.torch.process_group import NAME, ProcessGroup

_PLACE = {"RANK", "WORLD_SIZE"}
_WITHOUT_SPAWN = 'replace `spawn(main, ...)` with `main(int(os.environ["RANK"]), ...)`.'


def init_process_group(
    original: Callable[..., None], *arguments: object, **options: object
) -> None:
    given = inspect.signature(original).bind(NAME, *arguments, **options).arguments
    if dist.is_initialized():
        return original(**given)  # Torch says what is wrong.
    if multiprocessing.parent_process() and paradev_autoload.launched_ranks():
        # It would start MPI under its parent's name, as would its siblings.
        raise FailedPreconditionError(
            'the backend "paradev" cannot start in a process that a rank has spawned. The launcher '
            f"has made the ranks already: {_WITHOUT_SPAWN}"
        )
    torchrun.check_world()
    _export_ranks()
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
        dist.Backend.register_backend(
            NAME, lambda *_: ProcessGroup(device), devices=["cpu", "cuda"]
        )
        # With a device_id, torch would look for a native backend to connect eagerly.
        given.update(init_method=None, store=dist.HashStore(), device_id=None)
        return original(**given | {"rank": device.rank, "world_size": device.size})
    except BaseException as error:
        device.__exit__(type(error), error, None)
        raise


def _export_ranks() -> None:
    """Leaves what the script or its wrapper has set, but not what the launcher was started with."""
    ours, inherited = paradev_autoload.launched_ranks(), torchrun.environment_at_start(os.getppid())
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
