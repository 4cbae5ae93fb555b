"""Readers refuse what is past their limits, and reserve no more than their input needs."""

import os
import threading
import tracemalloc

import numpy as np
import pytest

import paradev
from paradev import InvalidArgumentError, NotFoundError, ServerDef
from paradev.config import files
from paradev.diagnostics.report.loading import load
from paradev.diagnostics.trace_file import TraceError, TraceWriter
from paradev.launcher import faults, hosts
from paradev.launcher.faults import FaultLog
from paradev.launcher.spec import Host, LaunchError

MIB = 2**20


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_hostfile_may_have_long_lines_but_not_endless_hosts(tmp_path):
    path = tmp_path / "hosts"
    path.write_text("a" + " " * 10**6 + "slots = 2\n" + "b\n" * 1000)
    assert hosts.read_hostfile(path) == [Host("a", 2), Host("b", 1000)]
    path.write_text("\n".join(map(str, range(50_001))))
    with pytest.raises(LaunchError, match="more than 50,000 different lines"):
        hosts.read_hostfile(path)


def test_spaces_and_comments_in_a_config_cost_no_memory_and_keep_the_place_of_an_error():
    padding = "# a note\n" * 1000 + " " * MIB

    def load_padded():
        assert files.load(padding + "operation_timeout_in_ms: 500").options.timeout == 0.5

    load_padded()
    assert peak_of(load_padded) < 16 * MIB
    with pytest.raises(InvalidArgumentError, match=f"line 1001, column {MIB + 7}:"):
        files.load(padding + "port: soon")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: "a: 1\n" * 70_000, "100,000 names, values and marks"),
        (lambda: f"job_name: '{'a' * 3 * MIB}'", "1 MiB of names and values"),
        (lambda: b"\x78\x01" * 2 * MIB, "1 MiB for bytes"),
        (lambda: b"\x78\x01" * 30_000, "20,000 jobs and unknown fields"),
        (lambda: ServerDef(cluster={"job": [{}] * 30_000}), "20,000 jobs and unknown fields"),
        (lambda: '{"operationTimeoutInMs": 5}', "looks like JSON"),
    ],
)
def test_a_config_past_a_limit_is_refused(make, words):
    with pytest.raises(InvalidArgumentError, match=words):
        files.load(make())


@pytest.mark.parametrize("name", ["#1.pbtxt", "#", "run:v2.pbtxt", "runs/a:1", "a#b.txt"])
def test_a_missing_config_file_does_not_pass_for_text(name):
    with pytest.raises(NotFoundError, match="there is no file"):
        files.load(name)


def test_readers_take_marks_in_a_path_as_they_are_and_a_tilde_for_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "a::b[1]*?#%41"
    (tmp_path / name).write_text("operation_timeout_in_ms: 500")
    assert files.load(f"~/{name}").options.timeout == 0.5
    (tmp_path / name).write_text("a:2")
    assert hosts.read_hostfile(f"~/{name}") == [Host("a", 2)]
    with pytest.raises(NotFoundError):
        paradev.load_library("~nobody has this name.py")


def test_a_small_export_loads_in_little_memory_from_a_file_or_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with paradev.ParallelDevice() as device:
        saved = paradev.function(np.negative).graph(np.ones(2)).export()
        (tmp_path / "file").write_bytes(saved)
        assert peak_of(lambda: paradev.Graph.load(device, "~/file")) < 2 * MIB
        os.mkfifo(pipe := tmp_path / "pipe")
        writer = threading.Thread(target=pipe.write_bytes, args=[saved], daemon=True)
        writer.start()
        assert paradev.Graph.load(device, pipe)(np.arange(2.0)).tolist() == [0, -1]
        writer.join()


def test_a_trace_with_an_endless_line_is_refused(tmp_path):
    TraceWriter(path := tmp_path / "t.json")
    os.truncate(path, 2**36)
    with pytest.raises(TraceError, match="a line of over 1 MiB"):
        load(path)


def test_as_many_faults_as_are_allowed_fit_one_variable():
    spec = "delay:rank=1023,collective=100000000,seconds=0.125"
    most, _ = faults.resolve([spec] * 1000, 1024)
    assert len(FaultLog(most, print).for_ranks()) < 2**17
    with pytest.raises(ValueError, match="1,000 faults at most"):
        faults.resolve([spec] * 1001, 1024)
