"""An op is held to its definition, and so are its kernels."""

import numpy as np
import pytest
from executor.support import assert_same, fails

import paradev
from paradev import Attr, InternalError, InvalidArgumentError
from paradev.ops import schema_pb2

X = np.arange(6.0)
UNARY = {"inputs": {"x": "T"}, "outputs": {"y": "T"}, "types": {"T": ["float32", "float64"]}}


def window_shape(x, shift, width, how):
    if x[0] % width:
        raise ValueError("the width must divide the length")
    return (x[0] // width,)


@pytest.fixture
def window():
    paradev.define_op(
        "window",
        **UNARY | {"inputs": {"x": "T", "shift": "T"}},
        attrs={"width": int, "how": Attr(str, "sum", ["sum", "max"])},
        shape=window_shape,
        gradient=lambda g, y, x, shift, width, how: (np.repeat(g, width), {"sum": g}[how]),
    )
    calls = []

    @paradev.register_kernel("window")
    def kernel(x, shift, *, width, how):
        calls.append(shift.dtype)
        return getattr(x.reshape(-1, width), how)(1) + shift

    return calls


def test_defaults_are_filled_in_and_a_scalar_takes_its_inputs_type(device, window):
    x = X.astype(np.float32)
    assert_same(device.execute("window", x, 1, width=2), np.float32([2, 6, 10]))
    assert_same(device.execute("window", X, 0.5, width=3, how="max"), [2.5, 5.5])
    assert window == [np.float32, np.float64]
    found = paradev.grad(lambda x: device.execute("window", x, 1, width=2) @ X[:3])
    assert_same(found(device.tensor(X)), np.repeat(X[:3], 2))


@pytest.mark.parametrize(
    ("inputs", "attrs", "why"),
    [
        ((X,), {"width": 2}, "missing a required"),
        ((X, 1), {}, "width"),
        ((X, 1), {"width": 2, "size": 1}, "size"),
        ((X, 1), {"width": 2.0}, "width must be of type int"),
        ((X, 1), {"width": True}, "width must be of type int"),
        ((X, 1), {"width": 2, "how": "min"}, "how must be one of sum, max, not min"),
        ((X.astype(int), 1), {"width": 2}, "x must be one of float32, float64"),
        ((X, np.float32(1)), {"width": 2}, r"shift must be float64 \(T\)"),
        ((X, 1j), {"width": 2}, "shift must be float64"),
        ((X, 1), {"width": 4}, r"shapes \[6\], \[\]: the width must divide"),
    ],
)
def test_a_bad_call_never_reaches_the_kernel(device, window, inputs, attrs, why):
    device.execute("window", X, 1, width=2).numpy()
    with fails(device, InvalidArgumentError, why):
        device.execute("window", *inputs, **attrs)
    assert len(window) == 1


@pytest.mark.parametrize(
    ("kernel", "why"), [(lambda x: x[1:], r"shape \[5\].*\[6\]"), (np.isnan, "gave bool")]
)
def test_a_kernel_is_held_to_the_rules(device, kernel, why):
    paradev.define_op("same", **UNARY, shape=lambda x: x)
    paradev.register_kernel("same")(kernel)
    with fails(device, InternalError, why):
        device.execute("same", X)


def test_a_trace_takes_shapes_from_the_rule_without_running_the_kernel(device, window):
    @paradev.function
    def centred(x):
        y = device.execute("window", x, 0, width=2)
        assert (y.shape, window) == ((3,), [])
        return y / len(y)

    assert_same(centred(device.tensor(X)), np.array([1, 5, 9]) / 3)


def test_many_inputs_several_outputs_and_a_dtype_attribute(device):
    paradev.define_op(
        "tally",
        inputs={"*xs": "T"},
        outputs={"total": "to", "count": "int32"},
        types={"T": None},
        attrs={"to": Attr("dtype", "float32"), "skip": Attr(list[int], [])},
        shape=lambda *xs, **attrs: [xs[0], ()],
    )

    @paradev.register_kernel("tally")
    def tally(*xs, to, skip):
        kept = [x for index, x in enumerate(xs) if index not in skip]
        return sum(kept).astype(to), np.int32(len(kept))

    total, count = device.execute("tally", X, X, 2 * X, to="int8", skip=[0])
    assert_same(total, np.int8(3 * X))
    assert_same(count, np.int32(2))


def test_a_defined_op_differentiates_plain_arrays():
    paradev.define_op("cube_root", **UNARY, numpy=np.cbrt, gradient=lambda g, y, x: g / (3 * y * y))
    paradev.register_kernel("cube_root")(np.cbrt)
    np.testing.assert_allclose(paradev.grad(np.cbrt)(np.float64(8)), 1 / 12)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"inputs": ["x"]}, "inputs must be a dict"),
        ({"inputs": {"x": "U"}}, "the type of x is 'U'"),
        ({"inputs": {"x": "object"}}, "the type of x"),
        ({"inputs": {"x": "float32"}}, "no input has the type T"),
        ({"inputs": {"*xs": "T", "z": "T"}}, r"'\*xs' cannot be the name"),
        ({"outputs": {"x": "T"}}, "'x' is taken"),
        ({"types": {"T": []}}, "not empty"),
        ({"types": {"T": ["real"]}}, "'real' is not one"),
        ({"attrs": {"n": dict}}, "an attribute's type is one of"),
        ({"attrs": {"lambda": int}}, "cannot be the name"),
        ({"shape": (3,)}, "shape must be a function"),
    ],
)
def test_a_bad_definition_is_refused_and_leaves_nothing(change, why):
    with pytest.raises(InvalidArgumentError, match=f"the definition of bad: .*{why}"):
        paradev.define_op("bad", **UNARY | change)
    with pytest.raises(paradev.NotFoundError):
        paradev.list_ops("bad")


