"""A guarded collective leaves buffers as MPI's own does, however each rank gives them."""

import contextlib
import os
import random

import numpy as np
import pytest
from mpi4py import MPI

import paradev.guard
from paradev.guard.patches import raw

pytestmark = pytest.mark.mpi

ROUNDS = int(os.environ.get("PARADEV_GUARD_ROUNDS", 14))
RAW = raw(MPI.Comm, "Dup")(MPI.COMM_WORLD)  # It is unguarded under --guard too.
RANK, SIZE = RAW.rank, RAW.size
GUARDED = paradev.guard.wrap(MPI.COMM_WORLD, timeout=120)
OPS = {
    "f8": [MPI.SUM, MPI.MAX, MPI.PROD],
    "f4": [MPI.SUM, MPI.MIN],
    "c16": [MPI.SUM, MPI.PROD],
    "i4": [MPI.SUM, MPI.BXOR, MPI.LAND, MPI.MIN],
    "u8": [MPI.PROD, MPI.BAND, MPI.BOR, MPI.MAX],
    "?": [MPI.LAND, MPI.LOR, MPI.LXOR],
}
MOVES = ["Bcast", "Gather", "Scatter", "Allgather", "Alltoall"]
UNEVEN = ["Gatherv", "Scatterv", "Allgatherv", "Alltoallv", "Alltoallw"]
REDUCTIONS = ["Reduce", "Allreduce", "Scan", "Exscan", "Reduce_scatter_block", "Reduce_scatter"]


class Case:
    """`common` draws what all ranks must choose alike, and `own` what each may choose alone."""

    def __init__(self, seed, cleanup):
        self.common, self.own = random.Random(seed), random.Random(f"{seed} {RANK}")
        self.dtype = self.common.choice(list(OPS))
        self.count = self.common.choice([0, 1, 3, 12, 5000, 40_000])
        self.root, self.is_in_place = self.common.randrange(SIZE), self.common.random() < 0.3
        self.arrays, self._cleanup = [], cleanup
        self.basic = MPI.Datatype.fromcode(np.dtype(self.dtype).char)

    def array(self, length):
        values = np.random.default_rng(self.own.getrandbits(32)).integers(0, 5, length)
        self.arrays.append(values.astype(self.dtype))
        return self.arrays[-1]

    def buffer(self, blocks=1, may_derive=False):
        form = self.own.choice(
            ["array"] * 3 + ["typed", "counted", "view"] + ["derived"] * may_derive
        )
        if form == "derived" and self.count:
            stride = self.own.choice([1, 2])
            derived = self.basic.Create_vector(self.count, 1, stride).Commit()
            self._cleanup.callback(derived.Free)
            return [self.array(self.count * stride * blocks), 1, derived]
        if form == "counted":
            length = self.own.choice([2, 3])
            return [self.array(self.count * blocks + 3), self.count, self.basic][:length]
        array = self.array(self.count * blocks)
        return {"typed": (array, self.basic), "view": memoryview(array)}.get(form, array)

    def uneven(self, counts, is_mixed=False):
        """Where the form has displacements, the blocks lie in a random order, with gaps."""
        starts, end = [0] * SIZE, 0
        for rank in self.own.sample(range(SIZE), SIZE):
            starts[rank], end = end + 1, end + 1 + counts[rank]
        if is_mixed:
            starts = [start * self.basic.size for start in starts]
            return [self.array(end), counts, starts, [self.basic] * SIZE]
        array = self.array(end)
        forms = [[array, counts, starts, self.basic], [array, (counts, np.array(starts))]]
        forms += [(array, counts, self.basic), [array, list(counts)], [memoryview(array), counts]]
        return self.own.choice(forms)

    def move(self, name):
        def side(blocks, is_optional):
            return MPI.IN_PLACE if is_optional and self.is_in_place else self.buffer(blocks, True)

        is_root = self.root == RANK
        if name == "Bcast":
            return side(1, False), self.root
        if name == "Gather":
            return side(1, is_root), side(SIZE, False), self.root
        if name == "Scatter":
            return side(SIZE, False), side(1, is_root), self.root
        return side(SIZE if name == "Alltoall" else 1, True), side(SIZE, False)

    def uneven_move(self, name):
        table = np.array([self.common.choices([0, 2, self.count], k=SIZE) for _ in range(SIZE)])
        if name.startswith("Alltoall"):
            table, is_mixed = table + table.T * self.is_in_place, name == "Alltoallw"
            sent = MPI.IN_PLACE if self.is_in_place else self.uneven(table[RANK], is_mixed)
            return sent, self.uneven(list(table[:, RANK]), is_mixed)
        is_in_place = self.is_in_place and (name == "Allgatherv" or self.root == RANK)
        own, whole = (
            MPI.IN_PLACE if is_in_place else self.array(table[0, RANK]),
            self.uneven(table[0]),
        )
        if name == "Allgatherv":
            return own, whole
        return (own, whole, self.root) if name == "Gatherv" else (whole, own, self.root)

    def reduction(self, name):
        op = self.common.choice(OPS[self.dtype])
        if name == "Reduce_scatter":
            counts = self.common.choices([0, 2, self.count], k=SIZE)
            return self.array(sum(counts)), self.array(counts[RANK]), counts, op
        if name == "Reduce_scatter_block":
            return self.buffer(SIZE), self.buffer(), op
        if self.is_in_place and MPI.get_vendor()[0] == "MPICH":
            self.root = 0  # MPICH 4.0's own `Reduce` crashes in place on another root.
        is_in_place = self.is_in_place and (name != "Reduce" or self.root == RANK)
        buffers = MPI.IN_PLACE if is_in_place else self.buffer(), self.buffer()
        if name == "Exscan" and RANK == 0:
            self.arrays.pop()  # MPI leaves it undefined.
        return (*buffers, op, self.root) if name == "Reduce" else (*buffers, op)


