"""numpy's functions, ufuncs and methods that have no op."""

import collections
import io

import numpy as np
import pytest
from executor.support import assert_same, fails
from jobs import start_program
from ops import everyday

import paradev
from paradev import FailedPreconditionError, InvalidArgumentError, UnimplementedError

X = np.array([3.0, -1.0, 2.0, 0.5])


@pytest.fixture
def plain():
    with paradev.ParallelDevice() as device:
        yield device


def test_everyday_expressions_give_numpys_answers(device):
    assert everyday.failures(device) == {}


@pytest.mark.job
@pytest.mark.slow
def test_they_do_so_on_every_rank_under_a_controller_and_in_a_graph(tmp_path):
    with start_program(tmp_path, [everyday.__file__], 2) as job:
        result = job.finish(240)
    assert (result.code, result.lines(0), result.lines(1)) == (0, ["{}", "{} {}"], ["{}"]), result


@pytest.mark.parametrize(
    "write",
    [
        lambda t, a: np.copyto(t, a),
        lambda t, a: np.copyto(a, t),
        lambda t, a: np.put(t, 0, 1),
        lambda t, a: np.putmask(a, t > 0, 1),
        lambda t, a: np.fill_diagonal(t.reshape(2, 2), 0),
        lambda t, a: np.nan_to_num(t, copy=False),
        lambda t, a: np.median(t, overwrite_input=True),
        lambda t, a: np.cbrt(t, t),
        lambda t, a: np.cumprod(t, 0, None, a),
        lambda t, a: np.add.accumulate(t, out=a),
        lambda t, a: np.fft.fft(t, out=a),
        lambda t, a: np.maximum.at(t, [0], 9),
        lambda t, a: np.add.at(a, [0], t[0]),
        lambda t, a: t.byteswap(inplace=True),
        lambda t, a: t.sort(),
        lambda t, a: t.fill(0),
        lambda t, a: t.setflags(write=True),
    ],
)
def test_a_call_that_writes_is_refused_and_changes_nothing(plain, write):
    t, a = plain.tensor(X), np.zeros(4)
    with pytest.raises((InvalidArgumentError, UnimplementedError), match=r"immutable|no out="):
        write(t, a)
    assert (t.tolist(), a.any()) == (X.tolist(), False)


def test_a_result_shares_no_memory_with_a_plain_argument(plain):
    a = np.zeros(4)
    _, found = np.broadcast_arrays(plain.tensor(X), a)
    a += 1
    assert_same(found, np.zeros(4))


def test_errors_name_the_call_and_leave_the_device_usable(device):
    t = device.tensor(X)
    with fails(device, InvalidArgumentError, r"numpy.linalg.eigh\(float64\[4\]\).*dimensional"):
        np.linalg.eigh(t)
    with fails(device, InvalidArgumentError, "cannot reshape"):
        np.median(t.reshape(3))
    with fails(device, InvalidArgumentError, "in a list or a tuple"):
        np.dstack(collections.UserList([t, t]))
    with fails(device, FloatingPointError), np.errstate(divide="raise"):
        np.divide.accumulate(t - 2)
    assert_same(np.median(t), np.median(X))


def test_files_are_written_here_and_what_reads_a_tensor_still_gives_an_array(plain):
    t, file = plain.tensor(X), io.BytesIO()
    np.save(file, t)
    assert np.load(io.BytesIO(file.getvalue())).tolist() == X.tolist()
    assert (t.tobytes(), t.item(1), t.strides) == (X.tobytes(), -1, (8,))
    assert np.shares_memory(t, t.numpy())
    for use in np.asarray, np.vectorize(abs), np.ones((2, 4)).dot, lambda x: np.median([x, x], 0):
        np.testing.assert_array_equal(found := use(t), use(X))
        assert type(found) is np.ndarray


# Derivatives


def forward(function):
    return lambda x: paradev.jvp(function, (x,), (np.ones(4),))[1]


