"""Three ranks whose libraries fail or differ."""

import sys
from pathlib import Path

import pytest

import paradev

FOLDER = Path(sys.argv[1])


def own_file(device, name, source):
    path = FOLDER / f"{name}_{device.rank}.py"
    path.write_text(f"import paradev\n{source}")
    return path


def assert_unknown(op):
    with pytest.raises(paradev.NotFoundError):
        paradev.list_ops(op)


def a_failure_on_one_rank_unloads_on_all(device):
    source = "paradev.register_op('shaky')(abs)\n"
    failure = "raise paradev.DataLossError('torn')" if device.rank == 1 else ""
    with pytest.raises(paradev.DataLossError, match="torn") as caught:
        device.load_library(own_file(device, "shaky", source + failure))
    assert caught.value.ranks == (1,)
    assert_unknown("shaky")
    assert device.load_library(own_file(device, "shaky", source)).ops == ("shaky",)


def another_version_on_one_rank_is_shown_and_unloaded(device):
    source = f"paradev.register_op('scale')(lambda x: x * {3 if device.rank == 2 else 2})"
    shown = r"op scale\n +ranks 0, 1: .*code \w+\n +rank 2: .*code"
    with pytest.raises(paradev.FailedPreconditionError, match=shown) as caught:
        device.load_library(own_file(device, "scale", source))
    assert caught.value.ranks == (2,)
    assert_unknown("scale")


def another_definition_on_one_rank_is_shown(device):
    device.check_registries()
    paradev.define_op(
        "shift",
        inputs={"x": "T"},
        outputs={"y": "T"},
        types={"T": ["float32"]},
        attrs={"by": paradev.Attr(int, default=2 if device.rank else 1, allowed=[1, 2])},
    )
    shown = r"rank 0: \(x: T, by: int in 1\|2 = 1\) -> \(y: T\), T: float32\n +ranks 1, 2: .* = 2"
    with pytest.raises(paradev.FailedPreconditionError, match=shown) as caught:
        device.check_registries()
    assert caught.value.ranks == (0,)


with paradev.ParallelDevice() as device:
    a_failure_on_one_rank_unloads_on_all(device)
    another_version_on_one_rank_is_shown_and_unloaded(device)
    another_definition_on_one_rank_is_shown(device)
print("all held")
