"""Ops that users register, and what their kernels can reach."""

import gc
import threading

import numpy as np
import pytest
from executor.support import PATIENCE, assert_same, fails, held_until, streamed

import paradev
from paradev import FailedPreconditionError, InternalError, InvalidArgumentError, register_op


@register_op("running_total", numpy=np.nancumsum, dtype=lambda dtype, axis=None: dtype)
def running_total(x, axis=None):
    return np.nancumsum(x, axis, x.dtype)


@register_op("halves", outputs=2)
def halves(x):
    return np.array_split(x, 2)


@register_op("note", outputs=0)
def note(x, *, notes):
    notes(x.tolist())


@register_op("pair_of", outputs=2, dtype=lambda result, dtypes: dtypes)
def pair_of(*, result, dtypes):
    return result


class Closable:
    def __init__(self, log, name):
        self.close = lambda: log.append(name)


def test_an_op_is_reached_by_name_and_through_its_numpy_function(device):
    x = np.arange(6, dtype="i2").reshape(2, 3)
    assert_same(device.execute("running_total", x), np.nancumsum(x, dtype="i2"))
    assert_same(np.nancumsum(device.tensor(x), axis=1), np.nancumsum(x, 1, "i2"))


def test_several_outputs_are_a_tuple_and_none_is_none(device):
    result = device.execute("halves", np.arange(3))
    assert type(result) is tuple
    assert_same(result[0], [0, 1])
    assert_same(result[1] * 0.5, [1.0])
    notes = []
    assert device.start_execute("note", result[0], notes=notes.append).join() is None
    assert notes == [[0, 1]]


def test_an_op_without_a_dtype_rule_does_not_hold_up_the_caller():
    gate = threading.Event()
    with paradev.ParallelDevice(is_async=True) as device:
        y = device.all_reduce(streamed(device.tensor([1, 2]), held_until(gate)) / 2)
        assert "pending" in repr(y)
        gate.set()
        assert_same(y, [0.5, 1.0])


def test_a_bad_definition_is_refused():
    for name, options in [("a b", {}), (len, {}), ("f", {"outputs": -1}), ("f", {"numpy": []})]:
        with pytest.raises(InvalidArgumentError):
            register_op(name, **options)
    with pytest.raises(InvalidArgumentError, match="must be functions"):
        register_op("f", dtype="float32")(len)
    for name, function in ("add", None), ("plus", np.add):
        with pytest.raises(paradev.AlreadyExistsError, match="'add'"):
            register_op(name, numpy=function)(len)


def test_bad_arguments_and_a_bad_rule_fail_at_the_call(device):
    with pytest.raises(InvalidArgumentError, match="unexpected keyword argument 'axes'"):
        device.execute("running_total", [1], axes=0)
    device.execute("pair_of", result=(1, 2), dtypes=(int, int))
    with pytest.raises(InvalidArgumentError, match="must give 2 dtypes"):
        device.execute("pair_of", result=(1, 2), dtypes=int)


@pytest.mark.parametrize(
    ("result", "complaint"),
    [(1, "2 outputs"), ((1, None), "must return arrays"), ((1, 2.0), "its rule says int64")],
)
def test_a_kernel_that_breaks_its_definition_is_internal(device, result, complaint):
    with fails(device, InternalError, complaint):
        device.execute("pair_of", result=result, dtypes=(int, int))


def test_resources_are_made_once_and_closed_newest_first(mode):
    closed, seen = [], []

    def use(context, x):
        seen.extend(context.resource(name, lambda n=name: Closable(closed, n)) for name in "ab")

    with paradev.ParallelDevice(**mode) as device:
        device.execute("hooked", 0, hook=use)
        device.start_execute("hooked", 0, hook=use)
        assert closed == []
    assert seen[:2] == seen[2:]
    assert closed == ["b", "a"]


def test_a_per_step_resource_needs_a_step(device):
    with fails(device, FailedPreconditionError, "start_step"):
        device.execute("hooked", 0, hook=lambda c, x: c.resource("r", list, per_step=True))


def test_ops_inside_a_kernel_run_in_place_and_in_its_step(device):
    gate, steps = threading.Event(), []

    def outer(context, x):
        assert gate.wait(PATIENCE)
        inner = context.device.execute("hooked", x, hook=lambda c, x: steps.append(c.step_id))
        return (inner * 2).numpy()

    pending = device.start_execute("hooked", [1, 2], hook=outer)
    device.start_step()
    gate.set()
    assert_same(pending.join(PATIENCE), [2, 4])
    assert steps == [None]


def test_a_kernel_that_would_wait_for_itself_is_refused(device):
    gate, later = threading.Event(), []

    def wait_for_later(context, x):
        assert gate.wait(PATIENCE)
        later[0].join()

    pending = device.start_execute("hooked", 0, hook=wait_for_later)
    later.append(device.start_execute("negative", 1))
    gate.set()
    with fails(device, FailedPreconditionError, "queued behind it"):
        pending.join(PATIENCE)
    with fails(device, FailedPreconditionError, "cannot start ops"):
        device.execute("hooked", 0, hook=lambda c, x: c.device.start_execute("negative", 1))


def test_a_forgotten_executor_ends_its_thread_but_keeps_its_error():
    threads = []

    def fail(context, x):
        threads.append(threading.current_thread())
        raise KeyError("forgotten")

    device = paradev.ParallelDevice()
    with device.executor_scope(paradev.Executor(is_async=True)):
        device.execute("hooked", 0, hook=fail)
    gc.collect()
    threads[0].join(PATIENCE)
    assert not threads[0].is_alive()
    with device.executor_scope(paradev.Executor()):
        pass
    with pytest.raises(KeyError, match="forgotten"):
        device.close()
