"""Heat spreads over a plate whose rows are split among the ranks.

    paradev run -n 3 mpirun_examples/stencil.py

The script's own mpi4py calls lay out the grid and collect the answer. paradev swaps the halos and
tests for convergence, where a failed rank would otherwise leave its neighbours waiting for ever.
"""

import numpy as np
from mpi4py import MPI

import paradev

ROWS, COLUMNS, TOLERANCE = 24, 16, 1e-2

grid = MPI.COMM_WORLD.Dup()
above = grid.rank - 1 if grid.rank > 0 else MPI.PROC_NULL  # which paradev skips
below = grid.rank + 1 if grid.rank < grid.size - 1 else MPI.PROC_NULL

own_rows = np.array_split(np.arange(ROWS), grid.size)[grid.rank]
plate = np.zeros((len(own_rows) + 2, COLUMNS + 2))  # with a halo all round
if above == MPI.PROC_NULL:
    plate[0] = 100.0

with paradev.ParallelDevice(grid) as device:
    sweeps, change = 0, np.inf
    while change >= TOLERANCE:
        device.send_recv(plate[1], dest=above, source=below, out=plate[-1])
        device.send_recv(plate[-2], dest=below, source=above, out=plate[0])
        inner = (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4
        change = device.all_reduce(np.abs(inner - plate[1:-1, 1:-1]).max(), op="max")
        plate[1:-1, 1:-1] = inner
        sweeps += 1

    strips = grid.gather(inner)
    if grid.rank == 0:
        print("sweeps:", sweeps)
        print("mean temperature:", np.concatenate(strips).mean())
grid.Free()
