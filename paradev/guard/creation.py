"""Making and freeing communicators. What is made from a guarded one is guarded.

MPI has no nonblocking form of most of these calls. So the ranks first check that all have come to
the same one, and only then enter MPI's, which no longer has to wait for anybody.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mpi4py import MPI

from paradev.diagnostics import tracing
from paradev.guard import checks, nonblocking
from paradev.guard.buffers import c_int
from paradev.guard.checks import Claim
from paradev.guard.communicators import Guarded, is_predefined
from paradev.guard.patches import Wrapped, by_handle, guards, is_marked, raw, replace, wrapped
from paradev.process.frames import call_site
from paradev.transport.exit_hook import flush_output

C = TypeVar("C", bound=MPI.Comm)
Facts = dict[str, int | str]

_phases = OrderedDict.fromkeys(["start", "stop"])
"""The garbage collector's, the latest last. A callback in Python would swallow Ctrl-C."""
gc.callbacks.append(_phases.move_to_end)  # type: ignore[arg-type]
_collected: list[MPI.Comm] = []
"""The communicators that the collector has freed, which go when the next one is made."""


def _no_facts(*args: object, **kwargs: object) -> Facts:
    return {}


def _split(color: int = 0, key: int = 0) -> Facts:
    c_int(color), c_int(key)  # A rank whose own are refused must not let the others in.
    return {}


def _cart(dims: Sequence[int], periods: Any = None, reorder: bool = False) -> Facts:
    if periods is None or isinstance(periods, bool):
        periods = [periods] * len(dims)
    return {"dims": str(list(map(c_int, dims))), "periods": str(list(map(bool, periods)))}


def _sub(remain_dims: Sequence[bool]) -> Facts:
    return {"remain_dims": str(list(map(bool, remain_dims)))}


def _offspring(parent: MPI.Comm, child: C, is_guarded: bool) -> C:
    _free_collected()
    return wrapped(child) if is_guarded and isinstance(parent, Wrapped) else child


def _in_mpi(guarded: Guarded, kind: str, call: Callable[[], C]) -> C:
    try:
        return call()
    except MPI.Exception:
        guarded.hub.poll()  # A death makes the better error.
        guarded.check_peers(guarded.hub.dead.intersection(guarded.members), kind)
        raise


def _guard(
    cls: type,
    name: str,
    read_facts: Callable[..., Facts] = _no_facts,
    *,
    kind: str = "",
    adopts: bool = True,
) -> None:
    make = raw(cls, name)

    @guards(cls, name)
    def method(guarded: Guarded, comm: MPI.Comm, *args: Any, **kwargs: Any) -> MPI.Comm:
        try:
            facts = read_facts(*args, **kwargs)
        except TypeError:
            facts = None
        if facts is not None:  # Otherwise mpi4py refuses the call.
            checks.check(guarded, kind or name, Claim(facts))
        child: MPI.Comm = _in_mpi(guarded, name, lambda: make(comm, *args, **kwargs))
        return _offspring(comm, child, adopts and guarded.adopt(child))


for _name in "Dup", "Dup_with_info", "Clone":
    _guard(MPI.Comm, _name, kind="Dup")
_guard(MPI.Comm, "Create")
_guard(MPI.Comm, "Split", _split)
_guard(MPI.Comm, "Split_type")
_guard(MPI.Comm, "Disconnect", adopts=False)
_guard(MPI.Intracomm, "Create_cart", _cart)
for _name in "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent":
    _guard(MPI.Intracomm, _name)
for _name in "Spawn", "Spawn_multiple", "Accept", "Connect":  # The other side may have no guard.
    _guard(MPI.Intracomm, _name, adopts=False)
_guard(MPI.Cartcomm, "Sub", _sub)
_guard(MPI.Intercomm, "Merge")