WAYS = {
    "reverse": paradev.grad,
    "forward": forward,
    "reverse of a graph": lambda f: paradev.grad(paradev.function(f)),
    "forward of a graph": lambda f: forward(paradev.function(f)),
    "graph of reverse": lambda f: paradev.function(paradev.grad(f)),
    "graph of forward": lambda f: paradev.function(forward(f)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.sum() + np.median(x), "numpy.median"),
        (lambda x: np.exp(np.cbrt(x)).sum(), "cbrt"),
        (lambda x: np.add.reduce(x), "add.reduce"),
        (lambda x: abs(2 * np.fft.fft(x)).sum(), "numpy.fft.fft"),
        (lambda x: np.modf(x)[1].sum(), "modf"),
        (lambda x: x.sum(where=x > 0), "numpy.sum"),
    ],
)
def test_a_derivative_through_one_is_an_error_that_names_it(plain, way, function, name):
    with pytest.raises(UnimplementedError, match=f"{name} has no derivative"):
        WAYS[way](function)(plain.tensor(X))


@pytest.mark.parametrize("way", WAYS)
def test_one_that_is_off_the_path_or_gives_integers_does_no_harm(plain, way):
    def loss(x):
        x = x + 0 * np.digitize(abs(np.fft.fft(x) * np.percentile(x, 30)), [1])
        chosen = x[np.flatnonzero(x > np.median(x))].sum()
        return chosen + x @ np.digitize(x, [0, 1]) * np.ptp(np.cbrt(paradev.stop_gradient(x)))

    expected = (np.median(X) < X) + np.digitize(X, [0, 1]) * np.ptp(np.cbrt(X))
    found = WAYS[way](loss)(plain.tensor(X))
    np.testing.assert_allclose(found, expected if "reverse" in way else expected.sum())


def test_plain_arrays_are_differentiated_alike():
    assert paradev.grad(lambda x: x[np.argpartition(x, 0)[0]])(X).tolist() == [0, 1, 0, 0]
    with pytest.raises(UnimplementedError, match=r"numpy\.median"):
        paradev.grad(np.median)(X)


def test_a_custom_gradient_gives_it_one(plain):
    cbrt = paradev.custom_gradient(lambda g, y, x: g / (3 * y * y))(lambda x: np.cbrt(x))
    assert paradev.grad(cbrt)(plain.tensor(8.0)).item() == pytest.approx(1 / 12)


def test_no_derivative_is_lost_in_a_callback_or_an_object(plain):
    constant = plain.tensor(X)
    for loss in [
        lambda x: np.apply_along_axis(lambda row: row * x, 0, constant).sum(),
        lambda x: np.frompyfunc(abs, 1, 1)(x).sum(),
        lambda x: x.view([("field", float)]).view(float).sum(),
    ]:
        with pytest.raises(FailedPreconditionError, match="would lose its derivative"):
            paradev.grad(loss)(plain.tensor(X))


# Graphs


def test_a_ufunc_needs_one_trace_and_shapes_are_known_or_symbolic(plain):
    traces = []

    @paradev.function
    def root(x):
        traces.append(x)
        return np.cbrt(x)

    @paradev.function
    def counts(x):
        return len(np.fft.rfft(x)) + x[0] * np.unique(x).shape[0]

    for x in X, np.ones(6):
        assert_same(root(plain.tensor(x)), np.cbrt(x))
        assert_same(counts(plain.tensor(x)), counts.__wrapped__(x))
    assert len(traces) == 1


def test_a_dtype_may_depend_on_the_values(plain):
    eigenvalues = paradev.function(lambda x: np.linalg.eigvals(x))
    for x in np.eye(2), np.array([[0.0, 1.0], [-1.0, 0.0]]):
        assert_same(eigenvalues(plain.tensor(x)), np.linalg.eigvals(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.apply_along_axis(abs, 0, x), "cannot hold a function"),
        (lambda x: np.array2string(x), "only running can tell"),
        (lambda x: np.array_equiv(x, X), "gave True, but the graph was made for False"),
        (lambda x: np.linalg.eigh(x), "(?s)two-dimensional.*made-up values"),
    ],
)
def test_what_a_graph_cannot_hold_is_an_error(plain, function, message):
    with pytest.raises(InvalidArgumentError, match=message):
        paradev.function(function)(plain.tensor(X))


def test_an_export_says_how_to_make_an_op(plain):
    graph = paradev.function(lambda x: np.median(x)).graph(plain.tensor(X))
    with pytest.raises(InvalidArgumentError, match=r"numpy.median has no op.*register_op"):
        graph.export()
