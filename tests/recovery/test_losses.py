"""Steps that lose ranks, and the spares that replace them."""

import re
from pathlib import Path

import pytest
from jobs import MPI, start_program
from recovery.training import both_transports, expected_draws, reports, train

pytestmark = [
    pytest.mark.job,
    pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill"),
]

EXAMPLE = Path(__file__).parents[2] / "mpirun_examples" / "survive_failures.py"

# Runs in a newcomer when it is about to verify the state that it was sent.
ON_ARRIVAL = """
    from paradev.recovery import replicas
    if device.member == {member}:
        real_digest = replicas.digest
        def digest(value):
            replicas.digest = real_digest
            {action}
            return real_digest(value)
        replicas.digest = digest
"""


@pytest.mark.slow
def test_the_example_ends_with_one_hash(tmp_path):
    def final_hash(ranks, *faults):
        with start_program(tmp_path, [EXAMPLE, "--steps=100"], ranks, options=faults) as job:
            result = job.finish()
        assert result.code == 0, result
        assert result.stdout.count("did not commit") == len(faults), result
        [found] = re.findall(r"weights: (\w+)", result.stdout)
        return found

    faults = "--fault=kill:rank=0,step=40", "--fault=kill:rank=2,step=90"
    assert final_hash(1) == final_hash(4, *faults)


@both_transports
def test_each_step_commits_once_from_five_ranks_down_to_two(tmp_path, transport):
    # The first loss makes two recoveries, one of them on the part.
    faults = "exit:rank=3,step=2", "kill:rank=0,step=5", "crash:rank=1,recovery=3"
    result = train(
        tmp_path,
        5,
        *(f"--fault={fault}" for fault in faults),
        device={"transport": transport},
        before="part = device.split(device.rank % 2)",
        inside="""
            device.send(step.number, (device.rank + 1) % device.size)
            assert part.all_reduce(1) == part.size
            assert device.recv((device.rank - 1) % device.size) == step.number
        """,
    )
    for member, report in reports(result, [2, 4]).items():
        assert report["numbers"] == list(range(8))
        assert report["sizes"] == [5, 5, 4, 4, 4, 2, 2, 2]
        assert report["draws"] == expected_draws(member, 8)


@pytest.mark.slow
def test_ops_in_flight_are_discarded_with_their_step(tmp_path):
    result = train(
        tmp_path,
        3,
        "--fault=kill:rank=1,step=3",
        device={"is_async": True},
        before="part = device.split(0)",
        inside="""
            unseen = part.all_reduce(part.tensor(1.0))
            unjoined = device.start_execute("all_reduce", device.tensor(1.0))
        """,
    )
    reports(result, [0, 2])


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "fault"), [("mpi", "hang"), ("auto", "freeze")])
def test_a_stuck_rank_is_evicted_and_its_step_tried_again(tmp_path, transport, fault):
    result = train(
        tmp_path,
        3,
        f"--fault={fault}:rank=0,step=3",
        device={"transport": transport},
        inside="device.barrier(timeout=2 if step.number == 3 and device.size == 3 else None)",
    )
    assert reports(result, [1, 2])[1]["sizes"] == [3, 3, 3, 2, 2, 2, 2, 2]


@pytest.mark.slow
def test_too_few_ranks_save_and_stop_and_another_count_resumes(tmp_path):
    state = {"checkpoint": "run"}
    result = train(tmp_path, 3, "--fault=kill:rank=0,step=5", state=state, steps={"min_ranks": 3})
    assert result.code == 1, result
    assert "after 5 steps only 2 of the ranks are left, and min_ranks is 3" in result.stderr

    resumed = reports(train(tmp_path, 4, state=state), [0, 1, 2, 3])
    assert resumed[0]["numbers"] == [5, 6, 7]
    for member, count in enumerate([3, 8, 8, 3]):  # The checkpoint has nothing for 0 and 3.
        assert resumed[member]["draws"] == expected_draws(member, count)


@pytest.mark.slow
def test_retries_are_bounded_for_each_step(tmp_path):
    inside = """
        die_if((step.number, device.member, device.size) in [(1, 3, 4), (4, 2, 3), (4, 1, 2)])
    """
    result = train(tmp_path, 4, steps={"max_retries": 1}, inside=inside)
    assert result.code == 1, result
    message = "step 4 failed, with max_retries=1 used up. The last cause: the loss of rank 1"
    assert f"UnavailableError: {message}" in result.stderr


@pytest.mark.slow
def test_an_exception_between_steps_fails_the_job(tmp_path):
    result = train(tmp_path, 3, after="assert (device.rank, step.number) != (1, 2), 'bad log'")
    assert result.code == 1, result
    assert "report" not in result.stdout
    assert re.search(r"AbortedError: step 3: rank 1 .* bad log", result.stderr), result


