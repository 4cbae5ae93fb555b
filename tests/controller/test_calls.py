"""`out=`, pair calls and `wait=False`, where a controller speaks for all of its ranks at once."""

import os
import signal

import numpy as np
import pytest
from controller.both_ways import assert_parts, rows
from jobs import start_script
from numpy.testing import assert_array_equal

import paradev
from paradev import InvalidArgumentError
from paradev.transport import mpi

pytestmark = pytest.mark.job

RIGHT, LEFT = [1, 2, 0], [2, 0, 1]
PARTS = rows(length=3)
SHIFTED = [PARTS[source] for source in LEFT]


@pytest.fixture(params=["blocking", "pending"])
def call(request):
    if request.param == "blocking":
        return lambda method, *args, **options: method(*args, **options)
    return lambda method, *args, **options: method(*args, **options, wait=False).join()


def blanks(length=3):
    return [np.full(length, -1.0) for _ in range(3)]


def test_out_takes_the_roots_result_or_has_an_item_for_each_rank(device, call):
    x, total = device.pack(PARTS), sum(PARTS)
    assert_array_equal(call(device.reduce, x, root=2, out=np.zeros(3)), total)
    assert_array_equal(call(device.gather, x, root=1, out=np.zeros(9)), np.concatenate(PARTS))
    assert_array_equal(call(device.all_gather, x, parts=True, out=blanks()), PARTS)
    assert_array_equal(call(device.all_to_all, x, out=blanks()), np.transpose(PARTS))
    assert_array_equal(call(device.scatter, x, root=1, out=blanks(1)), PARTS[1][:, None])
    assert_array_equal(call(device.reduce_scatter, x, out=blanks(1)), total[:, None])
    assert_array_equal(call(device.all_reduce, x, np.minimum, out=np.zeros(3)), np.min(PARTS, 0))
    out = blanks()
    assert call(device.scan, x, "min", exclusive=True, out=out) is out
    assert_array_equal(out, [[-1] * 3, *np.minimum.accumulate(PARTS)[:-1]])


def test_no_out_changes_unless_all_fit(device, call):
    out = [*blanks()[:2], np.zeros(3, np.float32)]
    with pytest.raises(InvalidArgumentError, match=r"out must be float64\[3\], not float32"):
        call(device.scan, device.pack(PARTS), out=out)
    assert_array_equal(out[:2], blanks()[:2])


def test_send_recv_shifts_tensors_or_fills_out(device, call):
    x = device.pack(PARTS)
    assert_parts(device, call(device.send_recv, x, dest=RIGHT, source=LEFT), SHIFTED)
    out = [{"x": array} for array in blanks()]
    assert call(device.send_recv, {"x": x}, dest=[1, 2, None], source=[None, 0, 1], out=out) is out
    assert_array_equal([item["x"] for item in out], [[-1] * 3, *PARTS[:2]])


def test_mpis_null_peer_is_skipped(device, call, monkeypatch):
    monkeypatch.setattr(mpi, "null_peer", lambda: -2)  # This process must not load MPI.
    found = call(device.send_recv, device.pack(PARTS), dest=[1, 2, -2], source=[-2, 0, 1])
    assert_parts(device, found, [None, *PARTS[:2]])


def test_a_message_that_does_not_fit_out_stays_and_the_others_arrive(device, call):
    assert call(device.send, device.pack(PARTS), RIGHT) is None
    out = [np.zeros(3), np.zeros(5), np.zeros(3)]
    with pytest.raises(InvalidArgumentError, match=r"float64\[3\]") as caught:
        call(device.recv, LEFT, out=out)
    assert caught.value.ranks == (1,)
    assert_array_equal(out[::2], SHIFTED[::2])
    assert_parts(device, call(device.recv, [None, 0, None]), [None, PARTS[0], None])


def test_recv_any_gives_each_ranks_source_and_value(device, call):
    device.send(device.pack(PARTS), RIGHT, name="ring")
    sources, values = call(device.recv_any, name="ring")
    assert device.unpack(sources) == LEFT
    assert_parts(device, values, SHIFTED)


def test_a_refused_pair_call_drops_no_message(device, call):
    device.send(device.pack(PARTS), RIGHT)
    for options in {"source": [0, 1, 7]}, {"source": LEFT, "timeout": -1}, {"source": 0}:
        with pytest.raises(InvalidArgumentError):
            call(device.recv, **options)
    assert_parts(device, device.recv(LEFT), SHIFTED)


