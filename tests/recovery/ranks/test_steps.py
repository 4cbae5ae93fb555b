"""Steps in which no rank is lost. Those with deaths are in tests/recovery."""

import collections
import weakref

import ml_dtypes
import numpy as np
import pytest

import paradev
from paradev import Code, State

pytestmark = pytest.mark.mpi

Moments = collections.namedtuple("Moments", "mean count")


def in_one_step(device, work, **state_options):
    for step in device.steps(State({}, **state_options), 1):
        with step:
            result = work(step)
    return result


def run(device, state, count, work=lambda step: None, **options):
    """Gives the numbers of the steps that committed."""
    numbers = []
    for step in device.steps(state, count, **options):
        with step:
            work(step)
        numbers += [step.number] * step.committed
    return numbers


def need_ranks(device, count):
    if device.size < count:
        pytest.skip(f"needs {count} ranks")


def is_last(device):
    return device.rank == device.size - 1


def assert_usable(device):
    assert device.all_gather(device.rank).tolist() == list(range(device.size))


# State


def test_steps_begin_with_the_fields_and_seed_of_rank_0(device):
    def fields(rank):
        return {
            "nest": {"b": [np.arange(3.0) + rank, None], "a": Moments(np.float16(rank), rank)},
            "rng": np.random.default_rng(rank),
        }

    state = State(fields(device.rank), per_rank={"own": device.rank}, seed=device.rank)
    draws = []
    run(device, state, 1, lambda step: draws.append(step.rng.random()))
    np.testing.assert_equal(state.nest, fields(0)["nest"])
    assert (list(state.nest), type(state.nest["a"])) == (["b", "a"], Moments)
    assert state.rng.random() == np.random.default_rng(0).random()
    assert state.own == device.rank
    assert draws == [in_one_step(device, lambda step: step.rng.random(), seed=0)]


def test_a_failed_step_changes_nothing_on_any_rank(device):
    state = State(
        {"nest": {"w": np.arange(4.0), "log": [1]}, "rng": np.random.default_rng(3), "count": 0},
        per_rank={"own": ([device.rank], np.random.default_rng(device.rank))},
    )
    nest, rng, weights = state.nest, state.rng, []

    def spoil(step):
        if step.number == 0:
            return weights.append(nest["w"])
        nest["log"].append(rng.random())
        nest["new"] = nest.pop("w") + 1
        state.own[0][0] = state.own[1].random()
        state.count += 1
        if is_last(device):
            raise KeyError("late")

    with pytest.raises(KeyError if is_last(device) else paradev.AbortedError):
        run(device, state, 2, spoil)
    assert state.nest is nest
    assert nest["w"] is weights[0]
    assert (list(nest), nest["log"], state.count, state.committed_steps) == (
        ["w", "log"],
        [1],
        0,
        1,
    )
    assert rng.random() == np.random.default_rng(3).random()
    assert state.own[0] == [device.rank]
    assert state.own[1].random() == np.random.default_rng(device.rank).random()


def test_changing_an_array_in_place_is_refused_with_the_cure(device):
    given = np.arange(3.0)
    state = State({"w": given})

    def update(step):
        state.w -= 1

    with pytest.raises(ValueError, match=r"(?s)read-only.*state.x = state.x - y"):
        run(device, state, 1, update)
    given += 1
    assert state.w.tolist() == [0, 1, 2]


def test_a_committed_view_does_not_follow_its_base(device):
    state, buffer = State({"w": None}), np.arange(4.0)
    run(device, state, 1, lambda step: setattr(state, "w", buffer[1:]))
    buffer += 1
    assert state.w.tolist() == [1, 2, 3]


def test_a_value_that_cannot_be_undone_is_refused_by_its_path(device):
    state = State({"nest": {}})
    with pytest.raises(paradev.InvalidArgumentError, match=r"state.nest\['seen'\].*set"):
        run(device, state, 1, lambda step: is_last(device) and state.nest.update(seen=set()))
    assert state.nest == {}


def test_a_container_given_twice_resumes_as_two(device, shared_tmp_path):
    def initial():
        zeros = {"w": np.zeros(2)}
        return State({"adam": {"m": zeros, "v": zeros}}, checkpoint=shared_tmp_path)

    first, resumed = initial(), initial()
    moments = {"m": {"w": np.array([1.0, 2])}, "v": {"w": np.array([3.0, 4])}}
    run(device, first, 1, lambda step: first.adam.update(moments))
    assert run(device, resumed, 1) == []
    np.testing.assert_equal(resumed.adam, moments)


