"""Times a stencil, a conjugate-gradient solver and an FFT against their versions in mpi4py.

Each runs on several grids. The one shown is that on which communication is nearest to half of
mpi4py's time, which paradev's own time has no part in choosing.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator

from launching import RIVALS, installed, measure, suited
from run import duration, table

GRIDS = "16x16", "32x32", "64x64", "256x256", "8x512", "8x8192"


def lines(ranks: int, mpis: list[str], options: argparse.Namespace) -> Iterator[list[str]]:
    arguments = options.seconds, *options.grids
    jobs = {mpi: measure(mpi, ranks, "programs.py", *arguments) for mpi in suited(mpis, ranks)}

    def speed_up(key: str, mpi: str) -> float:
        return jobs[mpi][key]["mpi"] / jobs[mpi][key]["paradev"]

    def least(key: str) -> float:
        return min(speed_up(key, mpi) for mpi in jobs)

    def share(key: str) -> float:
        """That of the MPI which spends the least on communication."""
        return min(1 - job[key]["silent"] / job[key]["mpi"] for job in jobs.values())

    by_program = defaultdict(list)
    for key in next(iter(jobs.values()), ()):
        by_program[key.partition("/")[0]].append(key)
    for keys in by_program.values():
        nearest = min(keys, key=lambda key: abs(share(key) - 0.5))
        for key in keys if options.all else [nearest]:
            rival = min(jobs, key=lambda mpi: speed_up(key, mpi))
            yield [
                f"{key.replace('/', ', ')}, {ranks} ranks",
                f"{share(key):.0%}",
                duration(jobs[rival][key]["paradev"]),
                *(duration(jobs[mpi][key]["mpi"]) if mpi in jobs else "" for mpi in mpis),
                f"{least(key):.2f}",
                f"{min(map(least, keys)):.2f} to {max(map(least, keys)):.2f}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--rival", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--grids", nargs="+", default=GRIDS, metavar="ROWSxCOLUMNS")
    parser.add_argument("--seconds", type=float, default=0.05, help="for each way on each grid")
    parser.add_argument("--all", action="store_true", help="show every grid")
    options = parser.parse_args()
    mpis = installed([RIVALS[name] for name in options.rival])
    header = ["Program", "Communication", "paradev", *mpis, "Speed-up", "On all grids"]
    rows = (line for ranks in options.ranks for line in lines(ranks, mpis, options))
    table("One step of each program", header, rows)


if __name__ == "__main__":
    main()
