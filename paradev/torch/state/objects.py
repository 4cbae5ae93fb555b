"""The adapter through which a State undoes, copies and saves torch's objects."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paradev.checkpoints.codec import (
    ForStateDict,
    ForTorchGenerator,
    ForTorchTensor,
    KeyPath,
    StandIn,
)
from paradev.recovery.notices import Notices
from paradev.recovery.objects import (
    Frozen,
    Notes,
    ObjectAdapter,
    Objects,
    Origins,
    Restore,
    Undo,
    live_objects,
)
from paradev.status import InvalidArgumentError
from paradev.torch.leaves import copy_of, is_dense, to_torch
from paradev.torch.sharding.optimizer import ShardedOptimizer
from paradev.torch.sharding.pieces import Joined, cuts_in
from paradev.torch.state import aliases, attributes, contents
from paradev.torch.state.contents import Live, modules_in, parameters_in
from paradev.torch.state.frozen import FrozenWeights
from paradev.values.arrays import faithful_copy

# Torch's classes that hold one rank's part, by a module that is loaded if they are in use.
_SHARDED = {
    "torch.distributed.fsdp": ("FSDPModule", "FullyShardedDataParallel"),
    "torch.distributed.tensor": ("DTensor",),
    "torch.distributed._shard.sharded_tensor": ("ShardedTensor",),
    "torch.distributed.optim": ("ZeroRedundancyOptimizer",),
}


class _TorchObjects(ObjectAdapter):
    is_live = staticmethod(contents.is_live)
    has_identity = staticmethod(contents.has_identity)
    stand_in = staticmethod(contents.stand_in)
    join = staticmethod(aliases.join)

    def check_field(self, value: object, where: str) -> None:
        kinds = [
            kind
            for module, names in _SHARDED.items()
            for name in names
            if (kind := getattr(sys.modules.get(module), name, None))
        ]
        if not kinds:
            return
        parts = [*live_objects(value), *modules_in(value)]
        optimizers = [each for each in parts if isinstance(each, Optimizer)]
        parts += [p for module in modules_in(value) for p in module.parameters(recurse=False)]
        parts += [p for each in optimizers for group in each.param_groups for p in group["params"]]
        for kind in kinds:
            if any(isinstance(part, kind) for part in parts):
                raise InvalidArgumentError(
                    f"{where} holds a {kind.__name__}, which keeps only a part of its values on "
                    "each rank. A State needs the whole on every rank, since a lost rank would "
                    "take its part along. Give it the unsharded model, bare or in "
                    "DistributedDataParallel, and a plain optimiser or "
                    "paradev.torch.ShardedOptimizer. If those do not fit in memory, train without "
                    "a State, save with torch.distributed.checkpoint, and run "
                    "`paradev run --restarts 3`."
                )

    def check_together(self, fields: object) -> None:
        held = set(parameters_in(fields))
        for found in live_objects(fields):
            if isinstance(found, Optimizer) and not contents.updates_only(found, held):
                raise InvalidArgumentError(
                    f"the State's {type(found).__name__} updates parameters that the State does "
                    "not hold, so a step could not be undone. Give the State their module too."
                )

    def blocks_of(self, live: object) -> tuple[int, Callable[[int], object]] | None:
        if isinstance(live, ShardedOptimizer):
            return live._part.count, live._part.first_block
        return None

    def with_blocks(self, saved: Any, blocks: Mapping[Any, Any]) -> object:
        return {"state": Joined(cuts_in(saved), blocks), "param_groups": saved["param_groups"]}

    def frozen(self, given: object, notices: Notices) -> Frozen:
        return FrozenWeights(given, notices)

    def capture(self, objects: list[Live], frozen: Frozen | None) -> list[Undo]:
        """Copies the objects. Memory and attributes are undone first, since contents must fit."""

        def keep(tensor: Tensor) -> Tensor:
            return tensor.detach() if frozen and frozen.spares(tensor) else copy_of(tensor)

        parameters = parameters_in(objects)
        for parameter in parameters:
            parameter.grad = None  # Or a step's result would depend on whether it is a retry.
        tensors = dict.fromkeys(parameters + [x for x in objects if isinstance(x, Tensor)])
        # `t_()`, `resize_` and `p.data = ...` change where a tensor's items lie.
        undos: list[Undo] = [
            partial(setattr, tensor, "data", tensor.detach())
            for tensor in filter(contents.has_memory, tensors)
        ]
        for live in objects:
            if isinstance(live, Optimizer):
                # `load_state_dict` refuses to take away a group that the step added.
                undos.append(partial(setattr, live, "param_groups", list(live.param_groups)))
            if marked := attributes.of(live, keep):
                undos.append(partial(attributes.restore, live, marked))
            kept = contents.stand_in(live, copies=True, keep=keep)
            undos.append(partial(contents.load, live, kept))
        return undos

    def origins_of(self, objects: Objects) -> Origins:
        kept = {path: live for path, live in objects.items() if contents.has_identity(live)}
        parts = {(*at, "<part>", name): x for at, live in kept.items() for name, x in _parts(live)}
        origins = Origins(kept | parts)
        for live in kept.values():
            initial = attributes.of(live)
            origins.hashes[id(live)] = attributes.hashes(initial)
            origins.resets.append(partial(attributes.restore, live, initial))
            if isinstance(live, Optimizer):
                origins.group_counts[id(live)] = len(live.param_groups)
        return origins

    def notes_on(self, objects: Objects, origins: Origins, fields: Container[Hashable]) -> Notes:
        notes = Notes(origins={}, traits={})
        for path, live in objects.items():
            origin, hashes = origins.path_of(live), origins.hashes.get(id(live))
            if path[0] not in fields or (not origin and contents.is_value(live)):
                continue
            notes["origins"][path] = origin or type(live).__name__
            if origin and hashes is None:  # It began as a part of a module, which has its changes.
                continue
            if changes := attributes.changes(hashes or {}, attributes.of(live)):
                notes["traits"][path] = changes
        notes["overlaps"] = [
            each for each in aliases.find(objects) if any(at[0] in fields for at, _, _ in each)
        ]
        return notes

    def restorer(self, notes: Sequence[Notes], origins: Origins, *, is_fresh: bool) -> Restore:
        return _Restorer(notes, origins, is_fresh).restore


def _parts(live: object) -> Iterator[tuple[str, object]]:
    if isinstance(live, torch.nn.Module):
        yield from live.named_modules()
        yield from live.named_parameters()


class _Restorer:
    """Finds the object of this process that each saved one stands for, and loads it."""

    def __init__(self, notes: Sequence[Notes], origins: Origins, is_fresh: bool) -> None:
        self._origins = origins
        self._sources = {at: x for part in notes for at, x in part.get("origins", {}).items()}
        self._changes = {
            at: x for part in notes if is_fresh for at, x in part.get("traits", {}).items()
        }
        self._knows_origins = all("origins" in part for part in notes)
        self._taken = {
            id(None if isinstance(source, str) else origins.objects.get(source))
            for source in self._sources.values()
        }

    def restore(self, old: Live, new: StandIn, path: KeyPath) -> Live:
        source = self._sources.get(path)
        is_value = source is None and (
            self._knows_origins or not is_dense(old) or contents.is_value(old)
        )
        if isinstance(new, ForTorchTensor) and is_value:
            return _new_tensor(old, new)
        if isinstance(source, str):
            target = self._successor(old, new, source)
        else:
            target = self._origins.objects.get(source or (), old)
        if isinstance(new, ForTorchTensor) and not _fits(target, new):
            raise ValueError(f"it is {new.content.dtype}{list(new.content.shape)} there")
        if isinstance(target, Optimizer) and isinstance(new, ForStateDict):
            self._drop_later_groups(target, new.content)
        attributes.apply(target, self._changes.get(path, {}))
        contents.load(target, new)
        return target

    def _drop_later_groups(self, optimizer: Optimizer, saved: object) -> None:
        """Takes away the parameter groups that steps have added since the `saved` state."""
        groups = saved.get("param_groups") if isinstance(saved, dict) else None
        initial = self._origins.group_counts.get(id(optimizer))
        if isinstance(groups, list) and initial:
            del optimizer.param_groups[max(len(groups), initial) :]

    def _successor(self, old: Live, new: StandIn, kind: str) -> Live:
        """Replaces an object that a step made by the like one in its place, or by a new one."""
        is_free = type(old).__name__ == kind and id(old) not in self._taken
        if is_free and (not isinstance(new, ForTorchTensor) or _fits(old, new)):
            self._taken.add(id(old))
            return old
        if isinstance(new, ForTorchTensor):
            tensor = _new_tensor(old, new)
            return torch.nn.Parameter(tensor, False) if kind == "Parameter" else tensor
        if isinstance(new, ForTorchGenerator):
            return torch.Generator()
        raise ValueError(
            f"a step put a {kind} there, and this State has none of its own to load it into. Give "
            "State(...) one in that place."
        )


def _new_tensor(old: object, saved: ForTorchTensor) -> Tensor:
    return to_torch(faithful_copy(saved.content), old if is_dense(old) else None)


def _fits(tensor: Tensor, saved: ForTorchTensor) -> bool:
    form = f"torch.{saved.content.dtype}", saved.content.shape
    return is_dense(tensor) and (str(tensor.dtype), tensor.shape) == form


ADAPTER = _TorchObjects()
