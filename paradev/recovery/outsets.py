"""Finding the fields that ranks begin with unequally, before one rank's replace the others'."""

from __future__ import annotations

from typing import Any, NamedTuple

from paradev.checkpoints import digest
from paradev.recovery import foreign
from paradev.recovery.flat import Flattener
from paradev.recovery.notices import KeyPath, Notices, name_path
from paradev.recovery.state import Store
from paradev.status import InvalidArgumentError, name_ranks
from paradev.values import containers


class Outset(NamedTuple):
    """The hashes of what a rank begins with."""

    values: dict[str, str]
    tensors: dict[KeyPath, str]


def outset_of(store: Store) -> Outset:
    flattener = Flattener(store.origins)
    values = {
        f"state.{name}": digest(flattener.plain(_without_models(value), (name,)))
        for name, value in store.fields.items()
    }
    tensors = {path: digest(component) for path, component in flattener.handles.items()}
    return Outset(values | {"the seed": str(store.seed)}, tensors)


def compare_outsets(outsets: dict[int, Outset], notices: Notices) -> None:
    if not outsets:
        return
    first, usual = next(iter(outsets.items()))
    for path, expected in usual.tensors.items():
        if odd := [
            r for r, each in outsets.items() if each.tensors.get(path, expected) != expected
        ]:
            raise InvalidArgumentError(
                f"{name_path(path)} is a ParallelTensor whose component on {name_ranks(odd)} "
                f"differs from that on rank {first}, but fields are the same on every rank. Put it "
                "in per_rank, or leave it out of the State if no step changes it.",
                odd,
            )
    names = [
        name
        for name, expected in usual.values.items()
        if any(each.values.get(name, expected) != expected for each in outsets.values())
    ]
    if names:
        notices.warn(
            "unequal",
            f"the ranks began with different values of {', '.join(names)}, and all go on with the "
            f"same: rank {first}'s, or a checkpoint's. What is each rank's own part belongs in "
            "per_rank. Random initial values do no harm, and one seed on all ranks ends this "
            "warning.",
        )


def _without_models(value: Any) -> Any:
    """Torch's modules and generators begin at random by default, and are no rank's part."""
    if containers.is_container(value):
        return containers.mapped(value, lambda _, item: _without_models(item))
    return None if foreign.is_live(value) and foreign.has_identity(value) else value
