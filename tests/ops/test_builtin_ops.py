"""Every built-in op gives numpy's value, and knows numpy's dtype before it runs."""

import operator
import pickle
import threading
import warnings

import ml_dtypes
import numpy as np
import pytest
from executor.support import assert_same, fails, held_until
from optree import tree_leaves

import paradev
from paradev.collectives.catalog import COLLECTIVES
from paradev.ops import registry
from paradev.ops.builtin import compositions

DTYPES = ["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", ml_dtypes.bfloat16]
SHAPES = [(), (0,), (1,), (3,), (1, 3), (3, 3), (3, 3), (0, 3), (2, 3, 3)]
OPERATORS = (
    "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift lt le gt ge eq ne"
)
CASES = 60


def scatter_add(x, index, values):
    """numpy's answer for plain arrays, and ours for tensors."""
    if isinstance(x, paradev.ParallelTensor):
        return paradev.scatter_add(x, index, values)
    dtype = np.result_type(x, values)
    result = x.astype("f4" if dtype in ("f2", ml_dtypes.bfloat16) else dtype)
    np.add.at(result, index, np.asarray(values, dtype))
    return result.astype(dtype)


FUNCTIONS = {"getitem": operator.getitem, "scatter_add": scatter_add}
FUNCTIONS |= {op.name: f for f, (op, _) in registry.numpy_functions.items() if op.is_builtin}
COMPOSED = {function.__name__: function for function in compositions.functions}


class Draw:
    def __init__(self, name):
        self.rng = np.random.default_rng(list(name.encode()))

    def one(self, *choices):
        return choices[int(self.rng.random() * len(choices))]

    def array(self, shape=None):
        shape, dtype = self.one(*SHAPES) if shape is None else shape, np.dtype(self.one(*DTYPES))
        values = self.rng.uniform(-4 * (dtype.kind not in "ub"), 5, shape)
        if dtype.kind == "c":
            values = values + 1j * self.rng.normal(size=shape)
        return np.asarray(values > 2 if dtype.kind == "b" else values).astype(dtype)

    def operand(self):
        return self.array() if self.rng.random() < 0.75 else self.one(2, -3, 300, 1.5, 1j, True)

    def axis(self):
        return self.one(0, 0, -1, 1)

    def some(self, **attrs):
        return {name: value for name, value in attrs.items() if self.one(True, False)}


