"""Blocks and tiles in steps that lose no rank. Expected values come from numpy on the whole."""

import collections
import copy
import functools
import itertools
import weakref

import numpy as np
import pytest
from recovery.alone import add_past_the_flag

import paradev
from paradev import Blocks, FailedPreconditionError, InvalidArgumentError, State, Tiles
from paradev.recovery.blocks.field import fingerprint

pytestmark = pytest.mark.mpi

Moments = collections.namedtuple("Moments", "mean count")


both_transports = pytest.mark.parametrize("transport", ["auto", "mpi"])


class Mishap(Exception):
    pass


@pytest.fixture(params=["auto"])
def transport(request):
    """Only the tests that move blocks need both."""
    return request.param


def advance(device, state, work=lambda step: None, steps=1):
    """Takes more steps in a loop of their own, and gives what the last one's work gave."""
    result = None
    for step in device.steps(state, state.committed_steps + steps):
        with step:
            result = work(step)
    return result


def dealt(device, **fields):
    state = State(fields)
    advance(device, state, steps=0)
    return state


def undo(device, state, work):
    def fail(step):
        work(step)
        if device.rank == device.size - 1:
            raise Mishap

    with pytest.raises(Mishap if device.rank == device.size - 1 else paradev.AbortedError):
        advance(device, state, fail)


def need_ranks(device, count):
    if device.size < count:
        pytest.skip(f"needs {count} ranks")


def tree_sum(terms):
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return tree_sum(terms[:half]) + tree_sum(terms[half:])


def assert_gathers(device, blocks, expected, root=0):
    found = blocks.gather(root)
    if device.rank != root:
        assert found is None
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        np.testing.assert_equal(found, expected)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("seed", range(10))
@both_transports
def test_uneven_tiles_of_any_dimension_act_as_the_whole_array(device, seed):
    rng = np.random.default_rng(seed)
    grid = tuple(rng.integers(1, 4, rng.integers(1, 5)))
    cuts = [np.cumsum([0, *rng.integers(0, 4, count)]) for count in grid]
    shape = [each[-1] for each in cuts] + [2] * (seed % 2)
    whole = (rng.normal(size=shape) * 100).astype(["f8", "f4", "i4", "c16"][seed % 4])
    keys = list(np.ndindex(grid))

    def tile(key):
        return whole[tuple(slice(*each[at : at + 2]) for each, at in zip(cuts, key, strict=True))]

    def work(step):
        state.u.update({key: np.asfortranarray(old * 3 + 1) for key, old in state.u.items()})
        return step.sum(lambda key: state.u[key].copy().sum(), state.u)

    state = State({"u": Tiles(grid, tile)})
    total = advance(device, state, work, steps=2)
    whole = (whole * 3 + 1) * 3 + 1
    assert total == tree_sum([tile(key).copy().sum() for key in keys])
    assert state.u.all_keys == keys
    for key in keys:
        assert state.u.offset(key) == tuple(each[at] for each, at in zip(cuts, key, strict=True))
    assert_gathers(device, state.u, whole, root=seed % device.size)


@both_transports
def test_tiles_larger_than_a_round_are_gathered(device, monkeypatch):
    monkeypatch.setattr("paradev.recovery.blocks.gathering._ROUND_BYTES", 100)
    whole = np.arange(120.0).reshape(10, 12)
    state = dealt(device, u=Tiles((5, 4), lambda k: whole[2 * k[0] :, 3 * k[1] :][:2, :3]))
    assert_gathers(device, state.u, whole, root=device.size - 1)


@pytest.mark.parametrize("count", [1, 2, 7])
@both_transports
def test_each_block_is_made_once_and_runs_are_even_and_placed_alike(device, count):
    keys, made = ["b", 3, ("a", (1, 2)), -1, "a", (0,), np.int64(9)][:count], []
    first = Blocks(keys, lambda key: made.append(key) or key)
    state = State({"a": first, "b": Blocks(keys, repr, constant=True)})
    advance(device, state)
    advance(device, state)
    runs = device.all_gather(made, parts=True)
    assert list(itertools.chain(*runs)) == keys == state.a.all_keys
    assert max(map(len, runs)) - min(map(len, runs)) <= 1
    assert list(state.a) == list(state.b) == list(state.a.values()) == made
    assert [key for key in keys if key in state.a] == made
    assert_gathers(device, state.a, {key: key for key in keys})


def start(key):
    return {
        "x": np.arange(key + 1.0),
        "log": [Moments(0.5, key)],
        "rng": np.random.default_rng(key),
    }


