"""Torch's default store, which rank 0 keeps and serves through the hub.

Rank 0 answers each request at once, on whichever thread polls. It keeps no waiters: a rank that
waits for a key asks again, and so can give up by itself. The store outlives its group, since
rank 0 polls until its last peer has left.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from paradev.collectives.ledger import Abort
from paradev.parallel_device import ParallelDevice
from paradev.process.clock import Deadline
from paradev.process.ids import Peer
from paradev.recovery.spares import unseen_by_spares
from paradev.status import (
    DeadlineExceededError,
    FailedPreconditionError,
    StatusError,
    UnavailableError,
    name_ranks,
)
from paradev.torch.process_group.entries import make_also, seconds
from paradev.transport import lifetime

_LONGEST_NAP = 0.05
_LEAST_PATIENCE_SECONDS = 5.0
# Requests come in bursts, and a busy rank 0 would otherwise be slow to notice each.
_ATTENTIVE_SECONDS = 0.1

Value = str | bytes


class _Request(NamedTuple):
    address: int
    serial: int
    method: str
    arguments: tuple[Any, ...]


class _Reply(NamedTuple):
    serial: int
    outcome: object


class SharedStore(dist.Store):  # type: ignore[misc]
    """Making one is collective. Any thread may use it, and the hub keeps it alive."""

    def __init__(self, device: ParallelDevice) -> None:
        super().__init__()
        self._group = group = device._group
        self._hub, self._keeper = group.hub, group.peers[0]
        self._kept = dist.HashStore()
        self._kept.set_timeout(timedelta(milliseconds=1))  # It is used under the hub's lock.
        self._serials = itertools.count()
        self._outcomes: dict[int, list[object]] = {}
        self._address = self._hub.listen(self._deliver)
        with unseen_by_spares(group):
            self._keepers_address = int(device.all_gather(self._address, name="the store")[0])

    def set(self, key: str, value: Value) -> None:
        self._ask("set", key, value)

    def append(self, key: str, value: Value) -> None:
        self._ask("append", key, value)

    def add(self, key: str, amount: int) -> Any:
        return self._ask("add", key, amount)

    def compare_set(self, key: str, expected: Value, desired: Value) -> Any:
        return self._ask("compare_set", key, expected, desired)

    def check(self, keys: Sequence[str]) -> Any:
        return self._ask("check", keys)

    def delete_key(self, key: str) -> Any:
        return self._ask("delete_key", key)

    def num_keys(self) -> Any:
        return self._ask("num_keys")

    def list_keys(self) -> Any:
        return self._ask("list_keys")

    def queue_push(self, key: str, value: Value) -> None:
        self._ask("queue_push", key, value)

    def queue_len(self, key: str) -> Any:
        return self._ask("queue_len", key)

    def queue_pop(self, key: str, block: bool = True) -> Any:
        found = self._await("queue_pop", key) if block else self._ask("queue_pop", key)
        if found is None:
            raise dist.QueueEmptyError(f"the store's queue {key!r} is empty")
        return found

    def get(self, key: str) -> Any:
        return self._await("get", key)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._await("wait", keys, timeout)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> SharedStore:
        return self

    deleteKey, getNumKeys = delete_key, num_keys  # Torch's C++ calls them by these names.

    def _await(self, method: str, key: object, timeout: timedelta | None = None) -> object:
        """Asks until the answer is not None."""
        limit = seconds(self.timeout if timeout is None else timeout)
        clock, label = self._hub.clock, f"the store's {method}({key!r:.200})"
        deadline, found = Deadline(limit, clock.now), None

        def has_come() -> bool:
            nonlocal found
            failure = self._failure(label)  # First, since a rank may set the key and then end.
            found = self._ask(method, key, limit=limit)
            if found is None and failure:
                _fail(failure())
            return found is not None

        if not clock.wait_until(has_come, deadline=deadline, longest_nap=_LONGEST_NAP):
            _fail(DeadlineExceededError(f"{label} waited {limit:g} s for a rank to set it"))
        return found

    def _failure(self, label: str) -> Callable[[], StatusError] | None:
        """Gives what makes the error, if it has become pointless to wait for a key."""
        hub, group = self._hub, self._group
        with hub.lock:
            gone = [r for r, p in enumerate(group.peers) if p in hub.dead or p in hub.farewells]
            lost = [rank for rank in gone if hub.farewells.get(group.peers[rank], True)]
            stoppage = None if group.closed_because else group.ledger.pair_stoppage()
        if lost or 0 < len(gone) == group.size - 1:
            fate = "died or failed" if lost else "ended"
            text = f"{label}: {name_ranks(lost or gone)} {fate}, and no rank has set it"
            return lambda: UnavailableError(text, lost or gone)
        # A script that has met an abort may use the store to settle what to do.
        if isinstance(stoppage, Abort) and not group.failures.has_raised:
            return lambda: group.failures.stoppage_error(stoppage, label)
        return None

    def _ask(self, method: str, *arguments: object, limit: float | None = None) -> Any:
        if lifetime.is_forked():
            _fail(FailedPreconditionError("the store belongs to the process that forked this one"))
        hub, serial, limit = self._hub, next(self._serials), limit or seconds(self.timeout)
        deadline = Deadline(limit and max(limit, _LEAST_PATIENCE_SECONDS), hub.clock.now)
        outcomes = self._outcomes[serial] = []

        def is_over() -> bool:
            hub.poll()
            return bool(outcomes) or self._keeper in hub.dead | hub.silent or hub.is_closed

        try:
            request = _Request(self._address, serial, method, arguments)
            hub.send(self._keeper, self._keepers_address, request)
            is_in_time = hub.clock.wait_until(is_over, deadline=deadline)
        finally:
            del self._outcomes[serial]
        if not outcomes:
            text = f"the store's {method}: rank 0, which keeps the store,"
            if is_in_time:
                _fail(UnavailableError(f"{text} is gone", [0]))
            _fail(DeadlineExceededError(f"{text} did not answer in {deadline.seconds:g} s", [0]))
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]
        return outcomes[0]

    def _deliver(self, peer: Peer, message: object, body: object) -> None:
        if isinstance(message, _Reply):
            self._outcomes.get(message.serial, []).append(message.outcome)
        elif isinstance(message, _Request):
            try:
                outcome = self._serve(message.method, *message.arguments)
            except Exception as error:
                outcome = error
            self._hub.send(peer, message.address, _Reply(message.serial, outcome))
            is_waiting = outcome is None and message.method in ("wait", "get", "queue_pop")
            if peer != self._hub.own and not is_waiting:
                self._hub.stay_on_call(_ATTENTIVE_SECONDS)

    def _serve(self, method: str, *arguments: object) -> object:
        """Gives None where torch's own store would wait."""
        if method == "wait":
            return self._kept.check(*arguments) or None
        if method == "get" and not self._kept.check(arguments):
            return None
        if method == "queue_pop" and not self._kept.queue_len(*arguments):
            return None
        return getattr(self._kept, method)(*arguments)


def _fail(error: StatusError) -> NoReturn:
    make_also(error, dist.DistStoreError)
    raise error
