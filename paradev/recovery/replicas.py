"""Keeping the ranks' copies of the state equal: copying it, comparing it, and saving it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from paradev.recovery.checkpoints import BackgroundWriter, Snapshot, digest
from paradev.recovery.state import Store
from paradev.status import (
    DataLossError,
    FailedPreconditionError,
    Status,
    StatusError,
    name_ranks,
    status_of,
)


class Replicas:
    def __init__(self, device: Any, store: Store, is_newcomer: bool) -> None:
        self._device, self._store = device, store
        self._is_newcomer = is_newcomer
        self._has_state = False
        """Whether this rank's copy has committed, and so may be a source."""
        self._writer = store.checkpoints and BackgroundWriter(store.checkpoints)

    def copy(self) -> Callable[[], None]:
        """Fetches and verifies the job's state. Gives the function that installs it on commit."""
        device, store = self._device, self._store
        standing = device.all_gather((self._has_state, self._is_newcomer), parts=True, name="state")
        holders = [rank for rank, (has_state, _) in enumerate(standing) if has_state]
        source = holders[0] if holders else 0
        offer = self._offer(is_orphaned=standing[source][1]) if device.rank == source else None
        received = device.broadcast(offer, source, name="state") if device.size > 1 else offer
        snapshot, expected = cast(tuple[Snapshot, str], offer or received)
        if self._has_state:
            return lambda: None
        if device.rank != source and digest(snapshot.fields) != expected:
            raise DataLossError(f"the state that rank {device.rank} got is not what was sent")
        own = snapshot.per_rank.get(device.member)
        if snapshot.fields.keys() != store.fields.keys() or (
            own and own.keys() != store.per_rank.keys()
        ):
            raise FailedPreconditionError(
                f"the job's state, from its checkpoint or from rank {source}, has the fields "
                f"{sorted([*snapshot.fields, *(own or store.per_rank)])}, but this State has "
                f"{sorted([*store.fields, *store.per_rank])}"
            )

        def install() -> None:
            store.install(snapshot.fields, own or None)
            store.step, store.seed, store.has_started = snapshot.step, snapshot.seed, True
            self._has_state, self._is_newcomer = True, False

        return install

    def _offer(self, is_orphaned: bool) -> tuple[Snapshot, str]:
        store, snapshot = self._store, None
        if store.checkpoints and not store.has_started:
            snapshot = store.checkpoints.load_latest(template=(store.fields, store.per_rank))
        if snapshot is None:
            if is_orphaned:
                raise DataLossError(
                    "every rank that held the state was lost before a spare had it, and there is "
                    "no checkpoint"
                )
            store.mark()
            snapshot = Snapshot(store.step, store.seed, store.fields, {})
        return snapshot, digest(snapshot.fields) if self._device.size > 1 else ""

    def compare_and_save(self, *, must_be_durable: bool) -> None:
        device, store = self._device, self._store
        store.mark()
        if device.size > 1:
            self._compare()
        if not self._writer:
            return
        own = store.per_rank and {device.member: store.per_rank}
        gathered = device.gather(own, parts=True, name="checkpoint")
        if device.rank == 0:
            per_rank = {member: fields for part in gathered for member, fields in part.items()}
            self._writer.submit(Snapshot(store.step, store.seed, store.fields, per_rank))
            if must_be_durable:
                self._writer.wait()

    def _compare(self) -> None:
        store = self._store
        own = {name: digest(value) for name, value in store.fields.items()}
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