def evolve(block, rng):
    """Changes a block in one of the ways that there are, and gives it."""
    match rng.integers(5):
        case 0:
            block["x"] = np.append(block["x"], block["rng"].random(2))
        case 1:
            block["x"] = block["x"][::2]
        case 2:
            block["log"].append([rng.random()])
        case 3:
            block[f"n{len(block)}"] = block["log"].pop() if block["log"] else b"none"
        case 4:
            return {**block, "rng": block["rng"].spawn(1)[0]}
    return block


def comparable(block):
    return {**block, "rng": block["rng"].bit_generator.state}


@pytest.mark.parametrize("seed", range(3))
@both_transports
def test_blocks_that_change_in_any_way_are_undone_and_end_as_in_one_process(device, seed):
    state = State({"b": Blocks(2 + 3 * seed, start)}, seed=seed)
    expected = {key: start(key) for key in state.b.all_keys}

    def work(step):
        for key in state.b:
            state.b[key] = evolve(state.b[key], step.rng_for(key))
        return step

    for _ in range(6):
        undo(device, state, work)
        step = advance(device, state, work)
        expected = {key: evolve(block, step.rng_for(key)) for key, block in expected.items()}
    for key, block in state.b.items():
        np.testing.assert_equal(comparable(block), comparable(expected[key]))
    for key, block in (state.b.gather() or {}).items():
        np.testing.assert_equal(comparable(block), comparable(expected[key]))


def test_a_stream_depends_on_the_seed_the_step_and_the_key_alone(device):
    keys = [0, 1, -1, "0", "1", (0,), (0, 1), (1, 0), (0, (1,)), 2**70]

    def draws(seed, steps, keys=keys):
        state = State({}, seed=seed)
        return advance(device, state, lambda step: [step.rng_for(k).random() for k in keys], steps)

    assert len({*draws(0, 1), *draws(0, 2), *draws(1, 1)}) == 3 * len(keys)
    assert (
        device.all_gather(draws(0, 1, keys[::-1])[::-1], parts=True) == [draws(0, 1)] * device.size
    )
    assert draws(0, 1, [np.int8(1), np.str_("1")]) == draws(0, 1, [1, "1"])


def test_what_make_and_gather_give_is_not_shared_with_the_state(device):
    shared = [np.zeros(2)]
    blocks = Blocks(3, lambda key: shared)
    state = State({"a": blocks, "b": blocks})
    advance(device, state, lambda step: [state.a[key].append(key) for key in state.a])
    for block in (state.a.gather() or {}).values():
        block.pop()
        block[0] += 1
    assert len(shared) == 1
    assert shared[0].flags.writeable
    assert_gathers(device, state.a, {key: [np.zeros(2), key] for key in range(3)})
    assert_gathers(device, state.b, {key: [np.zeros(2)] for key in range(3)})


def test_the_old_blocks_are_freed_when_a_step_commits(device):
    state = State({"u": Blocks(device.size, lambda key: np.zeros(9))}, safe_every=0)
    for step in device.steps(state, 3):
        with step:
            old = weakref.ref(state.u[device.rank])
            state.u[device.rank] = state.u[device.rank] + 1
            assert old() is not None
        assert old() is None


def test_a_packed_block_comes_back_and_its_fingerprint_sees_every_change(device):
    tensor = device.mirror(np.ones(2))

    def make(key):
        tied = [np.arange(6.0).reshape(2, 3).T]
        return [start(key), tied, tied, np.array(["2020"], "M8[Y]"), tensor]

    state, key = dealt(device, b=Blocks(device.size, make)), device.rank
    field, block = state.b._field, state.b[key]
    again = field.unpack(field.context, [(key, field.pack(key))])[key]
    assert again[1] is again[2]
    assert again[1][0].flags.f_contiguous
    assert type(again[0]["log"][0]) is Moments
    assert type(again[4]) is paradev.ParallelTensor
    prints = [fingerprint(field.pack(key))]
    state.b[key] = again
    assert fingerprint(field.pack(key)) == prints[0]
    state.b[key] = block
    for change in (
        block[0]["rng"].random,
        block[0]["log"].pop,
        lambda: add_past_the_flag(block[0]["x"], 0),
    ):
        change()
        prints.append(fingerprint(field.pack(key)))
    assert len(set(prints)) == 4


