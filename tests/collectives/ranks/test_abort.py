"""Aborts, resets, deadlines and departures. mpi4py's barrier orders the ranks where it matters."""

import contextlib
import logging
import math
import os
import random
import threading
import time

import numpy as np
import pytest

import paradev
from paradev import Code, StatusError

pytestmark = pytest.mark.mpi


@pytest.fixture
def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


@pytest.fixture
def last(world):
    """The rank that misbehaves."""
    if world.size < 2:
        pytest.skip("needs a peer")
    return world.size - 1


@pytest.fixture
def short(device, world):
    """A deadline that only the rank that stays away can miss. The others set out together."""
    world.Barrier()
    return 0.4 if world.size == 2 else 1.5


def part(rank, length=5, salt=0):
    return np.arange(length, dtype=np.float64) * (rank + 1) + salt


def assert_usable(device, length=5, salt=0):
    total = sum(part(rank, length, salt) for rank in range(device.size))
    assert np.array_equal(device.all_reduce(part(device.rank, length, salt)), total)


def error_of(function, *arguments, **options):
    with pytest.raises(StatusError) as caught:
        function(*arguments, **options)
    return caught.value


@contextlib.contextmanager
def after(seconds, function, *arguments):
    timer = threading.Timer(seconds, function, arguments)
    timer.start()
    try:
        yield
    finally:
        timer.join()


def test_a_hundred_aborts_give_one_status_and_leave_nothing_behind(device):
    for attempt in range(100):
        culprit = attempt % device.size
        if device.rank == culprit:
            device.abort_collectives(Code.DATA_LOSS, f"bad shard {attempt}")
        error = error_of(device.all_reduce, part(device.rank, salt=-7))
        assert type(error) is paradev.DataLossError
        assert (error.message, error.ranks) == (f"bad shard {attempt}", (culprit,))
        assert [status.code for status in error.statuses] == [Code.DATA_LOSS] * device.size
        assert "reset_collectives()" in str(error)
        device.reset_collectives()
        assert_usable(device, salt=attempt)


def test_an_abort_from_another_thread_ends_a_wait(device, world, last):
    if device.rank == 0:
        with after(0.03, device.abort_collectives, Code.OUT_OF_RANGE, "stop"):
            error = error_of(device.barrier, timeout=math.inf)
    elif device.rank != last:
        error = error_of(device.recv, last)
    world.Barrier()
    if device.rank == last:
        error = error_of(device.barrier)
    assert (error.code, error.message, error.ranks) == (Code.OUT_OF_RANGE, "stop", (0,))


def test_an_abort_lasts_but_spares_compute_and_other_devices(device, transport):
    tensor = device.tensor(part(device.rank))
    if device.rank == 0:
        device.abort_collectives(Code.INTERNAL, "stop")
    for call in device.barrier, lambda: device.all_gather(1), lambda: device.send(1, 0):
        assert error_of(call).message == "stop"
    assert np.array_equal((tensor + tensor).numpy(), 2 * part(device.rank))
    assert np.array_equal(device.execute("negative", tensor).numpy(), -part(device.rank))
    with paradev.ParallelDevice(transport=transport) as fresh:
        assert_usable(fresh)


def test_a_rank_keeps_the_first_abort_that_it_sees(device):
    if device.rank == 0:
        device.abort_collectives(Code.INTERNAL, "first")
    assert error_of(device.barrier).message == "first"
    device.abort_collectives(Code.DATA_LOSS, "second")
    assert error_of(device.barrier).message == "first"


@pytest.mark.parametrize("code", [Code.OK, 17, "INTERNAL", None])
def test_an_abort_needs_an_error_code(device, code):
    assert error_of(device.abort_collectives, code, "text").code is Code.INVALID_ARGUMENT
    assert_usable(device)


def test_a_collective_that_the_aborting_rank_finished_succeeds_everywhere(device):
    for attempt in range(20):
        assert_usable(device, 100_000, attempt)
        if device.rank == attempt % device.size:
            device.abort_collectives(Code.INTERNAL, "too late for that one")
        error_of(device.barrier)
        device.reset_collectives()


def test_a_reset_realigns_ranks_that_made_different_numbers_of_calls(device):
    device.abort_collectives(Code.INTERNAL, "stop")
    for _ in range(3 * device.rank):
        error_of(device.barrier)
    device.reset_collectives()
    assert_usable(device)


def test_a_reset_frees_peers_that_wait_in_a_collective(device, last):
    if device.rank != last:
        error = error_of(device.barrier)
        assert (error.code, error.ranks) == (Code.FAILED_PRECONDITION, (last,))
    device.reset_collectives()
    assert_usable(device)


def test_a_reset_that_times_out_fails_on_the_late_rank_too_and_can_be_repeated(
    device, world, last, short
):
    if device.rank != last:
        error = error_of(device.reset_collectives, timeout=short)
        for _ in range(3):
            assert error_of(device.barrier).code is Code.DEADLINE_EXCEEDED
    world.Barrier()
    if device.rank == last:
        error = error_of(lambda: (device.reset_collectives(), device.barrier()))
    assert (error.code, error.ranks) == (Code.DEADLINE_EXCEEDED, (last,))
    device.reset_collectives()
    assert_usable(device)


