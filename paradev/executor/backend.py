"""The backend of a device of which this process is a rank."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from paradev.collectives import opening
from paradev.collectives.group import Group
from paradev.collectives.ledger import Manner
from paradev.collectives.pairs import ANY_SOURCE
from paradev.config import layout
from paradev.config.layout import TaskId
from paradev.config.settings import DeviceOptions, ExecutorSettings
from paradev.core.backend import PerRank
from paradev.core.dispatch import refuse_in_trace
from paradev.core.pending import PendingOp
from paradev.executor.context import open_context
from paradev.executor.pending_pairs import SENT, start_receive, start_send
from paradev.ops.plugins import libraries
from paradev.ops.plugins.libraries import Library
from paradev.status import Code, InvalidArgumentError, Status

_FATES = {Manner.DIED: "died", Manner.LEFT: "has left", Manner.RAISED: "ended with "}


class RankBackend:
    """The `Backend` of a rank. It owns the context, and the settings that parts inherit.

    Its own fields never change, so it needs no lock, and any thread may call it. What changes lies
    in the group, under the hub's lock, and in the context.
    """

    def __init__(
        self,
        group: Group,
        switches: ExecutorSettings,
        options: DeviceOptions,
        tasks: dict[int, TaskId],
        may_share_memory: bool,
    ) -> None:
        self.group, self.switches, self._may_share_memory = group, switches, may_share_memory
        self.task_of = tasks
        """By peer, so that a process keeps its name through splits and shrinks."""
        self.context = open_context(group, switches, options)

    def __repr__(self) -> str:
        group = self.group
        shown = f"rank {group.rank} of {group.size}"
        if group.closed_because or group.size > 1:
            shown += ", closed" if group.closed_because else f", over {group.transport}"
        return f"<ParallelDevice: {shown}>"

    @property
    def own_task(self) -> TaskId:
        return self.task_of[self.group.hub.own]

    def tasks(self) -> list[TaskId]:
        return [self.task_of[peer] for peer in self.group.peers]

    def peer_states(self) -> list[Status]:
        group, states = self.group, []
        group.check_open()
        group.hub.poll()
        for rank, peer in enumerate(group.peers):
            if gone := group.ledger.departures.get(peer):
                who = f"rank {rank} ({self.task_of[peer]}, host {group.hub.peers[peer].host})"
                fate = _FATES[gone.manner] + gone.status.message
                states.append(Status(Code.UNAVAILABLE, f"{who} {fate}", gone.status.traceback))
            else:
                states.append(Status())
        return states

    def split(self, color: object, key: object) -> RankBackend | None:
        def wish() -> opening.Wish:
            if not (
                isinstance(color, numbers.Integral | None) and isinstance(key, numbers.Integral)
            ):
                raise InvalidArgumentError(f"color and key must be integers: {color!r}, {key!r}")
            return self._wish(None if color is None else int(color), int(key), {})

        return self._split("split", wish)

    def job(self, name: str | None) -> RankBackend | None:
        def wish() -> opening.Wish:
            tasks, own = self.tasks(), self.own_task.job
            is_in = name is None or layout.checked_job(name, tasks) == own
            color = [task.job for task in tasks].index(own) if is_in else None
            return self._wish(color, 0, {"job": name})

        return self._split("job", wish)

    def _wish(self, color: int | None, key: int, agreed: dict[str, object]) -> opening.Wish:
        return opening.Wish(color, key, self.group.timeout, self._may_share_memory, agreed)

    def _split(self, kind: str, wish: Callable[[], opening.Wish]) -> RankBackend | None:
        """`wish` is called inside the collective, so that a bad argument raises on every rank."""
        group = self.context.blocking(kind, lambda call: opening.split(call, wish))
        return None if group is None else self._adopt(group)

    def part_among(self, ranks: list[int], name: str) -> RankBackend:
        """Makes a part of these ranks, in their order. Only they call it, and with one name."""
        own, (first, *others) = self.group.rank, sorted(ranks)

        def share(value: object) -> Any:
            if own != first:
                return self.send_recv(value, first, first, None, name, None)
            values = [value, *(self.recv(rank, None, name, None) for rank in others)]
            for rank in others:
                self.send(values, rank, name, None)
            return values

        peers = [self.group.peers[rank] for rank in sorted(ranks)]
        group = opening.form(self.group.hub, peers, share, self._wish(0, ranks.index(own), {}))
        assert group
        return self._adopt(group)

    def _adopt(self, group: Group) -> RankBackend:
        context = self.context
        part = RankBackend(
            group, self.switches, context.options, self.task_of, self._may_share_memory
        )
        part.context.placement, part.context.parent = context.placement, context
        context.children.append(part.context)
        return part

    def end(self, ending: BaseException | None) -> None:
        self.context.end(ending)

    def sync(self) -> None:
        self.context.sync()

    def executor_scope(self, executor: object) -> AbstractContextManager[None]:
        return self.context.using(executor)

    def run_options(self, options: object) -> AbstractContextManager[None]:
        return self.context.run_scopes.using(options)

    def start_step(self) -> int:
        self.group.check_open()
        return self.context.runtime.steps.start()

    def end_step(self) -> None:
        self.group.check_open()
        self.context.runtime.steps.end(self.context.drain)

    def clear_caches(self) -> None:
        self.context.drain()
        self.context.clear_caches()

    def load_library(self, source: object) -> Library:
        return libraries.load_on_all_ranks(self.context.blocking, source)

    def check_registries(self) -> None:
        libraries.check_registries(self.context.blocking)

    def send(self, x: object, dest: PerRank, name: str | None, timeout: float | None) -> None:
        refuse_in_trace("send")
        self.context.pairs.send(x, dest, name, timeout)

    def recv(self, source: PerRank, out: object, name: str | None, timeout: float | None) -> object:
        refuse_in_trace("recv")
        return self.context.pairs.receive(source, out, name, timeout)

    def recv_any(self, name: str | None, timeout: float | None) -> Any:
        refuse_in_trace("recv_any")
        return self.context.pairs.receive(ANY_SOURCE, None, name, timeout)

    def send_recv(
        self,
        x: object,
        dest: PerRank,
        source: PerRank,
        out: object,
        name: str | None,
        timeout: float | None,
    ) -> object:
        self.send(x, dest, name, timeout)
        return self.recv(source, out, name, timeout)

    def start_send(
        self, x: object, dest: PerRank, name: str | None, timeout: float | None
    ) -> PendingOp:
        refuse_in_trace("send")
        return start_send(self.context.pairs, x, dest, name, timeout)

    def start_recv(
        self, source: PerRank, out: object, name: str | None, timeout: float | None
    ) -> PendingOp:
        refuse_in_trace("recv")
        return start_receive(self.context.pairs, source, out, name, timeout)

    def start_recv_any(self, name: str | None, timeout: float | None) -> PendingOp:
        refuse_in_trace("recv_any")
        return start_receive(self.context.pairs, ANY_SOURCE, None, name, timeout)

    def start_send_recv(
        self,
        x: object,
        dest: PerRank,
        source: PerRank,
        out: object,
        name: str | None,
        timeout: float | None,
    ) -> PendingOp:
        refuse_in_trace("send")
        pairs = self.context.pairs
        sending = start_send(pairs, x, dest, name, timeout)
        return start_receive(pairs, source, out, name, timeout) if sending is SENT else sending

    def count_exchanges(self) -> int:
        return self.context.pairs.waiting_count

    def abort_collectives(self, status: Status) -> None:
        self.group.failures.abort(status, [self.group.rank])

    def reset_collectives(self, timeout: float | None) -> None:
        self.group.gate.check_unbarred()
        self.context.drain()
        self.group.reset(self.group.timeout if timeout is None else timeout)

    def shrink(self) -> list[int]:
        refuse_in_trace("shrink")
        return self.context.membership.shrink()
