"""What a training loop carries from step to step, and how a step's changes are undone."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from paradev.checkpoints import CheckpointStore
from paradev.checkpoints.codec import KeyPath
from paradev.executor.context import Context
from paradev.recovery import generators
from paradev.recovery.blocks.field import BlockField
from paradev.recovery.blocks.layout import Layout
from paradev.recovery.blocks.views import Blocks
from paradev.recovery.flat import check_value, copied_in, overwrite, take_stock
from paradev.recovery.journal import Journal, Unstorable
from paradev.recovery.notices import Notices, Roster, name_fields, name_path
from paradev.recovery.objects import (
    TORCH,
    Frozen,
    Notes,
    Origins,
    is_live,
    keeps_identity,
    name_blocks_of,
)
from paradev.status import DataLossError, FailedPreconditionError, InvalidArgumentError
from paradev.values import containers

# A program that writes to read-only arrays mostly does so from the start, so its first steps are
# watched closely. The second is the first with arrays that a step has made.
_WATCHED_STEPS = 2
_WATCHED_ARRAYS = 1000
_MOST_SHARDINGS = 16
_NOT_UNDONE = "a step cannot be undone: "


def _written(names: list[str]) -> str:
    return (
        f"an array of {name_fields(names)} was changed in place, though a State's arrays are "
        "read-only. torch.from_numpy and a view made earlier get past that flag, and np.add.at "
        "may too. Change a copy, and assign that to the field."
    )


def checked_count(value: object, name: str, least: int) -> int:
    """Gives a user's argument as an int, or raises InvalidArgumentError."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidArgumentError(f"{name} must be an integer of {least} or more, not {value!r}")
    return int(value)


