"""Step scopes, and the resources that kernels keep for a step or for the life of a device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from paradev.process.shielding import Lock
from paradev.status import FailedPreconditionError


class Resources:
    def __init__(self) -> None:
        self._held: dict[str, Any] = {}

    def get(self, name: str, create: Callable[[], Any]) -> Any:
        if name not in self._held:
            made = create()
            if self._held.setdefault(name, made) is not made:  # Another thread was faster.
                _close(made)
        return self._held[name]

    def free(self) -> None:
        """Closes those that have a `close`, newest first, even if one of them raises."""
        held, self._held = self._held, {}
        with contextlib.ExitStack() as stack:
            for resource in held.values():
                stack.callback(_close, resource)


def _close(resource: Any) -> None:
    if hasattr(resource, "close"):
        resource.close()


class StepScopes:
    def __init__(self) -> None:
        self.step_id: int | None = None
        self.resources = Resources()
        self._lock = Lock()
        self._depth = self._count = 0

    def start(self) -> int:
        with self._lock:
            self._depth += 1
            self._count += self._depth == 1
            self.step_id = self._count
            return self._count

    def end(self, drain: Callable[[], None]) -> None:
        with self._lock:
            if not self._depth:
                raise FailedPreconditionError("end_step() has no start_step() to match")
            self._depth -= 1
            if self._depth:
                return
            self.step_id, resources, self.resources = None, self.resources, Resources()
        try:
            drain()
        finally:
            resources.free()