def test_pending_receives_hold_up_nothing_and_match_in_their_order(device):
    x = device.pack(PARTS)
    first, second = device.recv(LEFT, wait=False), device.recv(LEFT, wait=False)
    total, meeting = device.all_reduce(x, wait=False), device.barrier(wait=False)
    assert paradev.join_any([first, second, total]) == 2
    assert meeting.join() is None
    assert_array_equal(total.join().numpy(), sum(PARTS))
    for wait in first.join, lambda timeout: paradev.join_any([first, second], timeout):
        with pytest.raises(paradev.DeadlineExceededError, match="can be joined again"):
            wait(0.01)
    device.send(x, RIGHT)
    assert paradev.join_any([second, first]) == 1
    device.send(2 * x, RIGHT)
    assert_parts(device, second.join(), 2 * np.array(SHIFTED))
    assert_parts(device, first.join(), SHIFTED)
    assert first.join() is first.join()


def test_a_cancelled_receive_leaves_its_message(device):
    joined, forgotten = device.recv(LEFT, wait=False), device.recv_any(wait=False)
    joined.cancel()
    forgotten.cancel()
    with pytest.raises(paradev.CancelledError):
        joined.join()
    device.send(device.pack(PARTS), RIGHT)
    assert_parts(device, device.recv(LEFT), SHIFTED)
    device.sync()


def test_a_failure_comes_at_the_join_or_else_at_the_sync(device):
    x = device.pack([np.ones(2), np.ones(5), np.ones(2)])
    for start, message in [
        (lambda: device.all_reduce(x, wait=False), r"float64\[5\]"),
        (lambda: device.all_reduce(x, "add", wait=False), "op must be one of"),
        (lambda: device.all_reduce(np.ones(2), wait=False), "take tensors"),
        (lambda: device.send(x, [0, 1, 5], wait=False), "dest must be a rank"),
    ]:
        pending, _ = start(), start()
        for collect in pending.join, device.sync:
            with pytest.raises(InvalidArgumentError, match=message):
                collect()
        device.sync()


def test_a_pending_receive_ends_at_its_deadline_or_with_its_device(device):
    late = device.recv([1, None, None], timeout=0.05, wait=False)
    with device.split(0) as part:
        orphan = part.recv(LEFT, wait=False)
    assert orphan.done
    with pytest.raises(paradev.FailedPreconditionError, match="closed"):
        orphan.join()
    assert paradev.join_any([late]) == 0
    with pytest.raises(paradev.DeadlineExceededError, match="recv"):
        late.join()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blow", "error"),
    [(signal.SIGKILL, paradev.UnavailableError), (signal.SIGSTOP, paradev.DeadlineExceededError)],
)
def test_every_call_ends_when_a_rank_is_lost(blow, error):
    with paradev.spawn(3, timeout=60) as device:
        x = device.pack(PARTS)
        victim = device.unpack(device.run(lambda own: os.getpid()))[1]
        pendings = [device.recv(LEFT, wait=False), device.recv_any(name="any", wait=False)]
        device.sync()
        os.kill(victim, blow)
        with device.run_options("timeout_in_ms: 300" if blow == signal.SIGSTOP else ""):
            pendings.append(device.scan(x, out=blanks(), wait=False))
            device.all_reduce(x, wait=False)  # The shrink forgets it.
            while pendings:
                with pytest.raises((error, paradev.CancelledError)) as caught:
                    pendings.pop(paradev.join_any(pendings)).join()
                assert 1 in caught.value.ranks
            with pytest.raises(error):
                device.mirror(np.ones(1 << 20)).numpy()
        if blow == signal.SIGSTOP:
            os.kill(victim, signal.SIGKILL)
        assert device.shrink() == [1]
        out = device.send_recv(x, dest=[1, 0], source=[1, 0], out=blanks()[:2], wait=False).join()
        assert_array_equal(out, [PARTS[2], PARTS[0]])


@pytest.mark.slow
def test_ranks_are_not_accused_of_a_deadlock_that_another_thread_will_end(tmp_path):
    source = """
        import os, threading, time
        import paradev

        def send_once_warned(x):
            device.mirror(1).item()  # on the stream that all threads share
            is_ready.set()
            while not os.path.exists("go"):
                time.sleep(0.01)
            with device.executor_scope(paradev.Executor(streaming=False)):
                device.send(x, [1, 0])

        with paradev.spawn(2) as device:
            is_ready = threading.Event()
            threading.Thread(target=send_once_warned, args=(device.pack([1, 10]),)).start()
            is_ready.wait()
            print(device.unpack(device.recv([1, 0])) == [10, 1])
    """
    with start_script(tmp_path, source, 1, "python") as job:
        job.wait_for("the controller may yet send", timeout=60)
        (tmp_path / "go").touch()
        result = job.finish(60)
    assert (result.code, result.stdout) == (0, "True\n"), result
