"""Driving 2 ranks from a controller. The link with a delay needs root and Debian's vde2."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from launching import PROGRAMS, measure
from run import duration, table

sys.path.append(str(Path(__file__).parents[1] / "tests" / "hosts"))
from network import Network, why_unavailable

WAYS = "control", "spawn"


def over_a_slow_link() -> dict[str, float]:
    with Network(2) as network:
        network.delay("host1", 1)
        command = [*network.mpirun([1, 1]), sys.executable, PROGRAMS / "controlled.py", "--far"]
        env = os.environ | network.env
        job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    if job.returncode:
        sys.exit(f"the job failed:\n{job.stdout}{job.stderr}")
    times: dict[str, float] = json.loads(job.stdout.partition("RESULT ")[2])[1]
    return times


def compared(label: str, first: float, second: float) -> list[str]:
    return [label, duration(first), duration(second), f"{second / first:.3g}"]


def main() -> None:
    results = measure("Open MPI", 2, "controlled.py", binds=False)
    near = results["seconds"]
    chains = [compared(f"`{w}`", near[f"{w} streaming"], near[f"{w} waiting"]) for w in WAYS]
    if not why_unavailable() and shutil.which("wirefilter"):
        far = over_a_slow_link()
        chains.append(compared("`control`, 1 ms each way", *far.values()))
    header = ["Controller", "Streaming", "Not streaming", "Speed-up"]
    table("Each of a chain of small dependent ops", header, chains)
    rows = [compared(f"one op, `{w}`", near[f"{w} waiting"], near["futures"]) for w in WAYS]
    rows += [compared(f"64 MiB, `{w}`", near[f"{w} packing"], near["raw"]) for w in WAYS]
    title = "A non-streamed op against `mpi4py.futures`; pack and unpack against `Send` and `Recv`"
    table(title, ["Work", "paradev", "Peer", "Speed-up"], rows)
    growth = [[name, f"{size:.2f}"] for name, size in results["growth"].items()]
    table("Growth over a million streamed ops", ["Process", "MiB"], growth)


if __name__ == "__main__":
    main()