def draw_call(name, draw):
    """The arguments of the numpy function of that name."""
    x, dtype = draw.array(), draw.one(*DTYPES)
    function = (FUNCTIONS | COMPOSED)[name]
    if isinstance(function, np.ufunc) and name in FUNCTIONS:
        operands = draw.one([x, draw.operand()], [draw.operand(), x]) if function.nin > 1 else [x]
        return function, operands, draw.one({}, {}, {}, {"dtype": dtype})
    along = draw.some(axis=draw.one(draw.axis(), None, (0, 1)), keepdims=True)
    mask, rows = np.array([True, False, True]), np.array([2, 0, 0])
    key = draw.one(0, -1, slice(1, None), (..., None), mask, rows, [], [1], (rows, 1), (), ...)

    def alike():
        return [x, draw.array(x.shape), draw.array(x.shape)]

    arguments, attrs = {
        **dict.fromkeys(["max", "min", "argmax", "argmin", "any", "all"], lambda: ([x], along)),
        **dict.fromkeys(["sum", "prod", "mean"], lambda: ([x], along | draw.some(dtype=dtype))),
        **dict.fromkeys(["var", "std"], lambda: ([x], along | draw.some(dtype=dtype, ddof=1))),
        **dict.fromkeys(["zeros_like", "ones_like"], lambda: ([x], draw.some(dtype=dtype))),
        **dict.fromkeys(["dot", "outer"], lambda: ([x, draw.operand()], {})),
        **dict.fromkeys(["concatenate", "stack"], lambda: ([alike()], draw.some(axis=draw.axis()))),
        "where": lambda: ([x, draw.operand(), draw.operand()], {}),
        "clip": lambda: (
            draw.one([x, draw.operand(), None], [x, 1, draw.operand()], [2, x, 3]),
            {},
        ),
        "astype": lambda: ([x, dtype], {}),
        "reshape": lambda: ([x, draw.one(-1, (3, -1), (1, -1))], {}),
        "ravel": lambda: ([x], {}),
        "transpose": lambda: ([x], draw.some(axes=(1, 0))),
        "swapaxes": lambda: ([x, 0, draw.axis()], {}),
        "expand_dims": lambda: ([x, draw.axis()], {}),
        "squeeze": lambda: ([x], draw.some(axis=0)),
        "broadcast_to": lambda: ([x, (2, 3, 3)], {}),
        "getitem": lambda: ([x, key], {}),
        "scatter_add": lambda: ([x, draw.one(0, rows, mask), draw.one(2, 1.5, draw.array(()))], {}),
        **dict.fromkeys(["amax", "amin"], lambda: ([x], along)),
        **dict.fromkeys(["round", "around"], lambda: ([x], draw.some(decimals=1))),
        **dict.fromkeys(["copy", "matrix_transpose"], lambda: ([x], {})),
        **dict.fromkeys(
            ["flip", "sort"], lambda: ([x], draw.some(axis=draw.one(draw.axis(), None)))
        ),
        **dict.fromkeys(["tril", "triu", "diag"], lambda: ([x], draw.some(k=draw.one(1, -1)))),
        **dict.fromkeys(["diagonal", "trace"], lambda: ([x], draw.some(offset=1, axis2=-1))),
        **dict.fromkeys(
            ["split", "array_split"], lambda: ([x, draw.one(2, 3, [1, 2])], {"axis": -1})
        ),
        "argsort": lambda: ([x], draw.some(axis=draw.axis(), stable=True)),
        "cumsum": lambda: ([x], draw.some(axis=draw.axis(), dtype=dtype)),
        "moveaxis": lambda: ([x, 0, draw.axis()], {}),
        "tensordot": lambda: ([x, draw.array(), draw.one(0, 1, 2, ([0], [-1]))], {}),
        "vdot": lambda: ([x, draw.array(x.shape)], {}),
        "einsum": lambda: (
            [draw.one("...i,...i", "ij,jk->ki", "...,...->..."), x, draw.array(x.shape)],
            {},
        ),
        "take": lambda: ([x, draw.one(0, rows)], draw.some(axis=draw.axis(), mode="wrap")),
        "take_along_axis": lambda: ([x, rows.reshape((1,) * (x.ndim - 1) + (3,)), -1], {}),
        "repeat": lambda: ([x, draw.one(2, rows)], draw.some(axis=draw.axis())),
        "tile": lambda: ([x, draw.one(2, (2, 1))], {}),
        "roll": lambda: ([x, -1], draw.some(axis=draw.axis())),
        "pad": lambda: (
            [x, draw.one(1, (0, 2))],
            draw.some(mode=draw.one("edge", "wrap", "reflect")),
        ),
        "full_like": lambda: ([x, draw.one(2, 1.5)], draw.some(dtype=dtype)),
        **dict.fromkeys(
            ["inv", "det", "slogdet"], lambda: ([draw.array(draw.one(x.shape, (3, 3)))], {})
        ),
        **dict.fromkeys(["atleast_1d", "atleast_2d"], lambda: (draw.one([x], [x, 2]), {})),
        **dict.fromkeys(["hstack", "vstack", "column_stack"], lambda: ([alike()], {})),
        **dict.fromkeys(["ptp", "count_nonzero"], lambda: ([x], along)),
        **dict.fromkeys(["inner", "result_type"], lambda: ([x, draw.operand()], {})),
        **dict.fromkeys(
            ["isclose", "allclose", "array_equal"],
            lambda: ([spoilt(x), draw.one(spoilt(x), x, 2)], draw.some(equal_nan=True)),
        ),
        "nan_to_num": lambda: ([spoilt(x.real)], draw.some(nan=2, posinf=3.5)),
        "solve": lambda: ([draw.array(draw.one((3, 3), (2, 3, 3))), x], {}),
        "append": lambda: ([x, draw.one(draw.array(x.shape), 2.5)], draw.some(axis=draw.axis())),
        "diff": lambda: ([x], draw.some(n=2, axis=draw.axis())),
        "vecdot": lambda: ([x, draw.array(x.shape)], draw.some(axis=0)),
        "norm": lambda: ([x], draw.one(along, {"ord": draw.one(0, 1, 3, -np.inf), "axis": -1})),
    }[name]()
    return function, arguments, attrs


