"""Messages from block to block.

One round tells each rank who has something for it, and the data then goes only between those. It is
a collective, so it cannot meet the user's own sends. A message to a block of the same rank takes
the same way, or what arrives would depend on the number of ranks.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from paradev.collectives.call import Call
from paradev.recovery.blocks.field import BlockField
from paradev.recovery.blocks.keys import Key
from paradev.status import InvalidArgumentError
from paradev.transport.channels import Streams
from paradev.values import parcels
from paradev.values.arrays import Array
from paradev.values.leaves import Wrap


class _Heading(NamedTuple):
    """A message without its arrays. The keys are given by their places."""

    sender: int
    receiver: int
    skeleton: bytes | None
    layouts: list[parcels.Layout]


def exchange(
    call: Call, field: BlockField, messages: object, wrap: Wrap
) -> dict[Key, dict[Key, Any]]:
    size, keys = call.view.size, field.keys.all
    outgoing: defaultdict[int, list[_Heading]] = defaultdict(list)
    sends: Streams = [[] for _ in range(size)]
    for sender, receiver, value in _checked(field, messages, size):
        try:
            skeleton, layouts, arrays = parcels.pack(value)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"the message from {keys[sender]!r} to {keys[receiver]!r}: {error.message}"
            ) from error
        owner = field.keys.owner(keys[receiver], size)
        outgoing[owner].append(_Heading(sender, receiver, skeleton, layouts))
        sends[owner] += arrays

    coming: list[tuple[_Heading, list[Array]]] = []
    receives: Streams = [[] for _ in range(size)]
    for rank, headings in enumerate(_swap(call, outgoing)):
        for heading in headings:
            coming.append((heading, arrays := parcels.allocate(heading.layouts)))
            receives[rank] += arrays
    call.move(sends, receives)

    # Ranks own runs of the keys, so in the order of the ranks the senders are still sorted.
    inboxes: dict[Key, dict[Key, Any]] = {key: {} for key in field.values}
    for (sender, receiver, skeleton, layouts), arrays in coming:
        inboxes[keys[receiver]][keys[sender]] = parcels.unpack(skeleton, layouts, arrays, wrap)
    return inboxes


def _checked(field: BlockField, messages: object, size: int) -> list[tuple[int, int, object]]:
    """Lists the places of each message's sender and receiver, and its value, sorted by sender."""
    if not isinstance(messages, Mapping):
        raise InvalidArgumentError(
            f"messages must be a dict of values by (from_key, to_key), not {messages!r:.80}"
        )
    places, found = field.keys.places, []
    for pair, value in messages.items():
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise InvalidArgumentError(f"a message needs (from_key, to_key), not {pair!r:.80}")
        sender, receiver = pair
        if sender not in places or receiver not in places:
            way, key = ("goes to", receiver) if sender in places else ("comes from", sender)
            raise InvalidArgumentError(
                f"a message {way} {key!r:.80}, which is not a key of state.{field.name}: it is "
                f"{field}"
            )
        if sender not in field.values:
            raise InvalidArgumentError(
                f"a message comes from {sender!r}, which rank {field.keys.owner(sender, size)} "
                f"owns. Each rank sends only for the keys in its own state.{field.name}."
            )
        found.append((places[sender], places[receiver], value))
    return sorted(found, key=lambda message: message[0])


def _swap(call: Call, lists: Mapping[int, list[_Heading]]) -> list[list[_Heading]]:
    """Sends some ranks a list each, and gives the one from every rank, which may be empty."""
    rank, size = call.view.rank, call.view.size
    data = {to: np.frombuffer(pickle.dumps(each, 5), np.uint8) for to, each in lists.items()}
    lengths = call.share({to: len(each) for to, each in data.items()})
    receives = [[np.empty(theirs[rank], np.uint8)] if rank in theirs else [] for theirs in lengths]
    call.move([[data[to]] if to in data else [] for to in range(size)], receives)
    return [pickle.loads(theirs[0].data) if theirs else [] for theirs in receives]
