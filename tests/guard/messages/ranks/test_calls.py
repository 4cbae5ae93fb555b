"""Guarded point-to-point calls give what MPI's do, and let signals in."""

import contextlib
import gc
import signal
import traceback

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

import paradev
from paradev.guard import wrap
from paradev.native import _native

pytestmark = pytest.mark.mpi(min_size=2)

LARGE = 2**17


class Alarm(BaseException):
    pass


@contextlib.contextmanager
def interrupted():
    """Raises from a signal's handler, once the block is inside a wait."""

    def ring(number, frame):
        if any(f.f_code.co_filename.endswith("watcher.py") for f, _ in traceback.walk_stack(frame)):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise Alarm

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        with pytest.raises(Alarm):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def payload(sender, tag, length):
    return np.arange(length) * 3.0 + 1000 * sender + tag


def started(request):
    request.Start()
    return request


def _until(is_done):
    while not is_done():
        pass


ENDINGS = [
    MPI.Request.Waitall,
    lambda requests: [request.Wait() for request in requests],
    lambda requests: _until(lambda: MPI.Request.Waitany(requests) == MPI.UNDEFINED),
    lambda requests: _until(lambda: MPI.Request.Waitsome(requests) is None),
    lambda requests: _until(lambda: MPI.Request.Testall(requests)),
    lambda requests: _until(lambda: MPI.Request.Testsome(requests) is None),
    lambda requests: _until(lambda: MPI.Request.Testany(requests) == (MPI.UNDEFINED, True)),
]


@pytest.mark.parametrize("seed", range(len(ENDINGS)))
def test_random_traffic_arrives_and_leaves_no_request_behind(comm, seed):
    random, before = np.random.default_rng(seed), len(_native.known_requests())
    requests, received = [], {}
    for tag in range(300):
        source, dest = map(int, random.integers(comm.size, size=2))
        length = int(random.choice([0, 1, 40, 3000]))
        send = [comm.Isend, comm.Issend, lambda *a: started(comm.Send_init(*a))][tag % 3]
        receive = [comm.Irecv, lambda *a: started(comm.Recv_init(*a))][tag % 2]
        if comm.rank == source:
            requests.append(send(payload(source, tag, length), dest, tag))
        if comm.rank == dest:
            received[source, tag] = np.empty(length)
            requests.append(
                receive(received[source, tag], source if tag % 5 else MPI.ANY_SOURCE, tag)
            )
    ENDINGS[seed](requests)
    for request in requests:
        assert isinstance(request, MPI.Prequest) or request == MPI.REQUEST_NULL
        request.free()
    for (source, tag), found in received.items():
        np.testing.assert_array_equal(found, payload(source, tag, len(found)))
    assert len(_native.known_requests()) <= before


@pytest.mark.parametrize("length", [0, 3, LARGE])
def test_a_shift_in_place_moves_only_its_datatype_and_stops_at_the_edges(comm, length):
    rank, status = comm.rank, MPI.Status()
    dest = rank + 1 if rank + 1 < comm.size else MPI.PROC_NULL
    source = rank - 1 if rank else MPI.PROC_NULL
    evens = MPI.DOUBLE.Create_vector(length, 1, 2).Commit()
    data, expected = payload(rank, 0, 2 * length), payload(rank, 0, 2 * length)
    comm.Sendrecv_replace([data, 1, evens], dest, 4, source, MPI.ANY_TAG, status)
    expected[::2] = payload(max(rank - 1, 0), 0, 2 * length)[::2]
    np.testing.assert_array_equal(data, expected)
    assert (status.source, status.tag) == (source, 4 if rank else MPI.ANY_TAG)
    assert status.Get_count(MPI.DOUBLE) == (length if rank else 0)
    evens.Free()


def test_bad_arguments_raise_what_mpi_does_and_take_no_message(comm):
    data, rank = np.zeros(1), comm.rank
    request = comm.Isend(np.ones(1), rank)
    for call, kind in [
        (lambda: comm.Sendrecv(data, comm.size, 0, data, rank), MPI.ERR_RANK),
        (lambda: comm.Send(data, rank, -7), MPI.ERR_TAG),
        (lambda: comm.recv(source=comm.size), MPI.ERR_RANK),
        (lambda: comm.Recv([data, 1, MPI.DOUBLE.Create_contiguous(1)], rank), MPI.ERR_TYPE),
    ]:
        with pytest.raises(MPI.Exception) as caught:
            call()
        assert caught.value.Get_error_class() == kind
    comm.Recv(data, rank)
    assert request.Wait()
    assert data == 1


RECEIVES = {
    "Recv": lambda comm, data: comm.Recv(data, 1),
    "Sendrecv": lambda comm, data: comm.Sendrecv(data, MPI.PROC_NULL, 0, data, 1),
    "Probe": lambda comm, data: comm.Probe(),
    "Mprobe": lambda comm, data: MPI.Message.Probe(comm, 1),
    "recv": lambda comm, data: comm.recv(source=1),
    "pkl5": lambda comm, data: pkl5.Intracomm(comm).recv(),
}


@pytest.mark.parametrize("name", RECEIVES)
def test_a_signal_ends_a_receive_and_loses_no_message(comm, name):
    abandoned, later = np.zeros(3), np.zeros(3)
    if comm.rank == 0:
        with interrupted():
            RECEIVES[name](comm, abandoned)
    comm.Barrier()
    if comm.rank == 1:
        comm.Send(payload(1, 0, 3), 0)
    elif comm.rank == 0:
        comm.Recv(later, 1)
        np.testing.assert_array_equal(later, payload(1, 0, 3))
        assert not abandoned.any()


@pytest.mark.parametrize("name", ["wait", "waitall", "waitany", "waitsome"])
def test_a_signal_ends_a_wait_and_leaves_its_request_good(comm, name):
    for request in comm.irecv(source=comm.rank), MPI.Grequest.Start():
        with interrupted():
            getattr(MPI.Request, name)(request if name == "wait" else [request])
        if isinstance(request, MPI.Grequest):
            request.complete("at last")
        else:
            comm.send("at last", comm.rank)
        assert request.wait() == "at last"


@pytest.mark.parametrize("name", ["Ssend", "ssend", "sendrecv", "Sendrecv_replace"])
def test_an_interrupted_send_still_delivers_what_nobody_holds_any_more(comm, name):
    if comm.rank == 0:
        with interrupted():
            getattr(comm, name)(payload(0, 0, LARGE), 1)
        gc.collect()
    litter = [np.full(LARGE, -1.0) for _ in range(8)]
    comm.Barrier()
    if comm.rank == 1:
        found = litter[0]
        if name.islower():
            found = comm.recv(source=0)
        else:
            comm.Recv(found, 0)
        np.testing.assert_array_equal(found, payload(0, 0, LARGE))


def test_a_deadline_that_was_asked_for_names_the_late_rank(comm):
    timed = wrap(comm, timeout=0.1)
    if comm.rank == 0:
        with pytest.raises(paradev.DeadlineExceededError) as caught:
            timed.recv(source=1, tag=6)
        assert "recv(source=1, tag=6) waited 0.1 s for rank 1" in str(caught.value)
        assert caught.value.ranks == (1,)
        assert 'Mprobe from rank 1 "tag 6" <- not completed' in caught.value.__notes__[0]
