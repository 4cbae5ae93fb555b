"""Warnings for the ways in which a loop under DataParallel departs from the one-process run."""

from __future__ import annotations

import logging
import sys
import traceback
from collections.abc import Callable, Container

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Module

from paradev.checkpoints.hashes import checksum
from paradev.parallel_device import ParallelDevice

SUM = (
    "the loss is a sum, but the ranks' gradients are averaged, so they come out too small. "
    "Multiply it by `parallel.examples / len(x)`, or use step.sum."
)
STRAY = (
    "the loss depends on a parameter outside the model, or added to it since, whose gradient is "
    "not averaged. Put it in the model before DataParallel(...)."
)
BATCH_NORM = (
    "batch norm sees only its rank's part of each batch, so the run depends on the number of "
    "ranks. With step.sum it does not."
)
DRAWS = (
    "every rank drew the same random numbers outside the model, or in a compiled one. If they are "
    "for each example, as noise and dropout are, call `torch.manual_seed(seed + device.rank)` "
    "before the loop."
)
STORED = (
    "a backward pass ran after the loop that dealt its batch, so uneven parts and fillers count as "
    "if they were equal. Loop over the loader itself, and do not store its batches."
)
DRIFT = (
    "the ranks' weights have drifted apart. Give a scheduler or an early stop "
    "`parallel.mean(loss)`, take gradients by backward(), and step the optimiser after it."
)

_SUM_REDUCTION = 2  # in torch's numbering
_SAMPLES = 64
_CHECK_EVERY = 128


class Pitfalls:
    """Gives each of this module's warnings once, on rank 0."""

    def __init__(self, device: ParallelDevice) -> None:
        self._device = device
        self._told: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._told and self._device.rank == 0:
            self._told.add(message)
            logging.getLogger("paradev").warning("paradev: in data parallel training, %s", message)

    def inspect(self, model: Module, averaged: Container[Tensor]) -> None:
        """Looks at the model, and at the backward pass that is running."""
        norm = torch.nn.modules.batchnorm._BatchNorm
        for module in model.modules():
            is_local = isinstance(module, norm) and not isinstance(module, torch.nn.SyncBatchNorm)
            if is_local and module.training:
                self.warn(BATCH_NORM)
        nodes = _roots_of_backward()
        if nodes and all(map(_is_sum, nodes)):
            self.warn(SUM)
        seen = set(nodes)
        for node in nodes:
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, torch.nn.Parameter) and leaf not in averaged:
                self.warn(STRAY)
            fresh = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
            seen |= fresh
            nodes += fresh


def _roots_of_backward() -> list[Node]:
    """Finds the loss on some thread's stack. A hook is not told it, and may run on another."""
    calls = [
        frame
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
        if frame.f_code is torch.autograd.backward.__code__
    ]
    losses = calls[-1].f_locals["tensors"] if calls else ()
    return [node for loss in losses if (node := getattr(loss, "grad_fn", None)) is not None]


def _is_sum(node: Node) -> bool:
    """Says whether the loss adds up examples. A sum beside a mean is taken for a penalty."""
    name = node.name()
    terms = [term for term, _ in node.next_functions if term is not None]
    if name.startswith(("Add", "Sub", "Neg")) and name[3:].startswith("Backward"):
        return all(map(_is_sum, terms)) or any(map(_is_summed_loss, terms))
    if name.startswith("SumBackward"):  # After a mean over the examples, it adds up features.
        return not terms[0].name().startswith("MeanBackward")
    return _is_summed_loss(node)


def _is_summed_loss(node: Node) -> bool:
    return getattr(node, "_saved_reduction", None) == _SUM_REDUCTION


class DriftWatch:
    """Now and then, a hash of some weights is averaged along with the gradients."""

    def __init__(self, model: Module, on_drift: Callable[[], None]) -> None:
        self._model, self._on_drift = model, on_drift
        self._passes = 0

    def probe(self) -> tuple[int, int]:
        """Gives 1 and a hash that is small enough for a float32, or in most passes two zeros."""
        self._passes += 1
        if self._passes % _CHECK_EVERY and self._passes.bit_count() > 1:
            return 0, 0
        flat = (p.detach().reshape(-1) for p in self._model.parameters() if p.requires_grad)
        return 1, checksum([each[:: len(each) // _SAMPLES + 1] for each in flat]) % 4096

    def compare(self, own: tuple[int, int], means: list[float]) -> None:
        # After a failed pass, ranks may count differently.
        if means[0] > 0.9999 and abs(means[1] - own[1]) > 0.01:
            self._on_drift()
