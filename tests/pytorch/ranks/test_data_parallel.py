"""DataParallel gives what one process gives."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import paradev
from paradev.torch import DataParallel
from paradev.torch import gradients as averaging

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(averaging, "BUCKET_BYTES", 200)


def layers(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[4].weight = model[0].weight
    return model.double()


def examples(count, seed=1):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.double)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_bits_on_all_ranks(device, value):
    assert_close(value, device.broadcast(value), rtol=0, atol=0)


def assert_next_pass_is_right(device, model):
    alone = layers()
    x = examples(2 * device.size)
    alone(x).square().mean().backward()
    model.zero_grad()
    model(x.chunk(device.size)[device.rank]).square().mean().backward()
    assert_close(gradients(model), gradients(alone))


@pytest.mark.parametrize(
    ("count", "batch_size", "every", "options"),
    [
        (18, 6, 1, {}),
        (17, 8, 1, {"num_workers": 1}),  # The last batch has one example.
        (19, 6, 2, {"num_workers": 1, "persistent_workers": True}),
        (23, 7, 3, {}),
        (2, 1, 2, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:This (DataLoader will create|process)")
def test_training_follows_one_process(device, count, batch_size, every, options):
    def train(is_parallel):
        model = layers(device.rank if is_parallel else 0)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        loader = DataLoader(TensorDataset(examples(count)), batch_size, shuffle=True, **options)
        if is_parallel:
            parallel = DataParallel(model, device)
            loader = parallel.shard(loader)
        losses = []
        for _ in range(2):
            for number, (x,) in enumerate(loader, 1):
                is_due = number % every == 0 or number == len(loader)
                is_quiet = is_parallel and not is_due
                with parallel.accumulating() if is_quiet else contextlib.nullcontext():
                    loss = (model(x) - x).square().mean()
                    loss.backward()
                losses.append(parallel.mean(loss) if is_parallel else loss.detach())
                if is_due:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=bool(number % 2))
        return model.state_dict(), losses

    found = train(is_parallel=True)
    assert_close(found, train(is_parallel=False))
    assert_same_bits_on_all_ranks(device, found)


def test_what_is_left_accumulated_is_averaged_when_the_loop_ends(device):
    model, alone, x = layers(), layers(), examples(12)
    parallel = DataParallel(model, device)
    for part in parallel.shard(DataLoader(x, 6)):
        with parallel.accumulating():
            model(part).square().mean().backward()
    (2 * alone(x).square().mean()).backward()
    assert_close(gradients(model), gradients(alone))


@pytest.mark.parametrize("evaluate", [list, lambda loader: next(iter(loader))])
def test_a_batchs_weights_outlast_an_inner_loop_and_reach_every_model(device, evaluate):
    first, second, x = layers(0), layers(1), examples(5)
    alone = copy.deepcopy(nn.Sequential(first, second))
    parallel = DataParallel(first, device)
    DataParallel(second, device)
    for part in parallel.shard(DataLoader(x, 5)):
        evaluate(parallel.shard(DataLoader(examples(6), 6)))
        second(first(part)).square().mean().backward()
    alone(x).square().mean().backward()
    assert_close(gradients(nn.Sequential(first, second)), gradients(alone))


def test_batch_norm_is_not_left_with_one_row(device):
    model, x = nn.BatchNorm1d(4).double(), examples(3)
    alone = copy.deepcopy(model)
    for part in DataParallel(model, device).shard(DataLoader(x, 8)):
        model(part).exp().mean().backward()
    alone(x).exp().mean().backward()
    assert_close((gradients(model), model.state_dict()), (gradients(alone), alone.state_dict()))


def test_loaders_that_would_lose_or_mix_up_examples_are_refused(device):
    parallel, rows = DataParallel(layers(), device), range(9)
    sampler = DistributedSampler(rows, device.size, device.rank)
    with pytest.raises(paradev.InvalidArgumentError, match="DistributedSampler"):
        parallel.shard(DataLoader(rows, 2, sampler=sampler))
    for dataset in Subset(rows, [device.rank, 5]), range(4 + device.rank):
        with pytest.raises(paradev.InvalidArgumentError, match="same dataset on every rank"):
            list(parallel.shard(DataLoader(dataset, 2)))


def test_an_empty_batch_does_not_end_lockstep(device):
    batches = DataParallel(layers(), device).lockstep([examples(0), None, examples(2)])
    assert [len(batch) for batch in batches] == [2]


def test_buckets_are_reduced_while_backward_runs(device, monkeypatch):
    model, calls, all_reduce = layers(), [], device.all_reduce
    DataParallel(model, device)

    def noted(*arguments, **options):
        calls.append(all_reduce(*arguments, **options))
        return calls[-1]

    monkeypatch.setattr(device, "all_reduce", noted)
    seen = []
    model[0].weight.register_hook(lambda _: seen.append(paradev.join_any(calls, 60)))
    model(examples(2)).sum().backward()
    assert seen == [0]


def test_accumulating_sends_nothing(device):
    model = layers()
    with DataParallel(model, device).accumulating():
        for _ in range(device.rank):
            model(examples(2)).sum().backward()
    device.barrier()


def test_ranks_may_use_different_parameters_in_different_orders(device):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(5)).double()
    alone = copy.deepcopy(model)
    DataParallel(model, device)

    def loss(heads, rank):
        x = examples(3, rank)
        for index in [[0, 1], [3, 1, 0], [2]][rank]:
            x = heads[index](x)
        return x.square().mean()

    loss(model, device.rank).backward()
    (sum(loss(alone, rank) for rank in range(device.size)) / device.size).backward()
    assert model[4].weight.grad is None
    assert_close(gradients(model), gradients(alone))


def test_a_gradient_that_the_user_keeps_is_not_overwritten(device):
    model = layers()
    DataParallel(model, device)
    model(examples(2, 5)).sum().backward()
    kept = {name: gradient.detach().view(-1) for name, gradient in gradients(model).items()}
    copies = copy.deepcopy(kept)
    assert_next_pass_is_right(device, model)
    assert_close(kept, copies)


def test_a_new_data_parallel_replaces_the_last(device):
    model = layers()
    with device.split(0) as old:
        DataParallel(model, old)
    DataParallel(model, device)
    assert_next_pass_is_right(device, model)


def test_a_parameter_may_thaw(device):
    model = layers()
    model[2].requires_grad_(False)
    DataParallel(model, device)
    model(examples(2)).sum().backward()
    assert model[2].weight.grad is None
    model[2].requires_grad_(True)
    assert_next_pass_is_right(device, model)


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_checkpointed_layers_that_share_weights(device, is_reentrant):
    def backward(model, x):
        x = x.clone().requires_grad_()
        for _ in range(3):
            x = checkpoint(model[:3], x, use_reentrant=is_reentrant)
        model[4](x).square().mean().backward()

    model, alone, x = layers(), layers(), examples(2 * device.size)
    DataParallel(model, device)
    backward(model, x.chunk(device.size)[device.rank])
    backward(alone, x)
    assert_close(gradients(model), gradients(alone))


def test_gradients_keep_their_form_and_buffers_are_rank_0s(device):
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            "words": nn.Embedding(9, 2, sparse=True),
            "image": nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last),
            "narrow": nn.Linear(4, 2).bfloat16(),
            "norm": nn.BatchNorm1d(4),
        }
    )
    alone = copy.deepcopy(model)
    DataParallel(model, device)

    def loss(parts, rank):
        x = examples(8, rank).float()
        outputs = parts.words(torch.tensor([rank, 7])), parts.image(x.view(1, 2, 4, 4))
        outputs += parts.narrow(x.bfloat16()), parts.norm(x).sin()
        return sum(output.float().square().mean() for output in outputs)

    loss(model, device.rank).backward()
    for rank in range(device.size):
        (loss(alone, rank) / device.size).backward()
        if rank == 0:
            assert_close(dict(model.named_buffers()), dict(alone.named_buffers()), rtol=0, atol=0)
    assert model.words.weight.grad.is_sparse
    assert model.image.weight.grad.stride() == model.image.weight.stride()
    for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
        slack = {"rtol": 0.02, "atol": 0.01} if found.dtype == torch.bfloat16 else {}
        assert_close(found.grad.to_dense(), expected.grad.to_dense(), **slack)


def test_without_fillers_each_example_is_seen_once(device):
    loader = DataParallel(layers(), device).shard(DataLoader(range(9), 4, True), fill=False)
    seen = device.all_gather(torch.cat(list(loader)))
    assert sorted(seen.tolist()) == list(range(9))


def test_uneven_numbers_of_batches_neither_hang_nor_skew_the_mean(device):
    model, alone = layers(), layers()
    parallel = DataParallel(model, device)
    shares = [[examples(3, 1)], [examples(1, 2), examples(2, 3)], []][: device.size]
    for number, batch in enumerate(parallel.lockstep({"x": x} for x in shares[device.rank])):
        whole = torch.cat([share[number] for share in shares if number < len(share)])
        for net, x in (model, batch["x"]), (alone, whole):
            net.zero_grad()
            net(x).square().mean().backward()
        assert_close(gradients(model), gradients(alone))
    assert number == 1


def test_a_rank_that_skips_a_batch_is_found(device):
    model = layers()
    batches = iter(DataParallel(model, device).shard(DataLoader(examples(12), 6)))
    x = next(batches)
    x = next(batches) if device.rank == 1 else x
    with pytest.raises(
        paradev.InvalidArgumentError, match=r"(?s)batch 0.*batch 1|batch 1.*batch 0"
    ):
        model(x).sum().backward()


@pytest.mark.parametrize(
    "other", [lambda: nn.Linear(4, 3), lambda: nn.Linear(4, 2, bias=False)], ids=["shape", "count"]
)
def test_models_that_differ_are_refused_on_every_rank(device, other):
    with pytest.raises(paradev.InvalidArgumentError, match="disagree"):
        DataParallel(other() if device.rank == 1 else nn.Linear(4, 2), device)


def test_an_abort_is_raised_by_backward_and_a_reset_mends_it(device):
    model = layers()
    DataParallel(model, device)
    if device.rank == 1:
        device.abort_collectives(paradev.Code.DATA_LOSS, "bad shard")
    with pytest.raises(paradev.DataLossError, match="bad shard"):
        model(examples(2)).sum().backward()
    assert set(gradients(model).values()) == {None}
    device.reset_collectives()
    assert_next_pass_is_right(device, model)


def test_a_backward_pass_that_fails_half_way_frees_the_peers(device):
    model = layers()
    DataParallel(model, device)
    with (
        model[0].weight.register_hook(lambda _: 1 / 0 if device.rank == 1 else None),
        pytest.raises(ZeroDivisionError if device.rank == 1 else paradev.AbortedError),
    ):
        model(examples(2)).sum().backward()
    device.reset_collectives()
    assert_next_pass_is_right(device, model)


def test_a_loader_without_indices_is_refused_with_the_fix(device):
    with pytest.raises(paradev.InvalidArgumentError, match="lockstep"):
        DataParallel(layers(), device).shard([examples(2)])
