"""Who runs which item of a map. Each rank takes the next one whenever it is free.

Within a host the ranks draw tickets, which needs nothing of any other rank, not even its GIL.
Elsewhere rank 0 deals by messages, which its progress thread answers while it runs an item.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from paradev.collectives.call import Call, Interruption, Watch
from paradev.collectives.group import Group
from paradev.process import syscalls
from paradev.process.ids import Peer

# How long a hand of items should last. Rank 0's answer may wait 5 ms for its GIL.
_HAND_SECONDS = 0.04
_TICKET = np.dtype("<u4")


class _Mail(NamedTuple):
    serial: object
    topic: str
    content: object


class Round:
    """The work between two of a map's collectives, and the messages that belong to it.

    Handlers run under the hub's lock, on whichever thread polls. Late mail of earlier rounds is
    dropped.
    """

    def __init__(self, group: Group, serial: object) -> None:
        """`serial` is the same on every rank, and differs from that of any other round."""
        self.group, self._serial = group, serial
        self.keeper = group.peers[(group.rank + 1) % group.size]
        """The peer that keeps what must outlive this rank."""
        self._is_stopped = False
        self.handlers: dict[str, Callable[[Peer, Any], object]] = {"stop": self._on_stop}
        group.messenger.handle(_Mail, self._deliver)

    def tell(self, peer: Peer, topic: str, content: object = None) -> None:
        self.group.messenger.tell(peer, _Mail(self._serial, topic, content))

    def stop(self) -> None:
        """Has every rank begin no more items."""
        self.group.messenger.announce(_Mail(self._serial, "stop", None))

    def is_over(self) -> bool:
        """Whether it has been stopped, or the collective that ends it is bound to fail."""
        ledger, number = self.group.ledger, self.group.calls.finished + 1
        return bool(self._is_stopped or ledger.reports(number) or ledger.stoppage(number))

    def _on_stop(self, peer: Peer, content: None) -> None:
        self._is_stopped = True

    def _deliver(self, peer: Peer, mail: _Mail, body: object) -> None:
        if mail.serial == self._serial and mail.topic in self.handlers:
            self.handlers[mail.topic](peer, mail.content)


class Deck(Protocol):
    """The items of one round, by their indices. Each is taken by one rank."""

    def take(self) -> int | None:
        """Gives this rank's next item, or None if it gets no more."""

    def last_taken(self) -> dict[Peer, int]:
        """Gives the item that each peer began last, as far as this rank knows."""

    def close(self) -> None: ...


def open_deck(call: Call, round_: Round, indices: Sequence[int]) -> Deck:
    """Opens it on every rank. It returns on none before all are ready for the round's mail."""
    group, host = round_.group, call.hub.peers[call.view.peers[0]]
    with contextlib.ExitStack() as stack:
        descriptor = None
        if group.transport == "shared memory" and group.rank == 0:
            with contextlib.suppress(OSError):
                descriptor = syscalls.memfd_create("paradev-map")
                stack.callback(os.close, descriptor)
                os.fchmod(descriptor, 0o600)
        tickets, descriptor = None, call.share(descriptor)[0]
        if descriptor is not None:
            with contextlib.suppress(OSError):
                tickets = _Tickets(f"/proc/{host.pid}/fd/{descriptor}", call.hub.own, indices)
        with contextlib.ExitStack() as unused:
            if tickets:
                unused.callback(tickets.close)
            # This also shows that the descriptor was still rank 0's log when it was opened.
            if all(call.share(bool(tickets))) and tickets:
                unused.pop_all()
                return tickets
        hands = _Hands(round_, indices)
        stack.push(lambda kind, *_: hands.close() if kind else None)
        call.meet()
        return hands


class _Tickets:
    """A log in memory, to which a rank appends its peer id to take an item.

    The kernel makes an append atomic, and where it lands says which item that is. The log outlives
    a rank, and so shows exactly which item it died in.
    """

    def __init__(self, path: str, own: Peer, indices: Sequence[int]) -> None:
        self._log = open(path, "ab+", buffering=0)  # noqa: SIM115
        self._ticket, self._indices = _TICKET.type(own).tobytes(), indices

    def take(self) -> int | None:
        self._log.write(self._ticket)
        place = self._log.tell() // _TICKET.itemsize - 1
        return self._indices[place] if place < len(self._indices) else None

    def last_taken(self) -> dict[Peer, int]:
        self._log.seek(0)
        takers = np.frombuffer(self._log.readall(), _TICKET).tolist()
        return dict(zip(takers, self._indices, strict=False))

    def close(self) -> None:
        self._log.close()


