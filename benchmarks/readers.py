"""Each file reader at a usual size and ten times it, and how soon it refuses bad input.

Every figure comes from a process of its own, under a cap of 2 GiB on its address space.
"""

import argparse
import base64
import json
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

import paradev
from paradev.checkpoints import CheckpointStore, Snapshot
from paradev.config import files
from paradev.diagnostics import trace_file as events
from paradev.diagnostics.report import loading, page
from paradev.diagnostics.trace_file import TraceError, TraceWriter
from paradev.graph import schema_pb2 as schema
from paradev.launcher import faults, hosts
from paradev.launcher.spec import LaunchError

MIB, CAP = 2**20, 2 * 2**30
TARGET_SECONDS = 2
REFUSALS = (paradev.StatusError, LaunchError, TraceError, ValueError)

Writer = Callable[[Path], object]


def text(make: Callable[[], str]) -> Writer:
    return lambda path: path.write_text(make())


def data(make: Callable[[], bytes], size: int = 0) -> Writer:
    """Fills the file up to `size` with zeros."""

    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.truncate(max(file.write(make()), size))

    return write


def host_lines(count: int) -> str:
    return "".join(f"n{n} slots=8\n" for n in range(count))


def server(tasks: int) -> Any:
    job = {"name": "worker", "tasks": {n: f"node{n}:2222" for n in range(tasks)}}
    return paradev.ServerDef(cluster={"job": [job]})


def packed(plain: str) -> str:
    return "paradev-config-1=" + base64.urlsafe_b64encode(plain.encode()).decode()


def packed_jobs(count: int) -> str:
    jobs = [(f"job{n}", 1) for n in range(count)]
    return packed(json.dumps({"options": {"placement": 2}, "jobs": jobs}))


def chain(nodes: int) -> bytes:
    with paradev.ParallelDevice() as device:
        with paradev.Graph(device) as graph:
            x = graph.placeholder(np.float64)
            for _ in range(nodes):
                x = x * 0.5
        return graph.export()


def empty_nodes(count: int) -> bytes:
    library = schema.Library(graph=schema.Graph.FromString(b"\x12\x00" * count)).SerializeToString()
    checksum = xxhash.xxh3_64_intdigest(library)
    whole = schema.Export(format="paradev.graph", version=1, checksum=checksum, library=library)
    return whole.SerializeToString()


def head_of_library(size: int) -> bytes:
    length = schema.Export(version=size).SerializeToString()[1:]
    return schema.Export(format="paradev.graph", version=1).SerializeToString() + b"\x22" + length


def write_trace(path: Path, ranks: int, calls: int, ending: str = "") -> None:
    writer = TraceWriter(path)
    for call in range(calls):
        head = f'{{"ph":"X","cat":"collective","name":"all_reduce batch {call}",'
        span = call * 1000, call * 1000 + 600
        writer.append(
            [
                events.piece(kind, f'"pid":{rank + 1},"tid":{rank}', *span, args)
                for rank in range(ranks)
                for kind, args in [(head, '{"number":1}'), (events.WAITING, '{"for":0}')]
            ]
        )
    writer.append([ending] if ending else [])


def write_checkpoint(path: Path, arrays: int, is_damaged: bool = False) -> None:
    fields = {f"w{n}": np.full(2**14, n, np.float32) for n in range(arrays)}
    CheckpointStore(path).save(Snapshot(step=1, seed=0, fields=fields, per_rank={}))
    if is_damaged:
        with next(path.iterdir()).open("r+b") as file:
            file.seek(-20, 2)
            file.write(b"flip")


def fault_lines(count: int) -> str:
    return "\n".join(f"kill:rank=random,step={n}-{n + 9},seed=1" for n in range(count))


def read_packed(path: Path) -> object:
    return files._unpack(path.read_text())


def graph_reader() -> Callable[[Path], object]:
    device = paradev.ParallelDevice()
    paradev.Graph.load(device, paradev.Graph(device).export())  # for its imports
    return partial(paradev.Graph.load, device)


class Reader(NamedTuple):
    opened: Callable[[], Callable[[Path], object]]
    """Does what is not to be timed, and gives the function that reads."""
    unit: str
    usual: int
    write: Callable[[Path, int], object]
    bad: dict[str, Writer]


