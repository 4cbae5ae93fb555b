"""Prints the tables of benchmarks/results.md. Give names of tables to run only those."""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from launching import MPIS, Results, installed, measure, seconds_to_notice

TRIALS = 7


def table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def fusion() -> None:
    """paradev runs in each MPI's job, and the lowest of its speed-ups counts."""
    jobs = {mpi: measure(mpi, 2, "collectives.py", "fusion") for mpi in installed(list(MPIS))}

    def row(name: str) -> list[str]:
        times = [job[name] for job in jobs.values()]
        speed_up, ours = min((t["mpi"] / t["paradev"], t["paradev"]) for t in times)
        return [name, duration(ours), *(duration(t["mpi"]) for t in times), f"{speed_up:.2f}"]

    title = "A dict against a loop of `Allreduce`, 2 ranks"
    table(title, ["Work", "paradev", *jobs, "Speed-up"], map(row, next(iter(jobs.values()))))


def against_peer(title: str, results: Results) -> None:
    rows = [
        [name, duration(t["paradev"]), duration(t["peer"]), f"{t['paradev'] / t['peer']:.3g}"]
        for name, t in results.items()
        if "peer" in t
    ]
    table(title, ["Work", "paradev", "Peer", "Time ratio"], rows)


def mebibytes(title: str, results: Results) -> None:
    rows = [[name, f"{found['MiB']:.2f}"] for name, found in results.items() if "MiB" in found]
    table(title, ["Memory", "MiB"], rows)


def shared_memory() -> None:
    results = measure("Open MPI", 64, "shared_memory.py", 24)
    rows = ([moment, *(f"{n:.2f}" for n in found.values())] for moment, found in results.items())
    header = ["Moment", "Shared, in use", "Shared, mapped", "Private"]
    table("Growth in MiB for each of 64 ranks", header, rows)
    most = max(max(found["shared"], found["mapped"]) for found in results.values())
    print(f"\nShared memory comes to at most {most:.2f} MiB a rank. The target is under 16.")


def gloo() -> None:
    if importlib.util.find_spec("torch") is None:
        print("\nGloo is left out, since torch is not installed.")
        return
    # Gloo works in threads of its own, which a rank bound to one core would starve.
    rows = [
        [name, duration(t["paradev"]), duration(t["gloo"]), f"{t['gloo'] / t['paradev']:.1f}"]
        for name, t in measure("Open MPI", 2, "collectives.py", "gloo", binds=False).items()
    ]
    table("All-reduce against Gloo, 2 ranks", ["Size", "paradev", "Gloo", "Speed-up"], rows)


def spread(name: str, times: list[float]) -> list[str]:
    return [name, duration(statistics.median(times)), duration(max(times))]


def failures() -> None:
    rows = (
        spread(
            f"{manner}, {transport}",
            [
                seconds_to_notice(["-n", "2"], "failing.py", manner, transport)
                for _ in range(TRIALS)
            ],
        )
        for manner in ("exception", "death")
        for transport in ("auto", "mpi")
    )
    table("From a peer's failure to a waiting rank's error", ["Failure", "Median", "Worst"], rows)


def recovery() -> None:
    in_place, relaunched = [], []
    for trial in range(TRIALS):
        program = "killed_step.py", trial % 4
        in_place.append(seconds_to_notice(["-n", "4"], *program))
        with tempfile.TemporaryDirectory() as folder:
            options = ["-n", "4", "--restarts", "1"]
            relaunched.append(seconds_to_notice(options, *program, f"--checkpoint={folder}"))
    rows = [spread("in place", in_place), spread("by a relaunch", relaunched)]
    table("From a kill to the next committed step, 4 ranks", ["Recovery", "Median", "Worst"], rows)
    ratio = statistics.median(relaunched) / statistics.median(in_place)
    print(f"\nIn place is {ratio:.0f} times as fast.")


def growth() -> None:
    def healing(options: list[str], *arguments: str) -> float:
        runs = (seconds_to_notice(options, "killed_step.py", 1, *arguments) for _ in range(3))
        return statistics.median(runs)

    results = measure("Open MPI", 2, "growth.py")
    for name, options in ("a recovery", []), ("a recovery by a spare", ["--spares", "1"]):
        results[f"{name}, 100 arrays of 80 kB"] = {
            size: healing(["-n", "2", *options], f"--arrays={count}")
            for size, count in (("usual", 100), ("tenfold", 1000))
        }
    rows = (
        [name, duration(t["usual"]), duration(t["tenfold"]), f"{t['tenfold'] / t['usual']:.1f}"]
        for name, t in results.items()
    )
    table("Growth with the state, 2 ranks", ["Work", "As named", "Ten times that", "Ratio"], rows)
    rows = ([str(ranks), duration(healing(["-n", str(ranks)]))] for ranks in (6, 16, 64))
    table("From a kill to the next committed step", ["Ranks", "Median"], rows)


def steps() -> None:
    results = measure("Open MPI", 2, "steps.py")
    against_peer("Steps, 2 ranks", results)
    mebibytes("Memory of steps", results)


def script(title: str, name: str) -> None:
    """One that prints tables of its own. It may find that it cannot run here."""
    print(f"\n## {title}\n", flush=True)
    if subprocess.run([sys.executable, Path(__file__).with_name(name)]).returncode:
        failed.append(name)


failed: list[str] = []
TABLES: dict[str, Callable[[], None]] = {
    "matrix": partial(script, "The matrix", "matrix.py"),
    "programs": partial(script, "Whole programs", "programs.py"),
    "guard": partial(script, "The guard", "guard.py"),
    "shared": shared_memory,
    "fusion": fusion,
    "gloo": gloo,
    "ops": lambda: against_peer("Small ops, 2 ranks", measure("Open MPI", 2, "ops.py")),
    "failures": failures,
    "memory": lambda: mebibytes("Memory, 2 ranks", measure("Open MPI", 2, "memory.py")),
    "recovery": recovery,
    "growth": growth,
    "steps": steps,
    "blocks": partial(script, "Blocks and safe points", "blocks.py"),
    "map": partial(script, "Map", "mapping.py"),
    "checkpoint": partial(script, "Checkpoints", "checkpoint.py"),
    "readers": partial(script, "File readers", "readers.py"),
    "controller": partial(script, "A controller", "controller.py"),
    "gradients": partial(script, "Gradients", "gradients.py"),
    "functions": partial(script, "Traced functions", "functions.py"),
    "torch": partial(script, "PyTorch", "torch_ddp.py"),
    "training": partial(script, "Optimisers and frozen weights", "training_state.py"),
    "tracing": partial(script, "Diagnosis", "tracing.py"),
    "imports": partial(script, "Imports", "importing.py"),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - TABLES.keys():
        sys.exit(f"no table is named {', '.join(unknown)}; there are {', '.join(TABLES)}")
    for chosen in sys.argv[1:] or TABLES:
        TABLES[chosen]()
    if failed:
        sys.exit(f"no figures came from {', '.join(failed)}")
