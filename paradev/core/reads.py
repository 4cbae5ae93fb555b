"""No derivative can follow a value that is read out of a tensor, so interpreters may object."""

from __future__ import annotations

import abc
from typing import Any

from paradev.core.interpreters import active


class Follower(abc.ABC):
    @abc.abstractmethod
    def check_read(self, tensor: Any, how: str) -> None: ...


def check_read(tensor: Any, how: str) -> None:
    for interpreter in active.stack:
        if isinstance(interpreter, Follower):
            interpreter.check_read(tensor, how)
