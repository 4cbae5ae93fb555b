"""Checks and times the rows that a JSON file lists, with so many seconds for each way of a row."""

import functools
import gc
import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash
from mpi4py import MPI
from rows import OBJECTS, Row
from turns import WORLD, by_turns
from ways import ways

import paradev
from paradev.collectives.catalog import COLLECTIVES

MPI_OPS = {"max": MPI.MAX, "prod": MPI.PROD, "mean": MPI.SUM, "any": MPI.LOR, "bitwise_or": MPI.BOR}
NAMES = {
    **{name: getattr(np, name) for name in ("ascontiguousarray", "copyto", "empty", "negative")},
    "IN_PLACE": MPI.IN_PLACE,
    "ANY_SOURCE": MPI.ANY_SOURCE,
    "Waitall": MPI.Request.Waitall,
    "status": MPI.Status(),
    "gc": gc,
}


@functools.lru_cache(4)
def arrays(length: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """An input, and room for a result. Small integers reduce exactly in any order."""
    numbers = np.random.default_rng(WORLD.rank).integers(0, 60, min(length, 100_003))
    x = np.resize((numbers < 9 if dtype == "bool" else numbers).astype(dtype), length).copy()
    return x, np.ones_like(x)


def operands(row: Row, rank: int) -> dict[str, object]:
    """Gives `x` and `result` as they are before the first call, and what allocates a result."""
    record = COLLECTIVES.get(row.call)
    splits, joins = (record.splits, record.joins) if record else (False, False)
    if row.sample in OBJECTS:
        item: object = 1000 + rank
        if row.folds_objects:
            item = rank / 7, "best"
        elif row.sample == "object":
            item = {"step": rank, "loss": 0.25, "tag": "val"}
        return {"x": [item] * row.size if splits else item, "result": None}

    whole = max(1, row.nbytes // np.dtype(row.dtype).itemsize)
    part = max(1, whole // row.size)
    whole = part * row.size if splits or joins else whole
    given, length = part if joins > splits else whole, part if splits > joins else whole
    step = 2 if row.sample == "strided" else 1
    x, room = arrays(whole * step, row.dtype)
    x, room = x[: given * step : step], room[:length]
    result = None if row.variant == "fresh" else room
    if result is not None:  # What the last way left there must not pass for this one's result.
        room[:] = x if row.is_in_place else 0
    x = x.copy() if row.sample == "rewritten" else x
    return {"x": x, "result": result, "room": room, "length": length, "dtype": x.dtype}


def digest(result: object) -> object:
    if isinstance(result, np.ndarray):
        return result.dtype, result.shape, xxhash.xxh3_64_digest(np.ascontiguousarray(result))
    return result


def held(statement: str, names: dict[str, object], busy_seconds: float) -> float:
    """How long starting a call and ending it hold a caller who computes in between."""
    start, work = compile(statement, "<way>", "eval"), np.ones(4096)
    WORLD.Barrier()
    began = time.perf_counter()
    pending = eval(start, names)
    started = time.perf_counter()
    while (resumed := time.perf_counter()) < started + busy_seconds:
        np.sin(work)
    pending.Wait() if isinstance(pending, MPI.Request) else pending.join()
    return WORLD.allreduce(started - began + time.perf_counter() - resumed, MPI.MAX)


def overlap(statement: str, names: dict[str, object]) -> tuple[float, float]:
    """Gives `held` without computing, and with ten times as long to compute as that took."""
    alone = statistics.median(held(statement, names, 0) for _ in range(5))
    return alone, statistics.median(held(statement, names, 10 * alone) for _ in range(5))


def measure(row: Row, device: paradev.ParallelDevice, comm: MPI.Comm, seconds: float) -> dict:
    loops: dict[str, Callable[[int], object]] = {}
    digests, figures = [], {}
    for way, statement in ways(row, comm.rank).items():
        names = {**NAMES, **operands(row, comm.rank), "device": device, "comm": comm}
        names["op"] = MPI_OPS.get(row.sample)
        if row.sample == "overlap":
            figures[f"{way} alone"], figures[way] = overlap(statement, names)
        else:
            # A result lives until the next replaces it, as in a program, and is freed on the clock.
            timer = timeit.Timer(statement, "global result; gc.enable()", globals=names)
            timer.timeit(2)  # So two take turns, and the first write to each is far the slowest.
            loops[way] = timer.timeit
        if not way.startswith("copy"):
            digests.append(digest(names["result"]))
    figures |= by_turns(loops, seconds)
    for way, other in ("mpi", "mpi started"), ("copy", "copy fresh"):
        if other in figures:
            figures[way] = min(figures[way], figures.pop(other))
    is_right = all(found == digests[0] for found in digests)
    return figures | {"right": WORLD.allreduce(is_right, MPI.LAND)}


def main(path: str, seconds: str) -> None:
    rows = [Row(*fields) for fields in json.loads(Path(path).read_text())]
    # Rows of one size share their arrays.
    rows.sort(key=lambda row: (row.nbytes, row.dtype))
    for transport in "auto", "mpi":
        chosen = [row for row in rows if (row.sample == "mpi") == (transport == "mpi")]
        if not chosen:
            continue
        with paradev.ParallelDevice(transport=transport, timeout=60) as device:
            halves = device.split(device.rank % 2), WORLD.Split(device.rank % 2)
            for row in chosen:
                among = halves if row.sample == "sub-device" else (device, WORLD)
                figures = measure(row, *among, float(seconds))
                if WORLD.rank == 0:
                    print("RESULT", json.dumps([row, figures]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
