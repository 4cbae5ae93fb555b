"""`Blocks` and `Tiles`: what the user gives to a State, and then finds there."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

from paradev.recovery.blocks import gathering, layout
from paradev.recovery.blocks.field import BlockField, Values
from paradev.recovery.blocks.keys import Key, Keys
from paradev.status import FailedPreconditionError, InvalidArgumentError


class _KeyList(list[Key]):
    """A list that cannot be changed, so that all who ask can be given the same one."""

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise TypeError("the keys of blocks are fixed. Change a copy: list(blocks.all_keys)")

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[type, tuple[list[Key]]]:
        return list, (list(self),)


class Blocks(Mapping[Key, Any]):
    """A field of a `State` that is cut into a fixed set of blocks, whatever the number of ranks.

    ```python
    state = paradev.State({"walks": paradev.Blocks(8, lambda key: [0.0]), "total": 0.0})
    for step in device.steps(state, count=5):
        with step:
            for key, walk in state.walks.items():
                walk.append(walk[-1] + step.rng_for(key).normal())
            state.total = step.sum(lambda key: state.walks[key][-1], state.walks)
    walks = state.walks.gather()
    ```

    Once a loop has dealt the blocks, the field reads as a dict of this rank's own, which may be
    empty. They are assigned, changed in place and rolled back as fields are.

    - `keys` is a count, or a list of ints, strings or tuples of them. Every rank passes them all,
      and gets a run of neighbours.
    - `make(key)` gives a block's first value, on its first owner. That is anything which a State
      can hold, and it is copied in. It must depend only on the key, and make no collectives.
    - `constant` blocks, such as input data, cannot be changed. They are never held or saved, since
      their next owner makes them again.
    """

    def __init__(
        self, keys: int | Iterable[Key], make: Callable[[Any], object], *, constant: bool = False
    ) -> None:
        if not callable(make):
            raise InvalidArgumentError(f"make must be a function of a key, not {make!r:.80}")
        checked = keys if isinstance(keys, Keys) else Keys.listed(keys)
        self._field = BlockField("", checked, make, bool(constant))

    def _named(self, name: str) -> Self:
        """Gives the like of it for one field of one State. So one may be given to several."""
        given = self._field
        if given.context and not given.is_constant:
            raise InvalidArgumentError(
                f"the blocks given for state.{name} are those of another State, which has run. To "
                "begin from their values, give Blocks(old.all_keys, lambda key: old[key])."
            )
        named = copy.copy(self)
        named._field = BlockField(name, given.keys, given.maker, given.is_constant)
        return named

    @property
    def _dealt(self) -> BlockField:
        """The inside, if it has this rank's blocks. To seem empty would give wrong numbers."""
        field = self._field
        if field.context is None:
            if not field.name:
                raise FailedPreconditionError(
                    f"{field} only describes blocks. Give it to a State, as in State({{'u': "
                    "blocks}), and use state.u in the loop."
                )
            field.dealt_context()
        return field

    @functools.cached_property
    def all_keys(self) -> list[Key]:
        """The keys of all ranks' blocks, in order."""
        return _KeyList(self._field.keys.all)

    def gather(self, root: int = 0) -> Any:
        """Gives `root` a copy of all blocks as a dict, or of tiles as the whole array.

        ```python
        state = paradev.State({"u": paradev.Tiles((2, 2), lambda key: np.full((3, 3), key[0]))})
        for step in device.steps(state, count=1):
            with step:
                pass
        whole = state.u.gather()
        assert whole is None if device.rank else whole.shape == (6, 6)
        ```

        It is collective, on the device of the State's last loop, and gives the other ranks None.
        """
        return gathering.gather(self._dealt, root)

    def update(self, blocks: Values | Iterable[tuple[Key, object]]) -> None:
        """Assigns several of this rank's blocks, or none if one is refused."""
        blocks = dict(blocks)
        for key, value in blocks.items():
            self._check_assignment(key, value)
        for key, value in blocks.items():
            self[key] = value

    def __getitem__(self, key: Key) -> Any:
        try:
            return self._field.values[key]
        except KeyError:
            raise KeyError(self._why_absent(key)) from None

    def __setitem__(self, key: Key, value: object) -> None:
        self._check_assignment(key, value)
        self._field.values[key] = value

    def __delitem__(self, key: Key) -> NoReturn:
        raise InvalidArgumentError(
            f"the keys of state.{self._dealt.name} are fixed. Assign None or an empty value."
        )

    def __contains__(self, key: object) -> bool:
        return key in self._dealt.values

    def __iter__(self) -> Iterator[Key]:
        return iter(self._dealt.values)

    def __reversed__(self) -> Iterator[Key]:
        return reversed(self._dealt.values)

    def __len__(self) -> int:
        return len(self._dealt.values)

    def __repr__(self) -> str:
        field = self._field
        return f"<{field}, {f'{len(field.values)} on this rank' if field.context else 'not dealt'}>"

    def _check_assignment(self, key: Key, value: object) -> None:
        field = self._field
        if key not in field.values:
            raise InvalidArgumentError(f"cannot assign: {self._why_absent(key)}")
        if field.is_constant:
            raise InvalidArgumentError(
                f"cannot assign to state.{field.name}[{key!r}]: the blocks are constant, so their "
                "next owner would make them anew. Leave out constant=True."
            )

    def _why_absent(self, key: Key) -> str:
        field = self._dealt
        if key not in field.keys.places:
            return f"state.{field.name} has no block {key!r:.80}: it is {field}"
        return (
            f"state.{field.name}[{key!r}] is on rank {field.keys.owner(key, len(field.peers))}. "
            f"`for key in state.{field.name}` gives this rank's keys, and step.exchange "
            "reaches the others."
        )


class Tiles(Blocks):
    """`Blocks` that tile one array. Their keys are the index tuples in `grid`, in C order.

    ```python
    state = paradev.State({"u": paradev.Tiles((2, 3), lambda key: np.zeros((4, 5)))})
    for step in device.steps(state, count=1):
        with step:
            for key in state.u:
                row, column = state.u.offset(key)
                state.u[key] = state.u[key] + np.arange(row, row + 4)[:, None]
    ```

    Tiles are numpy arrays of one dtype. They may be uneven, but those with the same index on an
    axis have the same length on it. Axes beyond those of the grid are not cut. A step may change
    their shapes, if they fit together again at its end.
    """

    def __init__(
        self, grid: int | Sequence[int], make: Callable[[Any], object], *, constant: bool = False
    ) -> None:
        super().__init__(Keys.of_grid(grid), make, constant=constant)  # type: ignore[arg-type]

    def offset(self, key: tuple[int, ...]) -> tuple[int, ...]:
        """Gives the index in the whole array at which a tile begins, whichever rank has it.

        After a change of shapes, it is new from the next `padded`, `gather`, step or loop.
        """
        field = self._dealt
        if key not in field.keys.places:
            raise InvalidArgumentError(self._why_absent(key))
        assert field.layout
        return field.layout.offset(key)

    def __setitem__(self, key: Key, value: Any) -> None:
        self._check_assignment(key, value)
        field = self._field
        old = field.values[key]
        if value.shape != old.shape or value.dtype != old.dtype:
            field.is_reshaped = True
        field.values[key] = value

    def _check_assignment(self, key: Key, value: object) -> None:
        super()._check_assignment(key, value)
        layout.check_tile(self._field.name, self._field.keys, key, value)
