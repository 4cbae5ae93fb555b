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

STEPS = 25


def with_halo(block: np.ndarray) -> np.ndarray:
    """The grid wraps round from its last row to its first, and is 0 beyond its sides."""
    return np.pad(block, 1)


def neighbours(rank: int, size: int) -> tuple[int, int]:
    return (rank - 1) % size, (rank + 1) % size


def add_neighbours(u: np.ndarray, out: np.ndarray) -> None:
    np.add(u[:-2, 1:-1], u[2:, 1:-1], out=out)
    out += u[1:-1, :-2]
    out += u[1:-1, 2:]


def stencil_paradev(device: paradev.ParallelDevice, block: np.ndarray) -> np.ndarray:
    """Jacobi steps of the heat equation."""
    up, down = neighbours(device.rank, device.size)
    u, total = with_halo(block), np.empty_like(block)
    top, first, last, bottom, inner = u[0], u[1], u[-2], u[-1], u[1:-1, 1:-1]
    for _ in range(STEPS):
        device.send_recv(first, dest=up, source=down, out=bottom)
        device.send_recv(last, dest=down, source=up, out=top)
        add_neighbours(u, total)
        np.multiply(total, 0.25, out=inner)
    return inner


def stencil_mpi(comm: MPI.Intracomm, block: np.ndarray) -> np.ndarray:
    up, down = neighbours(comm.rank, comm.size)
    u, total = with_halo(block), np.empty_like(block)
    top, first, last, bottom, inner = u[0], u[1], u[-2], u[-1], u[1:-1, 1:-1]
    for _ in range(STEPS):
        comm.Sendrecv(first, up, 0, bottom, down)
        comm.Sendrecv(last, down, 0, top, up)
        add_neighbours(u, total)
        np.multiply(total, 0.25, out=inner)
    return inner


class Iterate:
    """One rank's part of conjugate gradients for Poisson's equation with the right side `b`."""

    def __init__(self, b: np.ndarray) -> None:
        self.x, self.r, self.padded = np.zeros_like(b), b.copy(), with_halo(b)
        self.p, self.ap, self.scratch = b.copy(), np.empty_like(b), np.empty_like(b)

    def curvature(self) -> float:
        add_neighbours(self.padded, self.scratch)
        np.multiply(self.p, 4, out=self.ap)
        self.ap -= self.scratch
        return np.vdot(self.p, self.ap)

    def advance(self, length: float) -> float:
        self.x += np.multiply(self.p, length, out=self.scratch)
        self.r -= np.multiply(self.ap, length, out=self.scratch)
        return np.vdot(self.r, self.r)

    def turn(self, share: float) -> None:
        self.p *= share
        self.p += self.r
        self.padded[1:-1, 1:-1] = self.p


def solver_paradev(device: paradev.ParallelDevice, b: np.ndarray) -> np.ndarray:
    up, down = neighbours(device.rank, device.size)
    it = Iterate(b)
    top, first, last, bottom = (it.padded[row] for row in (0, 1, -2, -1))
    residual = device.all_reduce(np.vdot(b, b))
    for _ in range(STEPS):
        device.send_recv(first, dest=up, source=down, out=bottom)
        device.send_recv(last, dest=down, source=up, out=top)
        curvature = device.all_reduce(it.curvature())
        before, residual = residual, device.all_reduce(it.advance(residual / curvature))
        it.turn(residual / before)
    return it.x


def solver_mpi(comm: MPI.Intracomm, b: np.ndarray) -> np.ndarray:
    up, down = neighbours(comm.rank, comm.size)
    it = Iterate(b)
    top, first, last, bottom = (it.padded[row] for row in (0, 1, -2, -1))
    total = np.array([np.vdot(b, b)])
    comm.Allreduce(MPI.IN_PLACE, total)
    residual = total[0]
    for _ in range(STEPS):
        comm.Sendrecv(first, up, 0, bottom, down)
        comm.Sendrecv(last, down, 0, top, up)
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