class StateStore:
    """The inside of a `State`, whose own attributes all belong to the user.

    It owns the fields, the journals that undo their changes, and what must outlast a loop, since a
    State may run through several. It has no lock, and belongs to the thread that runs the loop. The
    checkpoint writer's thread gets only arrays that cannot change.
    """

    def __init__(self, seed: int, save_every: int, checkpoints: CheckpointStore | None) -> None:
        self.fields: dict[str, object] = {}
        self.per_rank: dict[str, object] = {}
        self.blocks: dict[str, BlockField] = {}
        """The partitioned fields, in the order of their names. They are not among `fields`."""
        self.views: dict[str, Blocks] = {}
        """What the user finds under those names, unless they belong to one of the `holders`."""
        self.holders: dict[str, object] = {}
        """The live objects that keep their contents in blocks, by the name of those."""
        self.frozen: Frozen | None = None
        self.safe_every: int | Literal["auto"] | None = None
        self.reached = 0
        """The most steps that this run is known to have committed, before it went back."""
        self.seed, self.save_every, self.checkpoints = seed, save_every, checkpoints
        self.step = 0
        self.has_started = False
        """Whether a loop has used it, so that it is at least as new as any checkpoint."""
        self.loops = 0
        """How many loops it has been through in this process."""
        self.final_loops = 0
        """How many of its first loops are over for good, by `step.stop(final=True)`."""
        self.notices = Notices()
        self.roster = Roster(self.per_rank, self.notices)
        self.origins = Origins({})
        self.forms: dict[KeyPath, str] = {}
        self.own_forms: dict[KeyPath, str] = {}
        """The dtypes and shapes with which the run began, for the fields and for `per_rank`."""
        self.separated: list[str] = []
        """For each object that was given for two fields, where."""
        self.shardings: list[tuple[int, int, int]] = []
        """The different arguments that `step.shards` has had, while they are few."""
        self._resumed_shardings: tuple[int, list[tuple[int, int, int]]] = -1, []
        self._journals = [Journal(self.fields), Journal(self.per_rank)]
        """Those of the block fields follow these two."""
        self._layouts: list[tuple[BlockField, Layout]] = []
        """Those of the tiles, at the mark."""
        self._marks, self._is_marked = 0, False
        self._damage = ""
        """Why a step could not be undone."""

    def add_blocks(self, given: dict[str, Blocks]) -> None:
        """Adds the user's blocks, and those of the objects among the fields."""
        objects = take_stock(self.fields).objects if TORCH.if_in_use() else {}
        for path, live in objects.items():
            if arguments := TORCH.adapter.blocks_of(live):
                name = name_blocks_of(path)
                self.holders[name], given[name] = live, Blocks(*arguments)
        for name in sorted(given):
            view = given[name]._named(name)
            field = self.blocks[name] = view._field
            self._journals.append(field.journal)
            if name in self.holders:
                field.journal.copies_objects = False
            else:
                self.views[name] = view

    @property
    def users_blocks(self) -> dict[str, BlockField]:
        return {name: self.blocks[name] for name in self.views} if self.holders else self.blocks

    def begin(self) -> None:
        """Takes stock, before a loop gives the ranks one state."""
        objects = self.freeze()
        for journal in self._journals:
            journal.written_fields(_WATCHED_ARRAYS)  # No step depends on what went before.
        if self.has_started:
            return
        self.origins = Origins({})
        if objects:
            self.origins = TORCH.adapter.origins_of(take_stock(self.fields | self.per_rank).objects)
        if self.separated:
            self.notices.warn(
                "parted",
                f"State was given one object for {'; '.join(self.separated)}, and each field has a "
                "copy of its own. To keep them one, assign one to the other once the State is "
                "made. If they should be apart, give each its own.",
            )

    def mark(self) -> None:
        """Makes the present values those to which `roll_back` returns."""
        self._marks, self._is_marked = self._marks + 1, True
        if self.frozen:
            self.frozen.review(is_thorough=False)
        for field in self.blocks.values():
            if field.is_reshaped:  # Other ranks have not heard of it, so `offset` would be wrong.
                raise FailedPreconditionError(
                    f"a tile of state.{field.name} got another shape or dtype between two steps. "
                    "Do that inside `with step:`, or between two loops."
                )
            if field.layout:
                self._layouts.append((field, field.layout))
        with self._checking():
            for journal in self._journals:
                journal.mark(is_thorough=self._marks <= _WATCHED_STEPS, frozen=self.frozen)

    def unmark(self) -> None:
        for journal in self._journals:
            journal.unmark()
        self._layouts, self._is_marked = [], False
        for field in self.blocks.values():  # So that the step's old blocks are freed now.
            with contextlib.suppress(Unstorable, RecursionError):  # `mark` has raised for it.
                field.journal.settle()
        if self._marks <= _WATCHED_STEPS:
            self.look_for_writes(_WATCHED_ARRAYS)

    def freeze(self) -> list[object]:
        """Makes every array read-only, and lists the live objects."""
        with self._checking():
            for field in self.blocks.values():
                field.journal.settle()
            objects = [live for journal in self._journals[:2] for live in journal.freeze()]
        if self.blocks and (not self._is_marked or self._marks <= _WATCHED_STEPS):
            self._check_apart()
        return objects

    def check_blocks(self, context: Context) -> None:
        """Raises if a step has left blocks that must not commit. With tiles it is collective."""
        for field in self.blocks.values():
            field.check_step(context)

    def _check_apart(self) -> None:
        """Refuses a list or the like that a block shares, since they would part with its owner."""
        nests = {
            name: field.values
            for name, field in self.blocks.items()
            if not set(map(type, field.values.values())) <= {np.ndarray}
        }
        stock = take_stock(self.fields | self.per_rank | nests if nests else {})
        for path, first in stock.ties.items():
            if (
                path[0] in nests
                and path[:2] != first[:2]
                and _is_mutable(stock.tied[path], is_live)
            ):
                raise InvalidArgumentError(
                    f"{name_path(first)} and {name_path(path)} are one object, but a block must "
                    "share nothing that can change, since it may change ranks. Assign a copy."
                )

    def live_fields(self) -> list[object]:
        """Lists the live objects among the fields, without a walk in Python."""
        with self._checking():
            return self._journals[0].objects()

    @property
    def is_plain(self) -> bool:
        """Whether the fields are sure to hold nothing of torch's or of a device."""
        return not self.live_fields() and not self._journals[0].has_had_handles

    @property
    def copies_arrays(self) -> bool:
        return any(journal.copies_arrays for journal in self._journals[:2])

    def roll_back(self) -> None:
        """Undoes the step in place, so that the user's references to containers stay good."""
        for journal in self._journals:
            journal.roll_back()
            if not journal.copies_arrays and (names := journal.written_fields()):
                self._damage = _written(names)
        if self.frozen and self._is_marked:
            self._damage = self.frozen.roll_back() or self._damage
        for field, layout in self._layouts:
            field.layout, field.is_reshaped = layout, False
        if self._damage:
            self.notices.warn("damaged", _NOT_UNDONE + self._damage, is_own=True)

    def look_for_writes(self, limit: int | None = None) -> None:
        """Warns if arrays have been written to, and from then on copies them in each step."""
        if self.frozen:
            self.frozen.review(is_thorough=True)
        for journal in self._journals:
            if not journal.copies_arrays and (names := journal.written_fields(limit)):
                if journal.is_constant:
                    self._damage = _written(names)
                    continue
                journal.copies_arrays = True
                self.notices.warn(
                    "written",
                    f"{_written(names)} Until then each step copies every array, so that it can "
                    "be undone.",
                    is_own=names[0] in self.blocks,
                )

    def note_shards(self, length: int, batch_size: int, count: int) -> None:
        """Warns if the first step after a resume divides its data as no saved step did."""
        sharding, (step, saved) = (length, batch_size, count), self._resumed_shardings
        if sharding in self.shardings:
            return
        if step == self.step and 0 < len(saved) < _MOST_SHARDINGS:
            before = " or ".join(f"step.shards{each}" for each in saved)
            self.notices.warn(
                "shards",
                f"the run resumes with step.shards{sharding}, but was saved with {before}. With "
                "another length or batch_size, its epoch skips some rows and repeats others, and "
                "another count changes the bits of its sums. Pass the same, or use another "
                "checkpoint folder.",
            )
        if len(self.shardings) < _MOST_SHARDINGS:
            self.shardings.append(sharding)

    def holdings(self) -> list[object]:
        """Gives all that it holds on this rank, as a nest."""
        return [self.fields, self.per_rank, *(field.values for field in self.blocks.values())]

    def template(self) -> object:
        """Gives a nest with the classes for stored namedtuples, the likeliest last."""
        return containers.defined_classes(), self.fields, self.per_rank

    def history(self) -> Notes:
        """Gives what a checkpoint or a newcomer must know of the run, beyond its values."""
        return {"forms": self.forms, "shardings": self.shardings, "final_loops": self.final_loops}

    def install(self, values: dict[str, object], step: int, seed: int, notes: Notes) -> None:
        """Takes the job's state. What is not among `values` stays as it is."""
        for name, value in overwrite(self.fields | self.per_rank, values).items():
            (self.fields if name in self.fields else self.per_rank)[name] = value
        self.step, self.seed, self.forms = step, seed, notes["forms"]
        self.shardings, self.final_loops = notes.get("shardings", []), notes.get("final_loops", 0)
        if not self.has_started and notes["is_resumed"]:
            self._resumed_shardings = step, list(self.shardings)
        self.has_started = True
        if self.frozen:
            self.frozen.forget()
        self.freeze()

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        if self._damage:
            raise DataLossError(_NOT_UNDONE + self._damage)
        try:
            yield
        except (Unstorable, RecursionError):
            for name, value in (self.fields | self.per_rank).items():
                check_value(value, name)
            for name, field in self.blocks.items():
                for key, value in field.values.items():
                    check_value(value, f"{name}[{key!r}]")
            raise


