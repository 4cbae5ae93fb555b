"""Collectives with `wait=False`. mpi4py's barrier orders the ranks where it matters."""

import contextlib
import gc
import inspect
import random
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import paradev
from paradev import CancelledError, Code, DeadlineExceededError, InvalidArgumentError
from paradev.collectives.catalog import COLLECTIVES

pytestmark = pytest.mark.mpi

ROUNDS = 300


@pytest.fixture
def world():
    from mpi4py import MPI

    if MPI.COMM_WORLD.size < 2:
        pytest.skip("needs a peer")
    return MPI.COMM_WORLD


@pytest.fixture(params=["express", "python"])
def issuer(request, device):
    """A device whose next call is issued in that way."""
    device.barrier()
    if request.param == "python":
        device._group.gate.hold("this test", lambda: True)
    return device


def part(rank, length=6):
    return np.arange(length, dtype=np.float64) * (rank + 1) + rank


def total(device, length=6):
    return sum(part(rank, length) for rank in range(device.size))


def assert_usable(device):
    np.testing.assert_array_equal(device.all_reduce(part(device.rank)), total(device))


def last_line():
    return f"test_pending.py:{inspect.currentframe().f_back.f_lineno - 1}"


def test_any_mix_of_pending_and_blocking_calls_gives_the_blocking_results(issuer):
    device, shared, own = issuer, random.Random(5), random.Random(issuer.rank)
    calls = []
    for kind in sorted(COLLECTIVES) * 4:
        x = part(device.rank, shared.choice([6, 6, 40_000]))
        values = [x, {"a": [x]}, (x % 7).astype(np.float16), device.tensor(x)]
        calls.append((getattr(device, kind), () if kind == "barrier" else (shared.choice(values),)))
    shared.shuffle(calls)
    expected = [method(*x) for method, x in calls]
    waits = [own.random() < 0.3 for _ in calls]
    found = [method(*x, wait=wait) for (method, x), wait in zip(calls, waits, strict=True)]
    for index in own.sample(range(len(calls)), len(calls)):
        result = found[index] if waits[index] else found[index].join(own.choice([None, 60]))
        assert type(result) is type(expected[index])
        is_tensor = isinstance(result, paradev.ParallelTensor)
        pair = result, expected[index]
        np.testing.assert_equal(*(map(np.asarray, pair) if is_tensor else pair))


def test_the_joiner_and_the_background_thread_may_race_for_every_call(issuer):
    device, own, pendings = issuer, random.Random(issuer.rank), {}
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for n in range(ROUNDS):
            if own.random() < 0.3:
                assert device.all_reduce(n) == n * device.size
            else:
                pendings[n] = device.all_reduce(n, wait=False)
            if own.random() < 0.3:
                time.sleep(own.uniform(0, 1e-4))
            while pendings and (own.random() < 0.4 or n == ROUNDS - 1):
                pending = pendings.pop(chosen := own.choice(list(pendings)))
                assert not pending.done or pending.join(0) == chosen * device.size
                assert pending.join() == chosen * device.size
    finally:
        sys.setswitchinterval(interval)


def test_the_options_of_a_pending_call_count(issuer):
    device, x, out = issuer, part(issuer.rank), np.empty(6)
    assert device.all_reduce(x, out=out, wait=False).join() is out
    assert device.all_reduce(x, in_place=True, wait=False).join() is x
    np.testing.assert_array_equal([x, out], [total(device)] * 2)
    assert device.all_reduce((device.rank, "a"), max, wait=False).join() == (device.size - 1, "a")
    assert device.all_reduce(device.rank, "mean", weight=not device.rank, wait=False).join() == 0
    assert device.scan(2, exclusive=True, wait=False).join() == 2 * device.rank


def test_a_peers_blocking_call_ends_though_this_rank_has_not_joined(issuer, world):
    for length in 6, 300_000:
        result = issuer.all_reduce(part(issuer.rank, length), wait=issuer.rank > 0)
        world.Barrier()
        result = result if issuer.rank else result.join()
        np.testing.assert_array_equal(result, total(issuer, length))


