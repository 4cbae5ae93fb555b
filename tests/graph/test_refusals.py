"""Bad input to a function or a graph is refused, with a message that says what to do."""

import numpy as np
import pytest

import paradev
from paradev import FailedPreconditionError, Graph, InvalidArgumentError, NotFoundError


def _fed_number(device):
    with Graph(device) as graph:
        length = graph.placeholder(np.float64, (None,)).shape[0]
    graph.run(length, {"dimension": 3})


def _deep_result(device):
    result = 1
    for _ in range(30):
        result = [result]
    paradev.function(lambda: result, device=device).graph().export()


def _structured_placeholder(device):
    graph = Graph(device)
    graph.placeholder([("a", "f4")])
    graph.export()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: paradev.function(np.sin, name=3), "name must be a string"),
        (lambda d: paradev.register_pass(np.sin), "a pass needs a name"),
        (lambda d: paradev.register_pass("three")(3), "must be a function"),
        (lambda d: Graph(d, 3), "name must be a string"),
        (lambda d: Graph(d).placeholder("no dtype"), "placeholder: "),
        (lambda d: Graph(d).placeholder(float, (-1,)), "lengths and None"),
        (lambda d: Graph(d).placeholder(float, name="a:b"), "without a colon"),
        (lambda d: Graph(d).run(3), "a tensor of graph or its name"),
        (_fed_number, "is a Python number, which cannot be fed"),
        (_deep_result, "nested more than 24 deep"),
        (_structured_placeholder, "cannot be stored"),
    ],
)
def test_a_bad_argument_is_named(device, call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(device)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda d, x: d.all_reduce(x, out=np.zeros(2)), "takes no out="),
        (lambda d, x: d.broadcast(None), "every rank passes a value like the root's"),
        (lambda d, x: d.scatter([x, x], parts=True), "takes a list of 1 items"),
        (lambda d, x: d.shard(x.sum()), "cannot split a 0-d value"),
        (lambda d, x: (x + np.ones(3)).shape, "in node 'add', traced at test_refusals.py"),
    ],
)
def test_a_bad_op_is_refused_while_tracing(device, body, message):
    with pytest.raises(InvalidArgumentError, match=message):
        paradev.function(lambda x: body(device, x)).graph(np.ones(2))


def test_only_the_graph_of_a_function_can_be_called(device):
    with pytest.raises(FailedPreconditionError, match="not the graph of a function"):
        Graph(device)()


def test_a_node_with_several_outputs_is_fetched_by_one_of_them(device):
    graph = paradev.function(lambda x: device.all_reduce((x, x))).graph(np.ones(2))
    with pytest.raises(NotFoundError, match="Did you mean 'all_reduce:"):
        graph.run("all_reduce")


def test_an_unknown_number_of_axes_still_gives_lengths(device):
    with Graph(device) as graph:
        x = graph.placeholder(np.float64, name="x")
        mean = x.sum() / x.shape[0]
        with pytest.raises(FailedPreconditionError, match=r"number of axes .* is not known"):
            len(x.shape)
        with pytest.raises(FailedPreconditionError, match=r"value of .* is not known"):
            len(x)
    assert graph.run(mean, {"x": [1.0, 3.0]}).item() == 2
