"""The keepers of one host, as the supervisor or its deputy there sees them."""

import contextlib
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

from paradev.launcher.helpers import channel, signals
from paradev.launcher.helpers.memory import MemoryKills
from paradev.launcher.helpers.news import News
from paradev.process import syscalls

# A script's handler of these must run once, even if the rank was signalled along with us.
_THROUGH_THE_KEEPER = (signal.SIGINT, *signals.USER_SIGNALS)


class Watcher(Protocol):
    def arrived(self, rank: int) -> None:
        """Its keeper is ready to start it."""

    def stopped(self, rank: int, is_stopped: bool) -> None:
        """A signal has stopped or continued its process."""

    def vanished(self, rank: int) -> None:
        """Its process has gone."""

    def ended(self, rank: int, status: int | None, out_of_memory: str | None) -> None:
        """All that it wrote is in its pipes. `out_of_memory` says where that ran out, if it did."""


class _Hand:
    """What the crew holds of one rank."""

    def __init__(self, keeper: socket.socket, keeper_pid: int) -> None:
        self.keeper, self.memory_kills = keeper, MemoryKills(keeper_pid)
        self.pidfd: int | None = None
        self.early_signals: list[int] = []
        self.pipes: dict[str, int] = {}
        self.has_ended = False


class Crew:
    def __init__(
        self, listener: socket.socket, news: News, watcher: Watcher, resources: contextlib.ExitStack
    ) -> None:
        """Closing `resources` hangs up on the keepers, which then kill their ranks."""
        self._news, self._watcher, self._resources = news, watcher, resources
        self._hands: dict[int, _Hand] = {}
        self._untidy: set[int] = set()
        self._keeper_pids: set[int] = set()
        resources.enter_context(signals.keeping_awake(self._keeper_pids))
        news.watch(listener, partial(self._accept, listener))

    @property
    def is_tidy(self) -> bool:
        """Whether all ranks that were started have gone, and their child processes too."""
        return not self._untidy

    def start(self, streams: Mapping[int, Sequence[int]]) -> None:
        """Takes over each rank's stdin, stdout, stderr and event pipe."""
        for rank, given in streams.items():
            hand, descriptors = self._hands[rank], list(given)
            for name in channel.PIPES_TO_A_RANK:
                reader, hand.pipes[name] = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                self._resources.callback(os.close, hand.pipes[name])
                descriptors.append(reader)
            channel.send(hand.keeper, "start", descriptors=descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            self._untidy.add(rank)
            self._news.watch(hand.keeper, partial(self._hear, rank))

    def signal(self, rank: int, number: int) -> None:
        hand = self._hands[rank]
        if hand.pidfd is None:
            hand.early_signals.append(number)
            return
        with contextlib.suppress(ProcessLookupError):
            if number in _THROUGH_THE_KEEPER:
                channel.send(hand.keeper, "pass on", number)
            else:
                syscalls.pidfd_send_signal(hand.pidfd, number)
            # A stopped process acts on no signal but KILL.
            syscalls.pidfd_send_signal(hand.pidfd, signal.SIGCONT)

    def tell(self, pipe: str, line: str, rank: int | None = None) -> None:
        """Writes to one rank, or to all. A rank that does not read holds up nobody."""
        for hand in self._hands.values() if rank is None else [self._hands[rank]]:
            if pipe in hand.pipes and not hand.has_ended:
                with contextlib.suppress(BlockingIOError, BrokenPipeError):
                    os.write(hand.pipes[pipe], f"{line}\n".encode())

    def _accept(self, listener: socket.socket) -> None:
        keeper = self._resources.enter_context(listener.accept()[0])
        self._keeper_pids.add(pid := channel.peer_pid(keeper))
        self._resources.callback(signals.wake, pid)
        self._news.watch(keeper, partial(self._greet, _Hand(keeper, pid)))

    def _greet(self, hand: _Hand) -> None:
        self._news.ignore(hand.keeper)
        match channel.receive(hand.keeper):
            case ["hello", int(rank)], _:
                self._hands[rank] = hand
                self._watcher.arrived(rank)

    def _hear(self, rank: int) -> None:
        hand = self._hands[rank]
        match channel.receive(hand.keeper):
            case ["started"], [pidfd]:
                hand.pidfd = pidfd
                self._resources.callback(os.close, pidfd)
                self._news.watch(pidfd, partial(self._on_death, rank, pidfd))
                for number in hand.early_signals:
                    self.signal(rank, number)
            case ["stopped", bool(is_stopped)], _:
                self._watcher.stopped(rank, is_stopped)
            case ["ended", int(status)], _:
                was_killed = status == -signal.SIGKILL
                out_of_memory = hand.memory_kills.since_then() if was_killed else None
                hand.has_ended = True
                self._watcher.ended(rank, status, out_of_memory)
            case _:  # It has tidied up, or died.
                self._news.ignore(hand.keeper)
                self._untidy.remove(rank)
                if not hand.has_ended:
                    self._watcher.ended(rank, None, None)

    def _on_death(self, rank: int, pidfd: int) -> None:
        self._news.ignore(pidfd)
        self._watcher.vanished(rank)
