"""What a training loop carries from step to step, and how a step's changes are undone."""

from __future__ import annotations

import contextlib
import copy
import numbers
import os
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from paradev.collectives.leaves import Handle, Wrap
from paradev.recovery import foreign, torch_shards
from paradev.recovery.checkpoints import CheckpointStore, check_storable
from paradev.recovery.checkpoints.stand_ins import StandIn
from paradev.status import InvalidArgumentError

_CONTAINERS = (dict, OrderedDict, list)
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_LIVE = object()  # In a journal, for the contents of one of torch's objects, which cost a copy.


def checked_count(value: object, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidArgumentError(f"{name} must be an integer of {least} or more, not {value!r}")
    return int(value)


class Store:
    """The inside of a `State`, whose own attributes all belong to the user."""

    def __init__(self, seed: int, save_every: int, checkpoints: CheckpointStore | None) -> None:
        self.fields: dict[str, Any] = {}
        self.per_rank: dict[str, Any] = {}
        self.seed, self.save_every, self.checkpoints = seed, save_every, checkpoints
        self.step = 0
        self.has_started = False
        """Whether a loop has used it, so that it is at least as new as any checkpoint."""
        self._journal: list[tuple[Any, Any]] = []

    def mark(self) -> None:
        """Makes the present values those to which `roll_back` returns."""
        journal, fields = self.freeze(), [self.fields, self.per_rank]
        if any(content is _LIVE for _, content in journal):
            for parameter in torch_shards.parameters_in(fields):
                parameter.grad = None  # Or a step's result would depend on whether it is a retry.
            journal = [
                (target, foreign.to_plain(target, copies=True) if content is _LIVE else content)
                for target, content in journal
            ]
            journal += [(module, module.training) for module in torch_shards.modules_in(fields)]
        self._journal = journal

    def unmark(self) -> None:
        self._journal = []

    def freeze(self) -> list[tuple[Any, Any]]:
        """Makes every array read-only, and gives what it takes to undo changes to the rest."""
        journal: list[tuple[Any, Any]] = []
        try:
            _freeze(self.fields, journal)
            _freeze(self.per_rank, journal)
        except (_Unstorable, RecursionError):
            for name, value in (self.fields | self.per_rank).items():
                _check(value, name)
            raise
        return journal

    def roll_back(self) -> None:
        """In place, so that the user's references to containers and generators stay good."""
        for target, content in self._journal:
            if isinstance(content, StandIn):
                foreign.load(target, content)
            elif isinstance(content, bool):
                target.training = content
            else:
                _refill(target, content)

    def revive(self, fields: dict[str, Any], per_rank: dict[str, Any], wrap: Wrap) -> list[Any]:
        """Both without stand-ins, for `install`. Torch's objects take their contents at once."""
        return [
            {k: foreign.from_plain(old[k], item, wrap, f"state.{k}") for k, item in new.items()}
            for old, new in ((self.fields, fields), (self.per_rank, per_rank))
        ]

    def install(self, fields: dict[str, Any], per_rank: dict[str, Any]) -> None:
        _overwrite([self.fields, self.per_rank], [fields, per_rank], set())
        self.freeze()


class State:
    """The values that `device.steps` commits, rolls back, copies to newcomers and saves.

    Each field is an attribute. Those of `fields` are the same on every rank, and those of
    `per_rank` are each rank's own. With a `checkpoint` folder or URL, the loop resumes from it,
    saves every `save_every` steps and at its end, and keeps the newest `keep` files.

    Values are copied, but for torch's parameters, generators, modules, optimisers and schedulers.
    """

    __slots__ = ("_store",)
    _store: Store

    def __init__(
        self,
        fields: Mapping[str, Any],
        *,
        per_rank: Mapping[str, Any] | None = None,
        seed: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        save_every: int = 100,
        keep: int = 3,
    ) -> None:
        keep = checked_count(keep, "keep", 1)
        checkpoints = None if checkpoint is None else CheckpointStore(checkpoint, keep)
        store = Store(
            checked_count(seed, "seed", 0), checked_count(save_every, "save_every", 1), checkpoints
        )
        for given, target in (
            (fields, store.fields),
            ({} if per_rank is None else per_rank, store.per_rank),
        ):
            if not isinstance(given, Mapping):
                raise InvalidArgumentError(
                    f"State takes dicts of fields by name, not {given!r:.80}"
                )
            for name, value in given.items():
                if not isinstance(name, str) or not name.isidentifier() or hasattr(State, name):
                    raise InvalidArgumentError(f"{name!r} cannot be the name of a field")
                if name in store.fields:
                    raise InvalidArgumentError(f"{name!r} is in both fields and per_rank")
                _check(value, name)
                kept = filter(foreign.has_identity, foreign.live_objects(value))
                target[name] = copy.deepcopy(value, {id(found): found for found in kept})
        if "torch" in sys.modules:
            torch_shards.check_optimizers([store.fields, store.per_rank])
        store.freeze()
        object.__setattr__(self, "_store", store)

    @property
    def committed_steps(self) -> int:
        """Including those before a resume, once the loop has begun."""
        return self._store.step

    def __getattr__(self, name: str) -> Any:
        return self._owner(name)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self._owner(name)[name] = value

    def __dir__(self) -> list[str]:
        return ["committed_steps", *self._store.fields, *self._store.per_rank]

    def __repr__(self) -> str:
        return f"<State after {self.committed_steps} steps: {', '.join(self.__dir__()[1:])}>"

    def _owner(self, name: str) -> dict[str, Any]:
        if not name.startswith("__") and name != "_store":
            for fields in self._store.fields, self._store.per_rank:
                if name in fields:
                    return fields
        raise AttributeError(f"the state has no field {name!r}. Give it to State(...) first.")


class _Unstorable(Exception):
    pass


def _check(value: Any, name: str) -> None:
    with contextlib.suppress(RecursionError):  # The check below says where.
        value = foreign.to_plain(value, copies=False)
    check_storable(value, f"state.{name}")


def _freeze(value: Any, journal: list[tuple[Any, Any]]) -> Any:
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        base = value.base
        if base is not None and not (
            type(base) is np.ndarray and base.base is None and not base.flags.writeable
        ):
            value = value.copy()  # It could be changed through its base.
        value.setflags(write=False)
    elif kind in _CONTAINERS:
        for key, item in enumerate(value) if kind is list else value.items():
            if type(item) is np.ndarray and item.base is None and not item.dtype.hasobject:
                item.setflags(write=False)  # The common case, spared a call.
            elif type(item) not in _ATOMS and (frozen := _freeze(item, journal)) is not item:
                value[key] = frozen
        journal.append((value, value.copy()))
    elif kind is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        items = [_freeze(item, journal) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return tuple.__new__(kind, items)
    elif kind is np.random.Generator:
        journal.append((value, value.bit_generator.state))
    elif kind not in _ATOMS and not isinstance(value, np.generic | Handle):
        if not foreign.is_live(value):
            raise _Unstorable
        journal.append((value, _LIVE))
    return value


def _refill(target: Any, content: Any) -> None:
    if isinstance(target, np.random.Generator):
        target.bit_generator.state = content
    elif isinstance(target, list):
        target[:] = content
    else:
        target.clear()
        target.update(content)


def _overwrite(old: Any, new: Any, used: set[int]) -> Any:
    """`new`, in the containers and generators of `old` where they match.

    One that `old` holds twice is `used` once, since `new` may have different values there.
    """
    if type(old) is not type(new) or old is new or id(old) in used:
        return new
    used.add(id(old))
    if isinstance(new, dict):
        content: Any = {key: _overwrite(old.get(key), item, used) for key, item in new.items()}
    elif isinstance(new, list):
        content = [_overwrite(a, b, used) for a, b in zip(old, new, strict=False)] + new[len(old) :]
    elif isinstance(new, np.random.Generator) and type(old.bit_generator) is type(
        new.bit_generator
    ):
        content = new.bit_generator.state
    else:
        return new
    _refill(old, content)
    return old
