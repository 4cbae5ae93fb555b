"""The heat example on 4 by 4 tiles, against two versions in mpi4py that have no protection.

The arguments are the cells along a tile's side, and the seconds for each way.
"""

import itertools
import sys

import numpy as np
from mpi4py import MPI
from turns import WORLD, by_turns

import paradev
from mpirun_examples.heat import diffuse, first_tile
from paradev.cli.bench_ranks import report

TILES, SIZE, SECONDS = 4, int(sys.argv[1]), float(sys.argv[2])
ROWS = np.split(np.arange(TILES), WORLD.size)[WORLD.rank].tolist()
KEYS = list(itertools.product(ROWS, range(TILES)))
UP = WORLD.rank - 1 if WORLD.rank else MPI.PROC_NULL
DOWN = WORLD.rank + 1 if WORLD.rank + 1 < WORLD.size else MPI.PROC_NULL

# By the direction of a neighbour along one axis: the ghost cells, and the cells that it gives.
GHOSTS = {-1: slice(0, 1), 0: slice(1, -1), 1: slice(-1, None)}
EDGES = {-1: slice(-1, None), 0: slice(None), 1: slice(0, 1)}
AROUND = [way for way in itertools.product(GHOSTS, repeat=2) if way != (0, 0)]

Tiles = dict[tuple[int, int], np.ndarray]


def fill_ghosts(padded: Tiles, tiles: Tiles) -> None:
    """Swaps one message with each neighbouring rank, whose rows then stand for its tiles."""
    known = dict(tiles)
    for row, edge, dest, source, far in (
        (ROWS[0], 0, UP, DOWN, ROWS[-1] + 1),
        (ROWS[-1], -1, DOWN, UP, ROWS[0] - 1),
    ):
        sent = np.array([tiles[row, column][edge] for column in range(TILES)])
        received = np.zeros((TILES, 1, SIZE))
        WORLD.Sendrecv(sent, dest, 0, received, source)
        known |= {(far, column): received[column] for column in range(TILES)}
    for (row, column), (i, j) in itertools.product(KEYS, AROUND):
        other = known.get((row + i, column + j))
        padded[row, column][GHOSTS[i], GHOSTS[j]] = (
            0 if other is None else other[EDGES[i], EDGES[j]]
        )


def padding_alike(repeats: int) -> None:
    for _ in range(repeats):
        padded = {key: np.empty((SIZE + 2, SIZE + 2)) for key in KEYS}
        for key in KEYS:
            padded[key][1:-1, 1:-1] = plain[key]
        fill_ghosts(padded, plain)
        for key in KEYS:
            plain[key] = diffuse(padded[key])
        # As in the example, the last step's copies are freed once the next ones are there.
        kept[:] = [padded]


def in_place(repeats: int) -> None:
    for _ in range(repeats):
        fill_ghosts(ghosted, inner)
        for u in ghosted.values():
            np.add(u[1:-1, 1:-1], u[:-2, 1:-1], out=total)
            for neighbours in u[2:, 1:-1], u[1:-1, :-2], u[1:-1, 2:]:
                np.add(total, neighbours, out=total)
            np.multiply(total, 0.2, out=u[1:-1, 1:-1])


def protected(repeats: int) -> None:
    for step in itertools.islice(steps, repeats):
        with step:
            padded = step.padded(state.u, 1)
            for key in state.u:
                state.u[key] = diffuse(padded[key])


plain, kept = {key: first_tile(key, SIZE) for key in KEYS}, []
ghosted = {key: np.pad(plain[key], 1) for key in KEYS}
inner, total = {key: ghosted[key][1:-1, 1:-1] for key in KEYS}, np.empty((SIZE, SIZE))
state = paradev.State({"u": paradev.Tiles((TILES, TILES), lambda key: first_tile(key, SIZE))})
ways = {"paradev": protected, "pads alike": padding_alike, "updates ghost cells in place": in_place}

with paradev.ParallelDevice(timeout=60) as device:
    steps = device.steps(state)
    for way in ways.values():
        way(5)
    for key in KEYS:
        np.testing.assert_array_equal(state.u[key], plain[key])
        np.testing.assert_array_equal(state.u[key], inner[key])
    times = by_turns(ways, SECONDS)
    ours = times.pop("paradev")
    for name, seconds in times.items():
        report(f"against mpi4py that {name}", {"paradev": ours, "peer": seconds})
    with next(steps) as step:
        step.stop()
    next(steps, None)
