"""Times a checkpoint against a plain write and fsync of its bytes, taking turns in one run."""

import argparse
import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

from paradev.checkpoints import CheckpointStore, Snapshot

MIB = 2**20
TARGET_RATIO = 1.5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="size of the state")
    parser.add_argument("--arrays", type=int, default=16, help="how many arrays hold it")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(), help="where to write")
    return parser.parse_args()


def write_plainly(snapshot: Snapshot, folder: Path) -> None:
    with (folder / "plain").open("wb") as file:
        for array in snapshot.fields.values():
            file.write(array.data)
        file.flush()
        os.fsync(file.fileno())


def save_checkpoint(snapshot: Snapshot, folder: Path) -> None:
    CheckpointStore(folder).save(snapshot)


def time_in_empty_folder(
    write: Callable[[Snapshot, Path], None], snapshot: Snapshot, parent: Path
) -> float:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        os.sync()  # so that neither side pays for deleting the other's file
        start = time.perf_counter()
        write(snapshot, Path(folder))
        return time.perf_counter() - start


def extra_peak_bytes(snapshot: Snapshot, parent: Path) -> int:
    tracemalloc.start()
    time_in_empty_folder(save_checkpoint, snapshot, parent)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    arguments = parse_arguments()
    random = np.random.default_rng(0)
    length = arguments.mib * MIB // arguments.arrays // 4
    fields = {f"w{n}": random.random(length, np.float32) for n in range(arguments.arrays)}
    snapshot = Snapshot(step=1, seed=0, fields=fields, per_rank={})
    time_in_empty_folder(save_checkpoint, snapshot, arguments.folder)  # imports fsspec

    plain: list[float] = []
    saved: list[float] = []
    turns = [(write_plainly, plain), (save_checkpoint, saved)]
    for _ in range(arguments.rounds):
        for write, times in turns:
            times.append(time_in_empty_folder(write, snapshot, arguments.folder))
        turns.reverse()
    ratios = [ours / theirs for ours, theirs in zip(saved, plain, strict=True)]

    print(f"{arguments.mib} MiB in {arguments.arrays} arrays, median of {arguments.rounds} rounds")
    print(f"plain write and fsync  {statistics.median(plain):.3f} s")
    print(f"checkpoint             {statistics.median(saved):.3f} s")
    print(
        f"ratio                  {statistics.median(ratios):.2f} "
        f"(from {min(ratios):.2f} to {max(ratios):.2f}; target at most {TARGET_RATIO})"
    )
    print(f"extra peak memory      {extra_peak_bytes(snapshot, arguments.folder) / MIB:.2f} MiB")


if __name__ == "__main__":
    main()