class State:
    """The values that `device.steps` commits, rolls back, copies to newcomers and saves.

    ```python
    state = paradev.State({"w": np.zeros(3), "losses": []}, checkpoint="runs/a")
    for step in device.steps(state, count=5):
        with step:
            state.w = state.w + step.rng.random(3)
            state.losses.append(float(state.w.sum()))
    ```

    Each field is an attribute. It may hold numpy's arrays, scalars and generators, None, numbers,
    str, bytes, ParallelTensors and JAX's arrays, in dicts, lists, tuples, dataclasses and classes
    registered with JAX. These are copied in. Torch's modules, optimisers, schedulers, parameters
    and generators are held as they are, and so is anything else with `state_dict` and
    `load_state_dict`, once torch is imported.

    Containers and generators may be changed in place. Arrays become read-only, so that a rollback
    needs no copy: write `state.w = state.w - g`, since `state.w -= g` raises.

    - `fields` has the values that are the same on every rank. A loop begins by giving every rank
      those of the newest checkpoint, or else rank 0's. A field may also be `Blocks` or `Tiles`,
      which are dealt among the ranks.
    - `per_rank` has the values that are each member's own. They are rolled back and saved, but
      lost with their rank, which logs a warning.
    - `seed` fixes `step.shards` and `step.rng`.
    - `checkpoint` is a folder or a URL. The loop resumes from it, and saves there at its end.
    - `save_every` is the number of steps between saves, and between checks that the ranks' fields
      have not drifted apart.
    - `keep` is the number of checkpoint files that stay.
    - `safe_every` is the number of steps between safe points, which are copies of the state in
      memory that outlives the ranks. `"auto"` spends at most 5% of the time on them, and 0 turns
      them off. The default is `"auto"` with blocks or under `--elastic`, and otherwise 0.
    - `frozen` lists torch's modules and tensors whose frozen weights no step changes. Those that do
      not require a gradient are then not copied in each step. A module stands for its parameters.
    """

    __slots__ = ("_store",)
    _store: StateStore

    def __init__(
        self,
        fields: Mapping[str, object],
        *,
        per_rank: Mapping[str, object] | None = None,
        seed: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        save_every: int = 100,
        keep: int = 3,
        safe_every: int | Literal["auto"] | None = None,
        frozen: Iterable[object] | None = None,
    ) -> None:
        keep = checked_count(keep, "keep", 1)
        checkpoints = None if checkpoint is None else CheckpointStore(checkpoint, keep)
        store = StateStore(
            checked_count(seed, "seed", 0), checked_count(save_every, "save_every", 1), checkpoints
        )
        if safe_every is not None and not (isinstance(safe_every, str) and safe_every == "auto"):
            safe_every = checked_count(safe_every, 'safe_every, unless it is "auto" or None,', 0)
        store.safe_every = safe_every
        blocks: dict[str, Blocks] = {}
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
                if name in store.fields or name in blocks:
                    raise InvalidArgumentError(f"{name!r} is in both fields and per_rank")
                if isinstance(value, Blocks) and target is store.fields:
                    blocks[name] = value
                else:
                    target[name] = copied_in(value, name)
        store.add_blocks(blocks)
        if adapter := TORCH.if_in_use():
            adapter.check_together([store.fields, store.per_rank])
            store.frozen = None if frozen is None else adapter.frozen(frozen, store.notices)
        elif frozen:
            raise InvalidArgumentError("frozen takes a list of torch's modules and tensors")
        store.separated = _separated({**fields, **(per_rank or {})})
        store.freeze()
        object.__setattr__(self, "_store", store)

    @property
    def committed_steps(self) -> int:
        """The number of committed steps. Once a loop has begun, it includes those of a resume."""
        return self._store.step

    def __getattr__(self, name: str) -> Any:
        return self._owner(name)[name]

    def __setattr__(self, name: str, value: object) -> None:
        owner = self._owner(name)
        if owner is self._store.views and value is not owner[name]:
            raise InvalidArgumentError(
                f"state.{name} has blocks, so it cannot be replaced. Assign each of this rank's, "
                f"by state.{name}[key] = value or state.{name}.update(blocks)."
            )
        owner[name] = value

    def __dir__(self) -> list[str]:
        return ["committed_steps", *self._store.fields, *self._store.views, *self._store.per_rank]

    def __repr__(self) -> str:
        return f"<State after {self.committed_steps} steps: {', '.join(self.__dir__()[1:])}>"

    def _owner(self, name: str) -> dict[str, Any]:
        if not name.startswith("__") and name != "_store":
            for fields in self._store.fields, self._store.per_rank, self._store.views:
                if name in fields:
                    return fields
        raise AttributeError(f"the state has no field {name!r}. Give it to State(...) first.")


def _separated(given: dict[str, object]) -> list[str]:
    """Says where copying each field apart makes two of something that can change."""
    stock = take_stock(given if len(given) > 1 else {})
    return [
        f"{name_path(first)} and {name_path(path)}"
        for path, first in stock.ties.items()
        if path[0] != first[0] and _is_mutable(stock.tied[path], _is_copied)
    ][:3]


def _is_copied(live: object) -> bool:
    return not keeps_identity(live)


def _is_mutable(value: object, counts: Callable[[object], bool]) -> bool:
    """Says whether it can change in place. Of live objects, only those that it `counts`."""
    if containers.is_container(value) and containers.is_fixed(value):
        return any(_is_mutable(item, counts) for _, item in containers.entries(value))
    if is_live(value):
        return counts(value)
    return containers.is_container(value) or generators.is_part(value)