def test_a_default_must_be_allowed_and_a_name_free():
    with pytest.raises(InvalidArgumentError, match="must be one of 1, 2, not 3"):
        Attr(int, 3, [1, 2])
    with pytest.raises(paradev.AlreadyExistsError):
        paradev.define_op("add", **UNARY)


def test_listings_survive_protobuf(window):
    paradev.register_kernel("window", "GPU", dtypes={"T": ["float32"]}, priority=7)(print)
    ops = schema_pb2.OpList.FromString(paradev.list_ops(proto=True).SerializeToString())
    assert [op.name for op in ops.op] == [op.name for op in paradev.list_ops()]
    by_name = {op.name: op for op in ops.op}
    assert [attr.name for attr in by_name["sum"].attr] == ["axis", "dtype", "keepdims"]
    op = by_name["window"]
    assert [(arg.name, arg.type_attr) for arg in op.input_arg] == [("x", "T"), ("shift", "T")]
    width, how = op.attr
    assert (width.type, width.HasField("default_value")) == ("int", False)
    assert (how.default_value.s, [value.s for value in how.allowed_values]) == (
        "sum",
        ["sum", "max"],
    )
    assert op.type[0].allowed == ["float32", "float64"]
    first, second = paradev.list_kernels("window", proto=True).kernel
    assert (first.device_type, first.priority, second.device_type) == ("GPU", 7, "CPU")
    assert {c.name: c.allowed for c in first.constraint} == {"x": ["float32"], "shift": ["float32"]}


def test_a_listing_of_version_1_still_reads():
    saved = b"\x08\x01\x12\x1c\n\x03add\x12\x03CPU\x1a\x0e\n\x02x1\x12\x08bfloat16 \x02"
    (kernel,) = schema_pb2.KernelList.FromString(saved).kernel
    paradev.register_kernel("add", dtypes={"x1": ["bfloat16"]}, priority=2)(print)
    assert paradev.list_kernels("add", "cpu", proto=True).kernel[0] == kernel


def test_a_shape_rule_must_give_shapes(device):
    paradev.define_op("odd", inputs={"x": "int8"}, outputs={"y": "int8"}, shape=lambda x: "wide")
    paradev.register_kernel("odd")(lambda x: x)
    with fails(device, paradev.InternalError, "must give a shape for each of its 1 outputs"):
        device.execute("odd", 1)


def test_a_scalar_takes_the_widest_type_and_must_fit_it(device):
    types = {"T": ["int8", "int16", "float32"]}
    paradev.define_op("same", inputs={"x": "T"}, outputs={"y": "T"}, types=types)
    paradev.register_kernel("same")(lambda x: x)
    assert device.execute("same", 300).dtype == np.int16
    with fails(device, paradev.InvalidArgumentError, "70000"):
        device.execute("same", 70000)


def test_something_must_give_an_outputs_type(device):
    attrs = {"to": paradev.Attr("dtype", default=None)}
    paradev.define_op("cast", inputs={"x": "int8"}, outputs={"y": "to"}, attrs=attrs)
    with fails(device, paradev.InvalidArgumentError, "no input or attribute gives the type to"):
        device.execute("cast", 1)


@pytest.mark.parametrize(
    ("default", "field"),
    [
        (None, None),
        (False, "b"),
        (0, "i"),
        (0.0, "f"),
        ("", "s"),
        (np.dtype("int8"), "dtype"),
        ((), "list"),
        (len, "function"),
        (2**70, "other"),
    ],
)
def test_a_listing_keeps_even_an_empty_default(default, field):
    paradev.define_op("held", inputs={}, outputs={}, attrs={"a": paradev.Attr("any", default)})
    (attr,) = paradev.list_ops("held", proto=True).op[0].attr
    assert attr.HasField("default_value")
    assert attr.default_value.WhichOneof("value") == field
