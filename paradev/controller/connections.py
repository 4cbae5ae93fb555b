"""How messages get between a controller and its workers, and the connection under a launcher."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from paradev.status import Status, error_for
from paradev.transport.hub import Died, Hub
from paradev.transport.mailbox import Body, Undelivered
from paradev.values.arrays import Array, bytes_of, dtype_code

Receiver = Callable[[int, bytes | None, list[Array]], None]
"""Takes a member, and its message with the arrays beside it. None means that it is gone."""

CONTROLLER = -1
"""The member that a worker sends to."""

_LONGEST_NAP = 5e-3


class LostArrays(list[Array]):
    """Stands for arrays that could not be received, and fails whatever needs them."""

    def __init__(self, status: Status) -> None:
        self._status = status

    def _fail(self, *index: object) -> NoReturn:
        status = self._status
        raise error_for(status.code, f"an array could not be received: {status.message}")

    __iter__ = __getitem__ = _fail


def warn_of_severance(member: int, reason: object) -> None:
    """Says why a peer counts as dead: after a lost message, the ends would not be in step."""
    sender = "the controller" if member == CONTROLLER else f"rank {member}"
    logging.getLogger("paradev").error(
        "paradev could not take in a message from %s, and treats it as dead: %s", sender, reason
    )


class Connection(Protocol):
    """Carries messages, in order for each member. Any thread may use it, and no call waits."""

    def send(self, member: int, message: bytes, arrays: Sequence[Array] = ()) -> None:
        """Sends a message. The arrays are C-contiguous, and must not change while it is busy."""

    def poll(self) -> bool:
        """Moves bytes, gives the receiver what has arrived, and says whether anything moved."""

    def nap(self, seconds: float) -> None:
        """Looks for deaths, and sleeps until it is worth polling, at most for that long."""

    @property
    def is_busy(self) -> bool: ...


class HubConnections:
    """A rank's two connections over MPI. Peer 0 is both the controller and a worker."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.addresses: list[int] = []
        self.to_workers, self.to_controller = (
            _HubConnection(self, False),
            _HubConnection(self, True),
        )
        self._arrays: defaultdict[int, list[Array]] = defaultdict(list)
        self.address = hub.listen(self._on_message)

    def _on_message(self, peer: int, message: Any, body: Body) -> None:
        if isinstance(message, Undelivered):
            warn_of_severance(CONTROLLER if self.hub.own else peer, message.status.message)
        if isinstance(message, Died | Undelivered):
            if self.hub.own == 0:
                self.to_workers.receiver(peer, None, [])
            elif peer == 0:
                self.to_controller.receiver(CONTROLLER, None, [])
        elif isinstance(body, Status):
            self._arrays[peer] = LostArrays(body)
        elif body is not None:
            self._arrays[peer].append(np.ndarray(message[1], message[0], body))
        elif message[0]:
            self.to_workers.receiver(peer, message[1], self._arrays.pop(peer, []))
        else:
            self.to_controller.receiver(CONTROLLER, message[1], self._arrays.pop(peer, []))


class _HubConnection:
    def __init__(self, connections: HubConnections, is_upward: bool) -> None:
        self._connections, self._hub, self._is_upward = connections, connections.hub, is_upward
        self.receiver: Receiver = lambda member, message, arrays: None
        self.poll = connections.hub.receive

    def send(self, member: int, message: bytes, arrays: Sequence[Array] = ()) -> None:
        hub, peer = self._hub, max(member, 0)
        address = self._connections.addresses[peer]
        bodies = [bytes_of(a.copy() if peer == hub.own else a) for a in arrays] if arrays else ()
        with hub.lock:
            for array, body in zip(arrays, bodies, strict=True):
                hub.send(peer, address, (dtype_code(array.dtype), array.shape), body)
            hub.send(peer, address, (self._is_upward, message))

    def nap(self, seconds: float) -> None:
        time.sleep(min(seconds, _LONGEST_NAP))
        self._hub.poll()

    @property
    def is_busy(self) -> bool:
        return self._hub.is_busy
