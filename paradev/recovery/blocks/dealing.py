"""Giving each rank its run of a field's blocks, from `make` or from the ranks that have them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from paradev.checkpoints import Encoded
from paradev.executor.context import Context
from paradev.recovery.blocks.field import BlockField, Values
from paradev.recovery.blocks.keys import Key
from paradev.status import InvalidArgumentError, minority, name_ranks, ranks_by_value

Terms = tuple[tuple[str, str], ...]


def terms_of(fields: Mapping[str, BlockField]) -> Terms:
    return tuple(field.terms for field in fields.values())


def check_terms(everyones: Sequence[Terms]) -> None:
    """Refuses block fields that are not the same on every rank."""
    by_rank = dict(enumerate(everyones))
    if odd := minority(by_rank):
        lines = [
            f"  {name_ranks(ranks)}  "
            + ("; ".join(f"{text}, keys' hash {keys[:8]}" for text, keys in terms) or "no blocks")
            for terms, ranks in ranks_by_value(by_rank).items()
        ]
        rule = "Every rank must list all the keys, in one order. A loop deals them among the ranks."
        heading = "steps: ranks disagree on the keys of the State's blocks"
        raise InvalidArgumentError("\n".join([heading, *lines, rule]), odd)


def made(context: Context, field: BlockField) -> Values:
    """Gives this rank's run as `make` gives it. Constant blocks that it has are not made again."""
    keys = field.keys.of_rank(context.group.rank, context.group.size)
    kept = {key: field.values[key] for key in keys if field.is_constant and key in field.values}
    return kept | field.make(context, [key for key in keys if key not in kept])


def moved(context: Context, field: BlockField) -> Values:
    """Gives this rank's run from the ranks that hold it now. It is collective.

    If the device's ranks do not hold every block, nor can recover it, all of them raise DATA_LOSS.
    """
    device, keys, own = context.device, field.keys, field.values
    first = keys.places[next(iter(own))] if own else 0
    runs = device.all_gather(range(first, first + len(own)), parts=True, name="blocks")
    held = set().union(*runs)
    if lost := [key for place, key in enumerate(keys.all) if place not in held]:
        if field.recover:
            return field.recover(lost)
        raise field.loss_error(lost)
    if len(held) < sum(map(len, runs)):
        raise InvalidArgumentError(
            f"several ranks hold the same blocks of state.{field.name}, since they ran this State "
            "on devices apart. Make a new State for the joint device."
        )
    hands: list[list[tuple[Key, Encoded]]] = [[] for _ in runs]
    for key in own:
        if (owner := keys.owner(key, len(runs))) != device.rank:
            hands[owner].append((key, field.pack(key)))
    arrived = []
    if len(runs) > 1:
        arrived = [
            pair for hand in device.all_to_all(hands, parts=True, name="blocks") for pair in hand
        ]
    return own | field.unpack(context, (arrived.pop() for _ in range(len(arrived))))
