"""Lists of hosts, and flags for the launcher. tests/hosts runs jobs with them."""

import argparse
import re
import shlex
import sys
from pathlib import Path

import pytest
from jobs import run_script

from paradev.cli import run
from paradev.cli.main import main
from paradev.launcher import hosts
from paradev.launcher.launcher_flags import take_variables
from paradev.launcher.policy import Policy
from paradev.launcher.spec import Host, LaunchError

MANUAL = (Path(__file__).parents[2] / "docs" / "hosts.md").read_text()


def parse(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    run.configure(parser)
    return parser.parse_args(shlex.split(words))


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb slots=3\n",
        b"a:2\nb:3",
        b"\xef\xbb\xbf# caf\xc3\xa9\r\n\r\n  a\tslots = 2  # first\r\nb : 3\r\n",
        b"# caf\xe9\ra max_slots=2\rb slots=3 max-slots=8\r",
        b"a\nb\na\nb:2\n",
    ],
)
def test_hostfiles_read_alike_however_they_are_written(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert hosts.read_hostfile(tmp_path / "hosts") == [Host("a", 2), Host("b", 3)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b slots=0", "not '0'"),
        ("b:two", "not 'two'"),
        ("b:2 slots=2", "given twice"),
        ("b slot=2", "'slot=2' is not understood"),
        ("b 4", "'4' is not understood"),
        ("b slots=4 max_slots=2", "more than max_slots"),
        ("-oProxyCommand=x", "is no host name"),
        ("b,c", "'b,c' is no host name"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, message):
    (tmp_path / "hosts").write_text(f"# hosts\r\na\r\n{line}\r\n")
    with pytest.raises(LaunchError, match=f"hosts, line 3: .*{message}"):
        hosts.read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("text", "processes", "oversubscribe", "expected"),
    [
        ("a:2, b:2,c:2", 3, False, {"a": 2, "b": 1}),
        ("a,b,c", 2, False, {"a": 1, "b": 1}),
        ("a,b,c", 7, False, {"a": 3, "b": 2, "c": 2}),
        ("a:3,b:1", 6, True, {"a": 4, "b": 2}),
    ],
)
def test_ranks_fill_the_hosts_in_order(text, processes, oversubscribe, expected):
    slots = hosts.with_slots_for(processes, hosts.parse_hosts(text), oversubscribe)
    assert hosts.place(processes, slots) == expected


def test_flags_before_the_script_are_ours_or_the_launchers():
    options = parse(
        "--mca btl self,tcp -n4 -x A --grace=1 --bind-to=core --report-bindings --rare=7 "
        "--restarts 2 -genv B -n train.py --mca x"
    )
    assert (options.ranks, options.grace, options.restarts) == (4, 1, 2)
    assert options.script == ["train.py", "--mca", "x"]
    assert take_variables(options.launcher_flags, {"A": "1"}) == (
        [
            ("--mca", "btl", "self,tcp"),
            ("--bind-to", "core"),
            ("--report-bindings",),
            ("--rare=7",),
        ],
        {"A": "1", "B": "-n"},
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--restart 2 ok.py", "Did you mean --restarts?"),
        ("-spares 1 ok.py", "Did you mean --spares?"),
        ("--grase=3 ok.py", "Did you mean --grace?"),
        ("--host-file h ok.py", "Did you mean --hostfile?"),
        ("--host a ok.py", "use --hosts"),
        ("-np 2 ok.py", "use -n"),
        ("-n 2 --mca btl", "--mca takes a name and a value"),
        ("-n 2 --rare 7 ok.py", "write --rare=7"),
        ("ok.py", "give the number of ranks"),
        ("--hosts a --hostfile ok.py ok.py", "not allowed with"),
        ("--hosts a:2,,b ok.py", "'' is no host name"),
        ("-n 4 --spares 1 --hosts a:2,b:2 ok.py", "5 processes, but the hosts have 4 slots"),
        ("--hostfile none ok.py", "No such file"),
        ("--hostfile ok.py ok.py", "names no host"),
        ("--hostfile /dev/zero ok.py", "larger than 1 MiB"),
        ("-n 1 --host-timeout nan ok.py", "host timeout must be"),
        ("-n 1 --config bad.textproto ok.py", "bad.textproto"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.setattr(
        "paradev.launcher.launch.find_launcher", lambda *_: pytest.fail("it started")
    )
    (tmp_path / "ok.py").touch()
    (tmp_path / "bad.textproto").write_text("operation_timeout_in_ms: {")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["run", *words.split()]))
    assert message in capsys.readouterr().err


@pytest.mark.job
def test_a_job_whose_only_host_is_this_one_stays_off_the_network(tmp_path):
    source = "import os; print(os.environ['OMPI_MCA_btl'], len(os.sched_getaffinity(0)))"
    options = ["--hosts", "localhost:2", "--bind-to", "hwthread:overload-allowed"]
    result = run_script(tmp_path, source, 2, options=options, mpi="openmpi")
    assert result.lines(0) == result.lines(1) == ["self,sm 1"], result


@pytest.mark.parametrize("is_evicted", [False, True])
def test_after_a_lost_host_even_resilient_ranks_have_only_the_grace_period(is_evicted):
    policy = Policy(3, 10, lambda *_: None)
    policy.set_resilient(0, True)
    policy.out_of_reach([2], "c")
    assert policy.advance(0) == []
    if is_evicted:
        policy.recovered(0, [2])
    assert [rank for rank, _ in policy.advance(10)] == ([] if is_evicted else [0, 1])
    assert policy.exit_code(0) == (0 if is_evicted else 1)


def test_the_manuals_commands_and_hostfile_are_accepted(tmp_path):
    commands = re.findall(r"^paradev run (.*)", MANUAL.replace("$SLURM_NTASKS", "8"), re.MULTILINE)
    assert commands
    assert all(parse(command).script[0] == "train.py" for command in commands)
    (tmp_path / "hosts").write_text(re.search(r"```text\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert hosts.total_slots(hosts.read_hostfile(tmp_path / "hosts")) == 14
