"""The IPv4 addresses of this host. The standard library lists only the interfaces' names."""

import ctypes
import socket
import struct

_IFF_UP = 0x1
_IFF_LOOPBACK = 0x8


class _Entry(ctypes.Structure):
    """The start of `struct ifaddrs`."""


_Entry._fields_ = [
    ("next", ctypes.POINTER(_Entry)),
    ("name", ctypes.c_char_p),
    ("flags", ctypes.c_uint),
    ("address", ctypes.c_void_p),
    ("mask", ctypes.c_void_p),
]


def of_this_host() -> list[tuple[str, str]]:
    """Such as ("eth0", "10.0.0.2/255.255.255.0"), for each interface that is up, but loopback."""
    libc, first = ctypes.CDLL(None), ctypes.POINTER(_Entry)()
    if libc.getifaddrs(ctypes.byref(first)):  # A sandbox may forbid it, and MPI then says so.
        return []
    found, link = [], first
    while link:
        entry = link.contents
        is_up = entry.flags & (_IFF_UP | _IFF_LOOPBACK) == _IFF_UP
        if is_up and entry.address and (address := _ipv4(entry.address)):
            found.append((entry.name.decode(errors="replace"), f"{address}/{_ipv4(entry.mask)}"))
        link = entry.next
    libc.freeifaddrs(first)
    return found


def _ipv4(pointer: int) -> str | None:
    family, address = struct.unpack("H2x4s", ctypes.string_at(pointer, 8))
    return socket.inet_ntoa(address) if family == socket.AF_INET else None
