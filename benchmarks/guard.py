"""Times mpi4py's calls and three whole programs, guarded and raw, by turns in the same job."""

import argparse
from collections.abc import Iterator

from launching import RIVALS, installed, measure, suited
from run import duration, table

GROUPS = {
    "allreduce": "`Allreduce`",
    "collectives": "Other collectives",
    "pairs": "Point-to-point",
    "programs": "One step of each program",
}


def lines(group: str, mpis: list[str], options: argparse.Namespace) -> Iterator[list[str]]:
    for ranks in options.ranks:
        for mpi in suited(mpis, ranks):
            arguments = group, options.seconds, options.largest, options.only
            for name, times in measure(mpi, ranks, "guarded.py", *arguments).items():
                guarded, raw = times["guarded"], times["raw"]
                row = f"{name}, {ranks} ranks"
                yield [row, mpi, duration(guarded), duration(raw), f"{guarded / raw:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--only", default="", help="a regular expression that picks rows by name")
    parser.add_argument("--largest", type=int, default=2**26, help="the most bytes in a call")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2])
    parser.add_argument("--rival", nargs="+", choices=RIVALS, default=["openmpi"])
    parser.add_argument("--seconds", type=float, default=0.1, help="for each way in each row")
    options = parser.parse_args()
    mpis = installed([RIVALS[name] for name in options.rival])
    for group in options.group:
        header = ["Work", "MPI", "Guarded", "Raw", "Time ratio"]
        table(GROUPS[group], header, lines(group, mpis, options))


if __name__ == "__main__":
    main()
