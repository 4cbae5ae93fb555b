"""Building, reading and running a Graph."""

import numpy as np
import pytest
from graph.support import assert_close, data, ops

import paradev
from paradev import FailedPreconditionError, InvalidArgumentError, NotFoundError


@pytest.fixture
def graph(device):
    with paradev.Graph(device, "model") as graph:
        x = graph.placeholder(np.float64, (None, 2), name="x")
        shift = graph.placeholder(np.float32, name="shift")
        hidden = graph.rename(x @ np.array([1.0, 10.0]), "hidden")
        graph.rename(hidden.sum() / x.shape[0] + shift, "out")
    return graph


def test_nodes_are_found_by_name(graph):
    node = graph.node("hidden")
    assert (node.op, node.inputs, node.dtypes) == ("matmul", ("x", "captured"), (np.float64,))
    assert node.site.startswith("test_graph.py:")
    assert graph.node("sum").inputs == ("hidden",)
    assert "hidden = matmul(x, captured)" in str(graph).splitlines()
    with pytest.raises(NotFoundError, match="Did you mean 'hidden'"):
        graph.node("hiden")
    with pytest.raises(InvalidArgumentError, match="already has a node named 'x'"):
        graph.rename("out", "x")


def test_a_run_needs_only_the_feeds_of_what_it_fetches(graph):
    x = np.array([[1.0, 2.0], [3.0, 4.0]])
    assert graph.run("hidden", {"x": x}).numpy().tolist() == [21, 43]
    found = graph.run({"a": [graph.tensor("out"), "shift"]}, {"x": x[:1], "shift": 2})
    assert_close(found, {"a": [np.float64(23), np.float32(2)]})
    assert graph.run("sum", {"hidden": [1, 2]}).item() == 3
    assert graph.run("out", {"hidden": [1, 2], "x": x, "shift": 0}).item() == 1.5


@pytest.mark.parametrize(
    ("feeds", "kind", "message"),
    [
        ({}, InvalidArgumentError, "the placeholder 'x' needs a feed"),
        ({"x": np.ones((1, 2), int)}, InvalidArgumentError, "'x' is float64, but was given int64"),
        ({"x": np.ones((2, 3))}, InvalidArgumentError, r"made for the shape \[None, 2\]"),
        ({"y": 1}, NotFoundError, "nothing named 'y'"),
        ([1], InvalidArgumentError, "feeds must be a dict"),
    ],
)
def test_bad_feeds_are_named(graph, feeds, kind, message):
    with pytest.raises(kind, match=message):
        graph.run("hidden", feeds)


def test_nodes_that_are_added_after_a_run_are_picked_up(graph):
    feeds = {"x": [[1, 2]]}
    assert graph.run("hidden", feeds).item() == 21
    with pytest.raises(FailedPreconditionError, match="inside `with graph:`"):
        graph.tensor("hidden") * 2
    with graph:
        doubled = graph.tensor("hidden") * 2
        with pytest.raises(FailedPreconditionError, match="inside its own"):
            graph.run(doubled, feeds)
    assert graph.run(doubled, feeds).item() == 42


def test_a_node_without_outputs_runs_when_it_is_fetched(device):
    with paradev.Graph(device) as graph:
        one = device.tensor(1)
        device.barrier()
    device.abort_collectives(paradev.Code.DATA_LOSS, "stopped")
    assert graph.run(one).item() == 1
    with pytest.raises(paradev.DataLossError, match="stopped"):
        graph.run([one, "barrier"])
    device.reset_collectives()
    assert graph.run("barrier") is None


def test_the_graph_of_a_function_is_called_like_it_and_can_be_built_on(device):
    @paradev.function
    def layer(params, x, *, power):
        return {"y": (x @ params["w"]) ** power, "power": power}

    params, x = {"w": data(2, 3)}, device.tensor(data(4, 2))
    graph = layer.graph(params, x, power=2)
    assert ops(graph.nodes) == ["matmul", "power"]
    assert graph.node("matmul").inputs == ("x", "params/w")
    with graph:
        total = graph.rename("power", "y").sum()
    graph.rename("x", "batch")
    expected = (x.numpy() @ params["w"]) ** 2
    assert_close(graph(params, x, power=2), {"y": expected, "power": 2})
    assert_close(graph.run(total, {"batch": x, "params/w": params["w"]}), expected.sum())
    with pytest.raises(InvalidArgumentError, match="traced with power = 2, and cannot take 3"):
        graph(params, x, power=3)
    with pytest.raises(InvalidArgumentError, match=r"traced for \(argument 0\['w'\], argument 1, "):
        graph(x)


def test_a_graph_that_read_a_shape_refuses_another(device):
    graph = paradev.function(lambda x: x / len(x)).graph(np.ones(2))
    assert graph(np.ones(2)).numpy().tolist() == [0.5, 0.5]
    with pytest.raises(InvalidArgumentError, match=r"float64\[3\].*made for the shape \[2\]"):
        graph(np.ones(3))


def test_a_name_stands_for_one_function(device, graph):
    first = paradev.function(lambda x: x * 0.0, name="f").graph(np.ones(2))
    graph.add_function(first)
    graph.add_function(first)
    graph.add_function(paradev.function(lambda x: x * 0.0, name="f").graph(np.ones(3)))
    with pytest.raises(InvalidArgumentError, match="named 'f', with another body"):
        graph.add_function(paradev.function(lambda x: x * -0.0, name="f").graph(np.ones(2)))
    with pytest.raises(InvalidArgumentError, match="takes the graph of a function"):
        graph.add_function(graph)
    assert dict(graph.functions) == {"f": first}
