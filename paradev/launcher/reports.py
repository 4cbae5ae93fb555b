"""Gathers what several ranks have in common into one message."""

import math
import time

from paradev.diagnostics.flight import without_record
from paradev.launcher.relay import Relay
from paradev.status import name_ranks

_GATHER_SECONDS = 0.5


class Reports:
    """Holds each message briefly, in case other ranks have the same to say."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._held: dict[tuple[str, bool], list[int]] = {}
        self._printed: dict[str, list[int]] = {}
        self._first_told: dict[str, str] = {}
        self.deadline = math.inf

    def notice(self, message: str, ranks: list[int]) -> None:
        """`{}` in the message stands for the ranks."""
        self._hold(message, ranks, is_traceback=False)

    def traceback(self, text: str, rank: int) -> None:
        text = self._first_told.setdefault(without_record(text), text)
        if text in self._printed:
            self.notice(f"{{}} failed just as {name_ranks(self._printed[text])} did", [rank])
        else:
            self._hold(text, [rank], is_traceback=True)

    def flush(self) -> None:
        for (text, is_traceback), ranks in self._held.items():
            ranks.sort()
            if is_traceback:
                self._printed[text] = ranks
                self._relay.traceback(ranks, text)
            else:
                self._relay.notice(text.format(name_ranks(ranks)))
        self._held.clear()
        self.deadline = math.inf

    def _hold(self, text: str, ranks: list[int], *, is_traceback: bool) -> None:
        if ranks:
            self._held.setdefault((text, is_traceback), []).extend(ranks)
            self.deadline = min(self.deadline, time.monotonic() + _GATHER_SECONDS)
