"""Calls that do not match raise on every rank, write nothing, and leave the communicator usable."""

import re

import numpy as np
import pytest
from mpi4py import MPI

import paradev.guard
from paradev import InvalidArgumentError

pytestmark = pytest.mark.mpi(min_size=2)

WORLD = paradev.guard.wrap(MPI.COMM_WORLD, timeout=120)
RANK, SIZE = WORLD.rank, WORLD.size
LAST = SIZE - 1
ODD = RANK == LAST


@pytest.fixture(params=["world", "young"])
def comm(request):
    """The world's calls go through native code, and a young communicator's through Python."""
    comm = WORLD if request.param == "world" else WORLD.Dup()
    yield comm
    assert comm.allreduce(RANK) == sum(range(SIZE))
    if comm is not WORLD:
        comm.Free()


def struct(*fields):
    counts, types = zip(*fields, strict=True)
    return MPI.Datatype.Create_struct(counts, range(0, 64 * len(fields), 64), types).Commit()


CASES = {
    "collective": lambda c, a: c.Bcast(a) if ODD else c.Allreduce(MPI.IN_PLACE, a),
    "collective, lower-case": lambda c, a: c.bcast(1) if ODD else c.Bcast(a),
    "collective, creation": lambda c, a: c.Dup() if ODD else c.Split(),
    "op": lambda c, a: c.Allreduce(MPI.IN_PLACE, a, MPI.MAX if ODD else MPI.SUM),
    "op, lower-case": lambda c, a: c.allreduce(1, min if ODD else max),
    "root": lambda c, a: c.Bcast(a, root=int(ODD)),
    "root, lower-case": lambda c, a: c.gather(1, root=int(ODD)),
    "count": lambda c, a: c.Allreduce(MPI.IN_PLACE, a[: 2 + ODD]),
    "count, large": lambda c, a: c.Scan(MPI.IN_PLACE, a[: 3 + 20_000 * ODD]),
    "count, persistent": lambda c, a: c.Allreduce_init(MPI.IN_PLACE, a[: 2 + ODD]),
    "datatype": lambda c, a: c.Allreduce(MPI.IN_PLACE, a.view("i8" if ODD else "f8")),
    "recvcounts": lambda c, a: c.Reduce_scatter(None, a[:5], np.roll([5] + [0] * LAST, ODD)),
    "dims": lambda c, a: c.Create_cart([1, SIZE] if ODD else [SIZE, 1]),
    "type signature": lambda c, a: c.Bcast(a.view("f4" if ODD else "f8")),
    "type signature, gather": lambda c, a: c.Gather(np.ones(2 + ODD), a[: 2 * SIZE]),
    "type signature, uneven": lambda c, a: c.Alltoallv(
        [np.ones(SIZE), 1], [a, [1 + ODD] + [1] * LAST]
    ),
    "type signature, fields": lambda c, a: c.Bcast(
        [a, 1, struct(*[(2, MPI.INT), (1, MPI.DOUBLE)][:: -1 if ODD else 1])]
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_error_names_the_difference_the_rank_and_the_line(comm, case):
    array = np.full(30_000, RANK + 1.0)
    with pytest.raises(
        InvalidArgumentError, match=f"disagree on the {case.split(',')[0]}"
    ) as caught:
        CASES[case](comm, array)
    assert re.search(rf"\n  rank {LAST} .* test_mismatches.py:\d+\n", str(caught.value))
    assert LAST in caught.value.ranks
    assert (array == RANK + 1).all()


def test_the_error_shows_the_pair_that_does_not_fit(comm):
    message = f"Rank 0 sends 4 INT to rank {LAST}, which expects 3 INT."
    with pytest.raises(InvalidArgumentError, match=message):
        comm.Scatter(np.zeros(4 * SIZE, "i"), np.zeros(4 - ODD, "i"))


def test_the_error_names_ranks_as_the_job_does():
    backwards = WORLD.Split(0, -RANK)
    with pytest.raises(InvalidArgumentError, match=rf"rank {LAST} +Allreduce\(3 DOUBLE, op=SUM\)"):
        backwards.Allreduce(MPI.IN_PLACE, np.zeros(2 + ODD))
    backwards.Free()


def test_a_nonblocking_mismatch_is_raised_by_the_wait():
    comm, values = WORLD.Dup(), np.ones(2)
    request = comm.Iallreduce(MPI.IN_PLACE, values, MPI.MAX if ODD else MPI.SUM)
    with pytest.raises(InvalidArgumentError, match="Iallreduce #1: ranks disagree on the op"):
        request.Wait()
    comm.Barrier()


def test_a_nonblocking_call_that_one_rank_skips_fails_the_next_collective():
    comm = WORLD.Dup()
    early = comm.Ibarrier() if ODD else None
    with pytest.raises(InvalidArgumentError, match="number of nonblocking collectives"):
        comm.Barrier()
    (early if ODD else comm.Ibarrier()).Wait()


LEGAL = {
    "contiguous": lambda: ((4, MPI.INT), (1, MPI.INT.Create_contiguous(4).Commit())),
    "other names": lambda: ((2, MPI.LONG), (2, MPI.INT64_T)),
    "bytes": lambda: ((2, MPI.DOUBLE), (16, MPI.BYTE)),
    "packed": lambda: ((4, MPI.INT), (16, MPI.PACKED)),
    "nothing": lambda: ((0, MPI.INT), (0, MPI.DOUBLE)),
    "pairs": lambda: ((1, MPI.DOUBLE_INT), (1, struct((1, MPI.DOUBLE), (1, MPI.INT)))),
    "repeated fields": lambda: (
        (2, struct((1, MPI.INT), (1, MPI.FLOAT))),
        (1, struct((1, MPI.INT), (1, MPI.FLOAT), (1, MPI.INT), (1, MPI.FLOAT))),
    ),
}


@pytest.mark.parametrize("case", LEGAL)
def test_equal_signatures_match(comm, case):
    array = np.full(100, RANK + 1, np.int32)
    count, datatype = LEGAL[case]()[ODD]
    comm.Bcast([array, count, datatype])
    assert array[0] == (1 if count else RANK + 1)


def test_a_call_that_mpi4py_refuses_on_one_rank_does_not_count(comm):
    if ODD:
        with pytest.raises(ValueError, match="mismatch in send count"):
            comm.Allreduce(np.ones(2), np.ones(3))
        with pytest.raises((BufferError, ValueError), match="contiguous"):
            comm.Ibcast(np.ones(4)[::2])
        with pytest.raises(TypeError):
            comm.Split("red")
        with pytest.raises(MPI.Exception):
            comm.Bcast(np.ones(2), root=SIZE)
    comm.Ibarrier().Wait()


def test_a_call_that_mpi_refuses_raises_its_error_on_every_rank(comm):
    with pytest.raises(MPI.Exception) as caught:
        comm.Allreduce(MPI.IN_PLACE, np.ones(2), MPI.BAND)
    assert caught.value.Get_error_class() == MPI.ERR_OP
