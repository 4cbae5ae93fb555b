"""The same mpi4py code on a guarded communicator and on a raw one.

The arguments are a group of rows, the seconds for each way, the most bytes in a call, and a regular
expression that picks rows.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from programs import PROGRAMS, STEPS, peers
from turns import WORLD, by_turns

import paradev.guard
from paradev.cli.bench_ranks import report, size_name

SIZES = 8, 2**10, 2**16, 2**20, 2**24
ALLREDUCE_SIZES = 8, 2**7, 2**10, 2**13, 2**16, 2**18, 2**20, 2**22, 2**24, 2**26
GRIDS = (16, 16), (64, 64), (256, 256), (8, 8192)
UP, DOWN = peers(WORLD.rank, WORLD.size)
IS_FIRST = WORLD.rank == 0
RECORD = {"step": 3, "loss": 0.25, "rank": WORLD.rank}


class Way:
    """Holds mpi4py's methods as they are now, since the guard replaces them in their classes."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        methods = dict(inspect.getmembers(MPI.Intracomm, callable))
        public = {name: method for name, method in methods.items() if not name.startswith("_")}
        self.comm = type("Pinned", (type(comm),), public)(comm)
        self.Wait, self.Waitall, self.wait = MPI.Request.Wait, MPI.Request.Waitall, MPI.Request.wait


class Row(NamedTuple):
    name: str
    work: Callable[..., object]
    """Takes a way, and then what `make` gives."""
    make: Callable[[], tuple[np.ndarray, ...]] = tuple
    nbytes: int = 0
    steps: int = 1


def round_trip(way: Way, x: np.ndarray, out: np.ndarray) -> None:
    if IS_FIRST:
        way.comm.Send(x, DOWN)
    way.comm.Recv(out, UP)
    if not IS_FIRST:
        way.comm.Send(x, DOWN)


def round_trip_of_object(way: Way) -> object:
    if IS_FIRST:
        way.comm.send(RECORD, DOWN)
    received = way.comm.recv(source=UP)
    if not IS_FIRST:
        way.comm.send(RECORD, DOWN)
    return received


def started(way: Way, x: np.ndarray, out: np.ndarray) -> None:
    way.Waitall([way.comm.Irecv(out, UP), way.comm.Isend(x, DOWN)])


def started_object(way: Way) -> object:
    sending = way.comm.isend(RECORD, DOWN)
    return way.wait(way.comm.irecv(source=UP)), way.wait(sending)


def buffers(nbytes: int, parts_in: int, parts_out: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers, so that the order of addition changes no bit."""
    count = nbytes // 8
    return np.arange(count * parts_in, dtype=float) + WORLD.rank, np.zeros(count * parts_out)


def by_size(
    name: str, work: Callable[..., object], parts=(1, 1), sizes: tuple[int, ...] = SIZES
) -> Iterator[Row]:
    for nbytes in sizes:
        yield Row(f"{name}, {size_name(nbytes)}", work, partial(buffers, nbytes, *parts), nbytes)


def allreduce() -> Iterator[Row]:
    yield from by_size(
        "Allreduce", lambda way, x, out: way.comm.Allreduce(x, out), sizes=ALLREDUCE_SIZES
    )
    yield from by_size(
        "Allreduce in place", lambda way, x, _: way.comm.Allreduce(MPI.IN_PLACE, x, MPI.MAX)
    )
    yield from by_size(
        "Allreduce with a datatype",
        lambda way, x, out: way.comm.Allreduce([x, MPI.DOUBLE], [out, MPI.DOUBLE], op=MPI.SUM),
    )


def collectives() -> Iterator[Row]:
    size = WORLD.size
    yield Row("Barrier", lambda way: way.comm.Barrier())
    yield from by_size("Bcast", lambda way, x, _: way.comm.Bcast(x))
    yield from by_size("Reduce", lambda way, x, out: way.comm.Reduce(x, out))
    yield from by_size("Gather", lambda way, x, out: way.comm.Gather(x, out), (1, size))
    yield from by_size("Allgather", lambda way, x, out: way.comm.Allgather(x, out), (1, size))
    yield from by_size(
        "Allgatherv",
        lambda way, x, out: way.comm.Allgatherv(x, [out, [len(x)] * size]),
        (1, size),
    )
    yield from by_size("Alltoall", lambda way, x, out: way.comm.Alltoall(x, out), (size, size))
    yield from by_size("Iallreduce", lambda way, x, out: way.Wait(way.comm.Iallreduce(x, out)))
    yield Row("bcast of a dict", lambda way: way.comm.bcast(RECORD))
    yield Row("allgather of a dict", lambda way: way.comm.allgather(RECORD))
    yield Row("allreduce of a float", lambda way: way.comm.allreduce(0.5 + WORLD.rank))


def pairs() -> Iterator[Row]:
    yield from by_size("Send and Recv round the ranks", round_trip)
    yield from by_size("Sendrecv", lambda way, x, out: way.comm.Sendrecv(x, DOWN, 0, out, UP))
    yield from by_size("Irecv, Isend and Waitall", started)
    yield Row("send and recv of a dict round the ranks", round_trip_of_object)
    yield Row("sendrecv of a dict", lambda way: way.comm.sendrecv(RECORD, DOWN, source=UP))
    yield Row("isend, irecv and wait of a dict", started_object)


def block_of(grid: tuple[int, int]) -> tuple[np.ndarray]:
    return (np.split(np.random.default_rng(0).random(grid), WORLD.size)[WORLD.rank],)


def programs() -> Iterator[Row]:
    for name, (_, program, _) in PROGRAMS.items():
        for grid in GRIDS:
            yield Row(
                f"{name}, {grid[0]}x{grid[1]}",
                lambda way, block, program=program: program(way.comm, block),
                partial(block_of, grid),
                8 * grid[0] * grid[1] // WORLD.size,
                STEPS,
            )


def outcome(row: Row, way: Way) -> tuple[object, ...]:
    arrays = row.make()
    return row.work(way, *arrays), *arrays


def compare(row: Row, ways: dict[str, Way], seconds: float) -> None:
    for raw, guarded in zip(*(outcome(row, way) for way in ways.values()), strict=True):
        if isinstance(raw, np.ndarray):
            # The solver's products may be added in another order.
            assert np.allclose(guarded, raw, rtol=1e-6, atol=0), row.name
        else:
            assert guarded == raw, row.name
    arrays = row.make()

    def loop(way: Way, repeats: int) -> None:
        work = partial(row.work, way, *arrays)
        for _ in range(repeats):
            work()

    times = by_turns({name: partial(loop, way) for name, way in ways.items()}, seconds)
    report(row.name, {name: taken / row.steps for name, taken in times.items()})


def main(group: str, seconds: str, largest: str, only: str) -> None:
    ways = {"raw": Way(WORLD)}
    ways["guarded"] = Way(paradev.guard.wrap(WORLD.Dup()))
    groups = {rows.__name__: rows for rows in (allreduce, collectives, pairs, programs)}
    for row in groups[group]():
        if row.nbytes <= int(largest) and re.search(only, row.name):
            compare(row, ways, float(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
