"""Keeps MPI off network interfaces whose address is the same on several hosts, such as docker0.

A rank that dials such an address reaches its own host, and then waits for its peer for ever.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from ipaddress import IPv4Interface

from paradev.cli import launcher_flags
from paradev.cli.discovery import OPEN_MPI, Product
from paradev.cli.spec import JobSpec, LaunchError

_CHOICES = ("btl_tcp_if_include", "btl_tcp_if_exclude")


def avoid_shared_addresses(
    spec: JobSpec,
    launcher: Product,
    addresses: Mapping[str, Sequence[Sequence[str]]],
    notice: Callable[[str], None],
) -> JobSpec:
    """`addresses` holds each host's interfaces, as pairs of a name and an address with its mask."""
    owners: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for host, interfaces in addresses.items():
        for name, address in interfaces:
            owners[str(IPv4Interface(address).ip)][host] = name
    shared = {address: names for address, names in owners.items() if len(names) > 1}
    if not shared or launcher.vendor != OPEN_MPI or _has_chosen(spec):
        return spec
    names = sorted({name for by_host in shared.values() for name in by_host.values()})
    address, (one, other, *_) = next(iter(shared.items()))
    clash = f"{one} and {other} both have the address {address}"
    for host, interfaces in addresses.items():
        if all(name in names for name, _ in interfaces):
            raise LaunchError(
                f"{clash}, and {host} has no interface but {', '.join(names)}. Give each host an "
                "address of its own, or name an interface with --mca btl_tcp_if_include NAME"
            )
    notice(f"leaving out the interface {', '.join(names)}: {clash}")
    excluded = {"OMPI_MCA_btl_tcp_if_exclude": ",".join(["lo", *names])}
    return dataclasses.replace(spec, env={**spec.env, **excluded})


def _has_chosen(spec: JobSpec) -> bool:
    by_flag = launcher_flags.settings(spec.launcher_flags)
    return any(name in by_flag or f"OMPI_MCA_{name}" in spec.env for name in _CHOICES)
