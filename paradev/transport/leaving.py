"""The wait at exit, which lasts as long as any peer works and ends for one that is silent.

A peer that is awaited gets a ping now and then. A thread of its own takes each one in without the
GIL, so only a process that is stopped or out of reach fails to answer.
"""

from __future__ import annotations

import logging
import time

from paradev.process import clock, launch
from paradev.status import name_ranks
from paradev.transport import mpi
from paradev.transport.hub import Hub

_PING_SECONDS = 1.0
_LEAST_PATIENCE_SECONDS = 5.0
_LONGEST_NAP = 0.02


def await_farewells(hubs: list[Hub], *, failed: bool) -> None:
    """A rank that has failed waits only for the grace period."""
    vigils, began = [_Vigil(hub) for hub in hubs], clock.awake()
    give_up = clock.now() + launch.grace_seconds()
    while not all(hub.is_deserted for hub in hubs) and not (failed and clock.now() > give_up):
        time.sleep(min((clock.awake() - began) / 8, _LONGEST_NAP))
        for vigil in vigils:
            vigil.look()


class _Vigil:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._heard = [clock.now()] * hub.size
        self._pings: dict[int, mpi.Request] = {}

    def look(self) -> None:
        hub = self._hub
        with hub.lock:
            hub.poll()
            silent = [peer for peer in hub.awaited() if self._is_silent(peer)]
            for peer in silent:
                hub.give_up_on(peer)
        if silent:
            members = [hub.peers[peer].member for peer in silent]
            launch.tell_supervisor("silent", members=members)
            logging.getLogger("paradev").warning(
                "paradev: rank %d has ended, and waits no longer for %s on %s: stopped or out of "
                "reach for %.3g s",
                hub.peers[hub.own].member,
                name_ranks(members),
                ", ".join(dict.fromkeys(hub.peers[peer].host for peer in silent)),
                clock.now() - self._heard[silent[0]],
            )

    def _is_silent(self, peer: int) -> bool:
        silence = clock.now() - self._heard[peer]
        try:
            if peer not in self._pings:
                if silence > _PING_SECONDS:
                    self._pings[peer] = self._hub.ping(peer)
                return False
            if mpi.is_done(self._pings[peer]):
                del self._pings[peer]
                self._heard[peer] = clock.now()
                return False
        except mpi.LinkError:
            self._hub.declare_dead(peer)
            return False
        # After one loss, silence most likely means that a whole host has gone.
        deadline = 0 if self._hub.has_lost_a_peer else self._hub.deadlines.get(peer, 0)
        return silence > max(deadline, launch.grace_seconds(), _LEAST_PATIENCE_SECONDS)
