"""Gradients through collectives and packing, and between ranks that do different things."""

import numpy as np
import pytest
from autodiff.checker import check, draw
from autodiff.transformer import initial_weights, loss_of

import paradev

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(7, 3)), RNG.normal(size=(3, 2))
GRADIENT = X.T @ np.cos(X @ W)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-12, strict=True)


def test_each_component_has_the_gradient_of_one_process(device):
    x = device.shard(X)
    found = paradev.grad(lambda w: np.sin(x @ w).sum())(device.mirror(W))
    for part, rows in zip(device.unpack(found), np.array_split(X, device.size), strict=True):
        assert_close(part, rows.T @ np.cos(rows @ W))


def test_a_loss_that_all_ranks_hold_counts_once_for_each(device):
    x = device.shard(X)
    found = paradev.grad(lambda w: device.all_reduce(np.sin(x @ w).sum()))(device.mirror(W))
    assert_close(device.all_reduce(found).numpy(), device.size * GRADIENT)


def test_a_plain_array_that_is_mirrored_or_sharded_gets_its_whole_gradient(device):
    def loss(x, w):
        return np.sin(device.shard(x) @ device.mirror({"w": w})["w"]).sum()

    by_x, by_w = paradev.grad(loss, (0, 1))(X, W)
    assert type(by_x) is type(by_w) is np.ndarray
    assert_close(by_w, GRADIENT)
    assert_close(by_x, np.cos(X @ W) @ W.T)
    _, tangent = paradev.jvp(loss, (X, W), (X, W))
    assert_close(sum(device.unpack(tangent)), (by_x * X).sum() + (by_w * W).sum())


def test_a_plain_array_used_as_it_is_gets_the_gradient_of_its_own_process(device, is_controller):
    x = device.shard(X)
    found = paradev.grad(lambda w: np.sin(x @ (w / 2)).sum())(2 * W)
    assert_close(found if is_controller else device.all_reduce(found), GRADIENT / 2)


def test_pack_and_unpack_carry_derivatives(device, is_controller):
    parts = [np.arange(rank + 1.0) for rank in range(device.size)]

    def loss(parts):
        squares = device.unpack(device.pack(parts) ** 2)
        return sum((rank + 1) * square.sum() for rank, square in enumerate(squares))

    value, found = paradev.value_and_grad(loss)(parts)
    assert type(value) is np.float64
    for rank, part in enumerate(parts):
        assert_close(found[rank], 2 * (rank + 1) * part * (1 if is_controller else device.size))
    assert paradev.jvp(loss, (parts,), (parts,)) == (value, 2 * value)


def test_what_is_not_watched_unpacks_to_arrays_and_can_be_read(device):
    x, w = device.shard(X), device.mirror(W)
    with paradev.GradientTape() as tape:
        tape.watch(w)
        assert type(device.unpack(x)[0]) is np.ndarray
        total = device.all_reduce(x.sum())
        loss = (x @ w).sum() * total.item()
    by_x, by_w = tape.gradient(loss, [x, w])
    assert by_x is None
    assert_close(device.all_reduce(by_w).numpy(), X.sum() * X.T @ np.ones((7, 2)))


@pytest.mark.parametrize("kind", ["reduce", "gather"])
def test_a_target_may_be_on_the_root_alone(device, kind):
    w = device.mirror(W)
    with paradev.GradientTape() as tape:
        tape.watch(w)
        on_root = getattr(device, kind)({"used": w * w, "unused": w}, root=1)
    assert_close(tape.gradient(on_root and on_root["used"], w).numpy(), 2 * W)


def test_a_rank_without_weight_adds_nothing_to_a_mean_or_its_derivatives(device):
    scales, weights = device.pack([1.0, np.nan, 3.0]), device.pack([1, 0, 1])
    x = device.mirror(W) * scales

    def mean(x):
        return device.all_reduce(x, "mean", weight=weights)

    assert_close(paradev.jvp(mean, (x,), (x,))[1].numpy(), 2 * W)
    assert_close(device.all_gather(paradev.grad(mean)(x)[0, 0]).numpy(), np.array([1.5, 0, 1.5]))


