"""Collectives on float32, through the public calls, beside raw MPI and Gloo.

Rivals whose names start with "mpi" are ways to do the same with mpi4py; the fastest counts.
"""

import os
import sys
import tempfile
from collections.abc import Callable

import numpy as np

import paradev
from paradev.cli.bench_ranks import WORLD, all_reduce, contest, report, size_name, values

KIB, MIB = 2**10, 2**20


def moves(device: paradev.ParallelDevice, nbytes: int) -> None:
    """`nbytes` is each rank's input. Every rank gets a new array, the root of a broadcast too."""
    x, size = values(nbytes), WORLD.size

    def new(length: int) -> np.ndarray:
        return np.empty(length, np.float32)

    def raw_broadcast() -> None:
        WORLD.Bcast(x.copy() if WORLD.rank == 0 else new(len(x)))

    given = x if WORLD.rank == 0 else None
    pairs = {
        "broadcast": (lambda: device.broadcast(given), raw_broadcast),
        "broadcast, MPI's root keeping its input": (
            lambda: device.broadcast(given),
            lambda: WORLD.Bcast(new(len(x)) if given is None else x),
        ),
        "all_gather": (
            lambda: device.all_gather(x),
            lambda: WORLD.Allgather(x, new(len(x) * size)),
        ),
        "reduce_scatter": (
            lambda: device.reduce_scatter(x),
            lambda: WORLD.Reduce_scatter_block(x, new(len(x) // size)),
        ),
        "all_to_all": (lambda: device.all_to_all(x), lambda: WORLD.Alltoall(x, new(len(x)))),
    }
    for name, (ours, raw) in pairs.items():
        report(f"{name}, {size_name(nbytes)}", contest({"paradev": ours, "mpi": raw}))

    # An input that never changes stays in the reader's cache, as no real one does.
    def on_new_data(work: Callable[[], object]) -> Callable[[], object]:
        return lambda: (np.negative(x, out=x), work())

    for name in "all_gather", "all_to_all":
        rivals = dict(zip(("paradev", "mpi"), map(on_new_data, pairs[name]), strict=True))
        report(f"rewrite the input, then {name}, {size_name(nbytes)}", contest(rivals))


def fusion(device: paradev.ParallelDevice) -> None:
    arrays = {f"layer{n}": values(256 + 16 * (n % 48)) for n in range(200)}
    outs = {name: np.zeros_like(x) for name, x in arrays.items()}

    def loop_into_out() -> None:
        for name, x in arrays.items():
            WORLD.Allreduce(x, outs[name])

    def loop_fresh() -> None:
        results = {}
        for name, x in arrays.items():
            results[name] = result = np.empty_like(x)
            WORLD.Allreduce(x, result)

    rivals = {"paradev": lambda: device.all_reduce(arrays, out=outs), "mpi": loop_into_out}
    report("200 arrays of 256 B to 1 KiB, out=", contest(rivals))
    rivals = {"paradev": lambda: device.all_reduce(arrays), "mpi": loop_fresh}
    report("200 arrays of 256 B to 1 KiB, fresh", contest(rivals))


def gloo(device: paradev.ParallelDevice) -> None:
    import torch
    import torch.distributed as dist

    def against_gloo(nbytes: int) -> None:
        x = values(nbytes)
        out, tensor = np.zeros_like(x), torch.zeros(len(x))
        rivals = {
            "paradev": lambda: device.all_reduce(x, out=out),
            "gloo": lambda: dist.all_reduce(tensor),
        }
        report(size_name(nbytes), contest(rivals, rounds=5))

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{WORLD.bcast(folder)}/store"
        dist.init_process_group("gloo", store, rank=WORLD.rank, world_size=WORLD.size)
        for nbytes in 8, 64 * KIB, MIB, 16 * MIB:
            against_gloo(nbytes)
        dist.destroy_process_group()
        WORLD.Barrier()


def main(suite: str, *sizes: str) -> None:
    with paradev.ParallelDevice(transport="mpi" if suite == "mpi_alone" else "auto") as device:
        if suite == "fusion":
            fusion(device)
        elif suite == "gloo":
            gloo(device)
        for nbytes in map(int, sizes):
            (moves if suite == "moves" else all_reduce)(device, nbytes)


if __name__ == "__main__":
    main(*sys.argv[1:])
