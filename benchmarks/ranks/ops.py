"""What the device adds to a small op."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import paradev
from paradev.cli.bench_ranks import contest, report

with paradev.ParallelDevice() as device, ThreadPoolExecutor(1) as pool:
    a, b = np.arange(16.0), np.ones(16)
    x, y = device.tensor(a), device.tensor(b)
    report("`x + y`, against numpy", contest({"paradev": lambda: x + y, "peer": lambda: a + b}))
    report(
        "`np.tanh(x)`, against numpy",
        contest({"paradev": lambda: np.tanh(x), "peer": lambda: np.tanh(a)}),
    )
    started = {
        "paradev": lambda: device.start_execute("add", x, y).join(),
        "peer": lambda: pool.submit(np.add, a, b).result(),
    }
    report("`start_execute` and `join`, against `ThreadPoolExecutor`", contest(started))
