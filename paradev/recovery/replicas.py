"""Keeping the ranks' copies of the state equal: copying it, comparing it, and saving it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from paradev.checkpoints import BackgroundWriter, Encoded, Snapshot, digest, encode
from paradev.checkpoints.codec import KeyPath
from paradev.collectives.membership.agenda import Agenda, LoopOptions
from paradev.collectives.membership.messages import MessageTracker
from paradev.executor.context import Context
from paradev.recovery import resume
from paradev.recovery.blocks import dealing
from paradev.recovery.common_weights import CommonWeights
from paradev.recovery.flat import Flat, Flattener, Reviver
from paradev.recovery.notices import Notices, name_path
from paradev.recovery.objects import Notes, keeps_identity
from paradev.recovery.parts import Saver
from paradev.recovery.safe_points import SafePoints
from paradev.recovery.starts import Position, Start, Starts
from paradev.recovery.state import StateStore
from paradev.status import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    Status,
    StatusError,
    minority,
    name_ranks,
    ranks_by_value,
    status_of,
)
from paradev.values import containers
from paradev.values.records import has_state_dict


class _InitialHashes(NamedTuple):
    """The hashes of what a rank begins with, before one rank's values replace the others'."""

    values: dict[str, str]
    tensors: dict[KeyPath, str]


class _Standing(NamedTuple):
    """What each rank tells the others before a copy."""

    has_state: bool
    is_newcomer: bool
    terms: LoopOptions
    initial: _InitialHashes | None
    blocks: dealing.Terms
    position: Position
    frozen: list[str]
    """The hashes of its frozen weights."""


@dataclass(frozen=True)
class _Offer:
    """What the source of a copy sends to all."""

    step: int
    seed: int
    agenda: Agenda
    members: tuple[int, ...]
    deals: bool
    """Whether each rank's saved `per_rank` values follow."""
    fields: Encoded | None = None
    digest: str = ""


