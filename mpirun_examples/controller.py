"""One process drives every rank: power iteration on a matrix whose rows stay on the workers.

paradev run -n 3 mpirun_examples/controller.py    # rank 0 is the controller
python mpirun_examples/controller.py --spawn 3    # this process is, and starts its own workers
"""

import argparse
import os

import numpy as np

import paradev


def make_matrix():
    samples = np.random.default_rng(0).random((300, 60))
    return samples.T @ samples


def main(device):
    pids = device.unpack(device.run(lambda rank_device: os.getpid()))
    print(f"workers: {len(set(pids))}")

    rows = device.shard(make_matrix())
    vector = device.mirror(np.ones(60))
    for _ in range(50):  # These ops stream to the workers. Nothing here waits for them.
        product = device.all_gather(rows @ vector)
        length = np.sqrt((product * product).sum())
        vector = product / length
    print(f"largest eigenvalue: {length.item()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Power iteration from one controller.")
    parser.add_argument("--spawn", type=int, metavar="N", help="start N workers")
    workers = parser.parse_args().spawn
    if workers:
        with paradev.spawn(workers) as device:
            main(device)
    else:
        paradev.control(main)
