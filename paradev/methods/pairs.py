"""A device's sends and receives, as users call them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from paradev.collectives.express import express_method
from paradev.collectives.pairs import FIELDS
from paradev.core.backend import PerRank
from paradev.methods.base import DeviceBase

F = TypeVar("F", bound=Callable[..., object])


def express_pair(function: F) -> F:
    return express_method(function, "_post", function.__name__ == "recv_any", FIELDS)


class PairMethods(DeviceBase):
    """The calls between two ranks."""

    @express_pair
    def send(
        self, x: object, dest: PerRank, *, name: str | None = None, timeout: float | None = None
    ) -> None:
        """Sends a copy of any picklable value, without waiting for the receiver.

        Messages match in order for each pair of ranks and name. A rank may send to itself, and a
        peer of None is skipped. A controller passes a list with a peer for each rank.

        ```python
        device.send("hello", (device.rank + 1) % device.size)
        assert device.recv((device.rank - 1) % device.size) == "hello"
        ```
        """
        self._backend.send(x, dest, name, timeout)

    @express_pair
    def recv(
        self,
        source: PerRank,
        *,
        out: object = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Waits for the next value that `source` has sent under this name, and gives it.

        `out` takes the value and is returned. If it does not fit, the call raises and leaves the
        message to be received. A source of None gives `out` untouched.
        """
        return self._backend.recv(source, out, name, timeout)

    @express_pair
    def send_recv(
        self,
        x: object,
        *,
        dest: PerRank,
        source: PerRank,
        out: object = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Does a `send` and then a `recv`.

        ```python
        right, left = (device.rank + 1) % device.size, (device.rank - 1) % device.size
        assert device.send_recv(device.rank, dest=right, source=left) == left
        ```
        """
        return self._backend.send_recv(x, dest, source, out, name, timeout)

    @express_pair
    def recv_any(self, *, name: str | None = None, timeout: float | None = None) -> tuple[int, Any]:
        """Waits for a value that any rank has sent under this name, and gives that rank and it.

        A peer's death raises `UnavailableError`, after which what the others have sent can still be
        received. Peers that have left in good order are ignored, while any remains.

        ```python
        device.send(device.rank**2, 0)
        if device.rank == 0:
            squares = dict(device.recv_any() for _ in range(device.size))
        ```
        """
        return self._backend.recv_any(name, timeout)
