"""Has Open MPI start ssh and its daemons on other hosts through `helpers/daemon_wrapper.py`.

MPICH's launcher needs none of this: its ssh inherits the mask, and its daemons ignore signals.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

from paradev.launcher import helpers
from paradev.launcher.discovery import OPEN_MPI, Product
from paradev.launcher.helpers.rank_socket import STARTED_FILE
from paradev.launcher.plan import LauncherPlan

_WRAPPER = [sys.executable, "-S", "-P", str(Path(helpers.__file__).with_name("daemon_wrapper.py"))]
_AGENT_SETTINGS = ("plm_ssh_agent", "plm_rsh_agent", "orte_rsh_agent")
# Python may need these to start at all.
_START_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME")


def with_wrapped_daemons(plan: LauncherPlan, launcher: Product, folder: str) -> LauncherPlan:
    if launcher.vendor != OPEN_MPI:
        return plan
    command, env = list(plan.command), dict(plan.env)
    variables = [f"{name}={env[name]}" for name in _START_VARIABLES if name in env]
    daemon = shlex.join(["env", *variables, *_WRAPPER, "daemon"])
    if launcher.version >= (5,):
        env.setdefault("PRTE_MCA_prte_launch_agent", f"{daemon} prted")
    else:
        env.setdefault("OMPI_MCA_orte_launch_agent", f"{daemon} orted")

    agent = [*_WRAPPER, "agent", os.path.join(folder, STARTED_FILE)]
    for name in env:
        if name.partition("_MCA_")[2] in _AGENT_SETTINGS:
            env[name] = _behind(agent, env[name])
    for index, word in enumerate(command[:-1], 1):
        if word in _AGENT_SETTINGS:
            command[index] = _behind(agent, command[index])
    # Naming an agent would override the site's files, so the default is replaced on the PATH.
    if ssh := shutil.which("ssh", path=env.get("PATH", "")):
        stand_in = Path(folder, "bin", "ssh")
        stand_in.parent.mkdir()
        stand_in.write_text(f'#!/bin/sh\nexec {shlex.join([*agent, ssh])} "$@"\n')
        stand_in.chmod(0o700)
        env["PATH"] = f"{stand_in.parent}{os.pathsep}{env['PATH']}"
    return LauncherPlan(command, env)


def _behind(wrapper: list[str], agent: str) -> str:
    """The launcher splits the setting at colons into alternatives, and those at spaces."""
    words = " ".join(wrapper)
    return agent if ":" in words + agent or words.split() != wrapper else f"{words} {agent}"
