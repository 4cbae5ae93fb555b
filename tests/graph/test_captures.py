"""A traced function gives what its Python code would, whatever that reads from outside."""

import collections
import contextvars
import cProfile
import dataclasses
import functools
import importlib
import itertools
import logging
import operator
import os
import sys
import threading
import time
import types

import numpy as np
import pytest
from graph.support import traces

import paradev


class Plain:
    rate = 1.0

    def __call__(self, x):
        return x * self.rate

    @property
    def doubled(self):
        return 2 * self.rate


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1.0


class Forwarding:
    def __init__(self):
        self.values = {"rate": 1.0}

    def __getattr__(self, name):
        return self.values[name]


def local():
    found = threading.local()
    found.rate = 1.0
    return found


def variable():
    found = contextvars.ContextVar("rate")
    found.set(1.0)
    return found


def holding(**values):
    found = Plain()
    vars(found).update(values)
    return found


def crowd():
    return [holding(rate=1.0) for _ in range(2500)]


def attribute(name, value=3.0):
    return lambda held: setattr(held, name, value)


def item(key, value=3):
    return lambda held: operator.setitem(held, key, value)


def rate(held, x):
    return x * held.rate


def first(held, x):
    return x * held[0]


# How a value is made, read and changed.
CASES = {
    "class attribute": (lambda: type("Sub", (Plain,), {}), rate, attribute("rate")),
    "inherited": (lambda: type("Sub", (Plain,), {})(), rate, lambda h: attribute("rate")(type(h))),
    "shadowed": (Plain, lambda h, x: h(x), attribute("rate")),
    "property": (Plain, lambda h, x: x * h.doubled, attribute("rate")),
    "slot": (Slotted, rate, attribute("rate")),
    "__getattr__": (Forwarding, rate, lambda h: h.values.update(rate=3.0)),
    "namespace": (lambda: types.SimpleNamespace(rate=1.0), rate, attribute("rate")),
    "thread's own": (local, rate, attribute("rate")),
    "context variable": (variable, lambda h, x: x * h.get(), lambda h: h.set(3.0)),
    "State": (lambda: paradev.State({"rate": 1.0}), rate, attribute("rate")),
    "in a State": (
        lambda: paradev.State({"w": {"a": np.ones(1)}}),
        lambda h, x: x * h.w["a"],
        lambda h: h.w.update(a=np.full(1, 3.0)),
    ),
    "getattr": (
        lambda: holding(w1=1.0),
        lambda h, x: x * getattr(h, f"w{len(x) - 1}"),
        attribute("w1"),
    ),
    "optional": (Plain, lambda h, x: x * getattr(h, "bias", 1), attribute("bias")),
    "hasattr": (Plain, lambda h, x: x * hasattr(h, "b" * len(x)), attribute("bb")),
    "asdict": (Slotted, lambda h, x: x * sum(dataclasses.asdict(h).values()), attribute("rate")),
    "attrgetter": (
        lambda: (holding(deep=1.0), operator.attrgetter("deep")),
        lambda h, x: x * h[1](h[0]),
        lambda h: attribute("deep")(h[0]),
    ),
    "string": (lambda: holding(a="on"), lambda h, x: x * (h.a == "on"), attribute("a", "off")),
    "None": (lambda: holding(a=None), lambda h, x: x * (h.a or 1), attribute("a")),
    "function": (lambda: holding(a=np.sin), lambda h, x: h.a(x), attribute("a", np.cos)),
    "object": (lambda: holding(a=Plain()), lambda h, x: h.a(x), attribute("a", holding(rate=3))),
    "tuple": (lambda: holding(a=(1,)), lambda h, x: x * h.a[0], attribute("a", (3,))),
    "int in a list": (lambda: [1], first, item(0)),
    "longer list": (lambda: [1], lambda h, x: x * sum(h), lambda h: h.append(2)),
    "new key": (dict, lambda h, x: x * h.get(0, 1), item(0)),
    "set": (set, lambda h, x: x * (1 in h), lambda h: h.add(1)),
    "deque": (lambda: collections.deque([1, 2]), first, lambda h: h.rotate()),
    "order": (
        lambda: collections.OrderedDict(a=1, b=2),
        lambda h, x: x * next(iter(h.values())),
        lambda h: h.move_to_end("a"),
    ),
    "UserDict": (lambda: collections.UserDict({0: 1}), first, item(0)),
    "element": (lambda: np.ones(2), lambda h, x: x * h, item(1)),
    "strided element": (lambda: np.ones(6)[::3], lambda h, x: x * h, item(1)),
    "read-only view": (lambda: np.broadcast_to(np.ones(1), 2), first, lambda h: h.base.fill(3)),
    "bytearray": (lambda: bytearray([1]), first, item(0)),
    "partial": (
        lambda: functools.partial(lambda x, by: x * by[0], by=[1]),
        lambda h, x: h(x),
        lambda h: item(0)(h.keywords["by"]),
    ),
    "default": (
        lambda: lambda x, by=np.ones(1): x * by,  # noqa: B008
        lambda h, x: h(x),
        lambda h: h.__defaults__[0].fill(3),
    ),
    "cached": (
        lambda: functools.cache(Plain),
        lambda h, x: h()(x),
        lambda h: attribute("rate")(h()),
    ),
    "far item": (lambda: [1.0] * 5000, lambda h, x: x * h[-1], item(-1)),
    "far object": (crowd, lambda h, x: h[-1](x), lambda h: attribute("rate")(h[-1])),
}


