"""Safe points: copies of a State, at a committed step, in memory that outlives the ranks.

`protocol` has the rules, `shelf` a rank's file in its host's vault, and `pieces` the way between
ranks. Each host holds the fields. A block or a member's `per_rank` values are held on their own
host and on one other.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from paradev.checkpoints import Encoded
from paradev.collectives import probes
from paradev.collectives.membership.agenda import Agenda, Stamp
from paradev.executor.context import Context
from paradev.process.ids import Rank
from paradev.process.vault import Vault
from paradev.recovery.blocks.field import BlockField, Values, fingerprint
from paradev.recovery.blocks.keys import Key, name_keys
from paradev.recovery.safe_points import pieces, protocol
from paradev.recovery.safe_points.loops import LoopFiles
from paradev.recovery.safe_points.pieces import Packed
from paradev.recovery.safe_points.protocol import FIELDS, Candidate, Piece, Point
from paradev.recovery.state import StateStore
from paradev.status import ResourceExhaustedError, StatusError
from paradev.transport.topology import Topology

T = TypeVar("T")


class SafePoints:
    """One loop's safe points on one rank. It belongs to the loop's thread.

    `take`, `find`, `fetch` and `recover` are collective.
    """

    def __init__(self, context: Context, store: StateStore, agenda: Agenda, vault: Vault) -> None:
        self._context, self._store, self._agenda = context, store, agenda
        self._group, self._clock = context.group, context.group.hub.clock
        self.vault, self.files = vault, LoopFiles(context, store, vault)
        self.progress = vault.progress(self.files.loop)
        self._hashes: dict[Piece, str] = {}
        """Those of this rank's blocks in the last safe point that it took."""
        self._placement: object = None
        """The stamp of that one, and the ranks that took it."""
        self._cost: float | None = None
        """The seconds that it took, less those of writes to memory that was never used before."""
        self._waiting_since = self._step_ended = 0.0

    def join(self, loop: str) -> None:
        """Takes the name that the ranks go by. Each may have begun with a seed of its own."""
        if loop != self.files.loop:
            self.files.loop, self.progress = loop, self.vault.progress(loop)

    def is_due(self) -> bool:
        """Says whether this rank would take one after the step that is ending. Ask once a step."""
        if self._agenda.terms.safe_every != "auto":
            return False
        if self._cost is None:  # A spare has yet to time one, and may outlive all who have.
            return True
        before, self._step_ended = self._step_ended, self._clock.monotonic()
        waited = self._step_ended - self._waiting_since
        return protocol.is_due(self._cost, waited, self._step_ended - before)

    def wait_anew(self) -> None:
        self._waiting_since = self._step_ended = self._clock.monotonic()

    def take(self, contents: Callable[[], tuple[Encoded, Encoded | None]]) -> Callable[[], None]:
        """Writes a safe point, and gives what makes it count once all ranks have agreed.

        `contents` is collective, and gives the fields and this rank's `per_rank` values.
        """
        group, store, agenda = self._group, self._store, self._agenda
        began, hosts, peers = self._clock.monotonic(), self._hosts(), list(group.peers)
        probes.reach(probes.Point.SAFE_POINT, group.calls)
        point = Point(
            Stamp(self.vault.launch, group.ledger.epoch, self._context.membership.serial),
            self.files.loop,
            store.step,
            agenda.is_over,
            store.roster.short_of(group.members),
        )
        fields, per_rank = contents()
        is_alike = self._placement == (agenda.safe_point, peers)
        own, hashes = self._packed_blocks(self._hashes if is_alike else {})
        if per_rank:
            own[protocol.per_rank_of(self._context.device.member)] = pieces.pack(per_rank)
        members = group.members
        neighbours = [members[rank] for rank in hosts.hosts[hosts.host_of(group.rank)]]
        is_first = neighbours[0] == members[group.rank]
        first_use = 0.0

        def write(action: Callable[[T], None], content: T) -> None:
            # New memory is many times slower, but a loop pays for it once, however few it takes.
            nonlocal first_use
            start, most_bytes = self._clock.monotonic(), shelf.most_bytes
            action(content)
            if shelf.most_bytes > most_bytes:
                first_use += self._clock.monotonic() - start

        with self._reporting_shortage():
            shelf = self.files.own()
            shelf.clear(agenda.safe_point)
            shared = {FIELDS: pieces.pack(fields)} if is_first else {}
            for fragment in pieces.fragments(own | shared):
                write(shelf.put, fragment)
            probes.reach(probes.Point.SAFE_POINT_MIDWAY, group.calls)
            if partners := protocol.partners(hosts):
                for fragment in pieces.swap(self._context, {partners[group.rank]: own}):
                    write(shelf.put, fragment)
            outdated = self.files.others_than(neighbours) if is_first and not is_alike else []
            write(shelf.fill, point)

        def commit() -> None:
            agenda.note_safe_point(point.stamp, frozenset(group.machines))
            self._hashes, self._placement = hashes, (point.stamp, peers)
            shelf.count()
            self.files.remove_outdated(outdated, len(neighbours))
            self.wait_anew()
            self._cost = self._waiting_since - began - first_use

        return commit

    def _packed_blocks(
        self, held: Mapping[Piece, str]
    ) -> tuple[dict[Piece, Packed], dict[Piece, str]]:
        packed: dict[Piece, Packed] = {}
        hashes: dict[Piece, str] = {}
        for field in changing_fields(self._store):
            for key in field.values:
                piece, encoded = (field.name, key), field.pack(key)
                hashes[piece] = fingerprint(encoded)
                is_held = held.get(piece) == hashes[piece]
                packed[piece] = pieces.UNCHANGED if is_held else pieces.pack(encoded)
        return packed, hashes

    @contextlib.contextmanager
    def _reporting_shortage(self) -> Iterator[None]:
        try:
            yield
        except StatusError:  # A deadline's is an OSError too.
            raise
        except (OSError, MemoryError) as error:
            with contextlib.suppress(OSError, MemoryError):
                self.files.own().trim(self._agenda.safe_point)
            group = self._group
            raise ResourceExhaustedError(
                f"rank {group.rank} on {group.hub.peers[group.hub.own].host} has too little memory "
                f"for the safe point after {self._store.step} steps ({error!r}). "
                "Safe points hold two copies of a rank's part of the state, and four on several "
                "hosts. What was stored is unharmed. Use more hosts, or give the State "
                "safe_every=0 and a checkpoint.",
                [group.rank],
            ) from error

    def find(self) -> Candidate | None:
        """Gives the safe point to go on from, if any is left on these ranks' hosts."""
        hosts, rank = self._hosts(), self._group.rank
        own = self.files.sightings() if any(ranks[0] == rank for ranks in hosts.hosts) else []
        sightings = self._context.device.all_gather(own, parts=True, name="safe points")
        blocks = [(f.name, key) for f in changing_fields(self._store) for key in f.keys.all]
        return protocol.choose(hosts, sightings, self.files.loop, [FIELDS, *blocks])

    def fetch(
        self, found: Candidate, wanted: Callable[[Rank], Sequence[Piece]]
    ) -> Iterator[tuple[Piece, Encoded]]:
        """Yields the pieces that are `wanted` by this rank. All ranks run it to its end."""
        rank, is_local = self._group.rank, True
        orders: defaultdict[Rank, list[Piece]] = defaultdict(list)
        for receiver in range(self._group.size):
            for piece in wanted(receiver):
                sender = protocol.sender_of(found.holders[piece], receiver)
                is_local &= sender == receiver
                if sender == rank:
                    orders[receiver].append(piece)
        with contextlib.ExitStack() as stack:
            held: dict[Piece, Packed] = {}
            for name in {found.holders[p][rank] for p in itertools.chain(*orders.values())}:
                shelf = stack.enter_context(self.files.reading(name))
                held |= shelf.pieces(found.point.stamp)
            for piece in orders.pop(rank, ()):
                first, *rest = held[piece].chunks()
                yield piece, pieces.unpack(np.concatenate([first, *rest]) if rest else first)
            if not is_local:
                outgoing = {to: {p: held[p] for p in order} for to, order in orders.items()}
                for piece, data in pieces.assembled(pieces.swap(self._context, outgoing)):
                    yield piece, pieces.unpack(data)

    def fetch_blocks(self, found: Candidate, field: BlockField) -> Iterator[tuple[Key, Encoded]]:
        """Yields this rank's run of a field."""

        def wanted(rank: Rank) -> list[Piece]:
            return [(field.name, key) for key in field.keys.of_rank(rank, self._group.size)]

        return ((key, block) for (_, key), block in self.fetch(found, wanted))

    def recover(self, field: BlockField, lost: list[Key]) -> Values:
        """Gives this rank's run as the loop left it, when the `lost` blocks went after its end.

        If the survivors have changed blocks since then, the lost ones may have changed too.
        """
        context, store = self._context, self._store
        is_as_left = field.context is context and all(
            self._hashes.get((field.name, key)) == fingerprint(field.pack(key))
            for key in field.values
        )
        are_as_left = context.device.all_gather(is_as_left, parts=True, name="blocks")
        found = self.find() if all(are_as_left) else None
        if not found or found.missing or found.point.step != store.step:
            raise field.loss_error(lost)
        store.notices.warn(
            ("recovered", field.name, store.step),
            f"the blocks {name_keys(lost)} of state.{field.name} were lost outside a step, and are "
            f"back as the loop left them after {store.step} steps, without any later change.",
        )
        values: Values = {}
        for key, block in self.fetch_blocks(found, field):
            self._hashes[field.name, key] = fingerprint(block)
            values |= field.unpack(context, [(key, block)])
        return values

    def close(self, *, has_finished: bool) -> None:
        """Ends the loop. Only one that has finished is sure which safe point is its last."""
        self.files.close(self._agenda.safe_point if has_finished else None)
        if has_finished and self._agenda.safe_point:
            for field in changing_fields(self._store):
                field.recover = functools.partial(self.recover, field)

    def _hosts(self) -> Topology:
        return Topology(self._group.machines)


def changing_fields(store: StateStore) -> list[BlockField]:
    return [field for field in store.blocks.values() if not field.is_constant]
