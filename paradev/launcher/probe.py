"""A script that prints, as JSON, the MPI library that mpi4py loads. It does not start MPI.

With the argument `job` it does, and prints its rank, the job's size and the variables that hold
its rank.
"""

import json
import os
import sys


def describe_library() -> None:
    os.environ["MPI4PY_RC_INITIALIZE"] = "0"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    vendor, version = MPI.get_vendor()
    with open("/proc/self/maps") as maps:
        paths = [line.split(maxsplit=5)[-1].strip() for line in maps]
    path = next((path for path in paths if os.path.basename(path).startswith("libmpi")), "")
    print(json.dumps([vendor, version, path or MPI.__file__]))


def describe_job() -> None:
    os.environ |= {"MPI4PY_RC_INITIALIZE": "1", "MPI4PY_RC_FINALIZE": "1"}
    variables = dict(os.environ)
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    names = [name for name, value in variables.items() if value == str(world.rank)]
    # In one write, since the ranks share a pipe.
    os.write(1, f"paradev probe {json.dumps([world.rank, world.size, names])}\n".encode())


if __name__ == "__main__":
    if sys.argv[1:] == ["job"]:
        describe_job()
    else:
        describe_library()
