"""Ranks that sleep until a member is lost.

A spare opens the device with everyone, so that it has an address and a seat in shared memory, and
then sleeps. When the members begin their steps it wakes, runs the script as a device of one as far
as `device.steps`, and sleeps again. A script that has no steps therefore never runs on a spare.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from paradev.collectives.group import Group
from paradev.diagnostics import tracing
from paradev.process import clock, launch
from paradev.recovery.membership import Membership
from paradev.recovery.preamble import Preamble
from paradev.values.leaves import Wrap

_NAP_SECONDS = 0.01


class _WakeUp(NamedTuple):
    pass


class _Ready(NamedTuple):
    pass


class _Admission(NamedTuple):
    """Every member sends it to every spare, so no single death can lose it."""

    epoch: int
    peers: list[int]
    number: int
    serial: int
    waiting: list[int]


class Spares:
    def __init__(self, group: Group, wrap: Wrap, membership: Membership, count: int) -> None:
        """The last `count` ranks of a newly opened group are spares."""
        self._group, self._membership = group, membership
        self.full_size = group.size - count
        self._members, self.waiting = group.peers[: self.full_size], group.peers[self.full_size :]
        self._ready: set[int] = set()
        self._wakers: set[int] = set()
        self._may_overtake = False
        self._admission: _Admission | None = None
        self._epoch = 0
        group.handle(_WakeUp, self._on_wake_up)
        group.handle(_Ready, lambda peer, message, body: self._ready.add(peer))
        group.handle(_Admission, self._on_admission)
        if count:
            group.renew(0, [group.hub.own] if self.is_spare else self._members, 0)
        self._preamble = Preamble(group, wrap, self.waiting)

    @property
    def is_spare(self) -> bool:
        return self._group.hub.own in self.waiting

    def ready(self) -> tuple[int, ...]:
        """Spares join in order, so that a run can be replayed, unless one has been too slow."""
        if self._may_overtake:
            return tuple(peer for peer in self._living() if peer in self._ready)
        return tuple(itertools.takewhile(self._ready.__contains__, self._living()))

    def _living(self) -> list[int]:
        return [peer for peer in self.waiting if peer not in self._group.ledger.departures]

    def sleep_until_steps_begin(self) -> None:
        self._sleep(lambda: bool(self._wakers))
        # Rank 0's word comes after its results of the collectives before the loop.
        group, first, give_up = self._group, self._members[0], clock.now() + self._group.timeout
        self._sleep(
            lambda: first in {*self._wakers, *group.ledger.departures} or clock.now() > give_up
        )

    def sleep_until_admitted(self) -> None:
        group = self._group
        self._preamble.end()
        group.renew(0, [group.hub.own], 0)  # Forgets the calls that it made alone.
        self._membership.restart(0)
        for peer in group.addresses:
            group.tell(peer, _Ready())
        self._sleep(lambda: self._admission is not None)
        assert self._admission
        epoch, peers, number, serial, self.waiting = self._admission
        self._membership.restart(serial)
        group.renew(epoch, peers, number)
        for peer in group.addresses.keys() - {*peers, *self.waiting, *group.ledger.departures}:
            group.hub.write_off(peer)  # It was evicted, and may never say farewell.
        launch.tell_supervisor("admitted")

    def wake(self) -> None:
        self._preamble.end()
        for peer in self.waiting:
            self._group.tell(peer, _WakeUp())

    def release(self) -> None:
        """Lets the spares go on to the opening of another device, whose spares they become."""
        if self.is_spare:
            self._preamble.end()
        else:
            self.wake()
        self.waiting = []

    def wait_for(self, count: int, seconds: float) -> None:
        """Gives spares that are still running the script some time to reach the steps."""
        group, give_up = self._group, clock.now() + seconds
        while group.ledger.is_clean and len(self.ready()) < min(count, len(self._living())):
            if clock.now() >= give_up:
                self._may_overtake = True
                return
            time.sleep(_NAP_SECONDS)
            group.hub.poll()

    def welcome(self, newcomers: tuple[int, ...]) -> None:
        """Follows the renewal of the group that took them in."""
        group, audience = self._group, self.waiting
        self.waiting = [peer for peer in audience if peer not in newcomers]
        state = group.ledger.epoch, group.peers, group.sequence.number, self._membership.serial
        for peer in audience:
            group.tell(peer, _Admission(*state, self.waiting))

    @tracing.asleep()
    def _sleep(self, is_wanted: Callable[[], bool]) -> None:
        group = self._group
        while not is_wanted():
            with group.hub.lock:
                if not is_wanted() and group.ledger.departures.keys() >= set(self._members):
                    raise SystemExit(0)
            time.sleep(_NAP_SECONDS)
            group.hub.receive()

    def _on_wake_up(self, peer: int, message: _WakeUp, body: object) -> None:
        self._wakers.add(peer)

    def _on_admission(self, peer: int, admission: _Admission, body: object) -> None:
        if admission.epoch > self._epoch and not self._admission:
            self._epoch, self._members = admission.epoch, admission.peers
            if self._group.hub.own in admission.peers:
                self._admission = admission
