"""All-reduce on 2 hosts of 2 ranks, beside raw MPI on the same hosts. It needs root.

The hosts are namespaces of this machine, joined by TCP. Give sizes in bytes to time only those.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from launching import PROGRAMS
from run import KIB, MIB, duration, table

sys.path.append(str(Path(__file__).parents[1] / "tests" / "hosts"))
from network import Network, why_unavailable

SIZES = [8, 64 * KIB, MIB, 4 * MIB, 16 * MIB]
LAUNCHES = {"with ULFM": ["--with-ft", "ulfm"], "without": []}


def rows(network: Network, sizes: list[str]) -> Iterator[list[str]]:
    for launch, flags in LAUNCHES.items():
        command = [*network.mpirun([2, 2], *flags), sys.executable, str(PROGRAMS / "hosts.py")]
        settings = [f"{name}={value}" for name, value in network.env.items()]
        job = subprocess.run(
            ["env", *settings, *command, *sizes], capture_output=True, text=True, timeout=300
        )
        results = [line[7:] for line in job.stdout.splitlines() if line.startswith("RESULT ")]
        if len(results) != len(sizes):
            sys.exit(f"the job failed:\n{job.stdout}{job.stderr}")
        for size, times in map(json.loads, results):
            raw = min(times["mpi"], times["mpi started"])
            ours = times["paradev"], times["without shared memory"]
            yield [size, launch, *map(duration, (*ours, raw)), f"{ours[0] / raw:.2f}"]


if __name__ == "__main__":
    if reason := why_unavailable():
        sys.exit(reason)
    with Network(2) as network:
        header = ["Size", "Launch", "paradev", '`transport="mpi"`', "Open MPI", "Time ratio"]
        sizes = sys.argv[1:] or list(map(str, SIZES))
        table("All-reduce on 2 hosts of 2 ranks", header, rows(network, sizes))
