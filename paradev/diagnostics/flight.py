"""The flight record: every rank's last ops in words, with ranks that did the same as one."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paradev.diagnostics import recorder, stacks
from paradev.diagnostics.recorder import ANY_MEMBER, Category, Record, Work, work_of
from paradev.status import name_ranks, ranks_by_value

HEADING = "Flight record, oldest op first:"

_READ_RECORDS, _SHOWN_LINES, _SHOWN_IN_FULL = 64, 6, 4
_RECORD = re.compile(f"^{HEADING}\n(?:  .*\n)*", re.MULTILINE)


class History(NamedTuple):
    """What one rank did last, in words."""

    lines: tuple[str, ...]
    stack: str = ""
    remark: str = ""


def history_of(pid: int, *, is_silent: bool = False) -> History | None:
    """Reads the history of a process on this host. A silent one is made to show its stack."""
    if not (found := recorder.of(pid)):
        return None
    lines = _lines_of(found.recent(_READ_RECORDS))
    if not is_silent:
        return History(lines)
    if stacks.is_stopped(pid):
        return History(lines, remark="stopped, so its stack cannot be read")
    stack = stacks.of_silent_neighbour(pid)
    return History(lines, stack, "does not answer" + ("" if stack else ", and shows no stack"))


class Onlooker:
    """Reads the recorders of ranks on this host, for a controller, which is none of them."""

    def __init__(self, pids: Mapping[int, int]) -> None:
        """Takes the pid of each member. They must be alive now, but not when they are read."""
        self._rings = {member: recorder.attach(pid) for member, pid in pids.items()}

    def record(self, members: Sequence[int], culprits: Collection[int]) -> str:
        histories = {
            rank: History(_lines_of(found.recent(_READ_RECORDS)))
            if (found := self._rings.get(member))
            else History((), remark="the controller cannot read its recorder")
            for rank, member in enumerate(members)
        }
        return render(histories, culprits)


def _lines_of(recent: list[Record]) -> tuple[str, ...]:
    """Describes the last ops. Repeats of one share a line."""
    lines = []
    repeats = itertools.groupby(reversed([r for r in recent if r.start]), _likeness)
    for _, run in itertools.islice(repeats, _SHOWN_LINES):
        newest, *older = run
        lines.append(_line(work_of(newest.work), newest, older))
    return tuple(reversed(lines)) or ("nothing yet",)


def render(histories: Mapping[int, History], culprits: Collection[int]) -> str:
    """Words the ranks' histories, culprits first. Past a few kinds, only the last op is shown."""
    alike = ranks_by_value({rank: (rank not in culprits, h) for rank, h in histories.items()})
    camps = sorted(alike.items(), key=lambda camp: (camp[0][0], -len(camp[1])))
    text = [HEADING]
    brief: dict[str, list[int]] = {}
    for index, ((_, (lines, stack, remark)), ranks) in enumerate(camps):
        if index >= _SHOWN_IN_FULL or not lines:
            brief.setdefault("; ".join(filter(None, [*lines[-1:], remark])), []).extend(ranks)
            continue
        text.append(f"  {name_ranks(ranks)}" + (f" ({remark})" if remark else ""))
        text += [f"    {line}" for line in lines]
        if stack:
            text.append(textwrap.indent(stack, "    | ", lambda line: True))
    text += [f"  {name_ranks(ranks)}: {line}" for line, ranks in brief.items()]
    return "\n".join(text)


def without_record(traceback: str) -> str:
    """Cuts out a rank's own record, which would make equal failures look different."""
    return _RECORD.sub("", traceback)


def _likeness(record: Record) -> object:
    is_pair = work_of(record.work).category in (Category.SEND, Category.RECEIVE)
    return record.work, bool(record.end), record.device, is_pair and record.number


def _line(work: Work, newest: Record, older: list[Record]) -> str:
    numbers, is_open = str(newest.number), newest.number == ANY_MEMBER
    if work.category is Category.ITEM:  # Those between the first and the last went to any rank.
        numbers += f", the last of {len(older) + 1} here" * bool(older)
        older = []
    elif older and older[-1].number != newest.number:
        numbers = f"{older[-1].number}-{numbers}"
    what = {
        Category.SEND: f"send to rank {numbers}",
        Category.RECEIVE: "recv from any rank" if is_open else f"recv from rank {numbers}",
        Category.STEP: f"step {numbers}" + " (replay)" * (work.kind == "replay"),
        Category.UPKEEP: f"{work.kind} before step {numbers}",
        Category.ITEM: f"map item {numbers}",
    }.get(work.category, f"{work.kind} #{numbers}")
    if work.category in (Category.SEND, Category.RECEIVE) and work.kind[:1].isupper():
        what = _guarded_call(work, "any rank" if is_open else f"rank {numbers}")
    words = [
        what,
        work.name and f'"{repr(work.name)[1:-1]}"',
        work.data,
        f"({len(older) + 1} times)" if older and "-" not in numbers else "",
        # Whether a peer has yet been freed from the call is a matter of timing, so both read alike.
        "<- not completed" if work.failed or not newest.end else "",
    ]
    return " ".join(filter(None, words))


def _guarded_call(work: Work, peer: str) -> str:
    """MPI's calls go by their own names."""
    way = "to" if work.category is Category.SEND else "from"
    if not work.kind.startswith("Wait"):
        return f"{work.kind} {way} {peer}"
    return work.kind if peer == "any rank" else f"{work.kind} for a message {way} {peer}"