def test_a_checkpoint_with_other_fields_is_refused(device, shared_tmp_path):
    run(device, State({"w": 1}, checkpoint=shared_tmp_path), 1)
    with pytest.raises(paradev.FailedPreconditionError, match=r"\['w'\], but .* \['v'\]"):
        run(device, State({"v": 1}, checkpoint=shared_tmp_path), 2)


def test_drift_names_the_odd_rank_and_is_not_saved(device, shared_tmp_path):
    need_ranks(device, 3)
    state = State({"same": 0, "w": np.arange(3.0)}, checkpoint=shared_tmp_path, save_every=2)

    def update(step):
        is_odd = device.rank == 0 and step.number == 2
        state.w = np.nextafter(state.w, 9) if is_odd else state.w

    with pytest.raises(paradev.DataLossError, match=r"4 steps, state.w on rank 0") as caught:
        run(device, state, 9, update)
    assert caught.value.ranks == (0,)
    assert run(device, State({"same": 0, "w": 0}, checkpoint=shared_tmp_path), 3) == [2]


# The loop


def test_an_exception_frees_waiting_peers_and_is_not_retried(device):
    tries = []

    def work(step):
        tries.append(step.number)
        part = device.split(0)
        if step.number == 1 and is_last(device):
            raise ZeroDivisionError("bad batch")
        part.barrier()

    with pytest.raises(Exception, match="bad batch") as caught:
        run(device, State({}), 3, work)
    assert tries == [0, 1]
    if is_last(device):
        assert caught.type is ZeroDivisionError
    else:
        assert (caught.value.code, caught.value.ranks) == (Code.ABORTED, (device.size - 1,))
        assert "in work" in str(caught.value)
    assert_usable(device)


@pytest.mark.parametrize("is_on_part", [False, True])
def test_an_abort_on_request_is_not_retried(device, is_on_part):
    target, tries = device.split(0) if is_on_part else device, []

    def work(step):
        tries.append(step.number)
        if is_last(device):
            target.abort_collectives(Code.ABORTED, "enough")
        target.barrier()

    with pytest.raises(paradev.AbortedError, match="enough"):
        run(device, State({}), 1, work)
    assert tries == [0]
    assert_usable(target)


@pytest.mark.parametrize(
    "work",
    [
        lambda device, step: device.all_reduce(np.ones(2 + is_last(device))),
        lambda device, step: is_last(device) and device.barrier(),
        lambda device, step: step.sum(float, range(4 + is_last(device))),
    ],
    ids=["shape", "extra call", "shard count"],
)
def test_a_mismatch_is_raised_everywhere_and_not_retried(device, work):
    need_ranks(device, 2)
    tries = []
    with pytest.raises(paradev.InvalidArgumentError, match="disagree"):
        run(device, State({}), 1, lambda step: (tries.append(0), work(device, step)))
    assert tries == [0]
    assert_usable(device)


def test_ranks_must_agree_on_the_arguments(device):
    need_ranks(device, 2)
    with pytest.raises(paradev.InvalidArgumentError, match=r"(?s)count=3.*count=4"):
        run(device, State({}), 3 + is_last(device))
    assert_usable(device)


def test_stop_on_one_rank_ends_the_loop_on_all(device):
    def work(step):
        if is_last(device) and step.number == 2:
            step.stop()

    state = State({})
    assert run(device, state, None, work) == [0, 1, 2]
    assert run(device, state, 5) == [3, 4]


@pytest.mark.parametrize("save_every", [1, 100])
def test_stop_after_the_block_allows_one_more_step(device, save_every):
    for step in device.steps(State({}, save_every=save_every)):
        with step:
            pass
        step.stop()
    assert step.number == 1


def test_misuse_is_explained(device):
    with pytest.raises(paradev.FailedPreconditionError, match="with step"):
        list(device.steps(State({}), 1))
    with pytest.raises(paradev.FailedPreconditionError, match="min_ranks is 9"):
        run(device, State({}), 1, min_ranks=9)
    with pytest.raises(paradev.FailedPreconditionError, match="nested"):
        in_one_step(device, lambda step: run(device, State({}), 1))
    with pytest.raises(paradev.FailedPreconditionError, match="shrinks the device itself"):
        in_one_step(device, lambda step: device.shrink())
    with pytest.raises(paradev.FailedPreconditionError, match="inside `with step:`"):
        in_one_step(device, lambda step: step).sum(float, [1])
    with pytest.raises(paradev.InvalidArgumentError, match="count must be"):
        device.steps(State({}), -1)
    with pytest.raises(AttributeError, match="no field 'typo'"):
        State({"w": 0}).typo = 1


