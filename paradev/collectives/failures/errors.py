"""The errors that users see, built from what the ledger holds. All ranks build the same ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from paradev.collectives.failures.proof import Knot, Testimony
from paradev.collectives.ledger import Abort, Departure, Description, Manner, Report
from paradev.process.ids import Peer, Rank
from paradev.status import (
    Code,
    Status,
    StatusError,
    clipped,
    error_for,
    merge_failures,
    minority,
    name_ranks,
    quoted_traceback,
    ranks_by_value,
)
from paradev.transport.peers import ProcessInfo
from paradev.values.nests import STATIC_TOPICS

OPENING_THREAD = "opening thread"
"""The fact by which ranks compare the threads that open a device."""

SYNCHRONISING = (
    "Under the guard a blocking collective synchronises its ranks, as the MPI standard allows. A "
    "program must not rely on a rank leaving one before the others have entered it."
)

_SHOWN_LEAVES = 4
_LEAF_TOPICS = ("keys", "dtype", "row shape")

_ADVICE = {
    "count of failed ops": "A rank caught an op's error since the last collective, and may have "
    "skipped a call. This is reported once.",
    "step": "Every rank must make the same collectives in each step.",
    "thread": "Collectives from different threads have no common order. Give each thread its own "
    "device, or if the calls are ordered, give each a name=. Call reset_collectives() on every "
    "rank to use this device again.",
    "collective": "Every rank must make the same collectives in the same order.",
    "keys": "Every rank must pass the same keys and nesting.",
    "shape": "Every rank must pass the same shape. To join uneven parts, use all_gather.",
    "row shape": "The parts may differ only in the length of axis 0.",
}
_RESET = "Call reset_collectives() on every rank to use the device again."
_UNTANGLE = (
    "Send before you receive, as send_recv does, match each message's name, and make the same "
    "collectives in the same order on every rank."
)
_SHRINK = "To carry on without {}, call shrink() on every other rank."


def abort_error(abort: Abort, peers: list[Peer], label: str) -> StatusError:
    status = abort.status
    ranks = sorted(peers.index(peer) for peer in abort.culprits if peer in peers)
    error = error_for(status.code, status.message, ranks, [status] * len(peers))
    # The message stays exactly what was given to `abort_collectives`.
    blame = f" because of {name_ranks(ranks)}" if ranks else ""
    error.args = (f"{status.message}\n{label} was aborted{blame}. {_RESET}",)
    return error


def departure_error(
    departures: Mapping[Rank, Departure], places: Mapping[Rank, str], size: int, label: str
) -> StatusError:
    """The error of a call that needs ranks which are gone. The arguments hold the culprits."""
    statuses = [Status(Code.CANCELLED, "freed because a peer is gone")] * size
    lines, traces = [], ""
    for rank, departure in sorted(departures.items()):
        status = departure.status
        what = {
            Manner.DIED: "died",
            Manner.LEFT: "has left, but this call needs it",
            Manner.RAISED: f"ended with {status.message}",
        }[departure.manner]
        lines.append(f"rank {rank} ({places[rank]}) {what}")
        statuses[rank] = Status(status.code, lines[-1], status.traceback)
        traces += quoted_traceback(rank, status.traceback)
    text = f"{label}: " + "\n".join(lines) + traces
    advice = _SHRINK.format(name_ranks(departures))
    return error_for(
        statuses[min(departures)].code, f"{text}\n{advice}", sorted(departures), statuses
    )


def report_error(reports: Mapping[Rank, Report], rank: Rank, size: int, label: str) -> StatusError:
    """The error of a call in which some rank had an error of its own."""
    originals = {r: report.status for r, report in sorted(reports.items()) if report.status}
    causes, lead, message, freed = merge_failures(label, originals)
    if lead.code is Code.INVALID_ARGUMENT and size > 1:
        descriptions = {r: report.description for r, report in reports.items()}
        message += "\n" + table({r: (_summary(d), d.site) for r, d in descriptions.items()})
    elif causes[0] != rank:
        message += quoted_traceback(causes[0], lead.traceback)
    statuses = [originals.get(r, freed) for r in range(size)]
    culprits = {culprit for r in causes for culprit in reports[r].absentees or [r]}
    return error_for(lead.code, message, sorted(culprits), statuses)


def mismatch_error(
    reports: Mapping[Rank, Report], size: int, label: str
) -> tuple[StatusError, str]:
    """The error of a call that ranks made differently, and the topic on which they first differ.

    It blames the minority.
    """
    descriptions = {rank: report.description for rank, report in reports.items()}
    topic, subject, values, shown = _first_difference(descriptions)
    rows = {rank: (shown[rank], descriptions[rank].site) for rank in values}
    advice = _ADVICE.get(topic, f"Every rank must pass the same {topic}.")
    if topic in _LEAF_TOPICS and any(d.has_free_rows for d in descriptions.values()):
        advice += " For values that cannot be joined, pass parts=True."
    if topic == OPENING_THREAD:
        advice += " Open the devices on one thread, then give each thread its own."
    is_about_threads = topic in ("thread", OPENING_THREAD)
    code = Code.FAILED_PRECONDITION if is_about_threads else Code.INVALID_ARGUMENT
    message = f"{label}: ranks disagree on the {topic}{subject}\n{table(rows)}\n{advice}"
    return error_for(code, message, minority(values), [Status(code, message)] * size), topic


def deadlock_text(
    cycle: Knot, witnesses: Mapping[Peer, Testimony], processes: Mapping[Peer, ProcessInfo]
) -> str:
    """Shows each call and line of a cycle. One through several devices names members, not ranks.

    So does a guarded program's, whose user knows the members as the ranks of `COMM_WORLD`.
    """
    waits = {peer: witnesses[peer].wait for peer in cycle}
    advice = [line for wait in waits.values() for line in wait.advice.splitlines()]
    is_guarded = bool(advice)
    is_on_one_device = not is_guarded and len({wait.scope for wait in waits.values()}) == 1
    noun = "rank" if is_on_one_device or is_guarded else "member"

    def number(peer: Peer) -> int:
        return waits[peer].ranks.index(peer) if is_on_one_device else processes[peer].member

    def name(numbers: Iterable[int]) -> str:
        return name_ranks(numbers).replace("rank", noun)

    rows, doubts = {}, ""
    for peer, wait in waits.items():
        members = [processes[other].member for other in wait.ranks]
        where, holders = "" if is_on_one_device else f" on a device of {name(members)}", cycle[peer]
        if is_guarded:
            where = f" on a communicator of {name(members)}" * (len(members) < len(processes))
            holders = holders - {peer} or holders
        awaited = name(map(number, holders))
        rows[number(peer)] = f"{wait.label}{where} waits for {awaited}", wait.site
        if doubt := witnesses[peer].doubt:
            doubts = doubts or f"It may yet end, since on {name([number(peer)])} {doubt}."
    head = "possible deadlock" if doubts else "deadlock"
    head += ": these calls wait in a cycle, and no message that could end one is under way"
    tail = doubts or "\n".join(dict.fromkeys(advice)) or _UNTANGLE
    return clipped(f"{head}\n{table(rows, name)}\n{tail}")


def _first_difference(
    descriptions: Mapping[Rank, Description],
) -> tuple[str, str, Mapping[Rank, object], Mapping[Rank, str]]:
    """Gives the topic, the leaf that it concerns, each rank's value, and that in words."""

    def differ(values: Mapping[Rank, object]) -> bool:
        return len(set(values.values())) > 1

    summaries = {rank: _summary(description) for rank, description in descriptions.items()}
    first = ["count of failed ops", "step", "thread"]
    for topic in first + [key for d in descriptions.values() for key in d.facts]:
        facts = {rank: d.facts.get(topic) for rank, d in descriptions.items()}
        if differ(facts):
            if topic.startswith(STATIC_TOPICS):
                return topic, "", facts, {rank: fact or "none" for rank, fact in facts.items()}
            return topic, "", facts, summaries

    leaves = {rank: d.leaves for rank, d in descriptions.items() if d.leaves is not None}
    paths = {rank: frozenset(found) for rank, found in leaves.items()}
    if differ(paths):
        common = frozenset.intersection(*paths.values())
        extras = {rank: sorted(found - common)[:_SHOWN_LEAVES] for rank, found in paths.items()}
        shown = {
            rank: "has " + (", ".join(path or "a lone value" for path in extra) or "no more")
            for rank, extra in extras.items()
        }
        return "keys", f", beyond the {len(common)} that all have", paths, shown

    free = any(description.has_free_rows for description in descriptions.values())
    for path in next(iter(leaves.values()), ()):
        at = {rank: found[path] for rank, found in leaves.items()}
        dtypes = {rank: leaf.is_object or leaf.dtype for rank, leaf in at.items()}
        shapes = {rank: (len(leaf.shape), leaf.shape[free:]) for rank, leaf in at.items()}
        for topic, values in ("dtype", dtypes), ("row shape" if free else "shape", shapes):
            if differ(values):
                return topic, path and f" of {path}", values, {r: str(at[r]) for r in at}
    return "arguments", "", summaries, summaries


def _summary(description: Description) -> str:
    """A call in a few words, like `all_reduce(float32[128, 10], op=sum)`."""
    leaves = [f"{path} {leaf}".strip() for path, leaf in (description.leaves or {}).items()]
    if len(leaves) > _SHOWN_LEAVES:
        leaves[_SHOWN_LEAVES:] = [f"{len(leaves) - _SHOWN_LEAVES} more"]
    hidden = "collective", *STATIC_TOPICS
    facts = [
        f"{key}={fact}" for key, fact in description.facts.items() if not key.startswith(hidden)
    ]
    return f"{description.facts['collective']}({', '.join(leaves + facts)})"


def table(
    rows: Mapping[Rank, tuple[str, str]], name: Callable[[Iterable[Rank]], str] = name_ranks
) -> str:
    """Each rank's text and call site, with equal rows merged."""
    groups = ranks_by_value(rows)
    who = max(len(name(ranks)) for ranks in groups.values())
    what = max(len(text) for text, _ in groups)
    return "\n".join(
        f"  {name(ranks):{who}}  {text:{what}}  {site}".rstrip()
        for (text, site), ranks in groups.items()
    )
