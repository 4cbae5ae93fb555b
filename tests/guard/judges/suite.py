"""Runs tests of mpi4py's suite on a rank, and writes what became of each to RANK.json.

The arguments are the suite's folder, and names of modules or tests. Mistakes before and after them
show whether the guard is on.
"""

import importlib
import json
import sys
import unittest
from pathlib import Path

from mpi4py import MPI

import paradev


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.by_test = {}

    def startTest(self, test):
        print(test.id())  # The last line then shows where a job is stuck.
        self.by_test[test.id()] = "passed"

    def addSkip(self, test, reason):
        self.by_test[test.id()] = f"skipped: {reason}"

    def addError(self, test, error):
        super().addError(test, error)
        self.by_test[test.id()] = self.errors[-1][1]

    addFailure = addError

    def addSubTest(self, test, subtest, error):
        if error:
            self.addError(test, error)


def is_caught(error, mistake):
    try:
        mistake(MPI.COMM_WORLD.Dup())
    except error:
        return True
    return False


def mismatch(comm):
    """Raw MPI lets this one pass."""
    comm.Bcast([bytearray(4), MPI.FLOAT if comm.rank else MPI.INT])


def main(folder, *names):
    caught = [is_caught(paradev.InvalidArgumentError, mismatch)]
    if all(caught):  # It comes first, since a request that the suite frees would leave a doubt.
        caught.append(is_caught(paradev.DeadlineExceededError, MPI.Comm.recv))
    sys.path.insert(0, folder)
    # Each test repeats itself for four kinds of buffer. The slowest only joins two of the others.
    kinds = importlib.import_module("arrayimpl").ArrayBackends
    kinds[:] = [kind for kind in kinds if kind.backend != "dlpack-numpy"]
    outcomes = Outcomes()
    unittest.defaultTestLoader.loadTestsFromNames(names).run(outcomes)
    caught.append(is_caught(paradev.InvalidArgumentError, mismatch))
    found = {"outcomes": outcomes.by_test, "caught": caught}
    Path(f"{MPI.COMM_WORLD.rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
