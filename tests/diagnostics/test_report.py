import base64
import re
from pathlib import Path

import pytest
from diagnostics.browser import open_page
from diagnostics.traces import between_calls, collective, pick, read, shipment
from jobs import run_script
from selenium.webdriver import ActionChains

from paradev.cli.main import main
from paradev.diagnostics.report.findings import costs, incidents, overheads
from paradev.diagnostics.report.loading import load
from paradev.diagnostics.timeline import Mark, Timeline
from paradev.diagnostics.trace_file import TraceWriter

SAMPLE = Path(__file__).with_name("version_1.json")
MARKUP = "</script><img src=x onerror=alert(1)>$script"


def show(browser, trace, folder):
    page = folder / "page.html"
    assert main(["report", str(trace), "-o", str(page)]) == 0
    open_page(browser, page)
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def find(browser, selector):
    return browser.find_element("css selector", selector)


@pytest.mark.browser
@pytest.mark.job
@pytest.mark.slow
def test_the_page_names_a_planted_straggler_and_shows_a_kill_and_its_recovery(browser, tmp_path):
    source = """
        import time, numpy as np, paradev

        with paradev.ParallelDevice() as device:
            for step in device.steps(paradev.State({}), count=8, min_ranks=2):
                with step:
                    if device.member == 2:
                        time.sleep(0.4)
                    device.all_reduce(np.ones(1024, np.float32), name="grads")
    """
    options = ["--trace", "t.json", "--fault", "kill:rank=1,step=6"]
    assert (result := run_script(tmp_path, source, 3, options=options)).code == 0, result
    steps = [e["args"] for e in pick(read(tmp_path / "t.json"), cat="step", rank=0)]
    assert steps[5:] == [{"step": 5}, {"step": 6, "failed": True}, {"step": 6}, {"step": 7}]

    show(browser, tmp_path / "t.json", tmp_path)
    assert find(browser, "#verdict h2").text == "Rank 2 is the straggler"
    assert find(browser, "#ranks .straggler td").text == "2"
    assert find(browser, "#costs td").text == "all_reduce grads float32[1024]"
    incidents = find(browser, "#incidents").text
    assert "rank 1 died of signal 9" in incidents
    assert re.search("ranks 0, 2 recovered in .* went on without rank 1", incidents)


@pytest.mark.browser
@pytest.mark.slow
def test_the_timeline_draws_a_saved_trace_and_can_be_explored(browser, tmp_path):
    """In the sample, rank 0 waits for rank 1 through the middle half of one second."""
    show(browser, SAMPLE, tmp_path)
    rows = [row.text.split() for row in browser.find_elements("css selector", "#ranks tbody tr")]
    assert rows == [["0", "40%", "50%", "10%", "0", "µs"], ["1", "90%", "0%", "10%", "500", "ms"]]
    canvas = find(browser, "#timeline")
    colour_at = """const [canvas, share] = arguments, x = 72 + share * (canvas.width - 72);
        return [...canvas.getContext("2d").getImageData(x, 25, 1, 1).data].slice(0, 3)"""
    colours = [bytes(browser.execute_script(colour_at, canvas, x)).hex() for x in (0.1, 0.5, 0.8)]
    assert colours == ["a9d3c8", "f0a13a", "3f6fd1"]
    y = 25 - canvas.size["height"] // 2
    ActionChains(browser, 0).move_to_element_with_offset(canvas, 0, y).perform()
    assert find(browser, "#tip").text == "waiting for rank 1 in all_reduce grads\n500 ms"
    find(browser, "#zoom-in").click()
    assert canvas.get_attribute("data-view") == "500 ms"


@pytest.mark.browser
@pytest.mark.slow
def test_names_and_messages_stay_text_and_equal_ranks_have_no_straggler(browser, tmp_path):
    trace = tmp_path / "<b>.json"
    line = Timeline(TraceWriter(trace))
    for member in 0, 1:
        calls = [
            collective(n, n * 1000 + 500 * (n % 2 == member), n * 1000 + 600, 2, MARKUP)
            for n in (1, 2)
        ]
        marks = [Mark("failure", MARKUP, MARKUP, 2000)]
        line.add(shipment(member, 0, calls, machine=MARKUP, now=0, marks=marks))
    show(browser, trace, tmp_path)
    assert find(browser, "#verdict h2").text == "No single rank holds the others up"
    assert MARKUP in find(browser, "#costs").text
    assert find(browser, "#incidents").text.count(MARKUP) == 2
    assert browser.find_elements("css selector", "img, b") == []


@pytest.fixture
def three_launches(tmp_path):
    """One rank dies in a safe point, two replay a step, and three then take over."""
    line, second = Timeline(TraceWriter(tmp_path / "t.json")), 10**9
    launches = [
        [("safe point", 0), ("step", 0), ("safe point", 1)],
        [("redistribution", 0), ("replay", 0), ("step", 1), ("safe point", 2)],
        [("redistribution", 2), ("step", 2), ("safe point", 3)],
    ]
    for launch, works in enumerate(launches):
        start = (1 + 10 * launch) * second
        times = [(start + n * second, start + (n + 1) * second) for n in range(len(works))]
        if launch == 0:
            times[-1] = times[-1][0], 0
        if launch == 2:
            line.note_resize("-n 3")
        records = [between_calls(*work, *span) for work, span in zip(works, times, strict=True)]
        for member in range(launch + 1):
            line.add(shipment(member, 0, [], now=start - member))  # The new rank comes first.
            line.add(shipment(member, 0, records, now=start + len(works) * second))
        line.end_attempt()
    return tmp_path / "t.json"


