import fractions
import pickle

import numpy as np
import pytest
from ranks.samples import (
    LAYOUTS,
    NUMBERS,
    OTHERS,
    assert_same,
    laid_out,
    lengths_near_thresholds,
    native,
    rows_of,
    sample,
    samples,
)

import paradev

pytestmark = pytest.mark.mpi


def test_all_to_all_of_a_pair(device):
    if device.size < 2:
        pytest.skip("needs two ranks")
    if pair := device.split(0 if device.rank < 2 else None):
        found = pair.all_to_all(np.array([[1, 3], [2, 4]][pair.rank]))
        assert found.tolist() == [[1, 2], [3, 4]][pair.rank]


def test_gathers_take_uneven_lengths_without_counts(device):
    parts = [np.full((rank, 2), rank) for rank in range(device.size)]
    assert_same(device.all_gather(parts[device.rank]), np.concatenate(parts))
    for root in range(device.size):
        found = device.gather(parts[device.rank], root)
        assert_same(found, np.concatenate(parts) if device.rank == root else None)


def test_gathers_stack_scalars(device):
    ranks = np.arange(device.size)
    assert_same(device.all_gather(device.rank), ranks)
    assert_same(device.all_gather(device.rank == 0), ranks == 0)
    assert_same(device.all_gather(np.float16(device.rank)), ranks.astype("f2"))
    assert_same(device.all_gather(np.array(device.rank / 2)), ranks / 2)


def test_every_fixed_size_dtype_moves_from_any_layout(device):
    for index, dtype in enumerate(NUMBERS + OTHERS):
        arrays, note = samples(device.size, (4, 3), dtype), str(dtype)
        x = laid_out(arrays[device.rank], LAYOUTS[(index + device.rank) % len(LAYOUTS)])
        joined = np.concatenate(arrays, dtype=native(x).dtype)
        swapped = np.concatenate([rows_of(array, device) for array in arrays], dtype=joined.dtype)
        assert_same(device.broadcast(x), arrays[0], note)
        assert_same(device.scatter(x), rows_of(arrays[0], device), note)
        assert_same(device.all_gather(x), joined, note)
        assert_same(device.all_to_all(x), swapped, note)
        assert_same(device.all_gather(x, parts=True), arrays, note)


def test_equal_dtypes_match_however_they_were_made(device):
    for dtype in (
        np.dtype("f4"),
        np.dtype("i8"),
        np.dtype("M8[s]"),
        np.dtype("m8[s]"),
        np.dtype("U2"),
    ):
        x = sample(0, 3, dtype)
        for twin in pickle.loads(pickle.dumps(x)), x.astype(dtype.newbyteorder(">")):
            own = twin if device.rank else x
            assert_same(device.all_gather(own), np.tile(x, device.size))
            assert_same(device.broadcast(own), x)


def test_empty_and_0d_arrays_move(device):
    for shape in (0,), (0, 3), (3, 0):
        x = np.zeros(shape, "i2")
        assert_same(device.broadcast(x), x)
        assert_same(device.all_gather(x), np.concatenate([x] * device.size))
        assert_same(device.scatter(x), rows_of(x, device))
        assert_same(device.all_to_all(x), np.concatenate([rows_of(x, device)] * device.size))
    assert_same(device.broadcast(np.array(device.rank + 0.5)), np.array(0.5))


def test_lengths_around_every_threshold_arrive_whole(device):
    lengths = lengths_near_thresholds(device.size, 1)
    data = sample(0, lengths[-1] + device.size, "u1")
    for length in lengths:
        arrays = [data[rank : rank + length] for rank in range(device.size)]
        x, root = arrays[device.rank], length % device.size
        assert np.array_equal(device.broadcast(x, root), arrays[root]), length
        swapped = np.concatenate([rows_of(array, device) for array in arrays])
        assert np.array_equal(device.all_to_all(x), swapped), length


