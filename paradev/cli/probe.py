"""A script that prints, as JSON, the MPI library that mpi4py loads. It does not start MPI."""

import json
import os
import sys


def main() -> None:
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


if __name__ == "__main__":
    main()
