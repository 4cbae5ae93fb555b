"""The errors that users see, built from what the ledger holds. All ranks build the same ones."""

from __future__ import annotations

from collections.abc import Mapping

from paradev.collectives.description import disagreement, table
from paradev.collectives.failures.ledger import Abort, Departure, Manner, Report
from paradev.collectives.threads import OPENING_THREAD
from paradev.status import (
    Code,
    Status,
    StatusError,
    error_for,
    merge_failures,
    name_ranks,
    quoted_traceback,
)

_RESET = "Call reset_collectives() on every rank to use the device again."
_SHRINK = "To carry on without {}, call shrink() on every other rank."


def abort_error(abort: Abort, peers: list[int], label: str) -> StatusError:
    status = abort.status
    ranks = [peers.index(peer) for peer in abort.culprits if peer in peers]
    error = error_for(status.code, status.message, ranks, [status] * len(peers))
    # The message stays exactly what was given to `abort_collectives`.
    blame = f" because of {name_ranks(ranks)}" if ranks else ""
    error.args = (f"{status.message}\n{label} was aborted{blame}. {_RESET}",)
    return error


def departure_error(
    departures: Mapping[int, Departure], places: Mapping[int, str], size: int, label: str
) -> StatusError:
    """`departures` and `places` are those of the culprits, by rank."""
    statuses = [Status(Code.CANCELLED, "freed because a peer is gone")] * size
    lines, traces = [], ""
    for rank, (manner, _, status, _) in sorted(departures.items()):
        what = {
            Manner.DIED: "died",
            Manner.LEFT: "has left, but this call needs it",
            Manner.RAISED: f"ended with {status.message}",
        }[manner]
        lines.append(f"rank {rank} ({places[rank]}) {what}")
        statuses[rank] = Status(status.code, lines[-1], status.traceback)
        traces += quoted_traceback(rank, status.traceback)
    text = f"{label}: " + "\n".join(lines) + traces
    advice = _SHRINK.format(name_ranks(departures))
    return error_for(
        statuses[min(departures)].code, f"{text}\n{advice}", sorted(departures), statuses
    )


def report_error(reports: Mapping[int, Report], rank: int, size: int, label: str) -> StatusError:
    """For a call in which some rank, by which `reports` is keyed, had an error of its own."""
    originals = {r: report.status for r, report in sorted(reports.items()) if report.status}
    causes, lead, message, freed = merge_failures(label, originals)
    if lead.code is Code.INVALID_ARGUMENT and size > 1:
        descriptions = {r: report.description for r, report in reports.items()}
        message += "\n" + table({r: (d.summary, d.site) for r, d in descriptions.items()})
    elif causes[0] != rank:
        message += quoted_traceback(causes[0], lead.traceback)
    statuses = [originals.get(r, freed) for r in range(size)]
    culprits = {culprit for r in causes for culprit in reports[r].absentees or [r]}
    return error_for(lead.code, message, sorted(culprits), statuses)


def mismatch_error(reports: Mapping[int, Report], size: int, label: str) -> tuple[StatusError, str]:
    """Also gives the topic of the disagreement."""
    found = disagreement({rank: report.description for rank, report in reports.items()})
    is_about_threads = found.topic in ("thread", OPENING_THREAD)
    code = Code.FAILED_PRECONDITION if is_about_threads else Code.INVALID_ARGUMENT
    message = f"{label}: {found.text}"
    if found.topic == OPENING_THREAD:
        message += " Open the devices on one thread, then give each thread its own."
    return error_for(code, message, found.dissenters, [Status(code, message)] * size), found.topic
