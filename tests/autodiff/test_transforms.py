"""grad, jvp and custom gradients, and the ops that numpy lacks."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from autodiff.checker import check
from autodiff.transformer import initial_weights, loss_of
from executor.support import assert_same

import paradev
from paradev import custom_gradient, grad, jvp, value_and_grad

TOKENS = np.random.default_rng(0).integers(11, size=(2, 6))


def test_plain_values_give_plain_values_with_no_device():
    weights = {"w": np.array([1, 2], "f4"), "more": [3.0, None], "unused": np.ones(2)}
    (value, aux), found = value_and_grad(
        lambda p, scale: ((p["w"] ** 2).sum() * p["more"][0] * scale, {"w": -p["w"], "note": "a"}),
        has_aux=True,
    )(weights, scale=2)
    assert (value, type(value), aux["note"], type(aux["w"])) == (30, np.float64, "a", np.ndarray)
    np.testing.assert_array_equal(found["w"], np.array([12, 24], "f4"), strict=True)
    np.testing.assert_array_equal(found["unused"], np.zeros(2), strict=True)
    assert found["more"] == [10, None]
    found["w"] += 1


def test_a_watched_array_is_replaced_by_a_stand_in(device):
    with paradev.GradientTape() as tape:
        w = tape.watch(np.array([1.0, 2.0]))
        y = device.mirror(w) * w
    found = tape.gradient(y, w)
    np.testing.assert_array_equal(found, np.array([2.0, 4.0]), strict=True)
    assert type(found) is np.ndarray


def test_transformations_nest_without_confusing_their_variables(device):
    assert grad(grad(grad(np.sin)))(1.0) == -np.cos(1.0)
    assert jvp(grad(lambda x: x**3), (2.0,), (0.5,)) == (12, 6)
    assert grad(lambda x: jvp(np.square, (x,), (x,))[1])(3.0) == 12
    x = device.tensor(3.0)
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(x).item() == 1
    assert [g.item() for g in grad(lambda a, b: a * b * b * x, (0, -1))(x, x)] == [27, 54]


def test_a_transformer_in_numpy_style_just_works(device):
    weights = initial_weights()
    value, _ = value_and_grad(loss_of)(device.mirror(weights), device.shard(TOKENS))
    assert value.item() == pytest.approx(loss_of(weights, TOKENS), rel=1e-12)
    shapes = [w.shape for w in weights.values()]
    check(
        device,
        lambda *w: loss_of({k: v - 0.5 for k, v in zip(weights, w, strict=True)}, TOKENS),
        *shapes,
    )
    assert {g.dtype for g in grad(loss_of)(initial_weights("f4"), TOKENS).values()} == {
        np.dtype("f4")
    }


def test_a_step_sums_the_gradients_of_its_shards(device):
    state = paradev.State({"weights": initial_weights()})
    for step in device.steps(state, 1):
        with step:
            found = step.sum(lambda rows: grad(loss_of)(state.weights, rows[None]), TOKENS)
    for name, expected in grad(loss_of)(state.weights, TOKENS).items():
        np.testing.assert_allclose(found[name], 2 * expected, atol=1e-12)


def test_a_trace_knows_the_shapes_of_solutions_and_inverses(device):
    def function(a):
        return np.vstack([np.linalg.solve(a, a[0]), np.linalg.inv(a)])

    a = np.array([[2.0, 1.0], [0.5, 3.0]])
    assert_same(paradev.function(function)(device.tensor(a)), function(a))


def test_ties_are_shared_and_zeros_give_no_nan():
    x = np.array([0.0, 2.0, 2.0])
    for function, expected in [
        (np.max, [0, 0.5, 0.5]),
        (lambda x: np.maximum(x, 0), [0.5, 1, 1]),
        (lambda x: np.clip(x, 0, 1), [1, 0, 0]),
        (np.abs, [0, 1, 1]),
        (np.prod, [4, 0, 0]),
        (lambda x: x**0 + x**1 + x ** np.arange(3), [1, 2, 5]),
        (lambda x: 0.0 ** (x + 1), [0, 0, 0]),
        (lambda x: x[:0].sum() + x[:0, None].mean(1).sum(), [0, 0, 0]),
    ]:
        np.testing.assert_array_equal(grad(function)(x), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_gradient_counts_every_use(dtype):
    x, repeats = np.ones(2, dtype), np.arange(8192) % 2
    for use in (
        lambda x: np.zeros((4096, 2), dtype) + x,
        lambda x: x[repeats],
        lambda x: x.take(repeats),
    ):
        np.testing.assert_array_equal(grad(use)(x), np.full(2, 4096, dtype), strict=True)
    assert grad(lambda x: x.mean() * 1024)(np.ones(2**17, dtype))[0] == 2**-7


@pytest.mark.parametrize(("dtype", "mask"), [("f2", -1e4), ("f4", -1e9), ("f8", -1e30)])
def test_the_shares_of_a_row_that_is_all_masked_add_up_to_one(dtype, mask):
    x = np.array([[mask, mask], [0, mask]], dtype)
    for function in lambda x: paradev.logsumexp(x, -1), lambda x: np.logaddexp(*x.T):
        np.testing.assert_allclose(grad(function)(x), [[0.5, 0.5], [1, 0]], 1e-3)


def test_what_the_caller_changes_after_an_op_does_not_change_its_gradient():
    def function(x):
        scales, picks, shift = np.array([1.0, 2.0, 4.0]), np.array([0, 1]), [1]
        y = np.roll(x * scales, shift, 0)[picks]
        scales[:], picks[:], shift[0] = 0, 2, 2
        return y

    assert grad(function)(np.ones(3)).tolist() == [1, 0, 4]


@custom_gradient(lambda g, y, x: g * np.exp(-x * x) * 2 / np.sqrt(np.pi))
def erf(x):
    return scipy.special.erf(np.asarray(x))


def test_a_custom_gradient_may_wrap_code_that_reads_values(device):
    check(device, erf, (3,))
    assert (erf(0.5), grad(erf)(0.0)) == (scipy.special.erf(0.5), 2 / np.sqrt(np.pi))


def test_a_custom_gradient_takes_nests_and_leaves_closures_their_own():
    def function(p, outside):
        @custom_gradient(
            lambda g, y, p, n, *, limit: ({"a": np.clip(g, None, limit), "b": None}, None)
        )
        def product(p, n, *, limit):
            return p["a"] * p["b"] * n * outside

        return 10 * product(p, 2, limit=0.5)

    assert grad(function, (0, 1))({"a": 3.0, "b": 4.0}, 5.0) == ({"a": 0.5, "b": 0}, 240)


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda: grad(3), "expected a function"),
        (lambda: grad(np.sin)(3), "3.0 for 3"),
        (lambda: grad(np.sin, 1)(3.0), "argnums is 1"),
        (lambda: grad(np.sin, "x"), "argnums"),
        (lambda: grad(np.sin, has_aux=True)(3.0), "pair"),
        (lambda: grad(lambda x: None)(3.0), "returned None"),
        (lambda: grad(lambda x: SimpleNamespace(loss=x))(3.0), "holds a SimpleNamespace"),
        (lambda: jvp(lambda x: iter([x]), (3.0,), (1.0,)), "holds a list_iterator"),
        (lambda: paradev.stop_gradient(SimpleNamespace()), "holds a SimpleNamespace"),
        (lambda: grad(lambda x: erf(x=x))(3.0), "x= is being differentiated.*by position"),
        (lambda: jvp(np.sin, 1.0, 1.0), "tuples"),
        (lambda: jvp(np.add, (1.0, 2.0), (1.0,)), "nesting"),
        (lambda: grad(custom_gradient(lambda g, y, x: g[:2])(np.sin))(np.ones(3)), "shape"),
        (lambda: grad(custom_gradient(lambda g, y, a, b: g)(np.add))(1.0, 2.0), "argument 0"),
        (lambda: grad(custom_gradient(max)(lambda x: (x, x)))(1.0), "one tensor"),
        (lambda: paradev.register_op("never", gradient=3), "gradient must be a function"),
        (lambda: paradev.uniform_like(np.ones(2), 0.5), "integers"),
        (lambda: paradev.uniform_like(np.ones(2), None), "integers"),
        (lambda: paradev.logsumexp(np.ones(2), axis=1), "axis"),
    ],
)
def test_a_mistake_is_named(use, complaint):
    with pytest.raises(paradev.InvalidArgumentError, match=complaint):
        use()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("attrs", [{}, {"axis": 1}, {"axis": (0,), "keepdims": True}])
def test_logsumexp_is_scipys(device, dtype, attrs):
    x = np.array([[1000, 999.5], [-np.inf, -np.inf], [-1000, -np.inf], [0.5, 2]], dtype)
    for rows in x, x[1:], np.vstack([x, np.array([[np.inf, 1]], dtype)]):
        expected = scipy.special.logsumexp(rows, **attrs)
        for value in rows, device.tensor(rows):
            np.testing.assert_allclose(
                paradev.logsumexp(value, **attrs), expected, 1e-6, strict=True
            )


def test_draws_are_numpys_for_the_same_seed(device):
    x, rng = device.tensor(np.zeros((2, 3), "f4")), np.random.default_rng
    assert_same(paradev.uniform_like(x, 7), rng(7).random((2, 3)).astype("f4"))
    assert_same(paradev.normal_like(x > 0, (7, device.tensor(2))), rng([7, 2]).normal(size=(2, 3)))
    assert paradev.normal_like(0.0, 7) == rng(7).normal()
    assert paradev.uniform_like(np.zeros(50_000, "f2"), 0).max() < 1


def test_add_at_points_to_scatter_add(device):
    with pytest.raises(paradev.UnimplementedError, match=r"paradev\.scatter_add"):
        np.add.at(device.tensor([1.0]), [0], 1)
