"""The tape and the accumulator, on a device of one."""

import gc
import math
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from autodiff.checker import Spy, check
from executor.support import MODES, assert_same

import paradev
from paradev import ForwardAccumulator, GradientTape


@paradev.register_op("doubled_without_a_rule")
def doubled_without_a_rule(x):
    return 2 * x


def polar_gradient(g, y, radius, angle, *, turns):
    return (g[0] * y[0] + g[1] * y[1]) / radius, turns * (g[1] * y[0] - g[0] * y[1])


@paradev.register_op("polar", outputs=2, gradient=polar_gradient)
def polar(radius, angle, *, turns):
    return radius * np.cos(turns * angle), radius * np.sin(turns * angle)


def test_paths_are_summed_and_an_unconnected_source_gives_none(device):
    x, unused, unwatched, count = device.tensor(([1.0, 2.0], 5.0, 7.0, 3))
    with GradientTape() as tape:
        tape.watch([x, unused, count])
        middle = x * x
        target = {"a": middle * unwatched + x * count, "b": middle}
    found = tape.gradient(target, {"x": x, "middle": middle, "rest": (unused, unwatched, count)})
    assert_same(found["x"], [19.0, 35.0])
    assert_same(found["middle"], [8.0, 8.0])
    assert found["rest"] == (None, None, None)


def test_a_tape_holds_only_what_depends_on_a_watched_tensor(device):
    x, other = device.tensor((1.0, 2.0))
    with GradientTape() as tape:
        tape.watch(x)
        held, free = weakref.ref(x * other), [weakref.ref(y) for y in (other * 2, x > 0)]
    assert held() is not None
    assert [reference() for reference in free] == [None, None]


def test_only_the_gradients_that_are_needed_are_computed(device):
    x, w = device.tensor((np.ones((2, 3)), np.ones((3, 4))))
    with GradientTape() as tape:
        tape.watch((x, w))
        y = np.exp(x) @ w
    with Spy() as used:
        tape.gradient(y, w)
    assert used == ["ones_like", "cofactor"]


def test_a_tape_works_once_unless_it_is_persistent(device):
    x = device.tensor(3.0)
    with GradientTape() as once, GradientTape(persistent=True) as often:
        y = once.watch(often.watch(x)) ** 3
        slope = often.gradient(y, x)
    assert [often.gradient(t, x).item() for t in (y, slope, y)] == [27, 18, 27]
    assert once.gradient(y, x, output_gradients=2).item() == 54
    with pytest.raises(paradev.FailedPreconditionError, match="persistent=True"):
        once.gradient(y, x)


def test_tapes_and_accumulators_nest(device):
    x = device.tensor(2.0)
    with ForwardAccumulator(x, 1.0) as outermost, GradientTape() as outer:
        outer.watch(x)
        with GradientTape() as inner:
            inner.watch(x)
            with ForwardAccumulator(x, 1.0) as innermost:
                first = innermost.jvp(x**5)
        second = inner.gradient(first, x)
        third = outer.gradient(second, x)
    assert [d.item() for d in (first, second, third, outermost.jvp(third))] == [80, 160, 240, 240]


def test_an_accumulator_gives_zeros_for_the_unwatched_and_frees_a_tangent_with_its_tensor(device):
    x, other = device.tensor(([1.0, 2.0], [3.0, 4.0]))
    with ForwardAccumulator({"x": x}, {"x": [1.0, -1.0]}) as accumulator:
        y = x * other
    assert_same(accumulator.jvp(y), [3.0, -4.0])
    assert_same(accumulator.jvp(other), [0.0, 0.0])
    tangent = weakref.ref(accumulator.jvp(y))
    del y
    assert tangent() is None


def test_a_tape_sees_only_its_own_thread(device):
    x, found = device.tensor(3.0), {}

    def elsewhere():
        found.update(unseen=x * x, read=x.item(), own=paradev.grad(np.square)(x))

    with GradientTape(persistent=True) as tape:
        tape.watch(x)
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        with pytest.raises(paradev.FailedPreconditionError, match="already in use"), tape:
            pass
    assert (tape.gradient(found["unseen"], x), found["read"], found["own"].item()) == (None, 3, 6)


