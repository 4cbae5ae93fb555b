"""The core knows another library's arrays only through its adapter."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import paradev
from paradev.values import leaves, parcels


class Boxed:
    """The array of a library that is not torch."""

    def __init__(self, items):
        self.items = np.asarray(items)


class BoxedLeaves(leaves.LeafAdapter):
    def is_leaf(self, value):
        return isinstance(value, Boxed)

    def to_array(self, leaf):
        return leaf.items

    def from_array(self, array, like=None):
        return Boxed(array)

    def copy(self, leaf):
        return Boxed(leaf.items.copy())

    def describe(self, leaf):
        return f"{leaf.items.dtype}{list(leaf.items.shape)}"

    def target(self, leaf):
        raise paradev.InvalidArgumentError("a Boxed cannot be written to")


@pytest.fixture
def device(monkeypatch):
    slot = leaves.Slot("numpy", "never_loaded")
    slot.adapter = BoxedLeaves()
    monkeypatch.setitem(leaves._SLOTS, leaves.Kind.TORCH, slot)
    with paradev.ParallelDevice() as device:
        yield device


def test_one_adapter_brings_a_library_into_collectives_and_sums(device):
    x = Boxed([1.0, 2.0])
    results = [device.all_reduce({"x": x})["x"], device.all_gather(x), device.broadcast(x)]
    for step in device.steps(paradev.State({}), 1):
        with step:
            results.append(step.sum(lambda _: Boxed([0.5, 1.0]), range(2)))
    assert [result.items.tolist() for result in results] == [[1.0, 2.0]] * 4


def test_its_arrays_travel_beside_the_pickle(device):
    x = Boxed(np.arange(3))
    skeleton, layouts, [array] = parcels.pack({"x": x})
    assert array is x.items
    assert parcels.unpack(skeleton, layouts, [array], None)["x"].items is array


def test_the_adapter_may_refuse_an_out(device):
    with pytest.raises(paradev.InvalidArgumentError, match="a Boxed cannot be written to"):
        device.all_reduce(Boxed([1.0]), out=Boxed([0.0]))


@pytest.mark.torch
@pytest.mark.slow
def test_a_script_need_not_import_paradev_torch_and_then_loads_only_the_adapters():
    script = """
    import sys, torch, paradev

    with paradev.ParallelDevice() as device:
        assert device.all_reduce(torch.ones(2)).equal(torch.ones(2))
        model = torch.nn.Linear(1, 1, bias=False)
        for step in device.steps(paradev.State({"model": model}), 1):
            with step:
                step.sum(lambda _: model(torch.ones(1)).sum().backward(), range(3))
        assert model.weight.grad.item() == 3
    assert "paradev.torch.gradients" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
