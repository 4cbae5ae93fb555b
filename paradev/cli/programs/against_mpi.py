"""All-reduce of float32 through the public call, beside raw MPI. The arguments are sizes in bytes.

Rivals whose names start with "mpi" are ways to do the same with mpi4py; the fastest counts.
"""

import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from paradev.cli.programs.timing import WORLD, contest, report, size_name
from paradev.parallel_device import ParallelDevice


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