@pytest.mark.parametrize("case", CASES)
def test_a_change_costs_a_trace_and_no_change_costs_none(device, case):
    make, read, change = CASES[case]
    held, x = make(), np.array([1.0, 2.0])
    read(held, x)
    traced = paradev.function(lambda x: read(held, x))
    results = []
    for count in 1, 2:
        results.append(read(held, x).tolist())
        assert traced(x).tolist() == traced(x).tolist() == results[-1]
        assert device._context.traces[traced].made == count
        change(held)
    assert results[0] != results[1]


def test_an_installed_package_is_followed(device, tmp_path, monkeypatch):
    folder = tmp_path / "installed_model"
    folder.mkdir()
    (folder / "settings.py").write_text("scale = shift = 1.0")
    source = (
        "from . import settings\n"
        "power = 1\n"
        "def apply(x):\n"
        "    from .settings import shift\n"
        "    return x**power * settings.scale + shift\n"
    )
    (folder / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("installed_model")
    model.__file__ = os.path.join(os.path.dirname(np.__path__[0]), "installed_model/__init__.py")
    exec(compile(source, model.__file__, "exec"), vars(model))
    traced, x = paradev.function(model.apply), np.float64(3)
    assert traced(x).item() == 4
    model.power = 2
    assert traced(x).item() == 10
    model.settings.scale = 2.0
    assert traced(x).item() == 19
    model.settings.shift = 2.0
    assert traced(x).item() == 20


def test_the_environment_is_followed(device, monkeypatch):
    traced = paradev.function(lambda x: x * int(os.getenv("GRAPH_TEST_SCALE", "1")))
    assert traced(np.int64(2)).item() == 2
    monkeypatch.setenv("GRAPH_TEST_SCALE", "3")
    assert traced(np.int64(2)).item() == 6


def test_what_a_gradient_rule_reads_is_followed(device):
    slope = 2.0
    paradev.register_op("graph_sloped", gradient=lambda g, y, x: g * slope)(lambda x: x)

    def apply(x):
        return device.execute("graph_sloped", x)

    rivals = paradev.function(paradev.grad(apply)), paradev.grad(paradev.function(apply))
    assert [rival(device.tensor(1.0)).item() for rival in rivals] == [2, 2]
    slope = 5.0
    assert [rival(device.tensor(1.0)).item() for rival in rivals] == [5, 5]


def test_a_count_that_the_function_keeps_and_uses_goes_on(device):
    class Warming:
        def factor(self):
            return self.count

        @paradev.function
        def apply(self, x):
            self.count = vars(self).get("count", 0) + 1
            return x * self.factor()

    model, stack = Warming(), [3, 2, 1]
    assert [model.apply(np.int64(2)).item() for _ in range(3)] == [2, 4, 6]
    popping = paradev.function(lambda x: x * stack.pop())
    model.level = 1

    @paradev.function
    def rising(x):
        level = model.level = model.level + 1
        return x * level

    assert [rising(np.int64(2)).item() for _ in range(3)] == [4, 6, 8]
    assert [popping(np.int64(2)).item() for _ in range(3)] == [2, 4, 6]


def test_counters_logs_and_prints_cost_no_trace(device, caplog, capsys):
    counts, log, model = collections.Counter(), [], holding(calls=0, epoch=0)

    @paradev.function
    def noisy(x):
        counts["noisy"] += 1
        model.calls = model.calls + 1
        model.last = x.dtype
        log.append(x.dtype)
        print("tracing")
        logging.getLogger("model").warning("tracing")
        with np.errstate(all="ignore"):
            return model(x) * getattr(model, "gain", 1)

    for epoch in range(3):
        model.epoch = epoch
        assert noisy(np.float64(epoch)).item() == epoch
        log.append("called")
    assert (counts["noisy"], model.calls, capsys.readouterr().out) == (1, 1, "tracing\n")
    assert caplog.messages == ["tracing"]


def test_what_cannot_be_checked_is_read_at_every_call_with_one_warning(device, caplog, tmp_path):
    numbers, path = itertools.count(), tmp_path / "scale.npy"
    sources = {
        "the iterator numbers": lambda x: x * next(numbers),
        "the clock": lambda x: x * time.perf_counter_ns(),
        "a file": lambda x: x * np.load(path),
        "the system's random numbers": lambda x: x * np.random.default_rng().random(),
    }
    for what, source in sources.items():
        traced, results = paradev.function(source), set()
        for call in range(3):
            np.save(path, call)
            results.add(traced(np.int64(1)).item())
        assert len(results) == 3
        assert caplog.text.count(f"reads {what}, so it is traced again at every call") == 1


def test_warnings_name_the_variable(device, caplog):
    table, shift = np.zeros(2**22), 0
    traced = paradev.function(lambda x: x + table[0], name="wide")
    assert traced(np.int64(1)).item() == 1
    assert "wide reads large values from outside" in caplog.text
    assert "The largest is table" in caplog.text
    caplog.clear()
    table.flags.writeable = False
    traced = paradev.function(lambda x: x + table[0] + shift)
    for shift in range(32):
        assert traced(np.int64(1)).item() == 1 + shift
    [message] = caplog.messages
    assert "traced 32 times, now since shift changed" in message


@pytest.mark.slow
@pytest.mark.torch
def test_torch_values_are_followed_and_its_draws_refused(device):
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.Linear(1, 1), np.ones(1, np.float32)
    traced = paradev.function(lambda x: x * layer.weight[0], name="weighed")
    for _ in range(2):
        assert traced(x).item() == traced(x).item() == layer.weight.item()
        layer.weight.data += 1
    assert device._context.traces[traced].made == 2
    with pytest.raises(paradev.FailedPreconditionError, match="random generator"):
        paradev.function(lambda x: x * torch.rand(1))(x)


def test_a_profiler_goes_on_after_a_trace(device):
    scale = [1]
    traced = paradev.function(lambda x: x * scale[0])
    with cProfile.Profile() as profile:
        assert traced(np.int64(2)).item() == traced(np.int64(2)).item() == 2
        scale[0] = 3
        assert traced(np.int64(2)).item() == 6
        local()
    assert sys.getprofile() is None
    assert local.__code__ in [entry.code for entry in profile.getstats()]
    assert (device._context.traces[traced].made, traces(device, traced)) == (2, 1)
