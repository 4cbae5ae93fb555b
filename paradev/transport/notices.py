"""What the supervisor knows of other hosts, and MPI may not: who is dead, and who is absent."""

from __future__ import annotations

import contextlib
import os

from paradev.process import launch
from paradev.transport.hub import Hub


class Notices:
    def __init__(self) -> None:
        pipe = os.environ.get("PARADEV_NOTICES_FD") if launch.is_supervised() else None
        self._pipe = None if pipe is None else int(pipe)
        self._unread = b""
        self._members: dict[bytes, set[int]] = {b"dead": set(), b"absent": set()}

    def pass_on(self, hubs: list[Hub]) -> None:
        """A hub that is new also gets the old ones."""
        self._read()
        dead, absent = self._members[b"dead"], self._members[b"absent"]
        for hub in hubs if dead or absent else ():
            with hub.lock:
                hub.poll()  # A peer's last words come before the news of its end.
                for peer, process in hub.peers.items():
                    if peer == hub.own or hub.is_closed:
                        continue
                    if process.member in dead:
                        hub.declare_dead(peer)
                    elif process.member in absent:
                        hub.give_up_on(peer)

    def _read(self) -> None:
        if self._pipe is not None:
            with contextlib.suppress(BlockingIOError):
                *lines, self._unread = (self._unread + os.read(self._pipe, 1 << 16)).split(b"\n")
                for kind, member in map(bytes.split, lines):
                    self._members[kind].add(int(member))
