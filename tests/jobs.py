"""Starts real jobs for tests, and checks that they leave nothing behind.

PARADEV_TEST_MPI=mpich runs them on Debian's MPICH instead of the environment's Open MPI.
"""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

MPI = os.environ.get("PARADEV_TEST_MPI", "openmpi")
OPEN_MPI_LAUNCHER = Path(sys.executable).with_name("mpirun")
MPICH_LAUNCHER = Path("/usr/bin/mpiexec.mpich")
MPICH_LIBRARY = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "libmpich.so.12")
HAS_MPICH = MPICH_LAUNCHER.exists() and MPICH_LIBRARY.exists()
PARADEV = [sys.executable, "-m", "paradev"]
# Only a hang should reach this, however loaded the machine is.
HANG_SECONDS = 180

needs_mpich = pytest.mark.skipif(not HAS_MPICH, reason="Debian's MPICH is not installed")

_MARK = "PARADEV_TEST_JOB"
_SHARED_MEMORY = Path("/dev/shm")
_WITH_OWN_SHARED_MEMORY = ["unshare", "-m", "sh", "-c", 'mount --bind "$0" /dev/shm && exec "$@"']
_CLEANUP_SECONDS = 30


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str
    seconds: float

    def __repr__(self):
        return f"exit code {self.code}\n--- stdout\n{self.stdout}--- stderr\n{self.stderr}"

    def lines(self, rank):
        """What one rank printed on stdout under `paradev run`, without the labels."""
        label = f"[{rank}] "
        return [line[len(label) :] for line in self.stdout.splitlines() if line.startswith(label)]


