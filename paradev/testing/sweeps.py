"""Kills each rank at each collective in turn, and checks that the survivors' results hold."""

import inspect
import itertools
import os
import pickle
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from paradev.checkpoints import digest
from paradev.collectives import probes
from paradev.launcher.faults import Fault
from paradev.parallel_device import ParallelDevice
from paradev.process import syscalls
from paradev.status import name_ranks
from paradev.testing.trial import RankFiles, Terms, TrialResult, Verdict, run_trial

_SHOWN_LENGTH = 200
_FIRST_MOMENTS = ("collective", "pair", "safe_point", "redistribution")

_Results = dict[tuple[Fault, ...], TrialResult]


def sweep(
    function: Callable[[ParallelDevice], object], ranks: int, *, timeout: float = 60
) -> list[Fault]:
    """Checks that no kill of a rank changes what `function(device)` returns on the others.

    It runs the function on real ranks: once undisturbed, and then once for each rank and each of
    its collectives, killing that rank there. Sends, receives, safe points and redistributions get
    two runs each, for their start and their middle. With three ranks or more, a second rank is also
    killed while blocks are dealt again after a first.

    Every survivor must return the same bits as it did undisturbed. Otherwise `AssertionError` lists
    each kill that changed the outcome. `timeout` is for each run. It returns the faults that were
    tried.

    ```python
    def test_no_kill_changes_the_result():
        sweep(train, ranks=3)
    ```
    """
    __tracebackhide__ = True
    Terms(ranks, timeout=timeout).check()
    if ranks < 2:
        raise ValueError("a sweep needs 2 ranks or more, so that one survives")
    with open(syscalls.memfd_create("paradev-sweep"), "wb") as parcel:
        parcel.write(pickle.dumps(sys.path) + _pickled(function))
        parcel.flush()

        def run(*faults: Fault) -> TrialResult:
            with tempfile.TemporaryDirectory(prefix="paradev-") as folder:
                source = f"/proc/{os.getpid()}/fd/{parcel.fileno()}"
                program = ["-m", "paradev.testing.sweeps", folder, source]
                return run_trial(program, Path(folder), Terms(ranks, faults, timeout))

        clean = run()
        if failures := clean.describe_failures():
            raise AssertionError(f"the run with no fault failed\n\n{failures}\n{clean.output}")
        if not (faults := _kills(clean, _FIRST_MOMENTS)):
            raise AssertionError(
                "the function made no collective or pair call, so there is nothing to sweep"
            )
        results: _Results = {(fault,): run(fault) for fault in faults}
        if first := _kill_with_most_dealing(results):
            seconds = _kills(results[first], ["redistribution"])
            results |= {(*first, second): run(*first, second) for second in seconds}
    problems = [
        f"{' and '.join(map(str, kills))}: {found}"
        for kills, result in results.items()
        if (found := _compare(result, clean))
    ]
    if problems:
        summary = f"{len(problems)} of {len(results)} kills changed the outcome"
        raise AssertionError("\n\n".join([summary, *problems]))
    return [kills[-1] for kills, result in results.items() if not result.unfired]


def _kills(result: TrialResult, moments: Iterable[str]) -> list[Fault]:
    """Gives a kill for each time that a rank came to one of these moments in that run."""
    found = []
    for (rank, verdict), moment in itertools.product(result.verdicts.items(), moments):
        for number in range(verdict.counts.get(moment, 0)):
            place: dict[str, Any] = {moment: number + 1}
            found.append(Fault("kill", rank=rank, **place))
            if moment != "collective":
                found.append(Fault("kill", rank=rank, **place, midway=True))
    return found


def _kill_with_most_dealing(results: _Results) -> tuple[Fault, ...]:
    """Picks a kill, amid those that leave two survivors or more to deal blocks again."""

    def deals(result: TrialResult) -> int:
        counts = [verdict.counts.get("redistribution", 0) for verdict in result.verdicts.values()]
        return min(counts) if len(counts) > 1 else 0

    most = max(map(deals, results.values()))
    fitting = [faults for faults, result in results.items() if deals(result) == most]
    return fitting[len(fitting) // 2] if most else ()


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
    if problem := faulty.describe_failures():
        return problem
    # The clock decides how many safe points there are, and with them how many calls.
    if faulty.unfired and not any(v.counts.get("safe_point") for v in clean.verdicts.values()):
        return faulty.describe_unfired()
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
    counts: Counter[str] = Counter()
    injector = probes.observer

    def count(point: probes.Point, member: int, step: int | None) -> bool:
        if point in probes.MOMENTS:
            counts[probes.MOMENTS[point]] += 1
        return bool(injector and injector(point, member, step))

    probes.observer = count
    with ParallelDevice() as device:
        result = function(device)
    shown = repr(result)[:_SHOWN_LENGTH]
    files.write(Verdict(True, counts=dict(counts), digest=digest(result), shown=shown))


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