def test_large_uneven_parts_among_small_ones_arrive_whole(device):
    def nest(rank):
        lengths = [3, (5 << 20) * (rank == 1), 32767 + rank, 0, 200_000 * rank + 1]
        return tuple(sample(rank, length, "u1") for length in lengths)

    nests = [nest(rank) for rank in range(device.size)]
    joined = tuple(np.concatenate(column) for column in zip(*nests, strict=True))
    assert_same(device.all_gather(nests[device.rank]), joined)
    assert_same(device.gather(nests[device.rank]), None if device.rank else joined)
    found = device.scatter(None if device.rank else nests, parts=True)
    assert_same(found, nests[device.rank])


def test_large_objects_arrive_whole(device):
    for length in (32 << 10) - 100, 32 << 10, (1 << 20) - 30, 2 << 20:
        texts = [sample(rank, length + 20 * rank, "u1").tobytes() for rank in range(device.size)]
        assert device.all_gather(texts[device.rank]) == texts


def test_results_are_new_writable_arrays(device):
    x = laid_out(np.arange(6.0), "read-only")
    for move in device.broadcast, device.scatter, device.all_gather, device.all_to_all:
        found = move(x)
        assert found.flags.writeable
        assert not np.shares_memory(found, x)


def test_broadcast_takes_any_picklable_value_from_any_root(device):
    value = {"z": [np.arange(3), None, ("text", 2**70)], 1: {fractions.Fraction(1, 3)}}
    value |= {"scalars": [1, 2.5, True, np.float32(3)], "ragged": np.array([[1], "a"], object)}
    for root in range(device.size):
        assert_same(device.broadcast(value if device.rank == root else None, root), value)
    assert device.broadcast(None) is None
    assert device.broadcast(f"from {device.rank}") == "from 0"


def test_broadcast_takes_a_value_that_contains_itself(device):
    loop = [np.arange(3)]
    loop.append(loop)
    found = device.broadcast(None if device.rank else loop)
    assert found[1] is found
    assert_same(found[0], loop[0])


def test_array_subclasses_keep_what_they_add(device):
    found = device.broadcast(np.ma.masked_array([1, 2, 3], [False, True, False]))
    assert found.tolist() == [1, None, 3]


def test_gathers_join_each_array_of_a_nest_and_list_its_objects(device):
    ranks = range(device.size)
    x = {"ids": np.arange(device.rank), "more": (device.rank / 2, f"rank {device.rank}")}
    x["error"] = "bad" if device.rank == 1 else None
    expected = {
        "ids": np.concatenate([np.arange(rank) for rank in ranks]),
        "more": (np.arange(device.size) / 2, [f"rank {rank}" for rank in ranks]),
        "error": ["bad" if rank == 1 else None for rank in ranks],
    }
    if device.rank % 2:
        x, expected = dict(reversed(x.items())), dict(reversed(expected.items()))
    assert_same(device.all_gather(x), expected)
    assert_same(device.gather(x), None if device.rank else expected)


def test_nests_are_split_leaf_by_leaf_and_none_stays(device):
    arrays = samples(device.size, (7, 2))
    x = {"x": arrays[device.rank], "rest": (None, arrays[device.rank][:2, 0])}
    parts = [rows_of(array, device) for array in arrays]
    shorter = [rows_of(array[:2, 0], device) for array in arrays]
    found = device.scatter(None if device.rank else x)
    assert_same(found, {"x": parts[0], "rest": (None, shorter[0])})
    expected = {"x": np.concatenate(parts), "rest": (None, np.concatenate(shorter))}
    assert_same(device.all_to_all(x), expected)


@pytest.mark.parametrize("dtype", [object, np.dtypes.StringDType()], ids=["object", "strings"])
def test_arrays_of_objects_are_joined_and_split_like_others(device, dtype):
    arrays = [np.array([f"{r}" * i for i in range(4 + r)], dtype) for r in range(device.size)]
    x = arrays[device.rank]
    assert_same(device.all_gather(x), np.concatenate(arrays))
    assert_same(device.scatter(x), rows_of(arrays[0], device))
    assert_same(device.all_to_all(x), np.concatenate([rows_of(a, device) for a in arrays]))


