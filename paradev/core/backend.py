"""What a `ParallelDevice` asks of the side on which it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from paradev.config.layout import TaskId
from paradev.core.dispatch import Dispatcher
from paradev.core.pending import PendingOp
from paradev.ops.plugins.libraries import Library
from paradev.status import Status

PerRank = int | Sequence[int | None] | None
"""An argument of which each rank has its own. A controller passes a list of them."""


class Backend(Protocol):
    """A device's ranks, their failures and its lifetime. Its ops are left to its `context`.

    There is one backend for a process that is a rank, and one for a controller. A method with the
    name of one of the device's does what that one documents. `repr` gives the device's.
    """

    @property
    def context(self) -> Dispatcher: ...

    def tasks(self) -> list[TaskId]:
        """Gives each rank's name, in rank order."""

    def peer_states(self) -> list[Status]: ...
    def split(self, color: PerRank, key: PerRank) -> Backend | Mapping[int, Backend] | None: ...
    def job(self, name: str | None) -> Backend | Mapping[str, Backend] | None: ...

    def end(self, ending: BaseException | None) -> None:
        """Closes the device and its parts. After a failure, pending ops are cancelled."""

    def sync(self) -> None: ...
    def executor_scope(self, executor: object) -> AbstractContextManager[None]: ...
    def run_options(self, options: object) -> AbstractContextManager[None]: ...
    def start_step(self) -> int: ...
    def end_step(self) -> None: ...
    def clear_caches(self) -> None: ...
    def load_library(self, source: object) -> Library: ...
    def check_registries(self) -> None: ...

    def send(self, x: object, dest: PerRank, name: str | None, timeout: float | None) -> None: ...
    def recv(
        self, source: PerRank, out: object, name: str | None, timeout: float | None
    ) -> object: ...
    def recv_any(self, name: str | None, timeout: float | None) -> tuple[int, Any]: ...
    def send_recv(
        self,
        x: object,
        dest: PerRank,
        source: PerRank,
        out: object,
        name: str | None,
        timeout: float | None,
    ) -> object: ...

    # The same with `wait=False`.
    def start_send(
        self, x: object, dest: PerRank, name: str | None, timeout: float | None
    ) -> PendingOp: ...
    def start_recv(
        self, source: PerRank, out: object, name: str | None, timeout: float | None
    ) -> PendingOp: ...
    def start_recv_any(self, name: str | None, timeout: float | None) -> PendingOp: ...
    def start_send_recv(
        self,
        x: object,
        dest: PerRank,
        source: PerRank,
        out: object,
        name: str | None,
        timeout: float | None,
    ) -> PendingOp: ...

    def count_exchanges(self) -> int:
        """Counts the messages that have arrived and not been received."""

    def abort_collectives(self, status: Status) -> None: ...
    def reset_collectives(self, timeout: float | None) -> None: ...
    def shrink(self) -> list[int]: ...


class Driver(Backend, Protocol):
    """A controller's backend. It also has what a rank does in a layer above its own backend."""

    def map(
        self, function: Callable[[Any], object], items: Iterable[object] | None, retries: int
    ) -> list[Any]: ...
