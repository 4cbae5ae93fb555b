"""Sync and async, streaming and not: who hears of a failure, when, and that ranks stay in step."""

import contextlib
import threading

import numpy as np
import pytest
from executor.support import MODES, PATIENCE, assert_same, fails, held_until, raising, streamed

import paradev
from paradev import (
    CancellationToken,
    CancelledError,
    Code,
    DataLossError,
    DeadlineExceededError,
    Executor,
    FailedPreconditionError,
    InvalidArgumentError,
)

pytestmark = pytest.mark.mpi


def in_modes(**wanted):
    names = [name for name, mode in MODES.items() if wanted.items() <= mode.items()]
    return pytest.mark.parametrize("mode", names, indirect=True)


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


@pytest.fixture
def device(transport, mode):
    with paradev.ParallelDevice(transport=transport, timeout=PATIENCE, **mode) as device:
        yield device


@pytest.fixture
def last(device):
    """The rank that is at fault, on a device with others to hear of it."""
    if device.size < 2:
        pytest.skip("needs two ranks")
    return device.size - 1


@contextlib.contextmanager
def queue_held(device):
    gate = threading.Event()
    device.start_execute("hooked", 0, hook=held_until(gate))
    try:
        yield
    finally:
        gate.set()


def assert_in_step(device):
    for scale in 100, 1000:
        assert device.all_reduce(scale * (device.rank + 1)) == scale * sum(range(device.size + 1))


@in_modes(is_async=False)
def test_a_failing_op_raises_at_its_call_and_the_next_works(device):
    x = device.tensor([1, 2])
    for _ in "checked", "cached":
        with pytest.raises(InvalidArgumentError, match="reshape"):
            x.reshape(3)
        assert_same(x.reshape(2, 1), [[1], [2]])
    assert_in_step(device)


@in_modes(is_async=True)
def test_an_async_failure_is_that_of_all_behind_it_until_sync(device):
    x = device.tensor([1, 2])
    with queue_held(device):
        bad = x.reshape(3)
        dependent, unrelated, total = bad / 2, x + 1, device.all_reduce(x)
        pending = device.start_execute("negative", x)
    reads = [pending.join, bad.numpy, lambda: dependent.shape, unrelated.numpy, total.numpy]
    for use in [*reads, lambda: x * 2, lambda: device.all_reduce(1), device.sync, *reads]:
        with pytest.raises(InvalidArgumentError, match="cannot reshape"):
            use()
    assert (bad.dtype, dependent.dtype) == (np.int64, np.float64)
    assert_same(x * 2, [2, 4])
    with fails(device, InvalidArgumentError, "cannot reshape"):
        bad + 1
    assert_in_step(device)


@in_modes(is_async=True)
def test_collectives_dropped_on_one_rank_fail_on_all_and_keep_ranks_in_step(device, last):
    x = device.tensor([1, 2])
    with queue_held(device):
        streamed(x, raising(DataLossError("torn"), last))
        totals = [device.all_reduce(x * n) for n in range(3)]
    for use in *(total.numpy for total in totals), device.sync:
        with pytest.raises(DataLossError, match="torn"):
            use()
    assert_in_step(device)


@in_modes(is_async=True)
def test_a_reset_realigns_ranks_that_got_unequally_far_behind_a_failure(device):
    x = device.tensor([1, 2])
    with fails(device, InvalidArgumentError, "reshape"), queue_held(device):
        x.reshape(3)
        for _ in range(device.rank):
            device.all_reduce(x)
    device.reset_collectives()
    assert_in_step(device)


def test_what_can_be_checked_early_fails_at_the_call(device):
    x = device.tensor([1.5])
    with queue_held(device):
        total = device.start_execute("all_reduce", x)
        with pytest.raises(paradev.NotFoundError, match="no_such_op"):
            device.start_execute("no_such_op", x)
        with pytest.raises(InvalidArgumentError, match="invert cannot take"):
            device.start_execute("invert", x)
        with pytest.raises(InvalidArgumentError, match="op must be one of"):
            device.start_execute("all_reduce", x, op="median")
    with pytest.raises(InvalidArgumentError, match="invert cannot take"):
        _ = ~x
    assert_same(total.join(), [1.5 * device.size])
    assert_in_step(device)


