"""Saving and loading a State with blocks. Each rank writes and reads only its own.

One rank chooses the checkpoint and keeps the manifest, as it does for a State without blocks. The
ranks talk only here, on the loop's thread: their writers never wait for each other.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from paradev.checkpoints import BackgroundWriter, CheckpointStore, Snapshot
from paradev.checkpoints.codec import NewerFormatError
from paradev.checkpoints.file_format import DamagedFileError, encode_snapshot
from paradev.checkpoints.parts import BlockId, Closing, MissingPartError
from paradev.checkpoints.records import Record
from paradev.checkpoints.store import refusal
from paradev.checkpoints.tables import FieldTable, Place, SaveId, Table
from paradev.executor.context import Context
from paradev.recovery import resume
from paradev.recovery.blocks.field import Values
from paradev.recovery.state import StateStore
from paradev.status import FailedPreconditionError, name_ranks


class Loaded(NamedTuple):
    """A checkpoint, as far as it concerns one rank."""

    step: int
    snapshot: Snapshot | None
    """All but the blocks, on the source alone."""
    blocks: dict[str, Values]
    """This rank's run of each field that was saved. The others are for `make` to give."""


@dataclass(frozen=True)
class _Choice:
    step: int
    name: str
    table: Table


@dataclass(frozen=True)
class _Claim:
    save: SaveId
    last: Table


@dataclass(frozen=True)
class _Fault:
    """Why a rank could not read its blocks."""

    text: str
    unseen: str | None = None
    """The part that it did not find."""


def load(
    context: Context, store: StateStore, source: int = 0, newer_than: int = -1
) -> Loaded | None:
    """Reads the newest whole checkpoint, if it is after that step. It is collective.

    It changes no value in the State.
    """
    device, checkpoints = context.device, store.checkpoints
    if checkpoints is None:
        return None
    checkpoints.rejected.clear()
    while True:
        snapshot = choice = None
        if device.rank == source:
            snapshot = resume.load(store, checkpoints, newer_than)
        if snapshot:
            choice = _Choice(snapshot.step, checkpoints.loaded, snapshot.blocks or Table({}, {}))
        choice = device.broadcast(choice, source, name="manifest")
        if choice is None:
            if store.blocks and not store.has_started and newer_than < 0 and device.size > 1:
                # The first save, which would also find an unshared folder, may be hours away.
                claim = _claim(context, checkpoints, 0)
                if device.rank == 0:
                    checkpoints.parts.withdraw(claim.save)
            return None
        blocks: dict[str, Values] = {}
        fault = _read(context, store, checkpoints, choice, blocks)
        everyones = device.all_gather(fault, parts=True, name="parts")
        if not (faults := {rank: each for rank, each in enumerate(everyones) if each}):
            return Loaded(choice.step, snapshot, blocks)
        blocks.clear()
        if device.rank == source:
            # If it is gone here too, another job has pruned it.
            if blind := [r for r, at in faults.items() if at.unseen and checkpoints.has(at.unseen)]:
                raise _unshared(checkpoints, blind, source)
            checkpoints.rejected[choice.name] = next(iter(faults.values())).text


def _read(
    context: Context,
    store: StateStore,
    checkpoints: CheckpointStore,
    choice: _Choice,
    blocks: dict[str, Values],
) -> _Fault | None:
    """Adds this rank's runs to `blocks`."""
    group = context.group
    try:
        for name, saved in choice.table.fields.items():
            if not saved.is_constant:
                field = store.blocks[name]
                keys = field.keys.of_rank(group.rank, group.size)
                places = {key: place for key in keys if (place := saved.places[key])}
                blocks[name] = field.unpack(context, checkpoints.parts.read(name, places))
    except MissingPartError as error:
        return _Fault(f"its part {error} is missing", unseen=str(error))
    except DamagedFileError as error:
        return _Fault(str(error))
    except NewerFormatError as error:
        raise refusal(f"{checkpoints.location}/{choice.name}", error) from None
    return None


