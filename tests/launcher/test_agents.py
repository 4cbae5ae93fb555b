"""The heartbeats that a host gets when its own are late, by a clock that the test drives."""

from types import SimpleNamespace

import pytest

from paradev.launcher import agents
from paradev.launcher.helpers.tunnel import BEAT_SECONDS, LATE_SECONDS
from paradev.launcher.spec import JobSpec

TIMEOUT = 5
TICK = BEAT_SECONDS / 4


class Host(agents.Agent):
    """Plays the launcher parent, the tunnel and the owner of an agent that has ranks."""

    def __init__(self, monkeypatch):
        self.now = self.silence = self.resume_at = 0.0
        self.heard, self.at_end, self.fence = [0.0], False, None
        monkeypatch.setattr(agents, "time", SimpleNamespace(monotonic=lambda: self.now))
        super().__init__("a", JobSpec(["-m", "train"], 1, host_timeout=TIMEOUT), None, self)
        self.hostname, self.has_ranks = "a", True

    def _start(self, spec, launcher):
        self.tunnel = self._parent = self

    def send(self, *message):
        self.heard.append(self.now)

    def withhold_beats(self):
        self.resume_at = self.now + LATE_SECONDS
        return True

    def note_loss(self, agent, fence):
        self.fence = fence

    _pass_on_errors = hang_up = dismiss = lambda self: None

    def speak_after(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.check()
            if self.lost_because:
                return
            self.now, self.silence = self.now + TICK, self.silence + TICK
            if self.now % BEAT_SECONDS == TICK and self.now >= self.resume_at:
                self.heard.append(self.now)
        self.silence = 0.0


@pytest.mark.parametrize("gap", [0.25, 0.75, 1, 3])
def test_a_slow_host_is_kept_alive_and_a_silent_one_is_fenced_in_one_timeout(monkeypatch, gap):
    host = Host(monkeypatch)
    while host.now < 3 * TIMEOUT:
        host.speak_after(gap)
        assert host.now - host.heard[-1] <= gap
    fell_silent = host.now
    host.speak_after(2 * TIMEOUT)
    assert host.heard[-1] + TIMEOUT < host.fence < fell_silent + TIMEOUT + 2