class Job:
    """A command in a session of its own. Use it in a `with` block.

    `env` adds to the environment, and None removes a variable. `stdout` and `stderr` are lists of
    the lines so far; undecodable bytes appear as surrogate escapes. With `tidy=False`, what the
    job leaves behind does not fail the test. As root, the job's /dev/shm is the private folder
    `shared_memory`.
    """

    def __init__(self, command, *, env=None, cwd=None, stdin=subprocess.DEVNULL, tidy=True):
        self.stdout, self.stderr = [], []
        self.tmpdir = Path(tempfile.mkdtemp(prefix="job-"))
        self._tidy = tidy
        self._mark = uuid.uuid4().hex
        self.shared_memory = _SHARED_MEMORY
        if _can_mount():  # Files of other jobs on the machine must not count as this one's.
            self.shared_memory = Path(tempfile.mkdtemp(prefix="job-", dir=_SHARED_MEMORY))
            command = [*_WITH_OWN_SHARED_MEMORY, self.shared_memory, *command]
        # A shell starts a background command, such as this suite, with Ctrl-C ignored, and nohup
        # does the same for HUP.
        command = ["/usr/bin/env", "--default-signal=INT,HUP", *command]
        self._shared_memory_before = set(self.shared_memory.iterdir())
        self._changed = threading.Condition()
        self._open_streams = 2
        self._start = time.monotonic()
        # A pytest inside the job is no worker of this one.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST_")}
        env = {**inherited, "TMPDIR": self.tmpdir, **(env or {}), _MARK: self._mark}
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={name: str(value) for name, value in env.items() if value is not None},
            cwd=cwd,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid = self.process.pid
        for pipe, lines in (self.process.stdout, self.stdout), (self.process.stderr, self.stderr):
            threading.Thread(target=self._collect, args=(pipe, lines), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        finished = self.process.poll() is not None
        self.process.kill()
        self.process.wait()
        # A killed supervisor's job needs a moment to clear itself away.
        processes = self._wait_for_no_processes(_CLEANUP_SECONDS if self._tidy else 0)
        names = [_describe(process) for process in processes]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._wait_for_no_processes(_CLEANUP_SECONDS)
        files = {*self.tmpdir.iterdir(), *self.shared_memory.iterdir()} - self._shared_memory_before
        for folder in {self.tmpdir, self.shared_memory} - {_SHARED_MEMORY}:
            shutil.rmtree(folder)
        if exception_type is None and self._tidy:
            assert finished, f"the test left its job running\n{self._transcript()}"
            assert not names, f"processes remain: {names}\n{self._transcript()}"
            assert not files, f"files remain: {files}\n{self._transcript()}"

    def wait_for(self, text, count=1, timeout=HANG_SECONDS):
        """Waits until `count` lines of either stream hold `text`, and returns all that do."""

        def matches():
            return [line for line in (*self.stdout, *self.stderr) if text in line]

        with self._changed:
            self._changed.wait_for(
                lambda: len(matches()) >= count or not self._open_streams, timeout
            )
            found = matches()
        assert len(found) >= count, (
            f"{len(found)} of {count} lines hold {text!r}\n{self._transcript()}"
        )
        return found

    def signal(self, number, pid=None):
        """Signals the command, or another of this job's processes."""
        [target] = [process for process in self.processes() if process.pid == (pid or self.pid)]
        target.send_signal(number)

    def press_ctrl_c(self):
        """Signals the command's whole process group, as a terminal does."""
        assert self.pid > 1
        assert self.process.poll() is None, self._transcript()
        os.killpg(self.pid, signal.SIGINT)

    def finish(self, timeout=HANG_SECONDS):
        with self._changed:
            closed = self._changed.wait_for(lambda: not self._open_streams, timeout)
        assert closed, f"the job is still running after {timeout} s\n{self._transcript()}"
        code = self.process.wait(timeout)
        seconds = time.monotonic() - self._start
        return Result(code, "".join(self.stdout), "".join(self.stderr), seconds)

    def processes(self):
        """The job's live processes, known by a mark in the environment that orphans keep too."""
        return [process for process in psutil.process_iter() if _mark_of(process) == self._mark]

    def _collect(self, pipe, lines):
        with pipe:
            for line in pipe:
                with self._changed:
                    lines.append(line.decode(errors="surrogateescape"))
                    self._changed.notify_all()
        with self._changed:
            self._open_streams -= 1
            self._changed.notify_all()

    def _wait_for_no_processes(self, timeout):
        deadline = time.monotonic() + timeout
        while (processes := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return processes

    def _transcript(self):
        return f"--- stdout\n{''.join(self.stdout)}--- stderr\n{''.join(self.stderr)}"


@functools.cache
def _can_mount():
    trial = subprocess.run([*_WITH_OWN_SHARED_MEMORY, "/dev/shm", "true"], capture_output=True)
    return trial.returncode == 0


def _mark_of(process):
    with contextlib.suppress(psutil.Error):
        return process.environ().get(_MARK)


def _describe(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())


def mpi_environment(folder, mpi=MPI):
    """The variables that make mpi4py load that MPI. It may put a link in `folder`."""
    if mpi == "openmpi":
        return {}
    assert mpi == "mpich", f"PARADEV_TEST_MPI is openmpi or mpich, not {mpi!r}"
    # mpi4py's wheel asks for the library by its upstream name, which Debian changes.
    link = Path(folder, "mpich", "libmpi.so.12")
    if not link.is_symlink():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(MPICH_LIBRARY)
    return {"MPI4PY_LIBMPI": str(link), "LD_LIBRARY_PATH": str(link.parent)}


def start_program(
    tmp_path, program, ranks, launcher="paradev", env=None, *, options=(), mpi=MPI, **job_options
):
    """Starts `program`, the words that would follow `python`. `options` go to the launcher."""
    defaults = mpi_environment(tmp_path, mpi)
    if launcher == "paradev":
        command = [*PARADEV, "run", "-n", ranks, *options]
    elif launcher == "python":
        assert ranks == 1, "plain python runs one rank"
        command = [sys.executable, *options]
    elif mpi == "mpich":
        assert launcher == "mpirun", launcher
        flags = ["-launcher", "fork", "-hosts", "127.0.0.1"]
        command = [MPICH_LAUNCHER, *flags, *options, "-n", ranks, sys.executable]
    else:
        assert launcher == "mpirun", launcher
        flags = ["--oversubscribe", "--bind-to", "none"]
        command = [OPEN_MPI_LAUNCHER, *flags, *options, "-n", ranks, sys.executable]
    if launcher != "paradev":
        defaults |= _LOOPBACK_ONLY
    job_options.setdefault("cwd", tmp_path)
    return Job([*command, *program], env={**defaults, **(env or {})}, **job_options)


def start_script(tmp_path, source, ranks, launcher="paradev", env=None, args=(), **options):
    """Writes `source` to a file, and starts it as `start_program` does."""
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(source))
    return start_program(tmp_path, [script, *args], ranks, launcher, env, **options)


def run_script(
    tmp_path, source, ranks, launcher="paradev", env=None, args=(), timeout=HANG_SECONDS, **options
):
    with start_script(tmp_path, source, ranks, launcher, env, args, **options) as job:
        return job.finish(timeout)


# As variables, not flags, so that a test's `env` can override them.
_LOOPBACK_ONLY = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "UCX_TLS": "self,sm",
}
