from collections import OrderedDict

import numpy as np
import pytest

from paradev.checkpoints import digest


def test_layout_and_order_of_keys_do_not_matter():
    grid = np.arange(12.0).reshape(3, 4)
    strided = np.repeat(grid, 2, axis=1)[:, ::2]
    assert digest({"a": grid, 1: {"x": grid, None: 2}}) == digest(
        {1: {None: 2, "x": strided}, "a": np.asfortranarray(grid)}
    )


@pytest.mark.parametrize(
    "dtype",
    [np.longdouble, np.clongdouble, np.dtype([("a", "u1"), ("b", np.longdouble, 2)], align=True)],
)
def test_padding_does_not_matter(dtype):
    clean = np.ones(3, dtype)
    dirty = clean.copy()
    for position in range(clean.itemsize):
        dirty.view(np.uint8)[position] ^= 0x40
        with np.errstate(invalid="ignore"):
            same_value = np.array_equal(dirty, clean)
        assert (digest(dirty) == digest(clean)) == same_value
        dirty.view(np.uint8)[position] ^= 0x40


def test_generators_are_compared_by_their_streams():
    def jumped():
        return np.random.Generator(np.random.PCG64(1).jumped())

    advanced = jumped()
    advanced.random()
    assert digest(jumped()) == digest(jumped()) != digest(advanced)


def test_any_difference_of_type_shape_or_bits_matters():
    zeros = np.zeros(4, np.float32)
    values = [
        *(None, False, 0, 0.0, -0.0, 0j, "0", b"0", np.float32(0), np.array(0, np.float32)),
        *(zeros, -zeros, zeros.reshape(2, 2), zeros.view(np.int32), zeros.view(">f4")),
        *([], (), {}, OrderedDict(), [[], []], [[[]]], [1, 2], [2, 1]),
        *({1: 2}, {"1": 2}, {"a": zeros, "b": -zeros}, {"b": zeros, "a": -zeros}),
    ]
    assert len({digest(value) for value in values}) == len(values)