def test_a_namedtuple_comes_back_in_the_class_that_the_blocks_held(device):
    twin = collections.namedtuple("Moments", Moments._fields)
    field = dealt(device, b=Blocks(device.size, lambda key: [twin(0.5, key)])).b._field
    context, key = field.context, device.rank
    packed = [(key, field.pack(key))]
    assert type(field.unpack(context, packed)[key][0]) is twin
    field.drop()
    assert type(field.unpack(context, packed)[key][0]) is twin


@pytest.mark.slow
def test_a_torch_model_in_a_block_is_undone_and_packed(device, torch, caplog):
    def make(key):
        torch.manual_seed(key)
        model = torch.nn.Linear(2, 1)
        return model, torch.optim.Adam(model.parameters()), torch.arange(2.0)

    def train(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        x += 1

    state = State({"m": Blocks(device.size, make)})
    key, field, expected = device.rank, state.m._field, make(device.rank)
    for _ in range(3):
        undo(device, state, lambda step: train(*state.m[key]))
        advance(device, state, lambda step: train(*state.m[key]))
        state.m.update(field.unpack(field.context, [(key, field.pack(key))]))
        train(*expected)
    assert state.m[key][0].weight.equal(expected[0].weight)
    assert "does not hold" not in caplog.text


# Sums


@pytest.mark.parametrize("count", [1, 4, 6])
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_rank_s_own_keys_values_and_items_are_summed_whole(device, count, is_flat):
    """Flat tiles are equal on all ranks, and so look like shards that they share."""
    terms = np.full(count, 0.1) if is_flat else np.random.default_rng(1).normal(size=count)
    state = State(
        {"u": Tiles(count, lambda key: terms[key][None]), "n": Blocks(count, lambda k: 1)}
    )

    def work(step):
        u, padded = state.u, step.padded(state.u, 0)
        by_keys = [u, list(u), u.keys(), iter(u), padded, padded.keys(), u.all_keys]
        sums = [step.sum(lambda key: u[key][0], shards) for shards in by_keys]
        by_values = [u.values(), list(u.values()), padded.values(), list(padded.values())]
        sums += [step.sum(np.sum, shards) for shards in by_values]
        sums += [step.sum(lambda pair: pair[1].sum(), each.items()) for each in (u, padded)]
        assert sums == [tree_sum(terms)] * len(sums)
        assert step.sum(int, state.n.values()) == step.sum(state.n.get, list(state.n)) == count
        for length in range(1, 5):  # One of them is the list of rank 0's keys.
            assert step.sum(lambda n: n + 1, list(range(length))) == length * (length + 1) // 2
        assert step.sum(len, step.shards(20, 12, 3)) == 12

    advance(device, state, work)


@pytest.mark.parametrize(
    "shards",
    [
        lambda u: list(u)[:1],
        lambda u: [value + 1 for value in u.values()],
        lambda u: [lambda: 0 for _ in u],
        lambda u: [key for key in u if key == 0],
        lambda u: [len(value) for value in u.values()],
    ],
)
def test_other_shards_that_differ_among_ranks_are_refused(device, shards):
    need_ranks(device, 2)
    state = State({"u": Blocks(2 * device.size, lambda key: np.full(2, key))})
    with pytest.raises(InvalidArgumentError, match=r"step.sum\(function, state.u\)"):
        advance(device, state, lambda step: step.sum(lambda shard: 1, shards(state.u)))


@pytest.mark.parametrize(
    "shards", [lambda r: [0, r, 9], lambda r: range(r, r + 3), lambda r: [(0, r)] * 2]
)
def test_shards_that_differ_are_refused_without_blocks_too(device, shards):
    need_ranks(device, 2)
    with pytest.raises(InvalidArgumentError, match="hash of the shards"):
        advance(device, State({}), lambda step: step.sum(np.sum, shards(device.rank)))


def test_without_blocks_a_shard_may_hold_a_buffer_that_only_its_owner_writes(device, caplog):
    need_ranks(device, 2)
    state, shards = State({}), [(n, np.zeros(2)) for n in range(1, 7)]

    def work(step):
        return step.sum(lambda shard: np.multiply([1, 2], shard[0], out=shard[1]), shards).tolist()

    assert advance(device, state, work) == [21, 42]
    assert "other values on other ranks" not in caplog.text
    assert advance(device, state, work, steps=2) == [21, 42]
    assert caplog.text.count("other values on other ranks") == (device.rank == 0)


@pytest.mark.parametrize("form", [str, lambda path: (str(path), 0)], ids=["paths", "pairs"])
def test_without_blocks_each_rank_may_have_its_own_paths(device, tmp_path, caplog, form):
    need_ranks(device, 2)
    (folder := tmp_path / f"rank-{device.rank}").mkdir()
    paths = [folder / f"shard-{n}" for n in range(5)]
    for number, path in enumerate(paths):
        path.write_text(str(10**number))

    def read(shard):
        return int(np.loadtxt(shard if isinstance(shard, str) else shard[0]))

    assert (
        advance(device, State({}), lambda step: step.sum(read, map(form, paths)), steps=2) == 11111
    )
    assert caplog.text.count("other values on other ranks") == (device.rank == 0)


@pytest.mark.parametrize("form", [str, lambda path: (path, 0)], ids=["paths", "pairs"])
def test_without_blocks_a_ranks_share_of_the_files_is_refused(device, form):
    need_ranks(device, 2)
    files = [form(f"data/shard-{n}") for n in range(2 * device.size)]
    with pytest.raises(InvalidArgumentError, match="shards"):
        advance(device, State({}), lambda step: step.sum(len, files[device.rank :: device.size]))


def test_a_list_that_loads_its_shards_is_asked_for_them(device):
    class Loading(list):
        def __getitem__(self, index):
            return 10 * super().__getitem__(index)

    assert advance(device, State({}), lambda step: step.sum(int, Loading([1, 2, 3]))) == 60


def test_unlike_terms_are_named_by_their_keys(device):
    state = State({"u": Blocks(["a", "b"], lambda key: np.zeros(ord(key)))})
    with pytest.raises(InvalidArgumentError, match=r"block 'b' +float64\[98\]"):
        advance(device, state, lambda step: step.sum(state.u.get, state.u))


# Bad cases


@pytest.mark.parametrize(
    "odd",
    [
        lambda: Blocks(5, float),
        lambda: Blocks([0, 1, 3, 2], float),
        lambda: Blocks(4, float, constant=True),
        lambda: 0.0,
    ],
)
def test_ranks_that_disagree_on_the_keys_are_named(device, odd):
    need_ranks(device, 2)
    with pytest.raises(InvalidArgumentError, match=r"disagree on the keys.*\n.*Blocks\(\[0, 1"):
        dealt(device, u=odd() if device.rank == 1 else Blocks(4, float))


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        (np.zeros((2, 3)), r"tile \(0, 1\) +float64\[2, 2\]\n +tile \(1, 1\) +float64\[2, 3\]"),
        (np.zeros((2, 2), "f4"), "one dtype"),
        (np.zeros((2, 2, 1)), "axes beyond"),
        (np.zeros(2), r"u\[\(1, 1\)\] is a tile"),
        ([[0, 0], [0, 0]], "not list"),
    ],
)
def test_tiles_that_do_not_fit_fail_the_deal_or_the_step(device, odd, text):
    with pytest.raises(InvalidArgumentError, match=text):
        dealt(device, u=Tiles((2, 2), lambda key: odd if key == (1, 1) else np.zeros((2, 2))))
    state = State({"u": Tiles((2, 2), lambda key: np.zeros((2, 2)))})
    with pytest.raises(InvalidArgumentError, match=text):
        advance(device, state, lambda step: (1, 1) in state.u and state.u.update({(1, 1): odd}))
    assert state.committed_steps == 0
    assert_gathers(device, state.u, np.zeros((4, 4)))


