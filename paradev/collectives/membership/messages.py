"""Pair messages that are under way between two steps, and so are part of the job's state.

A recovery keeps them where it can. They are lost with a rank or with the job, and a renumbering
gives them the wrong addresses. Each later `recv` of their name would then get the message that was
meant for the next, so it raises instead.

Ranks count their messages in every agreement. Once one has crossed a step's end, or has been sent
between blocks, they also agree just before each step, so that the count is exact when a rank dies.
"""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import NamedTuple

from paradev.collectives.inbox import Key
from paradev.executor.context import Context
from paradev.collectives.membership.agenda import Agenda

_LOSS = "when a rank was lost"
_REMEDY = "Receive each message in the step that sends it, and keep its value in the State."


class Tally(NamedTuple):
    """One rank's share of a count."""

    balances: list[tuple[str | None, int]]
    correspondents: set[int]
    has_talked_between_blocks: bool


class MessageTracker:
    """The messages of a loop's device, and of those split from it, on one rank."""

    def __init__(self, context: Context, agenda: Agenda, *, can_recover: bool) -> None:
        self._context, self._agenda, self._must_warn = context, agenda, can_recover
        self._calls_at_end_of_block: int | None = None
        self._has_talked_between_blocks = False
        self._in_turn: list[Context] = []

    def begin_turn(self) -> None:
        """A turn is one pass through the body of the user's `for`, its block included."""
        self._in_turn = self._context.family()
        for context in self._in_turn:
            context.pairs.begin_turn()
        self._refuse_lost()
        if self._agenda.unreceived and self._must_warn:
            self._warn()

    def undo_turn(self, *, is_over: bool) -> None:
        for context in self._in_turn:
            context.pairs.undo_turn(is_over=is_over)

    def end_loop(self) -> None:
        self._in_turn = self._context.family()
        for context in self._in_turn:
            context.pairs.end_turns()
        self._refuse_lost()

    def begin_transaction(self) -> None:
        if self._calls_at_end_of_block not in (None, self._calls()):
            self._has_talked_between_blocks = True

    def end_block(self) -> None:
        self._calls_at_end_of_block = self._calls()

    def tally(self, *, is_exact: bool) -> Tally | None:
        """This rank's share, or None for the usual one. An exact one names the correspondents."""
        is_news = self._has_talked_between_blocks and not self._agenda.counts_mail
        balances, peers = list[tuple[str | None, int]](), set[int]()
        for context in self._context.family():
            balances += context.pairs.balance.items()
            if is_exact and context.pairs.correspondents:
                # A part is renumbered by the loss of any of its ranks, in an order of its own.
                is_part = context is not self._context
                peers.update(context.group.peers if is_part else context.pairs.correspondents)
                peers.add(context.group.hub.own)
        return Tally(balances, peers, is_news) if balances or peers or is_news else None

    def count(self, tallies: list[Tally], *, is_exact: bool, has_committed: bool) -> None:
        """Follows each agreement, with every rank's share."""
        agenda, total = self._agenda, dict[str | None, int]()
        for tally in tallies:
            agenda.counts_mail |= tally.has_talked_between_blocks
            for name, balance in tally.balances:
                total[name] = total.get(name, 0) + balance
        if not has_committed:
            return
        agenda.unreceived = [name for name, count in total.items() if count > 0]
        agenda.correspondents = {p for t in tallies for p in t.correspondents} if is_exact else None
        if agenda.is_mail_in_doubt and is_exact:
            self.lose(agenda.unreceived, _LOSS)
        agenda.is_mail_in_doubt = False
        if agenda.unreceived:
            agenda.counts_mail = True
        else:
            for context in self._context.family():
                context.pairs.settle()

    def waiting(self) -> tuple[Key, ...]:
        """The messages on this rank that a failure of the running transaction would leave."""
        is_step = self._context.group.step is not None
        parts = self._context.family()
        return tuple(key for part in parts for key in part.pairs.waiting(before_turn=is_step))

    def follow_renewal(self, peers_before: list[int], waiting: list[Key]) -> None:
        """Finds the messages that a loss has left with the wrong address, or with none."""
        agenda, peers = self._agenda, self._context.group.peers
        moved = {peer for rank, peer in enumerate(peers_before) if peers[rank : rank + 1] != [peer]}
        if moved and (agenda.correspondents is None or moved & agenda.correspondents):
            agenda.is_mail_in_doubt = agenda.correspondents is None
            self.lose(agenda.unreceived, _LOSS)
        # What a dead rank sent after its last count shows only here.
        self.lose([name for sender, name in waiting if sender in moved], _LOSS)

    def lose(self, names: Collection[str | None], when: str) -> None:
        reason = (
            f"a message of this name was under way between two steps {when}, so the later ones "
            f"would pair up wrongly. {_REMEDY}"
        )
        self._agenda.lost_mail = self._agenda.lost_mail | dict.fromkeys(names, reason)

    def _refuse_lost(self) -> None:
        for context in self._in_turn if self._agenda.lost_mail else ():
            context.pairs.lost |= self._agenda.lost_mail

    def _warn(self) -> None:
        self._must_warn = False
        names = (f'"{name}"' if name else "with no name" for name in self._agenda.unreceived[:3])
        if self._context.group.rank == 0:
            logging.getLogger("paradev").warning(
                "paradev: a message (%s) is under way between two steps. It survives neither a "
                "resume nor a loss that renumbers its ranks, after which recv raises. %s",
                *(", ".join(names), _REMEDY),
            )

    def _calls(self) -> int:
        return sum(context.pairs.calls for context in self._context.family())
