"""Heat spreads over a plate of tiles. Its hash is the same on any ranks, whichever are lost.

python heat.py
paradev run -n 4 --fault kill:rank=0,step=40 --fault kill:rank=2,step=90 heat.py
paradev run -n 4 --restarts 2 --fault kill:rank=1,step=40 heat.py
paradev run --elastic --hostfile hosts --restarts 2 heat.py --steps 20000
"""

import argparse
import hashlib

import numpy as np

import paradev


def first_tile(key, size):
    return np.random.default_rng(key).random((size, size))


def diffuse(u):
    """Takes one step of the heat equation on all but the outermost cells."""
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tiles", type=int, default=4, help="along each side of the plate")
    parser.add_argument("--size", type=int, default=128, help="cells along each side of a tile")
    parser.add_argument("--checkpoint", help="a folder or URL to save to and resume from")
    arguments = parser.parse_args()

    grid = arguments.tiles, arguments.tiles
    plate = paradev.Tiles(grid, lambda key: first_tile(key, arguments.size))
    state = paradev.State({"u": plate}, checkpoint=arguments.checkpoint)

    with paradev.ParallelDevice() as device:
        for step in device.steps(state, count=arguments.steps):
            with step:
                padded = step.padded(state.u, 1)  # Beyond the plate's rim it is 0 degrees.
                for key in state.u:
                    state.u[key] = diffuse(padded[key])
                if step.number % 100 == 0:
                    heat = step.sum(lambda key: state.u[key].sum(), state.u)
            is_news = step.committed and not step.is_replay
            if is_news and device.rank == 0 and step.number % 100 == 0:
                print(f"step {step.number}: heat {heat:.3f}, ranks {device.size}")

        whole = state.u.gather()
        if device.rank == 0:
            print(f"hash: {hashlib.sha256(whole).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
