"""The keepers of one host, as the supervisor or its deputy there sees them."""

import contextlib
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

from . import channel, syscalls
from .news import News


class Watcher(Protocol):
    def arrived(self, rank: int) -> None:
        """Its keeper is ready to start it."""

    def vanished(self, rank: int) -> None:
        """Its process has gone."""

    def ended(self, rank: int, status: int | None) -> None:
        """All that it wrote is in its pipes."""


class Crew:
    def __init__(
        self, listener: socket.socket, news: News, watcher: Watcher, resources: contextlib.ExitStack
    ) -> None:
        """Closing `resources` hangs up on the keepers, which then kill their ranks."""
        self._news, self._watcher, self._resources = news, watcher, resources
        self._keepers: dict[int, socket.socket] = {}
        self._pidfds: dict[int, int] = {}
        self._untidy: set[int] = set()
        news.watch(listener, partial(self._accept, listener))

    @property
    def is_tidy(self) -> bool:
        """Whether all ranks that were started have gone, and their child processes too."""
        return not self._untidy

    def start(self, streams: Mapping[int, Sequence[int]]) -> None:
        """Takes over each rank's stdin, stdout, stderr and event pipe."""
        for rank, descriptors in streams.items():
            channel.send(self._keepers[rank], 0, *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
        for rank in streams:
            self._adopt(rank)

    def signal(self, rank: int, number: int) -> None:
        if rank in self._pidfds:
            with contextlib.suppress(ProcessLookupError):
                syscalls.pidfd_send_signal(self._pidfds[rank], number)
                # A stopped process acts on no signal but KILL.
                syscalls.pidfd_send_signal(self._pidfds[rank], signal.SIGCONT)

    def _accept(self, listener: socket.socket) -> None:
        keeper = self._resources.enter_context(listener.accept()[0])
        if hello := channel.receive(keeper):
            self._keepers[hello[0]] = keeper
            self._watcher.arrived(hello[0])

    def _adopt(self, rank: int) -> None:
        if (started := channel.receive(self._keepers[rank])) is None:
            self._watcher.vanished(rank)
            return
        _pid, [pidfd] = started
        self._resources.callback(os.close, pidfd)
        self._pidfds[rank] = pidfd
        self._untidy.add(rank)
        self._news.watch(pidfd, partial(self._on_death, rank))
        self._news.watch(self._keepers[rank], partial(self._on_status, rank))

    def _on_death(self, rank: int) -> None:
        self._news.ignore(self._pidfds[rank])
        self._watcher.vanished(rank)

    def _on_status(self, rank: int) -> None:
        message = channel.receive(self._keepers[rank])
        self._news.watch(self._keepers[rank], partial(self._on_tidy, rank))
        self._watcher.ended(rank, message[0] if message else None)

    def _on_tidy(self, rank: int) -> None:
        self._news.ignore(self._keepers[rank])
        self._untidy.remove(rank)
