"""Ranks that sleep until a member is lost.

A spare opens the device with everyone, so that it has an address and a seat in shared memory, and
then sleeps. When the members begin their steps it wakes, runs the script as a device of one as far
as `device.steps`, and sleeps again. A script that has no steps therefore never runs on a spare.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from paradev.collectives.call import Call
from paradev.collectives.group import Group
from paradev.collectives.membership import Membership
from paradev.collectives.operators import UFUNCS, name_of
from paradev.collectives.targets import copy_into
from paradev.diagnostics import tracing
from paradev.process import launch
from paradev.process.clock import Deadline
from paradev.process.ids import Peer
from paradev.status import InvalidArgumentError
from paradev.transport.mailbox import Body
from paradev.values import parcels
from paradev.values.arrays import Bytes
from paradev.values.leaves import Wrap

_NAP_SECONDS = 0.01
_DELIVERY_SECONDS = 5.0

# These bound what a sleeping spare holds, also for a script that never begins a loop.
_MOST_CALLS = 1000
_MOST_BYTES = 64 << 20

_TIED_TO_RANK = ("split", "job", "scan")  # Rank 0's result may equal a spare's, and prove nothing.
_EXTREMES = tuple(map(name_of, (min, max, np.minimum, np.maximum)))


class _WakeUp(NamedTuple):
    """A member tells the spares that it has come to its steps."""


class _Ready(NamedTuple):
    """A spare tells everyone that it has come to its steps, and can join."""


class _Admission(NamedTuple):
    """The new members. Each member sends it to every spare, so no single death can lose it."""

    epoch: int
    peers: list[Peer]
    number: int
    serial: int
    waiting: list[Peer]


class Spares:
    """Who a device's spares are, on a member, and how to sleep and be admitted, on a spare.

    Its methods run on the user's thread. Its message handlers run under the hub's lock, on
    whichever thread polls, and only add to what the methods wait for.
    """

    def __init__(self, group: Group, wrap: Wrap, membership: Membership, count: int) -> None:
        """Takes the last `count` ranks of a newly opened group for spares."""
        self._group, self._membership = group, membership
        self.full_size = group.size - count
        self._members, self.waiting = group.peers[: self.full_size], group.peers[self.full_size :]
        self._ready: set[Peer] = set()
        self._wakers: set[Peer] = set()
        self._may_overtake = False
        self._admission: _Admission | None = None
        self._epoch = 0
        group.messenger.handle(_WakeUp, self._on_wake_up)
        group.messenger.handle(_Ready, lambda peer, message, body: self._ready.add(peer))
        group.messenger.handle(_Admission, self._on_admission)
        if count:
            group.install_view(0, [group.hub.own] if self.is_spare else self._members, 0)
        self._early_calls = _EarlyCalls(group, wrap, self.waiting)

    @property
    def is_spare(self) -> bool:
        return self._group.hub.own in self.waiting

    def ready(self) -> tuple[Peer, ...]:
        """Lists those that may join. They do so in order, for replays, unless one is too slow."""
        if self._may_overtake:
            return tuple(peer for peer in self._living() if peer in self._ready)
        return tuple(itertools.takewhile(self._ready.__contains__, self._living()))

    def _living(self) -> list[Peer]:
        return [peer for peer in self.waiting if peer not in self._group.ledger.departures]

    def sleep_until_steps_begin(self) -> None:
        self._sleep(lambda: bool(self._wakers))
        # Rank 0's word comes after its results of the collectives before the loop.
        group, first = self._group, self._members[0]
        deadline = Deadline(group.timeout, group.hub.clock.now)
        self._sleep(lambda: first in {*self._wakers, *group.ledger.departures}, deadline)
        self._early_calls.may_be_missing = first not in self._wakers

    def sleep_until_admitted(self) -> None:
        group = self._group
        self._early_calls.end()
        group.install_view(0, [group.hub.own], 0)  # Forgets the calls that it made alone.
        self._membership.restart(0)
        for peer in group.messenger.addresses:
            group.messenger.tell(peer, _Ready())
        self._sleep(lambda: self._admission is not None)
        assert self._admission
        epoch, peers, number, serial, self.waiting = self._admission
        self._membership.restart(serial)
        group.install_view(epoch, peers, number)
        for peer in group.messenger.addresses.keys() - {
            *peers,
            *self.waiting,
            *group.ledger.departures,
        }:
            group.hub.write_off(peer)  # It was evicted, and may never say farewell.
        launch.tell_supervisor("admitted")

    def wake(self) -> None:
        self._early_calls.end()
        for peer in self.waiting:
            self._group.messenger.tell(peer, _WakeUp())
        if self._early_calls.has_sent_values:
            self._await_delivery()

    def _await_delivery(self) -> None:
        """Waits while MPI still needs this rank, so that its death cannot take the values along."""
        hub = self._group.hub

        def is_delivered() -> bool:
            hub.poll()
            return hub.busy_peers().isdisjoint(self._living())

        # Well within the deadline of the members, who wait for this rank meanwhile.
        deadline = Deadline(min(_DELIVERY_SECONDS, self._group.timeout / 4), hub.clock.now)
        hub.clock.wait_until(is_delivered, deadline=deadline)

    def release(self) -> None:
        """Lets the spares go on to the opening of another device, whose spares they become."""
        if self.is_spare:
            self._early_calls.end()
        else:
            self.wake()
        self.waiting = []

    def wait_for(self, count: int, seconds: float) -> None:
        """Gives spares that are still running the script some time to reach the steps."""
        group, clock = self._group, self._group.hub.clock

        def is_over() -> bool:
            group.hub.poll()
            enough = min(count, len(self._living()))
            return bool(group.ledger.stoppages) or len(self.ready()) >= enough

        deadline = Deadline(seconds, clock.now)
        if not clock.wait_until(is_over, deadline=deadline, longest_nap=_NAP_SECONDS):
            self._may_overtake = True

    def welcome(self, newcomers: tuple[Peer, ...]) -> None:
        """Tells the spares of the newcomers, once the group has taken them in."""
        group, audience = self._group, self.waiting
        self.waiting = [peer for peer in audience if peer not in newcomers]
        state = group.ledger.epoch, group.peers, group.sequence.number, self._membership.serial
        for peer in audience:
            group.messenger.tell(peer, _Admission(*state, self.waiting))

    @tracing.asleep()
    def _sleep(self, is_wanted: Callable[[], bool], deadline: Deadline | None = None) -> None:
        """Waits until this spare is wanted, and ends the process if every member has gone."""
        group = self._group

        def is_over() -> bool:
            group.hub.receive()
            with group.hub.lock:
                if not is_wanted() and group.ledger.departures.keys() >= set(self._members):
                    raise SystemExit(0)
                return is_wanted()

        group.hub.clock.wait_until(is_over, deadline=deadline, longest_nap=_NAP_SECONDS)

    def _on_wake_up(self, peer: Peer, message: _WakeUp, body: object) -> None:
        self._wakers.add(peer)

    def _on_admission(self, peer: Peer, admission: _Admission, body: object) -> None:
        if admission.epoch > self._epoch and not self._admission:
            self._epoch, self._members = admission.epoch, admission.peers
            if self._group.hub.own in admission.peers:
                self._admission = admission


class _Result(NamedTuple):
    """Rank 0's result of a call. Its body is the sealed value, if the spare is to take it."""

    label: str
    digest: str
    manifest_start: int


