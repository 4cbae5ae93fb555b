"""Values keep their contents on the way through a pickle, and their arrays stay beside it."""

import threading

import ml_dtypes
import numpy as np
import pytest

from paradev.status import InvalidArgumentError
from paradev.values import arrays, parcels


def test_a_sealed_value_is_a_copy_with_aligned_arrays():
    value = {"odd": np.arange(3, dtype=np.uint8), "wide": np.arange(6.0)[::2], "text": "a"}
    body, end = parcels.seal(value)
    value["odd"][:] = 9
    found = parcels.unseal(body, end, None)
    np.testing.assert_equal(found, {"odd": [0, 1, 2], "wide": [0, 2, 4], "text": "a"})
    assert found["wide"].flags.aligned


def test_what_cannot_be_pickled_is_the_users_error():
    with pytest.raises(InvalidArgumentError, match="the value cannot be pickled"):
        parcels.pack([threading.Lock()])


def test_references_stay_behind_and_only_large_buffers_go_beside():
    lock, large, beside = threading.Lock(), np.arange(10_000.0), []
    data = parcels.dumps([lock, large, np.ones(2)], lambda x: 0 if x is lock else None, beside)
    assert len(data) < 1000
    assert [each.nbytes for each in beside] == [large.nbytes]
    found = parcels.loads(data, [lock].__getitem__, beside)
    assert found[0] is lock
    np.testing.assert_equal(found[1:], [large, np.ones(2)])


def test_a_name_from_a_file_gives_a_dtype_or_an_error():
    assert arrays.ml_dtype("bfloat16") == ml_dtypes.bfloat16
    for name in "finfo", "__name__", "float99":
        with pytest.raises(ValueError, match="is not a dtype"):
            arrays.ml_dtype(name)
