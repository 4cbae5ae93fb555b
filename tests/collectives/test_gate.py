"""The express path is on exactly when no reason is held."""

import threading

import pytest

from paradev.collectives.gate import Gate
from paradev.native import _native


class Rig:
    def __init__(self):
        self.sequence, self.busy_threads = _native.Sequence(), set()
        self.gate = Gate(self.sequence, lambda: threading.get_ident() in self.busy_threads)
        self.gate.review()

    @property
    def is_on(self):
        assert bool(self.sequence.express_thread) == (not self.gate.reasons)
        return self.sequence.express_thread == threading.get_ident()

    def is_on_after_a_call(self):
        self.gate.review()
        return self.is_on


@pytest.fixture
def rig():
    rig = Rig()
    assert rig.is_on
    return rig


def on_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    [result] = results
    return result


def test_the_path_stays_off_until_the_last_reason_is_over(rig):
    rig.gate.count_failure()
    assert not rig.is_on
    rig.gate.set_spectator(lambda call, result: result)
    with rig.gate.barring("not here"):
        assert rig.gate.take_failures() == 1
        assert not rig.is_on_after_a_call()
        assert rig.gate.reasons == ["a spectator", "a bar"]
    assert not rig.is_on_after_a_call()
    rig.gate.set_spectator(None)
    assert rig.is_on_after_a_call()


def test_only_the_owner_lifts_a_reason(rig):
    rig.gate.note_queued()
    assert not on_a_thread(rig.is_on_after_a_call)
    assert not rig.is_on
    assert rig.is_on_after_a_call()


@pytest.mark.parametrize("state", ["barred", "busy", "free"])
def test_a_thread_that_takes_over_is_judged_by_its_own_state(rig, state):
    def take_over():
        rig.gate.bar_thread("not this thread" if state == "barred" else None)
        if state == "busy":
            rig.busy_threads.add(threading.get_ident())
        rig.gate.hand_over()
        return rig.is_on_after_a_call()

    assert on_a_thread(take_over) == (state == "free")
    assert not rig.is_on
