"""Where a loop gets its state, when it begins and whenever its ranks have changed.

Ranks that hold all of a running loop's state just deal the blocks again. Otherwise it comes from
the newer of a safe point and a checkpoint. Only a run that has lost no step begins afresh.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from paradev.checkpoints import BackgroundWriter, Snapshot
from paradev.collectives import probes
from paradev.collectives.membership.agenda import Agenda, Stamp
from paradev.diagnostics import tracing
from paradev.executor.context import Context
from paradev.process.ids import Rank
from paradev.recovery import parts
from paradev.recovery.blocks import dealing
from paradev.recovery.blocks.field import Values
from paradev.recovery.blocks.keys import Key
from paradev.recovery.flat import Flat
from paradev.recovery.safe_points import SafePoints, changing_fields
from paradev.recovery.safe_points.protocol import FIELDS, Candidate, Piece, Point, per_rank_of
from paradev.recovery.state import StateStore
from paradev.status import DataLossError

SAFE_POINT, CHECKPOINT = "safe point", "checkpoint"


class Position(NamedTuple):
    """What one rank has and knows, which it tells the others."""

    loop: str
    step: int
    reached: int
    """The most steps that this loop has committed, in any launch."""
    floor: int
    """-1 in a State's first loop. In a later one, the step up to which checkpoints are not its."""
    runs: dict[str, range]
    """The places of the changing blocks that it holds."""
    safe_point: Stamp | None
    has_safe_points: bool


@dataclass
class Start:
    """The state to go on from, as far as it concerns one rank."""

    origin: str | None = None
    """`SAFE_POINT`, `CHECKPOINT`, or None for the values that the ranks have."""
    step: int = 0
    reached: int = 0
    snapshot: Snapshot | None = None
    """A checkpoint, on the source alone."""
    point: Point | None = None
    seed: int = 0
    fields: Flat | None = None
    own: list[Flat] = field(default_factory=list)
    """These four are a safe point's. The last has this rank's `per_rank` values, if it had any."""
    blocks: dict[str, Values] = field(default_factory=dict)
    installs: list[Callable[[], None]] = field(default_factory=list)
    """What makes the blocks this rank's, after the commit."""


