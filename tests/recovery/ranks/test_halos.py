"""`step.padded` and `step.exchange`, against numpy on the whole array."""

import itertools

import numpy as np
import pytest
from ranks.samples import LAYOUTS, assert_same, laid_out, sample

import paradev
from paradev import Blocks, InvalidArgumentError, State, Tiles
from paradev.collectives.call import Call

pytestmark = pytest.mark.mpi

MODES = "constant", "edge", "wrap"
WHOLE = sample(0, (7, 9), "f8")
CUTS = [0, 3, 4, 7], [0, 5, 9]


def tile_of(whole, cuts, key, widths=None):
    """With `widths`, `whole` has been padded by them, and so is the tile."""
    extra = [sum(pair) for pair in widths] if widths else [0] * len(key)
    places = zip(cuts, key, extra, strict=False)
    return whole[tuple(slice(cut[i], cut[i + 1] + more) for cut, i, more in places)]


def tiles_of(whole, cuts=CUTS, **options):
    return Tiles([len(cut) - 1 for cut in cuts], lambda key: tile_of(whole, cuts, key), **options)


def pad_by_axes(whole, widths, modes, values):
    for axis, (width, mode, value) in enumerate(zip(widths, modes, values, strict=True)):
        only = [width if other == axis else (0, 0) for other in range(whole.ndim)]
        options = {"constant_values": value} if mode == "constant" else {}
        whole = np.pad(whole, only, mode, **options)
    return whole


def assert_private(array):
    flags = array.flags
    assert (flags.c_contiguous, flags.aligned, flags.writeable, flags.owndata) == (True,) * 4


def assert_padded(found, tiles, padded_whole, cuts, widths, note=""):
    assert list(found) == list(tiles)
    for key, tile in found.items():
        assert_same(tile, tile_of(padded_whole, cuts, key, widths), f"{note} {key}")
        assert_private(tile)


def in_one_step(device, blocks, work):
    state = State({"u": blocks})
    for step in device.steps(state, 1):
        with step:
            result = work(step, state.u)
    return result


def random_cuts(rng, grid):
    """Some tiles are empty, but no axis is."""
    lengths = [rng.integers(0, 4, count) for count in grid]
    return [[0, *np.cumsum(each + (not each.any())).tolist()] for each in lengths]


@pytest.mark.parametrize("seed", range(4))
def test_padded_is_np_pad_of_the_whole_for_any_tiles_and_options(device, seed):
    rng = np.random.default_rng(seed)
    for case in range(6):
        grid = rng.integers(1, 4, rng.integers(1, 4)).tolist()
        state = State({"u": Tiles(grid, lambda key, grid=grid: np.zeros([1] * len(grid)))})
        for step in device.steps(state, 3):  # Each has other shapes.
            cuts, trailing = random_cuts(rng, grid), rng.integers(1, 4, rng.integers(3))
            dtype = rng.choice(["f8", "f4", "i2", "c8", ">f4"])
            whole = sample(case, (*(cut[-1] for cut in cuts), *trailing), dtype)
            axes = rng.integers(len(grid), whole.ndim + 1)
            widths = rng.choice([0, 1, 1, 2, 3, 11], (axes, 2)).tolist()
            modes, values = rng.choice(MODES, axes).tolist(), rng.integers(99, size=(axes, 2))
            layout = rng.choice(LAYOUTS)
            with step:
                for key in state.u:
                    state.u[key] = laid_out(tile_of(whole, cuts, key), layout)
                found = step.padded(state.u, widths, modes, values)
            expected = pad_by_axes(whole, widths, modes, values)
            assert_padded(found, state.u, expected, cuts, widths, f"{cuts} {widths} {modes}")


@pytest.mark.parametrize(
    ("arguments", "widths", "options"),
    [
        ((1,), [(1, 1), (1, 1)], {}),
        ((0,), [(0, 0), (0, 0)], {}),
        ((np.int64(10), "wrap"), [(10, 10), (10, 10)], {"mode": "wrap"}),
        (((1, 2), "edge"), [(1, 1), (2, 2)], {"mode": "edge"}),
        ((2, "constant", 0.5), [(2, 2), (2, 2)], {"constant_values": 0.5}),
        ((1, "constant", (5, 6)), [(1, 1), (1, 1)], {"constant_values": [(5, 5), (6, 6)]}),
        ((1, "constant", (5, (6, 7))), [(1, 1), (1, 1)], {"constant_values": [(5, 5), (6, 7)]}),
    ],
)
def test_padded_takes_one_option_for_all_axes_or_one_for_each(device, arguments, widths, options):
    def check(step, u):
        expected = np.pad(WHOLE, widths, **options)
        assert_padded(step.padded(u, *arguments), u, expected, CUTS, widths)

    in_one_step(device, tiles_of(WHOLE, constant=True), check)


