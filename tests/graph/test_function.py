"""paradev.function on a device of one."""

import collections
import dataclasses
import gc
import logging
import pickle
import random
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from executor.support import MODES
from graph.support import assert_close, bits, data, traces

import paradev
from paradev import FailedPreconditionError, InvalidArgumentError

Pair = collections.namedtuple("Pair", "first second")
events = []


@paradev.register_op("graph_note", outputs=0)
def note(x, *, label):
    events.append((label, x.item()))


@paradev.register_op("graph_divmod", outputs=2)
def divide(x, by):
    if by == 0:
        raise ZeroDivisionError("not by 0")
    return np.divmod(x, by)


@pytest.mark.parametrize("mode", MODES)
def test_a_traced_function_gives_the_bits_of_its_ops(mode):
    def step(params, x):
        hidden = np.tanh(x @ params["w"] + params["b"])
        return Pair(device.all_reduce(hidden.mean()), {"h": [hidden[0], None, "text"]})

    with paradev.ParallelDevice(**MODES[mode]) as device:
        params = device.tensor({"w": data(3, 4), "b": data(4, dtype=np.float32)})
        traced = paradev.function(step)
        for rows in 2, 5:
            x = device.tensor(data(rows, 3))
            assert bits(traced(params, x)) == bits(step(params, x))
        assert type(traced(params, x)) is Pair
        assert traces(device, traced) == 1


def test_each_signature_is_traced_once_until_the_caches_are_cleared(device):
    scale = paradev.function(lambda x, by: x * by, name="scale")
    x, statics = device.tensor(np.array([1, -2])), [1, 1.0, True, 0.0, -0.0, float("nan"), 1j]
    for by in statics * 2:
        assert bits(scale(x, by)) == bits(x.numpy() * by)
    assert traces(device, scale) == len(statics)
    for by in np.float32(2), np.float32(3), np.ones(2, np.float32):
        assert bits(scale(x, by)) == bits(x.numpy() * by)
    assert traces(device, scale) == len(statics) + 1
    device.clear_caches()
    assert traces(device, scale) == 0
    assert scale(x, 2).numpy().tolist() == [2, -4]


def test_the_order_of_a_dict_is_part_of_the_signature(device):
    join = paradev.function(lambda parts: np.stack(list(parts.values())))
    a, b = device.tensor(1), device.tensor(2)
    assert join({"a": a, "b": b}).numpy().tolist() == [1, 2]
    assert join({"b": b, "a": a}).numpy().tolist() == [2, 1]


def test_plain_arrays_need_one_open_device_or_a_named_one(device):
    double = paradev.function(lambda x: 2 * x)
    assert double(np.arange(2)).numpy().tolist() == [0, 2]
    with paradev.ParallelDevice() as other:
        with pytest.raises(InvalidArgumentError, match=r"2 devices are open.*device=device"):
            double(np.arange(2))
        result = paradev.function(device=other)(lambda x: 2 * x)(np.arange(2))
        assert other.unpack(result)[0].tolist() == [0, 2]
        with pytest.raises(FailedPreconditionError, match="another device"):
            paradev.function(lambda x: x + result)(device.tensor(1))
    with device.placement_scope(0), pytest.raises(InvalidArgumentError, match="EXPLICIT"):
        double(np.arange(2))


def test_shapes_are_right_for_each_call_and_only_reading_one_retraces(device):
    @paradev.function
    def measure(x, unread):
        wide = np.concatenate([x, x], -1)
        numbers = len(x), x.ndim, wide.shape[-1], np.size(wide), np.shape(x)[0], len(list(x))
        return device.tensor(list(numbers)) + unread.sum()

    for shape, length in ((2, 3), 1), ((4, 1), 2), ((5,), 3), ((2, 3), 4):
        x = np.zeros(shape)
        expected = [len(x), x.ndim, 2 * shape[-1], 2 * x.size, len(x), len(x)]
        assert measure(device.tensor(x), np.zeros(length)).numpy().tolist() == expected
    assert traces(device, measure) == 3


def test_a_length_that_depends_on_values_is_found_in_each_run(device):
    def summary(x):
        kept = x[x > 0]
        count = kept.shape[0]
        return kept.sum() / count * count**-1, kept.reshape(count, 1), x[: count - 1]

    traced = paradev.function(summary)
    for seed in range(3):
        x = data(9, seed=seed, dtype=np.float32)
        assert bits(traced(device.tensor(x))) == bits(summary(x))
    with pytest.raises(FailedPreconditionError, match=r"not known while tracing.*not through len"):
        paradev.function(lambda x: x / len(x[x > 0]))(device.tensor(x))


