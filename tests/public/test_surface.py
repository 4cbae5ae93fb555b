"""A program that was written against a release keeps working: no name or argument goes."""

import json
from pathlib import Path

import pytest
from public.surface import describe, parameters

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
RECORDS = {
    "KernelDef": "op device_type dtypes priority takes_context function accepts ties_with",
    "Library": "name ops kernels device_types",
    "NodeDef": "name op device dtypes attrs",
    "OpDef": "name inputs outputs attrs types shape signature input_names completed "
    "input_dtypes output_dtypes output_shapes",
}
OF_BLOCKS = ["", ".all_keys", ".gather", ".update", ".__init__"]
OF_BLOCKS += [".__getitem__", ".__iter__", ".__len__"]
OF_ARRAYS = """argpartition byteswap choose compress conjugate cumprod dump dumps fill flat getfield
imag itemsize nbytes nonzero partition put real resize searchsorted setfield setflags sort strides
tobytes tofile view"""
# What the next release adds. The surface grows only on purpose.
ADDED = {
    *(f"paradev.{name}" for name in RECORDS),
    *(f"paradev.{name}.{field}" for name, fields in RECORDS.items() for field in fields.split()),
    *(f"paradev.{kind}{name}" for kind in ("Blocks", "Tiles") for name in OF_BLOCKS),
    "paradev.Tiles.offset",
    *(f"paradev.ParallelTensor.{name}" for name in OF_ARRAYS.split()),
    "paradev run --elastic",
    "paradev run --guard",
    "paradev.guard.wrap",
    *(
        f"paradev.testing.Fault.{name}"
        for name in ("midway", "pair", "redistribution", "safe_point")
    ),
    "paradev.Step.is_replay",
    "paradev.Step.rng_for",
    "paradev.Step.exchange",
    "paradev.Step.padded",
    "paradev.Step.save",
    "paradev.load_checkpoint",
    "paradev.ParallelDevice.map",
    "paradev.ParallelDevice.recv_any",
    "paradev.ParallelDevice.scan",
    "paradev.join_any",
    "paradev.torch.DataParallel.examples",
    "paradev.torch.ShardedOptimizer",
    *(
        f"paradev.torch.ShardedOptimizer.{name}"
        for name in ("__init__", "add_param_group", "step", "state_dict", "load_state_dict")
    ),
    "paradev.torch.StepStream",
    "paradev.torch.StepStream.__init__",
    "paradev.torch.StepStream.load_state_dict",
    "paradev.torch.StepStream.state_dict",
    "paradev.torch.StepStream.take",
}

_POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
_VARIABLE = "VAR_POSITIONAL", "VAR_KEYWORD"


def breaks(old, new):
    """How a call that fitted the parameters `old` can fail on `new`, or mean something else."""
    found, matched = [], []
    for place, (name, kind, default) in enumerate(old):
        if kind in _VARIABLE:
            match = next((p for p in new if p[1] == kind), None)
        elif kind == "KEYWORD_ONLY":
            match = next((p for p in new if p[0] == name and p[1] != "POSITIONAL_ONLY"), None)
        else:
            match = next((p for p in new[place : place + 1] if p[1] in _POSITIONAL), None)
            if match and kind == "POSITIONAL_OR_KEYWORD" and match[:2] != [name, kind]:
                match = None
        if match is None:
            found.append(f"{name} is gone or has moved")
        elif default not in (None, match[2]):
            found.append(f"the default of {name} has changed")
        matched.append(match)
    required = [p for p in new if p not in matched and p[2] is None and p[1] not in _VARIABLE]
    return found + [f"{name} is new and required" for name, _, _ in required]


@pytest.fixture(scope="module")
def present():
    return describe()


def test_every_released_name_takes_its_released_arguments(present):
    assert not RELEASED.keys() - present.keys()
    assert not {
        name: found for name, old in RELEASED.items() if (found := breaks(old, present[name]))
    }


def test_every_new_name_is_listed(present):
    assert present.keys() - RELEASED.keys() == ADDED


@pytest.mark.parametrize(
    ("changed", "is_a_break"),
    [
        (lambda x, op="sum", extra=1, *, name=None, other=2: 0, False),
        (lambda x, op="sum", name=None: 0, False),
        (lambda value, op="sum", *, name=None: 0, True),
        (lambda x, extra=1, op="sum", *, name=None: 0, True),
        (lambda x, op="mean", *, name=None: 0, True),
        (lambda x, *, op="sum", name=None: 0, True),
        (lambda x, /, op="sum", *, name=None: 0, True),
        (lambda x, op="sum": 0, True),
        (lambda x, op="sum", *, name: 0, True),
        (lambda x, op="sum", *, name=None, other: 0, True),
    ],
)
def test_the_comparison_tells_a_break_from_an_extension(changed, is_a_break):
    released = parameters(lambda x, op="sum", *, name=None: 0)
    assert bool(breaks(released, parameters(changed))) == is_a_break