READERS = {
    "hostfile": Reader(
        lambda: lambda path: hosts.read_hostfile(str(path)),
        *("hosts", 1000, lambda path, n: path.write_text(host_lines(n))),
        {
            "1 MB of spaces in a line": text(lambda: "a" + " " * 10**6 + "x"),
            "a bad line after 49,000": text(
                lambda: "".join(f"{n}:1\n" for n in range(49_000)) + "?"
            ),
            "a bad line after 500,000 equal ones": text(lambda: "a\n" * 500_000 + "?"),
            "4 GiB": data(bytes, 2**32),
        },
    ),
    "config, text": Reader(
        lambda: files.load,
        *("tasks", 1000, lambda path, n: path.write_text(str(server(n)))),
        {
            "15 MiB of spaces": text(lambda: " " * 15 * MIB + "?"),
            "15 MiB of comments": text(lambda: "#\n" * 7 * MIB + "?"),
            "900,000 unknown fields": text(lambda: "".join(f"f{n}: 1\n" for n in range(900_000))),
            "a bad end to 33,000 fields": text(
                lambda: "".join(f"f{n}:1 " for n in range(33_000)) + "?"
            ),
            "a bad end to 11,000 tasks": text(lambda: f"{server(11_000)} port: x"),
            "a string of 1 MiB of escapes": text(lambda: 'job_name: "' + r"\x1" * 345_000 + '" ?'),
            "4 GiB": data(bytes, 2**32),
        },
    ),
    "config, bytes": Reader(
        lambda: files.load,
        *("tasks", 1000, lambda path, n: path.write_bytes(server(n).SerializeToString())),
        {
            "500,000 unknown fields": data(lambda: b"\x78\x01" * 500_000),
            "500,000 jobs": data(
                lambda: paradev.ServerDef(cluster={"job": [{}] * 500_000}).SerializeToString()
            ),
            "15 MiB": data(lambda: b"\x78\x01" * 7 * MIB),
        },
    ),
    "config, JSON in the environment": Reader(
        lambda: read_packed,
        *("jobs", 100, lambda path, n: path.write_text(packed_jobs(n))),
        {"nested 90,000 deep": text(lambda: packed("[" * 90_000))},
    ),
    "exported graph": Reader(
        graph_reader,
        *("nodes", 1000, lambda path, n: path.write_bytes(chain(n))),
        {
            "1,000,001 nodes": data(lambda: empty_nodes(1_000_001)),
            "1 GB with a wrong checksum": data(lambda: head_of_library(10**9), 10**9 + 23),
            "4 GiB": data(bytes, 2**32),
        },
    ),
    "trace of more calls": Reader(
        lambda: lambda path: page.render(loading.load(path), ""),
        *("calls on 4 ranks", 2000, lambda path, n: write_trace(path, 4, n)),
        {
            "a bad line after 100,000": lambda path: write_trace(path, 50, 1000, "?"),
            "a line of 4 GiB": data(lambda: b'{"otherData":{"paradev_trace":1},"a":[\n', 2**32),
        },
    ),
    "trace of more ranks": Reader(
        lambda: lambda path: page.render(loading.load(path), ""),
        *("ranks with 50 calls", 200, lambda path, n: write_trace(path, n, 50)),
        {},
    ),
    "fault specs": Reader(
        lambda: lambda path: faults.resolve(path.read_text().split(), 64),
        *("faults", 100, lambda path, n: path.write_text(fault_lines(n))),
        {
            "100,000 faults": text(lambda: fault_lines(100_000)),
            "a spec of 10 MB": text(lambda: "kill:rank=0,step=" + "9" * 10**7),
        },
    ),
    "checkpoint": Reader(
        lambda: lambda path: CheckpointStore(path).load_latest(),
        *("arrays of 64 KiB", 500, write_checkpoint),
        {"320 MiB, damaged at its end": lambda path: write_checkpoint(path, 5000, True)},
    ),
}


def measure_here(name: str, path: Path, is_bad: bool) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    warnings.simplefilter("ignore")
    read = READERS[name].opened()

    def seconds() -> float:
        start = time.process_time()
        try:
            read(path)
        except REFUSALS:
            if not is_bad:
                raise
        else:
            if is_bad:
                sys.exit(f"{name}: bad input was accepted")
        return time.process_time() - start

    if is_bad:
        print(seconds(), 0)
        return
    best = min(seconds() for _ in range(3))
    tracemalloc.start()
    read(path)
    print(best, tracemalloc.get_traced_memory()[1] / MIB)


def measure(name: str, write: Writer, *options: str) -> list[float]:
    """Seconds of CPU, and the peak of Python's and numpy's memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "input"))
        command = [sys.executable, __file__, name, "--read", str(path), *options]
        return list(map(float, subprocess.check_output(command).split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", help=f"by default all: {'; '.join(READERS)}")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--bad", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        measure_here(options.readers[0], options.read, options.bad)
        return
    chosen = {name: READERS[name] for name in options.readers or READERS}
    print("| Reader | Usual size | CPU | At ten times | Peak memory | At ten times |")
    print("|---|---|---|---|---|---|")
    for name, reader in chosen.items():
        (time_1, peak_1), (time_10, peak_10) = (
            measure(name, lambda path, n=size, write=reader.write: write(path, n))
            for size in (reader.usual, 10 * reader.usual)
        )
        print(
            f"| {name} | {reader.usual:,} {reader.unit} | {time_1 * 1e3:.3g} ms "
            f"| {time_10 * 1e3:.0f} ms | {peak_1:.2f} MiB | {peak_10:.2f} MiB |",
            flush=True,
        )
    print("\n| Reader | Bad input | CPU to refuse it | Target |\n|---|---|---|---|")
    for name, reader in chosen.items():
        for what, write in reader.bad.items():
            seconds, _ = measure(name, write, "--bad")
            print(f"| {name} | {what} | {seconds:.2f} s | {TARGET_SECONDS} s |", flush=True)


if __name__ == "__main__":
    main()
