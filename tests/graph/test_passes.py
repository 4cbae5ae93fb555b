"""The passes do their work, and keep every bit."""

import numpy as np
import pytest
from graph.support import OPTIMISE_ALL, bits, data, ops, random_function

import paradev
from paradev import InvalidArgumentError


@pytest.fixture
def device():
    with paradev.ParallelDevice(config=OPTIMISE_ALL) as device:
        yield device


def optimized(python, *arguments):
    return ops(paradev.function(python).graph(*arguments).optimized())


def test_dead_nodes_go_but_a_collective_stays(device):
    def body(x):
        np.exp(np.sin(x))
        device.all_gather(-x)
        return x + 1

    assert optimized(body, data(2)) == ["negative", "all_gather", "add"]


def test_equal_nodes_are_merged_and_those_that_only_look_equal_are_not(device):
    assert optimized(lambda x: np.sin(x * 2) + np.sin(x * 2), data(2)) == ["multiply", "sin", "add"]
    factors = 1, 1.0, 0.0, -0.0, float("nan"), -float("nan"), float("nan")
    assert len(optimized(lambda x: [x * s for s in factors], data(2))) == len(factors) - 1
    assert len(optimized(lambda x: (x[1], x[True]), data(2))) == 2
    assert len(optimized(lambda x: [device.all_gather(x), device.all_gather(x)], data(2))) == 2


def test_the_factors_of_a_product_are_not_made_one(device):
    def gram(x):
        return np.tanh(x).T @ np.tanh(x)

    assert optimized(gram, data(2, 2)).count("tanh") == 2
    x = device.tensor(data(300, 37))
    assert bits(paradev.function(gram)(x)) == bits(gram(x))


def test_constants_are_folded_unless_they_warn(device):
    def body(x, number):
        return x + np.log(device.tensor(number) * 2)

    assert optimized(body, data(2), 1.0) == ["constant", "add"]
    function = paradev.function(body)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="divide by zero"):
            function(data(2), 0.0)


def test_only_independent_all_reduces_of_one_kind_are_fused(device):
    def body(x):
        a = device.all_reduce(x)
        halved = a / 2
        b = device.all_reduce({"b": x * x})
        c = device.all_reduce(halved)
        return b, c, device.all_reduce(x, "max"), device.all_reduce(x, "mean", weight=2)

    nodes = paradev.function(body).graph(data(2)).optimized()
    assert [len(node.inputs) for node in nodes if node.op == "all_reduce"] == [2, 1, 1, 1]


@pytest.mark.parametrize(
    ("config", "count"),
    [
        ("", 1),
        ("graph_options { rewrite_options { min_graph_nodes: 4 } }", 1),
        ("graph_options { rewrite_options { min_graph_nodes: 5 } }", 0),
        ("experimental { disable_optimize_for_static_graph: true }", 0),
    ],
)
def test_the_config_says_which_graphs_are_optimised(own_passes, config, count):
    seen = []
    paradev.register_pass("look")(lambda node, _: seen.append(node.op))
    with paradev.ParallelDevice(config=config):
        paradev.function(lambda x: np.cos(x))(data(2))
        paradev.function(lambda x: np.sin(x) + x * 2)(data(2))
    assert (seen.count("cos"), seen.count("sin")) == (0, count)


def test_a_users_pass_rewrites_compute_ops_and_sees_no_collective(device, own_passes):
    @paradev.register_pass("simplify")
    def simplify(node, producer):
        assert node.op != "all_reduce"
        inner = producer(node.inputs[0])
        if node.op == "negative" and inner.op == "negative":
            return inner.inputs[0]
        if node.op == "power" and node.inputs[1] == 2:
            return node.replace(op="square", inputs=node.inputs[:1])

    def body(x):
        return device.all_reduce(np.negative(-x)) ** 2

    assert optimized(body, data(2)) == ["all_reduce", "square"]
    assert bits(paradev.function(body)(data(2))) == bits(data(2) ** 2)
    with pytest.raises(paradev.AlreadyExistsError, match="'simplify'"):
        paradev.register_pass("simplify")(simplify)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda node, _: "elsewhere", "no earlier value"),
        (lambda node, _: node.name, "no earlier value"),
        (lambda node, _: 3, "gives None, a value's name or node.replace"),
        (lambda node, _: node.replace(op="isnan"), "it gives bool, not float64"),
        (lambda node, _: node.replace(op="all_reduce"), "only compute ops"),
        (lambda node, _: node.replace(attrs={"axis": 0}), "unexpected keyword"),
    ],
)
def test_a_pass_that_breaks_the_graph_is_named(device, own_passes, rule, message):
    paradev.register_pass("broken")(rule)
    with pytest.raises(InvalidArgumentError, match=f"the pass 'broken' .*{message}"):
        paradev.function(np.sin)(data(2))


@pytest.mark.slow
@np.errstate(all="ignore")
def test_random_graphs_keep_their_bits(device):
    x, y = device.tensor(data(17, 17)), device.tensor(data(17, 17, seed=1, dtype=np.float32))
    before = after = 0
    for seed in range(80):
        python = random_function(seed, device.all_reduce)
        function = paradev.function(lambda x, y, python=python: python(device, x, y))
        expected, graph = bits(python(device, x, y)), function.graph(x, y)
        assert bits(function(x, y)) == expected, f"seed {seed}"
        if seed % 4 == 0:
            assert bits(paradev.Graph.load(device, graph.export())(x, y)) == expected, seed
        before, after = before + len(graph.nodes), after + len(graph.optimized())
    assert after < 0.7 * before
