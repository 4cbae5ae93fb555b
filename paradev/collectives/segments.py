"""Giving the ranks of a new group that share a host their shared memory."""

from __future__ import annotations

import os

from paradev.collectives.call import Call
from paradev.collectives.group import Group
from paradev.native import _native
from paradev.transport import shared_memory


def share_segment(call: Call, child: Group, ranks: list[int]) -> _native.Segment | None:
    """Collective over the parent, of whose ranks `ranks` want to share memory in `child`."""
    parent, hub = call.group, child.hub
    ranks = [rank for rank in ranks if parent.peers[rank] in hub.neighbours]
    owner = ranks[0] if len(ranks) > 1 else None
    segment, descriptor, problem = None, -1, ""
    try:
        if owner == parent.rank:
            try:
                descriptor = shared_memory.create_segment(len(ranks))
            except OSError as error:
                problem = str(error)
        descriptors = call.share(descriptor)
        if owner is not None and descriptors[owner] >= 0:
            pid = hub.peers[parent.peers[owner]].pid
            try:
                segment = shared_memory.attach_segment(
                    pid, descriptors[owner], len(ranks), hub.is_crowded, child.sequence, child.check
                )
            except OSError as error:
                problem = str(error)
        # The owner's descriptor stays open until all have used it.
        problems = call.share(problem)
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    if found := [problems[rank] for rank in ranks if problems[rank]]:
        if owner == parent.rank:
            shared_memory.warn_of_fallback(found[0])
        return None
    return segment
