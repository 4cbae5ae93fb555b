"""Choosing the checkpoint that a State resumes from, and saying where the two differ."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from paradev.checkpoints import CheckpointStore, Snapshot, digest
from paradev.checkpoints.codec import (
    ForJaxArray,
    ForParallelTensor,
    ForTorchTensor,
    KeyPath,
    StandIn,
)
from paradev.checkpoints.tables import FieldTable
from paradev.recovery.blocks.keys import name_keys
from paradev.recovery.flat import Flattener, take_stock
from paradev.recovery.notices import name_fields, name_path
from paradev.recovery.objects import is_live
from paradev.recovery.state import StateStore
from paradev.status import DataLossError, FailedPreconditionError
from paradev.values import containers, records
from paradev.values.containers import item_of
from paradev.values.leaves import ADAPTED_KINDS, Handle, adapter_of, kind_of

Forms = dict[KeyPath, str]
"""The dtype and shape, or the like, of each value that a State begins with."""

_MOST_PER_FIELD = 1000


def load(store: StateStore, checkpoints: CheckpointStore, newer_than: int = -1) -> Snapshot | None:
    """Loads a checkpoint with every field of the State, but only the saved `per_rank` values.

    It gives None if there is none after the step `newer_than`. It reads no block.
    """
    if newer_than >= 0 and (checkpoints.newest_step() or 0) <= newer_than:
        return None
    try:
        saved = _choose(store, checkpoints, newer_than)
    except DataLossError as error:
        if newer_than < 0:
            raise
        store.notices.warn("no whole", f"going on from step {newer_than}, since {error}")
        return None
    if saved is None or saved.step <= newer_than:
        return None
    saved_own = {name for values in saved.per_rank.values() for name in values}
    if misfit := next(_block_misfits(store, saved, saved_own), None):
        raise FailedPreconditionError(
            f"the checkpoint of step {saved.step} in {checkpoints.location} does not fit this "
            f"State: {misfit}. Make the State as it was, or use another checkpoint folder."
        )
    if saved.fields.keys() - store.fields.keys() or saved_own - store.per_rank.keys():
        raise FailedPreconditionError(
            f"the checkpoint of step {saved.step} in {checkpoints.location} has "
            f"{describe(saved.fields, saved_own)}, but this State has "
            f"{describe(store.fields, store.per_rank)}. Give it the fields that it lacks, or use "
            "another checkpoint folder."
        )
    if names := next(filter(None, saved.per_rank.values()), None):  # New ones are told of below.
        store.roster.note_resume("checkpoint", saved.step, names, saved.per_rank, saved.short_of)
    if saved.seed != store.seed:
        store.notices.warn(
            "seed",
            f"the run goes on with its checkpoint's seed={saved.seed}, not this State's "
            f"seed={store.seed}. For a run with that seed, use another checkpoint folder.",
        )
    warn_of_misfits(store, misfits(store.forms, saved.notes.get("forms"), saved.fields))
    notes = saved.notes or {"ties": guess_ties(store.fields, saved.fields)}
    return _with_new_fields(store, replace(saved, notes=notes), saved_own)


def _block_misfits(store: StateStore, saved: Snapshot, saved_own: set[str]) -> Iterator[str]:
    for name in store.blocks.keys() & (saved.fields.keys() | saved_own):
        yield f"state.{name} is cut into blocks here, and is a plain field there"
    for name, there in _saved_blocks(saved).items():
        if name in store.fields or name in store.per_rank:
            yield f"state.{name} is a plain field here, and is cut into blocks there"
        elif (field := store.blocks.get(name)) is None:
            if not there.is_constant:
                yield f"it has blocks of state.{name}, and this State has no such field"
        elif field.is_constant != there.is_constant:
            yield f"state.{name} is constant only {'here' if field.is_constant else 'there'}"
        elif field.keys.places.keys() != there.places.keys():
            only: dict[str, list[Any]] = {
                "here": [key for key in field.keys.all if key not in there.places],
                "there": [key for key in there.places if key not in field.keys.places],
            }
            lists = [f"only {side} are {name_keys(keys)}" for side, keys in only.items() if keys]
            yield f"the blocks of state.{name} have other keys; {', and '.join(lists)}"
        elif field.keys.grid and not there.is_tiled:
            yield f"state.{name} is Tiles here, and Blocks there"


def _saved_blocks(saved: Snapshot) -> dict[str, FieldTable]:
    return saved.blocks.fields if saved.blocks else {}


def warn_of_misfits(store: StateStore, found: list[str]) -> None:
    if found:
        store.notices.warn(
            tuple(found),
            f"the checkpoint replaces values with ones of another form: {'; '.join(found)}. If "
            "this is meant to be another run, use another checkpoint folder.",
        )


def guess_ties(initial: dict[str, object], saved: dict[str, object]) -> dict[KeyPath, KeyPath]:
    """Stands in for the ties that early files lack. An initial one holds if its ends are equal."""

    def hash_at(path: KeyPath) -> str:
        return digest(value_at(saved, [key for key in path if key not in ("<bits>", "<seeds>")]))

    ties = take_stock(initial).ties
    return {path: first for path, first in ties.items() if hash_at(path) == hash_at(first)}


def describe(fields: Iterable[str], per_rank: Iterable[str]) -> str:
    return f"the fields {sorted(fields)}" + f" and per_rank {sorted(per_rank)}" * bool(per_rank)


def _choose(store: StateStore, checkpoints: CheckpointStore, newer_than: int) -> Snapshot | None:
    """Goes back to an earlier checkpoint, if that keeps values of different steps from mixing."""
    newest = checkpoints.load_latest(store.template())
    if newest is None or not store.roster.should_go_back(newest):
        return newest
    earlier = checkpoints.load_latest(store.template(), may_be_short=False)
    if newer_than >= 0:  # The caller has a state of its own to go back to.
        return earlier
    if earlier is None and newest.step > store.save_every:
        return newest
    store.roster.note_going_back(newest, earlier.step if earlier else 0)
    return earlier


def _with_new_fields(store: StateStore, saved: Snapshot, saved_own: set[str]) -> Snapshot:
    new = {name: value for name, value in store.fields.items() if name not in saved.fields}
    names = [*new, *(name for name in store.per_rank if name not in saved_own)]
    if names and store.has_started and store.step > saved.step:
        raise DataLossError(
            f"the loop must go back to the checkpoint of step {saved.step}, which has no "
            f"{name_fields(names)}, and the present values are of a later step. Run the job "
            "again, so that it begins with the initial ones."
        )
    changing = [name for name, field in store.blocks.items() if not field.is_constant]
    if names := names + [name for name in changing if name not in _saved_blocks(saved)]:
        store.notices.warn(
            "new fields",
            f"the checkpoint of step {saved.step} has no {name_fields(names)}, so the initial "
            "value stays. If it should have been there all along, use another checkpoint folder.",
        )
    added = Flattener(store.origins).flatten(new)
    notes = dict(saved.notes)
    notes["ties"] = notes["ties"] | added.notes["ties"]
    notes["overlaps"] = notes.get("overlaps", []) + added.notes["overlaps"]
    if "origins" in notes:
        notes["origins"] = notes["origins"] | added.notes["origins"]
    kept = {path: form for path, form in store.forms.items() if path[0] in new}
    notes["forms"] = notes["forms"] | kept if "forms" in notes else store.forms
    return replace(saved, fields=saved.fields | added.values, notes=notes)


def forms_of(fields: dict[str, object]) -> Forms:
    """Gives the forms of the first values in each field."""
    return {
        path: form
        for name, value in fields.items()
        for path, form in islice(_walk(value, (name,)), _MOST_PER_FIELD)
    }


def misfits(own: Forms, saved_start: Forms | None, saved: dict[str, object]) -> list[str]:
    """Says where the saved values look like another run's, once at most for each field.

    A field may grow as a run goes on. So a resume is amiss only where this run begins neither as
    the saved one began, nor as it ended. An early file does not say how its run began.
    """
    found: dict[object, str] = {}
    for path, form in own.items():
        if path[0] in found or path[0] not in saved or form == "None":
            continue
        value = value_at(saved, path)
        present = "nothing" if value is None else _form(value)
        if saved_start is None:  # Lists, and arrays that begin empty, are there to grow.
            is_amiss = "[" in form and "[" in present and "[0" not in form
        else:
            is_amiss = saved_start.get(path) != form
        if is_amiss and present != form:
            found[path[0]] = f"{name_path(path)} is {form} here and {present} there"
    return list(found.values())


def value_at(nest: object, path: Iterable[Hashable]) -> object:
    return functools.reduce(item_of, path, nest)


def _walk(value: object, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    yield path, _form(value)
    if containers.is_container(value):
        for key, item in containers.entries(value):
            yield from _walk(item, (*path, key))


def _form(value: object) -> str:
    if isinstance(value, ForParallelTensor | ForTorchTensor):
        value = value.content
    elif isinstance(value, ForJaxArray):
        value = value.content[0]
    if isinstance(value, np.ndarray | Handle):
        array: Any = value
        return f"{array.dtype}{list(array.shape)}"
    if (kind := kind_of(value)) in ADAPTED_KINDS:
        return adapter_of(kind).describe(value)
    if records.is_storable(value):
        return f"a {type(value).__name__}"
    if containers.is_container(value):
        return f"a {'dict' if isinstance(value, dict) else 'sequence'} of {len(value)}"
    if isinstance(value, StandIn) or is_live(value):
        return "an object"
    if isinstance(value, np.generic) and value.dtype.name not in ("float64", "int64", "bool"):
        return "a scalar" if isinstance(value, str | bytes) else f"a {value.dtype.name} scalar"
    if containers.is_atom(value):
        return "None" if value is None else "a scalar"
    return "a generator" if type(value) is np.random.Generator else "an object"
