"""Safe points, with a rank, a host or all ranks dying at each message and at each write."""

import functools
import os

import numpy as np
import pytest

import paradev
from paradev.collectives.membership.agenda import Agenda
from paradev.recovery import safe_points
from paradev.recovery.safe_points import pieces, protocol
from paradev.recovery.safe_points.shelf import Shelf
from simulation import launches
from simulation.launches import KillAll, Launch, LoseHost, Resize
from simulation.sweep import Scenario, Violation, one_death
from simulation.world import Kill, current_process

pytestmark = [pytest.mark.simulation, pytest.mark.usefixtures("simulated")]

STEPS, EVERY, KEYS = 3, 2, 4


@pytest.fixture(autouse=True)
def _vaults(monkeypatch):
    launches.install(monkeypatch)


def first_block(key):
    return np.arange(key + 1)


def next_block(key, block, x):
    """Block 1 never changes, and the others grow."""
    return block if key == 1 else np.append(3 * block + x, key)


@functools.cache
def expected(steps):
    blocks, x = {key: first_block(key) for key in range(KEYS)}, 1
    for _ in range(steps):
        blocks = {key: next_block(key, block, x) for key, block in blocks.items()}
        x = sum(int(block.sum()) for block in blocks.values())
    return {key: block.tolist() for key, block in blocks.items()}, x


def solve(device, process):
    blocks, job = paradev.Blocks(KEYS, first_block), process.world.job
    state = paradev.State({"u": blocks, "x": 1}, per_rank={"seen": []}, safe_every=EVERY)

    def values():
        own = {key: block.tolist() for key, block in state.u.items()}
        return state.committed_steps, own, state.x, list(state.seen)

    for step in device.steps(state, STEPS, max_retries=20):
        occasion = len(job.launches), step._context.group.ledger.epoch
        job.events.append(("begun", step.number))
        with step:
            for key in state.u:
                state.u[key] = next_block(key, state.u[key], state.x)
            state.x = int(step.sum(lambda key: state.u[key].sum(), state.u))
            state.seen.append(step.number)
        if step.committed:
            job.events.append(("committed", step.number, step.is_replay, occasion))
            process.note("values", *values())
    process.note("values", *values())
    process.note("end", device.size)


def check(world):
    job, last = world.job, world.job.launches[-1]
    may_lose_data = _check_order(job)
    for launch in job.launches:
        for process in launch.processes:
            assert process.fate != "hung", f"member {process.member} hung"
            _check_values(process)
            if isinstance(process.error, paradev.DataLossError):
                assert may_lose_data, "data was lost though only one copy was"
                assert "these blocks of state.u is gone: " in str(process.error)
            elif process.error:
                assert "the rest are no majority" in str(process.error), "a rank crashed"
    assert last.has_ended or may_lose_data, "the job did not finish"
    ranks = [process for process in last.processes if process.noted("end")]
    if ranks and len(ranks) == ranks[0].noted("end")[0][0]:
        keys = [key for process in ranks for key in process.noted("values")[-1][1]]
        assert sorted(keys) == list(range(KEYS)), "the blocks have a hole"
    if all(process.fate == "finished" for process in last.processes):
        files = sum(len(world.held.get(host, ())) for host in set(last.hosts))
        assert files <= len(ranks), "outdated files are still held"


def _check_values(process):
    for steps, blocks, x, seen in process.noted("values"):
        all_blocks, right_x = expected(steps)
        assert (x, blocks) == (right_x, {k: all_blocks[k] for k in blocks}), "the state is wrong"
        assert seen == list(range(steps - len(seen), steps)), "per_rank values mix steps"


def _check_order(job):
    """Checks the steps of all launches. Says if a host was lost before the copies were restored."""
    first_commits, is_exposed, is_doomed = {}, False, False
    for kind, *facts in job.events:
        if kind == "host lost":
            is_doomed |= is_exposed
            is_exposed, begun_since = True, set()
        elif kind == "begun":
            safe_step = max(first_commits, default=0) // EVERY * EVERY
            assert facts[0] >= safe_step, "a safe point that counted was lost"
            if is_exposed:
                begun_since.add(facts[0])
        else:
            number, is_replay, occasion = facts
            is_first = first_commits.setdefault(number, occasion) == occasion
            assert is_replay or is_first, "a replay was not called one"
            is_exposed = is_exposed and number not in begun_since
    return is_doomed


def scenario(hosts, spares=0, earlier=None):
    launch = functools.partial(Launch, earlier=earlier)
    return Scenario(solve, check, hosts, spares, world_type=launch)


def all_die(scenario, member, message, random):
    return [KillAll(member, message)]


def a_host_dies(scenario, member, message, random):
    return [LoseHost(member, message, ends_the_launch=random.random() < 0.5)]


def a_resize(scenario, member, message, random):
    """A rank may die on the way to the pause."""
    other = random.randrange(len(scenario.hosts))
    return [Resize(member, message), Kill(other, message + random.randrange(60))]


def after_a_death(fault, first=3, at=44, **options):
    """Strikes during the redistribution that a death calls for, or after it."""

    def plan(scenario, member, message, random):
        return [Kill(first, at), fault(member, message, after_a_death=True, **options)]

    return plan


ALL_KILLED = "aab", [KillAll(0, 82)]
HOST_LOST = "abcd", [LoseHost(0, 82, ends_the_launch=True)]


