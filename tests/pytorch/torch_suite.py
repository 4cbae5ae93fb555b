"""Runs the backend tests that ship with torch, all in one job: `paradev run -n 3 torch_suite.py`.

It runs those named in gloo_passes.txt, or in its arguments, and a skip counts as a failure. After
an update of torch, the argument `--gloo` tries all on Gloo and writes that list anew.
"""

import functools
import os
import sys
import tempfile
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

import paradev

PASSES = Path(__file__).with_name("gloo_passes.txt")

# These tests look for Gloo's words in an error. They run too, and must find ours in their place.
WORDING = {
    "test_barrier_timeout_full_group": "waited 1 s for ranks 1, 2",
    "test_barrier_timeout_global": "waited 1 s for ranks 1, 2",
    "test_barrier_timeout_group": "waited 5 s for rank 1",
    "test_monitored_barrier_failure_order": '"monitored" waited 2 s for rank 2',
    "test_monitored_barrier_gloo": '"monitored" waited 2 s for rank 1',
    "test_monitored_barrier_gloo_rank_0_timeout": '"monitored" waited .* for ranks 1, 2',
    "test_monitored_barrier_gloo_subgroup": '"monitored" waited 0.1 s for rank 1',
    "test_monitored_barrier_wait_all_ranks": '"monitored" waited 0.1 s for ranks 1, 2',
}


def load(backend):
    """Torch settles at import what to skip, so it is told that the backend is Gloo until then."""
    os.environ.update(BACKEND="gloo", GLOO_SOCKET_IFNAME="lo", INIT_METHOD="file://")
    common_distributed.skip_if_small_worldsize = lambda test: test  # Their groups need 3 ranks.
    from torch.testing._internal.distributed import distributed_test as suite

    suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    return suite


def main(arguments):
    backend = "gloo" if arguments == ["--gloo"] else "paradev"
    suite, referee = load(backend), paradev.ParallelDevice()
    meet = functools.partial(referee.barrier, timeout=120)
    events, find_events = set(), suite.get_profiling_event

    def note_events(*given, **named):
        found = find_events(*given, **named)
        events.update(event.name for event in found)
        return found

    suite.get_profiling_event = note_events

    class Case(common_utils.TestCase, suite.DistributedTest._DistTestBase):
        rank, world_size = referee.rank, str(referee.size)

        def _barrier(self, *_, **__):
            meet(name=self._testMethodName)

        def assertRaisesRegex(self, kind, pattern, *more):
            if backend != "gloo":
                pattern = WORDING.get(self._testMethodName, pattern)
            return super().assertRaisesRegex(kind, pattern, *more)  # noqa: PT027

    def run(name, folder):
        if getattr(getattr(Case, name), "__unittest_skip__", False):
            return False
        address, suite.INIT_METHOD = f"file://{folder}/{name}", f"file://{folder}/{name}-again"
        dist.init_process_group(backend, address, timedelta(seconds=60), referee.size, referee.rank)
        assert dist.group.WORLD.name() == backend
        # These choose by this name between a model on the CPU, one on a GPU, and none.
        suite.BACKEND = "gloo" if name.startswith("test_accumulate_gradients") else backend
        torch.manual_seed(0)
        try:
            getattr(Case(name), name)()
        except (unittest.SkipTest, SystemExit):  # Torch also skips by exiting.
            has_run = False
        except BaseException as error:
            error.add_note(f"in {name}")
            raise
        else:
            has_run = True
        has_run = referee.all_reduce(has_run, "all", timeout=120)
        dist.destroy_process_group()
        return has_run

    if backend == "gloo":
        names = unittest.defaultTestLoader.getTestCaseNames(Case)
    else:
        names = arguments or PASSES.read_text().split()
    hook = sys.excepthook
    with tempfile.TemporaryDirectory() as folder:
        passed, folder = [], referee.broadcast(folder)
        os.environ["TEMP_DIR"] = folder
        Path(folder, "test_dir").mkdir(exist_ok=True)
        for name in names:
            passed += [name] * run(name, folder)
            sys.excepthook = hook  # Each group wraps it.
        meet()
    if backend == "gloo" and referee.rank == 0:
        PASSES.write_text("".join(f"{name}\n" for name in passed))
    print("passed", *passed)
    print("profiled", *sorted(events))


if __name__ == "__main__":
    main(sys.argv[1:])