class Replicas:
    """One loop's copy of the State on one rank, as it stands to the other ranks' copies.

    It owns the checkpoint writer, and belongs to the loop's thread. `copy` and the two saves are
    collective, and give what to call if their transaction commits. `contents` is collective too.
    """

    def __init__(
        self,
        context: Context,
        store: StateStore,
        agenda: Agenda,
        points: SafePoints | None,
        is_newcomer: bool,
    ) -> None:
        self._device, self._store, self._agenda = context.device, store, agenda
        self._context, self._wrap, self._group = context, context.wrap, context.group
        self._is_newcomer = is_newcomer
        self._has_state = False
        """Whether this rank's copy has committed, and so may be a source."""
        self._writer = BackgroundWriter(store.checkpoints) if store.checkpoints else None
        self._saver = None
        if store.checkpoints and self._writer:
            self._saver = Saver(context, store, store.checkpoints, self._writer)
        self._named_savers: dict[str, Saver] = {}
        self._named_steps: dict[str, int] = {}
        """For each name, the latest step that this rank knows to have been saved under it."""
        self._starts = Starts(context, store, agenda, points, self._writer)
        self._loaded: tuple[Flat, list[Flat]] | None = None
        """The fields and `per_rank` values that a copy gave, until the next step."""
        self._has_own_values = False
        """Whether the `per_rank` values are no longer those with which the loop began."""
        self._is_half_loaded = False
        """Whether a copy that did not commit has changed torch's objects."""
        self._noted_peers: list[int] = []
        self._has_begun = False
        self._initial: _InitialHashes | None = None

    def note_members(self) -> None:
        """Warns of lost `per_rank` values. Call it before each action, so that it warns at once."""
        if self._group.peers == self._noted_peers:
            return
        store, self._noted_peers = self._store, list(self._group.peers)
        store.notices.is_first_rank = self._device.rank == 0 and not self._is_newcomer
        if store.per_rank and not store.roster.members and not self._is_newcomer:
            store.roster.members = tuple(sorted(self._group.members))
        store.roster.note_losses(self._group.members, store.step)

    def copy(self, mail: MessageTracker) -> Callable[[], None]:
        """Gives every rank the job's state, and its own run of the blocks."""
        device, store, agenda = self._device, self._store, self._agenda
        self.note_members()
        weights = CommonWeights(store.frozen if device.size > 1 else None)
        standings = self._compare_standings(weights)
        source = next((rank for rank, each in enumerate(standings) if each.has_state), 0)
        is_running = standings[source].has_state
        if device.rank == source and self._is_newcomer:  # Spares are all that is left of the job.
            store.roster.members = tuple(sorted(self._group.members)) if store.per_rank else ()
            store.notices.is_first_rank = True
        positions = [each.position for each in standings]
        start = self._starts.find(positions, source, is_running=is_running)
        if not start.origin:  # Loading a stored state may change any of them.
            weights.agree([each.frozen for each in standings])
        offer, flat = self._share_fields(start, source, weights)
        own = self._deal(start.snapshot, source) if offer.deals else start.own
        is_replaced = bool(start.origin) or not self._has_state
        values = {}
        if is_replaced and (start.origin or device.rank != source or not store.is_plain):
            values = self._revive(start, flat, own)

        def install() -> None:
            if is_replaced:
                store.install(values, offer.step, offer.seed, flat.notes)
                store.roster.members = offer.members
                vars(agenda).update(vars(offer.agenda))
                if store.loops < store.final_loops:
                    agenda.last_step = store.step
                agenda.reach(store.step)
                if start.point or (start.origin and is_running):
                    mail.go_back()
                when = "at the safe point" if start.point else "when the checkpoint was saved"
                mail.lose(flat.notes.get("unreceived", ()), when)
                self._loaded = (flat, own) if values else None
                self._has_own_values |= bool(own)
            for each in start.installs:
                each()
            if self._is_newcomer:  # The others have told of the loss that it makes up for.
                store.roster.note_losses(self._group.members, store.step)
            self._has_state, self._is_newcomer, self._is_half_loaded = True, False, False
            agenda.needs_copy = agenda.needs_deal = False
            store.reached = start.reached
            store.notices.is_first_rank = device.rank == 0
            self._starts.announce(start, is_running=is_running)

        return install

    def begin_step(self) -> None:
        self._loaded, self._has_own_values = None, True

    def _compare_standings(self, weights: CommonWeights) -> list[_Standing]:
        """Gives what each rank has, once their terms are seen to agree."""
        device, store = self._device, self._store
        if not self._has_begun:  # Once, since a try that fails may have loaded torch's objects.
            store.begin()
            if not store.has_started:
                store.forms, store.own_forms = map(resume.forms_of, (store.fields, store.per_rank))
            if device.size > 1 and not self._is_newcomer:
                self._initial = _initial_hashes(store)
            self._has_begun = True
        own = _Standing(
            self._has_state,
            self._is_newcomer,
            self._agenda.terms,
            None if self._has_state else self._initial,
            dealing.terms_of(store.blocks),
            self._starts.position(),
            weights.hashes,
        )
        standings: list[_Standing] = device.all_gather(own, parts=True, name="state")
        dealing.check_terms([each.blocks for each in standings])
        _check_terms(standings)
        hashes = {rank: found.initial for rank, found in enumerate(standings) if found.initial}
        _compare_initial(hashes, store.notices)
        return standings

    def _share_fields(
        self, start: Start, source: int, weights: CommonWeights
    ) -> tuple[_Offer, Flat]:
        """Gives the source's offer, and the fields if this rank is to take them."""
        device, store = self._device, self._store
        offer: Any = None
        flat = start.fields or Flat({}, {})
        if device.rank == source:
            offer, flat = self._offer(start, weights)
        if device.size > 1:
            received = device.broadcast(offer, source, name="state")
            offer = offer or received
        if offer.fields and device.rank != source and (start.origin or not self._has_state):
            values, notes = offer.fields.decode(store.template())
            flat = Flat(weights.put_in(values), notes)
            if digest(flat.values) != offer.digest:
                raise DataLossError(f"the state that rank {device.rank} got is not what was sent")
            if flat.values.keys() != store.fields.keys():
                raise FailedPreconditionError(
                    f"rank {source} has {resume.describe(flat.values, ())}, but the State of rank "
                    f"{device.rank} has {resume.describe(store.fields, ())}"
                )
        flat.notes["is_resumed"] = bool(start.origin)
        return offer, flat

    def _offer(self, start: Start, weights: CommonWeights) -> tuple[_Offer, Flat]:
        """Makes the source's offer, and gives the fields that it is of."""
        store, saved, is_alone = self._store, start.snapshot, self._device.size == 1
        if start.fields:
            seed, flat = start.seed, start.fields
        elif saved:
            seed, flat = saved.seed, Flat(saved.fields, cast(Notes, saved.notes))
        elif self._is_newcomer or self._is_half_loaded:
            raise DataLossError(
                "every rank that held the state was lost before a spare had it, and there is "
                "no checkpoint"
                if self._is_newcomer
                else "the stored state was lost while it was being loaded, with its last holders"
            )
        else:
            store.freeze()
            seed, flat = store.seed, Flat({}, {})
            if not (is_alone and store.is_plain):
                flat = Flattener(store.origins).flatten(store.fields)
            flat.notes.update(store.history())
        agenda = self._starts.agenda_for(start, is_running=self._has_state)
        offer = _Offer(
            start.step, seed, agenda, store.roster.members, bool(saved and saved.per_rank)
        )
        if not is_alone and not start.fields:
            fields = encode((weights.left_out(flat.values), flat.notes), "state")
            offer = replace(offer, fields=fields, digest=digest(flat.values))
        return offer, flat

    def _revive(self, start: Start, flat: Flat, own: list[Flat]) -> dict[str, object]:
        """Loads before the vote, so that a model which does not fit fails on every rank."""
        store = self._store
        if start.origin and store.per_rank and not own and self._has_own_values:
            raise DataLossError(
                f"the loop must go back to the {start.origin} of step {start.step}, which lacks "
                f"the per_rank values of member {self._device.member}, and its own are of a later "
                "step. Run the job again, so that it begins with its initial ones."
            )
        if start.origin and store.has_started:
            for reset in store.origins.resets:
                reset()
        parts = [flat, *(own or self._tied_per_rank())]
        self._is_half_loaded = bool(start.origin) and not store.is_plain
        is_fresh = bool(start.origin) or not store.has_started
        reviver = Reviver(parts, store.origins, self._wrap, is_fresh=is_fresh)
        return reviver.revive(store.fields | store.per_rank)

    def contents(self, mail: MessageTracker) -> tuple[Encoded, Encoded | None]:
        """Gives the fields and `per_rank` values for a safe point, if no rank's have drifted."""
        device, store = self._device, self._store
        store.freeze()
        flattener = Flattener(store.origins)
        flat, own = flattener.flatten(store.fields), flattener.flatten(store.per_rank)
        if self._loaded:  # A loader may not show the position that it was given until it is read.
            flat, given = self._loaded
            if given and given[0].values.keys() == own.values.keys():  # A checkpoint may lack some.
                own = given[0]
        if device.size > 1:
            self._compare(flat.values)
        self._warn_of_strays(flattener)
        tallies = device.all_gather(mail.tally(is_exact=False), parts=True, name="messages")
        notes = {**flat.notes, **store.history(), "unreceived": mail.under_way(tallies)}
        fields = encode((flat.values, notes, store.seed), "state")
        return fields, encode(tuple(own), "per_rank") if own.values else None

    def _deal(self, saved: Snapshot | None, source: int) -> list[Flat]:
        """Gives each rank its own saved `per_rank` values, if there are any."""
        device, store, hands = self._device, self._store, None
        if saved:
            hands = [
                encode((saved.per_rank.get(each, {}), saved.member_notes.get(each, {})), "per_rank")
                for each in self._group.members
            ]
        hand = device.scatter(hands, source, parts=True, name="per_rank")
        values, notes = hand.decode(store.template())
        found = resume.misfits(store.own_forms, notes.get("forms"), values)
        everyones = device.gather(found, source, parts=True, name="per_rank")
        if saved and saved.per_rank.keys() == set(self._group.members):  # Or it has been told why.
            resume.warn_of_misfits(store, next(filter(None, everyones), []))
        if not values:
            return []
        return [Flat(values, notes or Notes(ties=resume.guess_ties(store.per_rank, values)))]

    def _tied_per_rank(self) -> list[Flat]:
        """Gives this rank's present values, if they share something with the new fields."""
        store = self._store
        if not store.per_rank or (store.is_plain and not store.has_started):
            return []  # Containers and generators are filled in place.
        flattener = Flattener(store.origins)
        flattener.flatten(store.fields)
        own = flattener.flatten(store.per_rank)
        ends = [*own.notes["ties"].values(), *(at for o in own.notes["overlaps"] for at, _, _ in o)]
        return [own] if any(path[0] in store.fields for path in ends) else []

    def compare_and_save(self, *, must_be_durable: bool) -> Callable[[], None]:
        """Checks that no rank's fields have drifted, and saves them if there is a folder."""
        self._compare_and_save(self._saver, must_be_durable)

        def commit() -> None:
            self._agenda.saved_step = self._store.step
            if must_be_durable:
                self._agenda.durable_step = self._store.step

        return commit

    def save_by_name(self, name: str) -> Callable[[], None]:
        """As `compare_and_save`, but durably, and in place of the last save of that name."""
        device, store, step = self._device, self._store, self._store.step
        assert store.checkpoints
        assert self._writer
        if name not in self._named_savers:
            checkpoints = store.checkpoints.named(name)
            self._named_savers[name] = Saver(self._context, store, checkpoints, self._writer)
        if not device.broadcast(device.rank == 0 and self._has_better_save(name), name="save"):
            self._compare_and_save(self._named_savers[name], must_be_durable=True)

        def note_durable() -> None:
            self._named_steps[name] = max(step, self._named_steps.get(name, 0))

        def commit() -> None:
            note_durable()
            self._agenda.named_saves -= {(step, name)}

        if device.rank == 0:  # It knows already, even if the vote fails.
            note_durable()
        return commit

    def _has_better_save(self, name: str) -> bool:
        """Says if a replay or a retry would undo a later save, or drop a lost rank's values."""
        store = self._store
        if self._named_steps.get(name) == store.step and store.roster.short_of(self._group.members):
            return True
        if store.step >= store.reached:
            return False
        saved_step = self._named_savers[name].checkpoints.newest_step() or 0
        return store.step < saved_step <= store.reached

    def _compare_and_save(self, saver: Saver | None, must_be_durable: bool) -> None:
        store = self._store
        self.note_members()
        store.freeze()
        store.look_for_writes()
        if self._device.size > 1 or saver:
            # What a save in the background is given must outlast the next step.
            keeps = bool(saver) and self._device.rank == 0 and not must_be_durable
            copies_arrays = keeps and store.copies_arrays
            flattener = Flattener(store.origins, copies=keeps, copies_arrays=copies_arrays)
            flat = flattener.flatten(store.fields)
            if self._device.size > 1:
                self._compare(flat.values)
            if saver:
                snapshot = self._snapshot(flat, flattener.flatten(store.per_rank))
                saver.save(snapshot, must_be_durable=must_be_durable)
            self._warn_of_strays(flattener)

    def _snapshot(self, flat: Flat, own: Flat) -> Snapshot | None:
        """Gives rank 0 all that is to be saved but the blocks. It is collective."""
        device, store, agenda, parts = self._device, self._store, self._agenda, None
        if own.values:
            notes = own.notes | Notes(forms=store.own_forms)
            member = device.member
            parts = encode(own.values, "per_rank", member), encode(notes, "member_notes", member)
        gathered = device.gather(parts, parts=True, name="checkpoint")
        if device.rank != 0:
            return None
        held = [pair for pair in zip(self._group.members, gathered, strict=True) if pair[1]]
        run = {
            "ended": agenda.is_over and not agenda.is_terminating,
            "unreceived": [*agenda.unreceived, *agenda.lost_mail],
        }
        return Snapshot(
            store.step,
            store.seed,
            flat.values,
            per_rank={member: values for member, (values, _) in held},
            notes={**flat.notes, **store.history(), **run},
            member_notes={member: notes for member, (_, notes) in held},
            short_of=store.roster.short_of(self._group.members),
        )

    def _warn_of_strays(self, flattener: Flattener) -> None:
        origins = self._store.origins
        for path, live in flattener.objects.items():
            is_placed = origins.path_of(live) or type(origins.objects.get(path)) is type(live)
            if not is_placed and has_state_dict(live):
                self._store.notices.warn(
                    "stray",
                    f"{name_path(path)} is a {type(live).__name__} that a step made, so a spare or "
                    "a resume will have none to load it into, and will fail. Give State(...) one "
                    "in that place.",
                )

    def _compare(self, fields: dict[str, object]) -> None:
        store = self._store
        own = {name: digest(value) for name, value in fields.items()}
        hashes = self._device.all_gather(own, parts=True, name="state hash")
        if odd := minority({rank: frozenset(each.items()) for rank, each in enumerate(hashes)}):
            usual = next(each for rank, each in enumerate(hashes) if rank not in odd)
            names = [name for name in usual if any(hashes[r][name] != usual[name] for r in odd)]
            raise DataLossError(
                f"after {store.step} steps, {', '.join(f'state.{name}' for name in names)} on "
                f"{name_ranks(odd)} differs from the copy on rank {hashes.index(usual)}. Compute "
                "fields only from values that all ranks share, or make them per_rank.",
                odd,
            )

    def write_error(self) -> Status | None:
        error = self._writer and self._writer.take_error()
        return status_of(error) if error else None

    def close(self, *, is_quiet: bool) -> None:
        """Lets a save in the background finish."""
        try:
            if self._writer:
                self._writer.close()
        except StatusError:
            if not is_quiet:
                raise