def outcome(comm, name, seed, may_wait):
    with contextlib.ExitStack() as cleanup:
        case = Case(seed, cleanup)
        make = (
            case.move if name in MOVES else case.uneven_move if name in UNEVEN else case.reduction
        )
        arguments = make(name)
        if may_wait and case.common.random() < 0.2:
            getattr(comm, f"I{name.lower()}")(*arguments).Wait()
        else:
            getattr(comm, name)(*arguments)
        return case.arrays


@pytest.mark.parametrize("name", MOVES + UNEVEN + REDUCTIONS)
def test_every_buffer_ends_as_without_the_guard(name):
    young = GUARDED.Dup()  # It changes its channel on the way.
    for seed in range(ROUNDS):
        expected = outcome(RAW, name, f"{name} {seed}", may_wait=False)
        for comm in GUARDED, young:
            found = outcome(comm, name, f"{name} {seed}", may_wait=True)
            for ours, theirs in zip(found, expected, strict=True):
                np.testing.assert_array_equal(ours, theirs, err_msg=f"seed {seed}")
    young.Free()


def test_plain_buffers_do_not_go_through_mpi(monkeypatch):
    monkeypatch.setattr("paradev.guard.waits.wait", None)
    total, gathered = np.zeros(2), bytearray(SIZE)
    GUARDED.Allreduce(sendbuf=np.array([RANK, 0.5]), recvbuf=total, op=MPI.SUM)
    GUARDED.Allgatherv(bytes([RANK + 7]), [gathered, [1] * SIZE])
    assert total.tolist() == [sum(range(SIZE)), SIZE / 2]
    assert list(gathered) == [rank + 7 for rank in range(SIZE)]


def test_uneven_blocks_of_arrays_need_no_python(monkeypatch):
    counts = [rank + 1 for rank in range(SIZE)]
    own, whole = np.full(RANK + 1, RANK + 0.5), np.zeros(sum(counts))
    for _ in range(8):  # By then it has its final channel.
        GUARDED.Barrier()
    monkeypatch.setattr("paradev.guard.claims.read", None)
    GUARDED.Allgatherv(own, [whole, counts])
    assert whole.tolist() == np.repeat(np.arange(SIZE) + 0.5, counts).tolist()
    GUARDED.Scatterv([-whole, counts, MPI.DOUBLE], own)
    assert own.tolist() == [-RANK - 0.5] * (RANK + 1)


def test_a_read_only_fortran_array_is_sent_in_the_order_of_its_memory():
    sent = np.asfortranarray(np.arange(60_000.0).reshape(300, 200))
    sent.flags.writeable, found = False, np.zeros(sent.size)
    for form in lambda array: array, lambda array: [array, None, None, "d"]:
        GUARDED.Bcast(form(found if RANK else sent))
        np.testing.assert_array_equal(found, sent.ravel("F") if RANK else 0)


