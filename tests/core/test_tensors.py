"""Tensors are immutable, and hold no more memory than their own value."""

import pickle
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from executor.support import assert_same, fails, held_until

import paradev


def test_a_tensor_does_not_follow_the_array_it_was_made_from(device):
    source = np.arange(4.0)
    made = [device.tensor(source), device.mirror(source), device.shard(source)]
    made += device.pack([source]), device.execute("ravel", source)
    source[:] = -1
    for tensor in made:
        assert_same(tensor, np.arange(4.0))


def test_no_way_out_of_a_tensor_can_change_it(device):
    x = device.tensor([1.0, 2.0])
    for view in x[::-1].numpy(), x.numpy(), np.asarray(x):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 9
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.flags.writeable = True
    for copy in np.array(x), device.unpack(x)[0]:
        copy[0] = 9
    with pytest.raises(paradev.InvalidArgumentError, match="immutable"):
        x[0] = 9
    with pytest.raises(paradev.InvalidArgumentError, match="no out="):
        np.add(x, 1, out=x)
    alias = x
    alias += 1
    assert_same(x, [1.0, 2.0])
    assert_same(alias, [2.0, 3.0])


def test_a_kernel_can_change_neither_its_input_nor_its_output(device):
    kept = np.arange(2.0)
    x = device.execute("hooked", 0.0, hook=lambda context, x: kept)
    device.sync()
    kept[:] = 7
    with fails(device, ValueError, "read-only"):
        device.start_execute("hooked", x, hook=lambda context, x: x.fill(9)).join()
    assert_same(x, [0.0, 1.0])


def test_a_started_op_sees_inputs_and_attrs_as_they_were_at_the_call(device):
    gate, source, shape = threading.Event(), np.arange(6), [2, 3]
    device.start_execute("hooked", 0, hook=held_until(gate))
    pending = device.start_execute("reshape", source, shape=shape)
    source[:], shape[:] = 0, [3, 2]
    gate.set()
    assert_same(pending.join(), np.arange(6).reshape(2, 3))


def test_a_long_chain_keeps_no_old_value_alive(device):
    x, old = device.tensor(np.arange(3)), []
    for step in range(600):
        old.append(weakref.ref(x))
        if step % 3 == 0:
            x = x + 1
        else:
            x = device.all_reduce(x) if step % 3 == 1 else device.start_execute("add", x, 1).join()
    assert_same(x, np.arange(3) + 400)
    device.sync()
    assert not [reference for reference in old if reference() is not None]


def test_a_tensor_converts_as_its_component_does(device):
    x = device.tensor(3, np.int8)
    assert (x.dtype, int(x), float(x), complex(x), bool(x), x.item()) == ("i1", 3, 3, 3, True, 3)
    assert (f"{x / 2:.2f}", "abcd"[x], np.shape(x)) == ("1.50", "d", ())
    assert repr(x) == "ParallelTensor(3, dtype=int8, rank=0)"
    with pytest.raises(TypeError, match=r"numpy\(\)"):
        pickle.dumps(x)


@pytest.mark.parametrize("value", [object(), [[1], [2, 3]], np.ma.array([1]), 2**70])
def test_what_is_no_plain_array_makes_no_tensor(device, value):
    for make in device.tensor, device.mirror, device.shard, lambda x: device.pack([x]):
        with pytest.raises(paradev.InvalidArgumentError, match="cannot make a tensor"):
            make(value)


@pytest.mark.torch
@pytest.mark.slow
def test_torch_tensors_are_copied_in():
    torch = pytest.importorskip("torch")
    source = torch.arange(6.0, dtype=torch.bfloat16).reshape(2, 3).T.requires_grad_()
    with paradev.ParallelDevice() as device:
        made = [device.tensor(source), device.mirror(source), device.shard({"x": source})["x"]]
        made += device.pack([source]), device.execute("positive", source)
        source.detach().zero_()
        for tensor in made:
            assert_same(tensor, np.arange(6).reshape(2, 3).T.astype(ml_dtypes.bfloat16))