class _Hands:
    """A rank's end of the dealing by messages. The hub's lock guards it.

    Short items come several at a time, so that the wait for rank 0 is a small share of the work.
    """

    def __init__(self, round_: Round, indices: Sequence[int]) -> None:
        self._round, self._group, self._hub = round_, round_.group, round_.group.hub
        self._dealer = _Dealer(round_, indices) if self._group.rank == 0 else None
        self._hand: deque[int] = deque()
        self._answer: list[int] | None = None
        self._count, self._dealt_at = 0, self._hub.clock.monotonic()
        self._began: dict[Peer, int] = {}
        round_.handlers |= {
            "hand": self._on_hand,
            "recall": self._on_recall,
            "began": self._began.__setitem__,
        }
        self._on_call = contextlib.ExitStack()
        if self._dealer and self._group.size > 1:
            self._on_call.enter_context(self._hub.on_call())

    def take(self) -> int | None:
        with self._hub.lock:
            index = self._hand.popleft() if self._hand else None
        if index is None:
            index = self._ask()
        if index is not None:
            self._count += 1
            self._round.tell(self._round.keeper, "began", index)
        return index

    def last_taken(self) -> dict[Peer, int]:
        with self._hub.lock:
            return dict(self._began)

    def close(self) -> None:
        self._on_call.close()

    def _ask(self) -> int | None:
        group, clock = self._group, self._hub.clock
        pace = self._count / max(clock.monotonic() - self._dealt_at, 1e-6)
        wanted = 1 if self._dealer else min(int(pace * _HAND_SECONDS), 4 * self._count)
        self._answer = None
        self._round.tell(group.peers[0], "ask", wanted)
        if self._answer is None:
            self._await_answer()
        self._count, self._dealt_at = 0, clock.monotonic()
        return self._answer[0] if self._answer else None

    def _await_answer(self) -> None:
        group = self._group
        watch = Watch("map", group.calls.timeout_for(None), self._hub.clock)

        def suspects() -> list[int]:
            with self._hub.lock:
                return list(map(group.peers.index, self._dealer.recalled)) if self._dealer else [0]

        def check() -> None:
            group.calls.check_cancelled()
            group.failures.check_deadline(watch, suspects, None)

        with contextlib.suppress(Interruption):  # The deadline has become a lasting failure.
            group.messenger.wait_until(
                lambda: self._answer is not None or self._round.is_over(), check
            )

    def _on_hand(self, dealer: Peer, indices: list[int]) -> None:
        self._answer = indices[:1]  # That one cannot be recalled, so each hand makes progress.
        self._hand += indices[1:]

    def _on_recall(self, dealer: Peer, content: None) -> None:
        indices, self._hand = list(self._hand), deque()
        self._round.tell(dealer, "return", indices)


class _Dealer:
    """Rank 0's answers to the ranks that are free. It runs in handlers alone.

    When it has nothing left, it recalls the items that ranks hold and have not begun, so that none
    waits behind a long one.
    """

    def __init__(self, round_: Round, indices: Sequence[int]) -> None:
        self._round, self._stock = round_, deque(indices)
        self._free: deque[tuple[Peer, int]] = deque()
        self._holders: set[Peer] = set()
        self.recalled: list[Peer] = []
        """The peers that have yet to answer a recall."""
        round_.handlers |= {"ask": self._on_ask, "return": self._on_return}

    def _on_ask(self, peer: Peer, wanted: int) -> None:
        self._holders.discard(peer)
        self._free.append((peer, wanted))
        self._deal()

    def _on_return(self, peer: Peer, indices: list[int]) -> None:
        self.recalled.remove(peer)
        self._stock += indices
        self._deal()

    def _deal(self) -> None:
        stock, tell = self._stock, self._round.tell
        while self._free and stock:
            peer, wanted = self._free.popleft()
            count = max(1, min(wanted, len(stock) // (2 * self._round.group.size)))
            if count > 1:
                self._holders.add(peer)
            tell(peer, "hand", [stock.popleft() for _ in range(count)])
        while self._free and self._holders:
            self.recalled.append(self._holders.pop())
            tell(self.recalled[-1], "recall")
        while self._free and not self.recalled:
            tell(self._free.popleft()[0], "hand", [])
