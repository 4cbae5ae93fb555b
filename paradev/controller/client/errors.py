"""One error for the controller, from what each of its workers reported."""

from __future__ import annotations

import linecache
import re
from collections.abc import Collection, Mapping, Sequence

from paradev.controller.protocol import Failure
from paradev.status import (
    Code,
    Status,
    StatusError,
    UnavailableError,
    error_for,
    merge_failures,
    name_ranks,
    quoted_traceback,
)

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in .*\n(    )?', re.MULTILINE)


def merged(
    failures: Mapping[int, Failure], members: Sequence[int], what: str, site: str, advice: str = ""
) -> StatusError:
    """Makes one error of the failures, which are by member. The lowest rank's leads."""
    by_rank = {r: failures[member] for r, member in enumerate(members) if member in failures}
    by_rank = by_rank or dict(enumerate(failures.values()))
    causes = {r: f for r, f in by_rank.items() if f.status.code is not Code.CANCELLED} or by_rank
    ending = f"\nThe controller queued it at {site}." + (f" {advice}" if advice else "")
    own = {rank: f.status for rank, f in causes.items() if not f.statuses}
    if not own:
        verdict = causes[min(causes)]
        error = error_for(
            verdict.status.code, verdict.status.message, verdict.ranks, verdict.statuses
        )
        error.args = (verdict.text + ending,)
        for note in verdict.notes:
            error.add_note(note)
        return error
    _, lead, text, freed = merge_failures(what, own)
    if lead.code is not Code.CANCELLED and _FRAME.search(lead.traceback):
        text += quoted_traceback(min(own), _with_source(lead.traceback))
    statuses = [
        own.get(rank, freed if rank in by_rank else Status()) for rank in range(len(members))
    ]
    return error_for(lead.code, text + ending, own, statuses)


def _with_source(traceback: str) -> str:
    """Fills in missing source lines. Only this process has those of a notebook's cells."""

    def fill(frame: re.Match[str]) -> str:
        line = "" if frame[3] else linecache.getline(frame[1], int(frame[2])).strip()
        return frame[0] + (line and f"    {line}\n")

    return _FRAME.sub(fill, traceback)


def died(members: Sequence[int], dead: Collection[int], what: str, site: str) -> StatusError:
    ranks = [rank for rank, member in enumerate(members) if member in dead]
    statuses = [
        Status(Code.UNAVAILABLE, f"rank {rank} died") if rank in ranks else Status()
        for rank in range(len(members))
    ]
    advice = f"To carry on without {name_ranks(ranks)}, call shrink()."
    return UnavailableError(
        f"{what}, at {site}: {name_ranks(ranks)} died\n"
        + (advice if len(ranks) < len(members) else "No rank is left."),
        ranks,
        statuses,
    )