def test_tiles_may_change_shape_together_in_a_step_or_between_loops(device):
    state = State({"u": Tiles(device.size, lambda key: np.arange(2) + 2 * key[0])})
    last = (device.size - 1,)

    def refine(step=None):
        state.u.update({key: tile.repeat(2) for key, tile in state.u.items()})

    undo(device, state, lambda step: (refine(), step.padded(state.u, 1)))
    assert state.u.offset(last) == (2 * last[0],)
    advance(device, state, refine)
    assert state.u.offset(last) == (4 * last[0],)
    refine()
    assert advance(device, state, lambda step: state.u.offset(last)) == (8 * last[0],)
    assert_gathers(device, state.u, np.arange(2 * device.size).repeat(4))


def test_a_failing_make_is_raised_everywhere_and_may_be_tried_again(device):
    broken = {2}

    def make(key):
        if key[0] in broken:
            raise Mishap("no such file")
        return np.full(2, key[0])

    state = State({"a": Blocks(3, float), "u": Tiles(3, make)})
    with pytest.raises(
        (Mishap, paradev.AbortedError), match=r"(?s)no such file.*state.u\[\(2,\)\]"
    ):
        advance(device, state)
    broken.clear()
    advance(device, state)
    assert_gathers(device, state.u, np.arange(3).repeat(2))