def test_a_loss_made_from_a_plain_gradient_counts_once_for_each_process(device, is_controller):
    x = device.shard(X)
    gradient = paradev.grad(lambda w: (x @ device.mirror(w)) ** 2)
    expected = 2 * X.T @ X @ W
    assert_close(paradev.jvp(gradient, (W,), (W,))[1], expected)
    found = paradev.grad(lambda w: gradient(w) * W)(W)
    assert_close(found, expected * (1 if is_controller else device.size))


def test_a_transformer_trained_on_shards_has_the_gradient_of_one_process(device):
    weights, tokens = (
        initial_weights(),
        np.random.default_rng(1).integers(11, size=(2 * device.size, 6)),
    )
    expected = paradev.grad(loss_of)(weights, tokens)
    found = paradev.grad(loss_of)(device.mirror(weights), device.shard(tokens))
    for name, gradient in device.all_reduce(found, "mean").items():
        assert_close(gradient.numpy(), expected[name])


def test_a_tensor_keeps_its_derivative_on_another_device(device, rank):
    with device.split(rank % 2) as part:
        check(device, lambda x: device.tensor(part.all_reduce(x) * x), (2,))


def test_ranks_that_pass_or_get_none_take_part(device, rank):
    def moves(x):
        own = x if rank == 1 else None
        return (
            device.broadcast(own, 1),
            device.scatter(own, 1),
            device.scatter([x] * device.size if rank == 1 else None, 1, parts=True),
            device.mirror(x if rank == 0 else None),
            device.reduce(x, "max", 1),
            device.gather(x, 1),
            device.gather(x, 1, parts=True),
        )

    check(device, moves, (4, 2))


def test_a_rank_whose_loss_ignores_a_collective_still_runs_its_transpose(device, rank):
    def loss(x):
        first, second = device.all_reduce(x * x), device.all_gather(np.sin(x))
        return [first, second, x][rank]

    check(device, loss, (2,))


def test_a_rank_that_watches_nothing_serves_the_one_that_does(device, rank):
    x = device.tensor(rank + 1.0)
    with paradev.GradientTape() as tape:
        if rank == 0:
            tape.watch(x)
        loss = device.all_reduce(device.all_reduce(x) * x)
    found = tape.gradient(loss, x)
    assert found.item() == device.size * 2 * 6 if rank == 0 else found is None
    with paradev.ForwardAccumulator([x] * (rank == 0), [1.0] * (rank == 0)) as accumulator:
        assert accumulator.jvp(device.all_reduce(device.all_reduce(x) * x)).item() == 2 * 6


def test_reading_what_depends_on_a_peers_source_is_an_error(device, rank):
    with device.split(0) as own:
        x = own.tensor(1.0)
        with paradev.GradientTape() as tape:
            if rank == 0:
                tape.watch(x)
            total = own.all_reduce(x)
            loss = x * (total if rank == 0 else total.item())
        with pytest.raises(paradev.StatusError, match=r"item\(\) would lose"):  # noqa: PT012
            try:
                tape.gradient(loss, x)
            except paradev.FailedPreconditionError as error:
                own.abort_collectives(error.code, error.message)
                raise


def test_a_collective_that_no_loss_uses_is_not_transposed(device):
    x = draw(device, (2,), 0)

    def loss(x):
        device.all_reduce(np.sqrt(x - x))  # Its slope is infinite, and zero times that is NaN.
        return x.sum()

    assert_close(paradev.grad(loss)(x).numpy(), np.ones(2))


def test_a_send_refuses_a_tensor_that_is_being_differentiated(device, rank):
    def shifted(x):
        return device.send_recv(x, dest=rank, source=rank)

    with pytest.raises(paradev.FailedPreconditionError, match=r"send.*stop_gradient"):
        paradev.grad(shifted)(device.tensor(1.0))
    with pytest.raises(paradev.FailedPreconditionError, match="its send failed"):
        device.recv(rank)


def test_run_refuses_a_tensor_that_is_being_differentiated(device):
    x = device.mirror(W)
    for function in (
        lambda x: device.run(lambda _, own: 2 * own, x),
        lambda x: device.run(lambda _: 2 * x),
    ):
        with pytest.raises(paradev.FailedPreconditionError, match=r"device\.run"):
            paradev.grad(function)(x)
    found = paradev.grad(lambda x: x * device.run(lambda _, own: own, paradev.stop_gradient(x)))(x)
    assert_close(found.numpy(), W)
