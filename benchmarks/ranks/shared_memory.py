"""Shared memory for each rank, under large payloads and with every pair talking.

The argument is the payload in MiB. Undelivered messages are held somewhere, so the growth of the
ranks' private memory is given too.
"""

import sys
from pathlib import Path

import numpy as np
from turns import WORLD

import paradev
from paradev.cli.bench_ranks import report

MIB = 2**20


def kernel_figure(path: str, name: str) -> int:
    """One of the sizes that a file in /proc lists, in bytes."""
    return 1024 * int(Path(path).read_text().partition(f"\n{name}:")[2].split()[0])


def mapped() -> int:
    """The bytes of paradev's shared files that any rank has mapped, touched or not."""
    own = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "memfd:paradev" in line:
            addresses, _, offset, _, inode = line.split()[:5]
            start, end = (int(address, 16) for address in addresses.split("-"))
            own.append((inode, int(offset, 16) + end - start))
    # Sorted, each file's furthest end comes last.
    return sum(dict(sorted(WORLD.allreduce(own))).values())


def in_use() -> dict[str, int]:
    """What all ranks hold. The kernel counts shared memory for the machine, MPI's included."""
    WORLD.Barrier()
    return {
        "shared": kernel_figure("/proc/meminfo", "Shmem"),
        "mapped": mapped(),
        "private": WORLD.allreduce(kernel_figure("/proc/self/status", "RssAnon")),
    }


def note(moment: str) -> None:
    report(moment, {name: (n - before[name]) / WORLD.size / MIB for name, n in in_use().items()})


payload = int(sys.argv[1])
rank, size = WORLD.rank, WORLD.size
x = np.full((size, payload * MIB // 4 // size), rank, np.float32)
out = np.ones_like(x)
before = in_use()
with paradev.ParallelDevice() as device:
    note("once the device is open")

    assert device.all_reduce(x, out=out)[-1, -1] == sum(range(size))
    assert device.broadcast(x, out=out)[-1, -1] == 0
    assert device.all_gather(x[:1], out=out)[-1, -1] == size - 1
    assert device.all_to_all(x, out=out)[-1, -1] == size - 1
    left = (rank - 1) % size
    assert device.send_recv(x, dest=(rank + 1) % size, source=left, out=out)[-1, -1] == left
    note(f"after collectives and a ring of {payload} MiB")

    peers = [peer for peer in range(size) if peer != rank]
    lengths = 2, 1024, x.shape[1]
    for peer in peers:
        for length in lengths:
            device.send(x[peer, :length], peer)
    device.barrier()
    note(f"with three messages between every pair, {payload} MiB a rank, not yet received")

    for peer in peers:
        for length in lengths:
            assert device.recv(peer, out=out[peer, :length])[-1] == peer
    note("once they are received")
