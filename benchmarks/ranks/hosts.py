"""All-reduce of float32 into out=, on both transports and with mpi4py, at the sizes given."""

import sys

import numpy as np

import paradev
from paradev.cli.bench_ranks import WORLD, contest, report, size_name


def all_reduce(device: paradev.ParallelDevice, plain: paradev.ParallelDevice, nbytes: int) -> None:
    x = np.random.default_rng(WORLD.rank).random(nbytes // 4, np.float32)
    out = np.zeros_like(x)
    times = contest(
        {
            "paradev": lambda: device.all_reduce(x, out=out),
            "without shared memory": lambda: plain.all_reduce(x, out=out),
            "mpi": lambda: WORLD.Allreduce(x, out),
            "mpi started": lambda: WORLD.Iallreduce(x, out).Wait(),
        }
    )
    report(size_name(nbytes), times)


with paradev.ParallelDevice() as device, paradev.ParallelDevice(transport="mpi") as plain:
    for size in sys.argv[1:]:
        all_reduce(device, plain, int(size))
