"""Sites of two hosts, with Debian's own sshd, or its munge and Slurm.

The packages of debian.mk lie over /usr and /etc only within the network, and every daemon runs on
one of its hosts, so all of it goes when the network does. That takes root.
"""

import os
import subprocess
import time

from hosts.launching import assert_tidy
from hosts.network import Network, why_unavailable
from jobs import HANG_SECONDS
from sites.site import NOBODY, Site, installed

NODES = ["host0", "host1"]


class Cluster(Site):
    """The user logs in to the network's front. The MPI named "debian" is its Open MPI 4.1."""

    machines = len(NODES)

    def set_up(self):
        assert not why_unavailable(), why_unavailable()
        super().set_up()
        if self.mpi == "debian":
            self.env["MPI4PY_LIBMPI"] = "libmpi.so.40"
        self.etc = self.folder / ".etc"
        self.configure(
            "passwd",
            "root:x:0:0::/root:/bin/sh",
            "sshd:x:999:999::/run/sshd:/usr/sbin/nologin",
            f"user:*:{NOBODY}:{NOBODY}::{self.folder}:/bin/sh",
        )
        self.configure_daemons()
        debian = installed("debian") / "root"
        mounts = f"""
            mount -t overlay usr -o lowerdir={debian}/usr:/usr /usr
            mount -t overlay etc -o lowerdir={self.etc}:{debian}/etc:/etc /etc
            mount -t tmpfs -o mode=755 run /run
        """
        self.network = self.stack.enter_context(Network(self.machines, mounts))
        self.start_daemons()
        self.network.note_daemons()

    def configure(self, name, *lines):
        """Writes a file of /etc."""
        (self.etc / name).parent.mkdir(exist_ok=True, parents=True)
        (self.etc / name).write_text("".join(f"{line}\n" for line in lines))

    def on_login_host(self):
        return self.network.on()

    def assert_tidy(self, hosts=NODES):
        assert_tidy(self.network, "front", *hosts)


class Ssh(Cluster):
    def configure_daemons(self):
        # The network's stand-in for sshd has port 22.
        common = ["Port 2222", "AddressFamily inet"]
        self.configure(
            "ssh/sshd_config",
            *common,
            "HostKey /etc/ssh/host_key",
            "AuthorizedKeysFile /etc/ssh/user_key.pub",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "KexAlgorithms curve25519-sha256",
            "PidFile none",
        )
        self.configure("ssh/ssh_config", *common, "IdentityFile /etc/ssh/user_key", "BatchMode yes")
        keygen = installed("debian") / "root/usr/bin/ssh-keygen"
        for key in "host_key", "user_key":
            path = self.etc / "ssh" / key
            subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
        os.chown(self.etc / "ssh/user_key", NOBODY, NOBODY)
        self.configure("ssh/ssh_known_hosts", f"* {(self.etc / 'ssh/host_key.pub').read_text()}")

    def start_daemons(self):
        for host in NODES:
            script = """
                mkdir -p /run/sshd; env -i /usr/sbin/sshd -o "SetEnv TMPDIR=$TMPDIR"
                until ss -Hltn sport 2222 | grep -q .; do sleep 0.01; done
            """
            self.network.run(host, script)

    def start_ranks(self, ranks, *words):
        return super().start_ranks(ranks, "--hosts", ",".join(NODES), *words)

    def start_with_mpirun(self, ranks, *program):
        flags = ["--host", ",".join(NODES), "-x", "PATH"]
        return super().start_with_mpirun(ranks, *flags, "-x", "MPI4PY_LIBMPI", *program)


