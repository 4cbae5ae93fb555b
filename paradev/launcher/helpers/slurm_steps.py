"""Runs the daemon of MPI's launcher on a node of a Slurm allocation, in place of ssh and sshd.

    mpirun ─ call ─ srun ┄ slurmstepd ─ serve ─ daemon

A launcher's own use of Slurm puts all nodes in one step, which fails as a whole. Here each daemon
has a step of its own, and the MPI need not be built for Slurm.

    call    a beat every few seconds
    serve   "told to stop" at any time; "done" once the daemon has gone
    call    "leave"

A step that hears no "leave" stays to see what has become of the batch script. Under --no-kill,
Slurm lets a job whose script has gone with its node sit idle until the time limit.
"""

import contextlib
import itertools
import json
import os
import pwd
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time

from paradev.launcher.helpers import command_for, descendants, signals

_BEAT, _LEAVE = b".", b"!"
_TOLD_TO_STOP = b"paradev: Slurm has told the step to stop\n"
_DONE = b"paradev: the step is done\n"
_NO_BINDING = b"lacks support for cpu binding"  # Which is what we ask for.
_BEAT_SECONDS = 3.0
_SILENCE_SECONDS = 15.0

_HIDDEN = "PARADEV_HIDDEN_"
_OF_A_NODE = re.compile("_ON_NODE$|_(JOB|STEP)_GPUS$|_NODEID$|_TOPOLOGY_|_TASK_PID$|_CPU_BIND")
_WAY_TO_THE_JOB = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_WORKING_CLUSTER")
# The step shares all that the job has on the node. Unlike flags, an old srun ignores these.
_STEP_VARIABLES = {"SLURM_OVERLAP": "1", "SLURM_WHOLE": "1"}
_STEP_FLAGS = ("--nodes=1", "--ntasks=1", "--mem=0", "--mpi=none", "--cpu-bind=none")


def main(role: str, *arguments: str) -> None:
    signals.ignore_job_signals()
    if role == "call":
        _call(*arguments)
    else:
        _serve(*arguments)


def _call(supervisor: str, tmpdir: str, devices: str, *words: str) -> None:
    """Stands in for ssh. `words` are ssh's: options without values, a node, and a command.

    `devices` is JSON, and holds what to ask for on each node where a step would not get it all.
    """
    node, *command = itertools.dropwhile(lambda word: word.startswith("-"), words)
    flags = ["--quiet", "--job-name=paradev", "--export=ALL", *_STEP_FLAGS, f"--nodelist={node}"]
    wanted = json.loads(devices)
    if node in wanted:  # Slurm tries the request on every node that is not excluded.
        flags.append(f"--gres={wanted.pop(node)}")
        flags += [f"--exclude={','.join(wanted)}"] if wanted else []
    # Slurm would make the launcher's TMPDIR on the node, and leave it there.
    env = {_hidden(name): value for name, value in os.environ.items() if name != "TMPDIR"}
    srun = subprocess.Popen(
        ["srun", *flags, *command_for("slurm_steps", "serve", tmpdir, " ".join(command))],
        env=env | _STEP_VARIABLES,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert srun.stdin
    assert srun.stdout
    threading.Thread(target=_beat, args=(srun.stdin.fileno(),), daemon=True).start()
    for line in srun.stdout:
        with contextlib.suppress(OSError):  # Any of them may have gone.
            if line.endswith(_TOLD_TO_STOP):
                os.kill(int(supervisor), signal.SIGTERM)
            elif line.endswith(_DONE):
                os.write(srun.stdin.fileno(), _LEAVE)
            elif _NO_BINDING not in line:
                os.write(2, line)
    sys.exit(srun.wait())


def _beat(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        while os.write(descriptor, _BEAT):
            time.sleep(_BEAT_SECONDS)


def _hidden(name: str) -> str:
    """Renames a variable of the job that srun would take for an option of the step."""
    is_option = name.startswith(("SLURM_", "SRUN_")) and name not in _WAY_TO_THE_JOB
    return _HIDDEN + name if is_option else name


def _serve(tmpdir: str, command: str) -> None:
    """Stands in for sshd: runs the command, and ends all that it started when told to leave."""
    descendants.adopt_orphans()
    threading.Thread(target=_report_slurms_sigterm, daemon=True).start()
    env, status = _environment_of_the_job(), 1
    folder = tempfile.TemporaryDirectory(
        prefix="paradev-", dir=tmpdir if os.path.isdir(tmpdir) else None, ignore_cleanup_errors=True
    )

    def see_daemon_out(shell: subprocess.Popen[bytes]) -> None:
        nonlocal status
        with contextlib.suppress(ChildProcessError):
            status = shell.returncode = descendants.reap_until(shell.pid)
            while True:  # It may have gone into the background.
                os.wait()
        folder.cleanup()
        os.write(1, _DONE)

    with folder:
        env["TMPDIR"] = folder.name
        shell = subprocess.Popen([_shell(), "-c", command], env=env, stdin=subprocess.DEVNULL)
        threading.Thread(target=see_daemon_out, args=(shell,), daemon=True).start()
        while not _is_told_to_leave() and not _requeue_if_script_is_lost(env):
            pass
        descendants.end_all()
    descendants.exit_like(status)


def _environment_of_the_job() -> dict[str, str]:
    """Gives the batch script's variables, except those that describe its node."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_HIDDEN)}
    for hidden, value in os.environ.items():
        if (name := hidden.removeprefix(_HIDDEN)) != hidden and not _OF_A_NODE.search(name):
            env[name] = value
    return env


def _shell() -> str:
    """Picks a shell. Open MPI writes for the login shell, which may be one that refuses us."""
    with contextlib.suppress(KeyError):
        if (shell := pwd.getpwuid(os.getuid()).pw_shell).endswith("csh"):
            return shell
    return "/bin/sh"


def _report_slurms_sigterm() -> None:
    """Slurm may signal the steps alone. From anyone else, it means that only this node stops."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os.write(1, _TOLD_TO_STOP)


def _is_told_to_leave() -> bool:
    """Waits for "leave". Returns False once the caller has been silent for a while."""
    while select.select([0], [], [], _SILENCE_SECONDS)[0]:
        if not (data := os.read(0, 1024)):
            time.sleep(_SILENCE_SECONDS)
            break
        if _LEAVE in data:
            return True
    return False


def _requeue_if_script_is_lost(env: dict[str, str]) -> bool:
    """Requeues the job, and returns True, if Slurm has taken the batch script's node out of it."""
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:  # The plain number may stand for the whole array.
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    match _ask("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T %B %N"):
        case [state, head, nodes]:
            left = _ask("scontrol", "show", "hostnames", nodes)
        case _:
            return False
    if not left or head in left:
        return False
    if state == "RUNNING":  # Slurm refuses, unless the job allows it.
        _ask("scontrol", "requeue", job)
    return True


def _ask(*command: str) -> list[str]:
    """Gives the words of Slurm's answer, and none if it cannot be asked just now."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    answer = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    return answer.stdout.decode(errors="replace").split()
