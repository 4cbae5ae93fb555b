import collections
import time

import ml_dtypes
import numpy as np
import pytest
from ranks.samples import (
    LAYOUTS,
    NUMBERS,
    OPS,
    assert_same,
    laid_out,
    lengths_near_thresholds,
    reduced,
    rows_of,
    sample,
    samples,
)

import paradev
from paradev import InvalidArgumentError
from paradev.collectives.call import Call

pytestmark = pytest.mark.mpi

Point = collections.namedtuple("Point", "x y")


@pytest.fixture
def device(device):
    """Past its first call, which never takes the express path."""
    device.barrier()
    return device


def test_sum_and_product_of_a_pair(device):
    if device.size < 2:
        pytest.skip("needs two ranks")
    if pair := device.split(0 if device.rank < 2 else None):
        assert_same(pair.all_reduce([-1.5, 3.5][pair.rank]), 2.0)
        assert_same(pair.all_reduce([7, 9][pair.rank], "prod"), 63)


@pytest.mark.parametrize("op", OPS)
def test_every_number_reduces_as_in_numpy(device, op):
    for dtype in NUMBERS:
        for shape in (), (0, 3), (7, 5):
            arrays = samples(device.size, shape, dtype)
            found = device.all_reduce(arrays[device.rank], op)
            assert_same(found, reduced(arrays, op), f"{dtype}{shape}")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_precision_value_is_widened_and_rounded_as_in_numpy(device, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    # Neighbours make ties, and strangers make every other kind of rounding.
    neighbours = [np.roll(values, rank) for rank in range(device.size)]
    strangers = [np.random.default_rng(rank).permutation(values) for rank in range(device.size)]
    alone = [np.zeros_like(values) if rank else values for rank in range(device.size)]
    for arrays in alone, neighbours, strangers:
        for op in "sum", "mean", "prod", "min", "max":
            found, expected = device.all_reduce(arrays[device.rank], op), reduced(arrays, op)
            assert found.dtype == dtype
            with np.errstate(invalid="ignore"):
                assert np.array_equal(found.astype("f4"), expected.astype("f4"), equal_nan=True), op


def test_the_halves_of_a_narrow_complex_number_are_both_reduced(device):
    if not hasattr(ml_dtypes, "complex32"):
        pytest.skip("this ml_dtypes has no complex32")
    x = np.array([1 + 2j, 3 - 1j], ml_dtypes.complex32)
    assert_same(device.all_reduce(x), (x.astype("c8") * device.size).astype(x.dtype))
    assert_same(device.all_reduce(x, "mean", weight=2), x)


def test_means_do_not_overflow(device):
    halves = np.full(4, 60000, np.float16)
    assert_same(device.all_reduce(halves, "mean"), halves)
    assert_same(device.all_reduce(halves, "mean", weight=1000), halves)
    assert_same(device.all_reduce(np.int8([127, -128]), "mean"), np.array([127.0, -128.0]))
    assert_same(device.all_reduce(2**62, "mean"), 2.0**62)


def test_integer_sums_wrap_and_bool_sums_count(device):
    assert_same(device.all_reduce(np.uint8(200)), np.uint8(200 * device.size % 256))
    assert_same(device.all_reduce(np.array([True, device.rank == 0])), np.array([device.size, 1]))


def test_nan_from_any_rank_spreads(device):
    for dtype in "f2", "f4", "f8", "g", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2:
        x = np.ones(device.size + 1, dtype)
        x[device.rank] = np.nan
        for op in "sum", "mean", "prod", "min", "max":
            found = np.isnan(device.all_reduce(x, op).astype("f8"))
            assert found.tolist() == [True] * device.size + [False], (dtype, op)


def test_overflow_is_silent_whatever_numpy_is_told(device):
    with np.errstate(all="raise"):
        assert device.all_reduce(np.float32(3e38), "mean", weight=2) == np.inf


def test_scalars_come_back_as_the_kind_that_was_given(device):
    size = device.size
    assert_same(device.all_reduce(2), 2 * size)
    assert_same(device.all_reduce(2, "mean"), 2.0)
    assert_same(device.all_reduce(0.5 + 1j), (0.5 + 1j) * size)
    assert_same(device.all_reduce(True), size)
    assert_same(device.all_reduce(device.rank == 0, "any"), True)
    assert_same(device.all_reduce(device.rank, "all"), False)
    assert_same(device.all_reduce(np.float32(1.5)), np.float32(1.5 * size))
    assert_same(device.all_reduce(np.array(1.5)), np.array(1.5 * size))


def test_nests_keep_their_form_and_dicts_match_by_key(device):
    def nest(a, b, count, is_reversed):
        items = [
            ("w", [a, (b, None)]),
            (3, Point(count, {})),
            ("b", collections.OrderedDict(z=b, a=a)),
        ]
        return dict(items[::-1] if is_reversed else items)

    first, second = samples(device.size, (2, 3)), samples(device.size, 5, "i2")
    is_odd = device.rank % 2
    found = device.all_reduce(nest(first[device.rank], second[device.rank], 1, is_odd))
    assert_same(found, nest(reduced(first), reduced(second), device.size, is_odd))
    for empty in {}, [], None:
        assert_same(device.all_reduce(empty), empty)


def test_a_dtype_without_a_kernel_does_not_change_its_neighbours(device):
    columns = [samples(device.size, 9, dtype) for dtype in NUMBERS]
    for op in OPS:
        found = device.all_reduce([arrays[device.rank] for arrays in columns], op)
        assert_same(found, [reduced(arrays, op) for arrays in columns], op)


def test_tensors_come_back_as_tensors(device):
    arrays = samples(device.size, (7, 2))
    x, total = device.tensor(arrays[device.rank]), reduced(arrays)
    found = device.all_reduce({"tensor": x, "array": arrays[device.rank]})
    assert isinstance(found["tensor"], paradev.ParallelTensor)
    assert_same([found["tensor"].numpy(), found["array"]], [total, total])
    assert_same(device.reduce_scatter(x).numpy(), rows_of(total, device))
    if (at_root := device.reduce(x)) is not None:
        assert_same(at_root.numpy(), total)


def test_torch_tensors_come_back_as_torch_tensors(device, torch):
    base = torch.arange(8.0).reshape(2, 4).T
    for dtype in torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int32, torch.complex64:
        x, total = base.to(dtype), (base * device.size).to(dtype)
        torch.testing.assert_close(device.all_reduce({"x": x})["x"], total, rtol=0, atol=0)
        rows = torch.tensor_split(total, device.size)[device.rank]
        torch.testing.assert_close(device.reduce_scatter(x), rows, rtol=0, atol=0)
        out = torch.empty(4, 2, dtype=dtype)
        assert device.all_reduce(x, out=out) is out
        torch.testing.assert_close(out, total, rtol=0, atol=0)
    loss = torch.nn.Parameter(torch.tensor(2.0, dtype=torch.bfloat16))
    assert device.all_reduce(loss, "mean", weight=torch.tensor(3)).item() == 2
    x = torch.tensor([1 + 2j, 3 - 4j])
    assert device.all_reduce(x, out=x.clone().conj()).tolist() == (x * device.size).tolist()
    with pytest.raises(InvalidArgumentError, match="sparse"):
        device.all_reduce(base.to_sparse())


def test_reduce_gives_the_root_alone_a_result(device):
    for length in 3, 50_000:
        arrays = samples(device.size, length)
        for root in range(device.size):
            expected = reduced(arrays, "max") if device.rank == root else None
            assert_same(device.reduce(arrays[device.rank], "max", root), expected)
            out = np.empty(length, "f4") if device.rank == root else None
            assert device.reduce(arrays[device.rank], "max", root, out=out) is out
            assert_same(out, expected)


def test_reduce_scatter_cuts_as_array_split_does(device):
    for rows in 0, 1, device.size, 2 * device.size + 1:
        first, second = samples(device.size, (rows, 2)), samples(device.size, rows + 1, "i1")
        found = device.reduce_scatter((first[device.rank], None, second[device.rank]), "mean")
        means = [rows_of(reduced(arrays, "mean"), device) for arrays in (first, second)]
        assert_same(found, (means[0], None, means[1]))


def test_lengths_around_every_threshold_give_the_same_bits(device):
    lengths = lengths_near_thresholds(device.size, 4)
    arrays = [np.random.default_rng(rank).random(lengths[-1], "f4") for rank in range(device.size)]
    x, total = arrays[device.rank], reduced(arrays)
    for length in lengths:
        assert np.array_equal(device.all_reduce(x[:length]), total[:length]), length
        assert np.array_equal(device.reduce_scatter(x[:length]), rows_of(total[:length], device))


def test_leaves_of_odd_sizes_are_cut_between_numbers(device):
    forms = [(1, "i1"), (8191, "f4"), (3, "f2"), (4097, "c16"), (0, "f8"), (32767, "u1")]
    forms += [(8192, "f4"), (70_001, "f2"), (5, "f8"), (131_073, "f8"), (9, "i1")]
    columns = {f"leaf {i}": samples(device.size, *form) for i, form in enumerate(forms)}
    x = {key: arrays[device.rank] for key, arrays in columns.items()}
    totals = {key: reduced(arrays) for key, arrays in columns.items()}
    assert_same(device.all_reduce(x), totals)
    assert_same(device.reduce_scatter(x), {key: rows_of(t, device) for key, t in totals.items()})


def test_the_order_of_addition_ignores_delays_length_and_fusion(device):
    values = np.float32([1e8, 1, -1e8, 1, 3])[: device.size]
    total, own = reduced(list(values))[()], values[device.rank]
    for late in range(device.size):
        for length in 1, 1000, 100_000:
            time.sleep(0.003 * (device.rank == late))
            x, expected = np.full(length, own), np.full(length, total)
            assert_same(device.all_reduce(x), expected)
            assert_same(device.all_reduce({"a": own, "b": x}), {"a": total, "b": expected})


def test_a_complex_product_has_the_same_bits_at_any_length(device):
    for dtype in "c8", "c16":
        x = sample(device.rank, 24, dtype)
        one_by_one = device.all_reduce([x[i : i + 1] for i in range(len(x))], "prod")
        assert_same(np.concatenate(one_by_one), device.all_reduce(x, "prod"))


@pytest.mark.parametrize("layout", ["strided", "unaligned", "big-endian"])
def test_ranks_on_the_express_path_pair_with_ranks_in_python(device, python_calls, layout):
    is_slow, calls = device.rank % 2 == 1, 0
    for dtype in "f4", "i8", "f2", "c16":
        for length in 2, 3000, 50_000:
            arrays = samples(device.size, length, dtype)
            x, total = arrays[device.rank], reduced(arrays)
            if is_slow:
                x = (
                    x.astype(x.dtype.newbyteorder(">"))
                    if layout == "big-endian"
                    else laid_out(x, layout)
                )
            assert_same(device.all_reduce(x, name="größe", timeout=20), total)
            keys = ["é", "b", "a10", "a9", "", "𝄞"][:: -1 if is_slow else 1]
            found = device.all_reduce({key: x[: len(key) + length // 2] for key in keys})
            assert_same(found, {key: total[: len(key) + length // 2] for key in keys})
            calls += 2
    has_express = not is_slow or layout != "big-endian"
    assert len(python_calls) == (0 if has_express else calls)


def test_floats_take_the_express_path_and_keep_their_types(device, python_calls):
    metrics = {"a": 0.5 + device.rank, "b": np.float32(device.rank), "c": np.float64(-device.rank)}
    total = device.size * (device.size - 1) / 2
    expected = {"a": total + device.size / 2, "b": np.float32(total), "c": np.float64(-total)}
    assert_same(device.all_reduce(metrics), expected)
    for name, value in metrics.items():
        assert_same(device.all_reduce(value), expected[name])
    assert len(python_calls) == (0 if device.size > 1 else 4)


def test_each_kind_of_value_pairs_with_a_plain_array(device):
    x = np.array(1.5)
    kinds = [x, 1.5, np.float64(1.5), device.tensor(x)]
    for shift in range(len(kinds)):
        assert np.asarray(device.all_reduce(kinds[(device.rank + shift) % 4])) == 1.5 * device.size
    x = np.ones(3, ml_dtypes.bfloat16)
    assert_same(device.all_reduce(x[::-1] if device.rank else x), reduced([x] * device.size))


def test_small_leaves_travel_fused(device, monkeypatch):
    if device.size == 1:
        pytest.skip("needs two ranks")
    transfers = []

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: transfers.append(name) or function(*args))

    for name in "share_bytes", "meet", "reduce", "move":
        count(Call, name)
    leaves = {"nested, and so left to Python": [sample(index, 60) for index in range(200)]}
    for collective in device.all_reduce, device.reduce_scatter, device.all_gather, device.broadcast:
        transfers.clear()
        collective(leaves)
        assert 0 < len(transfers) <= 5 * device.size, collective.__name__


@pytest.mark.parametrize("length", [5, 100_000])
def test_out_may_lie_anywhere(device, length):
    arrays = samples(device.size, (length, 2))
    x, total = arrays[device.rank], reduced(arrays)
    outs = [laid_out(np.zeros_like(x), layout) for layout in LAYOUTS if layout != "read-only"]
    for out in [*outs, np.zeros(x.shape, ">f4")]:
        assert device.all_reduce(x, out=out) is out
        assert np.array_equal(out, total)
    for start in 0, 1, 2:  # Before the input, on it, and after it.
        memory = np.zeros((length + 2, 2), "f4")
        memory[1:-1] = x
        assert_same(device.all_reduce(memory[1:-1], out=memory[start : start + length]), total)


def test_out_may_be_a_nest_even_of_other_inputs(device):
    first, second = samples(device.size, 30_000), samples(device.size, 30_000, "f8")
    second = [array.astype("f4")[::-1].copy() for array in second]
    x = {"a": first[device.rank].copy(), "b": second[device.rank].copy()}
    for out in {key: np.zeros_like(x[key]) for key in "ba"}, {"b": x["a"], "a": x["b"]}:
        assert device.all_reduce(x, out=out) is out
        assert_same(out, {"b": reduced(second), "a": reduced(first)})


def test_out_has_the_dtype_of_the_result(device):
    arrays = samples(device.size, 4, "i2")
    for op, dtype in ("mean", "f8"), ("any", "?"):
        out = device.all_reduce(arrays[device.rank], op, out=np.zeros(4, dtype))
        assert_same(out, reduced(arrays, op))


def test_a_failed_call_leaves_an_input_that_is_also_its_out(device):
    x = np.arange(4.0)
    with pytest.raises(InvalidArgumentError, match="weights of all ranks are 0"):
        device.all_reduce(x, "mean", weight=0, out=x)
    assert_same(x, np.arange(4.0))


def test_weights_count_each_sample_once(device):
    shard = rows_of(np.arange(10), device)
    assert device.all_reduce(shard.mean(), "mean", weight=len(shard)) == 4.5


def test_weighted_means_match_numpy(device):
    weights = np.arange(device.size) + 0.5
    for dtype, tolerance in ("f8", 1e-12), ("f4", 1e-5), ("f2", 1e-2), ("i2", 1e-9), ("G", 1e-12):
        arrays = samples(device.size, (7, 2), dtype)
        x, options = arrays[device.rank], {"op": "mean", "weight": weights[device.rank]}
        found = device.all_reduce(x, **options)
        assert found.dtype == reduced(arrays, "mean").dtype
        np.testing.assert_allclose(found, np.average(arrays, 0, weights), atol=tolerance)
        assert_same(device.reduce_scatter(x, **options), rows_of(found, device))
        assert_same(device.reduce(x, **options), None if device.rank else found)


def test_a_rank_without_samples_does_not_spoil_the_mean(device):
    loss, count = (np.nan, 0) if device.rank else (2.5, 4)
    assert_same(device.all_reduce({"loss": loss}, "mean", weight=count), {"loss": 2.5})


def test_lockstep_carries_ranks_through_uneven_batches(device):
    counts = [5, 3, 0, 1, 4][: device.size]
    batches = (np.arange(3.0) + index for index in range(counts[device.rank]))
    totals = [device.all_reduce(len(batch)) for batch in device.lockstep(batches, fill=())]
    assert totals == [3 * sum(count > step for count in counts) for step in range(5)]
    assert list(device.lockstep([])) == []
    assert list(device.lockstep([None, 0] if device.rank == 0 else [])) == [
        None,
        None if device.rank else 0,
    ]


def test_a_started_reduction_sees_its_input_as_it_was(device):
    arrays = samples(device.size, 50_000)
    x = arrays[device.rank].copy()
    pending = device.start_execute("all_reduce", x)
    x[:] = -1
    assert_same(pending.join().numpy(), reduced(arrays))