class _EarlyCalls:
    """Passes on the collectives before the first loop, which a spare makes later and alone.

    Rank 0 sends the spares its result of each. A spare takes that result where it does not depend
    on the number of ranks. It keeps its own for the others, since it may go on to divide by a
    `device.size` of 1, and warns if the two differ.
    """

    def __init__(self, group: Group, wrap: Wrap, spares: list[Peer]) -> None:
        self._group, self._wrap, self._spares = group, wrap, spares
        self.may_be_missing = False
        """Whether rank 0 was lost before all its results had arrived."""
        self._calls = self._bytes = 0
        self._results: defaultdict[str, deque[tuple[_Result, Body]]] = defaultdict(deque)
        self._differing: list[str] = []
        if group.hub.own in spares:
            group.messenger.handle(_Result, self._file)
            group.gate.set_spectator(self._follow)
            group.calls.is_rehearsal = True
        elif spares and group.rank == 0:
            group.gate.set_spectator(self._forward)

    @property
    def has_sent_values(self) -> bool:
        return self._bytes > 0

    def end(self) -> None:
        self._group.line.drain()
        self._group.gate.set_spectator(None)
        self._group.calls.is_rehearsal = False
        missed = [label for label, results in self._results.items() if results]
        labels, self._differing = dict.fromkeys(self._differing + missed), []
        self._results.clear()
        if labels and self._group.hub.own == self._spares[0]:
            logging.getLogger("paradev").warning(
                "paradev: a spare runs the script alone up to its first steps, and so does not "
                "get the members' result of %s. If it joins, steps that use such a result go "
                "wrong. Put the value in the State, and split devices inside the step.",
                ", ".join(list(labels)[:5]),
            )

    def _forward(self, call: Call, value: object) -> object:
        if value is None and call.kind != "scan":
            return None
        result, body = _describe(call, value)
        is_sent = body is not None and _is_same_on_any_size(call)
        if body is not None and is_sent:
            self._bytes += len(body)
        for peer in self._spares:
            self._group.messenger.tell(
                peer, result, body if is_sent and self._bytes <= _MOST_BYTES else None
            )
        self._calls += 1
        if self._calls == _MOST_CALLS:
            self._group.gate.set_spectator(None)
        return value

    def _file(self, peer: Peer, result: _Result, body: Body) -> None:
        self._results[result.label].append((result, body))
        self._calls += 1

    def _follow(self, call: Call, value: object) -> object:
        label = _label(call)
        if not self._results[label]:
            if value is not None and (self.may_be_missing or self._calls == _MOST_CALLS):
                self._differing.append(label)
            return value
        theirs, body = self._results[label].popleft()
        if not isinstance(body, np.ndarray):
            if call.kind in _TIED_TO_RANK or _describe(call, value)[0] != theirs:
                self._differing.append(label)
            return value
        taken = parcels.unseal(body, theirs.manifest_start, self._wrap)
        if call.out is None:
            return taken
        try:
            copy_into(call.out, taken)
        except InvalidArgumentError:
            self._differing.append(label)
        return value


def _label(call: Call) -> str:
    return f"{call.kind} at {call.site}"


def _describe(call: Call, value: object) -> tuple[_Result, Bytes | None]:
    if call.kind in _TIED_TO_RANK:
        return _Result(_label(call), "", 0), None
    body, manifest_start = parcels.seal(value)
    return _Result(_label(call), xxhash.xxh3_128_hexdigest(body.data), manifest_start), body


def _is_same_on_any_size(call: Call) -> bool:
    if call.kind == "all_reduce":
        return call.op in _EXTREMES or (call.op in UFUNCS and call.op not in ("sum", "prod"))
    return call.kind in ("broadcast", "mirror", "map")


@contextlib.contextmanager
def unseen_by_spares(group: Group) -> Iterator[None]:
    """Hides collectives whose results a spare does not need, so that it is not warned of them."""
    group.line.drain()
    spectator = group.gate.spectator
    group.gate.set_spectator(None)
    try:
        yield
    finally:
        group.gate.set_spectator(spectator)
