"""Whether the ranks' calls match, from a note of 24 bytes that each gives to all.

A note has a hash of the facts that must be equal, such as the root, and two *balances*: of sizes
and of patterns. A rank adds to them what it sends and takes away what it expects, with a weight for
each pair of ranks. So the balances of all ranks sum to 0 if every block meets its match, whatever
the collective. Only if they do not do the ranks tell each other the details.

native/courier.c writes and judges the same notes.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from mpi4py import MPI

from paradev.collectives.call import Call
from paradev.collectives.failures import errors
from paradev.guard.buffers import Block
from paradev.guard.communicators import Guarded, Settled
from paradev.guard.signatures import UNSIZED, UNTYPED
from paradev.native import _native
from paradev.status import InvalidArgumentError, minority

NOTE = struct.Struct("=QQII")
UNREAD, NOT_PLAIN, NOT_ENCLOSED = 4, 8, 16
"""The flags of a note, after those of a signature. What one rank sets holds for all."""

_OP_NAMES = {
    op.handle: name for name, op in vars(MPI).items() if isinstance(op, MPI.Op) and name.isupper()
}
USERS_OP = "a user's op"
_EARLIER = "number of nonblocking collectives so far"
_SHOWN_BLOCKS = 8

Edge = tuple[int, Block]
"""A block, and the place that it goes to or comes from."""


@dataclass(slots=True)
class Claim:
    """What one rank says of a collective."""

    facts: dict[str, int | str] = field(default_factory=dict)
    sends: Sequence[Edge] = ()
    receives: Sequence[Edge] = ()
    transfer: Callable[[_native.Carrier], None] | None = None
    """Moves the data paradev's way, if this rank's buffers allow that."""
    flags: int = 0
    is_reduction: bool = False
    op: str | None = None
    """Enters the patterns and not the facts, for calls in which some ranks cannot name theirs."""

    def note(self, guarded: Guarded, flags: int | None = None) -> bytes:
        """Without flags, it is that of a call on buffers. Only native code encloses their data."""
        if flags is None:
            flags = NOT_ENCLOSED | (0 if self.transfer else NOT_PLAIN)
        own, sizes, patterns = guarded.place, 0, 0
        salt = _native.fingerprint(0, self.op) if self.op else 0
        weighed = [(_weight(own, place), block) for place, block in self.sends]
        weighed += [(-_weight(place, own), block) for place, block in self.receives]
        for weight, block in weighed:
            if size := block.size:
                sizes += weight * size
                patterns += weight * (block.type.pattern + salt)
                flags |= block.type.wildcards
        facts = _native.fingerprint(guarded.express.issued, *self.facts.values())
        return NOTE.pack(facts, sizes % 2**64, patterns % 2**32, flags | self.flags)


def _weight(sender: int, receiver: int) -> int:
    return _native.fingerprint(1, sender, receiver) | 1


def name_of(op: MPI.Op) -> str:
    return _OP_NAMES.get(op.handle, USERS_OP)


def judge(notes: Iterable[bytes | bytearray]) -> int | None:
    """Gives the flags that any rank has set, or None if the calls do not match."""
    facts, sizes, patterns, each = zip(*map(NOTE.unpack_from, notes), strict=True)
    flags: int = functools.reduce(operator.or_, each)
    if flags & UNREAD:
        return flags
    are_sizes_off = sum(sizes) % 2**64 and not flags & UNSIZED
    are_patterns_off = sum(patterns) % 2**32 and not flags & UNTYPED
    return None if len(set(facts)) > 1 or are_sizes_off or are_patterns_off else flags


def settle(guarded: Guarded, call: Call, claim: Claim, notes: Iterable[bytes]) -> int:
    """Gives the flags of a blocking call, or has every rank raise the same error."""
    if (flags := judge(notes)) is None:
        own = account_of(call.kind, claim, call.site, guarded.express.issued)
        raise Settled(mismatch_error(guarded, call.watch.label, call.share(own)))
    return flags


def check(guarded: Guarded, kind: str, claim: Claim) -> None:
    """Returns when every rank has come with a matching call."""
    guarded.run(
        kind, lambda call: settle(guarded, call, claim, call.share_bytes(claim.note(guarded)))
    )


class Account(NamedTuple):
    """A claim as it travels, to be shown in an error."""

    kind: str
    facts: dict[str, int | str]
    sends: list[Edge]
    receives: list[Edge]
    is_reduction: bool
    site: str


def account_of(kind: str, claim: Claim, site: str, earlier: int) -> Account:
    sends, receives = (
        [(place, block._replace(data=None)) for place, block in edges]
        for edges in (claim.sends, claim.receives)
    )
    facts = {_EARLIER: earlier, **claim.facts} | ({"op": claim.op} if claim.op else {})
    return Account(kind, facts, sends, receives, claim.is_reduction, site)


def mismatch_error(guarded: Guarded, label: str, by_place: list[Account]) -> InvalidArgumentError:
    """Words the first difference. It names ranks as the job does, and blames the minority."""
    members = guarded.company.members(guarded.members)
    accounts = dict(zip(members, by_place, strict=True))
    topic, culprits, advice = _first_difference(accounts, members)
    rows = {rank: (_summary(account, topic), account.site) for rank, account in accounts.items()}
    message = f"{label}: ranks disagree on the {topic}\n{errors.table(rows)}\n{advice}"
    return InvalidArgumentError(message, culprits)


def _first_difference(
    accounts: Mapping[int, Account], members: list[int]
) -> tuple[str, list[int], str]:
    in_order = "Every rank must make the same collectives in the same order."
    for topic in dict.fromkeys(fact for account in accounts.values() for fact in account.facts):
        said = {rank: each.facts[topic] for rank, each in accounts.items() if topic in each.facts}
        if odd := minority(said):
            is_order = topic in (_EARLIER, "collective")
            return topic, odd, in_order if is_order else f"Every rank must pass the same {topic}."
    if all(account.is_reduction for account in accounts.values()):
        blocks = {rank: account.sends[0][1] for rank, account in accounts.items()}
        odd = minority({rank: block.type.pattern for rank, block in blocks.items()})
        topic = "datatype" if odd else "count"
        odd = odd or minority({rank: block.size for rank, block in blocks.items()})
        return topic, odd, f"Every rank must pass the same {topic}."
    sent: dict[tuple[int, int], list[Block]] = {}
    expected: dict[tuple[int, int], list[Block]] = {}
    for rank, account in accounts.items():
        for place, block in account.sends:
            sent.setdefault((rank, members[place]), []).append(block)
        for place, block in account.receives:
            expected.setdefault((members[place], rank), []).append(block)
    for pair in sorted(sent.keys() | expected.keys()):
        for given, wanted in zip_longest(sent.get(pair, []), expected.get(pair, [])):
            if not _match(given, wanted):
                advice = "Rank {} sends {} to rank {}, which expects {}."
                advice = advice.format(pair[0], _shown([given]), pair[1], _shown([wanted]))
                return "type signature" if given and wanted else "root", sorted({*pair}), advice
    return "arguments", [], "Every rank must make the same call."


def _match(given: Block | None, wanted: Block | None) -> bool:
    if not (given and wanted):
        return not any(block and block.size for block in (given, wanted))
    wildcards = given.type.wildcards | wanted.type.wildcards
    is_alike = given.type.pattern == wanted.type.pattern or wildcards & UNTYPED or not given.size
    return bool(wildcards & UNSIZED or (given.size == wanted.size and is_alike))


def _summary(account: Account, topic: str) -> str:
    """A call in a few words, like `Gather(sends 4 INT, expects 3 INT, root=0)`."""
    sends, receives = ([block for _, block in edges] for edges in (account.sends, account.receives))
    if account.is_reduction:
        words = [_shown(sends)]
    else:
        sides = ("sends", sends), ("expects", receives)
        words = [f"{verb} {_shown(blocks)}" for verb, blocks in sides if blocks]
    hidden = _EARLIER, "collective"
    words += [f"{name}={value}" for name, value in account.facts.items() if name not in hidden]
    after = f" after {account.facts[_EARLIER]}" if topic == _EARLIER else ""
    return f"{account.kind}({', '.join(words)}){after}"


def _shown(blocks: Sequence[Block | None]) -> str:
    words = [f"{block.items} {block.type.name}" if block else "nothing" for block in blocks]
    if len(set(words)) == 1:
        return words[0]
    return f"[{', '.join(words[:_SHOWN_BLOCKS])}{', ...' if words[_SHOWN_BLOCKS:] else ''}]"
