"""A device of one rank, in this process."""

import sys

import pytest

import paradev


def test_repr_shows_the_rank_and_whether_the_device_is_closed():
    with paradev.ParallelDevice() as device:
        assert repr(device) == "<ParallelDevice: rank 0 of 1>"
    assert repr(device) == "<ParallelDevice: rank 0 of 1, closed>"


def test_a_part_is_a_device_that_kernels_and_functions_get():
    with paradev.ParallelDevice() as device:
        part = device.split(0)
        assert part.run(lambda own: own is part).item()
        assert (part.agree(True), part.shrink(), device.split(None)) == (True, [], None)
    with pytest.raises(paradev.FailedPreconditionError, match="closed"):
        part.barrier()


def test_a_small_op_goes_straight_to_its_kernel():
    called = []
    with paradev.ParallelDevice() as device:
        x = device.tensor([1.0]) + 1
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
        try:
            x + 1
        finally:
            sys.setprofile(None)
    assert [code.co_name for code in called] == ["<lambda>", "apply", "run_eagerly", "__init__"]