@in_modes(streaming=True)
def test_a_refused_streamed_op_counts_in_its_place_among_queued_collectives(device):
    x, gate = device.tensor([1.5]), threading.Event()
    device.start_execute("hooked", 0, hook=held_until(gate))
    total = device.start_execute("all_reduce", x)
    if device.rank:
        gate.set()
        total.join()
    with pytest.raises(InvalidArgumentError, match="invert"):
        _ = ~x
    gate.set()
    assert_same(total.join(), [1.5 * device.size])
    assert_in_step(device)


@pytest.mark.parametrize("way", ["execute", "start_execute"])
def test_an_op_refused_on_one_rank_fails_on_all(device, last, way):
    for op, bad in ("negative", {"axis": 0}), ("all_reduce", {"op": "median"}):
        with fails(device, InvalidArgumentError, "axis|median"):
            getattr(device, way)(op, 1, **bad if device.rank == last else {})
        assert_in_step(device)


def test_ranks_that_execute_different_ops_are_told(device, last):
    with fails(device, InvalidArgumentError, "(?s)add.*subtract"):
        device.execute("subtract" if device.rank == last else "add", 1, 2)
    assert_in_step(device)


@in_modes(streaming=False)
def test_without_streaming_all_ranks_raise_at_the_same_op(device, last):
    x = device.tensor(np.arange(2 + (device.rank == last)))
    with fails(device, InvalidArgumentError, "cannot reshape") as caught:
        x.reshape(2, 1)
    assert caught.value.ranks == (last,)
    with fails(device, InvalidArgumentError, "out="):
        np.sqrt(x, out=x if device.rank == last else None)
    with fails(device, InvalidArgumentError, "numpy.delete.*out of bounds") as caught:
        np.delete(x, 1 + 2 * (device.rank == last))
    assert caught.value.ranks == (last,)
    assert_in_step(device)


@in_modes(streaming=True)
def test_a_streamed_op_needs_no_other_rank(device):
    x = device.tensor(0)
    for _ in range(device.rank * 3):
        x = x + 1
    assert device.unpack(x) == [rank * 3 for rank in range(device.size)]


@in_modes(streaming=True)
@pytest.mark.parametrize("op", [lambda x: x.reshape(3), np.invert, lambda x: np.copyto(x, 0)])
def test_a_rank_that_caught_a_streamed_error_and_skipped_a_call_is_found_once(device, last, op):
    x = device.tensor([1.0, 2.0])
    x.reshape(2)
    device.all_reduce(np.ones(2))
    if device.rank == last:
        with fails(device, paradev.StatusError):
            op(x)
    with pytest.raises(InvalidArgumentError, match="failed ops"):
        device.all_reduce(np.ones(2))
    assert_in_step(device)


def test_a_users_exception_keeps_its_type_on_its_own_rank(device, last):
    with fails(device, KeyError if device.rank == last else paradev.UnknownError, "gone"):
        device.execute("hooked", 0, hook=raising(KeyError("gone"), last))
    assert_in_step(device)


@in_modes(is_async=True)
def test_ranks_stay_in_step_after_all_use_the_output_of_a_failed_op(device, last):
    with fails(device, Exception, "gone"):
        bad = device.execute("hooked", 0, hook=raising(KeyError("gone"), last))
    with fails(device, Exception, "gone"):
        bad + 1
    assert_in_step(device)


def test_the_lowest_ranks_error_leads(device, last):
    def hook(context, x):
        if context.rank >= last - 1:
            raise (paradev.NotFoundError if context.rank == last else DataLossError)("mine")

    with fails(device, DataLossError) as caught:
        device.execute("hooked", 0, hook=hook)
    assert caught.value.ranks == (last - 1, last)
    assert caught.value.statuses[last].code is Code.NOT_FOUND


def test_a_kernels_unavailable_is_internal(device):
    with fails(device, paradev.InternalError, "no disk"):
        device.execute("hooked", 0, hook=raising(paradev.UnavailableError("no disk"), 0))


