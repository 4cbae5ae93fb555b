"""All-reduce of a dict beside a loop of `Allreduce`, and of an array beside Gloo."""

import os
import sys
import tempfile

import numpy as np

import paradev
from paradev.cli.bench_ranks import WORLD, contest, report, size_name, values

KIB, MIB = 2**10, 2**20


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


with paradev.ParallelDevice() as device:
    {"fusion": fusion, "gloo": gloo}[sys.argv[1]](device)