def spoilt(x):
    if x.dtype.kind != "f":
        return x
    return np.select([x > 4, x > 3, x < -3], [np.inf, np.nan, -np.inf], x).astype(x.dtype)


def on_device(device, value):
    if isinstance(value, list | tuple):
        return type(value)(on_device(device, item) for item in value)
    return device.tensor(value) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("name", FUNCTIONS)
def test_op_agrees_with_numpy(name):
    draw, compared = Draw(name), 0
    with (
        paradev.ParallelDevice() as direct,
        paradev.ParallelDevice(is_async=True) as queued,
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
    ):
        for _ in range(CASES):
            function, arguments, attrs = draw_call(name, draw)
            try:
                expected = np.asarray(function(*arguments, **attrs))
            except (TypeError, ValueError, IndexError, OverflowError):
                with pytest.raises(paradev.InvalidArgumentError, match=name):
                    function(*on_device(direct, arguments), **attrs)
                continue
            compared += 1
            placed = on_device(direct, arguments)
            for _ in "checked", "cached":
                assert_same(function(*placed, **attrs), expected)
            with paradev.Graph(direct):
                assert function(*placed, **attrs).dtype == expected.dtype, (arguments, attrs)
            if compared % 8 != 1:  # The queue costs most of the time.
                continue
            gate = threading.Event()
            queued.execute("hooked", 0, hook=held_until(gate))
            try:
                result = function(*on_device(queued, arguments), **attrs)
                assert (result.dtype, "pending" in repr(result)) == (expected.dtype, True), (
                    arguments,
                    attrs,
                )
            finally:
                gate.set()
            assert_same(result, expected)
    assert compared >= 5


@pytest.mark.parametrize("name", COMPOSED)
def test_a_function_made_of_ops_agrees_with_numpy(name):
    draw, compared = Draw(name), 0
    with paradev.ParallelDevice() as device, warnings.catch_warnings(action="ignore"):
        for _ in range(CASES):
            function, arguments, attrs = draw_call(name, draw)
            if any(getattr(x, "dtype", 0) == ml_dtypes.bfloat16 for x in tree_leaves(arguments)):
                continue  # numpy gives a dtype that is not its own no common treatment.
            try:
                expected = function(*arguments, **attrs)
            except (TypeError, ValueError, IndexError):
                continue
            compared += 1
            found = function(*on_device(device, arguments), **attrs)
            if isinstance(expected, bool | np.dtype):
                assert (found, type(found)) == (expected, type(expected))
                continue
            for tensor, array in zip(tree_leaves(found), tree_leaves(expected), strict=True):
                array = np.asarray(array)
                rounding = 4 * np.finfo(array.dtype).eps if array.dtype.kind in "fc" else 0
                np.testing.assert_allclose(tensor, array, rounding, strict=True)
    assert compared >= 5


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_work_from_either_side(device, name):
    function = getattr(operator, name)
    left, right = np.array([[1, 2], [3, 4]]), np.array([[4, 2], [1, 3]])
    for pair in (device.tensor(left), right), (left, device.tensor(right)):
        assert_same(function(*pair), function(left, right))
    if name != "matmul":
        assert_same(function(3, device.tensor(right)), function(3, right))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: (-x, +x, abs(x), ~x, x.T, x.ravel(), x[:1].squeeze(), x.astype("f4")),
        lambda x: (x.reshape(3, 2), x.reshape((3, 2)), x.transpose(1, 0), x.transpose()),
        lambda x: (x.sum(0), x.prod(), x.mean(1), x.max(), x.min(0), x.var(), x.std(ddof=1)),
        lambda x: (x.argmax(1), x.argmin(), x.any(), x.all(0), x.clip(min=0), x.dot(x.T)),
        lambda x: (x.mT, x.flatten(), x.swapaxes(0, 1), x.copy(), x.take([2, 0], 1), x.repeat(2)),
        lambda x: (x.cumsum(1), x.diagonal(), x.trace(), x.round(), x.argsort(), x.conj()),
        lambda x: (*divmod(x, 3), *divmod(9, x[1]), np.linalg.norm(x[0], 1), x * (4 in x)),
        lambda x: [x * (x.tolist() == [[2, -1, 0], [-7, 4, 5]])],
        lambda x: [x[0, 0] * part for part in np.split(np.arange(4), x[0, :1])],
        lambda x: (x[x > 0], x[:, : x[0, 0]], x[np.arange(2), x.argmax(1)], *x),
    ],
)
def test_methods_are_those_of_an_array(device, use):
    x = np.array([[2, -1, 0], [-7, 4, 5]])
    for result, expected in zip(use(device.tensor(x)), use(x), strict=True):
        assert_same(result, expected)


