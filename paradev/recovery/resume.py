"""Choosing the checkpoint that a State resumes from, and saying where the two differ."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from paradev.checkpoints import CheckpointStore, Snapshot, digest
from paradev.recovery import forms
from paradev.recovery.flat import Flattener
from paradev.recovery.notices import KeyPath, name_fields
from paradev.recovery.state import Store
from paradev.status import FailedPreconditionError
from paradev.values.containers import item_of


def load(store: Store, checkpoints: CheckpointStore) -> Snapshot | None:
    """With every field of the State, but only such `per_rank` values as were saved."""
    if (saved := _choose(store, checkpoints)) is None:
        return None
    saved_own = {name for values in saved.per_rank.values() for name in values}
    if saved.fields.keys() - store.fields.keys() or saved_own - store.per_rank.keys():
        raise FailedPreconditionError(
            f"the checkpoint of step {saved.step} in {checkpoints.location} has "
            f"{describe(saved.fields, saved_own)}, but this State has "
            f"{describe(store.fields, store.per_rank)}. Give it the fields that it lacks, or use "
            "another checkpoint folder."
        )
    store.roster.note_resume(saved)
    if saved.seed != store.seed:
        store.notices.warn(
            "seed",
            f"the run goes on with its checkpoint's seed={saved.seed}, not this State's "
            f"seed={store.seed}. For a run with that seed, use another checkpoint folder.",
        )
    warn_of_misfits(store, forms.misfits(store.forms, saved.notes.get("forms"), saved.fields))
    notes = saved.notes or {"ties": guess_ties(store.fields, saved.fields)}
    return _with_new_fields(store, replace(saved, notes=notes), saved_own)


def warn_of_misfits(store: Store, found: list[str]) -> None:
    if found:
        store.notices.warn(
            tuple(found),
            f"the checkpoint replaces values with ones of another form: {'; '.join(found)}. If "
            "this is meant to be another run, use another checkpoint folder.",
        )


def guess_ties(initial: dict[str, Any], saved: dict[str, Any]) -> dict[KeyPath, KeyPath]:
    """Early releases saved no ties. One that the State begins with holds if both ends are equal."""

    def hash_at(path: KeyPath) -> str:
        value = saved
        for key in path:
            value = value if key in ("<bits>", "<seeds>") else item_of(value, key)
        return digest(value)

    stock = Flattener(None)
    stock.flatten(initial)
    return {path: first for path, first in stock.ties.items() if hash_at(path) == hash_at(first)}


def describe(fields: Any, per_rank: Any) -> str:
    return f"the fields {sorted(fields)}" + f" and per_rank {sorted(per_rank)}" * bool(per_rank)


def _choose(store: Store, checkpoints: CheckpointStore) -> Snapshot | None:
    """Values of different steps must not be mixed, if an earlier checkpoint can prevent it."""
    newest = checkpoints.load_latest(store.template())
    if newest is None or not store.roster.should_go_back(newest):
        return newest
    earlier = checkpoints.load_latest(store.template(), may_be_short=False)
    if earlier is None and newest.step > store.save_every:
        return newest
    store.roster.note_going_back(newest, earlier.step if earlier else 0)
    return earlier


def _with_new_fields(store: Store, saved: Snapshot, saved_own: set[str]) -> Snapshot:
    new = {name: value for name, value in store.fields.items() if name not in saved.fields}
    if names := [*new, *(name for name in store.per_rank if name not in saved_own)]:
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
