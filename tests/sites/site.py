"""A place where users run paradev: an installed wheel, an MPI, a user, and perhaps other hosts.

To add one, subclass `Site`, list it in conftest.py, and install what it needs from a `.mk` file in
this folder. Every check in test_sites.py then runs there.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from jobs import Job

NOBODY = 65534


def installed(name):
    """The folder into which `make sites` has put that."""
    assert "PARADEV_TEST_SITES" in os.environ, "run these tests with `make test-sites`"
    folder = Path(os.environ["PARADEV_TEST_SITES"], name)
    assert (folder / "installed").exists(), f"`make sites` has not installed {folder}"
    return folder


class Site:
    """One host, with an MPI of conda.mk. Use it in a `with` block, whose `stack` holds its parts.

    Commands run in `folder`, outside the source tree, and inherit none of the caller's variables.
    """

    def __init__(self, mpi, vendor, *, survives_kills=False, as_root=False):
        self.mpi = mpi
        self.vendor = vendor
        """How `paradev doctor` must name the library."""
        self.survives_kills = survives_kills
        self.drops_root = os.geteuid() == 0 and not as_root

    def __enter__(self):
        with contextlib.ExitStack() as self.stack:
            self.set_up()
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def set_up(self):
        self.folder = Path(tempfile.mkdtemp(prefix="site-", dir="/tmp"))
        self.stack.callback(shutil.rmtree, self.folder)
        if self.drops_root:
            os.chown(self.folder, NOBODY, NOBODY)
        python, mpi = installed("python"), installed(self.mpi)
        usable = subprocess.run([*self.as_user(), "test", "-x", python / "bin" / "paradev"])
        assert usable.returncode == 0, f"every user must be able to read {python}"
        self.env = {
            "HOME": self.folder,
            "PATH": f"{python}/bin:{mpi}/bin:/usr/bin:/bin:/usr/sbin:/sbin",
            "MPI4PY_LIBMPI": mpi / "lib" / "libmpi.so",
        }
        if self.mpi == "intel":  # As its package's activation does.
            self.env |= {
                "I_MPI_ROOT": mpi,
                "LD_LIBRARY_PATH": mpi / "lib",
                "FI_PROVIDER_PATH": mpi / "lib",
            }

    def as_user(self):
        """The words that run a command as the site's user."""
        drop = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        return drop if self.drops_root else []

    def on_login_host(self):
        """The words that run a command where the user types."""
        if os.geteuid():
            return []
        # A job's temporary folders are made for it by root.
        return ["sh", "-c", 'chmod 1777 "$TMPDIR" /dev/shm && exec "$@"', "sh"]

    def start(self, *command, env=None):
        """Starts what the user types, as a `Job`."""
        variables = {**dict.fromkeys(os.environ.keys() - {"TMPDIR"}), **self.env, **(env or {})}
        return Job(
            [*self.on_login_host(), *self.as_user(), *command], env=variables, cwd=self.folder
        )

    def start_ranks(self, ranks, *words):
        """Starts `paradev run` on that many ranks. `words` are further options and the script."""
        return self.start("paradev", "run", "-n", ranks, *words)

    def start_with_mpirun(self, ranks, *program):
        """Starts a program through MPI's own launcher."""
        flags = ["-launcher", "fork", "-hosts", "127.0.0.1"]
        if self.mpi.startswith("openmpi"):
            flags = ["--allow-run-as-root", "--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
        return self.start("mpirun", *flags, "-n", ranks, *program)

    def terminate(self, job):
        """Tells a job of `start_ranks` to stop, as its user would."""
        job.signal(signal.SIGTERM)

    def assert_tidy(self):
        """Checks that nothing is left on other hosts. `Job` checks the login host."""
