"""Torch's objects in a State, on a device of one."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch.training import Noisy, train
from torch import nn, optim
from torch.testing import assert_close

import paradev
from paradev.torch import StepLoader

pytestmark = pytest.mark.torch

SAMPLE = Path(__file__).with_name("version_1")


@pytest.fixture
def device():
    with paradev.ParallelDevice() as device:
        yield device


def run_steps(device, state, count, work):
    for step in device.steps(state, count):
        with step:
            work(step)


def make(optimizer_class=optim.Adam, scheduler=lambda o: optim.lr_scheduler.StepLR(o, 1), seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.Dropout())
    model.to(torch.bfloat16, memory_format=torch.channels_last)
    optimizer = optimizer_class(model.parameters(), 0.1)
    parts = {"model": model, "optimizer": optimizer, "schedule": scheduler(optimizer)}

    def learn(step=None):
        optimizer.zero_grad()
        model(torch.randn(3, 2, 4, 4).bfloat16()).sin().sum().backward()
        optimizer.step()
        parts["schedule"].step()

    return parts | {"rng": torch.default_generator}, learn


@pytest.mark.parametrize(
    "kinds",
    [
        (optim.NAdam, lambda o: optim.lr_scheduler.MultiStepLR(o, [1, 3])),
        (optim.SGD, lambda o: optim.lr_scheduler.OneCycleLR(o, 0.1, 9)),
        (optim.Adam, lambda o: optim.lr_scheduler.LambdaLR(o, lambda n: 1 / (n + 1))),
    ],
)
@pytest.mark.parametrize("before", [0, 2])
def test_a_rollback_and_a_resume_end_with_the_bits_of_a_plain_loop(device, tmp_path, kinds, before):
    plain, learn = make(*kinds)
    for _ in range(5):
        learn()

    parts, learn = make(*kinds)
    state = paradev.State(parts, checkpoint=tmp_path)
    run_steps(device, state, before, learn)
    with pytest.raises(ZeroDivisionError):
        run_steps(device, state, 5, lambda _: (learn(), state.model.eval(), 1 / 0))
    run_steps(device, state, 3, learn)

    parts, learn = make(*kinds, seed=1)
    state = paradev.State(parts, checkpoint=tmp_path)
    run_steps(device, state, 5, learn)
    assert state.model is parts["model"]
    assert_close(state.model.state_dict(), plain["model"].state_dict(), rtol=0, atol=0)
    found, expected = (each["optimizer"].state_dict()["state"] for each in (parts, plain))
    assert_close(found, expected, rtol=0, atol=0, check_stride=True)


def test_step_sum_leaves_the_gradients_of_all_shards_and_the_buffers_of_the_first(device):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(9, 3, sparse=True), nn.BatchNorm1d(3), nn.Linear(1, 1)])
    alone, shards = copy.deepcopy(model), torch.arange(9).chunk(3)

    def backward(layers, words):
        if words[0] != 3:  # a shard with no gradient
            layers[1](layers[0](words)).sin().sum().backward()

    def work(step):
        step.sum(lambda words: backward(model, words), shards)
        assert step.sum(len, shards) == 9  # This one leaves the gradients alone.

    run_steps(device, paradev.State({"model": model}), 1, work)
    backward(alone, shards[0])
    assert_close(list(model.buffers()), list(alone.buffers()))
    backward(alone, shards[2])
    assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])


def test_each_shard_of_each_step_has_its_own_torch_seed(device):
    draws, outer = [], torch.get_rng_state()

    def work(step):
        step.sum(lambda _: draws.append(torch.rand(()).item()), range(3))

    run_steps(device, paradev.State({}), 2, work)
    assert len(set(draws)) == 6
    assert outer.equal(torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:This (DataLoader will create|process)")
def test_workers_and_a_resume_change_no_bit(device, tmp_path):
    expected, _ = train(device)
    train(device, 4, checkpoint=tmp_path)
    assert train(device, workers=1, checkpoint=tmp_path) == (expected, [4, 5, 6, 7])


def test_the_loader_gives_the_rows_of_step_shards(device):
    loader = StepLoader(range(10), batch_size=4, count=3)

    def work(step):
        shards, expected = loader.shards(step), step.shards(10, 4, 3)
        assert [shard.tolist() for shard in shards] == [rows.tolist() for rows in expected]
        assert shards.examples == (2 if step.number == 2 else 4)

    run_steps(device, paradev.State({}, seed=5), 4, work)
    with pytest.raises(paradev.InvalidArgumentError, match="takes no shuffle"):
        StepLoader(Noisy(), 4, 2, shuffle=True)


def test_tensors_of_both_kinds_come_back_as_they_were(device, tmp_path):
    def make_state():
        zero = torch.zeros(2)
        fields = {"pair": [zero, zero], "w": {"a": device.mirror(np.arange(3.0))}}
        return paradev.State(fields, per_rank={"own": torch.ones(1)}, checkpoint=tmp_path)

    def work(step):
        state.pair = [state.pair[0] + 1, state.pair[1] + 2]
        state.w["a"] = state.w["a"] * 2
        state.own.mul_(3)
        assert step.number < 2

    state = make_state()
    run_steps(device, state, 2, work)
    state = make_state()
    with pytest.raises(AssertionError):
        run_steps(device, state, 3, work)
    assert [x.tolist() for x in (*state.pair, state.own)] == [[2, 2], [4, 4], [9]]
    assert (state.w["a"] + device.tensor(1.0)).numpy().tolist() == [1, 5, 9]
    assert isinstance(state.w["a"], paradev.ParallelTensor)


def test_a_checkpoint_of_another_model_is_refused(device, tmp_path):
    run_steps(device, paradev.State({"model": nn.Linear(2, 2)}, checkpoint=tmp_path), 1, id)
    state = paradev.State({"model": nn.Linear(2, 3)}, checkpoint=tmp_path)
    with pytest.raises(paradev.FailedPreconditionError, match=r"(?s)state.model .*size mismatch"):
        run_steps(device, state, 2, id)


def test_what_could_not_be_undone_or_saved_is_refused():
    model = nn.Linear(2, 2)
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(paradev.InvalidArgumentError, match="their module too"):
        paradev.State({"optimizer": optimizer})
    optimizer.param_groups[0]["rule"] = print
    with pytest.raises(paradev.InvalidArgumentError, match=r"\['param_groups'\]\[0\]\['rule'\]"):
        paradev.State({"model": model, "optimizer": optimizer})


def sample_state(device, folder):
    model = nn.Linear(2, 1, bias=False)
    fields = {"model": model, "optimizer": optim.SGD(model.parameters(), 1.0, 0.5)}
    fields |= {"rng": torch.Generator(), "half": None, "w": device.mirror(np.zeros(2))}
    return paradev.State(fields, checkpoint=folder)


def test_the_saved_sample_loads(device):
    state = sample_state(device, SAMPLE)
    run_steps(device, state, 1, lambda _: pytest.fail("the sample is of step 1"))
    assert state.model.weight.tolist() == [[-1, -2]]
    assert state.optimizer.state[state.model.weight]["momentum_buffer"].tolist() == [[1, 2]]
    assert (state.rng.initial_seed(), state.w.numpy().tolist()) == (7, [3, 4])
    assert_close(state.half, torch.tensor([1.5], dtype=torch.bfloat16))


def test_load_checkpoint_gives_what_torchs_objects_load(device, tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).bfloat16()
        optimizer = optim.AdamW(model.parameters(), 0.1)
        schedule = optim.lr_scheduler.MultiStepLR(optimizer, [3])
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def update(fields):
        fields["optimizer"].zero_grad()
        fields["model"](torch.arange(8).reshape(4, 2).bfloat16() ** 2).pow(3).sum().backward()
        fields["optimizer"].step()
        fields["schedule"].step()

    old, new, generator = make(), make(), torch.Generator().manual_seed(5)
    more = {"rng": generator, "u": paradev.Blocks(2, lambda key: [torch.arange(3) + key])}
    run_steps(device, paradev.State(old | more, checkpoint=tmp_path), 2, lambda _: update(old))
    loaded = paradev.load_checkpoint(tmp_path)
    for name, each in new.items():
        each.load_state_dict(loaded[name])
    for fields in old, new, old, new:
        update(fields)
    assert_close(new["model"].state_dict(), old["model"].state_dict(), rtol=0, atol=0)
    assert torch.Generator().set_state(loaded["rng"]).initial_seed() == 5
    assert_close(loaded["u"][1], [torch.tensor([1, 2, 3])])
    assert_close(paradev.load_checkpoint(SAMPLE)["model"], {"weight": torch.tensor([[-1.0, -2]])})


def test_steps_and_checkpoints_do_not_import_torch():
    script = f"""if True:
        import sys, paradev
        from paradev.checkpoints import CheckpointStore
        assert CheckpointStore({str(SAMPLE)!r}).load_latest().step == 1
        for step in paradev.ParallelDevice().steps(paradev.State({{"a": [1]}}), 1):
            with step:
                step.sum(float, [1, 2])
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
