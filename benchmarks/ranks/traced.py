"""A training step with a full trace and without, and the recorder's share of a small all-reduce."""

import statistics
import sys
import time

import numpy as np
import psutil

import paradev
from paradev.cli.bench_ranks import WORLD, contest, report
from paradev.diagnostics.recorder import Category
from paradev.native._native import Span

# Longer than the interval at which a trace is shipped, so that its writing counts where it belongs.
SETTLING_SECONDS = 0.25


def recorder(device: paradev.ParallelDevice) -> None:
    x, out, category = np.ones(2, np.float32), np.zeros(2, np.float32), int(Category.COLLECTIVE)
    rivals = {
        "paradev": lambda: device.all_reduce(x, out=out, name="grads"),
        "mpi": lambda: WORLD.Allreduce(x, out),
        "record": lambda: Span(category, "all_reduce", "grads", 1, x).end(False),
        "nothing": lambda: None,
    }
    report("recorder", contest(rivals))


def training(device: paradev.ParallelDevice, steps: int, rounds: int) -> None:
    rng = np.random.default_rng(0)
    x, y, *weights = (
        device.tensor(rng.normal(0, 0.05, shape).astype(np.float32))
        for shape in [(128, 784), (128, 10), (784, 512), (512, 10)]
    )

    def seconds_per_step(is_traced: bool) -> float:
        with device.run_options(paradev.create_run_options(full_trace=is_traced)):
            device.barrier()
            start = time.perf_counter()
            for step in device.steps(paradev.State({}), count=steps):
                with step:
                    hidden = np.tanh(x @ weights[0])
                    error = (hidden @ weights[1] - y) / 128
                    back = (error @ weights[1].T) * (1 - hidden * hidden)
                    grads = device.all_reduce([x.T @ back, hidden.T @ error], op="mean")
                    weights[:] = [w - 0.01 * g for w, g in zip(weights, grads, strict=True)]
            seconds = time.perf_counter() - start
        time.sleep(SETTLING_SECONDS)
        return seconds / steps

    times = [(seconds_per_step(True), seconds_per_step(False)) for _ in range(rounds + 1)][1:]
    traced, plain = map(statistics.median, zip(*times, strict=True))
    report("step", {"traced": traced, "plain": plain})


def memory(device: paradev.ParallelDevice, supervisor: int, calls: int) -> None:
    def resident_after_calls() -> list[int]:
        for _ in range(calls // 1000):
            for _ in range(1000):
                device.all_reduce(1.0)
            time.sleep(0.02)
        return [psutil.Process(pid).memory_info().rss for pid in (None, supervisor)]

    with device.run_options(paradev.create_run_options(full_trace=True)):
        before, after = resident_after_calls(), resident_after_calls()
    report("growth", {"rank": after[0] - before[0], "supervisor": after[1] - before[1]})


def main(steps: int, rounds: int, calls: int) -> None:
    supervisor = next(p.pid for p in psutil.Process().parents() if "run" in p.cmdline())
    with paradev.ParallelDevice() as device:
        recorder(device)
        training(device, steps, rounds)
        memory(device, supervisor, calls)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
