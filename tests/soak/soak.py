"""Strikes real jobs at random moments, and judges how each of them ends.

--kills sends SIGKILL to ranks inside their loop, until few are left. --faults draws from all of
expectations.py, at any moment from start-up to exit. --block-kills and --host-changes
strike jobs with blocks: the first kills ranks, and the second loses hosts and resizes the job.
"""

import argparse
import concurrent.futures as futures
import itertools
import logging
import os
import random
import shlex
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import endings
import kills
import partitioned
from hosts.network import why_unavailable

# For each option, its soak and the columns that count towards its amount.
SOAKS = {
    "faults": (endings, ["faults"]),
    "block_kills": (partitioned, ["kills"]),
    "host_changes": (partitioned, ["lost hosts", "resizes"]),
    "kills": (kills, ["kills"]),
}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--kills", type=int, default=500, help="run jobs until so many have hit")
    amount.add_argument("--faults", type=int, help="the same, for faults of every kind")
    amount.add_argument("--block-kills", type=int, help="the same, for kills in jobs with blocks")
    amount.add_argument("--host-changes", type=int, help="the same, for lost hosts and resizes")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--job", type=int, help="repeat only this job of the seed, until it fails")
    parser.add_argument("--jobs", type=int, default=1, help="run so many jobs at once")
    parser.add_argument(
        "--transport",
        choices=[*sorted(set(kills.TRANSPORTS)), "hosts", "mpich"],
        help="use only this one; hosts needs root, and mpich is for the jobs with blocks",
    )
    parser.add_argument(
        "--only",
        metavar="PATTERN",
        help="one fault a job, whose name matches this regular expression: 'TERM to rank at end'",
    )
    parser.add_argument(
        "--deadline",
        type=float,
        default=5,
        help="the timeout, grace period and host timeout of the jobs of --faults, in seconds. A "
        "job with blocks hangs after 12 of them",
    )
    options = parser.parse_args()
    options.unit = next(unit for unit in SOAKS if getattr(options, unit) is not None)
    has_blocks = SOAKS[options.unit][0] is partitioned
    if options.transport == ("hosts" if has_blocks else "mpich"):
        parser.error(f"{_flag(options.unit)} does not go with --transport {options.transport}")
    if (options.transport == "hosts" or options.unit == "host_changes") and why_unavailable():
        parser.error(why_unavailable())
    if options.faults is not None and not endings.last_faults(options):
        parser.error(f"no fault that can be made here matches {options.only!r}")
    return options


def _flag(name):
    return "--" + name.replace("_", "-")


def run_job(options, index):
    # A second run has one rank, and would warn of that each time.
    logging.getLogger("paradev").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        rows, report = SOAKS[options.unit][0].run_job(options, index, Path(folder))
    if report:
        settings = vars(options) | {"job": index}
        names = options.unit, "seed", "job", "transport", "only", "deadline"
        flags = [f"{_flag(name)}={settings[name]}" for name in names if settings[name] is not None]
        replay = shlex.join(["python", sys.argv[0], *flags])
        report = f"job {index} failed {report}replay it with: {replay}"
    return rows, report


def run_jobs(options):
    """Gives the rows of the table, and whether all went well."""
    unit = options.unit
    indices = itertools.count() if options.job is None else itertools.repeat(options.job)
    table, running, hits, is_sound, is_hopeless = defaultdict(Counter), set(), 0, True, False
    with futures.ProcessPoolExecutor(options.jobs) as pool:
        while True:
            wanted = 0 if is_hopeless else getattr(options, unit) - hits
            while len(running) < min(options.jobs, wanted):
                running.add(pool.submit(run_job, options, next(indices)))
            if not running:
                return table, is_sound
            done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
            for rows, report in (future.result() for future in done):
                for name, counts in rows.items():
                    table[name] += counts
                hits += (found := sum(row[c] for row in rows.values() for c in SOAKS[unit][1]))
                if report:
                    print(report, flush=True)
                    is_sound = False
                    is_hopeless |= options.job is not None or not (found or hits)


def main():
    options = parse_options()
    title, *columns = SOAKS[options.unit][0].COLUMNS
    print(f"seed {options.seed}", flush=True)
    start = time.monotonic()
    table, is_sound = run_jobs(options)
    width = max(map(len, [title, *table]))
    print(f"{title:{width}}", *columns, sep="  ")
    for name, row in (*sorted(table.items()), ("all", sum(table.values(), Counter()))):
        print(f"{name:{width}}", *(f"{row[column]:{len(column)}}" for column in columns), sep="  ")
    print(f"in {time.monotonic() - start:.0f} s")
    return not is_sound


if __name__ == "__main__":
    # Starting ranks takes most of the time, and far more where bytecode is not kept.
    with tempfile.TemporaryDirectory(prefix="soak-bytecode-") as cache:
        if sys.dont_write_bytecode:
            os.environ.update(PYTHONPYCACHEPREFIX=cache, PYTHONDONTWRITEBYTECODE="")
        sys.exit(main())