class Slurm(Cluster):
    """Each node claims 8 cores, and 2 GPUs that are empty devices. host2 controls them."""

    machines = len(NODES) + 1

    def __init__(self, *arguments, nodes=NODES, **options):
        """`nodes` may include the controller, host2."""
        super().__init__(*arguments, **options)
        self._nodes = nodes

    def configure_daemons(self):
        self.configure(
            "slurm/slurm.conf",
            "ClusterName=test",
            "SlurmctldHost=host2",
            "SlurmUser=root",
            "StateSaveLocation=/run/slurm",
            "SlurmctldPidFile=/run/slurm/controller.pid",
            "SlurmctldLogFile=/run/slurm/controller.log",
            "SlurmdSpoolDir=/run/slurm/%n",
            "SlurmdPidFile=/run/slurm/%n.pid",
            "SlurmdLogFile=/run/slurm/%n.log",
            "TmpFS=/dev/shm",  # The nodes share /tmp.
            "MailProg=/bin/true",
            "ProctrackType=proctrack/linuxproc",
            "TaskPlugin=task/none",
            "SlurmdParameters=config_overrides",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_Core",
            "SchedulerParameters=batch_sched_delay=0,sched_interval=1,requeue_delay=0",
            "AuthInfo=cred_expire=10",
            "MessageTimeout=60",
            "KillWait=120",
            "ReturnToService=2",
            "GresTypes=gpu",
            f"NodeName={','.join(self._nodes)} Sockets=1 CoresPerSocket=8 Gres=gpu:2",
            "PartitionName=all Nodes=ALL Default=yes",
        )
        self.configure("slurm/gres.conf", "Name=gpu File=/run/gpu[0-1] Flags=nvidia_gpu_env")
        self.configure("slurm/plugstack.conf")
        self.configure("munge/munge.key", os.urandom(64).hex())
        (self.etc / "munge/munge.key").chmod(0o600)

    def start_daemons(self):
        # All machines share /run, and so the socket of one munged.
        script = """
            mkdir /run/munge /run/slurm; mknod /run/gpu0 c 1 3; mknod /run/gpu1 c 1 5
            munged --force --log-file /run/munge/log --seed-file /run/munge/seed
            env -i /usr/sbin/slurmctld
        """
        self.network.run("host2", script)
        for node in self._nodes:
            self.network.run(node, "env -i /usr/sbin/slurmd")
        self.wait_until("idle", "sinfo", "--format=%T")

    def ask(self, *command):
        """Runs one of Slurm's commands as its administrator."""
        words = [*self.network.on(), *map(str, command)]
        answer = subprocess.run(words, capture_output=True, text=True, timeout=HANG_SECONDS)
        assert answer.returncode == 0, answer
        return answer.stdout.strip()

    def wait_until(self, expected, *query):
        deadline = time.monotonic() + HANG_SECONDS
        while (answer := self.ask(*query, "--noheader")) != expected:
            assert time.monotonic() < deadline, f"{query} says {answer!r}"
            time.sleep(0.2)

    def submit(self, *words, env=None):
        """Calls sbatch as the user, and returns the job's number."""
        variables = [f"{name}={value}" for name, value in {**self.env, **(env or {})}.items()]
        user = [*self.as_user(), "env", "-i", "-C", self.folder, *variables]
        return self.ask(*user, f"TMPDIR={self.network.tmpdir}", "sbatch", "--parsable", *words)

    def power_off(self, node):
        """Slurm is told at once, as it would find for itself after SlurmdTimeout."""
        self.network.kill(node, silently=True)
        self.ask("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def start_at_a_terminal(self, *command, typed):
        code = "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"
        pipeline = 'text=$1; shift; printf %s "$text" | python -c "$0" "$@"'
        return super().start("sh", "-c", pipeline, code, typed, *command)

    def start(self, *command, tasks=2, **options):
        return super().start("salloc", "--quiet", "-N2", "-n", tasks, *command, **options)

    def start_ranks(self, ranks, *words):
        return self.start("paradev", "run", *words, tasks=ranks)

    def terminate(self, job):
        self.ask("scancel", "--user=user")

    def assert_tidy(self, hosts=NODES):
        self.wait_until("", "squeue")
        super().assert_tidy(hosts)
