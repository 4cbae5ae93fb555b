"""Clusters points that no one rank could hold. Each block of them is read from its own file.

python kmeans.py points --write 32
paradev run -n 4 --fault kill:rank=1,step=5 kmeans.py points
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np

import paradev

CLUSTERS, FEATURES = 8, 16


def write_sample(folder, count):
    """Writes files of uneven lengths, whose points lie around the same few centres."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 2, (CLUSTERS, FEATURES))
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        labels = rng.integers(CLUSTERS, size=rng.integers(2000, 6000))
        np.save(folder / f"part-{number:05}.npy", rng.normal(centres[labels]))


def tally(points, centres):
    """Counts and adds up the points that are nearest to each centre."""
    distances = np.stack([np.square(points - centre).sum(axis=1) for centre in centres])
    nearest = distances.argmin(axis=0)
    return {
        "counts": np.bincount(nearest, minlength=CLUSTERS),
        "sums": np.stack([points[nearest == n].sum(axis=0) for n in range(CLUSTERS)]),
        "cost": distances.min(axis=0).sum(),
    }


def cluster(files):
    # Constant blocks are never copied or saved. Whoever takes one over reads its file again.
    points = paradev.Blocks(files, np.load, constant=True)
    first_centres = np.array(np.load(files[0], mmap_mode="r")[:CLUSTERS])
    state = paradev.State({"points": points, "centres": first_centres, "cost": np.inf})

    with paradev.ParallelDevice() as device:
        for step in device.steps(state, count=100):
            with step:
                total = step.sum(lambda key: tally(state.points[key], state.centres), state.points)
                counts = total["counts"][:, None]
                means = total["sums"] / np.maximum(counts, 1)
                state.centres = np.where(counts > 0, means, state.centres)
                if total["cost"] > 0.9999 * state.cost:
                    step.stop()
                state.cost = total["cost"]
            if step.committed and not step.is_replay and device.rank == 0:
                print(f"step {step.number}: cost {state.cost:.1f}")

        if device.rank == 0:
            print(f"hash: {hashlib.sha256(state.centres).hexdigest()[:16]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of .npy files, with a point in each row")
    parser.add_argument("--write", type=int, metavar="FILES", help="only write sample data there")
    arguments = parser.parse_args()
    if arguments.write:
        write_sample(arguments.folder, arguments.write)
    elif files := sorted(map(str, arguments.folder.glob("*.npy"))):
        cluster(files)
    else:
        parser.error(f"{arguments.folder} has no .npy files. --write 32 makes some.")


if __name__ == "__main__":
    main()
