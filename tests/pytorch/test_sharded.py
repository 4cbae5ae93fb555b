"""ShardedOptimizer in one process, and in a job that loses ranks. `ranks/` has the rest."""

import copy
import functools
from pathlib import Path

import pytest
import torch
from jobs import MPI, run_script
from pytorch.sharding import Run, assert_same
from recovery.alone import take_steps, undo_a_step, warnings_in
from torch import nn, optim

import paradev
from paradev import State
from paradev.torch import ShardedOptimizer

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def device():
    with paradev.ParallelDevice() as device:
        yield device


class Homemade(optim.Optimizer):
    """It is elementwise, but for what `twist` does to a gradient."""

    def __init__(self, params, lr=0.1, twist=None):
        super().__init__(params, {"lr": lr, "calls": 0})
        self.twist, self.calls = twist or (lambda self, gradient: gradient), 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                if p.grad is not None:
                    last = self.state[p].setdefault("last", [])
                    last[:] = [*last[-1:], self.twist(self, p.grad).clone()]
                    p.data = p.data - sum(last) * group["lr"] / group["calls"]


KINDS = [
    (optim.AdamW, {}),
    (optim.AdamW, {"fused": True}),
    (optim.Adam, {"amsgrad": True, "foreach": True}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.Adagrad, {"initial_accumulator_value": 0.3}),
    (optim.RMSprop, {"centered": True}),
    (Homemade, {}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_without_a_device_it_gives_the_bits_of_the_plain_optimiser(kind, options, dtype):
    found, expected = (Run(count, dtype, kind, **options).learn(range(5)) for count in (7, None))
    assert_same(found.result(), expected.result())


def test_any_sizes_and_count_give_the_same_bits():
    for seed in range(8):
        torch.manual_seed(seed)
        sizes = [*torch.randint(300, (3,)).tolist(), 0, 1, 40_000 + seed]
        plain = [nn.Parameter(torch.randn(size).bfloat16()) for size in sizes]
        cut = copy.deepcopy(plain)
        optimizers = optim.AdamW(plain), ShardedOptimizer(cut, optim.AdamW, count=1 + seed**2)
        for _ in range(2):
            for one, other in zip(plain, cut, strict=True):
                one.grad = other.grad = torch.randn_like(one) if torch.rand(()) < 0.8 else None
            for optimizer in optimizers:
                optimizer.step()
        assert_same(cut, plain)


def test_state_dicts_pass_between_it_and_the_plain_optimiser_and_it_can_be_copied():
    run = Run().learn(range(2))
    for count, numbers in (5, [2, 3]), (16, [4]), (None, [5]):
        last, run = run, Run(count, seed=1)
        for name in "model", "optimizer", "schedule":
            getattr(run, name).load_state_dict(getattr(last, name).state_dict())
        run.learn(numbers)
        assert_same(copy.deepcopy(run.optimizer).state_dict()["state"], run.result()[1])
    assert_same(run.result(), Run().learn(range(6)).result())


def test_it_takes_a_closure_and_a_scheduler_that_changes_its_betas():
    def train(make):
        weights = nn.Parameter(torch.arange(200.0).sin())
        optimizer = make([weights])
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 5)

        def closure():
            optimizer.zero_grad()
            (loss := weights.square().sum()).backward()
            return loss

        return [(optimizer.step(closure), schedule.step()) for _ in range(4)], weights

    assert_same(train(lambda params: ShardedOptimizer(params, optim.Adam)), train(optim.Adam))


def twisted(twist):
    return functools.partial(Homemade, twist=twist)


@pytest.mark.parametrize(
    "kind",
    [
        optim.LBFGS,
        optim.Adafactor,
        optim.Muon,
        optim.SparseAdam,
        twisted(lambda _, g: g / g.norm()),
        twisted(lambda _, g: g / max(1, g.norm() / 1000)),
        twisted(lambda _, g: g * (g.ndim > 1)),
        twisted(lambda _, g: g + torch.rand_like(g)),
        twisted(lambda self, g: g / self.calls),
    ],
)
def test_an_optimiser_that_is_not_elementwise_is_refused(kind):
    weights, before = nn.Parameter(torch.ones(2, 2)), torch.get_rng_state()
    with pytest.raises(paradev.InvalidArgumentError, match="needs an elementwise optimiser"):
        ShardedOptimizer([weights], kind, lr=1e-12)
    assert torch.get_rng_state().equal(before)


def test_a_group_is_refused_for_its_own_options():
    class Normalising(optim.SGD):
        def step(self):
            for group in self.param_groups:
                for p in group["params"] if group.get("normalises") else ():
                    p.data /= p.data.norm()

    optimizer = ShardedOptimizer([nn.Parameter(torch.ones(2))], Normalising)
    with pytest.raises(paradev.InvalidArgumentError, match="Normalising gives other results"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))], "normalises": True})
    assert len(optimizer.param_groups) == 1


