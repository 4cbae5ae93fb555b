"""Cancellation, which is one-way."""

from __future__ import annotations

from paradev.status import InvalidArgumentError


class CancellationToken:
    """Ends the ops that were started with it, or with any token made from it."""

    __slots__ = ("_is_set", "_parent")

    def __init__(self, parent: CancellationToken | None = None) -> None:
        if not isinstance(parent, CancellationToken | None):
            raise InvalidArgumentError(f"parent must be a CancellationToken, not {parent!r}")
        self._parent = parent
        self._is_set = False

    def cancel(self) -> None:
        self._is_set = True

    @property
    def cancelled(self) -> bool:
        token: CancellationToken | None = self
        while token and not token._is_set:
            token = token._parent
        return token is not None
