import pytest
from controller import both_ways
from jobs import start_program

pytestmark = pytest.mark.job


@pytest.mark.parametrize("streaming", [True, False], ids=["streaming", "not streaming"])
@pytest.mark.parametrize("case", both_ways.CASES, ids=lambda case: case.__name__)
def test_spawned(workers, case, streaming):
    both_ways.try_case(workers, case, streaming)


@pytest.mark.slow
def test_on_every_rank_and_then_under_control(tmp_path):
    with start_program(tmp_path, [both_ways.__file__], 3) as job:
        result = job.finish(240)
    passed = f"passed {len(both_ways.CASES)}"
    assert (result.code, result.lines(0), result.lines(2)) == (0, [passed] * 2, [passed]), result