def test_bad_arguments_and_parameters_are_refused_before_any_change():
    table = torch.ones(4, 4)
    whole, strided, row = map(nn.Parameter, (table, table[:, ::2], table[1]))
    with pytest.raises(paradev.InvalidArgumentError, match="count must be an integer of 1"):
        ShardedOptimizer([whole], optim.SGD, count=0)
    with pytest.raises(paradev.InvalidArgumentError, match="class of a plain optimiser"):
        ShardedOptimizer([whole], optim.SGD([whole]))
    with pytest.raises(ValueError, match="Invalid learning rate"):
        ShardedOptimizer([whole], optim.SGD, lr=-1)

    sparse = nn.Parameter(torch.ones(2))
    sparse.grad = torch.ones(2).to_sparse()
    for each in whole, strided, row:
        each.grad = torch.ones_like(each)
    for other, why in (strided, "has gaps"), (row, "shares memory"), (sparse, "has a sparse"):
        with pytest.raises(paradev.InvalidArgumentError, match=f"parameter 1, .*: it {why}"):
            ShardedOptimizer([whole, other], optim.SGD).step()
    assert table.eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_step_can_be_undone_and_resumed(device, tmp_path, caplog, dtype):
    for done in range(3):
        run = Run(5, dtype, seed=done)
        state = take_steps(run.state(checkpoint=tmp_path), done)
        undo_a_step(state, lambda _, step, run=run: run.work(step))
        run.loop(device, done + 1, state)
    assert_same(run.result(), Run(None, dtype).loop(device, 3).result())
    assert not warnings_in(caplog)
    assert "optimizers[0].state" not in dir(state)


def test_it_keeps_its_state_into_between_and_out_of_several_states(device):
    def train(run):
        first, second = run.state(), run.state()
        run.learn([0, 1]).loop(device, 1, first).learn([2]).loop(device, 1, second)
        return run.loop(device, 2, first).learn([3]).result()

    assert_same(train(Run(5)), train(Run()))


def test_load_checkpoint_gives_the_state_dict_of_the_plain_optimiser(device, tmp_path):
    Run(5).loop(device, 2, checkpoint=tmp_path)
    saved = paradev.load_checkpoint(tmp_path)
    assert saved.keys() == {"model", "optimizers", "schedule"}
    torch.save(saved["optimizers"][0], tmp_path / "optimizer.pt")
    expected = Run().loop(device, 2).learn([2]).result()
    for count, given in (None, saved["optimizers"][0]), (9, torch.load(tmp_path / "optimizer.pt")):
        run = Run(count, seed=1)
        run.model.load_state_dict(saved["model"])
        run.schedule.load_state_dict(saved["schedule"])
        run.optimizer.load_state_dict(given)
        assert_same(run.learn([2]).result(), expected)


def test_a_checkpoint_with_other_blocks_or_a_plain_optimiser_is_refused(device, tmp_path):
    Run(5).loop(device, 1, checkpoint=tmp_path / "five")
    with pytest.raises(paradev.FailedPreconditionError, match=r"\[0\].state have other keys"):
        Run(6).loop(device, 2, checkpoint=tmp_path / "five")
    Run().loop(device, 1, checkpoint=tmp_path / "plain")
    with pytest.raises(paradev.FailedPreconditionError, match="it is a plain optimiser there"):
        Run(5).loop(device, 2, checkpoint=tmp_path / "plain")


def test_a_step_refuses_one_that_it_could_not_undo(device):
    run = Run(5)
    state = State({"model": run.model}, per_rank={"optimizer": run.optimizer})
    with pytest.raises(paradev.FailedPreconditionError, match="State was not made with"):
        run.loop(device, 1, state)


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")
def test_a_spare_and_then_one_survivor_end_with_the_bits_of_one_process(device, tmp_path):
    source = f"""
    import signal, sys, torch
    import torch._dynamo  # An optimiser would, but a spare would then do it after the others.
    sys.path.append({str(Path(__file__).parent)!r})
    import paradev
    from sharding import Run

    def strike(step):
        print(step.number, device.size)
        if (device.member, step.number) in [(0, 3), (1, 5)]:
            signal.raise_signal(signal.SIGKILL)

    device = paradev.ParallelDevice()
    run = Run(5, torch.bfloat16, seed=device.member)
    run.loop(device, 7, after=strike, safe_every=2, checkpoint="run")
    """
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor", "OMP_NUM_THREADS": 1}
    result = run_script(tmp_path, source, 2, env=env, options=["--spares", "1"])
    assert result.code == 0, result
    assert result.lines(2)[-3:] == ["4 1", "5 1", "6 1"], result
    found = Run(5, torch.bfloat16, seed=9).loop(device, 8, checkpoint=tmp_path / "run")
    assert_same(found.result(), Run(None, torch.bfloat16).loop(device, 8).result())
