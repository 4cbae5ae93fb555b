"""Hosts made of namespaces, on a bridge that nothing else can reach.

    with Network(3) as network:
        command = [*network.mpirun([2, 1, 1]), sys.executable, "script.py"]
        with Job(command, env=network.env) as job:
            network.cut("host2")

The hosts are host0, host1 and so on. Each has its own name, address, processes, TMPDIR and
/dev/shm. Other files are shared, as over NFS. Jobs start from one more machine, `front`, which
holds the bridge. Its processes are the caller's to see and signal.

Every namespace hangs on a pipe from this process, so none outlives it, however it ends.
"""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

FRONT = "front"

_REMOTE_SHELL = [sys.executable, "-S", "-P", str(Path(__file__).with_name("remote_shell.py"))]
_OWN_PROCESSES = ["--pid", "--fork", "--mount-proc", "--kill-child"]
_SUBNET = "10.77.0"


@functools.cache
def why_unavailable():
    """None if hosts can be made here."""
    if os.geteuid():
        return "making hosts from namespaces needs root"
    if missing := [tool for tool in ("ip", "nft", "nsenter", "unshare") if not shutil.which(tool)]:
        return f"making hosts from namespaces needs {', '.join(missing)}"
    trial = ["unshare", "--net", "--uts", *_OWN_PROCESSES, "ip", "link", "add", "type", "bridge"]
    refusal = subprocess.run(trial, capture_output=True, text=True)
    return f"cannot make namespaces: {refusal.stderr.strip()}" if refusal.returncode else None


needs_hosts = pytest.mark.skipif(bool(why_unavailable()), reason=why_unavailable() or "")


