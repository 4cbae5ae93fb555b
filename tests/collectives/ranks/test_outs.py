"""`out=` and `in_place=True`, beyond what the random cases of test_properties.py reach."""

import tracemalloc

import numpy as np
import pytest
from ranks.samples import assert_same, reduced, rows_of, sample, samples

import paradev

pytestmark = pytest.mark.mpi

LENGTHS = 5, 70_001


def general(device, kind):
    """The method without its express path."""
    return getattr(type(device), kind).__wrapped__.__get__(device)


@pytest.fixture(params=["express", "general"])
def method(request, device):
    return lambda kind: (
        getattr(device, kind) if request.param == "express" else general(device, kind)
    )


def peak_bytes_of(function, *arguments, **options):
    tracemalloc.start()
    try:
        function(*arguments, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("length", LENGTHS)
def test_an_out_may_overlap_the_input(device, method, length):
    rank, size = device.rank, device.size
    arrays = samples(size, (size, length))
    x = arrays[rank].copy()
    method("all_gather")(x[rank], out=x.reshape(-1))
    assert_same(x, np.stack([array[r] for r, array in enumerate(arrays)]))
    x = arrays[rank].copy()
    method("all_gather")(x[-1], out=x.reshape(-1))
    assert_same(x, np.stack([array[-1] for array in arrays]))
    for parts in False, True:
        x = arrays[rank].copy()
        value = list(x) if parts else x
        assert method("all_to_all")(value, parts=parts, out=value) is value
        assert_same(x, np.stack([array[rank] for array in arrays]))
    for row in 0, -1:
        x = arrays[rank].copy()
        method("scatter")(x, out=x[row][None])
        assert_same(x[row], arrays[0][rank])
    x = arrays[rank].copy()
    method("reduce_scatter")(x, out=x[:1])
    assert_same(x[:1], rows_of(reduced(arrays), device))
    x = arrays[rank].copy()
    method("scan")(x.T, "max", out=x.reshape(length, size))
    assert_same(x.reshape(length, size), np.max(arrays[: rank + 1], axis=0).T)


@pytest.mark.parametrize("length", LENGTHS)
def test_the_arrays_of_an_out_may_be_the_inputs_in_another_order(device, method, length):
    a, b = (sample((leaf, device.rank), length) for leaf in range(2))
    method("broadcast")((a, b), out=(b, a))
    assert_same((b, a), (sample((0, 0), length), sample((1, 0), length)))
    method("all_reduce")((a[::-1], b), "max", out=(b, a))
    assert_same((b[::-1], a), (sample((1, 0), length), sample((0, 0), length)))


@pytest.mark.parametrize("length", LENGTHS)
def test_an_array_that_stands_twice_is_reduced_in_place_once(device, method, length):
    arrays = samples(device.size, length)
    x = arrays[device.rank].copy()
    method("all_reduce")({"a": x, "b": x, "c": x[1:]}, in_place=True)
    assert_same(x, reduced(arrays))


def test_no_array_is_made_for_the_root_of_a_broadcast_or_for_a_call_in_place(device, method):
    x = np.ones(1 << 21)  # Well above the pieces in which a transfer works.
    for value in x, {"a": x}:
        assert peak_bytes_of(method("all_reduce"), value, in_place=True) < x.nbytes / 2
        peak = peak_bytes_of(method("broadcast"), value, out=value)
        assert device.rank or peak < x.nbytes / 2
    assert peak_bytes_of(method("broadcast"), x) >= x.nbytes


def test_a_bad_out_on_one_rank_leaves_every_ranks_untouched(device, method):
    out = np.zeros(3 * device.size + (device.rank == device.size - 1))
    with pytest.raises(paradev.InvalidArgumentError, match="out must be float64") as caught:
        method("all_gather")(np.ones(3), out=out)
    assert caught.value.ranks == (device.size - 1,)
    assert not out.any()


def test_tensors_go_into_arrays_and_take_no_result_themselves(device):
    tensor, out = device.tensor(np.full(2, device.rank)), np.empty(2 * device.size, int)
    assert device.all_gather(tensor, out=out) is out
    assert_same(out, np.repeat(np.arange(device.size), 2))
    assert device.broadcast(tensor, out=out[:2]).tolist() == [0, 0]
    for options in {"out": tensor}, {"in_place": True}:
        with pytest.raises(paradev.InvalidArgumentError, match="must be a writable array"):
            device.all_reduce(tensor, **options)
        with pytest.raises(paradev.InvalidArgumentError, match="a graph makes new tensors"):
            paradev.function(lambda x, options=options: device.all_reduce(x, **options))(tensor)


def test_torch_tensors_and_parameters_take_results(device, torch):
    def weights(rank):
        return torch.from_numpy(sample(rank, (3, 2)))

    rank, every = device.rank, list(map(weights, range(device.size)))
    model = {"w": torch.nn.Parameter(weights(rank)), "t": weights(rank).bfloat16().T}
    assert device.broadcast(model, out=model) is model
    assert model["w"].equal(every[0])
    assert model["t"].equal(every[0].bfloat16().T)
    outs = [torch.empty(3, 2) for _ in every]
    device.all_gather(weights(rank), parts=True, out=outs)
    assert torch.stack(outs).equal(torch.stack(every))
    assert device.all_gather(weights(rank), out=torch.cat(outs).zero_()).equal(torch.cat(every))
    assert device.scan(weights(rank), out=outs[0]).equal(sum(every[: rank + 1]))
    x = weights(rank).T
    device.all_reduce(x, "min", in_place=True)
    assert x.equal(torch.stack(every).amin(0).T)


def test_no_layout_or_cast_leaves_the_express_path(device, python_calls):
    rank, size = device.rank, device.size
    strided, outs = np.ones(6)[::2], [np.empty(3) for _ in range(size)]
    device.barrier()  # On one rank, the first call opens the gate.
    python_calls.clear()
    device.all_reduce(strided, in_place=True)
    device.all_reduce(np.ones(3), out=strided)
    device.broadcast(strided, out=strided)
    device.all_to_all(outs, parts=True, out=outs)
    device.all_gather(strided, parts=True, out=outs)
    assert_same(outs, [np.full(3, float(size))] * size)
    numbers = [rank == 0, rank, np.int8(rank), 1j * rank, np.float32(rank), *range(120)]
    for op in "sum", "mean", "any":
        calls = len(python_calls)
        found = device.all_reduce(numbers, op)
        assert len(python_calls) == calls
        assert_same(found, general(device, "all_reduce")(numbers, op))
        either = general(device, "all_reduce") if rank % 2 else device.all_reduce
        assert_same(either(numbers, op), found)
        del python_calls[calls:]
    assert device.all_reduce(3, "prod") == 3**size
    assert device.all_reduce(1 << rank, "bitwise_xor") == 2**size - 1
    assert device.scan(5, exclusive=True) == 5 * rank
    assert device.all_reduce((np.float32(-rank), rank), min) == (1 - size, size - 1)
    assert not python_calls
