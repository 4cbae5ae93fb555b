"""What is proved to be a deadlock, and what is not."""

import ctypes
import inspect
import threading
import time

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

import paradev

pytestmark = pytest.mark.mpi(min_size=2)

LARGE = np.ones(2**17)
# Twice what a proof takes here.
LATE_SECONDS = 1.2


def cycle(call):
    """Makes a call that must deadlock, and gives the rows with its line and the whole text."""
    with pytest.raises(paradev.DeadlineExceededError, match="deadlock") as caught:
        call()
    MPI.COMM_WORLD.Barrier()  # What a rank does next might complete a peer's call after all.
    text, site = str(caught.value), f"test_deadlocks.py:{inspect.getsourcelines(call)[1]}"
    assert MPI.COMM_WORLD.rank in caught.value.ranks
    return "\n".join(row for row in text.splitlines() if row.endswith(site)), text


def neighbours(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def test_receives_with_the_wrong_tag(comm):
    left, right = neighbours(comm)
    comm.isend("never waited for", right, tag=2)
    assert comm.recv(source=left, tag=2)
    comm.send("stray", right, tag=1)
    row, text = cycle(lambda: comm.Recv(np.empty(1), left, 2))
    assert f"Recv(source={left}, tag=2) waits for rank {left}" in row
    assert f"Rank {comm.rank} has an unread message from rank {left} with tag 1" in text
    assert comm.recv(source=left, tag=1) == "stray"


def test_large_sends_whose_receives_are_on_another_communicator(comm):
    left, right = neighbours(comm)
    elsewhere = comm.Dup().Irecv(np.empty_like(LARGE), left)
    row, text = cycle(lambda: comm.Send(LARGE, right))
    assert f"Send(dest={right}, tag=0) waits for rank {right}" in row
    assert "Use Sendrecv" in text
    comm.Recv(np.empty_like(LARGE), left)
    elsewhere.Cancel()
    elsewhere.Wait()


def test_any_source_and_every_kind_of_wait(comm):
    left, _ = neighbours(comm)
    idle, active = comm.Recv_init(np.empty(1), left), comm.Recv_init(np.empty(1), left, 3)
    active.Start()
    done = comm.Isend(b"", MPI.PROC_NULL)
    if comm.rank == 0:
        row, _ = cycle(lambda: pkl5.Intracomm(comm).recv())
        assert "recv(source=ANY_SOURCE, tag=ANY_TAG) waits for rank" in row
    elif comm.rank == 1:
        row, _ = cycle(lambda: MPI.Request.Waitany([MPI.REQUEST_NULL, idle, active]))
        assert "Waitany for Irecv(source=0, tag=3) waits for rank 0" in row
    else:
        row, _ = cycle(lambda: MPI.Request.Waitall([done, idle, active]))
    active.Cancel()
    active.Wait()


def test_a_program_that_relies_on_a_broadcast_not_synchronising(comm):
    pair = comm.Split(comm.rank < 2)
    if comm.rank == 0:
        row, text = cycle(lambda: pair.bcast("first"))
        assert ("on a communicator of ranks 0, 1" in row) == (comm.size > 2)
    else:
        row, text = cycle(lambda: comm.recv(source=(comm.rank + 1) % comm.size))
    assert "a blocking collective synchronises its ranks" in text


def test_a_wait_for_a_collective_that_a_rank_never_begins(comm):
    if comm.rank == 0:
        cycle(lambda: comm.Probe())
    else:
        row, _ = cycle(lambda: comm.Ibarrier().Wait())
        assert "Wait for Ibarrier" in row


def test_a_slow_rank_that_sends_as_a_c_library_would_is_not_accused(comm):
    found, last = np.zeros(1, np.uint8), comm.size - 1
    if comm.rank == last:
        time.sleep(LATE_SECONDS)
        word = ctypes.c_void_p
        send = ctypes.CDLL(MPI.__file__).MPI_Send
        assert not send(b"\7", 1, word(MPI.BYTE.handle), 0, 0, word(comm.handle))
    else:
        comm.Recv(found)
        assert found == 7
        if comm.rank + 1 < last:
            comm.Send(found, comm.rank + 1)


def test_a_thread_that_has_yet_to_use_mpi_makes_it_a_warning(comm, caplog):
    left, right = neighbours(comm)
    may_send = threading.Event()
    caplog.handler.addFilter(lambda record: may_send.set() or True)  # Any one rank may warn.
    thread = threading.Thread(target=lambda: may_send.wait() and comm.send(1, right), name="late")
    thread.start()
    try:
        assert comm.recv(source=left) == 1
    finally:
        may_send.set()
        thread.join()
    warnings = "".join(comm.allgather(caplog.text))
    assert "possible deadlock" in warnings
    assert 'the thread "late" is still running' in warnings


def test_a_freed_request_casts_no_doubt_on_a_wait_that_it_cannot_match(comm):
    left, right = neighbours(comm)
    comm.Issend(LARGE, right, 1).Free()
    comm.Barrier()
    comm.Recv(np.empty_like(LARGE), left, 1)
    cycle(lambda: comm.Recv(np.empty(1), left, 2))
