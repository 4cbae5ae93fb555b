"""A regularised least-squares problem, solved with pylops-mpi. Each rank prints its results."""
# ruff: noqa: E402

import json
import sys

import numpy as np
import scipy.signal  # noqa: F401 (It cannot be imported while the two are hidden.)
from mpi4py import MPI

# pylops would spend seconds of every rank on importing these two, which it does not need.
sys.modules.update(jax=None, torch=None)
import pylops
import pylops_mpi
from pylops_mpi import DistributedArray, Partition, StackedDistributedArray

del sys.modules["jax"], sys.modules["torch"]

comm = MPI.COMM_WORLD
random = np.random.default_rng(0)
ROWS, COLUMNS = 11, 4
field = random.normal(size=(ROWS * comm.size, COLUMNS))
matrices = random.normal(size=(comm.size, 60, ROWS * COLUMNS))

# The derivative exchanges halos, and the solver's products are all-reduces.
model = DistributedArray.to_dist(field.ravel())
observe = pylops_mpi.MPIBlockDiag([pylops.MatrixMult(matrices[comm.rank])])
smooth = pylops_mpi.MPIFirstDerivative(field.shape, kind="centered")
data = StackedDistributedArray([observe @ model, smooth @ model])
both = pylops_mpi.MPIStackedVStack([observe, smooth])
solution = pylops_mpi.cgls(both, data, x0=model.zeros_like(), niter=80, tol=0)[0]
np.testing.assert_allclose(solution.asarray(), field.ravel(), atol=1e-8)

# Parts of unequal length, a broadcast, and a change of the axis along which an array is cut.
stack = pylops_mpi.MPIVStack([pylops.MatrixMult(matrices[comm.rank, : 5 + comm.rank])])
shared = DistributedArray.to_dist(field[:ROWS].ravel(), partition=Partition.BROADCAST)
stacked = stack @ shared
turned = DistributedArray.to_dist(field).redistribute(axis=1)
norms = [model.norm(order) for order in (0, 1, 2, np.inf)]
wholes = [array.asarray() for array in (solution, stacked, stack.H @ stacked)]
print(json.dumps([np.ravel(found).tolist() for found in (*wholes, turned.local_array, norms)]))
