"""A device's sends and receives, as users call them."""

from __future__ import annotations

from typing import Any, Literal, TypedDict, Unpack, overload

from paradev.core.backend import PerRank
from paradev.core.pending import PendingOp
from paradev.methods.base import DeviceBase
from paradev.native._native import DECLINED


class _Options(TypedDict, total=False):
    name: str | None
    timeout: float | None


class _Receiving(_Options, total=False):
    out: object


class PairMethods(DeviceBase):
    """The calls between two ranks."""

    @overload
    def send(
        self, x: object, dest: PerRank, *, wait: Literal[True] = ..., **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def send(
        self, x: object, dest: PerRank, *, wait: Literal[False], **options: Unpack[_Options]
    ) -> PendingOp[None]: ...
    @overload
    def send(self, x: object, dest: PerRank, *, wait: bool, **options: Unpack[_Options]) -> Any: ...
    def send(
        self,
        x: object,
        dest: PerRank,
        *,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Sends a copy of any picklable value, without waiting for the receiver.

        Messages match in order for each pair of ranks and name. A rank may send to itself, and a
        peer of None is skipped. A controller passes a list with a peer for each rank.

        ```python
        device.send("hello", (device.rank + 1) % device.size)
        assert device.recv((device.rank - 1) % device.size) == "hello"
        ```
        """
        if self._post and wait is True:
            result = self._post[False, x, dest, None, None, name, timeout]
            if result is not DECLINED:
                return result
        call = self._backend.send if wait else self._backend.start_send
        return call(x, dest, name, timeout)

    @overload
    def recv(
        self, source: PerRank, *, wait: Literal[False], **options: Unpack[_Receiving]
    ) -> PendingOp[Any]: ...
    @overload
    def recv(self, source: PerRank, *, wait: bool = ..., **options: Unpack[_Receiving]) -> Any: ...
    def recv(
        self,
        source: PerRank,
        *,
        out: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Waits for the next value that `source` has sent under this name, and gives it.

        `out` takes the value and is returned. If it does not fit, the call raises and leaves the
        message to be received. A source of None gives `out` untouched.

        With `wait=False` it holds up no other call. Receives that could take the same message match
        in the order of their issue.

        ```python
        pending = device.recv(device.rank, wait=False)
        device.send("hello", device.rank)
        assert pending.join() == "hello"
        ```
        """
        if self._post and wait is True:
            result = self._post[False, None, None, source, out, name, timeout]
            if result is not DECLINED:
                return result
        call = self._backend.recv if wait else self._backend.start_recv
        return call(source, out, name, timeout)

    @overload
    def send_recv(
        self,
        x: object,
        *,
        dest: PerRank,
        source: PerRank,
        wait: Literal[False],
        **options: Unpack[_Receiving],
    ) -> PendingOp[Any]: ...
    @overload
    def send_recv(
        self,
        x: object,
        *,
        dest: PerRank,
        source: PerRank,
        wait: bool = ...,
        **options: Unpack[_Receiving],
    ) -> Any: ...
    def send_recv(
        self,
        x: object,
        *,
        dest: PerRank,
        source: PerRank,
        out: object = None,
        name: str | None = None,
        timeout: float | None = None,
        wait: bool = True,
    ) -> object:
        """Does a `send` and then a `recv`.

        ```python
        right, left = (device.rank + 1) % device.size, (device.rank - 1) % device.size
        assert device.send_recv(device.rank, dest=right, source=left) == left
        ```
        """
        if self._post and wait is True:
            result = self._post[False, x, dest, source, out, name, timeout]
            if result is not DECLINED:
                return result
        call = self._backend.send_recv if wait else self._backend.start_send_recv
        return call(x, dest, source, out, name, timeout)

    @overload
    def recv_any(
        self, *, wait: Literal[True] = ..., **options: Unpack[_Options]
    ) -> tuple[int, Any]: ...
    @overload
    def recv_any(
        self, *, wait: Literal[False], **options: Unpack[_Options]
    ) -> PendingOp[tuple[int, Any]]: ...
    @overload
    def recv_any(self, *, wait: bool, **options: Unpack[_Options]) -> Any: ...
    def recv_any(
        self, *, name: str | None = None, timeout: float | None = None, wait: bool = True
    ) -> object:
        """Waits for a value that any rank has sent under this name, and gives that rank and it.

        A peer's death raises `UnavailableError`, after which what the others have sent can still be
        received. Peers that have left in good order are ignored, while any remains.

        ```python
        device.send(device.rank**2, 0)
        if device.rank == 0:
            squares = dict(device.recv_any() for _ in range(device.size))
        ```
        """
        if self._post and wait is True:
            result = self._post[True, None, None, None, None, name, timeout]
            if result is not DECLINED:
                return result
        call = self._backend.recv_any if wait else self._backend.start_recv_any
        return call(name, timeout)
