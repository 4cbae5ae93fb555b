"""A job with one rank on each host, which copies the vaults of some hosts to the others.

The supervisor runs it between two launches of the user's script, which it thereby spares a launch
on both the old hosts and the new. Its arguments are the hostnames of those that give.
"""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paradev.launcher.policy import OPENING_SECONDS, START_SECONDS
from paradev.parallel_device import ParallelDevice
from paradev.process import memory, syscalls, vault

_CHUNK_BYTES = 8 << 20
_RESERVE_BYTES = 64 << 20


class Holding(NamedTuple):
    hostname: str
    sizes: dict[str, int]


class Move(NamedTuple):
    giver: int
    taker: int
    name: str
    new_name: str
    size: int


def moves(holdings: Sequence[Holding], givers: Sequence[str]) -> Iterator[Move]:
    """Gives each file to the host with the least, or to the one with an earlier copy of it."""
    loads = {r: sum(h.sizes.values()) for r, h in enumerate(holdings) if h.hostname not in givers}
    for giver, (hostname, sizes) in enumerate(holdings):
        for name, size in sizes.items() if giver not in loads else ():
            new_name = f"{name}~{hostname}"
            taker = min(loads, key=lambda r: (new_name not in holdings[r].sizes, loads[r]))
            loads[taker] += size - holdings[taker].sizes.get(new_name, 0)
            yield Move(giver, taker, name, new_name, size)


def main(givers: Sequence[str]) -> None:
    held = vault.connect()
    assert held
    files = {name: file for name in held.names() if (file := held.open(name)) is not None}
    sizes = {name: os.fstat(file).st_size for name, file in files.items()}
    with ParallelDevice(timeout=START_SECONDS) as device:
        holdings = device.all_gather(Holding(socket.gethostname(), sizes), parts=True)
        for move in moves(holdings, givers):
            if device.rank == move.giver:
                _give(device, move, files[move.name])
            elif device.rank == move.taker:
                _take(device, move, held)


def _give(device: ParallelDevice, move: Move, file: int) -> None:
    for start in range(0, move.size, _CHUNK_BYTES):
        chunk = np.frombuffer(os.pread(file, _CHUNK_BYTES, start), np.uint8)
        device.recv(move.taker, timeout=OPENING_SECONDS)  # Or sends would pile up in memory.
        device.send(chunk, move.taker)


def _take(device: ParallelDevice, move: Move, held: vault.Vault) -> None:
    with open(syscalls.memfd_create("paradev-vault"), "wb") as file:
        for _ in range(0, move.size, _CHUNK_BYTES):
            device.send(None, move.giver)
            chunk = device.recv(move.giver, timeout=OPENING_SECONDS)
            if memory.available_bytes() < _RESERVE_BYTES:  # The kernel would kill, not refuse.
                sys.exit(f"{socket.gethostname()} has too little memory to take over held data")
            if chunk.any():
                file.write(chunk)
            else:  # A hole takes no memory.
                file.seek(len(chunk), os.SEEK_CUR)
        file.truncate()
        held.keep(move.new_name, file.fileno())


if __name__ == "__main__":
    main(sys.argv[1:])