def test_one_width_leaves_the_trailing_axes_alone_and_a_rod_has_two_ends(device):
    rod, cuts = sample(1, (6, 3)), [[0, 2, 6]]

    def check(step, u):
        expected = np.pad(rod, [(1, 1), (0, 0)], constant_values=(8, 9))
        assert_padded(step.padded(u, 1, value=(8, 9)), u, expected, cuts, [(1, 1)])

    in_one_step(device, tiles_of(rod, cuts), check)


def test_large_halos_arrive_whole(device):
    whole, cuts, widths = sample(2, (6, 100_000), "f8"), [range(7), [0, 100_000]], [(2, 2), (0, 0)]

    def check(step, u):
        found = step.padded(u, (2, 0), "wrap")
        assert_padded(found, u, np.pad(whole, widths, "wrap"), cuts, widths)

    in_one_step(device, tiles_of(whole, cuts), check)


def test_a_step_that_is_undone_takes_its_shapes_with_it(device):
    def reshape_and_fail(step, u):
        for key in u:
            u[key] = tile_of(WHOLE, ([0, 1, 6, 7], [0, 2, 9]), key)
        step.padded(u, 1)
        raise ZeroDivisionError

    state = State({"u": tiles_of(WHOLE)})
    with pytest.raises(ZeroDivisionError), next(steps := device.steps(state, 1)) as step:
        reshape_and_fail(step, state.u)
    steps.close()
    for step in device.steps(state, 1):
        with step:
            found = step.padded(state.u, 1)
    assert_padded(found, state.u, np.pad(WHOLE, 1), CUTS, [(1, 1)] * 2)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((-1,), "width must be an integer of 0 or more"),
        ((1.5,), "width must be an integer"),
        (((1,),), "width takes one entry for each of the 2 axes"),
        (((1, 1, 1),), "width is given for 3 axes, but the tiles have 2"),
        ((((1, 2, 3), 1),), "width takes one entry for each side"),
        ((1, "reflect"), "mode must be 'constant', 'edge' or 'wrap', not 'reflect'"),
        ((1, ["wrap"] * 3), "mode takes one entry for each of the 2 axes"),
        ((1, "constant", "hot"), "tiles of float64 cannot hold the value 'hot'"),
        ((1, "constant", None), "cannot hold the value None"),
    ],
)
def test_bad_options_are_refused_on_every_rank(device, arguments, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        in_one_step(device, tiles_of(WHOLE), lambda step, u: step.padded(u, *arguments))


@pytest.mark.parametrize("spoil", [np.transpose, np.float32, np.atleast_3d])
def test_tiles_that_no_longer_fit_together_are_refused_on_every_rank(device, spoil):
    def work(step, u):
        step.padded(u, 1)
        kept = dict(u)
        if (2, 1) in u:
            u[2, 1] = spoil(u[2, 1])
        with pytest.raises(InvalidArgumentError, match=r"\(2, 1\)"):
            step.padded(u, 1)
        for key in u:
            u[key] = kept[key]
        assert_padded(step.padded(u, 1), u, np.pad(WHOLE, 1), CUTS, [(1, 1)] * 2)

    in_one_step(device, tiles_of(WHOLE), work)


def test_an_empty_axis_has_nothing_to_repeat(device):
    tiles = Tiles((2,), lambda key: np.zeros(0))
    with pytest.raises(InvalidArgumentError, match="axis 0 is empty"):
        in_one_step(device, tiles, lambda step, u: step.padded(u, 1, "wrap"))


def test_the_calls_need_a_field_of_the_state_and_an_open_step(device):
    state = State({"u": tiles_of(WHOLE), "bins": Blocks(2, np.zeros)})
    for step in device.steps(state, 1):
        with step:
            with pytest.raises(InvalidArgumentError, match="Tiles"):
                step.padded(state.bins, 1)
            with pytest.raises(InvalidArgumentError, match="Blocks"):
                step.exchange(dict(state.bins), {})
        with pytest.raises(paradev.FailedPreconditionError, match="inside `with step:`"):
            step.padded(state.u, 1)
        with pytest.raises(paradev.FailedPreconditionError, match="inside `with step:`"):
            step.exchange(state.u, {})


@pytest.mark.parametrize(
    ("topic", "odd_call"),
    [
        ("width", lambda step, state: step.padded(state.u, 2)),
        ("mode", lambda step, state: step.padded(state.u, 1, "wrap")),
        ("value", lambda step, state: step.padded(state.u, 1, value=1)),
        ("field", lambda step, state: step.padded(state.v, 1)),
        ("collective", lambda step, state: step.exchange(state.u, {})),
    ],
)
def test_ranks_that_disagree_are_told_on_what(device, topic, odd_call):
    if device.size == 1:
        pytest.skip("needs 2 ranks")
    state = State({"u": tiles_of(WHOLE), "v": tiles_of(WHOLE)})
    for step in device.steps(state, 1):
        with step, pytest.raises(InvalidArgumentError, match=f"disagree on the {topic}"):
            odd_call(step, state) if device.rank == 1 else step.padded(state.u, 1)


def test_arrays_use_recycled_memory_only_within_a_step(device):
    allocator_of = np._core.multiarray.get_handler_name
    assert (
        in_one_step(device, Blocks(1, str), lambda step, u: allocator_of(np.ones(9))) == "paradev"
    )
    with pytest.raises(ZeroDivisionError):
        in_one_step(device, Blocks(1, str), lambda step, u: 1 / 0)
    assert allocator_of(np.ones(9)) == "default_allocator"


def letter(seed, layout="plain"):
    """A message of each kind in turn."""
    array = laid_out(sample(seed, (seed % 4, 3 if seed % 7 else 30_000)), layout)
    return [array, {"rows": array, "tags": [seed, "x"]}, None, np.float32(seed), (2**70,)][seed % 5]


@pytest.mark.parametrize("keys", [1, 7, ["pear", ("fig", 2), 9, "apple", 3]], ids=str)
def test_exchange_delivers_each_message_with_senders_in_key_order(device, keys):
    state, rng = State({"u": Blocks(keys, str)}), np.random.default_rng(0)
    for step in device.steps(state, 5):
        pairs = list(itertools.product(state.u.all_keys, repeat=2))
        seeds = {pair: int(rng.integers(999)) for pair in pairs if rng.random() < step.number / 4}
        own = [pair for pair in reversed(seeds) if pair[0] in state.u]
        with step:
            messages = {pair: letter(seeds[pair], LAYOUTS[seeds[pair] % 6]) for pair in own}
            found = step.exchange(state.u, messages)
        expected = {
            key: {sender: letter(seed) for (sender, to), seed in seeds.items() if to == key}
            for key in state.u
        }
        assert_same(found, expected)
        for value in (value for inbox in found.values() for value in inbox.values()):
            if isinstance(value, np.ndarray):
                assert_private(value)


def test_one_value_sent_to_many_keys_gives_each_its_own(device):
    def work(step, u):
        value = {"array": np.arange(3), "list": [1]}
        found = step.exchange(u, {(0, key): value for key in u.all_keys if 0 in u})
        for inbox in found.values():
            assert_same(inbox[0], {"array": np.arange(3), "list": [1]})
            inbox[0]["array"] += 1
            inbox[0]["list"].append(2)
        assert_same(value, {"array": np.arange(3), "list": [1]})

    in_one_step(device, Blocks(8, str), work)


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ({(0, 8): 1}, "a message goes to 8, which is not a key of state.u"),
        ({("a", 0): 1}, "a message comes from 'a', which is not a key of state.u"),
        ({(7, 0): 1}, "a message comes from 7, which rank . owns"),
        ({0: 1}, r"\(from_key, to_key\), not 0"),
        ([(0, 1)], "a dict"),
        ({(0, 0): lambda: 1}, "from 0 to 0.*cannot be pickled"),
    ],
)
def test_one_ranks_bad_message_is_refused_on_every_rank(device, messages, complaint):
    if "owns" in complaint and device.size == 1:
        pytest.skip("needs 2 ranks")

    def work(step, u):
        with pytest.raises(InvalidArgumentError, match=complaint):
            step.exchange(u, messages if device.rank == 0 else {(key, 0): "stale" for key in u})
        assert step.exchange(u, {}) == {key: {} for key in u}

    in_one_step(device, Blocks(8, str), work)


def test_data_goes_only_to_neighbours_and_passes_the_users_messages(device, monkeypatch):
    takers, move = set(), Call.move
    right, left = (device.rank + 1) % device.size, (device.rank - 1) % device.size

    def watched(call, sends, receives):
        takers.update(rank for rank, arrays in enumerate(sends) if sum(a.size for a in arrays))
        move(call, sends, receives)

    def work(step, u):
        device.send("before", right)
        pending = device.recv_any(name="after", wait=False)
        with monkeypatch.context() as patch:
            patch.setattr(Call, "move", watched)
            step.padded(u, 1)
            assert takers == {device.rank - 1, device.rank + 1} & set(range(device.size))
            takers.clear()
            step.exchange(u, {(key, (0,)): np.ones(2) for key in u if key == (1,)})
            assert takers == ({0} if device.rank == 1 else set())
        device.send("after", right, name="after")
        assert (device.recv(left), pending.join()) == ("before", (left, "after"))

    in_one_step(device, Tiles((device.size,), lambda key: np.ones(2)), work)
