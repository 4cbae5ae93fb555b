"""A device's sends and receives, as users call them."""

from __future__ import annotations

from typing import Any

from paradev.core.backend import PerRank
from paradev.methods.base import DeviceBase


class PairMethods(DeviceBase):
    """The calls between two ranks."""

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