def test_a_long_chain_needs_no_recursion_and_is_freed_without_the_collector(device):
    x = y = device.tensor(1.0)
    gc.disable()
    try:
        with GradientTape() as tape:
            tape.watch(x)
            links = [weakref.ref(y := y * 1.0001) for _ in range(5000)]
        assert tape.gradient(y, x).item() == pytest.approx(1.0001**5000)
        assert [link() for link in links[:-1]] == [None] * 4999
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", MODES)
def test_executed_and_started_ops_are_recorded_in_every_mode(mode):
    def function(x):
        pending = device.start_execute("sin", x)
        return device.all_reduce(device.execute("multiply", pending.join(), x))

    with paradev.ParallelDevice(**MODES[mode]) as device:
        device.placement = paradev.Placement.EXPLICIT
        check(device, function, (3,))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.bfloat16])
def test_a_derivative_has_the_dtype_of_its_tensor(device, dtype):
    def function(x):
        return (x * np.array([2.0, 3.0])).max() + np.maximum(x, 0).mean() + 2**x

    x = device.tensor([1, 2], dtype)
    assert paradev.grad(function)(x).dtype == dtype
    assert_same(paradev.jvp(lambda x: x.astype(dtype), (x.astype(float),), (x,))[1], x.numpy())


@pytest.mark.parametrize(
    "escape",
    [
        np.asarray,
        float,
        complex,
        math.exp,
        lambda x: x.numpy(),
        lambda x: x.item(),
        lambda x: np.array([x, x]),
        lambda x: x + [x, x],  # noqa: RUF005
        lambda x: np.zeros(1).__setitem__(0, x),
        lambda x: x._context.device.all_reduce(x, out=np.zeros(())),
        lambda x: x._context.device.all_reduce(x, "mean", weight=x),
    ],
)
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_no_value_leaves_the_ops_silently(device, escape, mode):
    x = device.tensor(2.0)

    def differentiate(function):
        return paradev.grad(function)(x) if mode == "reverse" else paradev.jvp(function, [x], [x])

    with pytest.raises((paradev.FailedPreconditionError, ValueError)) as caught:
        differentiate(lambda x: escape(x * x))
    assert "stop_gradient" in f"{caught.value} {caught.value.__cause__}"
    differentiate(lambda x: (escape(paradev.stop_gradient(x)), x)[1])


def test_looking_at_a_tensor_is_allowed(device):
    def function(x):
        assert (f"{x:.1f}", x.shape, int(x), "2." in repr(x)) == ("2.0", (), 2, True)
        return x * x if x > 0 else x

    assert paradev.grad(function)(device.tensor(2.0)).item() == 4


def test_an_op_without_a_rule_is_an_error_only_on_the_way_to_the_target(device):
    def doubled(x):
        return device.execute("doubled_without_a_rule", x)

    x = device.tensor(2.0)
    for use in lambda: paradev.grad(doubled)(x), lambda: paradev.jvp(doubled, [x], [x]):
        with pytest.raises(paradev.UnimplementedError, match=r"doubled_without_a_rule.*gradient="):
            use()
    assert paradev.grad(lambda x: (3 * x, doubled(x)), has_aux=True)(x)[0].item() == 3


def test_complex_numbers_are_refused(device):
    with pytest.raises(paradev.UnimplementedError, match="complex"):
        paradev.grad(lambda x: abs(x * 1j))(device.tensor(2.0))
    with pytest.raises(paradev.InvalidArgumentError, match="complex"):
        paradev.grad(abs)(2j)


def test_a_registered_gradient_serves_both_modes_and_higher_orders(device):
    check(device, lambda r, a: device.execute("polar", r, a, turns=2), (2, 1), (2, 3))
    check(device, lambda a: device.execute("polar", 2.0, a, turns=3)[1], (3,))


def test_bad_arguments_say_what_is_wrong(device):
    x = device.tensor([1.0, 2.0])
    with GradientTape(persistent=True) as tape:
        y = tape.watch(x) * 2
    for use, complaint in [
        (lambda: tape.gradient(y, np.ones(2)), r"x = tape.watch\(x\)"),
        (lambda: tape.gradient(y, x, np.ones(3)), "shape"),
        (lambda: tape.gradient(y, x, {"y": x}), "nesting"),
        (lambda: ForwardAccumulator(x, np.ones((2, 1))), "shape"),
        (lambda: ForwardAccumulator([x, x], [x, x]), "twice"),
        (lambda: ForwardAccumulator(np.ones(2), x), "paradev.jvp"),
    ]:
        with pytest.raises(paradev.InvalidArgumentError, match=complaint):
            use()
