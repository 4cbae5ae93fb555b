"""The plugin interface, on a device type that records what it is asked."""

import gc
import logging
import types

import numpy as np
import pytest
from executor.support import assert_same, fails

import paradev
from paradev import FailedPreconditionError

X = np.arange(3.0)


def hooks(log):
    def noting(name, function):
        return lambda *arguments: (log.append(name), function(*arguments))[1]

    return {
        "allocate": noting("allocate", lambda shape, dtype: [np.empty(shape, dtype)]),
        "copy_to_device": noting("in", lambda array, box: np.copyto(box[0], array)),
        "copy_to_host": noting("out", lambda box, array: np.copyto(array, box[0])),
        "describe": lambda box: (box[0].shape, box[0].dtype),
    }


@pytest.fixture
def log():
    log = []
    plugin = types.SimpleNamespace(
        **hooks(log),
        free=lambda box: log.append("free"),
        start=lambda index: log.append(f"start {index}"),
        supports=lambda dtype: dtype.kind == "f",
    )
    paradev.register_device("BOX", plugin, version=(1, 0))
    paradev.register_kernel("add", "BOX")(lambda x, y: [x[0] + y[0]])
    paradev.register_kernel("positive", "BOX")(lambda x: x)
    return log


@pytest.fixture(params=[False, True], ids=["direct", "async"])
def device(request, log):
    with paradev.ParallelDevice(device_type="box", is_async=request.param) as device:
        yield device


def test_values_stay_on_the_device_until_they_are_read(device, log):
    x = device.tensor(X)
    y = paradev.function(lambda x: (x + x) + x if len(x) == 3 else x)(x + x)
    assert (y.shape, y.ndim, y.size, len(y), y.dtype) == ((3,), 1, 3, 3, np.float64)
    assert [event for event in log if event != "free"] == ["start 0", "allocate", "in"]
    assert_same(y, 6 * X)
    assert log.count("out") == 1
    assert repr(y) == "ParallelTensor([ 0.,  6., 12.], dtype=float64, rank=0, device_type=BOX)"


def test_memory_is_freed_once_even_if_a_kernel_returns_its_input(device, log):
    x = device.tensor(X)
    same = +x
    del x
    assert_same(same, X)
    assert "free" not in log
    del same
    device.close()
    gc.collect()
    assert log.count("free") == 1


def test_an_op_without_a_kernel_runs_on_the_cpu_and_comes_back(device, log):
    y = np.sin(device.tensor(X))
    device.sync()
    assert [event for event in log if event in ("in", "out")] == ["in", "out", "in"]
    assert_same(y + y, 2 * np.sin(X))


def test_a_dtype_that_the_device_cannot_hold_stays_on_the_host(device, log):
    x = device.tensor([1, 2])
    assert_same(x + x, [2, 4])
    assert log == ["start 0"]


def test_memory_that_runs_out_fails_the_call_alone():
    def allocate(shape, dtype):
        if np.prod(shape) > 3:
            raise paradev.ResourceExhaustedError("full")
        return [np.empty(shape, dtype)]

    plugin = types.SimpleNamespace(**hooks([]) | {"allocate": allocate})
    paradev.register_device("TINY", plugin, version=(1, 0))
    with paradev.ParallelDevice(device_type="TINY") as device:
        x = device.tensor(X)
        with pytest.raises(paradev.ResourceExhaustedError):
            np.tile(x, 2)
        assert_same(device.all_reduce(x), X)


def test_a_kernel_must_return_the_devices_memory(device):
    paradev.register_kernel("exp", "BOX")(lambda x: None)
    with fails(device, paradev.InternalError, "must return that device's memory"):
        np.exp(device.tensor(X))


def test_a_config_chooses_the_type_and_logs_where_ops_run(log, caplog):
    config = 'device_count { key: "BOX" value: 1 } log_device_placement: true'
    with paradev.ParallelDevice(config=config) as device, caplog.at_level(logging.WARNING):
        x = device.tensor(X)
        for _ in range(2):
            np.sin(x + x)
        task = "/job:worker/replica:0/task:0/device:"
        assert (device.name, device.rank_of(device.name)) == (f"{task}BOX:0", 0)
        assert device.split(0).device_type == "BOX"
    assert caplog.messages == [f"add(float64, float64): {task}BOX:0", f"sin(float64): {task}CPU:0"]
    assert log.count("start 0") == 1


def test_without_soft_placement_an_op_needs_a_kernel_of_the_type(log):
    with paradev.ParallelDevice(device_type="BOX", config="allow_soft_placement: false") as device:
        x = device.tensor(X)
        assert_same(device.all_reduce(x + x), 2 * X)
        for sin in np.sin, paradev.function(np.sin):
            with pytest.raises(paradev.NotFoundError, match=r"no BOX kernel.*allow_soft_placement"):
                sin(x)


def test_an_unknown_type_is_an_error_by_name_and_a_warning_in_a_config():
    with pytest.raises(paradev.NotFoundError, match="no device type GPU, only CPU, TORCH"):
        paradev.ParallelDevice(device_type="GPU")
    with pytest.warns(UserWarning, match="no plugin supplies"):
        device = paradev.ParallelDevice(config='device_count { key: "GPU" value: 1 }')
    with device:
        assert device.device_type == "CPU"


@pytest.mark.parametrize(
    ("version", "change", "why"),
    [
        ((2, 0), {}, "built for version 2.0"),
        ((0, 9), {}, "built for version 0.9"),
        ("1.0", {}, "must declare a version"),
        ((1, 0), {"allocate": None}, "hook allocate"),
        ((1, 0), {"free": 3}, "hook free"),
    ],
)
def test_a_plugin_that_does_not_fit_is_refused(version, change, why):
    plugin = types.SimpleNamespace(**hooks([]) | change)
    with pytest.raises(FailedPreconditionError, match=why):
        paradev.register_device("ODD", plugin, version=version)


def test_a_later_minor_version_works_without_its_new_hooks():
    plugin = types.SimpleNamespace(**hooks([]), make_stream=pytest.fail)
    paradev.register_device("NEW", plugin, version=(1, 7))
    with paradev.ParallelDevice(device_type="NEW") as device:
        assert_same(device.tensor(X) * 2, X * 2)
    for name in "NEW", "cpu":
        with pytest.raises(paradev.AlreadyExistsError):
            paradev.register_device(name, plugin, version=(1, 0))


def test_a_custom_gradient_needs_no_kernel_of_the_plugins(log):
    double = paradev.custom_gradient(lambda g, y, x: g)(lambda x: x + x)
    with paradev.ParallelDevice(device_type="BOX") as device:
        x = device.tensor(X)
        y = double(x)
        assert "out" not in log
        assert_same(y, 2 * X)
        assert_same(paradev.grad(lambda x: double(x).sum())(x), np.ones(3))
