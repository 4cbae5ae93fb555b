"""Three whole programs, each with paradev and with mpi4py, on grids whose rows the ranks share.

The arguments are the seconds for each way, and the grids as ROWSxCOLUMNS. The two versions of a
program have the same arithmetic, which allocates nothing in its loop.
"""

import sys
from collections.abc import Callable

import numpy as np
from mpi4py import MPI
from turns import WORLD, by_turns

import paradev
from paradev.cli.bench_ranks import report

STEPS = 50


class Field:
    """A rank's rows, between a halo row above and one below.

    The grid wraps round, and each row's end adjoins the next row's start. So the neighbours on
    each side are one contiguous slice, on which numpy is fastest.
    """

    def __init__(self, block: np.ndarray) -> None:
        rows, width = np.pad(block, [(1, 1), (0, 0)]), block.shape[1]
        self.top, self.first, self.last, self.bottom = rows[0], rows[1], rows[-2], rows[-1]
        self.values, self.left, self.right, self.above, self.below = (
            rows.ravel()[width + shift :][: block.size] for shift in (0, -1, 1, -width, width)
        )
        self._total = np.empty(block.size)

    def sum_of_neighbours(self) -> np.ndarray:
        total = np.add(self.left, self.right, out=self._total)
        total += self.above
        total += self.below
        return total


def peers(rank: int, size: int) -> tuple[int, int]:
    return (rank - 1) % size, (rank + 1) % size


def stencil_paradev(device: paradev.ParallelDevice, block: np.ndarray) -> np.ndarray:
    """Jacobi steps of the heat equation."""
    u, (up, down) = Field(block), peers(device.rank, device.size)
    for _ in range(STEPS):
        device.send_recv(u.first, dest=up, source=down, out=u.bottom)
        device.send_recv(u.last, dest=down, source=up, out=u.top)
        np.multiply(u.sum_of_neighbours(), 0.25, out=u.values)
    return u.values


def stencil_mpi(comm: MPI.Intracomm, block: np.ndarray) -> np.ndarray:
    u, (up, down) = Field(block), peers(comm.rank, comm.size)
    for _ in range(STEPS):
        comm.Sendrecv(u.first, up, 0, u.bottom, down)
        comm.Sendrecv(u.last, down, 0, u.top, up)
        np.multiply(u.sum_of_neighbours(), 0.25, out=u.values)
    return u.values


class Iterate:
    """One rank's part of conjugate gradients, for a screened Poisson equation with right side b."""

    def __init__(self, b: np.ndarray) -> None:
        self.p, self.r = Field(b), b.flatten()
        self.x, self.ap, self.scratch = np.zeros((3, b.size))

    def curvature(self) -> float:
        np.multiply(self.p.values, 4.01, out=self.ap)
        self.ap -= self.p.sum_of_neighbours()
        return self.p.values.dot(self.ap)

    def advance(self, length: float) -> float:
        self.x += np.multiply(self.p.values, length, out=self.scratch)
        self.r -= np.multiply(self.ap, length, out=self.scratch)
        return self.r.dot(self.r)

    def turn(self, share: float) -> None:
        self.p.values *= share
        self.p.values += self.r


def solver_paradev(device: paradev.ParallelDevice, b: np.ndarray) -> np.ndarray:
    it, (up, down) = Iterate(b), peers(device.rank, device.size)
    residual = device.all_reduce(np.vdot(b, b))
    for _ in range(STEPS):
        device.send_recv(it.p.first, dest=up, source=down, out=it.p.bottom)
        device.send_recv(it.p.last, dest=down, source=up, out=it.p.top)
        curvature = device.all_reduce(it.curvature())
        before, residual = residual, device.all_reduce(it.advance(residual / curvature))
        it.turn(residual / before)
    return it.x