@both_transports
def test_spares_join_between_steps_until_they_run_out(tmp_path, transport):
    result = train(
        tmp_path,
        2,
        "--spares=2",
        *(f"--fault=kill:rank={rank},step={step}" for rank, step in [(0, 2), (1, 4), (2, 6)]),
        device={"transport": transport},
        state={"checkpoint": "run", "save_every": 2},
        # A spare counts as a device of one. The first is slow, and must still be first to join.
        before="options['steps']['count'] = 4 * device.size; "
        "__import__('time').sleep(device.member == 2)",
        after="device.barrier()",
    )
    report = reports(result, [3])[3]
    assert (report["numbers"], report["sizes"]) == ([4, 5, 6, 7], [2, 2, 1, 1])
    assert report["draws"] == expected_draws(3, 4)


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 8], ids=["the last save", "a periodic save"])
def test_a_spare_can_join_during_a_save(tmp_path, count):
    result = train(
        tmp_path,
        2,
        "--spares=1",
        count=count,
        state={"checkpoint": "run", "save_every": 3},
        after="die_if(device.member == 0 and step.number == 2)",
    )
    reports(result, [1] if count == 3 else [1, 2], count)
    assert list(tmp_path.glob("run/step-0000000003-*"))


@pytest.mark.slow
def test_a_late_spare_joins_after_the_code_that_follows_a_step(tmp_path):
    result = train(
        tmp_path,
        2,
        "--spares=1",
        "--fault=kill:rank=0,step=1",
        count=None,
        before="""
            paradev.recovery.loop._SPARE_SECONDS = 0
            while device.member == 2 and not os.path.exists("alone"):
                time.sleep(0.01)
        """,
        inside="device.member == 2 and step.stop()",
        after="device.barrier(); device.size == 1 and open('alone', 'w').close(); time.sleep(0.01)",
    )
    count = int(re.search(r'\[2\] report .*"numbers": \[(\d+)\]', result.stdout)[1]) + 1
    assert reports(result, [1, 2], count)[1]["sizes"] == [2, *[1] * (count - 2), 2]


@pytest.mark.slow
def test_spares_that_die_or_are_not_needed_do_no_harm(tmp_path):
    before = ON_ARRIVAL.format(member=3, action="die_if(True)") + "    die_if(device.member == 2)"
    result = train(tmp_path, 2, "--spares=4", "--fault=kill:rank=1,step=3", before=before)
    [joined] = {"4", "5"} & set(re.findall(r"\[(\d)\] report", result.stdout))
    assert reports(result, [0, int(joined)])[0]["sizes"] == [2] * 8


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [None, "run"])
def test_a_newcomers_own_weights_never_become_the_jobs(tmp_path, checkpoint):
    kill_the_holder = (
        "from paradev.process import syscalls; "
        "holder = syscalls.pidfd_open(int(open('pid').read())); "
        "syscalls.pidfd_send_signal(holder, signal.SIGKILL); "
        "__import__('select').select([holder], [], [])"
    )
    result = train(
        tmp_path,
        2,
        "--spares=1",
        "--fault=kill:rank=1,step=5",
        state={"checkpoint": checkpoint, "save_every": 2},
        before=ON_ARRIVAL.format(member=2, action=f"{kill_the_holder}; time.sleep(0.2)"),
        inside="device.member == 0 and print(os.getpid(), file=open('pid', 'w'), flush=True)",
    )
    if checkpoint:  # The save of step 4 may not have finished.
        assert reports(result, [2])[2]["numbers"][0] in (2, 4)
    else:
        assert result.code != 0, result
        assert "DataLossError: every rank that held the state was lost" in result.stderr, result
        assert "report" not in result.stdout


@pytest.mark.slow
def test_the_last_rank_goes_on_however_soon_it_learns_that_its_eviction_has_worked(tmp_path):
    # The progress thread can see the death just before the agreement kills the peer once more.
    before = """
        from paradev.transport.hub import Hub

        def kill_twice(hub, peer, kill=Hub.kill):
            kill(hub, peer)
            while peer not in hub.dead:
                hub.poll()
            return kill(hub, peer)

        Hub.kill = kill_twice
    """
    inside = "step.number == 3 and device._group.set_timeout(2)"
    result = train(tmp_path, 2, "--fault=freeze:rank=0,step=3", before=before, inside=inside)
    assert reports(result, [1])[1]["sizes"] == [2, 2, 2, 1, 1, 1, 1, 1]
