"""A traced function of 100 ops from a controller, against streaming the same ops."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import paradev

TARGET = 3


def hundred_ops(x: Any) -> Any:
    for _ in range(50):
        x = x * 0.5 + 1.0
    return x


def seconds_per_call(device: Any, function: Callable[[Any], Any], x: Any, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        x = function(x)
    device.sync()
    return (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--calls", type=int, default=100)
    options = parser.parse_args()
    rivals = {"streamed": hundred_ops, "traced": paradev.function(hundred_ops)}
    print("| 100 ops on 64 floats, 2 ranks | Streamed | Traced | Speed-up | Target |")
    print("|---|---|---|---|---|")
    with paradev.spawn(2) as device:
        x = device.shard(np.arange(128.0))
        np.testing.assert_array_equal(*[device.unpack(rival(x)) for rival in rivals.values()])
        rows = [("calls in a row", options.calls, 1), ("each call awaited", 1, options.calls)]
        for label, calls, repeats in rows:
            times: dict[str, list[float]] = {name: [] for name in rivals}
            for _ in range(options.rounds * repeats):
                for name, rival in rivals.items():
                    times[name].append(seconds_per_call(device, rival, x, calls))
            streamed, traced = (statistics.median(found) * 1e6 for found in times.values())
            ratio = streamed / traced
            print(f"| {label} | {streamed:.0f} µs | {traced:.0f} µs | {ratio:.1f} | {TARGET} |")


if __name__ == "__main__":
    main()
