"""Teaches `torch.distributed.init_process_group` the backend "paradev".

Every `import torch` runs `install`, through an entry point. So this stands outside `paradev`,
imports only the standard library, reads no file, and passes other backends through untouched,
except on a spare or under the guard. Registering a backend here would change how torch picks a
default among several.
"""

import functools
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from paradev_autoload import guarded

# The rank, the number of ranks, and the same on this host: Open MPI's names, MPICH's and srun's.
_LAUNCHERS = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
)
_TORCH_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def install() -> None:
    distributed = sys.modules.get("torch.distributed")
    original = getattr(distributed, "init_process_group", None)
    if distributed is None or original is None or hasattr(original, "knows_paradev"):
        return

    @functools.wraps(original)
    def init_process_group(backend: object = None, *arguments: object, **options: object) -> object:
        if not (guarded.takes_world(backend, options.get("device_id")) or _names_ours(backend)):
            if _is_spare():  # The members do not wait for it, so it makes a group of one.
                given = inspect.signature(original).bind(backend, *arguments, **options).arguments
                alone = {"rank": 0, "world_size": 1, "store": distributed.HashStore()}
                return original(**given | alone | {"init_method": None})
            return original(backend, *arguments, **options)
        import importlib

        ours = importlib.import_module("paradev.torch.process_group")
        return ours.init_process_group(original, *arguments, **options)

    @functools.wraps(gloos_barrier := distributed.monitored_barrier)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> object:
        """Torch's own refuses every backend that is not called "gloo"."""
        chosen = distributed.group.WORLD if group is None else group
        if not type(chosen).__module__.startswith("paradev."):
            return gloos_barrier(group, timeout, wait_all_ranks)
        timeout = distributed.default_pg_timeout if timeout is None else timeout
        return chosen.monitored_barrier(timeout, wait_all_ranks)

    vars(init_process_group)["knows_paradev"] = True
    for module in distributed, distributed.distributed_c10d:
        vars(module)["init_process_group"] = init_process_group
        vars(module)["monitored_barrier"] = monitored_barrier
    # `paradev run` stands in for torchrun, whose scripts read these before they start the group.
    # Other libraries take them for a request to go distributed, so no other launcher gets them yet.
    if "PARADEV_SUPERVISOR_FD" in os.environ:
        for name, value in launched_ranks().items():
            os.environ.setdefault(name, value)


def _names_ours(backend: object) -> bool:
    """Says whether it is "paradev", or a list such as "cpu:paradev,cuda:nccl" that has it."""
    parts = backend.lower().split(",") if isinstance(backend, str) else []
    return any(part.rpartition(":")[2].strip() == "paradev" for part in parts)


def _is_spare() -> bool:
    # A rank's subprocess inherits the variable, but not the pipe.
    pipe = Path(f"/proc/self/fd/{os.environ.get('PARADEV_SUPERVISOR_FD')}")
    ranks = launched_ranks() if "PARADEV_SPARES" in os.environ and pipe.is_fifo() else {}
    return bool(ranks) and int(ranks["RANK"]) >= int(ranks["WORLD_SIZE"])


def launched_ranks() -> dict[str, str]:
    """The variables that torchrun would set, if an MPI launcher has started this process."""
    for names in _LAUNCHERS:
        if names[0] in os.environ and names[1] in os.environ:
            pairs = zip(_TORCH_NAMES, names, strict=False)
            found = {ours: os.environ[theirs] for ours, theirs in pairs if theirs in os.environ}
            spares = os.environ.get("PARADEV_SPARES", "")
            if spares.isdigit() and found["WORLD_SIZE"].isdigit():
                found["WORLD_SIZE"] = str(int(found["WORLD_SIZE"]) - int(spares))
            return found
    return {}
