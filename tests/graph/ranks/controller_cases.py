"""Traced functions under one controller. A script, since only its rank 0 runs the cases."""

import gc
from unittest import mock

import numpy as np
import pytest
from graph.support import assert_close, data, traces

import paradev
from paradev.controller import protocol
from paradev.controller.client.lanes import Lane


def test_a_function_is_sent_once_and_its_calls_wait_for_nothing(device):
    weight = device.mirror(data(3))

    @paradev.function
    def step(x):
        for _ in range(20):
            x = np.tanh(x * weight)
        return x + device.all_reduce(x.sum()) * device.all_reduce(x.max()) / 100

    x = expected = device.shard(data(5, 3))
    session = device._context.session
    with (
        mock.patch.object(session, "tell", wraps=session.tell) as tell,
        mock.patch.object(Lane, "request", side_effect=AssertionError("a round trip")),
    ):
        for _ in range(5):
            x = step(x)
    assert [call.args[1] for call in tell.call_args_list].count(protocol.DEFINE) == 1
    assert traces(device, step) == 1
    for _ in range(5):
        expected = step.__wrapped__(expected)
    assert_close(device.unpack(x), device.unpack(expected), 0)


def test_workers_forget_a_function_that_is_dropped(device):
    function = paradev.function(lambda x: x + 1)
    function(device.mirror(1))
    device.sync()
    gc.collect()
    held = len(device._context.session._ops)
    device.clear_caches()
    gc.collect()
    assert len(device._context.session._ops) == held - 1


def test_each_rank_is_told_its_own_shape(device):
    @paradev.function
    def measure(x):
        return x.sum(0) / x.shape[0], device.tensor([len(x), x.ndim]), device.shard(x.T)

    for count in 5, 4, 7, 5:
        whole = data(count, 2)
        parts = enumerate(np.array_split(whole, 2))
        expected = [(x.mean(0), np.array([len(x), 2]), x.T[rank, None]) for rank, x in parts]
        assert_close(device.unpack(measure(device.shard(whole))), expected)
    assert traces(device, measure) == 3
    with pytest.raises(paradev.InvalidArgumentError, match=r"device.tensor\(len\(x\)\)"):
        paradev.function(len)(device.shard(whole))


def test_gradients_equal_those_of_one_process(device):
    def loss(w, x):
        rows = device.all_gather(np.tanh(x @ w))
        return (rows**2).sum() / device.all_reduce(len(x)) / device.size

    w, x = data(3, 2), data(5, 3, seed=1)
    expected = paradev.grad(lambda w: (np.tanh(x @ w) ** 2).sum() / 5)(w)
    for gradient in paradev.grad(paradev.function(loss)), paradev.function(paradev.grad(loss)):
        assert_close(device.all_reduce(gradient(device.mirror(w), device.shard(x))), expected)


def test_a_custom_gradient_and_a_users_op_travel(device):
    @paradev.register_op("rank_of", takes_context=True, dtype=lambda: np.int64)
    def rank_of(context):
        return context.rank

    @paradev.custom_gradient(lambda g, y, x: g * device.size)
    def halved(x):
        return x / 2

    function = paradev.function(lambda x: halved(x) * (device.execute("rank_of") + 1))
    found = paradev.value_and_grad(function)(device.mirror(1.0))
    assert device.unpack(found) == [(0.5, 2), (1, 4)]


def test_a_failure_on_one_rank_names_its_node(device):
    function = paradev.function(lambda x, index: device.all_reduce(x[index]))
    x = device.mirror([1, 2])
    message = r"(?s)index 9.*node 'getitem', traced at script.py"
    for streaming in True, False:
        with device.executor_scope(paradev.Executor(streaming=streaming)):
            with pytest.raises(paradev.InvalidArgumentError, match=message):
                (function(x, device.pack([0, 9])), device.sync())
            assert function(x, device.pack([0, 1])).item() == 3


def test_graphs_run_and_export(device):
    weight = device.mirror(2.0)
    graph = paradev.function(lambda x: device.all_reduce(x * weight)).graph(device.mirror(1.0))
    assert graph.run("all_reduce", {"multiply": device.pack([1.0, 2.0])}).item() == 3
    assert paradev.Graph.load(device, graph.export())(device.pack([1.0, 2.0])).item() == 6


def main(device):
    for name, case in list(globals().items()):
        if name.startswith("test_"):
            case(device)
            print(name, "passed")


paradev.control(main)
