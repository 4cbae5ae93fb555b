"""Times every call against Open MPI, MPICH and Intel MPI, and prints the worst rows first.

A run of the whole matrix saves its timings in benchmarks/matrix.csv, and draws docs/matrix.svg.
One with a filter saves them in build/matrix.csv. Each filter takes several values.
"""

import argparse
import contextlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import scores
from launching import MPIS, RIVALS, ROOT, JobFailed, installed, launch, several_hosts, suited
from rows import CALLS, RANKS, Row, all_rows, concerns
from ways import ways

FILTERS = "call", "variant", "sample", "nbytes", "ranks"


def size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+)([KM]?)", text.upper())):
        raise ValueError(text)
    return int(match[1]) * {"": 1, "K": 2**10, "M": 2**20}[match[2]]


def parse() -> argparse.Namespace:
    rows = all_rows()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--call", nargs="+", choices=CALLS)
    add("--variant", nargs="+", choices=list(dict.fromkeys(row.variant for row in rows)))
    add("--sample", nargs="+", choices=list(dict.fromkeys(row.sample for row in rows)))
    add("--size", nargs="+", type=size, dest="nbytes", help="any sizes, such as 8 48K 2M")
    add("--ranks", nargs="+", type=int, choices=RANKS)
    add("--rival", nargs="+", choices=RIVALS)
    add("--seconds", type=float, default=0.02, help="for each way of each row (%(default)s)")
    add("--worst", type=int, default=40, help="how many rows to print (%(default)s)")
    add("--save", type=Path, metavar="CSV", help="where to save the timings")
    add("--load", nargs="+", type=Path, metavar="CSV", help="measure nothing; later files win")
    add("--chart", type=Path, metavar="SVG", help="where to draw the chart")
    add("--show", action="store_true", help="only print what ranks 0 and 1 would run")
    return parser.parse_args()


def measure(rows: list[Row], mpis: list[str], seconds: float, path: Path) -> list[str]:
    """Saves the timings after each job, and gives the errors of the jobs that failed."""
    timings: scores.Timings = {}
    errors = []
    with contextlib.ExitStack() as stack:
        listing = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")), "rows.json")
        network = None
        for is_spread, ranks in sorted({(row.sample == "hosts", row.ranks) for row in rows}):
            if is_spread and not (network := network or stack.enter_context(several_hosts(2))):
                break
            here = [r for r in rows if (r.sample == "hosts", r.ranks) == (is_spread, ranks)]
            for mpi in suited(mpis, ranks):
                if not (chosen := [row for row in here if concerns(row, mpi)]):
                    continue
                listing.write_text(json.dumps(chosen))
                start = time.monotonic()
                try:
                    results = launch(mpi, ranks, "matrix.py", listing, seconds, network=network)
                except JobFailed as failure:
                    results = failure.results
                    errors.append(str(failure))
                timings |= {(Row(*row), mpi): figures for row, figures in results}
                scores.save(timings, path)
                job = f"{mpi}, {ranks} ranks{' on two hosts' * is_spread}"
                done = f"{len(results)} of {len(chosen)} rows in {time.monotonic() - start:.0f} s"
                print(f"{job}: {done}", file=sys.stderr, flush=True)
        scores.save(timings, path)
    return errors


def main() -> None:
    options = parse()
    filters = {field: values for field in FILTERS if (values := getattr(options, field))}
    mpis = [RIVALS[name] for name in options.rival or RIVALS]

    def is_chosen(row: Row) -> bool:
        return all(getattr(row, field) in values for field, values in filters.items())

    rows = list(filter(is_chosen, all_rows([n for n in options.nbytes or () if n])))
    if not rows:
        sys.exit("no row passes these filters")
    for row in rows:  # A call without a rival raises here, before any job starts.
        statements = [ways(row, rank) for rank in (0, 1)]
        if options.show:
            print(scores.describe(row), json.dumps(statements, indent=2))
    if options.show:
        return

    errors, paths, picture = [], options.load, options.chart
    if not paths:
        mpis = installed(mpis)
        is_whole = not filters and len(mpis) == len(MPIS) and not options.save
        paths = [options.save or ROOT / ("benchmarks" if is_whole else "build") / "matrix.csv"]
        picture = picture or (ROOT / "docs" / "matrix.svg" if is_whole else None)
        errors = measure(rows, mpis, options.seconds, paths[0])
    timings = {
        (row, mpi): figures
        for path in paths
        for (row, mpi), figures in scores.load(path).items()
        if is_chosen(row) and mpi in mpis
    }
    scores.report(timings, options.worst)
    errors += [
        f"{scores.describe(row)}: the result differs from {mpi}'s"
        for (row, mpi), figures in timings.items()
        if not figures["right"]
    ]
    if errors or not timings:
        sys.exit("\n".join(errors) or "there are no timings")
    if picture:
        import chart  # Only this needs matplotlib.

        chart.draw(scores.scores(timings), picture)


if __name__ == "__main__":
    main()
