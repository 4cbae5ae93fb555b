"""What is made from a guarded communicator is guarded, and leaves nothing behind."""

import ctypes
import gc
import threading

import numpy as np
import psutil
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

import paradev
import paradev.guard
from paradev.guard.communicators import Guarded

pytestmark = pytest.mark.mpi(min_size=2)

WORLD = paradev.guard.wrap(MPI.COMM_WORLD, timeout=120)
RANK, SIZE = WORLD.rank, WORLD.size


class Mine(MPI.Intracomm):
    def bcast(self, obj, root=0):
        return "mine", super().bcast(obj, root)


def idup():
    comm, request = WORLD.Idup()
    request.Wait()
    return comm


def intercomm(parent=WORLD):
    """Rank 0 is on one side, and the rest on the other."""
    side = parent.Split(RANK > 0)
    comm = side.Create_intercomm(0, parent, 0 if RANK else 1, tag=7)
    side.Free()
    return comm


MAKERS = {
    "Dup": WORLD.Dup,
    "Idup": idup,
    "Split": lambda: WORLD.Split(RANK / SIZE, -RANK),
    "Split_type": lambda: WORLD.Split_type(MPI.COMM_TYPE_SHARED),
    "Create": lambda: WORLD.Create(WORLD.group),
    "Create_group": lambda: WORLD.Create_group(WORLD.group, 3),
    "Sub": lambda: WORLD.Create_cart([SIZE, 1]).Sub([True, False]),
    "Create_graph": lambda: WORLD.Create_graph(range(1, SIZE + 1), range(SIZE)),
    "Create_dist_graph": lambda: WORLD.Create_dist_graph([RANK], [1], [0]),
    "Create_intercomm": intercomm,
    "Split of an intercommunicator": lambda: intercomm().Split(),
    "Merge": lambda: intercomm().Merge(RANK == 0),
    "pkl5": lambda: paradev.guard.wrap(pkl5.Intracomm(MPI.COMM_WORLD.Dup())).Dup(),
}


@pytest.mark.parametrize("way", MAKERS)
def test_what_is_made_is_guarded(way):
    comm = MAKERS[way]()
    with pytest.raises(paradev.InvalidArgumentError, match="disagree on the collective"):
        comm.allgather(1) if RANK else comm.Barrier()
    assert len(comm.allgather(RANK)) == (comm.remote_size if comm.is_inter else SIZE)
    comm.Free()


def test_a_wrapped_communicator_keeps_its_class_and_its_handle():
    mine = Mine(MPI.COMM_WORLD)
    mine.colour = "red"
    comm = paradev.guard.wrap(mine)
    assert (comm, comm.colour, comm.bcast(RANK)) == (mine, "red", ("mine", 0))
    assert isinstance(comm.Dup(), Mine)
    assert isinstance(WORLD.Create_cart([SIZE]), MPI.Cartcomm)
    assert WORLD.Split(MPI.UNDEFINED) == MPI.COMM_NULL


@pytest.mark.parametrize("bad", [None, MPI.COMM_NULL])
def test_wrap_refuses_what_is_no_communicator(bad):
    with pytest.raises(paradev.InvalidArgumentError, match="live mpi4py communicator"):
        paradev.guard.wrap(bad)


def test_an_intercommunicators_collectives_end_as_without_the_guard():
    def run(comm):
        remote, root = comm.remote_size, 0 if RANK else MPI.ROOT
        back = 0 if not RANK else MPI.ROOT if RANK == 1 else MPI.PROC_NULL
        own, found = np.arange(2.0) + RANK, np.zeros((5, 2 * remote))
        for _ in range(2):
            comm.Gather(own, found[0], root)
            comm.Allgather(own, found[1])
            comm.Allreduce(own, found[2, :2])
            comm.Reduce(own, found[3, :2], MPI.MAX, back)
            comm.Bcast(own if RANK else found[4, :2], back)
        comm.Ibarrier().Wait()
        rooted = comm.bcast(RANK, back), comm.reduce([RANK], root=root), comm.gather(RANK, back)
        return found.tolist(), rooted, comm.allreduce("x" * 50_000 + str(RANK))

    assert run(intercomm()) == run(MPI.Intercomm(intercomm()))


def test_a_rank_that_frees_a_communicator_is_named():
    comm = WORLD.Dup()
    if RANK == 0:
        with pytest.raises(paradev.UnavailableError, match="has freed the communicator") as caught:
            comm.Barrier()
        assert "shrink" not in str(caught.value)
    comm.Free()
    WORLD.Barrier()


def test_a_deadline_names_the_late_rank():
    comm = paradev.guard.wrap(WORLD.Dup(), timeout=0.05)
    if RANK == 0:
        with pytest.raises(
            paradev.DeadlineExceededError, match=r"Barrier #1 waited 0.05 s for rank"
        ):
            comm.Barrier()
    WORLD.Barrier()
    comm.Free()


def test_freed_communicators_leave_nothing_behind():
    def held():
        WORLD.Barrier()
        gc.collect()
        process = psutil.Process()
        segments = sum("paradev" in found.path for found in process.memory_maps(grouped=False))
        return (
            sum(type(thing) is Guarded for thing in gc.get_objects()),
            segments,
            process.num_fds(),
        )

    before = held()
    for _ in range(3):
        comm = idup()
        for _ in range(10):
            comm.Barrier()
        comm.Ibarrier().Wait()
        comm.Free()
    del comm
    np.testing.assert_array_less(held(), np.add(before, 1))


def test_the_collector_may_free_a_communicator_in_a_call_on_it():
    class Owner:
        def __init__(self):
            self.comm, self.cycle = WORLD.Dup(), self

        def __del__(self):
            self.comm.Free()

    def add_after_collecting(left, right):
        gc.collect()
        return left + right

    comm = Owner().comm
    assert comm.allreduce(RANK, add_after_collecting) == sum(range(SIZE))
    gc.collect()
    WORLD.Dup().Free()
    assert not comm


def test_a_c_library_may_use_and_free_the_handle():
    library, comm = ctypes.CDLL(MPI.__file__), WORLD.Dup()
    kind = ctypes.c_int if MPI._sizeof(comm) == 4 else ctypes.c_void_p
    handle = kind(comm.handle)
    assert library.MPI_Barrier(handle) == 0
    assert comm.bcast(RANK) == 0
    assert library.MPI_Comm_free(ctypes.byref(handle)) == 0
    successor = paradev.guard.wrap(MPI.COMM_WORLD.Split(RANK))  # It may have the same handle.
    assert successor.allgather(RANK) == [RANK]
    successor.Free()


def test_threads_make_collectives_at_once_on_communicators_of_their_own():
    comms, totals = [WORLD.Dup() for _ in range(2)], np.zeros((2, 1))

    def work(index):
        for turn in range(20):
            comms[index].Allreduce(np.array([float(turn * index + RANK)]), totals[index])

    threads = [threading.Thread(target=work, args=[index]) for index in range(2)]
    for thread in threads[:: 1 if RANK % 2 else -1]:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals.ravel().tolist() == [19 * index * SIZE + sum(range(SIZE)) for index in range(2)]
    assert comms[0].bcast(RANK) == 0


def test_devices_open_beside_the_guard():
    for comm in None, WORLD.Dup():
        with paradev.ParallelDevice(comm) as device:
            assert device.all_reduce(RANK) == (comm or WORLD).allreduce(RANK)
