"""What `step.sum` does about torch, so that no shard can tell which ran before it on its rank."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from paradev.executor.context import Context
from paradev.recovery.hooks import SumHooks
from paradev.recovery.objects import Frozen, live_objects
from paradev.recovery.state import StateStore
from paradev.recovery.tree_sum import TreeSum
from paradev.status import InvalidArgumentError
from paradev.torch.leaves import as_gradient, describe
from paradev.torch.randomness import seeded
from paradev.torch.state.contents import modules_in, parameters_in

shards_are_even: ContextVar[bool | None] = ContextVar("shards_are_even", default=None)
"""Within the function given to `step.sum`, whether all ranks call it equally often."""

_counting: weakref.WeakSet[Module] = weakref.WeakSet()  # modules that have been warned of


class TorchSum(SumHooks):
    """Takes care of the gradients, buffers and flags of the State's fields, during one sum."""

    def __init__(self, context: Context, store: StateStore, count: int) -> None:
        fields = store.live_fields()
        self._context, self._is_even = context, count % context.group.size == 0
        modules, parameters = modules_in(fields), parameters_in(fields)
        if not self._is_even:
            _refuse_collective_layers(modules, count, context.group.size)
        _start_scalers(fields, parameters)
        # The function may thaw a parameter. The frozen are kept apart, so as not to add up zeros.
        self._gradients = [
            _Gradients(TreeSum(context, count), [p for p in parameters if p.requires_grad is flag])
            for flag in (True, False)
        ]
        self._settings = _BuffersAndFlags(modules, parameters, store.frozen)
        self._changes: _Changes = {}, {}
        self._is_needed = bool(modules or parameters)
        self._numbers = {m: _numbers_of(m) for m in modules} if context.group.rank == 0 else {}

    @contextlib.contextmanager
    def running(self, shard: int, seed: int) -> Iterator[None]:
        earlier = [each.swap() for each in self._gradients]
        token = shards_are_even.set(self._is_even)
        try:
            with seeded(seed):
                yield
        finally:
            shards_are_even.reset(token)
            made = [each.swap(old) for each, old in zip(self._gradients, earlier, strict=True)]
            changes = self._settings.reset()
        if shard == 0:
            self._changes = changes
        for each, gradients in zip(self._gradients, made, strict=True):
            each.add(shard, gradients)

    def finish(self) -> None:
        """Adds the summed gradients to `.grad`, and keeps shard 0's buffers and flags."""
        if not self._is_needed:
            return
        _warn_of_changed_numbers(self._numbers)
        own = [each.is_sparse for each in self._gradients], self._changes
        reports = self._context.device.all_gather(own, parts=True, name="step.sum")
        self._settings.apply(reports[0][1])
        for index, each in enumerate(self._gradients):
            each.finish([is_sparse[index] for is_sparse, _ in reports])


class _Gradients:
    """The sum of some parameters' gradients over the shards."""

    def __init__(self, tree: TreeSum, parameters: list[Tensor]) -> None:
        self._tree, self._parameters = tree, parameters
        self.is_sparse: dict[int, bool] = {}
        """For each parameter that has had a gradient."""
        self._blank: list[int] = []
        """Shards with no gradient. They wait, so that an evaluation adds up no zeros."""

    def swap(self, gradients: list[Tensor | None] | None = None) -> list[Tensor | None]:
        taken = [parameter.grad for parameter in self._parameters]
        for index, parameter in enumerate(self._parameters):
            parameter.grad = gradients and gradients[index]
        return taken

    def add(self, shard: int, gradients: list[Tensor | None]) -> None:
        if found := {i: g.is_sparse for i, g in enumerate(gradients) if g is not None}:
            self._merge(found)
            self._add_blanks()
            self._add(shard, gradients)
        else:
            self._blank.append(shard)

    def finish(self, everyones: list[dict[int, bool]]) -> None:
        for found in everyones:
            self._merge(found)
        if self.is_sparse:
            self._add_blanks()
            totals = self._tree.total()
            for index, is_sparse in self.is_sparse.items():
                parameter = self._parameters[index]
                total = as_gradient(totals[index], parameter, is_sparse=is_sparse)
                parameter.grad = total if parameter.grad is None else total + parameter.grad

    def _merge(self, found: dict[int, bool]) -> None:
        """Notes which gradients are sparse. A sum is sparse if all its terms are."""
        for index, flag in found.items():
            self.is_sparse[index] = flag and self.is_sparse.get(index, True)

    def _add_blanks(self) -> None:
        for shard in self._blank:
            self._add(shard, [None] * len(self._parameters))
        self._blank.clear()

    def _add(self, shard: int, gradients: list[Tensor | None]) -> None:
        dense = [
            (p.new_zeros(()).expand(p.shape) if g is None else g.to_dense())
            if p.is_floating_point() or p.is_complex()
            else None
            for p, g in zip(self._parameters, gradients, strict=True)
        ]
        with np.errstate(all="ignore"):  # Torch's users expect infinities to pass in silence.
            self._tree.add(shard, list, dense)