@pytest.mark.parametrize(
    ("hosts", "spares", "earlier", "plan", "stride"),
    [
        pytest.param("aaa", 0, None, one_death, 5, id="a rank"),
        pytest.param("abc", 0, None, one_death, 17, id="a host's only rank"),
        pytest.param("aaa", 1, None, one_death, 9, id="a rank with a spare"),
        pytest.param("aa", 0, None, all_die, 3, id="all ranks"),
        pytest.param("aab", 0, None, a_host_dies, 11, id="a host"),
        pytest.param("ab", 0, None, a_resize, 9, id="a rank in a resize"),
        pytest.param("aabb", 0, None, after_a_death(Kill), 37, id="a rank in a redistribution"),
        pytest.param(
            *("aabb", 0, None, after_a_death(LoseHost, ends_the_launch=True), 43),
            id="a host in a redistribution",
        ),
        pytest.param("abb", 0, ALL_KILLED, one_death, 19, id="a rank in a restart"),
        pytest.param("ab", 0, ALL_KILLED, a_host_dies, 11, id="a host in a restart"),
        pytest.param("bcd", 0, HOST_LOST, a_host_dies, 23, id="a second host"),
    ],
)
def test_no_step_and_no_block_is_lost_when_there_dies(hosts, spares, earlier, plan, stride):
    scenario(hosts, spares, earlier).sweep(plan, stride)


def test_the_earlier_launches_end_between_two_safe_points():
    for hosts, earlier in ("ab", ALL_KILLED), ("bcd", HOST_LOST):
        first, second = scenario(hosts, earlier=earlier).verify(0).job.launches
        assert first.processes[0].noted("values")
        assert not first.has_ended
        assert second.processes[0].noted("values")[0][0] == 3


def test_pieces_that_take_many_batches_reach_their_partner_and_a_new_host(monkeypatch):
    monkeypatch.setattr(pieces, "_BATCH_BYTES", 100)
    clean = scenario("aab").verify(0).processes[0].sent
    earlier = "aab", [LoseHost(0, clean * 4 // 5, ends_the_launch=True)]
    _, second = scenario("cbd", earlier=earlier).verify(0).job.launches
    assert second.processes[0].noted("values")[0][0] == STEPS


def test_the_only_two_holders_of_a_block_dying_together_is_data_loss():
    faults = [LoseHost(0, 82, False), LoseHost(1, 0, True, after_a_death=True)]
    last = scenario("abcd").verify(0, faults).job.launches[-1]
    for process in last.processes:
        assert "these blocks of state.u is gone: 0. No checkpoint" in str(process.error)


def test_a_safe_point_that_overwrites_the_last_is_caught(monkeypatch):
    clear = protocol.Slots.clear
    monkeypatch.setattr(protocol.Slots, "clear", lambda slots, last: clear(slots, None))
    monkeypatch.setattr(safe_points, "fingerprint", lambda block: object())
    with pytest.raises(Violation, match=r"^data was lost though only one copy was"):
        scenario("aa").sweep(all_die, 3)


def test_second_copies_on_the_same_host_are_caught(monkeypatch):
    monkeypatch.setattr(protocol, "partners", lambda hosts: {0: 1, 1: 0, 2: 0})
    with pytest.raises(Violation, match=r"^data was lost though only one copy was"):
        scenario("aab").sweep(a_host_dies, 11)


def test_second_copies_that_are_not_restored_are_caught(monkeypatch):
    def go_on_from(agenda, step, safe_point):
        agenda.safe_point, agenda.safe_step = safe_point, step

    def host_b_dies(scenario, member, message, random):
        return [LoseHost(0, message, ends_the_launch=True)]

    monkeypatch.setattr(Agenda, "go_on_from", go_on_from)
    with pytest.raises(Violation, match=r"^data was lost though only one copy was"):
        scenario("bcd", earlier=HOST_LOST).sweep(host_b_dies, 5)


def test_a_changed_block_that_is_not_copied_again_is_caught(monkeypatch):
    monkeypatch.setattr(safe_points, "fingerprint", lambda block: "")
    with pytest.raises(Violation, match=r"^the state is wrong"):
        scenario("aa").sweep(one_death, 5)


def safe_steps(monkeypatch, hosts, spares, count, deaths=()):
    """Gives the steps of a job's automatic safe points. A write takes 1 ms, and a step 10 ms.

    A write to new memory takes 100 ms. `deaths` are pairs of a member and a step.
    """
    taken, write, note = set(), Shelf._write, Agenda.note_safe_point

    def slow_write(shelf, data, start):
        is_new = start + len(data) > os.fstat(shelf._file).st_size
        current_process().pause(*[0.1 if is_new else 0.001] * 2)
        write(shelf, data, start)

    def script(device, process):
        state = paradev.State({"x": np.zeros(999)}, safe_every="auto")
        for step in device.steps(state, count):
            with step:
                if (process.member, step.number) in deaths:
                    process.die("killed")
                process.pause(0.01, 0.01)
        process.note("end")

    monkeypatch.setattr(Shelf, "_write", slow_write)
    monkeypatch.setattr(Agenda, "note_safe_point", lambda a, *b: taken.add(a.step) or note(a, *b))
    Scenario(script, None, hosts, spares, world_type=Launch).run(0)
    return sorted(taken)


def test_the_first_use_of_memory_does_not_put_off_automatic_safe_points(monkeypatch):
    steps = safe_steps(monkeypatch, "a", 0, 60)
    assert max(np.diff(steps)) <= 20, steps
    assert min(np.diff(steps[2:-1])) >= 4, steps  # Each costs three writes or more.


def test_spares_that_have_replaced_every_rank_take_automatic_safe_points(monkeypatch):
    monkeypatch.setattr(protocol, "is_due", lambda cost, waited, last_step: waited > 0.2)
    steps = safe_steps(monkeypatch, "aaaa", 2, 60, deaths=[(0, 1), (1, 2)])
    assert len([step for step in steps if 3 < step < 60]) >= 2, steps
