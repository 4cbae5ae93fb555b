"""Warnings about a State, each given once for the job."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterable

from paradev.checkpoints.codec import KeyPath


class Notices:
    """Remembers which warnings one State has had."""

    def __init__(self) -> None:
        self.is_first_rank = True
        self._given: set[Hashable] = set()

    def warn(self, topic: Hashable, text: str, *, is_own: bool = False) -> None:
        """Warns once for each topic. All ranks find the same, so only the first says it.

        What `is_own` to this rank is said here, whatever the rank.
        """
        if topic not in self._given and (is_own or self.is_first_rank):
            logging.getLogger("paradev").warning("paradev: %s", text)
        self._given.add(topic)


def name_path(path: KeyPath) -> str:
    return f"state.{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


def name_fields(names: Iterable[str]) -> str:
    return ", ".join(f"state.{name}" for name in names)
