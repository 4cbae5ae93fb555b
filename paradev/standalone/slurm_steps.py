"""What ssh and sshd are elsewhere: runs the daemon of MPI's launcher on a node of an allocation.

    mpirun ─ call ─ srun ┄ slurmstepd ─ serve ─ daemon

A launcher's own use of Slurm puts all nodes in one step, which fails as a whole, and whose daemons
kill their ranks at the SIGTERM that should make them save. Here each daemon has a step of its own,
and never sees that signal. It also works with an MPI that was built without Slurm.
"""

import contextlib
import itertools
import json
import os
import pwd
import re
import signal
import subprocess
import sys
import tempfile
import threading

from . import command_for, family, signals

_TOLD_TO_STOP = b"paradev: Slurm has told the job to stop\n"
_NO_BINDING = b"lacks support for cpu binding"  # Which is what we ask for.
_HIDDEN = "PARADEV_HIDDEN_"
_OF_A_NODE = re.compile("_ON_NODE$|_(JOB|STEP)_GPUS$|_NODEID$|_TOPOLOGY_|_TASK_PID$|_CPU_BIND")
_WAY_TO_THE_JOB = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_WORKING_CLUSTER")
# The step shares all that the job has on the node. Unlike a flag, an old srun ignores these.
_STEP_VARIABLES = {"SLURM_OVERLAP": "1", "SLURM_WHOLE": "1"}
_STEP_FLAGS = (
    "--nodes=1",
    "--ntasks=1",
    "--mem=0",
    "--mpi=none",
    "--cpu-bind=none",
    "--export=ALL",
)


def main(role: str, *arguments: str) -> None:
    if role == "call":
        _call(*arguments)
    else:
        _serve(*arguments)


def _call(supervisor: str, tmpdir: str, devices: str, *words: str) -> None:
    """`words` are those of ssh: options without values, a node, and a command.

    `devices` is JSON, and holds what to ask for on each node where a step would not get it all.
    """
    signals.deafen()
    node, *command = itertools.dropwhile(lambda word: word.startswith("-"), words)
    # Slurm would make the launcher's TMPDIR on the node, and leave it there.
    env = {_hidden(name): value for name, value in os.environ.items() if name != "TMPDIR"}
    serve = command_for("slurm_steps", "serve", tmpdir, " ".join(command))
    flags = [*_STEP_FLAGS, f"--nodelist={node}"]
    wanted = json.loads(devices)
    if node in wanted:  # Slurm tries the request on every node that is not excluded.
        flags.append(f"--gres={wanted.pop(node)}")
        flags += [f"--exclude={','.join(wanted)}"] if wanted else []
    srun = subprocess.Popen(
        ["srun", "--quiet", "--job-name=paradev", *flags, *serve],
        env=env | _STEP_VARIABLES,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert srun.stdout
    for line in srun.stdout:
        with contextlib.suppress(OSError):  # Either may have gone.
            if line == _TOLD_TO_STOP:
                os.kill(int(supervisor), signal.SIGTERM)
            elif _NO_BINDING not in line:
                os.write(2, line)
    sys.exit(srun.wait())


def _hidden(name: str) -> str:
    """srun would take the job's variables for options of the step."""
    is_option = name.startswith(("SLURM_", "SRUN_")) and name not in _WAY_TO_THE_JOB
    return _HIDDEN + name if is_option else name


def _environment_of_the_job() -> dict[str, str]:
    """As the batch script has it, such as SLURM_ARRAY_TASK_ID, but for what describes this node."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_HIDDEN)}
    for hidden, value in os.environ.items():
        if (name := hidden.removeprefix(_HIDDEN)) != hidden and not _OF_A_NODE.search(name):
            env[name] = value
    return env


def _serve(tmpdir: str, command: str) -> None:
    """Stays until the daemon has gone, even into the background, since the step ends with us."""
    family.adopt_orphans()
    signals.deafen()
    threading.Thread(target=_report_slurms_sigterm, daemon=True).start()
    with tempfile.TemporaryDirectory(
        prefix="paradev-", dir=tmpdir if os.path.isdir(tmpdir) else None, ignore_cleanup_errors=True
    ) as folder:
        env = {**_environment_of_the_job(), "TMPDIR": folder}
        shell = subprocess.Popen([_shell(), "-c", command], env=env, stdin=subprocess.DEVNULL)
        status = shell.returncode = family.reap_until(shell.pid)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
    sys.exit(status if status >= 0 else 128 - status)


def _shell() -> str:
    """Open MPI writes its command for the login shell, which may be one that refuses us."""
    with contextlib.suppress(KeyError):
        if (shell := pwd.getpwuid(os.getuid()).pw_shell).endswith("csh"):
            return shell
    return "/bin/sh"


def _report_slurms_sigterm() -> None:
    """Slurm may signal the steps alone. From anyone else, it means that only this node stops."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os.write(1, _TOLD_TO_STOP)