def test_a_pending_call_holds_up_no_op_and_no_message(issuer, world):
    device = issuer
    if device.rank == 0:
        pending = device.all_reduce(1, wait=False)
        doubled = (device.tensor(2) * 2).item()
        assert not pending.done
        with pytest.raises(DeadlineExceededError, match="It goes on"):
            pending.join(0.01)
        device.send(doubled, 1)
        assert pending.join() == pending.join(0) == device.size
    else:
        assert device.rank > 1 or device.recv(0) == 4
        assert device.all_reduce(1) == device.size


def test_a_prompt_join_needs_no_other_thread_and_skips_python(device, monkeypatch):
    device.barrier()
    line = device._group.line
    monkeypatch.setattr(line, "rouse", lambda: None)
    monkeypatch.setattr(line, "run_in_python", None)
    pendings = [device.all_reduce(np.full(2, n), wait=False) for n in range(3)]
    assert [pending.join()[0] for pending in pendings] == [0, device.size, 2 * device.size]


def test_the_input_is_neither_copied_nor_kept(issuer, world):
    if issuer.rank:
        world.Barrier()
    first, x = issuer.barrier(wait=False), np.zeros(6)
    if issuer.rank:
        x += part(issuer.rank)
    second = issuer.all_reduce(x, wait=False)
    if not issuer.rank:
        x += part(0)  # Users must not, but the call cannot have begun.
        world.Barrier()
    np.testing.assert_array_equal(second.join(), total(issuer))
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert first.done
    assert reference() is None


def test_a_mismatch_is_raised_by_the_join_with_the_issuing_line(issuer, world):
    bad = issuer.all_reduce(np.ones(2 + bool(issuer.rank)), wait=False)
    site = last_line()
    good = issuer.all_reduce(1, wait=False)
    assert good.join() == issuer.size
    for _ in range(2):
        with pytest.raises(InvalidArgumentError, match="ranks disagree") as caught:
            bad.join()
        assert caught.value.message.count(site) == 2
        assert caught.value.__notes__ == [f"all_reduce was issued at {site}, with wait=False"]


@pytest.mark.parametrize("options", [{"op": "most"}, {"timeout": -1}, {"name": 3}, {"out": [0]}])
def test_a_bad_argument_on_one_rank_is_raised_by_every_join(issuer, options):
    pending = issuer.all_reduce(np.ones(2), wait=False, **({} if issuer.rank else options))
    with pytest.raises(InvalidArgumentError):
        pending.join()
    assert_usable(issuer)


def test_a_dropped_call_runs_and_its_error_is_not_lost(transport, world):
    out = np.empty(6)
    with paradev.ParallelDevice(transport=transport, timeout=60) as device:
        device.all_reduce(np.ones(1 + device.rank), wait=False)
        with pytest.raises(InvalidArgumentError, match="ranks disagree"):
            device.sync()
        device.sync()
        device.all_reduce(part(device.rank), out=out, wait=False)
        device.all_reduce(np.ones(1 + device.rank), wait=False)
        kept, expected = device.all_reduce(1, wait=False), total(device)
        with pytest.raises(InvalidArgumentError, match="ranks disagree"):
            device.close()
    np.testing.assert_array_equal(out, expected)
    assert kept.join() == world.size


def test_an_exception_that_closes_the_device_waits_for_no_pending_call(transport, world):
    with contextlib.suppress(KeyError), paradev.ParallelDevice(transport=transport) as device:
        pendings = [] if device.rank else [device.barrier(wait=False) for _ in range(2)]
        if device.rank:
            world.Barrier()
        raise KeyError
    if pendings:
        world.Barrier()
        with pytest.raises(CancelledError, match="had not begun, and the device is closed"):
            pendings[1].join()
        with pytest.raises((CancelledError, paradev.FailedPreconditionError)):
            pendings[0].join()


