"""What each rank gets when a loop begins."""

import tracemalloc

import numpy as np
import pytest
from recovery.alone import warnings_in

import paradev
from paradev import State

pytestmark = pytest.mark.mpi


@pytest.fixture
def device():
    with paradev.ParallelDevice(timeout=60) as device:
        if device.size == 1:
            pytest.skip("needs 2 ranks")
        yield device


def run(device, state, count, work=lambda: None):
    for step in device.steps(state, count):
        with step:
            work()


def test_every_rank_has_the_layouts_and_ties_of_the_first(device, caplog):
    block = np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1).astype(">f8")
    layer = {"w": block}
    state = State({"net": [layer, layer], "rng": np.random.default_rng(0)}, per_rank={"own": []})
    run(device, state, 1, lambda: state.own.extend([state.net[0], state.net[0]["w"]]))
    run(device, state, 2)
    assert state.net[0] is state.net[1] is state.own[0]
    assert state.net[1]["w"] is state.own[1]
    assert (state.own[1].strides, state.own[1].dtype) == (block.strides, block.dtype)
    assert warnings_in(caplog) == []


def test_spawning_on_one_rank_is_drift(device):
    state = State({"same": 0, "rng": np.random.default_rng(0)})
    with pytest.raises(paradev.DataLossError, match=r"after 1 steps, state.rng on rank"):
        run(device, state, 1, lambda: device.rank == 1 and state.rng.spawn(1))


def test_a_field_that_differs_by_rank_is_told_once(device, caplog):
    state = State({"same": np.ones(2), "points": np.arange(2.0) + device.rank})
    run(device, state, 2)
    assert state.points.tolist() == [0, 1]
    [warning] = [w for found in device.all_gather(warnings_in(caplog), parts=True) for w in found]
    assert "different values of state.points, and" in warning
    assert "belongs in per_rank" in warning


def test_a_tensor_with_unequal_components_is_refused_on_every_rank(device):
    run(device, State({"x": device.mirror(np.arange(8.0))}), 1)
    with pytest.raises(paradev.InvalidArgumentError, match=r"state.x\[0\] is a ParallelTensor"):
        run(device, State({"x": [device.shard(np.arange(12.0))]}), 1)


def test_a_resume_gives_each_rank_only_its_own_values(device, shared_tmp_path):
    def make():
        return State({}, per_rank={"own": None}, checkpoint=shared_tmp_path)

    state, size = make(), 2**23 if device.rank == 0 else 3
    run(device, state, 1, lambda: setattr(state, "own", np.full(size, device.rank, ">u2")))
    state = make()
    tracemalloc.start()
    try:
        run(device, state, 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (state.own.dtype.str, state.own.size, state.own[-1]) == (">u2", size, device.rank)
    assert device.rank == 0 or peak < 2**22


def test_random_torch_models_are_no_cause_for_a_warning(device, caplog, torch):
    torch.manual_seed(device.rank)
    model = torch.nn.Linear(2, 2)
    run(device, State({"model": model, "rng": torch.default_generator}), 1)
    assert (
        device.all_gather(model.weight.tolist(), parts=True)
        == [model.weight.tolist()] * device.size
    )
    assert warnings_in(caplog) == []
