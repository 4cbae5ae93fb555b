"""Which task each rank of a device is, and whether it still lives."""

from __future__ import annotations

from paradev.collectives.call import checked_rank
from paradev.collectives.failures.ledger import Manner
from paradev.collectives.group import Group
from paradev.config import layout
from paradev.config.layout import TaskId
from paradev.process.ids import Peer
from paradev.status import Code, Status

_FATES = {Manner.DIED: "died", Manner.LEFT: "has left", Manner.RAISED: "ended with "}


class TaskDirectory:
    """Names a device's ranks. It goes by peer, so a name lasts through splits and shrinks."""

    def __init__(self, group: Group, tasks: dict[Peer, TaskId]) -> None:
        self._group, self.tasks = group, tasks

    @property
    def own(self) -> TaskId:
        return self.tasks[self._group.hub.own]

    def in_rank_order(self) -> list[TaskId]:
        return [self.tasks[peer] for peer in self._group.peers]

    def color_in(self, job: object) -> int | None:
        """Gives this rank's color in a split into one job or, for None, into all of them."""
        tasks = self.in_rank_order()
        if job is not None and layout.checked_job(job, tasks) != self.own.job:
            return None
        return [task.job for task in tasks].index(self.own.job)

    def health(self, rank: object) -> Status:
        if isinstance(rank, str):
            rank = layout.rank_named(rank, self.in_rank_order())
        self._catch_up()
        return self._state(checked_rank(rank, self._group.size, "the peer"))

    def states(self) -> list[Status]:
        self._catch_up()
        return [self._state(rank) for rank in range(self._group.size)]

    def _catch_up(self) -> None:
        self._group.check_open()
        self._group.hub.poll()

    def _state(self, rank: int) -> Status:
        group = self._group
        peer = group.peers[rank]
        if not (gone := group.ledger.departures.get(peer)):
            return Status()
        who = f"rank {rank} ({self.tasks[peer]}, host {group.hub.peers[peer].host})"
        fate = _FATES[gone.manner] + gone.status.message
        return Status(Code.UNAVAILABLE, f"{who} {fate}", gone.status.traceback)
