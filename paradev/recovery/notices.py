"""Warnings about a State, each given once for the job."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterable
from typing import Any

KeyPath = tuple[Any, ...]
"""A field's name, and the keys and indices that lead into it."""


class Notices:
    def __init__(self) -> None:
        self.is_first_rank = True
        self._given: set[Hashable] = set()

    def warn(self, topic: Hashable, text: str, *, is_own: bool = False) -> None:
        """All ranks find the same, and the first says it, unless it `is_own` to this rank."""
        if topic not in self._given and (is_own or self.is_first_rank):
            logging.getLogger("paradev").warning("paradev: %s", text)
        self._given.add(topic)


def name_path(path: KeyPath) -> str:
    return f"state.{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


def name_fields(names: Iterable[str]) -> str:
    return ", ".join(f"state.{name}" for name in names)
