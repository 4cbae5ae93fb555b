import pickle
import re
import struct
import sys
import tempfile
import tracemalloc
from collections import OrderedDict, defaultdict, namedtuple

import ml_dtypes
import numpy as np
import pytest
from checkpoints.support import assert_same
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from paradev.checkpoints import CheckpointStore, Snapshot, check_storable, digest
from paradev.status import InvalidArgumentError
from paradev.values.arrays import byte_chunks

Moments = namedtuple("Moments", "mean variance")
PADDED = np.dtype([("flag", "u1"), ("value", "f8"), ("wide", np.longdouble, 2)], align=True)
GRID = np.arange(120.0).reshape(4, 5, 6)


def round_trip(value, folder, template=None):
    CheckpointStore(folder).save(Snapshot(1, 2, {"value": value}, {}))
    return CheckpointStore(folder).load_latest(template).fields["value"]


AWKWARD = {
    "huge int": -(7**9000),
    "nan with a payload": struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0],
    "negative zeros": complex(-0.0, -0.0),
    "lone surrogates": {"\ud83d\ude00": np.ones(2), "\U0001f600": "\ud83d\ude00\\u0041\0"},
    "trailing NULs": [np.str_("a\0"), np.bytes_(b"a\0"), b"a\0", np.str_("")],
    "keys with one name": {1: np.ones(1), "1": np.ones(2), "1#1": np.ones(3), (1, b"k"): b"x"},
    "keys with slashes": {"a/b": np.ones(1), "a": {"b": np.ones(2)}},
    "bfloat16": [np.arange(5).astype(ml_dtypes.bfloat16), ml_dtypes.bfloat16(1.5)],
    "big-endian bfloat16": np.arange(4, dtype="u2").view(
        np.dtype(ml_dtypes.bfloat16).newbyteorder(">")
    ),
    "narrow types": [np.ones(3, ml_dtypes.int4), np.ones(3, ml_dtypes.float8_e5m2)],
    "long doubles": [np.ones(3, np.longdouble) / 3, np.clongdouble(1j) / 3],
    "padded structure": np.ones(6, PADDED)[::2],
    "structured scalar": np.ones(1, PADDED)[0],
    "titled field": np.ones(2, [(("Title", "name"), ml_dtypes.bfloat16)]),
    "items of no size": [np.zeros(3, []), np.zeros(3, "V0")],
    "broadcast": np.broadcast_to(np.arange(3), (4, 3)),
    "unaligned": np.arange(17, dtype="u1")[1:].view("f8"),
    "not a time": [np.datetime64("NaT", "s"), np.timedelta64(3, "10ms")],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_values_come_back_exactly(name, tmp_path):
    loaded = round_trip(AWKWARD[name], tmp_path)
    assert_same(loaded, AWKWARD[name])
    assert digest(loaded) == digest(AWKWARD[name])


@st.composite
def arrays(draw):
    dtype = draw(numpy_st.nested_dtypes(max_leaves=3, max_itemsize=200))
    array = draw(numpy_st.arrays(dtype, numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3)))
    layouts = [array, array.T] + ([array[::-1], array[..., ::2]] if array.ndim else [])
    return layouts[draw(st.integers(0, len(layouts) - 1))]


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
    numpy_st.scalar_dtypes(),
).flatmap(
    lambda value: numpy_st.from_dtype(value) if isinstance(value, np.dtype) else st.just(value)
)
KEYS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text())
NESTS = st.recursive(
    SCALARS | arrays(),
    lambda nests: st.one_of(
        st.lists(nests),
        st.lists(nests).map(tuple),
        st.builds(Moments, nests, nests),
        st.dictionaries(KEYS, nests),
        st.dictionaries(KEYS, nests).map(OrderedDict),
    ),
    max_leaves=8,
)


@pytest.mark.slow
@settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(NESTS, arrays())
def test_any_nest_comes_back_exactly(nest, array):
    with tempfile.TemporaryDirectory() as folder:
        loaded = round_trip([nest, array], folder, template=Moments(0, 0))
    assert_same(loaded, [nest, array])
    assert digest(loaded) == digest([nest, array])


@pytest.mark.parametrize("chunk_bytes", [4, 24, 100, 500])
def test_chunks_of_any_size_keep_c_order(chunk_bytes, monkeypatch):
    monkeypatch.setattr("paradev.values.arrays.CHUNK_BYTES", chunk_bytes)
    for array in (GRID, GRID.T, GRID[::-1, 1:, ::2]):
        pieces = list(byte_chunks(array))
        assert b"".join(pieces) == array.tobytes()
        assert max(map(len, pieces)) <= max(chunk_bytes, array.itemsize)


