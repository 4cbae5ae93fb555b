"""Lazy and strided views as inputs and outputs, of the backend's calls and the device's own."""

import itertools

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.mpi

VIEWS = {
    "strided": lambda x: torch.stack([x, ~x if x.dtype == torch.bool else x + 1], -1)[..., 0],
    "transposed": lambda x: x.T.contiguous().T,
    "neg": lambda x: torch._neg_view(-x),
    "conj": lambda x: x.conj().resolve_conj().conj(),
    "imag of conj": lambda x: torch.complex(x, -x).conj().imag,
}
CASES = [
    *itertools.product(["strided", "transposed"], [torch.bool, torch.int16, torch.bfloat16]),
    *itertools.product(["neg"], [torch.int64, torch.bfloat16, torch.float16, torch.complex64]),
    ("conj", torch.complex128),
    ("imag of conj", torch.float32),
]
# Nothing, what travels with the labels of a call, and what is read where it lies.
COLUMNS = [0, 1, 30_000]


def values(dtype, columns, size):
    """A tensor for each rank, with a row for each rank."""
    generator = torch.Generator().manual_seed(columns)
    real, imaginary = torch.randint(-9, 9, (2, size, size, columns), generator=generator)
    if dtype == torch.bool:
        return list(real > 4)
    return list((real + 1j * imaginary if dtype.is_complex else real).to(dtype))


def check(found, expected):
    assert found.dtype == expected.dtype
    assert torch.equal(found, expected)


@pytest.mark.parametrize("is_async", [False, True])
def test_in_the_backend(rank, is_async):
    group, size = dist.group.WORLD, dist.get_world_size()
    after, before = (rank + 1) % size, (rank - 1) % size
    for (name, dtype), columns in itertools.product(CASES, COLUMNS):
        view, xs = VIEWS[name], values(dtype, columns, size)
        total, column = sum(xs[1:], xs[0]), torch.stack([x[rank] for x in xs])

        def own(view=view, x=xs[rank]):
            return view(x.clone())

        def blank(like, view=view):
            return view(torch.ones_like(like))

        # Torch's functions refuse a conj view, so the group's methods are called.
        def run(method, kind, *arguments):
            options = getattr(dist.distributed_c10d, f"{kind}Options")()
            options.asyncOp = is_async
            method(*arguments, options).wait()
            return arguments[0]

        check(run(group.allreduce, "Allreduce", own()), total)
        check(run(group.reduce, "Reduce", own()), xs[rank] if rank else total)
        check(run(group.broadcast, "Broadcast", own()), xs[0])
        out = blank(torch.cat(xs))
        check(run(group.all_gather_single, "Allgather", out, own()), torch.cat(xs))
        outs = run(group.allgather, "Allgather", list(map(blank, xs)), own())
        check(torch.cat(outs), torch.cat(xs))
        row = total[rank : rank + 1]
        check(run(group.reduce_scatter_single, "ReduceScatter", blank(row), own()), row)
        check(run(group.all_to_all_single, "AllToAll", blank(column), own(), [], []), column)
        source = [before] if is_async else []
        work = (group.recv if source else group.recv_anysource)([out := own()], *source, 0)
        group.send([own()], after, 0)
        work.wait()
        check(out, xs[before])


def test_in_the_devices_calls(device):
    rank, size = device.rank, device.size
    after, before = (rank + 1) % size, (rank - 1) % size
    for (name, dtype), columns in itertools.product(CASES, COLUMNS):
        view, xs = VIEWS[name], values(dtype, columns, size)
        x, total = view(xs[rank].clone()), sum(xs[1:], xs[0])
        op = "any" if dtype == torch.bool else "sum"
        for call, arguments, options, expected in [
            (device.all_reduce, [op], {}, total),
            (device.reduce_scatter, [op], {}, total[rank : rank + 1]),
            (device.broadcast, [1], {}, xs[1]),
            (device.all_gather, [], {}, torch.cat(xs)),
            (device.all_to_all, [], {}, torch.stack([theirs[rank] for theirs in xs])),
            (device.send_recv, [], {"dest": after, "source": before}, xs[before]),
        ]:
            check(call(x, *arguments, **options), expected)
            out = view(torch.ones_like(expected))
            assert call(x, *arguments, **options, out=out, wait=False).join() is out
            check(out, expected)
        check(device.broadcast({"x": x, "object": "too"}, 1)["x"], xs[1])
        check(device.all_reduce(x, op, in_place=True), total)
