"""What diagnosis costs: the recorder, a full trace, and a report on a million events.

Give `quick` for tiny counts.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launching import PROGRAMS, Results
from run import duration, table

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from diagnostics.browser import open_page, start_browser
from diagnostics.traces import collective, shipment

from paradev.diagnostics.timeline import Timeline
from paradev.diagnostics.trace_file import TraceWriter

RANKS, BATCH = 4, 1000


def paradev(folder: Path, *words: object) -> str:
    command = [sys.executable, "-m", "paradev", *map(str, words)]
    env = os.environ | {"OMP_NUM_THREADS": "1", "OMPI_MCA_mpi_yield_when_idle": "0"}
    return subprocess.run(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True, check=True, timeout=600
    ).stdout


def in_job(folder: Path, *counts: int) -> Results:
    lines = paradev(folder, "run", "-n", 2, PROGRAMS / "traced.py", *counts).splitlines()
    return dict(json.loads(line.partition("RESULT")[2]) for line in lines if "RESULT" in line)


def write_trace(path: Path, events: int) -> None:
    """Each call is an event, and so are its wait and its transfer."""
    timeline = Timeline(TraceWriter(path))
    for first in range(0, events // (3 * RANKS - 1), BATCH):
        for rank in range(RANKS):
            calls = [
                collective(n, n * 10**6 + (n + rank) % RANKS * 10**5, n * 10**6 + 456_789, RANKS)
                for n in range(first + 1, first + 1 + BATCH)
            ]
            timeline.add(shipment(rank, first, calls, now=0))


def report_rows(folder: Path, events: int) -> list[list[str]]:
    write_trace(folder / "big.json", events)
    start = time.perf_counter()
    paradev(folder, "report", "big.json")
    rows = [[f"writing the report on {events:,} events", duration(time.perf_counter() - start), ""]]
    if shutil.which("chromium"):
        with start_browser(folder / "profile") as browser:
            browser.get("about:blank")
            seconds = open_page(browser, folder / "big.html")
        rows.append(["opening it in Chromium, until drawn", duration(seconds), "under 5 s"])
    return rows


def main(is_quick: bool) -> None:
    steps, rounds, calls, events = (5, 1, 1000, 10**4) if is_quick else (200, 7, 50_000, 10**6)
    with tempfile.TemporaryDirectory() as name:
        found = in_job(Path(name), steps, rounds, calls)
        small, step = found["recorder"], found["step"]
        rows = [
            ["one record, made from Python", duration(small["record"] - small["nothing"]), ""],
            ["8 B all-reduce with the recorder", duration(small["paradev"]), ""],
            ["its speed-up over Open MPI", f"{small['mpi'] / small['paradev']:.2f}", ""],
            ["a step of a 784-512-10 network", duration(step["plain"]), ""],
            ["what a full trace adds", f"{step['traced'] / step['plain'] - 1:.1%}", "under 5%"],
            *(
                [f"growth of the {who} over {calls:,} more calls", f"{grown / 2**20:.1f} MiB", ""]
                for who, grown in found["growth"].items()
            ),
            *report_rows(Path(name), events),
        ]
    table("Diagnosis, on 2 ranks", ["Work", "Measured", "Target"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] == ["quick"])
