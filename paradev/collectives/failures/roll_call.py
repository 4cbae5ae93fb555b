"""Finds out who is holding up a wait. Each rank's progress thread answers for it."""

from __future__ import annotations

import itertools
import time
from typing import TYPE_CHECKING, NamedTuple

from paradev.collectives.description import label
from paradev.process import clock

if TYPE_CHECKING:
    from paradev.collectives.group import Group

_PATIENCE_SECONDS = 0.5


class _Question(NamedTuple):
    serial: int


class _Answer(NamedTuple):
    serial: int
    number: int
    finished: int
    is_inside: bool
    label: str


class RollCall:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._serials = itertools.count()
        self._answers: dict[int, dict[int, _Answer]] = {}  # by serial: threads may ask at once
        group.handle(_Question, self._answer)
        group.handle(_Answer, self._note)

    def absentees(self, ranks: list[int], number: int | None) -> tuple[dict[int, str], list[int]]:
        """Where each of these ranks is, leaving out those that wait in call `number` too. Also
        gives those that did not answer.

        Across hosts a rank that stops halfway lets some finish the call and leaves others in it.
        Those that have done their part are not named, nor those that wait for a rank that is.
        """
        group = self._group
        peers = {group.peers[rank]: rank for rank in ranks}
        answers = self._ask(set(peers))
        places: dict[int, str] = {}
        waiting = places if number is None else {}
        for peer, rank in peers.items():
            answer, host = answers.get(peer), group.hub.peers[peer].host
            if answer is None:
                places[rank] = f"{group.place_of(rank)}; it is stopped, or holds the GIL"
            elif number is not None and answer.finished >= number:
                continue
            elif answer.number == 0:
                places[rank] = f"host {host}, no collective yet"
            elif not answer.is_inside:
                places[rank] = f"host {host}, last op {answer.label}"
            elif answer.number != number or len(peers) == 1:
                waiting[rank] = f"host {host}, inside {answer.label}"
        return places or waiting, [rank for peer, rank in peers.items() if peer not in answers]

    def _ask(self, peers: set[int]) -> dict[int, _Answer]:
        serial, give_up = next(self._serials), clock.awake() + _PATIENCE_SECONDS
        answers = self._answers[serial] = {}
        try:
            for peer in peers:
                self._group.tell(peer, _Question(serial))
            while len(answers) < len(peers) and clock.awake() < give_up:
                time.sleep(0.002)
                self._group.hub.poll()
        finally:
            del self._answers[serial]
        return answers

    def _answer(self, peer: int, question: _Question, body: object) -> None:
        group, now = self._group, self._group.sequence
        last = label(now.kind, now.number, now.name)
        answer = _Answer(question.serial, now.number, group.finished, group.is_waiting, last)
        group.tell(peer, answer)

    def _note(self, peer: int, answer: _Answer, body: object) -> None:
        self._answers.get(answer.serial, {})[peer] = answer