class Network:
    """`env` holds the variables with which mpirun, or `paradev run`, finds `agent`.

    `mounts` is a shell script, whose mounts every machine sees and nothing else does.
    """

    def __init__(self, count, mounts=":"):
        self._mounts = mounts
        self.hosts = [f"host{index}" for index in range(count)]
        self._addresses = {
            name: f"{_SUBNET}.{index + 1}" for index, name in enumerate([FRONT, *self.hosts])
        }
        self._first_processes = {}
        self._daemons = set()

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._folder = Path(tempfile.mkdtemp(prefix="hosts-", dir="/tmp"))
            self._stack.callback(shutil.rmtree, self._folder)
            self._folder.chmod(0o755)
            self.tmpdir = self._folder / "tmp"
            """The same path on every machine, and a different folder on each."""
            self.tmpdir.mkdir()
            self.agent = self._folder / "remote-shell"
            call = shlex.join([*_REMOTE_SHELL, "call", str(self._folder)])
            self.agent.write_text(f'#!/bin/sh\nexec {call} "$@"\n')
            self.agent.chmod(0o755)
            self.env = {
                "PRTE_MCA_plm_ssh_agent": str(self.agent),
                "HYDRA_LAUNCHER": "ssh",
                "HYDRA_LAUNCHER_EXEC": str(self.agent),
                "OMPI_ALLOW_RUN_AS_ROOT": "1",
                "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            }
            self._make_machines()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def on(self, machine=FRONT):
        """The words that run a command there, with the caller's environment and working folder."""
        spaces = ["--net", "--uts", "--mount", *(["--pid", "--ipc"] if machine != FRONT else [])]
        enter = shlex.join(["nsenter", "-t", str(self._first_processes[machine].pid), *spaces])
        script = f'exec {enter} env -C "$PWD" TMPDIR={self.tmpdir} "$@"'
        return ["sh", "-c", script, "sh"]

    def run(self, machine, script):
        """Runs a shell script there. A daemon that it starts on a host ends with the host."""
        subprocess.run(
            [*self.on(machine), "sh", "-ec", script], check=True, stdin=subprocess.DEVNULL
        )

    def slots(self, ranks):
        """[2, 0, 1] gives "host0:2,host2:1"."""
        return ",".join(f"{host}:{n}" for host, n in zip(self.hosts, ranks, strict=False) if n)

    def mpirun(self, ranks, *flags):
        """Plain mpirun, up to the program, with that many ranks on each host. It needs `env`."""
        settings = {"pml": "ob1", "btl": "self,sm,tcp", "mpi_yield_when_idle": "1"}
        return [
            *self.on(FRONT),
            str(Path(sys.executable).with_name("mpirun")),
            *(word for setting in settings.items() for word in ("--mca", *setting)),
            *(word for name in {"PYTHONPATH"} & os.environ.keys() for word in ("-x", name)),
            *("--host", self.slots(ranks), "--bind-to", "none", "-n", str(sum(ranks))),
            *flags,
        ]

    def processes(self, host):
        """What runs there, apart from the host's own first process and its daemons."""
        first = self._first_processes[host]
        found = first.children(recursive=True) if first.is_running() else []
        return [process for process in found if process not in self._daemons]

    def note_daemons(self):
        """What runs now is part of its host from now on."""
        self._daemons |= {process for host in self.hosts for process in self.processes(host)}

    def files(self, machine):
        """What is in its TMPDIR and /dev/shm."""
        root = f"/proc/{self._first_processes[machine].pid}/root"
        return [
            name for folder in (self.tmpdir, "/dev/shm") for name in os.listdir(f"{root}{folder}")
        ]

    def kill(self, host, *, silently=False):
        """Its connections are reset, unless it goes silently, as when it loses power."""
        if silently:
            self._run(FRONT, f"ip link set {host} down")
        self._first_processes[host].kill()

    def cut(self, host):
        """Drops every packet between it and the other machines."""
        self.partition([host], self._addresses.keys() - {host})

    def partition(self, side, other_side):
        """Drops every packet between the two. Machines on neither side still reach both."""
        others = ", ".join(self._addresses[machine] for machine in other_side)
        chain = "chain {0} {{ type filter hook {0} priority 0; ip {1} {{ {2} }} drop; }};"
        # Outgoing packets are dropped on arrival, or their sender would get an error at once.
        for machines, sources in (
            (side, others),
            (other_side, ", ".join(self._addresses[machine] for machine in side)),
        ):
            rules = f"table ip faults {{ {chain.format('input', 'saddr', sources)} }}"
            for machine in machines:
                self._run(machine, f"nft '{rules}'")

    def heal(self):
        for machine, first in self._first_processes.items():
            if first.is_running():
                self._run(machine, "nft flush ruleset")

    def delay(self, host, milliseconds=1):
        """Delays each direction of its link. It needs Debian's vde-switch and vde-wirefilter."""
        near, far, hub = f"{host}-near", f"{host}-far", self._folder / f"{host}.hub"
        script = f"""
            ip tuntap add {near} mode tap; ip tuntap add {far} mode tap
            ip link add {host}-bridge up type bridge
            ip link set {host} master {host}-bridge
            ip link set {near} up master {host}-bridge
            ip link set {far} up master eth0
            vde_switch --daemon --hub --tap {near} --sock {hub} </dev/null >&2
            until [ -S {hub}/ctl ]; do sleep 0.01; done
            sleep infinity | wirefilter -v {hub}:tap://{far} -d {milliseconds} >/dev/null &
            until ip link show {far} | grep -q LOWER_UP; do kill -0 $!; sleep 0.01; done
            echo ready; exec cat
        """
        self._hold([*self.on(FRONT), "unshare", *_OWN_PROCESSES, "sh", "-ec", script])

    def _make_machines(self):
        names = self._folder / "names"
        lines = [f"{address} {name}\n" for name, address in self._addresses.items()]
        names.write_text("".join(["127.0.0.1 localhost\n", *lines]))
        boot = (
            f"mount -t tmpfs tmp {self.tmpdir}; mount -t tmpfs shm /dev/shm; ip link set lo up; "
            'echo "$0" >/proc/sys/kernel/hostname; exec "$@"'
        )
        wait = f"{self._mounts}\nmount --bind {names} /etc/hosts; echo ready; exec cat"
        unshare = ["unshare", "--net", "--uts", "--mount"]
        front = self._hold([*unshare, "sh", "-ec", boot, FRONT, "sh", "-ec", wait])
        self._first_processes[FRONT] = front
        # A bridge with no address of its own takes that of a port, and changes it with them.
        self._run(FRONT, "ip link add eth0 address 02:00:00:00:00:01 type bridge")
        self._bring_up(FRONT)
        for host in self.hosts:
            serve = [*_REMOTE_SHELL, "serve", str(self._folder), host]
            holder = self._hold(
                [
                    *self.on(FRONT),
                    *unshare,
                    "--ipc",
                    *_OWN_PROCESSES,
                    "sh",
                    "-ec",
                    boot,
                    host,
                    *serve,
                ]
            )
            [self._first_processes[host]] = holder.children()
            link = f"ip link add {host} up master eth0 type veth peer name eth0 netns {holder.pid}"
            self._run(FRONT, link)
            self._bring_up(host)

    def _bring_up(self, machine):
        address = self._addresses[machine]
        self._run(
            machine, f"ip addr add {address}/24 dev eth0; ip link set eth0 addrgenmode none up"
        )

    def _hold(self, command):
        """Starts a command that says when it is ready, and ends when its stdin does."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self._stack.enter_context(
            subprocess.Popen(command, start_new_session=True, **pipes)
        )
        assert holder.stdout.readline() == b"ready\n", command
        return psutil.Process(holder.pid)

    def _run(self, machine, script):
        enter = ["nsenter", "-t", str(self._first_processes[machine].pid), "--net"]
        subprocess.run([*enter, "sh", "-ec", script], check=True, stdin=subprocess.DEVNULL)
