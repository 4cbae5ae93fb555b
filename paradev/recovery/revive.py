"""A State's fields from their flat form, in the objects that this rank has already.

The user may hold references to those: to a model, a list of losses or a generator.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from paradev.checkpoints.codec import (
    ForParallelTensor,
    ForTorchGenerator,
    ForTorchTensor,
    StandIn,
)
from paradev.recovery import foreign, generators, overlaps, traits
from paradev.recovery.flat import Flat
from paradev.recovery.notices import KeyPath, name_path
from paradev.recovery.origins import Origins
from paradev.status import FailedPreconditionError
from paradev.values import containers
from paradev.values.arrays import faithful_copy
from paradev.values.leaves import Kind, Wrap, kind_of, to_torch


class Reviver:
    """Torch's objects take their contents at once. Nothing else of the old fields changes."""

    def __init__(self, parts: list[Flat], origins: Origins, wrap: Wrap, sets_traits: bool) -> None:
        self._parts, self._origins, self._wrap = parts, origins, wrap
        self._ties, self._sources, self._traits = (
            {path: item for part in parts for path, item in part.notes.get(table, {}).items()}
            for table in ("ties", "origins", "traits")
        )
        if not sets_traits:
            self._traits = {}
        self._overlaps = [each for part in parts for each in part.notes.get("overlaps", ())]
        self._wanted = {*self._ties.values(), *(at for each in self._overlaps for at, _, _ in each)}
        self._built: dict[KeyPath, Any] = {}
        self._taken = {id(origins.objects.get(source)) for source in self._sources.values()}
        self._knows_origins = all("origins" in part.notes for part in parts)

    def revive(self, old: dict[str, Any]) -> dict[str, Any]:
        new = {
            name: self._visit(old[name], value, (name,))
            for part in self._parts
            for name, value in part.values.items()
        }
        for overlap in self._overlaps:
            with _fitting(overlap[0][0], self._built.get(overlap[0][0])):
                overlaps.join(overlap, self._built)
        return new

    def _visit(self, old: Any, new: Any, path: KeyPath) -> Any:
        if self._ties.get(path) in self._built:
            result = self._built[self._ties[path]]
        elif containers.is_container(new):
            result = containers.mapped(
                new, lambda key, item: self._visit(containers.item_of(old, key), item, (*path, key))
            )
        elif isinstance(new, ForParallelTensor):
            result = self._wrap(faithful_copy(new.content))
        elif isinstance(new, StandIn):
            with _fitting(path, old):
                result = self._live(old, new, path)
        elif type(new) is np.random.Generator:
            result = generators.assemble(new, functools.partial(self._part, path))
        else:
            result = new
        if path in self._wanted:
            self._built[path] = result
        return result

    def _part(self, path: KeyPath, name: str, part: Any) -> Any:
        return self._visit(None, part, (*path, name))

    def _live(self, old: Any, new: StandIn, path: KeyPath) -> Any:
        source = self._sources.get(path)
        is_tensor = kind_of(old) is Kind.TORCH
        is_value = source is None and (
            self._knows_origins or not is_tensor or foreign.is_value(old)
        )
        if isinstance(new, ForTorchTensor) and is_value:
            return to_torch(faithful_copy(new.content), old if is_tensor else None)
        if isinstance(source, str):
            target = self._successor(old, new, source)
        else:
            target = self._origins.objects.get(source or (), old)
        if isinstance(new, ForTorchTensor) and not _fits(target, new):
            raise ValueError(f"it is {new.content.dtype}{list(new.content.shape)} there")
        traits.apply(target, self._traits.get(path, {}))
        foreign.load(target, new)
        return target

    def _successor(self, old: Any, new: StandIn, kind: str) -> Any:
        """For an object that a step made: the like one in its place if free, or a new one."""
        is_free = type(old).__name__ == kind and id(old) not in self._taken
        if is_free and (not isinstance(new, ForTorchTensor) or _fits(old, new)):
            self._taken.add(id(old))
            return old
        if isinstance(new, ForTorchTensor):
            like = old if kind_of(old) is Kind.TORCH else None
            tensor = to_torch(faithful_copy(new.content), like)
            is_parameter = kind == "Parameter"
            return sys.modules["torch"].nn.Parameter(tensor, False) if is_parameter else tensor
        if isinstance(new, ForTorchGenerator):
            import torch

            return torch.Generator()
        raise ValueError(
            f"a step put a {kind} there, and this State has none of its own to load it into. Give "
            "State(...) one in that place."
        )


def overwrite(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """`new`, in the containers and generators of `old` where they match.

    What `new` holds twice stays one object, and what only `old` holds twice is used once.
    """
    done: dict[int, Any] = {}
    used: set[int] = set()

    def adopt(old: Any, new: Any) -> Any:
        is_container = containers.is_container(new)
        if not is_container and not generators.is_part(new):
            return new
        if id(new) not in done:
            if type(old) is type(new) and id(old) not in used:
                used.add(id(old))
            else:
                old = None
            if is_container:
                done[id(new)] = _refilled(
                    old,
                    containers.mapped(
                        new, lambda key, item: adopt(containers.item_of(old, key), item)
                    ),
                )
            else:
                done[id(new)] = generators.overwrite(old, new, adopt)
        return done[id(new)]

    return {name: adopt(old[name], value) for name, value in new.items()}


def _refilled(target: Any, content: Any) -> Any:
    if target is None or target is content or isinstance(target, tuple):
        return content
    if isinstance(target, list):
        target[:] = content
    else:
        target.clear()
        target.update(content)
    return target


def _fits(tensor: Any, saved: StandIn) -> bool:
    form = f"torch.{saved.content.dtype}", saved.content.shape
    return kind_of(tensor) is Kind.TORCH and (str(tensor.dtype), tensor.shape) == form


@contextlib.contextmanager
def _fitting(path: KeyPath, old: Any) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise FailedPreconditionError(
            f"{name_path(path)} ({type(old).__name__}) does not fit the job's state, from its "
            f"checkpoint or from another rank: {error}"
        ) from error