class UnpicklableError(Exception):
    def __reduce__(self):
        raise TypeError("cannot be pickled")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (SystemExit, "odd"),
        (UnpicklableError, "odd"),
        (StopIteration, "odd"),
        (OSError, "odd" * 350_000),
    ],
    ids=["exit", "unpicklable", "stop", "huge"],
)
def test_every_handle_resolves_whatever_a_started_op_raises(device, kind, message):
    pending = device.start_execute("hooked", 0, hook=raising(kind(message), 0))
    keeps_type = device.rank == 0 and kind is not SystemExit
    with pytest.raises(kind if keeps_type else paradev.UnknownError, match="odd"):
        pending.join(PATIENCE)
    with contextlib.suppress(kind, paradev.UnknownError):
        device.sync()
    assert_in_step(device)


@in_modes(streaming=True, is_async=False)
def test_an_exception_that_is_falsy_is_still_an_error(device):
    class EmptyError(DataLossError):
        def __len__(self):
            return 0

    with pytest.raises(DataLossError, match="no details"):
        device.start_execute("hooked", 0, hook=raising(EmptyError("no details"), 0)).join()


def test_an_error_that_nobody_collected_is_raised_at_close(device):
    with queue_held(device):
        device.start_execute("hooked", 0, hook=raising(DataLossError("unseen"), 0))
    with pytest.raises(DataLossError, match="unseen"):
        device.close()
    device.close()


def test_an_error_that_was_collected_is_not_raised_again_at_close(device):
    with pytest.raises(DataLossError):
        device.start_execute("hooked", 0, hook=raising(DataLossError("seen"), 0)).join()
    device.close()


def test_a_join_that_times_out_concerns_its_own_rank_and_the_op_goes_on(device):
    gate = threading.Event()
    pending = device.start_execute("hooked", [1, 2], hook=held_until(gate))
    if device.rank == 0:
        for timeout in 0, 0.01:
            with pytest.raises(DeadlineExceededError, match="goes on") as caught:
                pending.join(timeout)
            assert not caught.value.ranks
        with pytest.raises(InvalidArgumentError, match="timeout"):
            pending.join(-1)
    gate.set()
    assert_same(pending.join(float("inf")), [1, 2])
    assert_in_step(device)


def test_a_collectives_deadline_covers_its_wait_behind_queued_ops(device):
    with queue_held(device), pytest.raises(DeadlineExceededError, match="queued"):
        device.all_reduce(1, timeout=0.01)
    with contextlib.suppress(DeadlineExceededError):
        device.sync()
    device.reset_collectives()
    assert_in_step(device)


def test_enqueueing_waits_for_room(device, mode):
    executor, gate, unfinished = Executor(**mode, in_flight_limit=2), threading.Event(), []
    with device.executor_scope(executor):
        first = device.start_execute("hooked", 0, hook=held_until(gate))
        threading.Timer(0.02, gate.set).start()
        for count in range(2, 12):
            device.start_execute("hooked", 0, hook=lambda *_: unfinished.append(executor.in_flight))
            assert first.done or count <= 2
    assert len(unfinished) == 10
    assert max(unfinished) <= 2


def test_without_a_limit_the_queue_takes_everything(device, mode):
    executor = Executor(**mode)
    with device.executor_scope(executor), queue_held(device):
        for _ in range(50):
            device.start_execute("negative", 1)
        assert executor.in_flight == 51


def test_a_bad_switch_on_one_rank_is_refused_on_all(transport):
    with paradev.ParallelDevice() as device:
        is_last, size = device.rank == device.size - 1, device.size
    with pytest.raises(InvalidArgumentError, match="in_flight_limit"):
        paradev.ParallelDevice(transport=transport, in_flight_limit=-is_last)
    with pytest.raises(InvalidArgumentError, match="in_flight_limit"):
        Executor(in_flight_limit=-1)
    if size > 1:
        with pytest.raises(InvalidArgumentError, match="streaming"):
            paradev.ParallelDevice(transport=transport, streaming=is_last)


def test_the_environment_can_turn_streaming_off(monkeypatch):
    monkeypatch.setenv("TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE", "false")
    with paradev.ParallelDevice() as device, pytest.raises(DataLossError):
        streamed(device.tensor(0), raising(DataLossError(), 0))


