"""What a step adds: its commit, and the fixed order of `step.sum`."""

import tracemalloc
from collections.abc import Callable

import numpy as np

import paradev
from paradev.cli.bench_ranks import contest, report

MIB = 2**20
gradients = {f"layer{n}": np.random.default_rng(n).random(MIB, np.float32) for n in range(4)}


def gradient(shard: int) -> dict[str, np.ndarray]:
    """As cheap as a function that makes new arrays can be, which is the hardest case for us."""
    return {name: value * np.float32(shard) for name, value in gradients.items()}


def add_then_all_reduce() -> object:
    first, *others = np.array_split(np.arange(8), device.size)[device.rank]
    total = gradient(first)
    for shard in others:
        for name, value in gradient(shard).items():
            total[name] += value
    return device.all_reduce(total)


def empty_step() -> None:
    with next(steps):
        state.small = state.small


def peak_mib(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / MIB


with paradev.ParallelDevice() as device:
    fields = {"small": {f"w{n}": np.ones(100) for n in range(10)}, "large": np.ones(8 * MIB)}
    state = paradev.State(fields, save_every=10**9)
    steps = device.steps(state)
    report(
        "a commit, against a 5 ms step",
        {"paradev": contest({"paradev": empty_step})["paradev"], "peer": 5e-3},
    )
    report("allocated by a commit of 64 MiB of unchanged state", {"MiB": peak_mib(empty_step)})
    with next(steps) as step:
        rivals = {"paradev": lambda: step.sum(gradient, range(8)), "peer": add_then_all_reduce}
        report("`step.sum` of 16 MiB, against adding and `all_reduce`", contest(rivals, rounds=15))
        for count in 8, 32, 128:
            peak = peak_mib(lambda count=count: step.sum(gradient, range(count)))
            report(f"peak of `step.sum` of 16 MiB over {count} shards", {"MiB": peak})
        step.stop()
    next(steps, None)