@pytest.mark.parametrize("is_on_part", [False, True])
def test_a_failure_in_an_async_queue_fails_its_step(transport, is_on_part):
    with paradev.ParallelDevice(transport=transport, is_async=True, timeout=60) as device:
        target, state = device.split(0) if is_on_part else device, State({"n": 0})

        def work(step):
            state.n += 1
            is_bad = step.number == 1 and is_last(device)
            np.matmul(target.tensor(np.ones(2)), target.tensor(np.ones(2 + is_bad)))

        with pytest.raises(paradev.InvalidArgumentError, match="matmul"):
            run(device, state, 3, work)
        assert state.n == 1
        assert_usable(target)


@pytest.mark.parametrize("save_every", [1, 100], ids=["in the background", "at the end"])
def test_a_write_error_is_raised_on_every_rank(device, shared_tmp_path, save_every):
    folder = shared_tmp_path / "run"

    def block_the_folder(step):
        if device.rank == 0:
            folder.touch()

    with pytest.raises(paradev.StatusError, match=str(folder)) as caught:
        run(device, State({}, checkpoint=folder, save_every=save_every), 5, block_the_folder)
    assert len(set(device.all_gather(int(caught.value.code)))) == 1


def test_agree_and_shrink_when_nobody_is_lost(device):
    assert device.agree(True) is True
    assert device.agree(not is_last(device)) is False
    device.abort_collectives(Code.DATA_LOSS, "bad shard")
    assert device.shrink() == []
    assert_usable(device)


# Shards and random streams


def test_each_epoch_covers_each_index_once(device):
    def batches(seed):
        found = []
        run(device, State({}, seed=seed), 6, lambda step: found.append(step.shards(22, 10, 4)))
        assert [[len(part) for part in parts] for parts in found[1:3]] == [[3, 3, 2, 2], [1, 1]]
        return np.concatenate([part for parts in found for part in parts]).tolist()

    order = batches(0)
    assert sorted(order[:22]) == sorted(order[22:]) == list(range(22))
    assert order[:22] != order[22:]
    assert batches(1) != order
    assert device.all_gather(order, parts=True) == [order] * device.size


def test_streams_differ_by_step_sum_and_shard_but_not_by_rank_count(device):
    def draws(device):
        found = []

        def work(step):
            found.append(step.rng.random())
            for _ in range(2):
                found.extend(step.sum(lambda i: np.eye(5)[i] * step.rng.random(), range(5)))
            found.append(step.rng.random())

        run(device, State({}), 2, work)
        return found

    together = draws(device)
    assert len(set(together)) == 24
    assert together == draws(device.split(device.rank))


# step.sum


def tree(values):
    """The first part is the largest power of two that leaves something over."""
    if len(values) == 1:
        return values[0]
    half = 1 << (len(values) - 1).bit_length() - 1
    return tree(values[:half]) + tree(values[half:])


def sample(shard, shape, dtype):
    rng = np.random.default_rng(shard)
    return np.asarray(rng.normal(size=shape) * 10.0 ** rng.integers(-2, 3, shape)).astype(dtype)


def assert_same_bits(found, expected):
    assert type(found) is type(expected)
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("count", range(1, 14))
def test_sum_has_the_bits_of_a_fixed_tree(device, count):
    def leaves(shard):
        return {
            "large": sample(shard, (301 if count % 3 else 3, 70), np.float32).T,
            "short": sample(shard, 2, np.complex128),
            "empty": np.zeros((0, 3)),
            "wraps": np.array([100, shard], np.int8),
            "float": float(sample(shard, (), float)),
            "scalar": sample(shard, (), np.float32)[()],
            "int": shard,
        }

    def result(shard):
        halves = [sample(shard, 9, dtype) for dtype in (np.float16, ml_dtypes.bfloat16)]
        return leaves(shard), Moments(halves, np.array([True, shard % 3 == 0])), None

    found, moments, nothing = in_one_step(device, lambda step: step.sum(result, range(count)))
    assert (list(found), nothing) == (list(leaves(0)), None)
    for name in found:
        assert_same_bits(found[name], tree([leaves(shard)[name] for shard in range(count)]))
    for half, dtype in zip(moments.mean, (np.float16, ml_dtypes.bfloat16), strict=True):
        wide = [sample(shard, 9, dtype).astype(np.float32) for shard in range(count)]
        assert_same_bits(half, tree(wide).astype(dtype))
    assert moments.count.tolist() == [count, len(range(0, count, 3))]