def test_shutdown_drains_and_then_refuses(device, mode):
    executor, gate = Executor(**mode), threading.Event()
    x = device.tensor(1)
    with device.executor_scope(executor):
        _ = -x
        pending = device.start_execute("hooked", 0, hook=held_until(gate))
        threading.Timer(0.01, gate.set).start()
        executor.shutdown()
        assert pending.done
        for use in lambda: -x, lambda: device.start_execute("negative", x):
            with pytest.raises(FailedPreconditionError, match="shut down"):
                use()
    assert_same(-x, -1)
    assert_in_step(device)


@in_modes(streaming=True)
def test_a_threads_own_executor_is_untouched_by_the_devices(device):
    results = []

    def work():
        with device.executor_scope(Executor(is_async=True)):
            results.append((device.tensor([1, 2]) * 3).numpy().tolist())

    with queue_held(device):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join(PATIENCE / 4)
        assert results == [[3, 6]]


def test_leaving_an_executors_block_by_an_exception_keeps_collectives_in_order(device):
    gate = threading.Event()
    with contextlib.suppress(KeyError), device.executor_scope(Executor(is_async=True)):
        device.execute("hooked", 0, hook=held_until(gate))
        total = device.all_reduce(device.tensor(1))
        threading.Timer(0.01, gate.set).start()
        raise KeyError
    assert_in_step(device)
    assert_same(total, device.size)


def test_cancelling_is_one_way_and_reaches_children_only(device):
    parent = CancellationToken()
    child, sibling = CancellationToken(parent), CancellationToken(parent)
    sibling.cancel()
    assert (parent.cancelled, child.cancelled) == (False, False)
    ran = []
    with queue_held(device):
        tied = device.start_execute("hooked", 0, hook=lambda *_: ran.append(1), cancellation=child)
        free = device.start_execute("all_reduce", 1)
        parent.cancel()
    with pytest.raises(CancelledError):
        tied.join()
    assert (ran, CancellationToken(child).cancelled) == ([], True)
    assert_same(free.join(), device.size)
    assert_in_step(device)


@pytest.mark.parametrize("op", ["negative", "all_reduce"])
def test_an_op_cancelled_on_one_rank_ends_on_all_and_spares_those_behind_it(device, last, op):
    with queue_held(device):
        doomed, free = device.start_execute(op, 1), device.start_execute("all_reduce", 2)
        if device.rank == last:
            doomed.cancel()
    with pytest.raises(CancelledError):
        doomed.join()
    assert_same(free.join(), 2 * device.size)
    assert_in_step(device)


@pytest.mark.parametrize("wrap", [lambda device, x: x, lambda device, x: device.tensor(x)])
def test_cancelling_ends_a_kernel_that_waits_in_a_collective(device, last, wrap):
    is_running = threading.Event()

    def hook(context, x):
        is_running.set()
        while context.rank == last and not context.cancelled:
            pass
        if context.rank != last:
            context.device.all_reduce(wrap(context.device, x))

    pending = device.start_execute("hooked", 0, hook=hook)
    if device.rank == 0:
        assert is_running.wait(PATIENCE)
        pending.cancel()
    with pytest.raises(CancelledError):
        pending.join(PATIENCE / 2)
    assert_in_step(device)


def test_a_cancelled_op_need_not_be_joined(device):
    with queue_held(device):
        device.start_execute("negative", 1).cancel()
    device.sync()


def test_compute_ops_and_tensors_work_after_an_abort(device):
    x = device.tensor([1, 2])
    if device.rank == 0:
        device.abort_collectives(Code.DATA_LOSS, "bad shard")
    for _ in "before the rank has met the abort", "after":
        assert_same(x + 1, [2, 3])
        assert_same(device.execute("negative", x), [-1, -2])
        assert_same(device.start_execute("square", x).join(), [1, 4])
        with fails(device, DataLossError, "bad shard"):
            device.all_reduce(x)
    device.reset_collectives()
    assert_in_step(device)


def test_an_exception_that_leaves_the_block_cancels_pending_ops(transport, mode):
    is_running, has_stopped = threading.Event(), threading.Event()

    def spin(context, x):
        is_running.set()
        while not context.cancelled:
            pass
        has_stopped.set()

    with (
        contextlib.suppress(KeyError),
        paradev.ParallelDevice(transport=transport, **mode) as device,
    ):
        device.start_execute("hooked", 0, hook=spin)
        assert is_running.wait(PATIENCE)
        raise KeyError
    assert has_stopped.wait(PATIENCE)
