"""What an elastic job makes of its hostfile, with a clock and agents that the test drives."""

import os
import signal
from types import SimpleNamespace

import pytest

from paradev.cli.main import main
from paradev.launcher import hosts, roster
from paradev.launcher.agents import Agents
from paradev.launcher.handover import Holding, moves
from paradev.launcher.policy import Policy
from paradev.launcher.spec import JobSpec


class Cluster(Agents):
    """A job on a and b. An agent answers at once, unless its host is down or slow."""

    def __init__(self, path, monkeypatch):
        self.path, self.now, self.said = path, 100.0, []
        self.down, self.slow = set(), set()
        self.relay = SimpleNamespace(notice=self.said.append)
        self.present, self.lost, self.progress = {}, {}, {}
        monkeypatch.setattr(roster, "time", SimpleNamespace(monotonic=lambda: self.now))
        path.write_text("a:2\nb:1\n")
        asked = JobSpec(["-m", "train"], 3, elastic=str(path))
        first = roster.fit(asked, hosts.read_hostfile(asked.elastic))
        self.roster = roster.Roster(first, lambda listed: roster.fit(asked, listed), self)
        self.launch()
        self.wait(1)

    def start(self, name, spec):
        facts = {"has_answered": False, "has_files": False, "has_run_ranks": False}
        return self.present.setdefault(name, SimpleNamespace(hostname=name, **facts))

    def retire(self, name):
        del self.present[name]

    def launch(self):
        self.running = roster.placement(self.roster.lineup())
        for name in self.running:
            agent = self.start(name, None)
            agent.has_files = agent.has_run_ranks = True
        self.roster.note_launch()

    def wait(self, seconds, text=None):
        """Gives the placement that the job wants, so long after its file got that text."""
        if text is not None:
            self.path.with_suffix(".new").write_bytes(text.encode())
            os.replace(self.path.with_suffix(".new"), self.path)
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            for name, agent in list(self.present.items()):
                if name in self.down:
                    self.lost[name] = "it is down"
                    del self.present[name]
                elif name not in self.slow:
                    agent.has_answered = True
                    self.lost.pop(name, None)
            self.roster.look()
            self.roster.release(self.running)
        return roster.placement(self.roster.lineup())


FIRST = {"a": 2, "b": 1}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return Cluster(tmp_path / "hosts", monkeypatch)


def test_a_file_counts_once_it_has_rested_for_two_seconds(cluster):
    for text in "a:2\n", "", "a:1\nc", "a:1\nc:4\n# soon":
        assert cluster.wait(2, text) == FIRST
    assert cluster.wait(3, "\ufeffa slots=1\r\nc:4\r\n") == {"a": 1, "c": 4}
    assert cluster.said == []


def test_a_file_that_is_saved_again_and_again_with_one_text_has_rested(cluster):
    assert [cluster.wait(1, "a:3") for _ in range(3)] == [FIRST, FIRST, {"a": 3}]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("a\nb slots=many"), "line 2: slots must be"),
        (lambda path: path.write_text("# nothing\n"), "names no host"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
        (lambda path: path.write_text("a\nc\nd"), "cannot start on d: it is down"),
        (lambda path: path.write_text("a"), "needs 2 ranks, and would get 1"),
    ],
)
def test_a_bad_file_is_reported_once_and_changes_nothing(cluster, spoil, cause):
    cluster.down, cluster.roster.min_ranks = {"d"}, 2
    spoil(cluster.path)
    assert cluster.wait(40) == FIRST
    [report] = cluster.said
    assert cause in report
    assert cluster.present.keys() == FIRST.keys()
    assert cluster.wait(3, "c:2") == {"c": 2}


def test_a_host_that_was_listed_before_it_had_booted_is_used_later(cluster):
    cluster.down = {"c"}
    assert cluster.wait(5, "a:2\nb\nc") == FIRST
    cluster.down = set()
    assert cluster.wait(11) == {**FIRST, "c": 1}


def test_a_lost_host_holds_up_no_other_and_is_tried_when_the_file_is_saved(cluster):
    cluster.down = {"b"}
    assert cluster.wait(1) == {"a": 2}
    cluster.down, cluster.slow = set(), {"b"}
    assert cluster.wait(3, "a:2\nb\nc") == {"a": 2, "c": 1}
    cluster.down, cluster.slow = {"b"}, set()
    cluster.wait(1)
    assert cluster.said == ["b is still listed, but stays left out: it is down"]
    cluster.down = set()
    assert cluster.wait(30) == {"a": 2, "c": 1}
    os.utime(cluster.path, (0, 0))
    assert cluster.wait(3) == {**FIRST, "c": 1}


def test_replaced_hosts_stay_until_a_new_step_has_committed_on_the_others(cluster):
    cluster.progress["loop"] = 7
    assert cluster.wait(3, "c\nd") == {"c": 1, "d": 1}
    cluster.launch()
    cluster.wait(30)
    assert sorted(cluster.present) == ["a", "b", "c", "d"]
    cluster.progress["loop"] = 8
    cluster.wait(1)
    assert sorted(cluster.present) == ["c", "d"]
    assert cluster.said == ["left the host a", "left the host b"]


@pytest.mark.parametrize("is_launched", [False, True])
def test_the_job_goes_back_if_all_its_new_hosts_are_lost_before_a_step(cluster, is_launched):
    assert cluster.wait(3, "c") == {"c": 1}
    if is_launched:
        cluster.launch()
    cluster.down = {"c"}
    assert cluster.wait(1) == FIRST


@pytest.mark.parametrize(
    ("listed", "most", "spares", "expected"),
    [
        ("a:2,b:3", None, 1, (4, 1)),
        ("a:1", None, 2, (1, 0)),
        ("a:2,b:3", 3, 1, (3, 1)),
        ("a:2", 3, 1, (2, 0)),
        ("a,b", 6, 1, (6, 1)),
    ],
)
def test_n_is_the_limit_and_spares_go_first(listed, most, spares, expected):
    asked = JobSpec(["-m", "train"], 1, spares=spares, elastic="hosts", most_ranks=most)
    spec = roster.fit(asked, hosts.parse_hosts(listed))
    assert (spec.ranks, spec.spares) == expected


def test_elastic_needs_a_hostfile(capsys):
    assert main(["run", "--elastic", "--hosts", "localhost", "-m", "train"]) == 2
    assert "--hostfile FILE" in capsys.readouterr().err


def test_a_handover_spreads_files_and_replaces_its_own_earlier_copies():
    holdings = [
        Holding("new", {}),
        Holding("staying", {"w": 5, "z~old": 1}),
        Holding("old", {"x": 8, "y": 2, "z": 3}),
    ]
    assert [(move.giver, move.taker, move.new_name) for move in moves(holdings, ["old"])] == [
        (2, 0, "x~old"),
        (2, 1, "y~old"),
        (2, 1, "z~old"),
    ]


@pytest.mark.parametrize("will_relaunch", [False, True])
def test_after_a_lost_host_a_restart_waits_for_no_grace_period(will_relaunch):
    policy = Policy(2, 15, lambda *_: None)
    policy.out_of_reach([1], "b", will_relaunch)
    assert policy.advance(0) == [(0, signal.SIGKILL)] * will_relaunch
