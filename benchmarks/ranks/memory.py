"""Growth in resident memory over long runs, after a tenth of each as a warm-up."""

import contextlib
import gc
from collections.abc import Callable

import numpy as np
import psutil

import paradev
from paradev.cli.bench_ranks import WORLD, report

MIB = 2**20


def growth(row: str, work: Callable[[], object], count: int) -> None:
    def resident_after(repeats: int) -> int:
        for _ in range(repeats):
            work()
        gc.collect()
        return int(psutil.Process().memory_info().rss)

    before = resident_after(count // 10)
    report(row, {"MiB": max(WORLD.allgather(resident_after(count) - before)) / MIB})


def measure(transport: str) -> None:
    lengths, data = np.random.default_rng(0), np.ones(MIB, np.float32)

    def abort_and_reset() -> None:
        if device.rank == 1:
            device.abort_collectives(paradev.Code.DATA_LOSS, "on purpose")
        with contextlib.suppress(paradev.DataLossError):
            device.all_reduce(data)
        device.reset_collectives()
        device.all_reduce(data[:1000])

    def open_and_close() -> None:
        with paradev.ParallelDevice(transport=transport) as other:
            other.barrier()

    with paradev.ParallelDevice(transport=transport) as device:
        growth(
            f"growth over 10,000 calls of 4 B to 4 MiB, {transport}",
            lambda: device.all_reduce(data[: int(2 ** lengths.uniform(0, 20))]),
            10_000,
        )
        growth(f"growth over 500 aborts and resets, {transport}", abort_and_reset, 500)
    growth(f"growth over 3,000 devices, {transport}", open_and_close, 3000)


measure("auto")
measure("mpi")
