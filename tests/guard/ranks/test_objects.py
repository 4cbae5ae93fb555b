"""The lower-case collectives give mpi4py's results, and its errors."""

import operator

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

import paradev.guard
from paradev.guard.patches import raw

pytestmark = pytest.mark.mpi

RAW = raw(MPI.Comm, "Dup")(MPI.COMM_WORLD)  # It is unguarded under --guard too.
RANK, SIZE = RAW.rank, RAW.size
GUARDED = paradev.guard.wrap(MPI.COMM_WORLD, timeout=120)

# With "one", only the last rank's pickles are too large to travel with the check.
every_length = pytest.mark.parametrize(
    "length", [1, 50_000, 50_000 if RANK == SIZE - 1 else 1], ids=["small", "large", "one"]
)


def bracket(left, right):
    """Shows the shape of the tree."""
    return f"({left} {right})"


@every_length
@pytest.mark.parametrize("wrapper", [lambda comm: comm, pkl5.Intracomm], ids=["plain", "pkl5"])
def test_moves(length, wrapper):
    def run(comm):
        value, root = {"text": str(RANK) * length}, SIZE // 2
        dealt = [(rank, value) for rank in range(SIZE)]
        rooted = comm.bcast(value, root), comm.gather(value, root), comm.scatter(iter(dealt), root)
        return rooted, comm.allgather(sendobj=value), comm.alltoall(dealt), comm.barrier()

    assert run(paradev.guard.wrap(wrapper(GUARDED))) == run(wrapper(RAW))


@every_length
@pytest.mark.parametrize("op", [bracket, MPI.SUM, MPI.MAX], ids=["function", "SUM", "MAX"])
def test_reductions_take_the_same_tree(length, op):
    def run(comm):
        value = str(RANK) * length
        results = [comm.reduce(value, op, root) for root in range(SIZE)]
        return results, comm.allreduce(value, op), comm.scan(value, op), comm.exscan(value, op)

    assert run(GUARDED) == run(RAW)


def test_values_keep_pythons_meaning():
    assert GUARDED.allreduce(2**70 + RANK) == SIZE * 2**70 + sum(range(SIZE))
    assert GUARDED.allreduce([RANK]) == list(range(SIZE))
    assert GUARDED.allreduce((-RANK, RANK), MPI.MINLOC) == (1 - SIZE, SIZE - 1)
    values = np.random.default_rng(RANK).normal(size=100)
    assert GUARDED.allreduce(values).tobytes() == RAW.allreduce(values).tobytes()


def test_results_are_copies_and_inputs_stay_whole():
    value = [RANK]
    assert GUARDED.bcast(value) is not value
    assert GUARDED.allreduce(value, operator.iadd) == list(range(SIZE))
    assert value == [RANK]


def test_a_function_gives_every_rank_the_same_result():
    assert GUARDED.allreduce(0, lambda left, right: RANK) == 0


def test_ranks_may_spell_an_op_differently():
    for other in operator.add, lambda left, right: left + right:
        assert GUARDED.allreduce(RANK, other if RANK else MPI.SUM) == sum(range(SIZE))


def test_a_rank_that_cannot_pickle_may_try_again():
    if RANK == 0:
        with pytest.raises(TypeError, match="pickle"):
            GUARDED.allgather(rank for rank in range(SIZE))
        with pytest.raises(ValueError, match=f"expecting {SIZE} items"):
            GUARDED.scatter(range(SIZE + 1))
        with pytest.raises(MPI.Exception) as caught:
            GUARDED.bcast(1, root=SIZE)
        assert caught.value.Get_error_class() == MPI.ERR_ROOT
    assert GUARDED.allgather(RANK) == list(range(SIZE))
