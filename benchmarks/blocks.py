"""Blocks and safe points: their speed, their memory, and how soon they recover."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from launching import measure_supervised, seconds_to_notice, several_hosts, supervised, times_after
from run import against_peer, duration, spread, table

HOST_TIMEOUT = 5


def sized(usual: Any, tiny: Any) -> Any:
    return tiny if options.tiny else usual


def figures(flags: list[str], *arguments: object, network: Any = None) -> dict[str, float]:
    return measure_supervised(flags, "blocks.py", *arguments, network=network)[""]


def heat() -> None:
    size, seconds = sized((512, 4), (16, 0))
    results = measure_supervised(["-n", "2"], "heat.py", size, seconds)
    against_peer(f"A step of the heat example, 16 tiles of {size} by {size}, 2 ranks", results)


def safe_points() -> None:
    def row(mib: int) -> list[str]:
        found = figures(["-n", "2"], "safe_points", mib, sized(3, 0))
        cost, interval = found["cost"], found["interval"]
        return [
            *(f"{mib} MiB", duration(found["first"]), duration(cost), f"{found['steps']:.1f}"),
            *(f"{interval / cost:.0f}", f"{cost / interval:.1%}"),
        ]

    header = ["Changing state", "The first", "Later ones", "Interval in steps", "In their costs"]
    rows = map(row, sized((1, 1024), (1,)))
    table("Safe points at the default interval, 2 ranks", [*header, "Share of the run"], rows)


def seconds_from_host_loss(flags: list[str], mib: int, network: Any) -> float:
    with supervised(flags, "blocks.py", "struck", mib, "host", network=network) as output:
        waiting = (line for line in output if "WAITING" in line)
        next(waiting), next(waiting)
        failed = time.monotonic()
        network.kill("host1")
        return max(times_after("NOTICED", list(output))) - failed - HOST_TIMEOUT


def seconds_from_launch(flags: list[str], mib: int, network: Any) -> float:
    launched = time.monotonic()
    with supervised(flags, "blocks.py", "struck", mib, "none", network=network) as output:
        return max(times_after("NOTICED", list(output))) - launched


def losses() -> None:
    mib, trials = sized((256, range(3)), (1, range(1)))
    kills = [seconds_to_notice(["-n", "4"], "blocks.py", "struck", mib, n) for n in trials]
    rows, lost, fresh = [spread("a kill among 4 ranks", kills)], [], []
    flags = ["-n", "2", "--hosts", "host0,host1,host2", "--restarts", "1"]
    flags += ["--host-timeout", str(HOST_TIMEOUT)]
    for _ in trials:
        with several_hosts(3) as network:
            if not network:
                break
            fresh.append(seconds_from_launch(flags, mib, network))
            lost.append(seconds_from_host_loss(flags, mib, network))
    if lost:
        rows.append(spread("the loss of one of 2 hosts, less the host timeout", lost))
        rows.append(spread("a fresh launch there", fresh))
    table(f"Until the next committed step, {mib} MiB of blocks", ["From", "Median", "Worst"], rows)


def memory() -> None:
    share, counts = sized((32, (4, 16)), (2, (2,)))

    def cells(variant: str, network: Any = None) -> Iterator[str]:
        for ranks in counts:
            hosts = ["--hosts", network.slots([ranks // 2] * 2)] if network else []
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                arguments = "memory", share, variant, folder
                found = figures(["-n", str(ranks), *hosts], *arguments, network=network)
            yield f"{found['shares']:.2f}"

    rows = [
        ["`safe_every=0`", *cells("unprotected"), "2"],
        ["safe points", *cells("safe"), "4"],
        ["safe points and saves", *cells("saving"), "5"],
    ]
    with several_hosts(2) as network:
        if network:
            rows.append(["safe points, on 2 hosts", *cells("safe", network), "6"])
    header = ["With", *(f"{ranks} ranks" for ranks in counts), "Target"]
    table(f"A rank's peak memory, in times its share of {share} MiB", header, rows)


def checkpoints() -> None:
    mib, rounds = sized((2048, 3), (4, 1))
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        results = measure_supervised(["-n", "2"], "blocks.py", "checkpoints", mib, rounds, folder)
    rows = (
        [
            *(f"a {name}", duration(t["paradev"]), duration(t["peer"])),
            *(f"{t['paradev'] / t['peer']:.2f}", f"{t['shares']:.2f}"),
        ]
        for name, t in results.items()
    )
    header = ["Work", "paradev", "Plain files", "Time ratio", "Peak memory, in shares"]
    table(f"A checkpoint of {mib} MiB in 64 blocks, 2 ranks", header, rows)


def bookkeeping() -> None:
    counts, seconds = sized(((100, 10_000), 0.3), ((4, 8), 0))
    few, many = (figures(["-n", "2"], "bookkeeping", count, seconds) for count in counts)
    rows = (
        [name, duration(few[name]), duration(many[name]), f"{many[name] / few[name]:.1f}"]
        for name in few
    )
    header = ["A step that", *(f"{count:,} blocks" for count in counts), "Ratio"]
    table("The bookkeeping of a step, 2 ranks", header, rows)


TABLES = {
    work.__name__: work for work in (heat, safe_points, losses, memory, checkpoints, bookkeeping)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--tiny", action="store_true", help="only to see that they run")
    parser.add_argument("--folder", default=".", help="where to write checkpoints")
    options = parser.parse_args()
    for name in options.only:
        TABLES[name]()
