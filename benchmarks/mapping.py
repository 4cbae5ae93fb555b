"""`device.map` against `mpi4py.futures`, on uneven items of 1 ms and on empty ones."""

from collections.abc import Iterator

from launching import measure
from run import duration, table


def rows() -> Iterator[list[str]]:
    for ranks in 2, 4:
        for work, times in measure("Open MPI", ranks, "mapped.py", binds=False).items():
            ours = times.pop("auto"), times.pop("mpi")
            peer = min(times.values())
            speed_ups = (f"{peer / seconds:.2f}" for seconds in ours)
            yield [work, str(ranks), *map(duration, (*ours, peer)), *speed_ups]


if __name__ == "__main__":
    header = ["Items", "Ranks", "paradev", '`transport="mpi"`', "`mpi4py.futures`"]
    table("The time for each item", [*header, "Speed-up", "Speed-up over MPI"], rows())
