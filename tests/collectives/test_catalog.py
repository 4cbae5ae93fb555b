"""The records say what the collectives really take and return."""

import numpy as np
import pytest

import paradev
from paradev.collectives.catalog import COLLECTIVES
from paradev.status import Code, Status, merge_failures, minority


def test_a_signature_has_the_value_and_the_public_options():
    assert list(COLLECTIVES["broadcast"].signature.parameters) == ["x", "root", "out"]
    assert not COLLECTIVES["barrier"].signature.parameters
    with pytest.raises(TypeError):
        COLLECTIVES["all_reduce"].signature.bind(1, "sum")


@pytest.mark.parametrize("name", sorted(COLLECTIVES.keys() - {"barrier"}))
def test_a_record_predicts_the_result(name):
    record, x = COLLECTIVES[name], {"a": np.array([True, False])}
    with paradev.ParallelDevice() as device:
        result = getattr(device, name)(x)
        assert result["a"].dtype == record.result_dtype(x["a"].dtype, {})
        if "parts" in record.signature.parameters:
            options = {"parts": True}
            value = [7] if record.takes_parts(options) else 7
            assert getattr(device, name)(value, **options) == record.result_form(value, options, 1)


def test_the_lowest_rank_wins_a_tie():
    assert minority({2: "b", 1: "a", 0: "a"}) == [2]
    assert minority({1: "a", 0: "b"}) == [1]
    assert minority({0: "a"}) == []


def test_a_cancellation_counts_only_without_another_failure():
    cancelled, bad = Status(Code.CANCELLED, "stop"), Status(Code.DATA_LOSS, "bad")
    merged = merge_failures("op", {3: bad, 0: cancelled, 1: bad})
    assert merged[:3] == ([1, 3], bad, "op failed on ranks 1, 3: bad")
    assert merge_failures("op", {0: cancelled}).ranks == [0]
