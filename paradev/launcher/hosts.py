"""Reads lists of hosts as users write them, and places ranks on them."""

import os
import re
import socket
from collections.abc import Iterable, Sequence

from paradev.launcher.spec import Host, LaunchError

_LARGEST_FILE_BYTES = 1 << 20
_MOST_LINES = 50_000
# It becomes an argument of ssh, and must not pass for an option there.
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_SLOTS = ("slots", "cpu", "count")
_MOST_SLOTS = ("max_slots", "max-slots")


def parse_hosts(text: str) -> list[Host]:
    """Reads a list such as `a:2,b:2`."""
    try:
        return _merged(_host(*entry.strip().split(":", 1)) for entry in text.split(","))
    except ValueError as error:
        raise LaunchError(f"--hosts {text!r:.200}: {error}. Write it like a:2,b:2") from None


def read_hostfile(path: str, again: bool = False) -> list[Host]:
    return parse_hostfile(hostfile_text(path, again), path)


def hostfile_text(path: str, again: bool) -> str:
    """`again` says that the file will be read more than once, which a pipe cannot be."""
    place = os.path.expanduser(path)
    if again and os.path.exists(place) and not os.path.isfile(place):
        raise LaunchError(f"--elastic cannot follow {path}, which is not a regular file")
    try:
        with open(place, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"cannot read the hostfile {path}: {error.strerror}") from None
    if len(text) > _LARGEST_FILE_BYTES:
        raise LaunchError(f"the hostfile {path} is larger than 1 MiB")
    return text


def parse_hostfile(text: str, path: str) -> list[Host]:
    lines = text.split("\n")
    distinct = dict.fromkeys(lines)  # A node file repeats each host for every core.
    if len(distinct) > _MOST_LINES:
        raise LaunchError(f"the hostfile {path} has more than {_MOST_LINES:,} different lines")
    hosts = {}
    for line in distinct:
        words = " ".join(line.partition("#")[0].split())
        if entry := re.sub(" ?([=:]) ?", r"\1", words).split():
            try:
                hosts[line] = _host_of_line(*entry)
            except ValueError as error:
                raise LaunchError(
                    f"{path}, line {lines.index(line) + 1}: {error}. A line reads `name`, "
                    "`name slots=4` or `name:4`, in UTF-8"
                ) from None
    if not hosts:
        raise LaunchError(f"the hostfile {path} names no host")
    return _merged(hosts[line] for line in lines if line in hosts)


def total_slots(hosts: Iterable[Host]) -> int:
    return sum(host.slots or 1 for host in hosts)


def with_slots_for(processes: int, hosts: Sequence[Host], oversubscribe: bool) -> list[Host]:
    """Spreads what does not fit, if that was asked for or no host says how many slots it has."""
    excess = max(0, processes - total_slots(hosts))
    if excess and not oversubscribe and any(host.slots for host in hosts):
        raise LaunchError(
            f"the job has {processes} processes, but the hosts have {total_slots(hosts)} slots. "
            "Give them more, or pass --oversubscribe"
        )
    each, rest = divmod(excess, len(hosts))
    return [Host(name, (slots or 1) + each + (i < rest)) for i, (name, slots) in enumerate(hosts)]


def place(processes: int, hosts: Iterable[Host]) -> dict[str, int]:
    """Says how many processes run on each host that is needed. Hosts fill up in order."""
    counts = {}
    for name, slots in hosts:
        if count := min(slots or 1, processes):
            counts[name] = count
            processes -= count
    return counts


def are_all_here(hosts: Iterable[Host]) -> bool:
    return all(host.name in ("localhost", "127.0.0.1", socket.gethostname()) for host in hosts)


def _host_of_line(first: str, *words: str) -> Host:
    host = _host(*first.split(":", 1))
    most = None
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or key not in (*_SLOTS, *_MOST_SLOTS):
            raise ValueError(f"{word!r:.60} is not understood")
        if key in _MOST_SLOTS:
            most = _count(value)
        elif host.slots:
            raise ValueError("the slots are given twice")
        else:
            host = host._replace(slots=_count(value))
    if most and host.slots and host.slots > most:
        raise ValueError(f"{host.slots} slots are more than max_slots")
    return host._replace(slots=host.slots or most)


def _host(name: str, slots: str | None = None) -> Host:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r:.60} is no host name or IPv4 address")
    return Host(name, None if slots is None else _count(slots))


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text) or not int(text):
        raise ValueError(f"slots must be a whole number from 1 to 999999, not {text!r:.60}")
    return int(text)


def _merged(hosts: Iterable[Host]) -> list[Host]:
    """Adds up the slots of a repeated name, as the node files of PBS and LSF need."""
    merged: dict[str, Host] = {}
    for host in hosts:
        earlier = merged.get(host.name)
        merged[host.name] = Host(host.name, total_slots([earlier, host])) if earlier else host
    return list(merged.values())
