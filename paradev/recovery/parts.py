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
    """One loop's saves of a State with blocks. It belongs to the loop's thread."""

    def __init__(
        self,
        context: Context,
        store: StateStore,
        checkpoints: CheckpointStore,
        writer: BackgroundWriter,
    ) -> None:
        self._device, self._store = context.device, store
        self._checkpoints, self._writer = checkpoints, writer
        self._last: Closing | None = None

    def save(self, snapshot: Snapshot | None, *, must_be_durable: bool) -> None:
        """Starts to write this rank's blocks, and on rank 0 `snapshot`. It is collective."""
        device, store, checkpoints = self._device, self._store, self._checkpoints
        self._writer.wait()
        records = {
            (name, key): Record(field.pack(key, must_last=True), f"state.{name}[{key!r}]")
            for name, field in store.blocks.items()
            if not field.is_constant
            for key in field.values
        }
        device.barrier(name="parts")  # From here on, no rank's last save is running.
        claim = device.broadcast(self._claim() if snapshot else None, name="claim")
        share = checkpoints.parts.arrange(records, claim.last, claim.save, device.rank, device.size)
        own = share.places if checkpoints.parts.sees(claim.save) else None
        everyones = device.gather(own, parts=True, name="parts")
        draft = closing = None
        if snapshot:
            if blind := [rank for rank, places in enumerate(everyones) if places is None]:
                checkpoints.parts.withdraw(claim.save)
                raise _unshared(checkpoints, blind, 0)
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

    def _claim(self) -> _Claim:
        if self._last:  # The rank that should have published it may have been lost.
            self._checkpoints.parts.publish(self._last)
        return _Claim(*self._checkpoints.claim(self._store.step))

    def _table(self, everyones: list[dict[BlockId, Place]], last: Table) -> Table:
        places = {block: place for each in everyones for block, place in each.items()}
        fields = {}
        for name, field in self._store.blocks.items():
            found = {key: places.get((name, key)) for key in field.keys.all}
            if not field.is_constant and (lost := [key for key in found if not found[key]]):
                raise field.loss_error(lost)
            fields[name] = FieldTable(found, bool(field.keys.grid), field.is_constant)
        return Table.over(fields, last)


def _unshared(checkpoints: CheckpointStore, blind: list[int], seer: int) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{name_ranks(blind)} cannot see the files that rank {seer} has in {checkpoints.location}. "
        "Each rank writes and reads its own blocks, so all must share the checkpoint folder. Use "
        "one path on a shared filesystem, or a URL such as s3://bucket/run.",
        blind,
    )