@pytest.mark.parametrize("count", [1, 2, 7, 8, 21])
@pytest.mark.parametrize(("length", "rare"), [(7, "g"), (40_001, "d"), (40_001, "g")])
def test_plain_results_have_the_bits_of_the_same_tree(device, count, length, rare):
    """Native code takes these apart, and adds several levels of the tree in one pass."""

    def leaves(shard):
        own = sample(shard, length, np.float32), sample(shard, (9, 4), float).T, float(shard) / 7
        order = ">" if shard % 5 == 4 else "<"
        return [*own, np.int8(shard), shard, np.arange(shard, shard + 3, dtype=f"{order}i2")]

    def result(shard):
        items = {"leaves": Moments(leaves(shard), None), 3: (sample(shard, 5, rare),)}
        return dict(reversed(items.items())) if shard % 2 else items

    found = in_one_step(device, lambda step: step.sum(result, range(count)))
    assert list(found) == ["leaves", 3]
    assert np.array_equal(found[3][0], tree([sample(shard, 5, rare) for shard in range(count)]))
    columns = zip(*map(leaves, range(count)), strict=True)
    for leaf, column in zip(found["leaves"].mean, columns, strict=True):
        with np.errstate(over="ignore"):
            assert_same_bits(leaf, tree([each + 0 for each in column]))


@pytest.mark.parametrize(
    "odd",
    [
        {"a": np.ones(2, np.float32), "b": [1.0, None]},
        {"a": np.ones((2, 1)), "b": [1.0, None]},
        {"c": np.ones(2), "b": [1.0, None]},
        {"a": np.ones(2), "b": [1, None]},
        {"a": np.ones(2), "b": [1.0, 1.0]},
        {"a": np.ones(2), "b": [None, None]},
        {"a": np.ones(2), "b": [1.0, None, 1.0]},
        {"a": np.ones(2), "b": [1.0]},
        {"a": np.ones(2), "b": [1.0, None], "c": 1},
    ],
)
def test_any_difference_in_a_later_shard_is_refused(device, odd):
    def result(shard):
        return odd if shard == 15 else {"a": np.ones(2), "b": [1.0, None]}

    with pytest.raises(paradev.InvalidArgumentError, match="must give the same keys"):
        in_one_step(device, lambda step: step.sum(result, range(16)))


@pytest.mark.parametrize("value", [None, {}, [None]])
def test_a_sum_of_nothing_keeps_its_form(device, value):
    assert in_one_step(device, lambda step: step.sum(lambda _: value, range(4))) == value


@pytest.mark.parametrize("count", [1, 2, 11])
def test_sum_neither_keeps_nor_changes_the_functions_buffers(device, count):
    buffer, constant = np.empty(6), np.arange(6.0)

    def fill(shard):
        buffer[:] = sample(shard, 6, float)
        return buffer, buffer[::2], constant

    whole, view, same = in_one_step(device, lambda step: step.sum(fill, range(count)))
    buffer[:] = 0
    expected = tree([sample(shard, 6, float) for shard in range(count)])
    assert_same_bits(whole, expected)
    assert_same_bits(view, expected[::2])
    assert (constant.tolist(), same.tolist()) == ([*range(6)], [*range(0, 6 * count, count)])


def test_sum_holds_a_logarithmic_number_of_results(device):
    results, peaks = [], [0]

    def make(shard):
        peaks.append(sum(result() is not None for result in results))
        results.append(weakref.ref(array := np.full(3, float(shard))))
        return array

    in_one_step(device, lambda step: step.sum(make, range(256)))
    assert 1 <= max(peaks) <= 2 * 8
    assert device.all_reduce(len(results)) == 256


@pytest.mark.parametrize("is_on_part", [False, True])
def test_collectives_are_refused_inside_sum(device, is_on_part):
    target = device.split(0) if is_on_part else device

    def work(step):
        target.all_reduce(np.ones(2))
        step.sum(lambda _: target.all_reduce(np.ones(2)), range(device.size))

    with pytest.raises(paradev.FailedPreconditionError, match="cannot make collectives"):
        in_one_step(device, work)
    assert_usable(target)


@pytest.mark.parametrize("count", [2, 12])
def test_shards_must_give_the_same_form(device, count):
    def work(step):
        step.sum(lambda shard: {"g": np.ones(2 + (shard == count - 1))}, range(count))

    with pytest.raises(paradev.InvalidArgumentError, match=r"(?s)g float64\[2\].*g float64\[3\]"):
        in_one_step(device, work)
    with pytest.raises(paradev.InvalidArgumentError, match=r"cannot add .* str"):
        in_one_step(device, lambda step: step.sum(str, range(count)))
