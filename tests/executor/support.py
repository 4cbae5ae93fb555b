"""What the tests of the device share, in one process and on many ranks."""

import contextlib

import numpy as np
import pytest

import paradev

PATIENCE = 60

MODES = {
    "streamed": {"streaming": True, "is_async": False},
    "unstreamed": {"streaming": False, "is_async": False},
    "streamed-async": {"streaming": True, "is_async": True},
    "unstreamed-async": {"streaming": False, "is_async": True},
}


@paradev.register_op("hooked", dtype=lambda dtype, **attrs: dtype, takes_context=True)
def hooked(context, x, *, hook):
    """Gives what `hook(context, x)` does, or else `x`."""
    result = hook(context, x)
    return x if result is None else result


@paradev.register_op("unwrapped", takes_context=True, numpy=np.unwrap)
def unwrapped(context, x, *, hook):
    """`hooked` without a dtype rule, and through a numpy function, so that it can be streamed."""
    return hooked(context, x, hook=hook)


def streamed(x, hook):
    return x.__array_function__(np.unwrap, (), (x,), {"hook": hook})


def held_until(event):
    def hook(context, x):
        assert event.wait(PATIENCE)

    return hook


def raising(error, rank=None):
    def hook(context, x):
        if rank in (None, context.rank):
            raise error

    return hook


@contextlib.contextmanager
def fails(device, kind, match=None):
    """The block raises, or the `sync` after it does. Either way the queue is left clear."""
    with pytest.raises(kind, match=match) as caught:  # noqa: PT012
        try:
            yield caught
        finally:
            device.sync()


def assert_same(tensor, expected):
    assert isinstance(tensor, paradev.ParallelTensor)
    assert tensor.dtype == np.asarray(expected).dtype
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)