def test_a_cancelled_call_ends_on_every_rank_and_the_next_works(issuer, world):
    if issuer.rank == 0:
        waiting, kept, queued = (issuer.all_reduce(n, wait=False) for n in (1, 2, 3))
        queued.cancel()
        with pytest.raises(DeadlineExceededError):
            waiting.join(0.02)
        waiting.cancel()
        with pytest.raises(CancelledError):
            waiting.join()
        world.Barrier()
        assert kept.join() == 2 * issuer.size
        issuer.sync()  # What was cancelled here need not be joined.
        kept.cancel()
        assert kept.join() == 2 * issuer.size
    else:
        world.Barrier()
        with pytest.raises(CancelledError):
            issuer.all_reduce(1)
        assert issuer.all_reduce(2) == 2 * issuer.size
        with pytest.raises(CancelledError):
            issuer.all_reduce(3)
    assert_usable(issuer)


@pytest.mark.parametrize("mend", ["reset_collectives", "shrink"])
def test_an_abort_fails_every_pending_call_and_a_new_epoch_forgets_them(issuer, world, mend):
    pendings = [issuer.all_reduce(1, wait=False) for _ in range(3 * bool(issuer.rank))]
    world.Barrier()
    if not pendings:
        issuer.abort_collectives(Code.DATA_LOSS, "bad shard")
    for pending in pendings[1:]:
        with pytest.raises(paradev.DataLossError, match="bad shard"):
            pending.join()
    world.Barrier()
    getattr(issuer, mend)()
    issuer.sync()
    assert_usable(issuer)


@pytest.mark.parametrize("source", ["argument", "run options", "the call behind"])
def test_a_deadline_ends_a_call_that_nobody_joins(device, world, source):
    device.barrier()
    if device.rank == 0:
        with device.run_options("timeout_in_ms: 100" if source == "run options" else ""):
            pending = device.barrier(timeout=0.1 if source == "argument" else None, wait=False)
        if source == "the call behind":
            with pytest.raises(DeadlineExceededError, match="behind calls pending on rank 0"):
                device.barrier(timeout=0.1)
        assert paradev.join_any([pending], 30) == 0
        with pytest.raises(DeadlineExceededError, match=r"waited 0\.1 s"):
            pending.join()
    world.Barrier()
    device.reset_collectives()
    assert_usable(device)


def test_a_split_comes_after_the_pending_calls_and_join_any_spans_devices(device, world):
    first = device.all_reduce(1, wait=False)
    other = device.split(0)
    assert first.done
    if device.rank == 0:
        pendings = [device.barrier(wait=False), other.all_reduce(2, wait=False)]
        with pytest.raises(DeadlineExceededError, match="join_any"):
            paradev.join_any(pendings, timeout=0)
        world.Barrier()
        assert paradev.join_any(pendings) == 1
        assert paradev.join_any([pendings[0], other.start_execute("add", 1, 2)]) == 1
        world.Barrier()
        assert [pending.join() for pending in pendings] == [None, 2 * device.size]
    else:
        world.Barrier()
        other.all_reduce(2)
        other.execute("add", 1, 2)
        world.Barrier()
        device.barrier()


@pytest.mark.parametrize("pendings", [[], [1], None])
def test_join_any_refuses_what_it_could_wait_for_forever(pendings):
    with pytest.raises(InvalidArgumentError, match="join_any takes a list of PendingOps"):
        paradev.join_any(pendings)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("runner", ["joiner", "background"])
def test_a_signal_ends_a_join_and_the_ranks_stay_in_step(device, world, monkeypatch, kind, runner):
    def strike(number, frame):
        raise kind

    device.barrier()
    if device.rank == 0:
        if runner == "joiner":
            monkeypatch.setattr(device._group.line, "rouse", lambda: None)
        pendings = [device.all_reduce(n, wait=False) for n in (1, 2)]
        while runner == "background" and not device._group.sequence.holder:
            time.sleep(0.001)
        before = signal.signal(signal.SIGALRM, strike)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(kind):
            pendings[1].join()
        signal.signal(signal.SIGALRM, before)
    world.Barrier()
    if device.rank:
        pendings = [device.all_reduce(n, wait=False) for n in (1, 2)]
    assert pendings[1].join() == 2 * device.size
    if runner == "background":
        assert pendings[0].join() == device.size
    else:
        with pytest.raises(paradev.StatusError, match=kind.__name__):
            pendings[0].join()