def _check_terms(standings: list[_Standing]) -> None:
    """Refuses unequal arguments, but not a newcomer's: it worked those out as a device of one."""
    terms = {rank: each.terms for rank, each in enumerate(standings) if not each.is_newcomer}
    if odd := minority(terms):
        lines = [f"  {name_ranks(ranks)}  {each}" for each, ranks in ranks_by_value(terms).items()]
        heading = "steps: ranks disagree on the arguments of steps or State"
        raise InvalidArgumentError("\n".join([heading, *lines]), odd)


def _initial_hashes(store: StateStore) -> _InitialHashes:
    flattener = Flattener(store.origins)
    values = {
        f"state.{name}": digest(flattener.plain(_without_models(value), (name,)))
        for name, value in store.fields.items()
    }
    tensors = {path: digest(component) for path, component in flattener.handles.items()}
    return _InitialHashes(values | {"the seed": str(store.seed)}, tensors)


def _compare_initial(hashes: dict[int, _InitialHashes], notices: Notices) -> None:
    """Warns of fields that ranks begin with unequally, and refuses such a ParallelTensor."""
    if not hashes:
        return
    first, usual = next(iter(hashes.items()))
    for path, expected in usual.tensors.items():
        if odd := [r for r, each in hashes.items() if each.tensors.get(path, expected) != expected]:
            raise InvalidArgumentError(
                f"{name_path(path)} is a ParallelTensor whose component on {name_ranks(odd)} "
                f"differs from that on rank {first}, but fields are the same on every rank. Put it "
                "in per_rank, or leave it out of the State if no step changes it.",
                odd,
            )
    names = [
        name
        for name, expected in usual.values.items()
        if any(each.values.get(name, expected) != expected for each in hashes.values())
    ]
    if names:
        notices.warn(
            "unequal",
            f"the ranks began with different values of {', '.join(names)}, and all go on with the "
            f"same: rank {first}'s, or a checkpoint's. What is each rank's own part belongs in "
            "per_rank. Random initial values do no harm, and one seed on all ranks ends this "
            "warning.",
        )


def _without_models(value: object) -> object:
    """Leaves out torch's modules and generators, which begin at random by default."""
    if containers.is_container(value):
        return containers.mapped(value, lambda _, item: _without_models(item))
    return None if keeps_identity(value) else value