def test_parts_are_one_item_per_rank_of_any_form(device):
    def item(source, dest):
        forms = [None, sample(source, (dest, 2)), {"from": source, "to": [np.arange(dest)]}, "text"]
        return forms[(source + 2 * dest) % 4]

    ranks, own, last = range(device.size), device.rank, device.size - 1
    outgoing, column = [item(own, dest) for dest in ranks], [item(source, 1) for source in ranks]
    assert_same(device.all_to_all(outgoing, parts=True), [item(source, own) for source in ranks])
    assert_same(device.scatter(outgoing, last, parts=True), item(last, own))
    assert_same(device.all_gather(item(own, 1), parts=True), column)
    assert_same(device.gather(item(own, 1), last, parts=True), column if own == last else None)


def test_tensors_come_back_as_tensors(device):
    arrays = samples(device.size, (5, 2))
    x = device.tensor(arrays[device.rank])
    for found, expected in [
        (device.broadcast(None if device.rank else {"x": x})["x"], arrays[0]),
        (device.scatter(None if device.rank else x), rows_of(arrays[0], device)),
        (device.all_gather(x), np.concatenate(arrays)),
        (device.all_gather(x, parts=True)[-1], arrays[-1]),
        (device.all_to_all(x), np.concatenate([rows_of(array, device) for array in arrays])),
    ]:
        assert isinstance(found, paradev.ParallelTensor)
        assert_same(found.numpy(), expected)


def test_torch_tensors_come_back_as_torch_tensors(device, torch):
    for dtype in torch.float32, torch.bfloat16, torch.float8_e5m2, torch.bool:
        tensors = [
            (torch.arange(10).reshape(2, 5).T * r).to(dtype) for r in range(1, device.size + 1)
        ]
        x = tensors[device.rank]
        rows = [torch.tensor_split(tensor, device.size)[device.rank] for tensor in tensors]
        for found, expected in [
            (device.broadcast(None if device.rank else [x])[0], tensors[0]),
            (device.scatter(None if device.rank else x), rows[0]),
            (device.all_gather(x), torch.cat(tensors)),
            (device.all_gather(x[1, 1]), torch.stack([tensor[1, 1] for tensor in tensors])),
            (device.all_to_all(x), torch.cat(rows)),
        ]:
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_torch_module_is_broadcast_whole(device, torch):
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 2)
    found = device.broadcast(None if device.rank else layer)
    assert isinstance(found.weight, torch.nn.Parameter)
    assert found.weight.requires_grad
    torch.testing.assert_close(found.state_dict(), layer.state_dict())


@pytest.mark.parametrize("has_slow_ranks", [False, True])
def test_rows_on_the_express_path_pair_with_rows_in_python(device, python_calls, has_slow_ranks):
    device.barrier()  # The first call never takes the express path.
    python_calls.clear()
    is_slow, calls = has_slow_ranks and device.rank % 2 == 1, 0
    for dtype in "f4", "i1", "c16":
        for rows, width in (0, 3), (1, 0), (5, 3), (30_001, 7):
            arrays = [
                sample(rank, (rows * (rank + 1), width), dtype) for rank in range(device.size)
            ]
            x = arrays[device.rank]
            x = device.tensor(x) if is_slow else x
            own_parts = [np.array_split(array, device.size)[device.rank] for array in arrays]
            assert_same(np.array(device.all_gather(x, name="rows")), np.concatenate(arrays))
            assert_same(np.array(device.all_to_all(x)), np.concatenate(own_parts))
            calls += 2
    assert len(python_calls) == (calls if is_slow else 0)


@pytest.mark.parametrize("kind", ["all_gather", "all_to_all"])
def test_a_mismatch_on_the_express_path_shows_the_rows(device, kind):
    if device.size == 1:
        pytest.skip("needs two ranks")
    device.barrier()
    x = np.ones((4 + device.rank, 3 if device.rank else 2))
    with pytest.raises(paradev.InvalidArgumentError, match=rf"(?s){kind}.*row shape.*\[4, 2\]"):
        getattr(device, kind)(x)
    assert device.all_gather(device.rank).tolist() == list(range(device.size))
