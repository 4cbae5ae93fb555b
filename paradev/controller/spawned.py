"""The program of each rank that `spawn` starts."""

from __future__ import annotations

import os
import pickle
import socket
import sys

from paradev.controller import protocol, sockets
from paradev.controller.links import CONTROLLER
from paradev.controller.sockets import SocketLink
from paradev.controller.worker.server import Worker, greeting
from paradev.parallel_device import ParallelDevice


def serve(address: str) -> None:
    """Connects to the controller, opens a device as it says, and works for it until it leaves."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0{address}")
        if not sockets.is_own_user(connection):
            sys.exit("paradev: the controller's socket belongs to another user")
        connection.sendall(int(os.environ["PARADEV_MEMBER"]).to_bytes(4))
        link = SocketLink({CONTROLLER: connection})
        received: list[bytes | None] = []
        link.receiver = lambda sender, data, arrays: received.append(data)
        while not received:
            link.nap(1)
            link.poll()
        if received[0] is None:
            return
        sys.path[:], options = pickle.loads(received[0])
        try:
            device = ParallelDevice(**pickle.loads(options))
        except Exception as error:
            link.send(CONTROLLER, pickle.dumps((protocol.HELLO, protocol.failure_of(error))))
            return
        with device:
            worker = Worker(device, link, may_spin=True)
            link.receiver = worker.receive
            link.send(CONTROLLER, pickle.dumps((protocol.HELLO, greeting(device))))
            worker.serve()


if __name__ == "__main__":
    serve(sys.argv[1])
