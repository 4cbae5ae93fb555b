"""An op sees its attributes as they were at the call, however much later it uses them."""

import array
import collections
import dataclasses
import operator
import threading
import types

import numpy as np
import pytest

import paradev
from paradev.ops import attributes

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Options:
    by: float
    act: object = np.positive


class Recorder:
    def __init__(self):
        self.seen = []


@paradev.register_op("scale_by_attribute", gradient=lambda g, y, x, held, read, **_: g * read(held))
def scale(x, *, held, read, gate=None):
    assert gate is None or gate.wait(60)
    return x * read(held)


def first(held):
    return held[0]


def set_first(held):
    held[0] = 5


def by(held):
    return held.by


def set_by(held):
    held.by = 5


# How a value of 2 is made, read, and changed to 5.
CASES = {
    "OrderedDict": (lambda: collections.OrderedDict({0: 2}), first, set_first),
    "defaultdict": (lambda: collections.defaultdict(lambda: 0, {0: 2}), first, set_first),
    "UserDict": (lambda: collections.UserDict({0: 2}), first, set_first),
    "deque": (lambda: collections.deque([2]), first, set_first),
    "array": (lambda: array.array("i", [2]), first, set_first),
    "memoryview": (lambda: memoryview(bytearray([2])), first, set_first),
    "objects": (
        lambda: np.array([[2], None], object),
        lambda h: h[0][0],
        lambda h: set_first(h[0]),
    ),
    "lists": (lambda: [[2]], lambda h: h[0][0], lambda h: set_first(h[0])),
    "namedtuple": (lambda: Pair([2], 0), lambda h: h.first[0], lambda h: set_first(h.first)),
    "slice": (lambda: slice(np.array(2)), lambda h: int(h.stop), lambda h: h.stop.fill(5)),
    "namespace": (lambda: types.SimpleNamespace(by=2, act=lambda x: x), by, set_by),
    "dataclass": (lambda: Options(2), by, set_by),
    "in a dict": (lambda: {0: Options(2)}, lambda h: h[0].by, lambda h: set_by(h[0])),
}


@pytest.mark.parametrize("case", CASES)
def test_a_queued_op_does_not_see_a_later_change(device, case, caplog):
    make, read, change = CASES[case]
    held, gate = make(), threading.Event()
    pending = device.start_execute("scale_by_attribute", 3, held=held, read=read, gate=gate)
    change(held)
    gate.set()
    assert (pending.join().item(), read(held), caplog.text) == (6, 5, "")


@pytest.mark.parametrize("case", CASES)
def test_a_gradient_rule_does_not_see_a_later_change(device, case):
    make, read, change = CASES[case]

    def apply(x):
        y = device.execute("scale_by_attribute", x, held=(held := make()), read=read)
        change(held)
        return y

    assert paradev.grad(apply)(device.tensor(3.0)).item() == 2


def test_a_custom_gradient_keeps_its_plain_arguments():
    @paradev.custom_gradient(lambda g, y, x, mask, by: (g * mask * by[0], None))
    def masked(x, mask, by):
        return x * mask * by[0]

    def apply(x):
        mask, by = np.array([1.0, 0.0]), [2.0]
        y = masked(x, mask, by=by)
        mask[1] = by[0] = 5
        return y

    assert paradev.grad(apply)(np.ones(2)).tolist() == [2, 0]


def test_what_a_kernel_writes_reaches_the_caller(device, caplog, monkeypatch):
    monkeypatch.setattr(attributes, "_written", set())

    def count(held):
        held.seen.append(len(held.seen))
        return len(held.seen)

    def push(held):
        held.append(len(held))
        return len(held)

    recorder, stack, gate = Recorder(), type("Stack", (collections.deque,), {})(), threading.Event()
    rng = np.random.default_rng(0)
    cases = [(recorder, count), (stack, push), (rng, operator.methodcaller("random"))]
    pending = [
        device.start_execute("scale_by_attribute", 1, held=held, read=read, gate=gate)
        for held, read in cases
        for _ in range(3)
    ]
    gate.set()
    draws = np.random.default_rng(0).random(3).tolist()
    assert [op.join().item() for op in pending] == [1, 2, 3, 1, 2, 3, *draws]
    assert recorder.seen == list(stack) == [0, 1, 2]
    assert caplog.text.count("changes its Recorder attribute") == 1


def test_a_trace_refuses_an_object_that_changes_under_it(device):
    def twice(x, make, read, change):
        x = device.execute("scale_by_attribute", x, held=(held := make()), read=read)
        change(held)
        return device.execute("scale_by_attribute", x, held=held, read=read)

    assert paradev.function(twice)(np.int64(1), *CASES["lists"]).item() == 10
    with pytest.raises(paradev.FailedPreconditionError, match="OrderedDict attribute after"):
        paradev.function(twice)(np.int64(1), *CASES["OrderedDict"])


@pytest.mark.filterwarnings("ignore:.*row_stack:DeprecationWarning")
def test_numpy_options_may_be_spelled_out_with_their_defaults(device):
    x = np.arange(6.0).reshape(2, 3)
    calls = [
        lambda x: getattr(np, "row_stack", np.vstack)([x, x]),
        lambda x: np.hstack([x, x], dtype=None, casting="same_kind"),
        lambda x: np.stack([x, x], 1, out=None, dtype=None),
        lambda x: x.sum(0, dtype=None, out=None),
        lambda x: np.reshape(x, shape=6, order="C", copy=None),
        lambda x: np.zeros_like(x, order="K", subok=True, shape=None, device=None),
    ]
    for call in calls:
        np.testing.assert_array_equal(call(device.tensor(x)).numpy(), call(x), strict=True)
        assert paradev.grad(lambda x, call=call: call(x).sum())(x * 1.0).shape == x.shape
