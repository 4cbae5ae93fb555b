"""What the ranks of `paradev bench` run: all-reduce of float32 beside raw MPI.

The arguments are sizes in bytes. Rivals are timed by turns, on every rank at once. Those whose
names start with "mpi" are ways to do the same with mpi4py, and the fastest of them counts.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from paradev.parallel_device import ParallelDevice

WORLD = MPI.COMM_WORLD
ROUNDS = 9
TURN_SECONDS = 0.02


def _time(work: Callable[[], object], repeats: int) -> float:
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    seconds: float = WORLD.allreduce(time.perf_counter() - start, MPI.MAX)
    return seconds / repeats


def contest(rivals: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """Each rival's median seconds per call, on the slowest rank."""
    repeats = {}
    for name, work in rivals.items():
        _time(work, 2)
        repeats[name] = max(2, int(TURN_SECONDS / _time(work, 3)))
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            times[name].append(_time(work, repeats[name]))
    return {name: statistics.median(found) for name, found in times.items()}


def report(row: str, figures: dict[str, float]) -> None:
    if WORLD.rank == 0:
        print("RESULT", json.dumps([row, figures]), flush=True)


def size_name(nbytes: int) -> str:
    for unit, scale in ("MiB", 2**20), ("KiB", 2**10):
        if nbytes >= scale:
            return f"{nbytes // scale} {unit}"
    return f"{nbytes} B"


def values(nbytes: int) -> NDArray[np.float32]:
    return np.random.default_rng(WORLD.rank).random(nbytes // 4, np.float32)


def all_reduce(device: ParallelDevice, nbytes: int) -> None:
    x = values(nbytes)
    out = np.zeros_like(x)
    ours, blocking, started, new = (
        device.all_reduce,
        WORLD.Allreduce,
        WORLD.Iallreduce,
        np.empty_like,
    )
    into_out: dict[str, Callable[[], object]] = {
        "paradev": lambda: ours(x, out=out),
        "mpi": lambda: blocking(x, out),
        "mpi started": lambda: started(x, out).Wait(),
        "copy": lambda: np.copyto(out, x),
    }
    report(f"{size_name(nbytes)}, out=", contest(into_out))
    fresh: dict[str, Callable[[], object]] = {
        "paradev": lambda: ours(x),
        "mpi": lambda: blocking(x, new(x)),
        # The request does not keep the new array alive, so a name must.
        "mpi started": lambda: (started(x, result := new(x)).Wait(), result),
        "copy": x.copy,
    }
    report(f"{size_name(nbytes)}, fresh", contest(fresh))


def main(*sizes: str) -> None:
    with ParallelDevice() as device:
        for nbytes in sizes:
            all_reduce(device, int(nbytes))


if __name__ == "__main__":
    main(*sys.argv[1:])
