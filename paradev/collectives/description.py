"""What each rank passed to a call, put into words when the call has failed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from paradev.status import minority, name_ranks, ranks_by_value
from paradev.values.nests import Leaf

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


class Description(NamedTuple):
    facts: dict[str, str]
    """On which ranks must agree, the most basic first."""
    leaves: dict[str, Leaf] | None = None
    """By path. None where a rank need not pass anything."""
    site: str = ""
    has_free_rows: bool = False

    @property
    def summary(self) -> str:
        """Like `all_reduce(float32[128, 10], op=sum)`."""
        leaves = [f"{path} {leaf}".strip() for path, leaf in (self.leaves or {}).items()]
        if len(leaves) > _SHOWN_LEAVES:
            leaves[_SHOWN_LEAVES:] = [f"{len(leaves) - _SHOWN_LEAVES} more"]
        facts = [f"{key}={value}" for key, value in self.facts.items() if key != "collective"]
        return f"{self.facts['collective']}({', '.join(leaves + facts)})"


def label(kind: str | None, number: int, name: object) -> str:
    return f"{kind} #{number}" + ("" if name is None else f' "{name}"')


def table(rows: Mapping[int, tuple[str, str]]) -> str:
    """Each rank's text and call site, with equal rows merged."""
    groups = ranks_by_value(rows)
    who = max(len(name_ranks(ranks)) for ranks in groups.values())
    what = max(len(text) for text, _ in groups)
    return "\n".join(
        f"  {name_ranks(ranks):{who}}  {text:{what}}  {site}".rstrip()
        for (text, site), ranks in groups.items()
    )


class Disagreement(NamedTuple):
    topic: str
    text: str
    dissenters: list[int]


def disagreement(descriptions: Mapping[int, Description]) -> Disagreement:
    """Explains the first thing on which ranks differ. The dissenters are the minority."""
    topic, subject, values, shown = _first_difference(descriptions)
    rows = {rank: (shown[rank], descriptions[rank].site) for rank in values}
    advice = _ADVICE.get(topic, f"Every rank must pass the same {topic}.")
    if topic in _LEAF_TOPICS and any(d.has_free_rows for d in descriptions.values()):
        advice += " For values that cannot be joined, pass parts=True."
    text = f"ranks disagree on the {topic}{subject}\n{table(rows)}\n{advice}"
    return Disagreement(topic, text, minority(values))


def _first_difference(
    descriptions: Mapping[int, Description],
) -> tuple[str, str, Mapping[int, object], Mapping[int, str]]:
    def differ(values: Mapping[int, object]) -> bool:
        return len(set(values.values())) > 1

    summaries = {rank: description.summary for rank, description in descriptions.items()}
    first = ["count of failed ops", "step", "thread"]
    for topic in first + [key for d in descriptions.values() for key in d.facts]:
        facts = {rank: d.facts.get(topic) for rank, d in descriptions.items()}
        if differ(facts):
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
