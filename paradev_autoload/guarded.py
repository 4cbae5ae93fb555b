"""What `--guard` does for torch and its libraries before the script has imported any of them."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType

# Set until the rank has started a process group. Workers that it spawns before then are meant to be
# the ranks, and must not train apart from the job. Later ones, as of `async_save`, may use Gloo.
_AWAITS_GROUP = "PARADEV_GUARD_AWAITS_GROUP"

_ADAPTERS = {
    "torch": "groups",
    "accelerate.state": "accelerate",
    "lightning.fabric.connector": "lightning",
    "lightning_fabric.connector": "lightning",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "lightning",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "lightning",
}

_is_on = False


def turn_on(after_import: Callable[[str, Callable[[ModuleType], None]], object]) -> None:
    global _is_on
    _is_on = True
    os.environ[_AWAITS_GROUP] = "1"
    for name, adapter in _ADAPTERS.items():
        after_import(name, functools.partial(_adapt, adapter))


def _adapt(adapter: str, module: ModuleType) -> None:
    from paradev.process import frames

    importlib.import_module(f"paradev.torch.guarded.{adapter}").adapt(module)
    # An error about a collective that the library makes should name the script's line.
    [folder] = sys.modules[module.__name__.partition(".")[0]].__path__
    frames.look_past(folder + os.sep)


def takes_world(backend: object, device_id: object) -> bool:
    """Says whether the guard gives our backend to this call of `init_process_group`."""
    import multiprocessing

    is_awaited = os.environ.pop(_AWAITS_GROUP, None) is not None
    if not (_is_on or (is_awaited and multiprocessing.parent_process())):
        return False
    if backend not in (None, "undefined"):
        return is_for_cpu(backend)
    if device_id is not None:
        return getattr(device_id, "type", None) == "cpu"
    return not sys.modules["torch"].accelerator.is_available()


def is_for_cpu(backend: object) -> bool:
    """Says whether a string such as "gloo" or "cpu:gloo,cuda:nccl" names only what we replace."""
    names = {part.rpartition(":")[2] for part in str(backend).lower().split(",")}
    return names <= {"gloo", "mpi", "paradev"}
