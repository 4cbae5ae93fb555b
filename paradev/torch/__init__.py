"""Data parallel training for PyTorch. Importing this imports torch."""

import importlib
from typing import TYPE_CHECKING

import torch  # noqa: F401  # `install` patches it.

import paradev_autoload

if TYPE_CHECKING:
    from paradev.torch.data_parallel import DataParallel
    from paradev.torch.loaders import StepLoader, StepStream
    from paradev.torch.sharding.optimizer import ShardedOptimizer

__all__ = ["DataParallel", "ShardedOptimizer", "StepLoader", "StepStream"]

# The core loads its adapters from this package, and a script that only passes a tensor to a
# collective needs none of these.
_MODULES = {
    "DataParallel": "data_parallel",
    "ShardedOptimizer": "sharding.optimizer",
    "StepLoader": "loaders",
    "StepStream": "loaders",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})


paradev_autoload.install()  # for where torch's autoloading is turned off
