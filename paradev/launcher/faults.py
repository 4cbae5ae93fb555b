"""Faults to inject into a job, and their written form: `kill:rank=2,step=40`."""

import json
import math
import operator
import random
import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

_KINDS = ("kill", "crash", "raise", "exit", "hang", "freeze", "delay")
_DEATHS = ("kill", "crash", "exit")
_WITH_MIDDLES = ("pair", "safe_point", "redistribution")
_FIRST = {"step": 0} | dict.fromkeys(("collective", "transfer", "recovery", *_WITH_MIDDLES), 1)
_KEYS = ("rank", *_FIRST, "midway", "seconds", "seed")
_MOST_FAULTS = 1000  # They travel in one variable, for which Linux takes 128 KiB.


@dataclass(frozen=True, repr=False)
class Fault:
    """Describes a failure to inject into one rank of a job, at one moment.

    `Fault("kill", rank=2, step=40)` means the same as `--fault kill:rank=2,step=40`. The kinds are:

    - `kill`: the rank dies of SIGKILL.
    - `crash`: it dies of SIGSEGV, with no core file.
    - `exit`: it calls `os._exit(1)`.
    - `raise`: it raises `RuntimeError`. That counts as your own, so a step does not retry it.
    - `hang`: the calling thread sleeps for ever, and the rank's other threads run on.
    - `freeze`: it is stopped by SIGSTOP, for `seconds` or else for ever.
    - `delay`: it sleeps for `seconds`.

    Give exactly one of `step`, `collective`, `transfer`, `recovery`, `pair`, `safe_point` and
    `redistribution`. All but steps count from 1 in each process, over all its devices. Calls that
    paradev makes for you count too, but opening a device does not. A fault fires once, even if its
    step is retried or replayed, or the job is restarted.

    ```python
    from paradev.testing import Fault

    faults = [Fault("kill", rank=2, step=40), Fault("delay", rank=0, collective=7, seconds=3)]
    ```
    """

    kind: str
    _: KW_ONLY
    rank: int
    """The rank at launch, which a shrink does not change. Spares follow the ranks."""
    step: int | None = None
    """It fires on entering the step with this number."""
    collective: int | None = None
    """It fires before the process's nth collective has sent anything."""
    transfer: int | None = None
    """It fires once the nth collective has begun to send, or at the end of a very short one."""
    recovery: int | None = None
    """It fires in the nth recovery, after the rank has voted and before it knows the outcome."""
    pair: int | None = None
    """It fires at the start of the nth send or receive. A `send_recv` is one of each."""
    safe_point: int | None = None
    """It fires before the rank has copied anything for its nth safe point."""
    redistribution: int | None = None
    """It fires before the rank has moved a block, the nth time that blocks are dealt again."""
    midway: bool = False
    """Moves a fault from the start of a pair call, safe point or redistribution to its middle."""
    seconds: float | None = None
    """How long a delay or a freeze lasts. A freeze without it lasts for ever."""

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise ValueError(f"the kind must be one of {', '.join(_KINDS)}, not {self.kind!r}")
        moments = [name for name in _FIRST if getattr(self, name) is not None]
        if len(moments) != 1:
            raise ValueError(f"give exactly one of {', '.join(f'{name}=' for name in _FIRST)}")
        for name, least in ("rank", 0), (moments[0], _FIRST[moments[0]]):
            value = getattr(self, name)
            if not hasattr(value, "__index__") or operator.index(value) < least:
                raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
            object.__setattr__(self, name, operator.index(value))
        if not isinstance(self.midway, bool):
            raise ValueError(f"midway must be True or False, not {self.midway!r}")
        if self.midway and moments[0] not in _WITH_MIDDLES:
            advice = ". Inside a collective, use transfer=" * (moments[0] == "collective")
            raise ValueError(f"midway goes with pair=, safe_point= or redistribution={advice}")
        if self.seconds is None:
            if self.kind == "delay":
                raise ValueError("a delay needs seconds=")
        elif self.kind not in ("delay", "freeze"):
            raise ValueError(f"seconds= goes with delay or freeze, not with {self.kind}")
        elif not 0 < self.seconds < math.inf:
            raise ValueError(f"seconds must be finite and above 0, not {self.seconds}")

    def __str__(self) -> str:
        words = (key if value is True else f"{key}={value}" for key, value in _settings(self))
        return f"{self.kind}:{','.join(words)}"

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in _settings(self))
        return f"Fault({self.kind!r}, {settings})"


