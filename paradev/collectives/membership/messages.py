"""Pair messages that are under way between two steps, and so are part of the job's state.

A recovery keeps them where it can. They are lost with a rank or with the job, and a renumbering
gives them the wrong addresses. Each later `recv` of their name would then get the message that was
meant for the next, so it raises instead.

Ranks count their messages in every agreement. Once one has crossed a step's end, or has been sent
between blocks, they also agree just before each step, so that the count is exact when a rank dies.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from paradev.collectives.letters import Key
from paradev.collectives.membership.agenda import Agenda
from paradev.collectives.pairs import Pairs
from paradev.process.ids import Peer

_LOSS = "when a rank was lost"
_REMEDY = "Receive each message in the step that sends it, and keep its value in the State."


class Tally(NamedTuple):
    """One rank's share of a count."""

    balances: list[tuple[str | None, int]]
    correspondents: set[Peer]
    has_talked_between_blocks: bool


class _Device(Protocol):
    @property
    def pairs(self) -> Pairs: ...


class MessageTracker:
    """Follows the pair messages of a loop's device on this rank, on the loop's thread.

    `devices()` gives that device and all that were split from it, as far as they are open.
    """

    def __init__(
        self,
        pairs: Pairs,
        devices: Callable[[], Sequence[_Device]],
        agenda: Agenda,
        *,
        can_recover: bool,
    ) -> None:
        self._pairs, self._devices, self._agenda = pairs, devices, agenda
        self._must_warn = can_recover
        self._calls_at_end_of_block: int | None = None
        self._has_talked_between_blocks = False
        self._in_turn: Sequence[_Device] = []

    def begin_turn(self) -> None:
        """Starts one pass through the body of the user's `for`, its block included."""
        self._in_turn = self._devices()
        for device in self._in_turn:
            device.pairs.begin_turn()
        self.refuse_lost()
        if self._agenda.unreceived and self._must_warn:
            self._warn()

    def undo_turn(self, *, is_over: bool) -> None:
        for device in self._in_turn:
            device.pairs.undo_turn(is_over=is_over)

    def end_loop(self) -> None:
        self._in_turn = self._devices()
        for device in self._in_turn:
            device.pairs.end_turns()
        self.refuse_lost()

    def begin_transaction(self) -> None:
        if self._calls_at_end_of_block not in (None, self._calls()):
            self._has_talked_between_blocks = True

    def end_block(self) -> None:
        self._calls_at_end_of_block = self._calls()

    def tally(self, *, is_exact: bool) -> Tally | None:
        """Gives this rank's share, or None for the usual one. An exact one names the peers."""
        is_news = self._has_talked_between_blocks and not self._agenda.counts_mail
        balances, peers = list[tuple[str | None, int]](), set[Peer]()
        for device in self._devices():
            balances += device.pairs.balance.items()
            if is_exact and device.pairs.correspondents:
                # A part is renumbered by the loss of any of its ranks, in an order of its own.
                is_part = device.pairs is not self._pairs
                messenger = device.pairs.messenger
                peers.update(messenger.view.peers if is_part else device.pairs.correspondents)
                peers.add(messenger.hub.own)
        return Tally(balances, peers, is_news) if balances or peers or is_news else None

    def count(self, tallies: list[Tally], *, is_exact: bool, has_committed: bool) -> None:
        """Adds up every rank's share, after each agreement."""
        agenda = self._agenda
        for tally in tallies:
            agenda.counts_mail |= tally.has_talked_between_blocks
        if not has_committed:
            return
        agenda.unreceived = _unreceived(tallies) if tallies else []
        agenda.correspondents = {p for t in tallies for p in t.correspondents} if is_exact else None
        if agenda.is_mail_in_doubt and is_exact:
            self.lose(agenda.unreceived, _LOSS)
        agenda.is_mail_in_doubt = False
        if agenda.unreceived:
            agenda.counts_mail = True
        else:
            for device in self._devices():
                device.pairs.settle()

    def waiting(self) -> tuple[Key, ...]:
        """The messages on this rank that a failure of the running transaction would leave."""
        is_step = self._pairs.collectives.step is not None
        parts = self._devices()
        return tuple(key for part in parts for key in part.pairs.waiting(before_turn=is_step))

    def follow_renewal(self, peers_before: list[Peer], waiting: list[Key]) -> None:
        """Finds the messages that a loss has left with the wrong address, or with none."""
        agenda, peers = self._agenda, self._pairs.messenger.view.peers
        moved = {peer for rank, peer in enumerate(peers_before) if peers[rank : rank + 1] != [peer]}
        if moved and (agenda.correspondents is None or moved & agenda.correspondents):
            agenda.is_mail_in_doubt = agenda.correspondents is None
            self.lose(agenda.unreceived, _LOSS)
        # What a dead rank sent after its last count shows only here.
        self.lose([name for sender, name in waiting if sender in moved], _LOSS)

    def under_way(self, tallies: list[Tally | None]) -> list[str | None]:
        """Names the messages that a copy of the State would lack, from every rank's tally."""
        lost = [name for device in self._devices() for name in device.pairs.lost]
        return list(dict.fromkeys([*_unreceived(tallies), *self._agenda.lost_mail, *lost]))

    def go_back(self) -> None:
        """Forgets all messages. The steps that are replayed send theirs again."""
        for device in self._devices():
            device.pairs.forget()
        self._agenda.lost_mail, self._agenda.is_mail_in_doubt = {}, False

    def lose(self, names: Collection[str | None], when: str) -> None:
        reason = (
            f"a message of this name was under way between two steps {when}, so the later ones "
            f"would pair up wrongly. {_REMEDY}"
        )
        self._agenda.lost_mail = self._agenda.lost_mail | dict.fromkeys(names, reason)

    def refuse_lost(self) -> None:
        """Has each `recv` of a lost message's name raise from now on."""
        for device in self._in_turn if self._agenda.lost_mail else ():
            device.pairs.lose(self._agenda.lost_mail)

    def _warn(self) -> None:
        self._must_warn = False
        names = (f'"{name}"' if name else "with no name" for name in self._agenda.unreceived[:3])
        if self._pairs.messenger.view.rank == 0:
            logging.getLogger("paradev").warning(
                "paradev: a message (%s) is under way between two steps. It survives neither a "
                "resume nor a loss that renumbers its ranks, after which recv raises. %s",
                *(", ".join(names), _REMEDY),
            )

    def _calls(self) -> int:
        return sum(device.pairs.calls for device in self._devices())


def _unreceived(tallies: Sequence[Tally | None]) -> list[str | None]:
    total = dict[str | None, int]()
    for tally in filter(None, tallies):
        for name, balance in tally.balances:
            total[name] = total.get(name, 0) + balance
    return [name for name, count in total.items() if count > 0]