_Changes = tuple[dict[int, Tensor | None], dict[int, bool]]
"""The new values of buffers and of flags, by their places."""


class _BuffersAndFlags:
    """Buffers, `training` and `requires_grad`, as they were before the sum."""

    def __init__(
        self, modules: list[Module], parameters: list[Tensor], frozen: Frozen | None
    ) -> None:
        self._buffers = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in modules
            for name, buffer in module._buffers.items()  # Torch lists none that are still None.
            if buffer is None or not (frozen and frozen.spares(buffer))
        ]
        self._flags = [(module, "training", module.training) for module in modules]
        self._flags += [(each, "requires_grad", each.requires_grad) for each in parameters]

    def reset(self) -> _Changes:
        """Gives the values that they had come to, where those differ."""
        buffers, flags = {}, {}
        for index, (module, name, buffer, start) in enumerate(self._buffers):
            if (present := getattr(module, name)) is not buffer:
                buffers[index] = present if present is None else present.detach().clone()
                setattr(module, name, buffer)
            if buffer is not None and (buffer.is_sparse or not buffer.equal(start)):
                buffers.setdefault(index, buffer.detach().clone())
                buffer.data.copy_(start)
        for index, (owner, name, flag) in enumerate(self._flags):
            if getattr(owner, name) != flag:
                flags[index] = not flag
                setattr(owner, name, flag)
        return buffers, flags

    def apply(self, changes: _Changes) -> None:
        buffers, flags = changes
        for index, value in buffers.items():
            module, name, buffer, _ = self._buffers[index]
            if value is not None and buffer is not None and describe(value) == describe(buffer):
                buffer.data.copy_(value)
            else:
                setattr(module, name, value)
        for index, flag in flags.items():
            owner, name, _ = self._flags[index]
            setattr(owner, name, flag)


def _numbers_of(module: Module) -> dict[str, float]:
    return {name: value for name, value in vars(module).items() if type(value) in (int, float)}


def _warn_of_changed_numbers(before: dict[Module, dict[str, float]]) -> None:
    """Warns of a module's numbers, which are not reset since they may describe a cache."""
    for module, numbers in before.items():
        if (now := _numbers_of(module)) != numbers and module not in _counting:
            _counting.add(module)
            logging.getLogger("paradev").warning(
                "paradev: the function given to step.sum changed %s.%s, which so depends on the "
                "shards that a rank has run. If results depend on it, change it outside the "
                "function, or make it a buffer.",
                type(module).__name__,
                min(name for name, _ in now.items() ^ numbers.items()),
            )


def _refuse_collective_layers(modules: list[Module], count: int, size: int) -> None:
    is_synced = any(isinstance(m, torch.nn.SyncBatchNorm) and m.training for m in modules)
    if is_synced and torch.distributed.is_initialized():
        raise InvalidArgumentError(
            f"step.sum: the State holds a SyncBatchNorm, which needs every rank in each pass, but "
            f"{count} shards do not divide among {size} ranks. Use a plain batch norm."
        )


def _start_scalers(fields: list[object], parameters: list[Tensor]) -> None:
    """Has each GradScaler make its scale, which a rank with no shard would never do."""
    for found in live_objects(fields):
        if isinstance(found, torch.amp.GradScaler) and parameters:
            found.scale(torch.zeros((), device=parameters[0].device))