def test_a_deadline_warns_then_names_the_late_rank_and_its_last_op(
    device, world, last, short, caplog
):
    device.barrier(name="before")
    if device.rank != last:
        start = time.monotonic()
        with caplog.at_level(logging.WARNING, "paradev"):
            error = error_of(device.barrier, name="late", timeout=60 if device.rank else short)
    world.Barrier()
    if device.rank == last:
        error = error_of(device.barrier, name="late", timeout=math.inf)
    elif device.rank == 0:
        assert time.monotonic() - start >= short
        assert f"for rank {last}" in caplog.text
    assert (error.code, error.ranks) == (Code.DEADLINE_EXCEEDED, (last,))
    assert f'barrier #2 "late" waited {short} s' in error.message
    assert 'last op barrier #1 "before"' in error.message
    device.reset_collectives()
    assert_usable(device)


def test_ranks_that_skip_a_barrier_are_named_by_all_the_others(device, world, short):
    if device.size < 4:
        pytest.skip("needs two ranks that wait and two that do not")
    skippers = (1, 3)
    error = None if device.rank in skippers else error_of(device.barrier, name="b", timeout=short)
    world.Barrier()
    assert device.rank in skippers or (error.code, error.ranks) == (4, skippers)


def test_a_late_rank_with_a_bad_argument_of_its_own_is_named_too(device, last):
    if device.rank == last:
        time.sleep(0.15)  # by when it has heard of the others' errors
    error = error_of(device.all_reduce, np.ones(3), op="median")
    assert (error.code, error.ranks) == (Code.INVALID_ARGUMENT, tuple(range(device.size)))
    assert_usable(device)


def test_a_bad_argument_shows_what_a_late_rank_passed(device, last):
    if device.rank == last:
        time.sleep(0.15)
    error = error_of(device.all_reduce, np.ones(3 + device.rank), "sum" if device.rank else "no")
    assert error.ranks == (0,)
    assert f"float64[{3 + last}]" in error.message


@pytest.mark.parametrize(
    "options",
    [{"timeout": -1}, {"timeout": "soon"}, {"transport": "rdma"}, {"in_flight_limit": -1}],
)
def test_a_bad_device_argument_on_one_rank_is_raised_on_all(world, options):
    culprit = world.size - 1
    error = error_of(paradev.ParallelDevice, **(options if world.rank == culprit else {}))
    assert (error.code, error.ranks) == (Code.INVALID_ARGUMENT, (culprit,))
    assert next(iter(options)) in error.message
    with paradev.ParallelDevice() as device:
        assert_usable(device)


def test_opening_has_a_deadline_that_spoils_no_later_device(world, last, short):
    if world.rank != last:
        error = error_of(paradev.ParallelDevice, timeout=60 if world.rank else short)
    world.Barrier()
    if world.rank == last:
        error = error_of(paradev.ParallelDevice, timeout=60)
    assert (error.code, error.ranks) == (Code.DEADLINE_EXCEEDED, (last,))
    assert f"for rank {last}" in error.message
    with paradev.ParallelDevice() as fresh:
        assert_usable(fresh)


def test_an_exception_that_leaves_the_block_reaches_peers_with_its_traceback(device, last):
    if device.rank == last:
        with pytest.raises(KeyError), device:
            raise KeyError("no such sample")
        assert error_of(device.barrier).code is Code.FAILED_PRECONDITION
        return
    for call in device.barrier, device.reset_collectives, lambda: device.recv(last):
        error = error_of(call)
        assert (type(error), error.ranks) == (paradev.AbortedError, (last,))
        assert 'raise KeyError("no such sample")' in error.statuses[last].traceback
        assert "shrink()" in error.message


def test_two_ranks_that_raise_at_once_are_both_named(device, world):
    if device.size < 3:
        pytest.skip("needs two culprits and a survivor")
    if device.rank in (0, 2):
        with contextlib.suppress(ValueError), device:
            raise ValueError(f"error of {device.rank}")
    world.Barrier()
    if device.rank not in (0, 2):
        with pytest.raises(paradev.AbortedError) as caught, device:
            device.barrier()
        assert caught.value.ranks == (0, 2)
        codes = [status.code for status in caught.value.statuses[:3]]
        assert codes == [Code.ABORTED, Code.CANCELLED, Code.ABORTED]


def test_a_rank_that_has_left_is_unavailable_only_when_needed(device, last):
    assert_usable(device, 300_000)
    if device.rank == last:
        device.send("parting word", 0)
        device.close()
        return
    if device.rank == 0:
        assert device.recv(last) == "parting word"
    assert device.send_recv(7, dest=(device.rank + 1) % last, source=(device.rank - 1) % last) == 7
    error = error_of(device.barrier)
    assert (type(error), error.ranks) == (paradev.UnavailableError, (last,))


