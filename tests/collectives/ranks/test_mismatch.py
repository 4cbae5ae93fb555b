import contextlib
import threading

import numpy as np
import pytest
from ranks.samples import assert_same, laid_out, reduced, samples

from paradev import Code, InvalidArgumentError, StatusError

pytestmark = pytest.mark.mpi

X = np.ones((2, 3), np.float32)
LARGE = np.ones(300_000, np.float32)


def call(kind, *arguments, **options):
    return lambda device: getattr(device, kind)(*arguments, **options)


def total(x, *arguments, **options):
    return call("all_reduce", x, *arguments, **options)


# What one rank does, what the others do, and the words that every rank's error must hold.
DISAGREEMENTS = {
    "length": (total(X[0, :2]), total(X[0]), "shape", "float32[2]", "float32[3]"),
    "small and large": (total(X), total(LARGE), "shape", "float32[2, 3]", "float32[300000]"),
    "transpose": (total(X), total(X.reshape(3, 2)), "shape", "float32[2, 3]", "float32[3, 2]"),
    "0-d": (total(1.0), total(np.ones(1)), "shape", "float64[]", "float64[1]"),
    "dtype": (total(X.astype("i4")), total(X), "dtype", "int32[2, 3]", "float32[2, 3]"),
    "widened dtype": (total(1, "mean"), total(1.0, "mean"), "dtype", "int64[]", "float64[]"),
    "op": (total(X), total(X, "max"), "op", "op=sum", "op=max"),
    "logical op": (total(True, "any"), total(True, "max"), "op", "op=any", "op=max"),
    "name": (total(X, name="a"), total(X, name="b"), "name", "name=a", "name=b"),
    "weight": (total(X, "mean", weight=1), total(X, "mean"), "use of weight="),
    "root": (call("broadcast", X, 0), call("broadcast", X, 1), "root", "root=0", "root=1"),
    "root of reduce": (call("reduce", X, root=1), call("reduce", X), "root", "root=0", "root=1"),
    "function": (total(1, max), total(1, min), "op", "op=function max", "op=function min"),
    "function for a string": (total(1, max), total(1, "max"), "op", "op=function max", "op=max"),
    "exclusive": (call("scan", X, exclusive=True), call("scan", X), "exclusive", "exclusive=True"),
    "scan": (call("scan", X), call("scan", X.T), "shape", "[2, 3]", "[3, 2]"),
    "kind": (total(X), call("broadcast", X), "collective", "all_reduce(", "broadcast("),
    "barrier": (call("barrier"), total(LARGE), "collective", "barrier()", "all_reduce("),
    "key": (total({"a": X, "b": X}), total({"a": X, "c": X}), "keys", "['b']", "['c']"),
    "key of a None": (total({"a": X, "b": None}), total({"a": X}), "keys", "['b']"),
    "None for an array": (total([None]), total([X]), "dtype of [0]", "NoneType", "float32[2, 3]"),
    "nesting": (total([X]), total(X), "keys", "[0]", "a lone value"),
    "one leaf": (total({"a": X, "b": X}), total({"a": X, "b": X.T}), "shape of ['b']", "[3, 2]"),
    "rows": (call("all_gather", X), call("all_gather", X.T), "row shape", "[2, 3]", "[3, 2]"),
    "leaf after objects": (
        call("all_gather", (None, 1)),
        call("all_gather", ("a", 1.0)),
        "dtype of [1]",
    ),
    "uneven lists": (call("all_gather", [1]), call("all_gather", [1, 2]), "keys", "parts=True"),
    "parts": (call("all_gather", X, parts=True), call("all_gather", X), "parts", "parts=True"),
    "all_to_all": (call("all_to_all", X), call("all_to_all", X > 0), "dtype", "bool[2, 3]"),
    "reduce_scatter": (call("reduce_scatter", X), call("reduce_scatter", X[:1]), "shape", "[1, 3]"),
    "broadcast": (call("broadcast", X), call("broadcast", X.T), "shape", "[2, 3]", "[3, 2]"),
}