def test_signals_anywhere_in_joins_never_give_a_wrong_result(issuer):
    device, own, is_armed = issuer, random.Random(issuer.rank), False

    def strike(number, frame):
        if is_armed:
            raise TimeoutError

    before = signal.signal(signal.SIGALRM, strike)
    for turn in range(100):
        received = device.recv((device.rank - 1) % device.size, wait=False)
        device.send(turn, (device.rank + 1) % device.size)
        sums = [device.all_reduce(part(turn + n), wait=False) for n in range(2)]
        with contextlib.suppress(TimeoutError, paradev.StatusError):
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, 10 ** own.uniform(-6, -3.5))
                sums[1].join()
                received.join()
            finally:
                is_armed = False
        assert received.join() == turn
        for n, pending in enumerate(sums):
            try:
                np.testing.assert_array_equal(pending.join(), part(turn + n) * device.size)
            except paradev.StatusError as error:
                assert "TimeoutError" in str(error)  # noqa: PT017
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)
    assert_usable(device)


def test_a_pending_call_keeps_its_place_among_queued_ops(device):
    may_go_on = threading.Event()
    if "held" not in {op.name for op in paradev.list_ops()}:
        paradev.register_op("held", outputs=0)(lambda *, wait: wait(30) and None)
    started = [device.all_reduce(1, wait=False)]
    device.start_execute("held", wait=may_go_on.wait)
    started.append(device.start_execute("all_reduce", 2))
    started.append(device.all_reduce(3, wait=False))
    started.append(device.start_execute("all_reduce", 4))
    assert not started[2].done
    may_go_on.set()
    assert [int(each.join()) for each in started[::-1]] == [n * device.size for n in (4, 3, 2, 1)]


def test_a_pending_call_reads_the_outputs_of_an_async_executor(device):
    with device.executor_scope(paradev.Executor(is_async=True)):
        pending = device.all_reduce(device.tensor(part(device.rank)) * 2, wait=False)
        np.testing.assert_array_equal(pending.join().numpy(), 2 * total(device))


def test_a_failure_in_an_async_queue_fails_the_pending_call_behind_it_on_every_rank(device):
    with device.executor_scope(paradev.Executor(is_async=True)):
        x = device.tensor(np.ones(2 + (device.rank == 0)))
        x + device.tensor(np.ones(2))
        pending = device.all_reduce(1, wait=False)
        with pytest.raises(InvalidArgumentError, match="broadcast"):
            pending.join()
        with contextlib.suppress(InvalidArgumentError):
            device.sync()
    assert_usable(device)


def test_a_tape_follows_a_pending_call(device):
    x = device.tensor(part(device.rank))
    with paradev.GradientTape() as tape:
        tape.watch(x)
        count, whole = device.all_reduce(1, wait=False), device.all_reduce(x * x, wait=False)
        mixed = device.all_reduce({"x": x, "n": 1}, wait=False)
        loss = (whole.join() + mixed.join()["x"]).sum()
    assert count.join() == device.size
    expected = device.size * (2 * part(device.rank) + 1)
    np.testing.assert_array_equal(tape.gradient(loss, x).numpy(), expected)


def test_a_traced_function_may_issue_and_join(device):
    @paradev.function
    def summed(x):
        pending = device.all_reduce(x, wait=False)
        device.barrier(wait=False).join()
        return pending.join() + 1

    for scale in 1, 2:
        found = summed(device.tensor(part(device.rank) * scale))
        np.testing.assert_array_equal(found.numpy(), total(device) * scale + 1)
