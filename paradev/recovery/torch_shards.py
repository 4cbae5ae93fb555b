"""What `step.sum` does about torch, so that no shard can tell which ran before it on its rank.

Only for a process that has imported torch.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from paradev.collectives.leaves import as_gradient
from paradev.context import Context
from paradev.recovery.foreign import live_objects
from paradev.recovery.tree_sum import TreeSum
from paradev.status import InvalidArgumentError


def modules_in(value: Any) -> list[Any]:
    """With their submodules, each once."""
    kind = sys.modules["torch"].nn.Module
    roots = [found for found in live_objects(value) if isinstance(found, kind)]
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def parameters_in(value: Any) -> list[Any]:
    """Those of modules, and tensors that stand alone, each once."""
    kind = sys.modules["torch"].Tensor
    lone = [found for found in live_objects(value) if isinstance(found, kind) and found.is_leaf]
    owned = [p for module in modules_in(value) for p in module.parameters(recurse=False)]
    return list(dict.fromkeys(lone + owned))


def check_optimizers(value: Any) -> None:
    held = set(parameters_in(value))
    for found in live_objects(value):
        is_optimizer = isinstance(found, sys.modules["torch"].optim.Optimizer)
        if is_optimizer and not all(held.issuperset(g["params"]) for g in found.param_groups):
            raise InvalidArgumentError(
                f"the State's {type(found).__name__} updates parameters that the State does not "
                "hold, so a step could not be undone. Give the State their module too."
            )


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch's default generators for the length of a block."""
    torch = sys.modules["torch"]
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


class TorchShards:
    """One sum's care of the gradients and buffers of the State's fields."""

    def __init__(self, context: Context, fields: dict[str, Any], count: int) -> None:
        self._context, self._tree = context, TreeSum(context, count)
        self._parameters = [p for p in parameters_in(fields) if p.requires_grad]
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in modules_in(fields)
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._changed_buffers: dict[int, Any] = {}
        self._is_sparse: dict[int, bool] = {}
        """For each parameter that has had a gradient."""
        self._blank: list[int] = []
        """Shards with no gradient. They wait, so that an evaluation adds up no zeros."""

    @contextlib.contextmanager
    def running(self, shard: int, seed: int) -> Iterator[None]:
        earlier = self._swap_gradients([None] * len(self._parameters))
        try:
            with seeded(seed):
                yield
        finally:
            gradients = self._swap_gradients(earlier)
            changed = self._reset_buffers()
        if shard == 0:
            self._changed_buffers = changed
        found = {i: g.is_sparse for i, g in enumerate(gradients) if g is not None}
        _merge(self._is_sparse, found)
        if found:
            self._add_blanks()
            self._add(shard, gradients)
        else:
            self._blank.append(shard)

    def finish(self) -> None:
        """Adds the summed gradients to `.grad`, and keeps shard 0's buffers. Collective."""
        if not self._parameters and not self._buffers:
            return
        own = self._is_sparse, self._changed_buffers
        reports = self._context.device.all_gather(own, parts=True, name="step.sum")
        for index, value in reports[0][1].items():
            module, name, buffer, _ = self._buffers[index]
            if value is not None and (value.shape, value.dtype) == (buffer.shape, buffer.dtype):
                buffer.data.copy_(value)
            else:
                setattr(module, name, value)
        for is_sparse, _ in reports:
            _merge(self._is_sparse, is_sparse)
        if self._is_sparse:
            self._add_blanks()
            totals = self._tree.total()
            for index, is_sparse in self._is_sparse.items():
                parameter = self._parameters[index]
                total = as_gradient(totals[index], parameter, is_sparse=is_sparse)
                parameter.grad = total if parameter.grad is None else total + parameter.grad

    def _swap_gradients(self, gradients: list[Any]) -> list[Any]:
        taken = [parameter.grad for parameter in self._parameters]
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return taken

    def _reset_buffers(self) -> dict[int, Any]:
        """Gives the values that they had come to, where those differ."""
        changed = {}
        for index, (module, name, buffer, start) in enumerate(self._buffers):
            if (present := getattr(module, name)) is not buffer:
                changed[index] = present if present is None else present.detach().clone()
                setattr(module, name, buffer)
            if buffer.is_sparse or not buffer.equal(start):
                changed.setdefault(index, buffer.detach().clone())
                buffer.data.copy_(start)
        return changed

    def _add_blanks(self) -> None:
        for shard in self._blank:
            self._add(shard, [None] * len(self._parameters))
        self._blank.clear()

    def _add(self, shard: int, gradients: list[Any]) -> None:
        pairs = zip(self._parameters, gradients, strict=True)
        dense = [p.new_zeros(()).expand(p.shape) if g is None else g.to_dense() for p, g in pairs]
        with np.errstate(all="ignore"):  # Torch's users expect infinities to pass in silence.
            self._tree.add(shard, lambda: dense)


def _merge(is_sparse: dict[int, bool], more: dict[int, bool]) -> None:
    """A sum is sparse if all its terms are."""
    for index, flag in more.items():
        is_sparse[index] = flag and is_sparse.get(index, True)
