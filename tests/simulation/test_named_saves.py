"""Named saves and a final stop, with ranks dying at each message and each call to the folder."""

import contextlib
import io
from collections import defaultdict

import numpy as np
import pytest

import paradev
from paradev.checkpoints import BackgroundWriter, store
from paradev.collectives.membership.agenda import Agenda
from paradev.recovery.replicas import Replicas
from simulation import launches
from simulation.sweep import Scenario, Violation, one_death, two_deaths
from simulation.test_safe_points import a_resize, all_die
from simulation.world import Kill, current_process

pytestmark = [pytest.mark.simulation, pytest.mark.usefixtures("simulated")]

STEPS, BEST_STEPS = 3, (1, 2)


class Folder:
    """Files in memory, which outlast the launches. Each call of a rank's counts as a message."""

    def __init__(self, job, location, is_watched):
        self._job, self.location, self._is_watched = job, location, is_watched

    @property
    def _files(self):
        if self._is_watched:
            current_process().before_sending()
        return self._job.folders[self.location]

    def subfolder(self, name):
        return Folder(self._job, f"{self.location}/{name}", self._is_watched)

    def sizes(self):
        return {name: len(data) for name, data in self._files.items()}

    def open(self, name, **options):
        if name not in (files := self._files):
            raise FileNotFoundError(name)
        return io.BytesIO(files[name])

    def make(self):
        pass

    @contextlib.contextmanager
    def create(self, name, **options):
        yield (file := io.BytesIO())
        self._put(name, file.getvalue())

    def rename(self, name, new_name):
        self._put(new_name, self.open(name).getvalue())
        self.remove(name)

    def remove(self, name):
        self._files.pop(name, None)
        if "named" in self.location and not name.endswith(("claim", "draft")):
            note_best(self._job, 0)

    def _put(self, name, data):
        self._files[name] = data
        if name.endswith("safetensors"):
            note_best(self._job, int(name.split("-")[1]))


@pytest.fixture(autouse=True)
def _storage(monkeypatch):
    def folder_at(location):
        if isinstance(location, Folder):
            return location
        job = current_process().world.job
        vars(job).setdefault("folders", defaultdict(dict))
        return Folder(job, location, is_watched=True)

    launches.install(monkeypatch)
    monkeypatch.setattr(store, "folder_at", folder_at)
    monkeypatch.setattr(BackgroundWriter, "start", lambda writer, step, save, timeout=None: save())


def note_best(job, steps):
    """Notes what a reader would get, now that the state after `steps` is stored or built on."""
    try:
        loaded = paradev.load_checkpoint(Folder(job, "run", is_watched=False), "best")
        blocks = [block.tolist() for block in loaded.get("u", {}).values()]
        job.events.append(("best", steps, loaded["x"], blocks, set(loaded["n"].values())))
    except paradev.StatusError:
        job.events.append(("best", steps, 0, [], set()))


def scenario(hosts, spares, has_blocks):
    def search(device, process):
        job = process.world.job
        agreed = vars(job).setdefault("agreed", set())
        blocks = {"u": paradev.Blocks(3, lambda key: np.array([key]))} if has_blocks else {}
        options = {"checkpoint": "run", "save_every": 2, "safe_every": 9 if has_blocks else 2}
        state = paradev.State({"x": 0} | blocks, per_rank={"n": 0}, **options)
        for step in device.steps(state, max_retries=20):
            if device.rank == 0:
                note_best(job, step.number)
            with step:
                state.x = state.n = step.number + 1
                for key in state.u if has_blocks else ():
                    state.u[key] = state.u[key] + 10
                # Ranks that survive must remember both calls. Only new ones need them again.
                are_new = job.launches[1:] or (spares and device.member == len(hosts) - 1)
                if device.rank == device.size - 1 and (are_new or state.x not in agreed):
                    if state.x in BEST_STEPS:
                        step.save("best")
                    if state.x == STEPS:
                        step.stop(final=True)
                elif state.x == BEST_STEPS[0]:
                    step.save("best")
            if not process.fate:
                agreed.add(state.committed_steps)
            if step.committed:
                note_best(job, state.x)
                process.note("replayed" if step.is_replay else "committed", state.x)
        process.note("end", state.x)

    return Scenario(search, check, hosts, spares, world_type=launches.Launch)


def check(world):
    job, latest = world.job, 0
    for process in (process for launch in job.launches for process in launch.processes):
        assert process.fate != "hung", f"member {process.member} hung"
        assert not process.error, "a rank crashed"
        assert process.noted("end") in ([], [(STEPS,)]), "the stop was lost"
    for process in job.launches[0].processes[: len(world.hosts) - world.spares]:
        if process.noted("end"):
            assert process.noted("committed") == [(1,), (2,), (3,)], "output does not come once"
    assert job.launches[-1].has_ended, "the job did not finish"
    for _, steps, best, blocks, own in job.events:
        assert best >= min(steps, BEST_STEPS[-1]), "the job went on without its save"
        assert best >= latest, "a save was undone"
        assert blocks in ([], [[key + 10 * best] for key in range(3)]), "the blocks are wrong"
        assert own <= {0, best}, "per_rank values mix steps"
        latest = best
    assert latest == BEST_STEPS[-1]
    last = store.CheckpointStore(Folder(job, "run", is_watched=False)).load_latest()
    assert (last.step, last.notes["final_loops"]) == (STEPS, 1), "the stop is not final"


def the_idle_rank_dies(scenario, member, message, random):
    return [Kill(3, message)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hosts", "spares", "has_blocks", "plan", "stride"),
    [
        pytest.param("aa", 0, False, one_death, 5, id="a rank"),
        pytest.param("aa", 1, False, two_deaths, 11, id="two ranks with a spare"),
        pytest.param("aa", 0, False, all_die, 11, id="all ranks"),
        pytest.param("aa", 0, True, one_death, 11, id="a rank with blocks"),
        pytest.param("aaaa", 0, True, the_idle_rank_dies, 47, id="a rank that has no blocks"),
        pytest.param("aaa", 1, True, two_deaths, 59, id="two ranks with blocks and a spare"),
        pytest.param("aa", 0, True, all_die, 23, id="all ranks with blocks"),
        pytest.param("aa", 0, True, a_resize, 47, id="a rank in a resize"),
    ],
)
def test_a_named_save_holds_when_there_dies(hosts, spares, has_blocks, plan, stride):
    scenario(hosts, spares, has_blocks).sweep(plan, stride)


@pytest.mark.slow
def test_a_save_that_is_forgotten_on_going_back_is_caught(monkeypatch):
    def go_on_from(agenda, *start, go_on_from=Agenda.go_on_from):
        agenda.named_saves = frozenset()
        go_on_from(agenda, *start)

    monkeypatch.setattr(Agenda, "go_on_from", go_on_from)
    with pytest.raises(Violation, match=r"^the job went on without its save"):
        scenario("aa", 0, True).sweep(one_death, 7)


@pytest.mark.slow
def test_a_replay_that_undoes_a_later_save_is_caught(monkeypatch):
    monkeypatch.setattr(Replicas, "_has_better_save", lambda replicas, name: False)
    with pytest.raises(Violation, match=r"^a save was undone"):
        scenario("aa", 0, True).sweep(one_death, 19)