def solver_mpi(comm: MPI.Intracomm, b: np.ndarray) -> np.ndarray:
    it, (up, down) = Iterate(b), peers(comm.rank, comm.size)
    total = np.array([np.vdot(b, b)])
    comm.Allreduce(MPI.IN_PLACE, total)
    residual = total[0]
    for _ in range(STEPS):
        comm.Sendrecv(it.p.first, up, 0, it.p.bottom, down)
        comm.Sendrecv(it.p.last, down, 0, it.p.top, up)
        total[0] = it.curvature()
        comm.Allreduce(MPI.IN_PLACE, total)
        total[0] = it.advance(residual / total[0])
        comm.Allreduce(MPI.IN_PLACE, total)
        before, residual = residual, total[0]
        it.turn(residual / before)
    return it.x


class Slabs:
    """The buffers of a 2-D FFT, which starts with some rows and ends with some columns."""

    def __init__(self, block: np.ndarray, size: int) -> None:
        self.block = block.astype(np.complex128)
        self.rows = np.empty_like(self.block)
        self.by_owner = self.rows.reshape(len(block), size, -1).swapaxes(0, 1)
        self.packed = np.empty(self.by_owner.shape, np.complex128)
        self.received = np.zeros_like(self.packed)
        self.columns = self.received.reshape(size * len(block), -1)
        self.spectrum = np.empty_like(self.columns)

    def along_rows(self) -> np.ndarray:
        np.fft.fft(self.block, axis=1, out=self.rows)
        np.copyto(self.packed, self.by_owner)
        return self.packed

    def along_columns(self) -> None:
        np.fft.fft(self.columns, axis=0, out=self.spectrum)


def fft_paradev(device: paradev.ParallelDevice, block: np.ndarray) -> np.ndarray:
    slabs = Slabs(block, device.size)
    for _ in range(STEPS):
        device.all_to_all(slabs.along_rows(), out=slabs.received)
        slabs.along_columns()
    return slabs.spectrum


def fft_mpi(comm: MPI.Intracomm, block: np.ndarray) -> np.ndarray:
    slabs = Slabs(block, comm.size)
    for _ in range(STEPS):
        comm.Alltoall(slabs.along_rows(), slabs.received)
        slabs.along_columns()
    return slabs.spectrum


PROGRAMS = {
    "stencil": (stencil_paradev, stencil_mpi, 0),
    "conjugate gradients": (solver_paradev, solver_mpi, 0),
    "FFT": (fft_paradev, fft_mpi, 1),
}
"""The two versions, and the axis along which the ranks share the answer."""


class Silent:
    """A communicator that moves nothing, with which a program only computes."""

    rank, size = WORLD.rank, WORLD.size
    Sendrecv = Allreduce = Alltoall = staticmethod(lambda *_: None)


def compare(device: paradev.ParallelDevice, name: str, grid: str, seconds: float) -> None:
    ours, theirs, axis = PROGRAMS[name]
    rows, columns = map(int, grid.split("x"))
    whole = np.random.default_rng(0).random((rows, columns))
    block = np.split(whole, device.size)[device.rank]
    expected = np.split(theirs(MPI.COMM_SELF, whole), device.size, axis)[device.rank]
    for answer in ours(device, block), theirs(WORLD, block):
        # The solver's products are added in another order.
        np.testing.assert_allclose(answer, expected, rtol=1e-6)

    def loop(program: Callable[..., object], among: object) -> Callable[[int], None]:
        def run(repeats: int) -> None:
            for _ in range(repeats):
                program(among, block)

        return run

    loops = {
        "paradev": loop(ours, device),
        "mpi": loop(theirs, WORLD),
        "silent": loop(theirs, Silent()),
    }
    times = by_turns(loops, seconds)
    report(f"{name}/{grid}", {way: taken / STEPS for way, taken in times.items()})


def main(seconds: str, *grids: str) -> None:
    with paradev.ParallelDevice(timeout=60) as device:
        for name in PROGRAMS:
            for grid in grids:
                compare(device, name, grid, float(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
