"""Keeping the ranks' copies of the state equal: copying it, comparing it, and saving it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from paradev.context import Context
from paradev.recovery.agenda import Agenda, Terms
from paradev.recovery.checkpoints import BackgroundWriter, Snapshot, digest
from paradev.recovery.foreign import to_plain
from paradev.recovery.state import Store
from paradev.status import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    Status,
    StatusError,
    name_ranks,
    status_of,
)


class _Standing(NamedTuple):
    has_state: bool
    is_newcomer: bool
    terms: Terms


@dataclass(frozen=True)
class _Offer:
    snapshot: Snapshot
    digest: str
    agenda: Agenda


class Replicas:
    """`copy` and `compare_and_save` are collective, and give what to call if they commit."""

    def __init__(self, context: Context, store: Store, agenda: Agenda, is_newcomer: bool) -> None:
        self._device, self._store, self._agenda = context.device, store, agenda
        self._wrap = context.wrap
        self._is_newcomer = is_newcomer
        self._has_state = False
        """Whether this rank's copy has committed, and so may be a source."""
        self._writer = store.checkpoints and BackgroundWriter(store.checkpoints)

    def copy(self) -> Callable[[], None]:
        """Fetches and verifies the job's state, for the ranks that lack it."""
        device, store, agenda = self._device, self._store, self._agenda
        own = _Standing(self._has_state, self._is_newcomer, agenda.terms)
        standings = device.all_gather(own, parts=True, name="state")
        _check_terms(standings)
        source = next((rank for rank, found in enumerate(standings) if found.has_state), 0)
        offer: Any = self._offer() if device.rank == source else None
        if device.size > 1:
            received = device.broadcast(offer, source, name="state")
            offer = offer or received
        snapshot = offer.snapshot
        own_fields = snapshot.per_rank.get(device.member) or store.per_rank
        if not self._has_state:
            if device.rank != source and digest(snapshot.fields) != offer.digest:
                raise DataLossError(f"the state that rank {device.rank} got is not what was sent")
            theirs, ours = [snapshot.fields, own_fields], [store.fields, store.per_rank]
            if list(map(set, theirs)) != list(map(set, ours)):
                raise FailedPreconditionError(
                    f"the job's state, from its checkpoint or from rank {source}, has "
                    f"{_field_names(*theirs)}, but this State has {_field_names(*ours)}"
                )
            # Here, so that a model which does not fit fails the copy on every rank.
            revived = store.revive(snapshot.fields, own_fields, self._wrap)

        def install() -> None:
            if not self._has_state:
                store.install(*revived)
                store.step, store.seed, store.has_started = snapshot.step, snapshot.seed, True
                vars(agenda).update(vars(offer.agenda))
                agenda.reach(store.step)
            self._has_state, self._is_newcomer, agenda.needs_copy = True, False, False

        return install

    def _offer(self) -> _Offer:
        store, agenda, snapshot = self._store, self._agenda, None
        if store.checkpoints and not store.has_started:
            snapshot = store.checkpoints.load_latest(template=(store.fields, store.per_rank))
        if snapshot is None:
            if self._is_newcomer:
                raise DataLossError(
                    "every rank that held the state was lost before a spare had it, and there is "
                    "no checkpoint"
                )
            store.freeze()
            snapshot = Snapshot(store.step, store.seed, to_plain(store.fields, copies=False), {})
        if not self._has_state:
            agenda = replace(agenda, saved_step=snapshot.step, durable_step=snapshot.step)
        return _Offer(snapshot, digest(snapshot.fields) if self._device.size > 1 else "", agenda)

    def compare_and_save(self, *, must_be_durable: bool) -> Callable[[], None]:
        self._store.freeze()
        if self._device.size > 1:
            self._compare()
        if self._writer:
            self._save(self._writer, must_be_durable)

        def commit() -> None:
            self._agenda.saved_step = self._store.step
            if must_be_durable:
                self._agenda.durable_step = self._store.step

        return commit

    def _save(self, writer: BackgroundWriter, must_be_durable: bool) -> None:
        device, store = self._device, self._store
        own = store.per_rank and {device.member: to_plain(store.per_rank, copies=False)}
        gathered = device.gather(own, parts=True, name="checkpoint")
        if device.rank == 0:
            per_rank = {member: fields for part in gathered for member, fields in part.items()}
            fields = to_plain(store.fields, copies=True)
            writer.submit(Snapshot(store.step, store.seed, fields, per_rank))
            if must_be_durable:
                writer.wait()

    def _compare(self) -> None:
        store = self._store
        fields = to_plain(store.fields, copies=False)
        own = {name: digest(value) for name, value in fields.items()}
        hashes = self._device.all_gather(own, parts=True, name="state hash")
        usual = max(hashes, key=hashes.count)
        if odd := [rank for rank, found in enumerate(hashes) if found != usual]:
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
    """A newcomer takes the job's terms, since it worked out its own as a device of one."""
    ranks_by_terms: dict[Terms, list[int]] = {}
    for rank, standing in enumerate(standings):
        if not standing.is_newcomer:
            ranks_by_terms.setdefault(standing.terms, []).append(rank)
    if len(ranks_by_terms) > 1:
        lines = [f"  {name_ranks(ranks)}  {terms}" for terms, ranks in ranks_by_terms.items()]
        usual = max(ranks_by_terms.values(), key=len)
        raise InvalidArgumentError(
            "\n".join(["steps: ranks disagree on the arguments of steps or State", *lines]),
            [rank for ranks in ranks_by_terms.values() if ranks is not usual for rank in ranks],
        )


def _field_names(fields: dict[str, Any], per_rank: dict[str, Any]) -> str:
    return f"the fields {sorted(fields)}" + (
        f" and per_rank {sorted(per_rank)}" if per_rank else ""
    )
