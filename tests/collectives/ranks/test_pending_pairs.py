"""Sends and receives with `wait=False`. Each rank sends to its right, and hears from its left."""

import inspect
import random
import signal
import threading

import numpy as np
import pytest

import paradev
from paradev import CancelledError, DeadlineExceededError, InvalidArgumentError
from paradev.collectives.pairs import Receive

pytestmark = pytest.mark.mpi


@pytest.fixture
def right(device):
    return (device.rank + 1) % device.size


@pytest.fixture
def left(device):
    return (device.rank - 1) % device.size


def part(rank, length=5, salt=0):
    return np.arange(length, dtype=np.float64) * (rank + 1) + salt


@pytest.mark.parametrize("length", [5, 300_000])
def test_a_halo_arrives_whichever_receive_is_joined_first(device, left, right, length):
    for turn in range(4):
        outs = np.empty(length), None
        pendings = [
            device.recv(left, out=outs[0], name="east", wait=False),
            device.recv(right, name="west", wait=False),
            device.send(part(device.rank, length, turn), right, name="east", wait=False),
            device.send(part(device.rank, length, -turn), left, name="west", wait=False),
        ]
        for pending in pendings[:: 1 if turn % 2 else -1]:
            pending.join()
        assert [pending.join() for pending in pendings[2:]] == [None, None]
        assert pendings[0].join() is outs[0]
        np.testing.assert_array_equal(outs[0], part(left, length, turn))
        np.testing.assert_array_equal(pendings[1].join(), part(right, length, -turn))


@pytest.mark.parametrize("seed", range(4))
def test_receives_match_in_the_order_of_issue(device, left, right, seed):
    shared, own = random.Random(seed), random.Random(seed * 100 + device.rank)
    names = [shared.choice([None, "a"]) for _ in range(40)]
    values = [shared.choice([n, part(0, 3, n), part(0, 20_000, n)]) for n in range(len(names))]
    found, unsent = [], list(zip(values, names, strict=True))
    for index, name in enumerate(names):
        waits = own.random() < 0.2
        # A blocking receive needs its message to have been sent, so all ranks send that far.
        while unsent and (own.random() < 0.3 or (waits and len(names) - len(unsent) <= index)):
            value, sent_name = unsent.pop(0)
            device.send(value, right, name=sent_name, wait=own.random() < 0.5)
        is_array = isinstance(values[index], np.ndarray)
        out = np.empty_like(values[index]) if is_array and own.random() < 0.5 else None
        if out is None and own.random() < 0.3:
            found.append((device.recv_any(name=name, wait=waits), waits, True))
        else:
            found.append((device.recv(left, out=out, name=name, wait=waits), waits, False))
    for value, name in unsent:
        device.send(value, right, name=name)
    for index in own.sample(range(len(names)), len(names)):
        result, waits, is_any = found[index]
        if not waits and own.random() < 0.3:
            assert paradev.join_any([result]) == 0
        result = result if waits else result.join(own.choice([None, 60]))
        np.testing.assert_equal(result, (left, values[index]) if is_any else values[index])


def test_a_pending_receive_holds_up_no_other_call(device, left, right):
    pending, listener = device.recv(left, wait=False), device.recv_any(name="stop", wait=False)
    assert device.all_reduce(1) == device.size
    assert device.send_recv(device.rank, dest=right, source=left, name="other") == left
    device.sync()
    with pytest.raises(DeadlineExceededError, match=f"recv from rank {left} has not ended"):
        pending.join(0.01)
    assert not pending.done
    assert paradev.join_any([pending, listener, device.barrier(wait=False)]) == 2
    device.barrier()
    device.send("now", right, name="stop")
    assert paradev.join_any([pending, listener]) == 1
    assert listener.join() == (left, "now")
    device.barrier()
    swap = device.send_recv("first", dest=right, source=left, wait=False)
    device.send("second", right)
    assert (swap.join(), pending.join()) == ("second", "first")


def test_a_join_that_finds_its_message_skips_the_general_way(device, monkeypatch):
    own = device.rank
    with device._group.hub.lock:  # Native code gives way while the progress thread has it.
        device.send_recv(0, dest=own, source=own)
        monkeypatch.setattr(Receive, "__init__", None)
        pending = device.recv(own, wait=False)
        device.send(part(own), own, wait=False).join()
        np.testing.assert_array_equal(pending.join(), part(own))
    device.barrier()  # It also gives way once a peer has left.


def test_a_peer_of_none_is_skipped(device):
    out = part(0)
    assert device.send_recv(1, dest=None, source=None, out=out, wait=False).join() is out


def test_a_cancelled_receive_leaves_its_message_and_a_dropped_one_takes_it(device, left, right):
    out = np.zeros(5)
    cancelled = device.recv(left, wait=False)
    device.recv(left, out=out, wait=False)
    cancelled.cancel()
    assert cancelled.done
    device.send(part(device.rank), right)
    device.send("next", right)
    assert device.recv(left) == "next"
    np.testing.assert_array_equal(out, part(left))
    with pytest.raises(CancelledError):
        cancelled.join()
    device.sync()


