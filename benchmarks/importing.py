"""The time of a new Python that imports something, less that of one that imports nothing."""

import statistics
import subprocess
import sys
import time

from run import duration, table

TURNS = 21
NOTHING, NUMPY = "pass", "import numpy"
STATEMENTS = (NOTHING, NUMPY, "import paradev", "from paradev import ParallelDevice")


def seconds(statement: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", statement], check=True)
    return time.perf_counter() - start


def main() -> None:
    turns = [{statement: seconds(statement) for statement in STATEMENTS} for _ in range(TURNS)]
    times = {
        statement: statistics.median(turn[statement] - turn[NOTHING] for turn in turns)
        for statement in STATEMENTS[1:]
    }
    rows = ([f"`{name}`", duration(t), f"{t / times[NUMPY]:.2f}"] for name, t in times.items())
    table("Imports", ["Statement", "Time", "Against numpy"], rows)


if __name__ == "__main__":
    main()