def test_reducing_in_place_leaves_each_rank_its_part_at_the_start():
    values = np.arange(2 * SIZE) * (RANK + 1)
    GUARDED.Reduce_scatter_block(MPI.IN_PLACE, values)
    assert values[:2].tolist() == [n * sum(range(SIZE + 1)) for n in (2 * RANK, 2 * RANK + 1)]


def test_in_place_may_come_with_a_count_and_a_type_as_in_c():
    values = np.where(np.arange(SIZE) == RANK, RANK + 1.0, 0)
    GUARDED.Allgather([MPI.IN_PLACE, 0, MPI.DOUBLE], values)
    assert values.tolist() == list(range(1, SIZE + 1))


def test_a_users_op_is_taken_in_rank_order():
    def append_digit(earlier, later, datatype):
        np.frombuffer(later, np.int64)[:] += 10 * np.frombuffer(earlier, np.int64)

    op, results = MPI.Op.Create(append_digit, commute=False), np.zeros(1, np.int64)
    pair = GUARDED.Split(RANK // 2)
    pair.Allreduce(np.array([pair.rank + 1]), results, op)
    assert results[0] == [1, 12][pair.size - 1]
    pair.Free()
    op.Free()


@pytest.mark.parametrize("is_periodic", [False, True])
def test_neighbours_on_a_grid(is_periodic):
    found = []
    for comm in RAW, GUARDED:
        grid = comm.Create_cart([SIZE], [is_periodic])
        sent, received = np.arange(4.0) + 10 * RANK, np.full((3, 4), -1.0)
        grid.Neighbor_alltoall(sent, received[0])
        grid.Neighbor_allgather(sent[:2], received[1])
        grid.Ineighbor_alltoallv([sent, [2, 2], [2, 0], MPI.DOUBLE], received[2]).Wait()
        found.append(received.tolist())
        sides = [None if rank == MPI.PROC_NULL else rank for rank in grid.Shift(0, 1)]
        if comm is GUARDED:  # MPICH 4.0's own mixes up the two sides of a periodic pair.
            below, above = grid.neighbor_alltoall([(RANK, "down"), (RANK, "up" * 40_000)])
            assert below == (None if sides[0] is None else (sides[0], "up" * 40_000))
            assert above == (None if sides[1] is None else (sides[1], "down"))
            assert grid.neighbor_allgather(RANK) == sides
        grid.Free()
    assert found[0] == found[1]


def test_neighbours_that_are_joined_twice_beside_ranks_that_have_none():
    sources, destinations = [0, 0] * (RANK == SIZE - 1), [SIZE - 1] * 2 * (RANK == 0)
    graph = GUARDED.Create_dist_graph_adjacent(sources, destinations)
    for turn in range(2):
        received = np.zeros(len(sources))
        graph.Neighbor_alltoallv(np.arange(len(destinations)) + 1.0 + turn, received)
        assert sorted(received) == [1 + turn, 2 + turn][: len(sources)]
        graph.Ibarrier().Wait()
    assert graph.neighbor_alltoall(["a", "b"][: len(destinations)]) == ["a", "b"][: len(sources)]
    graph.Free()


def test_a_persistent_collective_runs_at_each_start():
    values, total = np.zeros(3), np.zeros(3)
    request = GUARDED.Allreduce_init(values, total, MPI.SUM, MPI.INFO_NULL)
    for turn in range(3):
        values[:] = np.arange(3) * turn + RANK
        request.Start()
        request.Wait()
        np.testing.assert_array_equal(total, np.arange(3) * turn * SIZE + sum(range(SIZE)))
    request.Free()


@pytest.mark.mpi(min_size=2)
def test_a_nonblocking_call_returns_before_the_others_have_made_theirs():
    if RANK:
        RAW.recv(source=0)
    request = GUARDED.Ibcast(values := np.full(2, RANK + 5))
    if not RANK:
        assert not request.Test()
        for rank in range(1, SIZE):
            RAW.send(None, rank)
    request.Wait()
    assert values.tolist() == [5, 5]


@pytest.mark.mpi(min_size=2)
def test_a_collective_moves_the_messages_that_a_peer_waits_for():
    data = np.full(1 << 18, RANK, np.int32)
    strided = [data, 1, (every_other := MPI.INT.Create_vector(1 << 17, 1, 2).Commit())]
    request = GUARDED.Isend(strided, 1) if RANK == 0 else MPI.REQUEST_NULL
    if RANK == 1:
        GUARDED.Recv(strided, 0)
        assert data[-2:].tolist() == [0, 1]
    GUARDED.Barrier()
    request.Wait()
    every_other.Free()
