"""Has accelerate, and so Hugging Face's `Trainer`, train on all the job's ranks together."""

import functools
from types import ModuleType
from typing import Any

import torch

from paradev.torch.guarded import place


def adapt(module: ModuleType) -> None:
    original = module.PartialState.__init__

    @functools.wraps(original)
    def __init__(state: Any, cpu: bool = False, **options: object) -> None:
        if state.initialized:  # All instances share one state, which the first has settled.
            original(state, cpu, **options)
            return
        job = place.find()
        # On the CPU, accelerate looks for other ranks only if it is told that the CPU is meant.
        original(state, cpu or not torch.accelerator.is_available(), **options)
        if state.num_processes < job.size:
            place.warn_of_copies(
                f"accelerate has found {state.num_processes} of the job's {job.size} ranks "
                "(unless it is given cpu=True, it needs LOCAL_RANK and a backend for its device)"
            )

    module.PartialState.__init__ = __init__
