"""Scripts for the simulated ranks, each with the check of what it must show."""

import contextlib
import itertools

import numpy as np

import paradev
from paradev import Code, StatusError

STEPS = 2


def survivors(world):
    return [process for process in world.processes if process.fate == "finished"]


def lost(world):
    return {process.member for process in world.processes if process.fate != "finished"}


def check_all_alike(world, kind):
    """Ranks that died count too, as far as they got."""
    longest = max((process.noted(kind) for process in world.processes), key=len)
    for process in world.processes:
        own = process.noted(kind)
        assert own == longest[: len(own)], f"ranks differ on {kind}"


def check_only_deaths_cost_ranks(world):
    for process in world.processes:
        assert process.fate in ("finished", "killed"), f"member {process.member} {process.fate}"
    assert world.now < world.timeout, "a rank waited for a deadline"


def _payload(member, call):
    """Too large to ride in an envelope."""
    return np.arange(1500.0) * (member + 1) + 1000 * call


def _reduce(device, process, call):
    members = device.all_gather(device.member, parts=True)
    total = device.all_reduce(_payload(device.member, call))
    process.note("sum", call, np.array_equal(total, sum(_payload(m, call) for m in members)))


def abort_and_reset(device, process):
    if device.member == 1:

        def abort():
            if device.size == len(process.world.hosts) and not process.noted("stopped"):
                device.abort_collectives(Code.DATA_LOSS, "bad shard")

        process.later(process.world.random.uniform(0, 2e-3), abort)
    try:
        for call in itertools.count():
            _reduce(device, process, call)
    except StatusError as error:
        process.note("stopped", error.code, error.message, error.ranks)
    with contextlib.suppress(paradev.UnavailableError):
        device.reset_collectives()
        _reduce(device, process, -1)
    if process.world.faults:
        _shrink_until_it_works(device, process, lambda: _reduce(device, process, -2))


def check_abort(world):
    check_only_deaths_cost_ranks(world)
    for process in world.processes:
        assert all(is_right for _, is_right in process.noted("sum")), "a sum is wrong"
        for code, message, ranks in process.noted("stopped"):
            is_abort = (code, message, ranks) == (Code.DATA_LOSS, "bad shard", (1,))
            is_death = code is Code.UNAVAILABLE and ranks and lost(world).issuperset(ranks)
            assert is_abort or is_death, f"member {process.member} has another status"
    for process in survivors(world):
        assert process.noted("sum")[-1][0] < 0, "the device did not work again"


def _shrink_until_it_works(device, process, work):
    while True:
        process.note("shrink", device.shrink(), device.size)
        try:
            work()
        except StatusError:
            has_worked = False
        else:
            has_worked = True
        if device.agree(has_worked):
            return


def agree_and_shrink(device, process):
    process.note("answer", device.agree(device.member != 1))
    process.note("answer", device.agree(True))
    _shrink_until_it_works(
        device, process, lambda: process.note("members", device.all_gather([device.member]))
    )


def check_agreement(world):
    check_only_deaths_cost_ranks(world)
    check_all_alike(world, "answer")
    check_all_alike(world, "shrink")
    for process in survivors(world):
        (first,), (second,) = process.noted("answer")
        assert second, "everyone said yes, and the answer is no"
        assert not first or 1 in lost(world), "a survivor said no, and the answer is yes"
        dropped = [member for members, _ in process.noted("shrink") for member in members]
        assert lost(world).issuperset(dropped), "a living rank was dropped"


def _advance(x, number, total):
    return 3 * x + total + number


def _part(x, shard):
    return x * (shard + 1) % 7


def train(device, process):
    is_spare = device.member >= len(process.world.hosts) - process.world.spares
    if is_spare:
        process.work(process.world.random.choice([0, 0, 0.003, 0.1]))
        for _ in range(4):
            device.agree(True)  # with itself, as a device of one
    start = np.arange(3) + 100 * is_spare
    state = paradev.State({"x": start, "attempts": ()}, save_every=1 if process.world.spares else 9)
    for attempt, step in enumerate(device.steps(state, STEPS, max_retries=20)):
        with step:
            # No two attempts leave the same mark, so the state shows which of them committed.
            mark = device.all_gather((device.member, attempt), parts=True)
            state.attempts += (tuple(mark),)
            total = step.sum(lambda shard: _part(state.x, shard), range(4))
            state.x = _advance(state.x, step.number, total)
        if step.committed:
            process.note("commit", step.number, state.x.tolist(), state.attempts)
    process.note("end", state.committed_steps, state.x.tolist(), state.attempts, device.size)


def train_after_a_barrier(device, process):
    """A death may send some ranks to shrink while the others are in the loop already."""
    try:
        device.barrier()
    except StatusError:
        device.shrink()
    train(device, process)


def check_history(world):
    """What holds whatever fails: there is one history, and it is that of a clean run."""
    expected = [np.arange(3)]
    for number in range(STEPS):
        x = expected[-1]
        expected.append(_advance(x, number, sum(_part(x, shard) for shard in range(4))))
    history = {}
    for process in world.processes:
        assert process.fate != "hung", f"member {process.member} hung"
        assert isinstance(process.error, StatusError | None), f"member {process.member} crashed"
        commits = process.noted("commit")
        for number, x, attempts in commits:
            assert x == expected[number + 1].tolist(), f"step {number} has the wrong state"
            assert history.setdefault(number, attempts) == attempts, f"step {number} forked"
        numbers = [number for number, *_ in commits]
        assert all(b == a + 1 for a, b in itertools.pairwise(numbers)), "a step is lost or twice"
        for count, x, attempts, _ in process.noted("end"):
            assert (count, x) == (STEPS, expected[-1].tolist()), "the end has the wrong state"
            assert history.setdefault(STEPS - 1, attempts) == attempts, "the end forked"


def check_steps(world):
    check_history(world)
    check_only_deaths_cost_ranks(world)
    for process in survivors(world):
        assert len(process.noted("commit")) == STEPS, "a survivor missed a commit"


def check_admission(world):
    check_history(world)
    size = len(world.hosts) - world.spares
    members, spares = world.processes[:size], world.processes[size:]
    if all(member.fate == "killed" for member in members):
        for spare in spares:
            assert isinstance(spare.error, paradev.DataLossError | None), "the wrong error"
        return
    check_only_deaths_cost_ranks(world)
    for member in members:
        assert member.fate == "killed" or member.noted("end"), "a member did not finish"
    # A death in the first step leaves time to fill the place.
    if len(lost(world)) == 1 and not any(m.noted("commit") for m in members if m.fate == "killed"):
        sizes = {end[-1] for process in world.processes for end in process.noted("end")}
        assert sizes == {size}, "no spare took the place"


def check_eviction(world):
    """One rank fell silent. The others finish, with it or without."""
    check_history(world)
    silent = world.processes[world.faults[0].member] if world.faults else None
    for process in world.processes:
        is_spare = process.member >= len(world.hosts) - world.spares
        has_finished = process.noted("end") or (is_spare and process.fate == "finished")
        assert process is silent or has_finished, f"member {process.member} did not finish"
    if silent and len(set(world.hosts)) == 1:
        assert silent.fate in ("finished", "evicted"), "the silent rank was not killed"
    elif silent and silent.fate != "finished":
        assert isinstance(silent.error, paradev.AbortedError), "the silent rank was not told"


def check_partition(world):
    check_history(world)
    for fault in world.faults:
        if 2 * len(fault.side) < len(world.hosts) and fault.seconds == float("inf"):
            majority = [p for p in world.processes if p.member not in fault.side]
            assert all(process.noted("end") for process in majority), "the majority stopped"