def test_methods_follow_their_instance_and_do_not_keep_it_alive(device):
    @dataclasses.dataclass
    class Model:
        params: dict
        rate: float

        def scaled(self, x):
            return x * self.params["w"] * self.rate

        @paradev.function
        def apply(self, x):
            return self.scaled(x)

    one, two = (Model({"w": device.tensor(w)}, 1.0) for w in (2.0, 3.0))
    x = device.tensor(10.0)
    assert [model.apply(x).item() for model in (one, two, one)] == [20, 30, 20]
    one.params["w"] = device.tensor(5.0)
    assert one.apply(x).item() == 50
    one.params = {"w": device.tensor(6.0)}
    assert one.apply(x).item() == 60
    one.rate = 0.5
    assert one.apply(x).item() == one.apply.graph(x)(x).item() == 30
    assert traces(device, Model.apply) == 2
    del one
    assert traces(device, Model.apply) == 1


def test_a_variable_that_is_bound_anew_is_not_frozen(device, caplog):
    weight, calls = device.tensor(0.0), 0

    def helper(x):
        return x + weight

    @paradev.function
    def shifted(x):
        nonlocal calls
        calls += 1
        return helper(x)

    with caplog.at_level(logging.WARNING, "paradev"):
        for step in range(40):
            weight = device.tensor(float(step))
            assert shifted(device.tensor(1.0)).item() == shifted(np.float64(1)).item() == step + 1
    assert (calls, traces(device, shifted)) == (40, 1)
    assert caplog.text.count("shifted has been traced 32 times") == 1


def test_a_function_takes_its_traces_and_captured_tensors_with_it():
    def make(weight):
        return paradev.function(lambda x: x * weight), weakref.ref(weight)

    with paradev.ParallelDevice(streaming=False) as device:
        function, weight = make(device.tensor(2.0))
        assert function(device.tensor(3.0)).item() == 6
        del function
        gc.collect()
        assert weight() is None
        assert device.cache_stats().kernels == 0


def test_the_cache_is_bounded(device):
    scale = paradev.function(lambda x, by: x * by)
    assert [scale(np.int64(1), by).item() for by in range(300)] == list(range(300))
    assert traces(device, scale) == 256


def test_nested_functions_become_one_graph(device):
    inner = paradev.function(lambda x, n: x**n, name="inner")
    outer = paradev.function(lambda x: inner(x, 2) + inner(x, 3), name="outer")
    assert outer(device.tensor(2)).item() == 12
    assert device.cache_stats().kernels_per_function == {"outer": 1}


def test_threads_trace_and_call_at_once(device):
    function = paradev.function(lambda x, n: np.sin(x) * n / len(x))

    def work(index):
        x = data(1 + index % 3, seed=index)
        assert_close(function(device.tensor(x), index % 2), np.sin(x) * (index % 2) / len(x))
        assert_close(device.tensor(x) + 1, x + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))
    assert 0 < traces(device, function) <= 6


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda d, x: x if x.sum() > 0 else -x, r"branch on .*test_function.py:\d+.*np.where"),
        (lambda d, x: float(x.sum()), "no value while tracing"),
        (lambda d, x: x.numpy(), "no value while tracing"),
        (lambda d, x: np.array([x, x]), "no value while tracing"),
        (lambda d, x: f"{x.sum():.2f}", "no value while tracing"),
        (lambda d, x: d.unpack(x), "unpack cannot be part of a graph"),
        (lambda d, x: d.send(1, 0), "send cannot be part of a graph"),
        (lambda d, x: d.recv(0), "recv cannot be part of a graph"),
        (lambda d, x: d.run(print), "run cannot be part of a graph"),
        (lambda d, x: d.split(0), "split cannot be part of a graph"),
        (lambda d, x: d.agree(True), "agree cannot be part of a graph"),
        (lambda d, x: x + np.random.rand(2), "random generator.*normal_like"),
        (lambda d, x: x + random.random(), "random generator"),
    ],
)
def test_what_a_trace_would_freeze_is_refused(device, body, message):
    with pytest.raises(FailedPreconditionError, match=message):
        paradev.function(body)(device, device.tensor([1.0, 2.0]))
    assert (device.tensor(1) + 1).item() == 2


