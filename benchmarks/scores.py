"""Keeps the matrix's timings in a file, and turns them into speed-ups and tables."""

import csv
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from launching import MPIS
from rows import KIB, MIB, Row, target
from run import duration, table

Timings = dict[tuple[Row, str], dict[str, float]]
"""By row and MPI, the seconds of each way in that MPI's job, and whether they were "right"."""

FIGURES = "paradev", "mpi", "copy", "paradev alone", "mpi alone", "right"
NEAR_ONE_COPY = 1.2
LABELS = {"send": "send, one way", "recv": "send, recv", "recv_any": "send, recv_any"}


def save(timings: Timings, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Row._fields, "rival", *FIGURES])
        for (row, mpi), found in sorted(timings.items()):
            writer.writerow(
                [*row, mpi, *(f"{found[f]:.4g}" if f in found else "" for f in FIGURES)]
            )


def load(path: Path) -> Timings:
    _header, *lines = csv.reader(path.read_text().splitlines())
    return {
        (Row(call, variant, sample, int(nbytes), int(ranks)), mpi): {
            name: float(figure) for name, figure in zip(FIGURES, figures, strict=True) if figure
        }
        for call, variant, sample, nbytes, ranks, mpi, *figures in lines
    }


class Score(NamedTuple):
    """A row's timings by MPI. Every ratio is of two times from one job."""

    row: Row
    jobs: dict[str, dict[str, float]]

    def over(self, mpi: str) -> float:
        return self.jobs[mpi]["mpi"] / self.jobs[mpi]["paradev"]

    @property
    def rival(self) -> str:
        return min(self.jobs, key=self.over)

    @property
    def speed_up(self) -> float:
        return self.over(self.rival)

    def _reach(self, mpi: str) -> float:
        times, wanted = self.jobs[mpi], target(self.row, mpi) or 1
        if wanted > 1 and "copy" in times and self.row.variant != "in_place":
            by_copy = NEAR_ONE_COPY * times["copy"] / times["paradev"]
            return max(self.over(mpi) / wanted, min(by_copy, self.over(mpi)))
        return self.over(mpi) / wanted

    @property
    def reach(self) -> float:
        """The share of its target that it reaches, or of 1 if it has none."""
        return min(map(self._reach, self.jobs))

    @property
    def verdict(self) -> str:
        mpi = min(self.jobs, key=self._reach)
        wanted = target(self.row, mpi)
        if wanted is None:
            return ""
        against = "" if mpi == self.rival else f" over {mpi}"
        outcome = ", met by being near one copy" if self.over(mpi) < wanted else ""
        return f"{wanted:g}{against}{', missed' if self.reach < 1 else outcome}"


def scores(timings: Timings) -> list[Score]:
    """Gives the rows that have a speed-up, the furthest from its target first."""
    jobs: dict[Row, dict[str, dict[str, float]]] = defaultdict(dict)
    for (row, mpi), found in timings.items():
        if row.sample != "overlap":
            jobs[row][mpi] = found
    return sorted((Score(*item) for item in jobs.items()), key=lambda score: score.reach)


def size_name(nbytes: int) -> str:
    scale, unit = (MIB, "MiB") if nbytes >= MIB else (KIB, "KiB") if nbytes >= KIB else (1, "B")
    return f"{nbytes / scale:g} {unit}"


def describe(row: Row) -> str:
    words = [
        LABELS.get(row.call, row.call),
        *([row.sample] if row.sample != "plain" else []),
        *([row.variant, size_name(row.nbytes)] if row.nbytes else []),
    ]
    return f"{', '.join(words)}, {row.ranks} ranks"


def _line(score: Score, mpis: Iterable[str]) -> list[str]:
    times = score.jobs[score.rival]
    return [
        describe(score.row),
        duration(times["paradev"]),
        *(duration(score.jobs[mpi]["mpi"]) if mpi in score.jobs else "" for mpi in mpis),
        duration(times["copy"]) if "copy" in times else "",
        f"{score.speed_up:.2f}",
        score.verdict,
    ]


def _summary(name: str, group: list[Score]) -> list[str]:
    speed_ups = [score.speed_up for score in group]
    met = [score.reach >= 1 for score in group if score.verdict]
    spread = min(speed_ups), statistics.median(speed_ups), max(speed_ups)
    return [name, str(len(group)), *(f"{x:.2f}" for x in spread), f"{sum(met)} of {len(met)}"]


def _advance(times: dict[str, float], way: str) -> str:
    whole, left = times[f"{way} alone"], times[way]
    return f"{1 - left / whole:.0%} ({duration(left)} left of {duration(whole)})"


def report(timings: Timings, worst: int) -> None:
    """Prints that many rows, and a summary if there are more."""
    found = scores(timings)
    mpis = [mpi for mpi in MPIS if any(mpi in score.jobs for score in found)]
    if found:
        header = ["Row", "paradev", *mpis, "One copy", "Speed-up", "Target"]
        title = f"The worst {min(worst, len(found))} of {len(found)} rows"
        table(title, header, (_line(score, mpis) for score in found[:worst]))
    if len(found) > worst:
        groups = defaultdict(list)
        for score in found:
            call, _, sample, *_ = score.row
            groups[LABELS.get(call, call) if sample == "plain" else f"sample: {sample}"] += [score]
        header = ["Rows", "Count", "Least", "Median", "Most", "Targets met"]
        lines = [_summary(name, group) for name, group in [*groups.items(), ("all", found)]]
        table("Speed-ups by call and by sample", header, lines)
    if overlaps := [
        [describe(row), mpi, _advance(times, "paradev"), _advance(times, "mpi")]
        for (row, mpi), times in sorted(timings.items())
        if row.sample == "overlap"
    ]:
        title = "The share of a started call that is done while its caller computes"
        table(title, ["Row", "MPI", "paradev", "`Iallreduce`"], overlaps)
