"""What ssh and sshd are to real hosts. `network.py` runs it as a script.

As with ssh, a command starts with a bare environment in the home folder, is no descendant of its
caller, and cannot start on a host that the network does not reach.
"""

import os
import signal
import socket
import subprocess
import sys
import threading

_PORT = 22
_CONNECT_SECONDS = 3
_UNREACHABLE = 255


def serve(folder, host):
    """Process 1 of a host. The host ends when its stdin does."""
    door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    door.bind(f"{folder}/{host}.door")
    door.listen(256)
    port = socket.create_server(("", _PORT), backlog=4096)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps orphans.
    print("ready", flush=True)
    while True:
        with door.accept()[0] as caller:
            if not os.fork():
                door.close()
                port.close()
                try:
                    _run_for(caller, folder)
                finally:
                    os._exit(0)


def _run_for(caller, folder):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    command, (stdin, stdout, stderr), _, _ = socket.recv_fds(caller, 1 << 17, 3)
    env = {"PATH": "/usr/bin:/bin", "HOME": f"{folder}/tmp", "TMPDIR": f"{folder}/tmp"}
    streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
    shell = ["sh", "-c", command]
    code = subprocess.call(shell, env=env, cwd=env["HOME"], start_new_session=True, **streams)
    caller.send(bytes([code % 256]))


def call(folder, *words):
    """Takes ssh's arguments: options without values, a host, and a command."""
    while words[0].startswith("-"):
        words = words[1:]
    host, *command = words
    try:
        socket.create_connection((host, _PORT), _CONNECT_SECONDS).close()
        door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        door.connect(f"{folder}/{host}.door")
        socket.send_fds(door, [os.fsencode(" ".join(command))], [0, 1, 2])
        sys.exit((door.recv(1) or [_UNREACHABLE])[0])
    except OSError as error:
        print(f"ssh: connect to host {host}: {error}", file=sys.stderr)
        sys.exit(_UNREACHABLE)


if __name__ == "__main__":
    {"serve": serve, "call": call}[sys.argv[1]](*sys.argv[2:])
