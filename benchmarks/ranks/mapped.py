"""Seconds for each item of `device.map`, and of `mpi4py.futures` in the same job."""

import itertools
import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from mpi4py.futures import MPICommExecutor

import paradev
from paradev.cli.bench_ranks import WORLD, report

ROUNDS = 5
SECONDS = np.random.default_rng(0).exponential(1e-3, 500).tolist()


def compute(count: int) -> int:
    return sum(n * n for n in range(count))


def sleep(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


def timed(work: Callable[[], list[object]], expected: list[object]) -> float:
    start = time.perf_counter()
    results = work()
    seconds = time.perf_counter() - start
    assert results == expected
    return seconds / len(results)


def race(function: Callable[[Any], object], items: list[Any]) -> dict[str, float]:
    """Rank 0's times. The executor's start and end are off the clock."""
    expected = list(map(function, items))
    times: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        for transport, device in devices.items():
            WORLD.Barrier()
            times[transport].append(timed(partial(device.map, function, items), expected))
        for backoff, chunk in itertools.product((1e-3, 0), (1, 16)):
            with MPICommExecutor(WORLD, backoff=backoff) as pool:
                if pool is not None:
                    pool.submit(abs, 0).result()
                    results = partial(collect, pool, function, items, chunk)
                    times[f"futures {backoff} {chunk}"].append(timed(results, expected))
    return {name: statistics.median(found) for name, found in times.items()}


def collect(
    pool: Executor, function: Callable[[Any], object], items: list[Any], chunk: int
) -> list[object]:
    return list(pool.map(function, items, chunksize=chunk))


devices = {way: paradev.ParallelDevice(transport=way) for way in ("auto", "mpi")}
pace = WORLD.bcast(10_000 / min(timeit.repeat(partial(compute, 10_000), number=1)))
report("computing", race(compute, [int(seconds * pace) for seconds in SECONDS]))
report("sleeping", race(sleep, SECONDS))
report("empty", race(abs, list(range(2000))))
