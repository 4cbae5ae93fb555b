"""The program of each rank that `spawn` starts."""

from __future__ import annotations

import os
import pickle
import socket
import sys

from paradev.controller import protocol, sockets
from paradev.controller.connections import CONTROLLER
from paradev.controller.sockets import SocketConnection
from paradev.controller.worker.server import Worker, greeting
from paradev.parallel_device import ParallelDevice


def serve(address: str) -> None:
    """Connects to the controller, opens a device as it says, and works for it until it leaves."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(f"\0{address}")
        if not sockets.is_own_user(sock):
            sys.exit("paradev: the controller's socket belongs to another user")
        sock.sendall(int(os.environ["PARADEV_MEMBER"]).to_bytes(4))
        connection = SocketConnection({CONTROLLER: sock})
        received: list[bytes | None] = []
        connection.receiver = lambda sender, data, arrays: received.append(data)
        while not received:
            connection.nap(1)
            connection.poll()
        if received[0] is None:
            return
        sys.path[:], options = pickle.loads(received[0])
        try:
            device = ParallelDevice(**pickle.loads(options))
        except Exception as error:
            connection.send(CONTROLLER, pickle.dumps((protocol.HELLO, protocol.failure_of(error))))
            return
        with device:
            worker = Worker(device, connection, may_spin=True)
            connection.receiver = worker.receive
            connection.send(CONTROLLER, pickle.dumps((protocol.HELLO, greeting(device))))
            worker.serve()


if __name__ == "__main__":
    serve(sys.argv[1])