class Starts:
    """Finds one loop's state. It belongs to the loop's thread, and only `find` is collective."""

    def __init__(
        self,
        context: Context,
        store: StateStore,
        agenda: Agenda,
        points: SafePoints | None,
        writer: BackgroundWriter | None,
    ) -> None:
        self._context, self._store, self._agenda = context, store, agenda
        self._points, self._writer = points, writer
        self._floor = store.step if store.has_started else -1

    def position(self) -> Position:
        store, points, runs = self._store, self._points, {}
        for each in changing_fields(store):
            first = each.keys.places[next(iter(each.values))] if each.values else 0
            runs[each.name] = range(first, first + len(each.values))
        return Position(
            points.files.loop if points else "",
            store.step,
            max(store.step, points.progress.reached if points else store.reached),
            self._floor,
            runs,
            self._agenda.safe_point,
            bool(self._agenda.terms.safe_every),
        )

    def find(self, positions: Sequence[Position], source: Rank, *, is_running: bool) -> Start:
        """Gives the state, with every block dealt. It `is_running` if a rank holds the loop's."""
        context, store, points, lead = self._context, self._store, self._points, positions[source]
        if points:
            points.join(lead.loop)
        is_relaunch = bool(points and points.vault.launch) and not is_running
        is_recovery = bool(store.blocks) if is_running else is_relaunch and lead.has_safe_points
        reached = max(each.reached for each in positions if each.loop == lead.loop)
        if not is_recovery:
            return self._dealt(self._choose(positions, source, reached, is_running))
        with (span := tracing.redistribution(lead.step)):
            probes.reach(probes.Point.REDISTRIBUTION, context.group.calls)
            start = self._choose(positions, source, reached, is_running)
            span.set_number(start.step)
            probes.reach(probes.Point.REDISTRIBUTION_MIDWAY, context.group.calls)
            return self._dealt(start)

    def agenda_for(self, start: Start, *, is_running: bool) -> Agenda:
        """Gives the source's agenda as it is to be, once the loop goes on from `start`."""
        agenda, checkpoints = replace(self._agenda), self._store.checkpoints
        if not is_running:
            agenda.saved_step = agenda.durable_step = start.step
            if start.point and checkpoints:
                agenda.durable_step = min(start.step, checkpoints.newest_step() or 0)
        if start.origin:
            agenda.go_on_from(start.step, start.point.stamp if start.point else None)
        if start.point and start.point.is_last:
            agenda.last_step = start.step
        return agenda

    def announce(self, start: Start, *, is_running: bool) -> None:
        """Tells the trace, and the supervisor or the log, of a start that has committed."""
        points, terms, replays = self._points, self._agenda.terms, start.reached - start.step
        if start.origin:
            tracing.resumed(start.step, f"a {start.origin}", replays)
        if points:
            points.progress.note(start.reached)
            points.wait_anew()
        if self._context.group.rank != 0:
            return
        if is_running and start.origin:
            logging.getLogger("paradev").warning(
                "paradev: blocks were lost, so the loop goes back to the %s of step %d, and "
                "replays %d step%s",
                *(start.origin, start.step, replays, "s" * (replays != 1)),
            )
        elif points and not is_running:
            facts = start.origin, start.step, start.reached
            has_safe_points = bool(terms.safe_every)
            points.vault.tell_start(
                *facts, min_ranks=terms.min_ranks, has_safe_points=has_safe_points
            )

    def _choose(
        self, positions: Sequence[Position], source: Rank, reached: int, is_running: bool
    ) -> Start:
        store, points, lead = self._store, self._points, positions[source]
        holes = self._holes(positions)
        if is_running and not holes:
            return Start(None, lead.step, reached)
        found = None
        may_be_held = points and (lead.has_safe_points or points.vault.is_elastic)
        if points and may_be_held and (is_running or reached > lead.step or points.vault.launch):
            found = points.find()
        whole = found if found and not found.missing else None
        latest = lead.safe_point if lead.has_safe_points else None  # A resize's may be long past.
        if whole and (whole.point.is_last or whole.point.stamp == latest):
            return self._from_point(whole, reached, is_running)

        has_stepped = reached > max(lead.floor, 0)
        if lead.floor < 0 or (has_stepped and (is_running or may_be_held)):
            # A run with all its members prefers a checkpoint that has the values of all.
            is_short = whole and store.roster.would_lack(whole.point.short_of)
            newer_than = whole.point.step if whole and not is_short else lead.floor
            if start := self._from_checkpoint(source, newer_than, reached, is_running):
                return start
        if whole:
            return self._from_point(whole, reached, is_running)

        lost = _by_field(found.missing) if found else holes
        start = Start(None, lead.step, reached)
        if is_running and lead.step > max(lead.floor, 0):
            raise self._loss_error(lost or holes, lead)
        if not is_running and has_stepped and lead.has_safe_points and changing_fields(store):
            assert points
            if not points.files.is_forgotten:
                raise self._loss_error(lost or self._holes([]), lead)
        if lead.floor < 0:  # No step has changed what `make` gave.
            start.blocks = {name: dealing.made(self._context, store.blocks[name]) for name in holes}
        return start

    def _holes(self, positions: Sequence[Position]) -> dict[str, list[Key]]:
        """Gives the changing blocks that no rank holds."""
        holes = {}
        for each in changing_fields(self._store):
            held = set(itertools.chain.from_iterable(p.runs[each.name] for p in positions))
            if keys := [key for place, key in enumerate(each.keys.all) if place not in held]:
                holes[each.name] = keys
        return holes

    def _from_point(self, found: Candidate, reached: int, is_running: bool) -> Start:
        store, points, point = self._store, self._points, found.point
        assert points
        members, holders = self._context.group.members, found.holders

        def wanted(rank: Rank) -> list[Piece]:
            return [piece for piece in (FIELDS, per_rank_of(members[rank])) if piece in holders]

        self._drop_blocks()
        template = store.template()
        got = {piece: each.decode(template) for piece, each in points.fetch(found, wanted)}
        values, notes, seed = got.pop(FIELDS)
        own = [Flat(*each) for each in got.values()]
        if store.per_rank and not is_running:
            held = [key for name, key in holders if not name and isinstance(key, int)]
            store.roster.note_resume(SAFE_POINT, point.step, store.per_rank, held, point.short_of)
        blocks = {
            each.name: each.unpack(self._context, points.fetch_blocks(found, each))
            for each in changing_fields(store)
        }
        flat = Flat(values, notes)
        return Start(
            SAFE_POINT, point.step, max(reached, point.step), None, point, seed, flat, own, blocks
        )

    def _from_checkpoint(
        self, source: Rank, newer_than: int, reached: int, is_running: bool
    ) -> Start | None:
        if is_running and self._writer:
            self._writer.wait()
            self._context.device.barrier(name="parts")  # The last save counts now, or never will.
        if not (loaded := parts.load(self._context, self._store, source, newer_than)):
            return None
        return Start(
            CHECKPOINT,
            loaded.step,
            max(reached, loaded.step),
            loaded.snapshot,
            blocks=loaded.blocks,
        )

    def _drop_blocks(self) -> None:
        """Frees the blocks of a later step, so that a rank does not hold those of two."""
        for each in changing_fields(self._store):
            each.drop()

    def _dealt(self, start: Start) -> Start:
        for name, each in self._store.blocks.items():
            if name in start.blocks:
                values = start.blocks.pop(name)
            elif each.is_constant or start.origin:
                values = dealing.made(self._context, each)
            else:
                values = dealing.moved(self._context, each)
            start.installs.append(each.prepare(self._context, values))
        return start

    def _loss_error(self, lost: dict[str, list[Key]], lead: Position) -> DataLossError:
        store = self._store
        errors = [store.blocks[name].loss_error(keys).message for name, keys in lost.items()]
        if not self._points:
            remedy = "Safe points need `paradev run`."
        elif not lead.has_safe_points:
            remedy = "With safe_every=0, only a checkpoint holds a lost rank's blocks."
        else:
            remedy = "A safe point survives one lost host at a time, and a checkpoint any number."
        return DataLossError(f"{'; '.join(errors)}. No checkpoint has them. {remedy}")


def _by_field(pieces: list[Piece]) -> dict[str, list[Key]]:
    blocks = (piece for piece in pieces if piece != FIELDS)
    groups = itertools.groupby(blocks, key=lambda piece: piece[0])
    return {name: [key for _, key in group] for name, group in groups}
