"""Finds out who is holding up a wait. Each rank's progress thread answers for it."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

from paradev.collectives.description import label

if TYPE_CHECKING:
    from paradev.collectives.group import Group

_PATIENCE_SECONDS = 0.5


class _Question(NamedTuple):
    serial: int


class _Answer(NamedTuple):
    serial: int
    number: int
    is_inside: bool
    label: str


class RollCall:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._serial = 0
        self._answers: dict[int, _Answer] = {}
        group.handle(_Question, self._answer)
        group.handle(_Answer, self._note)

    def absentees(self, ranks: list[int], number: int | None) -> dict[int, str]:
        """Where each of these ranks is, leaving out those that wait in call `number` too."""
        group = self._group
        peers = {group.peers[rank]: rank for rank in ranks}
        with group.hub.lock:
            self._serial += 1
            self._answers = {}
            for peer in peers:
                group.tell(peer, _Question(self._serial))
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while peers.keys() - self._answers.keys() and time.monotonic() < give_up:
            time.sleep(0.002)
            group.hub.poll()
        places = {}
        for peer, rank in peers.items():
            answer, host = self._answers.get(peer), group.hub.peers[peer].host
            if answer is None:
                places[rank] = f"{group.place_of(rank)}; it is stopped, or holds the GIL"
            elif answer.number == 0:
                places[rank] = f"host {host}, no collective yet"
            elif not answer.is_inside:
                places[rank] = f"host {host}, last op {answer.label}"
            elif answer.number != number or len(peers) == 1:
                places[rank] = f"host {host}, inside {answer.label}"
        return places

    def _answer(self, peer: int, question: _Question, body: object) -> None:
        now = self._group.sequence
        last = label(now.kind, now.number, now.name)
        self._group.tell(peer, _Answer(question.serial, now.number, self._group.is_waiting, last))

    def _note(self, peer: int, answer: _Answer, body: object) -> None:
        if answer.serial == self._serial:
            self._answers[peer] = answer