def test_another_thread_cancels_a_receive_that_is_being_joined(device, left):
    pending = device.recv(left, wait=False)
    timer = threading.Timer(0.02, pending.cancel)
    timer.start()
    with pytest.raises(CancelledError):
        pending.join()
    timer.join()
    device.barrier()


def test_errors_come_at_the_join_or_else_at_a_sync(device, left, right):
    misfit = device.recv(left, out=np.zeros(2), wait=False)
    site = f"test_pending_pairs.py:{inspect.currentframe().f_lineno - 1}"
    device.send(part(device.rank), right)
    with pytest.raises(InvalidArgumentError, match="still there") as caught:
        misfit.join()
    assert caught.value.__notes__ == [f"recv was issued at {site}, with wait=False"]
    np.testing.assert_array_equal(device.recv(left), part(left))
    for pending in (
        device.recv(device.size, wait=False),
        device.recv_any(timeout=-1, wait=False),
        device.send_recv(1, dest="up", source=left, wait=False),
    ):
        with pytest.raises(InvalidArgumentError):
            pending.join()
    device.sync()
    device.send(threading.Lock(), right, wait=False)
    with pytest.raises(paradev.StatusError, match="its send failed"):
        device.recv(left, wait=False).join()
    with pytest.raises(Exception, match="pickle"):
        device.sync()
    device.barrier()


@pytest.mark.parametrize("how", ["join", "join_any"])
def test_a_deadline_ends_a_receive_and_a_reset_cancels_the_rest(device, left, how):
    other = device.recv(left, name="other", wait=False)
    pending = device.recv(left, timeout=0.05, wait=False)
    if how == "join_any":
        paradev.join_any([pending])
    with pytest.raises(DeadlineExceededError, match=r"waited 0\.05 s"):
        pending.join()
    device.reset_collectives()
    assert device.send_recv(1, dest=device.rank, source=device.rank, name="other") == 1
    with pytest.raises(CancelledError, match="new epoch"):
        other.join()


def test_a_signal_in_a_join_leaves_the_receive_pending(device, left, right):
    def strike(number, frame):
        raise KeyboardInterrupt

    pending, before = device.recv(left, wait=False), signal.signal(signal.SIGALRM, strike)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(KeyboardInterrupt):
        pending.join()
    signal.signal(signal.SIGALRM, before)
    device.barrier()
    device.send(device.rank, right)
    assert pending.join() == left


def test_closing_takes_what_has_come_and_cancels_the_rest(device):
    served, unserved = (device.recv(device.rank, wait=False) for _ in range(2))
    device.send("kept", device.rank)
    device.close()
    assert served.join() == "kept"
    with pytest.raises(CancelledError, match="when the device closed"):
        unserved.join()
    with pytest.raises(paradev.FailedPreconditionError):
        device.recv(0, wait=False)


def test_a_peer_that_leaves_ends_a_receive(device):
    if device.rank == 1:
        device.close()
    elif device.size > 1:
        pending = device.recv(1, wait=False)
        assert paradev.join_any([pending]) == 0
        with pytest.raises(paradev.UnavailableError):
            pending.join()


def test_a_step_joins_its_own_calls_and_leaves_older_receives_pending(device, left, right):
    listener, out, total = device.recv_any(name="stop", wait=False), np.zeros(5), np.zeros(5)
    for step in device.steps(paradev.State({}), count=2):
        with step:
            device.recv(left, out=out, wait=False)
            device.all_reduce(part(0, salt=step.number), out=total, wait=False)
            device.send(part(device.rank, salt=step.number), right)
        np.testing.assert_array_equal(out, part(left, salt=step.number))
        np.testing.assert_array_equal(total, part(0, salt=step.number) * device.size)
    assert not listener.done
    device.barrier()  # It would end once every peer had left.


def test_a_dropped_call_that_fails_fails_its_step(device):
    def run():
        for step in device.steps(state, count=1):
            with step:
                state.count += 1
                device.all_reduce(1, "most", wait=False)

    state = paradev.State({"count": 0})
    with pytest.raises(InvalidArgumentError, match="most"):
        run()
    assert state.count == 0


@pytest.mark.parametrize("order", [1, -1])
def test_thousands_of_receives_from_named_and_any_sources_keep_their_order(
    device, left, right, order
):
    pendings = [
        device.recv(left, wait=False) if number % 3 else device.recv_any(wait=False)
        for number in range(3000)
    ]
    for number in range(3000):
        device.send(number, right)
    found = [pending.join() for pending in pendings[::order]][::order]
    assert found == [number if number % 3 else (left, number) for number in range(3000)]
