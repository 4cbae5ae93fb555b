"""Draws the matrix: a cell for each call and size, which shows the least speed-up of its rows."""

import math
from collections import defaultdict
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rows import CALLS, OBJECTS, OVER_MPI, Row
from scores import LABELS, Score, describe, size_name

SAMPLES = {
    "rewritten": "input rewritten",
    "each-root": "each root in turn",
    "strided": "strided input",
    "sub-device": "sub-devices",
    **dict.fromkeys(OBJECTS, "ints and objects"),
    "wait": "wait=False",
    "mpi": 'transport="mpi"',
    "hosts": "two hosts",
}
OTHER_SAMPLES = "other dtypes and ops"
LINES = [
    *(LABELS.get(call, call) for call in CALLS),
    OTHER_SAMPLES,
    *dict.fromkeys(SAMPLES.values()),
]
STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "paradev",
}


def _line(row: Row) -> str:
    if row.sample == "plain":
        return LABELS.get(row.call, row.call)
    return SAMPLES.get(row.sample, OTHER_SAMPLES)


def _column(row: Row, sizes: list[int]) -> int:
    """A barrier and a small object count as the smallest size."""
    return sizes.index(row.nbytes) if row.nbytes else 0


def _panel(axes: Axes, scores: list[Score], lines: list[str], sizes: list[int]) -> None:
    cells = defaultdict(list)
    for score in scores:
        cells[lines.index(_line(score.row)), _column(score.row, sizes)].append(score.speed_up)
    shades = np.full((len(lines), len(sizes)), np.nan)
    for (line, column), speed_ups in cells.items():
        least = min(speed_ups)
        shades[line, column] = shade = math.log2(least)
        # Rounded down, so that a row that loses never reads as 1.0.
        text = f"{math.floor(least * 100) / 100:.2f}" if least < 1 else f"{least:.1f}"
        colour = "white" if abs(shade) > 1.5 else "black"
        axes.text(column + 0.5, line + 0.5, text, ha="center", va="center", color=colour)
    axes.pcolormesh(shades, cmap="RdBu", vmin=-2.5, vmax=2.5, edgecolors="white", linewidth=1)
    axes.set_xticks(np.arange(len(sizes)) + 0.5, [size_name(n).replace(" ", "\n") for n in sizes])
    axes.set_yticks(np.arange(len(lines)) + 0.5, lines)
    axes.set_ylim(len(lines), 0)
    axes.axhline(sum(line in LINES[: len(CALLS)] for line in lines), color="grey", linewidth=0.8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _worst(name: str, scores: list[Score]) -> str:
    score = min(scores, key=lambda score: score.speed_up)
    return f"{name}: {score.speed_up:.2f} against {score.rival} ({describe(score.row)})"


def draw(scores: list[Score], path: Path) -> None:
    """Writes the chart, and prints its caption, which states the worst row."""
    lines = sorted({_line(score.row) for score in scores}, key=LINES.index)
    sizes = sorted({score.row.nbytes for score in scores} - {0}) or [8]
    counts = sorted({score.row.ranks for score in scores})
    mpis = ", ".join(sorted({mpi.removesuffix(" sm") for score in scores for mpi in score.jobs}))
    caption = [_worst(f"The worst of {len(scores)} rows", scores)]
    if in_host := [score for score in scores if score.row.sample not in OVER_MPI]:
        caption.append(_worst("The worst through shared memory", in_host))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 1.8 + 0.22 * len(lines)), layout="constrained")
        panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
        for axes, count in zip(panels, counts, strict=True):
            _panel(axes, [score for score in scores if score.row.ranks == count], lines, sizes)
            axes.set_title(f"{count} ranks")
        figure.suptitle(
            f"Speed-up of paradev over the fastest of {mpis}\n"
            "Each cell shows the worst of its rows. Above 1, in blue, paradev is faster."
        )
        figure.supxlabel("\n".join(caption), fontsize=9)
        figure.savefig(path, metadata={"Date": None})
    print("", *caption, sep="\n")