# What one rank does, what the others do, and the cause that every rank's error must give.
REFUSALS = {
    "bits of floats": (total(X, "bitwise_or"), total(X > 0, "bitwise_or"), "integers and booleans"),
    "builtin sum": (total(1, sum), total(1, max), 'Pass op="sum"'),
    "numpy's max": (total(X, np.max), total(X, np.maximum), 'Pass op="max"'),
    "a ufunc's reduce": (call("scan", X, np.add.reduce), call("scan", X, np.add), "would misread"),
    "weight of a function": (total(1, max, weight=1), total(1, max), "weight= goes with"),
    "number in place": (total(1.0, in_place=True), total(1.0), "in_place=True, the value must be"),
    "counts in place": (total(X > 0, in_place=True), total(X > 0), "must be int64[2, 3], not bool"),
    "in place and out": (total(X + 0, in_place=True, out=X + 0), total(X), "takes no out="),
    "out of a broadcast": (call("broadcast", X, out=X.T + 0), call("broadcast", X), "out must be"),
    "out of a gather": (call("all_gather", X, out=X[0] + 0), call("all_gather", X), "out must be"),
    "out of parts": (
        call("all_gather", X, parts=True, out=X + 0),
        call("all_gather", X, parts=True),
        "same keys and nesting",
    ),
    "out of a scan": (call("scan", X, out=[X + 0]), call("scan", X), "same keys and nesting"),
    "out for an object": (
        call("broadcast", "text", out=X + 0),
        call("broadcast", "text"),
        "out cannot hold",
    ),
    "out of a function": (total(X, np.add, out=X.T + 0), total(X, np.add), "out must be"),
    "op": (total(X, "median"), total(X), "op must be one of"),
    "text": (total({"a": "text"}), total({"a": X}), "at ['a']: it is of type str"),
    "dates": (total(np.zeros(2, "M8[s]")), total(X), "dtype datetime64[s]"),
    "objects": (total(X.astype(object)), total(X), "an array of dtype object"),
    "mask": (total(np.ma.masked_array(X)), total(X), "MaskedArray"),
    "huge integer": (total(2**64), total(1), "beyond 64 bits"),
    "shape of out": (total(X, out=X.T.copy()), total(X), "float32[2, 3], not float32[3, 2]"),
    "dtype of out": (total(LARGE, out=LARGE.astype("f8")), total(LARGE), "not float64[300000]"),
    "read-only out": (total(X, out=laid_out(X, "read-only")), total(X), "out is read-only"),
    "keys of out": (total({"a": X}, out={"b": X.copy()}), total({"a": X}), "same keys"),
    "type of out": (total(X, out="x"), total(X), "writable array, not str"),
    "weight of a sum": (total(X, weight=1), total(X), 'goes with op="mean"'),
    "negative weight": (total(X, "mean", weight=-1), total(X, "mean", weight=1), "not -1"),
    "NaN weight": (total(X, "mean", weight=np.nan), total(X, "mean", weight=1), "not nan"),
    "name": (total(X, name=3), total(X), "name must be a string"),
    "timeout": (total(X, timeout=-1), total(X), "timeout must be above 0"),
    "root": (call("broadcast", X, 99), call("broadcast", X), "root must be a rank from 0"),
    "no root": (call("gather", X, None), call("gather", X), "root must be a rank, not None"),
    "list": (call("all_to_all", [X, X]), call("all_to_all", X), "parts=True"),
    "list to scatter": (call("scatter", [X, X]), call("scatter", None), "parts=True"),
    "nothing to scatter": (call("scatter", None), call("scatter", None), "it is None"),
    "count of parts": (
        call("scatter", [X] * 9, parts=True),
        call("scatter", None, parts=True),
        "not 9 items",
    ),
    "0-d": (call("reduce_scatter", 1.0), call("reduce_scatter", X), "no axis 0"),
    "unpicklable": (call("broadcast", threading.Lock()), call("broadcast", None), "be pickled"),
}


def assert_the_next_collectives_work(device):
    for length in 3, 30_000:
        arrays = samples(device.size, length)
        assert_same(device.all_reduce(arrays[device.rank]), reduced(arrays))


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_ranks_that_disagree_all_see_what_each_passed(device, case):
    if device.size == 1:
        pytest.skip("needs two ranks")
    odd_call, usual_call, topic, *shown = DISAGREEMENTS[case]
    # The first call on a device passes through Python, and the second may not.
    for odd_rank in 0, device.size - 1:
        with pytest.raises(InvalidArgumentError) as caught:
            (odd_call if device.rank == odd_rank else usual_call)(device)
        for words in (
            f"ranks disagree on the {topic}",
            f"rank {odd_rank} ",
            "test_mismatch.py:",
            *shown,
        ):
            assert words in str(caught.value)
        if device.size > 2:
            assert caught.value.ranks == (odd_rank,)
        assert_the_next_collectives_work(device)


@pytest.mark.parametrize("case", REFUSALS)
def test_a_bad_argument_on_one_rank_fails_the_call_on_all(device, case):
    bad_call, good_call, cause = REFUSALS[case]
    for _ in range(2):
        with pytest.raises(InvalidArgumentError) as caught:
            (good_call if device.rank else bad_call)(device)
        assert cause in str(caught.value)
        assert (caught.value.code, caught.value.ranks) == (Code.INVALID_ARGUMENT, (0,))
        assert_the_next_collectives_work(device)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_value_that_only_the_root_fails_to_load_leaves_ranks_in_step(device):
    if device.rank == 0:
        with pytest.raises(ValueError, match="not a number"):
            device.gather(Unloadable())
    else:
        with contextlib.suppress(StatusError):  # It may have finished before the root failed.
            device.gather(Unloadable())
    assert_the_next_collectives_work(device)