@pytest.mark.parametrize(
    "use", [lambda x, d: x.astype(d), lambda x, d: np.add(x, x, dtype=d), lambda x, d: x.sum(0, d)]
)
def test_no_op_makes_a_tensor_of_objects(device, use):
    x = device.tensor([1.0, 2.0])
    use(x, np.float32)
    with pytest.raises(paradev.InvalidArgumentError, match="Python objects"):
        use(x, object)


def test_what_is_not_an_op_says_what_to_do(device):
    x = device.tensor([1.0, 2.0])
    with pytest.raises(paradev.NotFoundError, match="Did you mean 'matmul'"):
        device.execute("matmult", x, x)
    with fails(device, paradev.InvalidArgumentError, r"add\(float64\[2\], float64\[3\]\)"):
        x + np.zeros(3)


def test_an_op_runs_under_the_errstate_of_its_call(device):
    with fails(device, FloatingPointError), np.errstate(divide="raise"):
        np.log(device.tensor([0.0]))


@pytest.mark.parametrize(
    ("use", "why"),
    [
        (lambda x: np.array_split(x, 0), "larger than 0"),
        (lambda x: np.diff(x, -1), "non-negative"),
    ],
)
def test_a_function_made_of_ops_refuses_what_numpy_does(device, use, why):
    with fails(device, paradev.InvalidArgumentError, why):
        use(device.tensor(np.eye(2)))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: paradev.logsumexp(x, 1),
        lambda x: paradev.scatter_add(x, [1, 1], 2.0),
        lambda x: paradev.uniform_like(x, (1, 2)),
        lambda x: paradev.normal_like(x, 3),
    ],
)
def test_an_op_that_numpy_lacks_takes_plain_arrays_too(device, use):
    x = np.eye(2, dtype=np.float32)
    assert type(use(x)) is np.ndarray
    assert_same(use(device.tensor(x)), use(x))


def test_a_plain_array_is_refused_as_a_tensor_would_be():
    with pytest.raises(paradev.InvalidArgumentError, match=r"logsumexp: .*axis 3"):
        paradev.logsumexp(np.eye(2), 3)
    with pytest.raises(paradev.InvalidArgumentError, match="a seed is made of integers"):
        paradev.uniform_like(np.eye(2), 0.5)


def test_every_collective_is_an_op_with_its_record():
    for name, record in COLLECTIVES.items():
        op = registry.find(name)
        assert (op.collective, op.is_collective, op.signature) == (record, True, record.signature)


def test_a_built_in_kernel_can_be_pickled():
    reductions = "all any argmax argmin max mean min prod std sum var"  # Theirs are closures.
    for op in registry.all_ops():
        if op.is_builtin and op.name not in reductions.split():
            listed = paradev.list_kernels(op.name, "CPU")
            found = pickle.loads(pickle.dumps(listed))
            assert [k.function for k in found] == [k.function for k in listed]
