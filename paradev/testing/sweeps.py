"""Kills each rank at each collective in turn, and checks that the survivors' results hold."""

import inspect
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from paradev.checkpoints import digest
from paradev.collectives import probes
from paradev.launcher.faults import Fault
from paradev.parallel_device import ParallelDevice
from paradev.process import syscalls
from paradev.status import name_ranks
from paradev.testing.trial import RankFiles, TrialResult, Verdict, check_limits, run_trial

_SHOWN_LENGTH = 200


def sweep(
    function: Callable[[ParallelDevice], object], ranks: int, *, timeout: float = 60
) -> list[Fault]:
    """Checks that no kill of a rank changes what `function(device)` returns on the others.

    It runs the function on real ranks: once undisturbed, and then once for each rank and each of
    its collectives, killing that rank there. Every survivor must return the same bits as it did
    undisturbed. Otherwise `AssertionError` lists each kill that changed the outcome. `timeout` is
    for each run. It returns the faults that were tried.

    ```python
    def test_no_kill_changes_the_result():
        sweep(train, ranks=3)
    ```
    """
    __tracebackhide__ = True
    check_limits(ranks, timeout)
    if ranks < 2:
        raise ValueError("a sweep needs 2 ranks or more, so that one survives")
    with open(syscalls.memfd_create("paradev-sweep"), "wb") as parcel:
        parcel.write(pickle.dumps(sys.path) + _pickled(function))
        parcel.flush()

        def run(*faults: Fault) -> TrialResult:
            with tempfile.TemporaryDirectory(prefix="paradev-") as folder:
                source = f"/proc/{os.getpid()}/fd/{parcel.fileno()}"
                program = ["-m", "paradev.testing.sweeps", folder, source]
                return run_trial(program, Path(folder), ranks, faults, timeout)

        clean = run()
        if failures := clean.describe_failures():
            raise AssertionError(f"the run with no fault failed\n\n{failures}\n{clean.output}")
        faults = [
            Fault("kill", rank=rank, collective=number + 1)
            for rank, verdict in clean.verdicts.items()
            for number in range(verdict.collectives)
        ]
        if not faults:
            raise AssertionError("the function made no collective, so there is nothing to sweep")
        problems = [f"{f}: {found}" for f in faults if (found := _compare(run(f), clean))]
    if problems:
        summary = f"{len(problems)} of {len(faults)} kills changed the outcome"
        raise AssertionError("\n\n".join([summary, *problems]))
    return faults


def _pickled(function: object) -> bytes:
    import cloudpickle

    # By value, since ranks may be unable to import the module, as with a test's.
    module = inspect.getmodule(function)
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return bytes(cloudpickle.dumps(function))
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _compare(faulty: TrialResult, clean: TrialResult) -> str:
    if problem := faulty.describe_failures() or faulty.describe_unfired():
        return problem
    changes: dict[str, list[int]] = {}
    for rank, found in faulty.verdicts.items():
        expected = clean.verdicts[rank]
        if found.digest != expected.digest:
            change = f"returned {found.shown} instead of {expected.shown}"
            note = " (the bits differ)" if found.shown == expected.shown else ""
            changes.setdefault(change + note, []).append(rank)
    return "\n".join(f"{name_ranks(ranks)} {change}" for change, ranks in changes.items())


def _run_rank(folder: str, source: str) -> None:
    """The program of each rank of a sweep."""
    files = RankFiles.take(Path(folder))
    with open(source, "rb") as parcel:  # The memory of the process that started this job.
        sys.path[:] = pickle.load(parcel)
        function = pickle.load(parcel)
    collectives = 0

    def count(point: probes.Point, member: int, step: int | None) -> bool:
        nonlocal collectives
        collectives += point is probes.Point.COLLECTIVE
        return False

    probes.observer = probes.observer or count
    with ParallelDevice() as device:
        result = function(device)
    shown = repr(result)[:_SHOWN_LENGTH]
    files.write(Verdict(True, collectives=collectives, digest=digest(result), shown=shown))


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
