"""`paradev bench`: all-reduce beside raw MPI, on this machine."""

import argparse
import json
import os
from collections.abc import Sequence

from paradev.diagnostics.trace_file import VARIABLE
from paradev.launcher.discovery import OPEN_MPI, find_launcher
from paradev.launcher.launch import launch_in_foreground
from paradev.launcher.output import Console, Stream
from paradev.launcher.plan import outside_any_job
from paradev.launcher.spec import JobSpec, LaunchError
from paradev.process import cgroups

SUMMARY = "time all-reduce beside raw MPI on this machine"

_SIZES = [8, 1 << 10, 16 << 10, 256 << 10, 1 << 20, 16 << 20]
_LARGEST_BYTES = 1 << 30


class _Table(Console):
    """Prints each result as it comes, and passes all other output on."""

    def lines(self, rank: int | None, stream: Stream, lines: Sequence[bytes]) -> None:
        for line in lines:
            if not line.startswith(b"RESULT "):
                super().lines(rank, stream, [line])
                continue
            work, times = json.loads(line.removeprefix(b"RESULT "))
            ours = times["paradev"]
            raw = min(seconds for rival, seconds in times.items() if rival.startswith("mpi"))
            _print_row(work, _duration(ours), _duration(raw), f"{raw / ours:.2f}")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", dest="ranks", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument(
        "--bytes", type=int, nargs="+", default=_SIZES, metavar="B", help="default: 8 B to 16 MiB"
    )
    parser.add_argument("--launcher", metavar="PATH", help="as for `paradev run`")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    if options.ranks < 2:
        raise LaunchError(f"a comparison needs 2 ranks or more, not {options.ranks}")
    if unfit := [n for n in options.bytes if n % 4 or not 0 < n <= _LARGEST_BYTES]:
        raise LaunchError(f"--bytes takes multiples of 4 up to {_LARGEST_BYTES}, not {unfit[0]}")
    env = outside_any_job(os.environ)
    env.pop(VARIABLE, None)
    launcher, cores = find_launcher(options.launcher, env), cgroups.usable_cores()
    flags: list[tuple[str, ...]] = []
    # Raw MPI gets the settings that suit it best, which are not those of `paradev run`.
    if options.ranks <= cores and launcher.vendor == OPEN_MPI:
        env.setdefault("OMPI_MCA_mpi_yield_when_idle", "0")
        flags = [("--bind-to", "core:overload-allowed")]
    elif options.ranks <= cores:
        flags = [("-bind-to", "core")]
    program = ["-m", "paradev.cli.bench_ranks", *map(str, options.bytes)]
    spec = JobSpec(program, options.ranks, launcher=launcher.path, env=env, launcher_flags=flags)
    print(f"All-reduce of float32 on {options.ranks} ranks and {cores} cores, with {launcher}.")
    print("Medians of interleaved rounds. MPI is the faster of Allreduce and Iallreduce.\n")
    _print_row("Work", "paradev", "MPI", "Speed-up")
    return launch_in_foreground(spec, _Table())


def _print_row(work: str, *figures: str) -> None:
    print(f"{work:16}" + "".join(f"{figure:>11}" for figure in figures), flush=True)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} us"
