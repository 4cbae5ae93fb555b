"""Time in which a rank was asleep or dead is not time in which it computed."""

import pytest
from diagnostics.traces import collective, shipment
from jobs import run_script

from paradev.diagnostics.report.findings import rank_times
from paradev.diagnostics.report.loading import load
from paradev.diagnostics.timeline import Mark, Timeline
from paradev.diagnostics.trace_file import TraceWriter

MS = 10**6


def test_a_later_word_of_a_death_does_not_lengthen_the_life(tmp_path):
    line = Timeline(TraceWriter(tmp_path / "t.json"))
    line.add(shipment(1, 0, [], now=MS))
    line.add(shipment(0, 0, [collective(1, MS, 2 * MS, 2)], now=2 * MS))
    unfinished = [collective(2, 3 * MS, 0, 2)]
    line.add(shipment(0, 1, unfinished, now=10 * MS, is_last=True))
    line.add(shipment(0, 1, unfinished, now=100 * MS, is_last=True))
    line.end_attempt()
    [[(start, end)]] = [found.lives for found in rank_times(load(tmp_path / "t.json"))]
    assert round(end - start) == 9000


def test_naps_are_cut_out_of_a_life(tmp_path):
    calls = [collective(n, n * 10 * MS, n * 10 * MS + MS, 1) for n in (1, 3, 5)]
    naps = [Mark("spare", "asleep", "", a * MS, b * MS) for a, b in [(12, 29), (31, 50), (60, 90)]]
    Timeline(TraceWriter(tmp_path / "t.json")).add(shipment(0, 0, calls, now=0, marks=naps))
    [found] = rank_times(load(tmp_path / "t.json"))
    assert (round(found.compute), round(found.transfer), len(found.lives)) == (2000, 3000, 3)


@pytest.mark.job
@pytest.mark.slow
def test_a_real_spare_is_asleep_while_the_others_take_steps(tmp_path):
    source = """
        import paradev

        with paradev.ParallelDevice() as device:
            for step in device.steps(paradev.State({}), count=6):
                with step:
                    device.all_reduce(1.0)
    """
    options = ["--trace", "t.json", "--spares", "1", "--fault", "kill:rank=1,step=4"]
    result = run_script(tmp_path, source, 2, options=options)
    assert result.code == 0, result
    trace = load(tmp_path / "t.json")
    (first, woken), *_, (ready, admitted) = trace.naps[2]
    assert list(trace.naps) == [2]
    assert first < woken <= ready < admitted < trace.table("step", 2)[:, 0].min()
    lives = rank_times(trace)[2].lives
    assert all(end <= ready or start >= admitted for start, end in lives)