@pytest.mark.parametrize("strided", [False, True])
def test_saving_makes_no_copy_of_a_whole_array(strided, tmp_path, monkeypatch):
    monkeypatch.setattr("paradev.values.arrays.CHUNK_BYTES", 2**18)
    array = np.ones((1024, 1024))
    store = CheckpointStore(tmp_path)
    tracemalloc.start()
    try:
        store.save(Snapshot(1, 0, {"w": array.T if strided else array}, {}))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 4


@pytest.mark.parametrize("name", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_a_generator_draws_and_spawns_as_if_uninterrupted(name, tmp_path):
    original = np.random.Generator(getattr(np.random, name)(5))
    original.spawn(2)
    original.integers(9, dtype=np.uint32)  # leaves half a word buffered
    loaded = round_trip(original, tmp_path)
    assert_same(*(each.integers(2**32, size=5, dtype=np.uint32) for each in (loaded, original)))
    assert loaded.spawn(1)[0].random() == original.spawn(1)[0].random()


def test_a_namedtuple_without_a_template_keeps_its_looks_and_can_travel(tmp_path):
    loaded = pickle.loads(pickle.dumps(round_trip(Moments(1, 2), tmp_path)))
    assert type(loaded) is not Moments
    assert repr(loaded) == "Moments(mean=1, variance=2)"
    assert digest(loaded) == digest(Moments(1, 2))


def test_a_template_gives_its_class_only_to_matching_namedtuples(tmp_path):
    changed = namedtuple("Moments", "variance mean")
    loaded = round_trip([Moments(1, 2), changed(3, 4)], tmp_path, {"a": [Moments(0, 0)]})
    assert type(loaded[0]) is Moments
    assert (loaded[1].variance, loaded[1].mean) == (3, 4)


class OwnBits(np.random.PCG64):
    pass


@pytest.mark.parametrize(
    "leaf",
    [
        {1},
        sys,
        defaultdict(int),
        np.array([None]),
        np.zeros(1, [("a", object)]),
        np.array(["a"], np.dtypes.StringDType()),
        np.ma.array([1]),
        np.random.Generator(OwnBits(1)),
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_an_unstorable_leaf_is_named_and_nothing_is_written(leaf, tmp_path):
    fields = {"fine": 1, "model": [0, Moments(0, leaf)], "later": object()}
    path = re.escape("['model'][1]['variance']")
    with pytest.raises(InvalidArgumentError, match="state" + path):
        check_storable(fields, "state")
    with pytest.raises(InvalidArgumentError, match="fields" + path):
        CheckpointStore(tmp_path).save(Snapshot(1, 0, fields, {}))
    assert not list(tmp_path.iterdir())


def test_a_cycle_is_refused():
    cycle = {}
    cycle["again"] = cycle
    with pytest.raises(InvalidArgumentError, match="contains itself"):
        check_storable(cycle)


LONG = {
    "floats": lambda n: [-0.0, AWKWARD["nan with a payload"], n / 3][n % 3],
    "ints": lambda n: n - 2**63,
    "an int too large": lambda n: 2**63 - 5 + n,
    "ints and bools": lambda n: n if n else False,
    "numpy scalars": np.float16,
    "tuples": lambda n: (n, str(n), None),
    "namedtuples": lambda n: Moments(n / 2, np.int16(n)),
    "dicts": lambda n: {"b": n, "a": n % 2 == 0},
    "dicts in two orders": lambda n: {"b": n, "a": 0} if n else {"a": 0, "b": n},
    "uneven lists": lambda n: [n] * (1 + (n == 9)),
}


@pytest.mark.parametrize("name", LONG)
def test_long_runs_come_back_exactly(name, tmp_path):
    values = [LONG[name](n) for n in range(1100)]
    nest = [values, tuple(values), {-n: value for n, value in enumerate(values)}]
    loaded = round_trip(nest, tmp_path, Moments(0, 0))
    assert_same(loaded, nest)
    assert digest(loaded) == digest([*nest[:2], dict(reversed(nest[2].items()))])
    assert digest(values) != digest([*values[:-1], values[-2]])


def test_strides_come_back_but_for_the_width_of_vast_gaps(tmp_path):
    views = [GRID.transpose(1, 2, 0), GRID[::-1, 1:, ::2], np.broadcast_to(GRID, (2, 4, 5, 6))]
    corner = np.arange(1e6).reshape(1000, 1000)[:2, 2::-1]
    loaded = round_trip([*views, corner], tmp_path)
    assert_same(loaded, [*views, corner])
    assert [each.strides for each in loaded] == [*(view.strides for view in views), (32, -8)]
