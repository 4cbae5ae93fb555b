"""The best kernel that fits runs, wherever the op is used."""

import threading

import numpy as np
import pytest
from executor.support import PATIENCE, assert_same, fails

import paradev
from paradev import InvalidArgumentError, register_kernel

X = np.arange(3.0)
X32 = X.astype(np.float32)


def shifted(by):
    return lambda x, y: x + y + by


def test_the_highest_priority_that_fits_wins(device):
    x, x32 = device.tensor(X), device.tensor(X32)
    assert_same(x32 + x32, 2 * X32)  # The fast path now knows numpy's kernel.
    register_kernel("add", dtypes=["float32"])(shifted(10))
    register_kernel("add", dtypes={"x1": ["float32"], "x2": ["float64"]}, priority=5)(shifted(20))
    register_kernel("add", priority=-1)(shifted(30))
    for _ in range(2):
        assert_same(x32 + x32, 2 * X32 + 10)
        assert_same(x32 + x, 2 * X + 20)
        assert_same(x + x, 2 * X)
    assert_same(device.execute("add", x32, x32), 2 * X32 + 10)


def test_a_kernel_reaches_functions_that_were_traced_before_it(device):
    x = device.tensor(X)
    double = paradev.function(lambda x: x + x)
    assert_same(double(x), 2 * X)
    register_kernel("add")(shifted(10))
    assert_same(double(x), 2 * X + 10)


def test_a_kernel_may_decline(device):
    register_kernel("negative")(lambda x: x if x.size == 1 else NotImplemented)
    assert_same(-device.tensor([2.0]), [2.0])
    assert_same(-device.tensor(X), -X)


def test_the_choice_waits_for_a_dtype_that_only_running_can_tell(device):
    paradev.register_op("narrow")(lambda x: x.astype(np.float32))
    register_kernel("add", dtypes=["float32"])(shifted(10))
    x = device.execute("narrow", X)
    assert_same(x + x, 2 * X32 + 10)


def test_a_kernel_for_a_built_in_op_keeps_its_dtype_rule_and_its_errors(device):
    register_kernel("sqrt")(lambda x: np.sqrt(x).astype(np.float32))
    register_kernel("add")(shifted(1))
    with fails(device, paradev.InternalError, "gave float32, but its rule says float64"):
        np.sqrt(device.tensor(X))
    with fails(device, InvalidArgumentError, r"add\(float64\[3\], float64\[2\]\)"):
        device.tensor(X) + X[:2]


def test_a_tie_is_refused(device):
    with pytest.raises(InvalidArgumentError, match="two kernels tie"):
        register_kernel("add", priority=0)(print)
    register_kernel("add", dtypes={"x1": ["float32"]})(shifted(1))
    with pytest.raises(InvalidArgumentError, match="two kernels tie"):
        register_kernel("add", dtypes=["float32", "int8"])(print)
    register_kernel("add", dtypes={"x1": ["float64"]})(shifted(2))
    with fails(device, InvalidArgumentError, "two kernels tie"):
        1.0 + device.tensor(X)


def test_no_kernel_is_not_found_and_those_there_are_are_shown(device):
    paradev.define_op("lone", inputs={"x": "T"}, outputs={"y": "T"}, types={"T": None})
    register_kernel("lone", dtypes=["int8"])(lambda x: x)
    with fails(device, paradev.NotFoundError, r"(?s)lone\(float64\) has no CPU kernel.*x: int8"):
        device.execute("lone", X)


@pytest.mark.parametrize(
    ("op", "options", "error"),
    [
        ("nothing", {}, paradev.NotFoundError),
        ("all_reduce", {}, InvalidArgumentError),
        ("add", {"device_type": "/gpu:0"}, InvalidArgumentError),
        ("add", {"dtypes": "float32"}, InvalidArgumentError),
        ("add", {"dtypes": {"z": ["float32"]}}, InvalidArgumentError),
        ("add", {"priority": 1.5}, InvalidArgumentError),
        ("add", {"priority": 2**31}, InvalidArgumentError),
    ],
)
def test_a_bad_kernel_is_refused(op, options, error):
    with pytest.raises(error):
        register_kernel(op, **options)


def test_a_kernel_must_be_a_function():
    with pytest.raises(InvalidArgumentError, match="must be a function"):
        register_kernel("add")("add")


def test_a_call_that_every_kernel_declines_is_not_found(device):
    paradev.define_op("choosy", inputs={"x": "float64"}, outputs={"y": "float64"})
    register_kernel("choosy")(lambda x: NotImplemented)
    with fails(device, paradev.NotFoundError, r"float64\[3\]\) has no CPU kernel that takes these"):
        device.execute("choosy", X)


def test_a_kernel_reads_its_node_and_calls_a_function_attribute(device):
    attrs = {"body": "function", "times": paradev.Attr(int, 2)}
    paradev.define_op("again", inputs={"x": "float64"}, outputs={"y": "float64"}, attrs=attrs)
    seen = []

    @register_kernel("again", takes_context=True)
    def again(context, x, *, body, times):
        seen.append((context.node, context.step_id, context.rank))
        for _ in range(times):
            x = context.node.attrs["body"](context.device.tensor(x))
        return x

    step, square = device.start_step(), paradev.function(lambda x: x * x)
    assert_same(device.execute("again", X, body=square), X**4)
    device.end_step()
    node = "again", "again", device.name, (np.float64,), {"body": square, "times": 2}
    assert seen == [(node, step, 0)]

    @paradev.function
    def twice(x):
        return device.execute("again", device.execute("again", x, body=np.sin), body=np.cos)

    assert_same(twice(device.tensor(X)), np.cos(np.cos(np.sin(np.sin(X)))))
    assert len({node.name for node, _, _ in seen[1:]}) == 2


def test_a_kernel_sees_its_cancellation(device):
    started, cancelled, seen = threading.Event(), threading.Event(), []

    @register_kernel("exp", takes_context=True)
    def exp(context, x):
        seen.append(context.cancelled)
        started.set()
        assert cancelled.wait(PATIENCE)
        seen.append(context.cancelled)

    pending = device.start_execute("exp", X)
    assert started.wait(PATIENCE)
    pending.cancel()
    cancelled.set()
    with pytest.raises(paradev.CancelledError):
        pending.join()
    assert seen == [False, True]


def test_constants_are_not_folded_past_a_users_kernel():
    register_kernel("exp")(lambda x: x + 1)
    config = "graph_options { rewrite_options { min_graph_nodes: -1 } }"
    with paradev.ParallelDevice(config=config) as device:
        function = paradev.function(lambda x: x * np.exp(device.tensor(2.0)))
        assert_same(function(device.tensor(X)), 3 * X)
