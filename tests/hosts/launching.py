"""Starts `paradev run` on the front of a network."""

import textwrap
import time

from jobs import HANG_SECONDS, PARADEV, Job, mpi_environment


def start(network, folder, *words, env=None, mpi="openmpi", **options):
    env = {**network.env, **mpi_environment(folder, mpi), **(env or {})}
    return Job([*network.on(), *PARADEV, "run", *words], env=env, cwd=folder, **options)


def write(folder, source):
    (folder / "script.py").write_text(textwrap.dedent(source))
    return "script.py"


def assert_tidy(network, *hosts):
    """A launcher's daemon ends a moment after the job, and process 1 reaps it."""

    def leftovers():
        return [left for host in hosts for left in (*network.processes(host), *network.files(host))]

    deadline = time.monotonic() + HANG_SECONDS / 3
    while leftovers() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not leftovers()