class Saver:
    """One loop's saves into one folder. It belongs to the loop's thread."""

    def __init__(
        self,
        context: Context,
        store: StateStore,
        checkpoints: CheckpointStore,
        writer: BackgroundWriter,
    ) -> None:
        self._context, self._store = context, store
        self.checkpoints, self._writer = checkpoints, writer
        self._last: Closing | None = None

    def save(self, snapshot: Snapshot | None, *, must_be_durable: bool) -> None:
        """Starts to write this rank's blocks, and on rank 0 `snapshot`. It is collective."""
        if self._store.blocks:
            self._save_with_blocks(snapshot, must_be_durable)
        elif snapshot:
            self._writer.submit(snapshot, into=self.checkpoints)
            if must_be_durable:
                self._writer.wait()

    def _save_with_blocks(self, snapshot: Snapshot | None, must_be_durable: bool) -> None:
        device, store, checkpoints = self._context.device, self._store, self.checkpoints
        self._writer.wait()
        records = {
            (name, key): Record(field.pack(key), f"state.{name}[{key!r}]")
            for name, field in store.blocks.items()
            if not field.is_constant
            for key in field.values
        }
        device.barrier(name="parts")  # From here on, no rank's last save is running.
        if snapshot and self._last:  # The rank that should have published it may have been lost.
            checkpoints.parts.publish(self._last)
        claim = _claim(self._context, checkpoints, store.step)
        share = checkpoints.parts.arrange(records, claim.last, claim.save, device.rank, device.size)
        for (name, key), place in share.places.items():
            if place.part in share.new_parts and not must_be_durable:
                records[name, key].outlast_steps(store.blocks[name].journal.copies_arrays)
        everyones = device.gather(share.places, parts=True, name="parts")
        draft = closing = None
        if snapshot:
            table = self._table(everyones, claim.last)
            draft = encode_snapshot(replace(snapshot, blocks=table))
            closing = checkpoints.plan(claim.save, draft, table)
        closing = self._last = device.broadcast(closing, name="manifest")
        write = functools.partial(checkpoints.parts.write, share, draft, closing)
        self._writer.start(store.step, write)
        if must_be_durable:
            self._writer.wait()
            device.barrier(name="parts")
            if snapshot:
                checkpoints.parts.confirm(closing)

    def _table(self, everyones: list[dict[BlockId, Place]], last: Table) -> Table:
        places = {block: place for each in everyones for block, place in each.items()}
        fields = {}
        for name, field in self._store.blocks.items():
            found = {key: places.get((name, key)) for key in field.keys.all}
            if not field.is_constant and (lost := [key for key in found if not found[key]]):
                raise field.loss_error(lost)
            fields[name] = FieldTable(found, bool(field.keys.grid), field.is_constant)
        return Table.over(fields, last)


def _claim(context: Context, checkpoints: CheckpointStore, step: int) -> _Claim:
    """Has rank 0 begin a save, and makes sure that every rank sees that. It is collective."""
    device = context.device
    own = None if device.rank else _Claim(*checkpoints.claim(step))
    claim: _Claim = device.broadcast(own, name="claim")
    everyones = device.all_gather(checkpoints.parts.sees(claim.save), parts=True, name="claim")
    if blind := [rank for rank, sees in enumerate(everyones) if not sees]:
        if own:
            checkpoints.parts.withdraw(own.save)
        raise _unshared(checkpoints, blind, 0)
    return claim


def _unshared(checkpoints: CheckpointStore, blind: list[int], seer: int) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{name_ranks(blind)} cannot see the files that rank {seer} has in {checkpoints.location}. "
        "Each rank writes and reads its own blocks, so all must share the checkpoint folder. Use "
        "one path on a shared filesystem, or a URL such as s3://bucket/run.",
        blind,
    )