def test_a_rank_that_holds_the_gil_is_slow_and_not_dead(device, last):
    import ctypes

    if device.rank == last:
        ctypes.PyDLL(None).usleep(200_000)
    assert_usable(device)


def test_a_forked_child_is_refused_and_harms_nothing(device):
    assert_usable(device)
    if (child := os.fork()) == 0:
        refusals = 0
        for call in lambda: device.all_reduce(np.ones(2)), device.barrier, paradev.ParallelDevice:
            try:
                call()
            except paradev.FailedPreconditionError:
                refusals += 1
        device.close()
        os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert_usable(device)


LARGE = 400_000
TRANSFERS = [
    lambda device, x, out: device.all_reduce(x, out=out),
    lambda device, x, out: device.all_gather(x),
    lambda device, x, out: device.broadcast(x),
    lambda device, x, out: device.all_to_all(x),
    lambda device, x, out: device.reduce_scatter(x),
]


def for_ever(function, *arguments):
    while True:
        function(*arguments)


def test_aborts_inside_large_transfers_spoil_nothing_after_a_reset(device):
    chance = random.Random(1)
    x, out = part(device.rank, LARGE), np.empty(LARGE)
    for attempt in range(15):
        culprit, delay = chance.randrange(device.size), chance.uniform(0, 0.01)
        abort = device.abort_collectives if device.rank == culprit else lambda *_: None

        with after(delay, abort, Code.DATA_LOSS, str(attempt)):
            error = error_of(for_ever, TRANSFERS[attempt % len(TRANSFERS)], device, x, out)
        out[:] = -1
        assert (error.message, error.ranks) == (str(attempt), (culprit,))
        device.reset_collectives()
        assert_usable(device, LARGE, attempt)
        assert np.array_equal(x, part(device.rank, LARGE))
        assert (out == -1).all()


def test_a_cancelled_transfer_gives_the_right_answer_or_none(device):
    chance = random.Random(2)
    x = device.tensor(part(device.rank, LARGE))
    parts = [part(rank, LARGE) for rank in range(device.size)]
    answers = {"all_reduce": sum(parts), "all_gather": np.concatenate(parts)}
    for attempt in range(16):
        op, culprit = chance.choice(list(answers)), chance.randrange(device.size)
        delay = chance.uniform(0, 0.004)
        pending = device.start_execute(op, x)
        if device.rank == culprit:
            time.sleep(delay)
            pending.cancel()
        with contextlib.suppress(paradev.CancelledError):
            assert np.array_equal(pending.join().numpy(), answers[op])
        assert_usable(device, LARGE, attempt)


class Unpicklable(Exception):
    def __reduce__(self):
        raise TypeError("cannot be pickled")


AWKWARD_ERRORS = {
    "SystemExit": lambda: SystemExit(3),
    "Unpicklable": lambda: Unpicklable("local only"),
    "ValueError": lambda: ValueError("x" * 1_000_000),
}


@paradev.register_op("fail_or_reduce", takes_context=True)
def fail_or_reduce(context, x, *, culprits, error="ValueError"):
    if context.rank in culprits:
        raise AWKWARD_ERRORS[error]()
    return context.device.all_reduce(x)


@pytest.mark.parametrize("kind", AWKWARD_ERRORS)
def test_any_exception_in_a_started_op_frees_the_peers_inside_it(device, last, kind):
    pending = device.start_execute("fail_or_reduce", np.ones(2), culprits=[last], error=kind)
    with pytest.raises(Exception, match=r"x{1000}|local only|SystemExit") as caught:
        pending.join(timeout=60)
    if device.rank != last:
        error = caught.value
        assert (error.code, error.ranks) == (Code.UNKNOWN, (last,))
        assert kind in error.message
        assert "in fail_or_reduce" in error.statuses[last].traceback
        assert error.statuses[0].code is Code.CANCELLED
        assert len(error.message) < 20_000
    with contextlib.suppress(Exception):
        device.sync()
    assert_usable(device)


def test_a_failure_in_a_queue_fails_what_is_behind_it_until_a_sync(transport, last):
    with paradev.ParallelDevice(transport=transport, is_async=True, timeout=60) as device:
        x = device.tensor(part(device.rank))
        device.start_execute("fail_or_reduce", x, culprits=[last])
        with pytest.raises(Exception, match="xxx"):
            device.all_reduce(x).numpy()
        with pytest.raises(Exception, match="xxx"):
            device.sync()
        assert_usable(device)


def test_a_rank_that_caught_an_error_and_skipped_a_call_is_found_once(device, last):
    x = device.tensor(np.ones((2, 2 + (device.rank == last))))
    with contextlib.suppress(paradev.InvalidArgumentError):
        x @ x
    error = error_of(device.barrier)
    assert (error.code, last in error.ranks) == (Code.INVALID_ARGUMENT, True)
    assert "count of failed ops" in error.message
    assert_usable(device)