def _settings(fault: Fault) -> list[tuple[str, object]]:
    given = ((key, value) for key, value in vars(fault).items() if key != "kind")
    return [(key, value) for key, value in given if value is not None and value is not False]


def kills(fault: Fault) -> bool:
    return fault.kind in _DEATHS


def stalls_for_ever(fault: Fault) -> bool:
    return fault.kind in ("hang", "freeze") and fault.seconds is None


def resolve(specs: Iterable[Fault | str], members: int) -> tuple[list[Fault], bool]:
    """Gives the faults for a job of that many members, and whether any was drawn at random."""
    faults: list[Fault] = []
    spent: set[int] = set()
    is_drawn = False
    for spec in [specs] if isinstance(specs, Fault | str) else specs:
        if len(faults) == _MOST_FAULTS:
            raise ValueError(f"a job may have {_MOST_FAULTS:,} faults at most")
        try:
            if isinstance(spec, str):
                fault, has_choice = _parse(spec, members, len(faults), spent)
                is_drawn |= has_choice
            elif isinstance(spec, Fault):
                fault = spec
            else:
                raise ValueError("it is neither a Fault nor a string")
            if fault.rank >= members:
                raise ValueError(f"the job's ranks are 0 to {members - 1}")
        except ValueError as error:
            raise ValueError(f"bad fault '{spec!s:.200}': {error!s:.300}") from None
        faults.append(fault)
        if kills(fault) or stalls_for_ever(fault):
            spent.add(fault.rank)
    return faults, is_drawn


def _parse(spec: str, members: int, place: int, spent: set[int]) -> tuple[Fault, bool]:
    kind, _, rest = spec.partition(":")
    texts = _split(rest)
    seed = texts.pop("seed", None)
    # Its place in the list keeps two faults with one seed from drawing alike.
    chance = random.Random(None if seed is None else f"{seed} {place}")
    settings: dict[str, Any] = {"midway": texts.pop("midway", None) is not None}
    has_choice = kind == "random"
    for key, text in sorted(texts.items()):
        if key == "seconds":
            try:
                settings[key] = float(text)
            except ValueError:
                raise ValueError(f"seconds must be a number, not {text!r}") from None
            continue
        span = range(members) if (key, text) == ("rank", "random") else _span(key, text)
        has_choice |= not text.isdigit()
        if key == "rank":
            if span[-1] >= members:
                raise ValueError(f"the job's ranks are 0 to {members - 1}")
            settings[key] = chance.choice([rank for rank in span if rank not in spent] or span)
        else:  # A range that starts too low is refused whatever the draw.
            settings[key] = span[0] if span[0] < _FIRST[key] else chance.choice(span)
    if seed is not None and not has_choice:
        raise ValueError("seed= needs something to draw, such as rank=random or step=0-99")
    return Fault(chance.choice(_DEATHS) if kind == "random" else kind, **settings), has_choice


def _split(settings: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    for setting in settings.split(","):
        key, equals, text = (part.strip() for part in setting.partition("="))
        if key == "midway" and equals:
            raise ValueError("midway takes no value: write it like kill:rank=2,pair=7,midway")
        if key != "midway" and not equals:
            raise ValueError("write it like kill:rank=2,step=40")
        if key not in _KEYS:
            raise ValueError(f"{key!r} is not one of {', '.join(_KEYS)}")
        if key in texts:
            raise ValueError(f"{key}= is given twice")
        texts[key] = text
    if "rank" not in texts:
        raise ValueError("rank= is missing")
    return texts


def _span(key: str, text: str) -> range:
    found = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)
    if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ValueError(f"{key} must be a whole number or a rising range, not {text!r}")
    return span


class FaultLog:
    """Knows which of a job's faults have fired. It outlasts restarts, so that each fires once."""

    def __init__(self, faults: list[Fault], on_fault: Callable[[Fault], None]) -> None:
        self._pending = dict(enumerate(faults))
        self._on_fault = on_fault

    @property
    def unfired(self) -> tuple[Fault, ...]:
        return tuple(self._pending.values())

    def for_ranks(self) -> str | None:
        """Gives the value of PARADEV_FAULTS, which `testing/injector.py` reads."""
        pending = [
            (index, dict(_settings(fault), kind=fault.kind))
            for index, fault in self._pending.items()
        ]
        return json.dumps(pending) if pending else None

    def fired(self, index: int) -> None:
        if fault := self._pending.pop(index, None):
            self._on_fault(fault)
