"""Times rivals by turns, on every rank at once."""

import json
import statistics
import time
from collections.abc import Callable

from mpi4py import MPI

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