def test_make_can_neither_make_collectives_nor_give_what_cannot_be_stored(device):
    with pytest.raises(FailedPreconditionError, match="cannot make collectives"):
        dealt(device, u=Blocks(1, lambda key: device.all_reduce(1)))
    with pytest.raises(InvalidArgumentError, match=r"cannot store state.u\[0\]\[1\]"):
        dealt(device, u=Blocks(1, lambda key: [0, {1}]))


def put(name, key, value):
    return lambda state: getattr(state, name).__setitem__(key, value)


@pytest.mark.parametrize(
    ("misuse", "text"),
    [
        (put("u", 99, 0), "state.u has no block 99"),
        (put("c", 0, 0), "blocks are constant"),
        (put("u", 0, object()), r"cannot store state.u\[0\]"),
        (put("u", 0, [Blocks(1, float)]), "fields of their own"),
        (lambda state: state.u.__delitem__(0), "keys of state.u are fixed"),
        (lambda state: state.c[0]["log"].append(1), "state.c was changed in place"),
        (lambda state: state.c[0].update(x=np.ones(3)), "state.c was changed in place"),
        (lambda state: state.c[0]["rng"].random(), "state.c was changed in place"),
        (lambda state: state.u.update({0: state.u[1]}), r"state.u\[1\] are one object"),
        (lambda state: state.u[0]["log"].append(state.log), "state.log and .* are one object"),
        (lambda state: setattr(state, "u", dict(state.u)), "cannot be replaced"),
        (lambda state: setattr(state, "log", state.u), "fields of their own"),
    ],
)
def test_a_misuse_on_one_rank_fails_the_step_on_all_and_changes_nothing(device, misuse, text):
    blocks = functools.partial(Blocks, 2 * device.size, start)
    state = State({"u": blocks(), "c": blocks(constant=True), "log": []})
    with pytest.raises(InvalidArgumentError, match=text):
        advance(device, state, lambda step: device.rank == 0 and misuse(state))
    advance(device, state)
    for key, block in [*state.u.items(), *state.c.items()]:
        np.testing.assert_equal(comparable(block), comparable(start(key)))


def test_another_rank_s_block_can_be_neither_read_nor_assigned(device):
    need_ranks(device, 2)
    state, other = dealt(device, u=Blocks(device.size, float)), (device.rank + 1) % device.size
    assert state.u.get(other) is None
    with pytest.raises(KeyError, match=f"is on rank {other}"):
        state.u[other]
    with pytest.raises(InvalidArgumentError, match=f"is on rank {other}"):
        state.u.update({device.rank: -1.0, other: -1.0})
    assert dict(state.u) == {device.rank: device.rank}


def test_a_write_past_the_read_only_flag_of_a_constant_block_ends_the_run(device):
    state = State({"c": Blocks(1, lambda key: np.zeros(2), constant=True)})
    with pytest.raises(paradev.DataLossError, match=r"state.c was changed in place"):
        advance(device, state, lambda step: [add_past_the_flag(x, 0) for x in state.c.values()], 2)


def test_ranks_must_gather_one_field_to_one_root(device):
    need_ranks(device, 2)
    state = dealt(device, a=Blocks(2, float), b=Blocks(2, float))
    with pytest.raises(InvalidArgumentError, match="field"):
        (state.a if device.rank else state.b).gather()
    with pytest.raises(InvalidArgumentError, match="root"):
        state.a.gather(device.rank)
    assert_gathers(device, state.a, {0: 0.0, 1: 1.0})


def test_blocks_cannot_be_read_before_a_loop_nor_given_to_a_second_state_after_one(device):
    given = Blocks(2, float)
    state = State({"u": given})
    assert state.u.all_keys == copy.copy(state.u.all_keys) == [0, 1]
    for use in list, len, Blocks.gather, lambda u: u[0], lambda u: u.update({0: 1}):
        with pytest.raises(FailedPreconditionError, match="until a loop deals them"):
            use(state.u)
    advance(device, state)
    with pytest.raises(FailedPreconditionError, match=r"use state.u"):
        list(given)
    with pytest.raises(InvalidArgumentError, match="another State"):
        State({"v": state.u})
    second = dealt(device, v=Blocks(state.u.all_keys, lambda key: state.u[key] + 1))
    assert_gathers(device, second.v, {0: 1.0, 1: 2.0})