def test_safe_points_replays_and_resizes_are_counted_once_over_all_launches(three_launches):
    trace = load(three_launches)
    assert [(o.name, o.times, o.total / 1e6, o.last) for o in overheads(trace)] == [
        ("safe point", 3, 7, 3),
        ("redistribution", 2, 5, 2),
        ("replay", 1, 2, 0),
    ]
    assert [(i.title, i.text, sorted(i.ranks)) for i in incidents(trace)] == [
        ("restarted", "launch 2", [0, 1]),
        ("resized", "launch 3, with -n 3", [0, 1, 2]),
    ]


@pytest.mark.browser
@pytest.mark.slow
def test_the_page_shows_safe_points_replays_and_resizes(browser, three_launches, tmp_path):
    show(browser, three_launches, tmp_path)
    assert "1 restart · 1 resize" in " ".join(find(browser, "#facts").text.split())
    assert find(browser, "#overheads tbody").text.splitlines() == [
        "safe points 3 1 s 35% step 3",
        "redistributions 2 1 s 25% step 2",
        "replayed steps 1 1 s 10% step 0",
    ]
    assert "ranks 0-2 resized launch 3, with -n 3" in find(browser, "#incidents").text
    show(browser, SAMPLE, tmp_path)
    assert not find(browser, "#overheads").is_displayed()


def test_deaths_on_either_side_of_a_recovery_are_told_apart(tmp_path):
    line = Timeline(TraceWriter(tmp_path / "t.json"))
    marks = [Mark("failure", "died", "", 10), Mark("recovery", "recovered", "", 20)]
    for member, mark in enumerate([*marks, Mark("failure", "died", "", 30)]):
        line.add(shipment(member, 0, [collective(member, 1, 2, 1)], now=0, marks=[mark]))
    assert [found.ranks for found in incidents(load(tmp_path / "t.json"))] == [[0], [1], [2]]


def test_names_that_count_the_batches_share_a_row_of_costs(tmp_path):
    names = ["layer 1", "layer 2", *(f"gradients of batch {n}" for n in range(20))]
    calls = [collective(n, n * 1000, n * 1000 + 600, 1, name) for n, name in enumerate(names, 1)]
    Timeline(TraceWriter(tmp_path / "t.json")).add(shipment(0, 0, calls, now=0))
    assert {cost.name: cost.calls for cost in costs(load(tmp_path / "t.json"))} == {
        "all_reduce gradients of batch *": 20,
        "all_reduce layer 1": 1,
        "all_reduce layer 2": 1,
    }


def test_a_trace_that_is_cut_anywhere_gives_a_page_or_a_clear_refusal(tmp_path, capsys):
    whole, trace, codes = SAMPLE.read_bytes(), tmp_path / "t.json", set()
    for length in range(0, len(whole) - 2, 13):
        trace.write_bytes(whole[:length])
        codes.add(code := main(["report", str(trace)]))
        said = capsys.readouterr()
        assert "cut short" in said.out if code == 0 else re.search("cut off|not a trace", said.err)
    assert codes == {0, 2}


def test_a_bom_and_crlf_change_nothing(tmp_path):
    pages = []
    for content in (
        SAMPLE.read_bytes(),
        b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n"),
    ):
        (tmp_path / "t.json").write_bytes(content)
        assert main(["report", str(tmp_path / "t.json")]) == 0
        pages.append((tmp_path / "t.html").read_text())
    assert pages[0] == pages[1]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b'"paradev_trace":1', b'"paradev_trace":2', "version 2.*Upgrade"),
        (b'"paradev_trace"', b'"torch"', "not a trace"),
        (b"{", base64.b64decode("H4sIAP8="), "not a trace"),
        (b'"cat":"waiting"', b'"cat":waiting', "damaged"),
        (b'"dur":500000.000', b'"dur":"long"', "damaged"),
        (b'"dur":500000.000', b'"dur":NaN', "damaged"),
    ],
)
def test_a_foreign_newer_or_damaged_file_is_named_as_such(tmp_path, capsys, old, new, problem):
    (tmp_path / "t.json").write_bytes(SAMPLE.read_bytes().replace(old, new))
    assert main(["report", str(tmp_path / "t.json")]) == 2
    assert re.search(problem, capsys.readouterr().err)
    assert not (tmp_path / "t.html").exists()


def test_the_page_never_replaces_its_trace(tmp_path, capsys):
    trace = tmp_path / "t.html"
    assert main(["report", str(trace)]) == 2
    assert "No such file" in capsys.readouterr().err
    trace.write_bytes(SAMPLE.read_bytes())
    assert main(["report", str(trace)]) == 2
    assert trace.read_bytes() == SAMPLE.read_bytes()
