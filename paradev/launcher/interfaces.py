"""Keeps MPI off network interfaces whose address is the same on several hosts, such as docker0.

A rank that dials such an address reaches its own host, and then waits for its peer for ever.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from ipaddress import IPv4Interface

from paradev.launcher import launcher_flags
from paradev.launcher.discovery import OPEN_MPI, Product
from paradev.launcher.spec import JobSpec, LaunchError

_CHOICES = ("btl_tcp_if_include", "btl_tcp_if_exclude")
_LIBFABRIC_CHOICES = ("FI_TCP_IFACE", "FI_SOCKETS_IFACE")

Addresses = Mapping[str, Sequence[Sequence[str]]]
"""Each host's interfaces, as pairs of a name and an address with its mask."""


def avoid_shared_addresses(
    spec: JobSpec,
    launcher: Product,
    addresses: Addresses,
    notice: Callable[[str], None],
) -> JobSpec:
    owners: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for host, interfaces in addresses.items():
        for name, address in interfaces:
            owners[str(IPv4Interface(address).ip)][host] = name
    shared = {address: names for address, names in owners.items() if len(names) > 1}
    if not shared or _has_chosen(spec, launcher):
        return spec
    names = sorted({name for by_host in shared.values() for name in by_host.values()})
    address, (one, other, *_) = next(iter(shared.items()))
    clash = f"{one} and {other} both have the address {address}"
    for host, interfaces in addresses.items():
        if all(name in names for name, _ in interfaces):
            how = "--mca btl_tcp_if_include " if launcher.vendor == OPEN_MPI else "-x FI_TCP_IFACE="
            raise LaunchError(
                f"{clash}, and {host} has no interface but {', '.join(names)}. Give each host an "
                f"address of its own, or name an interface with {how}NAME"
            )
    if launcher.vendor == OPEN_MPI:
        settings = {"OMPI_MCA_btl_tcp_if_exclude": ",".join(["lo", *names])}
        notice(f"leaving out the interface {', '.join(names)}: {clash}")
    elif common := _on_every_host(addresses, names):  # libfabric takes one name, and no exclusions.
        settings = dict.fromkeys(_LIBFABRIC_CHOICES, common[0])
        notice(f"using the interface {common[0]} and not {', '.join(names)}: {clash}")
    else:
        settings = {}
        notice(f"{clash}, on {', '.join(names)}. If the job does not start, set FI_TCP_IFACE")
    return dataclasses.replace(spec, env={**spec.env, **settings})


def _on_every_host(addresses: Addresses, excluded: list[str]) -> list[str]:
    """The names of such interfaces, with those first whose hosts share one subnet."""
    hosts = [{pair[0]: pair[1] for pair in pairs} for pairs in addresses.values()]
    names = [name for name in hosts[0] if name not in excluded and all(name in h for h in hosts)]
    return sorted(names, key=lambda name: len({IPv4Interface(h[name]).network for h in hosts}))


def _has_chosen(spec: JobSpec, launcher: Product) -> bool:
    if launcher.vendor != OPEN_MPI:
        return any(name in spec.env for name in (*_LIBFABRIC_CHOICES, "UCX_NET_DEVICES"))
    by_flag = launcher_flags.settings(spec.launcher_flags)
    return any(name in by_flag or f"OMPI_MCA_{name}" in spec.env for name in _CHOICES)