def test_draws_come_from_a_seed_that_is_an_argument(device):
    rng, x = np.random.default_rng(0), device.tensor(np.zeros(3))
    with pytest.raises(FailedPreconditionError, match="random generator"):
        paradev.function(lambda x: x + rng.normal())(x)
    with pytest.raises(FailedPreconditionError, match="random generator"):
        paradev.function(lambda x, given: x + given.normal())(x, rng)
    noise = paradev.function(paradev.normal_like, name="noise")
    for seed in np.arange(3):
        assert bits(noise(x, seed)) == bits(paradev.normal_like(x, seed))
    assert traces(device, noise) == 1


@pytest.mark.parametrize(
    "use", [lambda d, x: x + 1, lambda d, x: x.numpy(), lambda d, x: d.all_reduce(x)]
)
def test_a_tensor_that_leaks_says_where_it_came_from(device, use):
    leaked = []
    paradev.function(lambda x: leaked.append(x * 2), name="leaky")(device.tensor(1.0))
    message = r"'multiply' of leaky, made at test_function.py:\d+, has left its trace"
    with pytest.raises(FailedPreconditionError, match=message):
        use(device, leaked[0])
    with pytest.raises(FailedPreconditionError, match=message):
        paradev.function(lambda x: use(device, leaked[0]))(device.tensor(1.0))


def test_bad_arguments_are_named(device):
    with pytest.raises(InvalidArgumentError, match=r"cannot take \{1\}"):
        paradev.function(lambda x, s: x)(device.tensor(1), {1})
    with pytest.raises(InvalidArgumentError, match="takes a function"):
        paradev.function("name")
    with pytest.raises(InvalidArgumentError, match="expected a ParallelDevice"):
        paradev.function(device="cpu")
    with pytest.raises(InvalidArgumentError, match="holds only tensors"):
        paradev.function(lambda: device.broadcast("text"))()
    with pytest.raises(TypeError, match="missing 1 required"):
        paradev.function(lambda x, y: x)(device.tensor(1))


@pytest.mark.parametrize("mode", MODES)
def test_an_error_in_a_run_names_the_node_and_the_line(mode):
    @paradev.function
    def pick(x, index):
        doubled = x * 2
        return doubled[index]

    line = pick.__wrapped__.__code__.co_firstlineno + 3
    message = rf"(?s)getitem\(int64\[3\], int64\[\]\).*'getitem', traced at test_function.py:{line}"
    with paradev.ParallelDevice(**MODES[mode]) as device:
        x = device.tensor([1, 2, 3])
        with pytest.raises(InvalidArgumentError, match=message):
            (pick(x, np.int64(3)), device.sync())
        assert pick(x, np.int64(2)).item() == 6


def test_users_ops_run_in_every_call_and_in_order(device):
    @paradev.function
    def work(x, by):
        device.execute("graph_note", x, label="first")
        quotient, _ = device.start_execute("graph_divmod", x, by).join()
        device.execute("graph_note", x, label="first")
        device.execute("graph_note", quotient, label="last")

    events.clear()
    assert work(np.int64(7), 2) is work(np.int64(9), 2) is None
    expected = [("first", 7), ("first", 7), ("last", 3), ("first", 9), ("first", 9), ("last", 4)]
    assert events == expected
    with pytest.raises(ZeroDivisionError, match=r"(?s)not by 0.*in node 'graph_divmod'"):
        work(np.int64(7), 0)


def test_intermediate_values_are_freed_as_the_graph_runs(device):
    @paradev.function
    def chain(x):
        for _ in range(30):
            x = np.sin(x) + x
        return x

    x = device.tensor(np.ones(2**15))
    chain(x)
    tracemalloc.start()
    try:
        chain(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3.5 * x.numpy().nbytes


@pytest.mark.slow
def test_a_long_chain_needs_no_recursion_and_its_op_pickles_small(device):
    @paradev.function
    def chain(x):
        for _ in range(5000):
            x = x + 1
        return x * len(x)

    assert chain(device.tensor([0, 1])).numpy().tolist() == [10_000, 10_002]
    [[trace]] = device._context.traces[chain]._by_key.values()
    sent = pickle.dumps(trace.compiled.op)
    assert len(sent) < 80 * 5000
    assert pickle.loads(sent).kernel(np.array([1, 2])).tolist() == [10_002, 10_004]