@guards(MPI.Comm)
@guards(MPI.Comm, "Idup_with_info")
def Idup(guarded: Guarded, comm: C, info: MPI.Info | None = None) -> tuple[C, MPI.Request]:
    children: list[C] = []

    def start() -> MPI.Request:
        child, request = raw(MPI.Comm, "Idup")(comm, info)
        children.append(child)
        return request  # type: ignore[no-any-return]

    claim = Claim() if isinstance(info, MPI.Info | None) else None
    request = nonblocking.issue(guarded, comm, "Idup", claim, start)
    guarded.child(guarded.local, guarded.remote).attach(children[0], is_usable=False)
    return _offspring(comm, children[0], True), request


@guards(MPI.Intracomm)
def Create_group(
    guarded: Guarded, comm: MPI.Intracomm, group: MPI.Group, tag: int = 0
) -> MPI.Intracomm:
    """Only the group's members come, so they meet apart from the communicator's collectives."""
    if isinstance(group, MPI.Group) and group and group.rank != MPI.UNDEFINED:
        peers = guarded.company.peers_of(group)
        if set(peers) <= set(guarded.members):
            guarded.meet("Create_group", peers, c_int(tag))
    make = functools.partial(raw(MPI.Intracomm, "Create_group"), comm, group, tag)
    child: MPI.Intracomm = _in_mpi(guarded, "Create_group", make)
    return _offspring(comm, child, guarded.adopt(child, c_int(tag)))


def Create_intercomm(
    self: MPI.Intracomm,
    local_leader: int,
    peer_comm: MPI.Intracomm,
    remote_leader: int,
    tag: int = 0,
) -> MPI.Intercomm:
    """Both sides must guard the result or neither, so it does not depend on the local side."""
    kind = "Create_intercomm"
    make = functools.partial(
        raw(MPI.Intracomm, kind), self, local_leader, peer_comm, remote_leader, tag
    )
    local: Guarded | None = by_handle.get(self.handle) if is_marked(self) else None
    guarded: Guarded | None = local or by_handle.get(MPI.COMM_WORLD.handle)
    if not guarded:
        return make()  # type: ignore[no-any-return]
    if local:
        checks.check(local, kind, Claim({"local_leader": c_int(local_leader)}))
    bridge = self.rank == local_leader and by_handle.get(getattr(peer_comm, "handle", 0))
    if bridge and 0 <= c_int(remote_leader) < bridge.size:
        leaders = {bridge.hub.own, bridge.targets[c_int(remote_leader)]}
        bridge.meet(kind, sorted(leaders), c_int(tag))
    if local:
        checks.check(local, kind, Claim())
    child: MPI.Intercomm = _in_mpi(guarded, kind, make)
    return _offspring(self, child, guarded.world.adopt(child, kind))


replace(MPI.Intracomm, "Create_intercomm", Create_intercomm)


@guards(MPI.Comm)
def Free(guarded: Guarded, comm: MPI.Comm) -> None:
    """It waits for nobody, since programs leave it to the collector, whose timing differs."""
    if next(reversed(_phases)) == "start":
        # The collector may have broken into the guard's own code, even in a call on this very comm.
        _collected.append(comm)
        return
    if not is_predefined(comm):  # MPI refuses those.
        guarded.detach(comm)
    raw(MPI.Comm, "Free")(comm)
    guarded.free()


def _free_collected() -> None:
    comms, _collected[:] = _collected[:], []
    for comm in comms:
        comm.free()


@guards(MPI.Comm)
def Abort(guarded: Guarded, comm: MPI.Comm, errorcode: int = 0) -> None:
    text = f"{guarded.company.name([guarded.hub.own])} called Abort({errorcode}) at {call_site()}"
    with contextlib.suppress(Exception):  # Nothing may keep the job from ending.
        tracing.mark("failure", "Abort", text)
        print(f"paradev: {text}", file=sys.stderr)
    flush_output()
    raw(MPI.Comm, "Abort")(comm, errorcode)
