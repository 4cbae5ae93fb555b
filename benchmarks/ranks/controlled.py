"""A controller's costs, by turns with their peers. `--far` keeps to the chains of ops."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
from mpi4py.futures import MPICommExecutor

import paradev
from paradev.cli.bench_ranks import WORLD, report

MIB = 2**20
ROUNDS = 5
IS_FAR = "--far" in sys.argv
PARTS = [np.full(8 * MIB, rank, np.float32) for rank in range(2)]
times: defaultdict[str, list[float]] = defaultdict(list)


def clock(name: str, work: Callable[[], object], count: int = 1) -> None:
    start = time.perf_counter()
    work()
    times[name].append((time.perf_counter() - start) / count)


def chain(device: Any, count: int) -> None:
    x = device.mirror(np.zeros(4))
    for _ in range(count):
        x = x + 1.0
    assert x.numpy()[0] == count


def drive(device: Any, way: str) -> None:
    chain(device, 100)
    clock(f"{way} streaming", lambda: chain(device, 10_000), 10_000)
    count = 200 if IS_FAR else 2000
    with device.executor_scope(paradev.Executor(streaming=False)):
        clock(f"{way} waiting", lambda: chain(device, count), count)
    for _ in range(0 if IS_FAR else 3):
        clock(f"{way} packing", lambda: device.unpack(device.pack(PARTS)))


def tasks(pool: Any, count: int) -> None:
    x = np.zeros(4)
    for _ in range(count):
        x = pool.submit(np.add, x, 1.0).result()


def send_and_receive() -> None:
    """What packing and unpacking do: each part goes to new memory on its rank, and comes back."""
    if WORLD.rank == 0:
        WORLD.Send(PARTS[1], 1)
        found = [PARTS[0].copy().copy(), np.empty_like(PARTS[1])]
        WORLD.Recv(found[1], 1)
    else:
        WORLD.Recv(part := np.empty_like(PARTS[1]), 0)
        WORLD.Send(part, 0)


def peers() -> None:
    with MPICommExecutor(backoff=0) as pool:
        if pool:
            tasks(pool, 100)
            clock("futures", lambda: tasks(pool, 1000), 1000)
    for _ in range(3):
        WORLD.Barrier()
        clock("raw", send_and_receive)


def growth(device: Any) -> None:
    def resident() -> list[int]:
        found = device.unpack(device.run(lambda own: psutil.Process().memory_info().rss))
        return [psutil.Process().memory_info().rss, *found]

    chain(device, 100_000)
    before = resident()
    chain(device, 1_000_000)
    controller, *workers = [(b - a) / MIB for a, b in zip(before, resident(), strict=True)]
    report("growth", {"controller": controller, "workers": max(workers)})


def with_spawned(work: Callable[[Any], None]) -> None:
    if WORLD.rank == 0:
        with paradev.spawn(2) as device:
            work(device)
    request = WORLD.Ibarrier()
    while not request.Test():  # A blocking barrier would take a core from the workers.
        time.sleep(0.05)


for _ in range(ROUNDS):
    paradev.control(lambda device: drive(device, "control"))
    if not IS_FAR:
        peers()
        with_spawned(lambda device: drive(device, "spawn"))
report("seconds", {name: statistics.median(found) for name, found in times.items()})
if not IS_FAR:
    with_spawned(growth)
