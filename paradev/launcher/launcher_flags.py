"""Sorts the flags of `paradev run` that belong to MPI's launcher."""

import difflib
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from paradev.launcher.spec import LaunchError

Flag = tuple[str, ...]
"""Its name, and then its values."""

# Both launchers take most names after one dash or two, so these have none.
_SETTINGS = ("mca", "gmca", "omca", "prtemca", "pmixmca")
_VARIABLES = ("x", "genv", "env")
_ROUTES = (
    *("prefix", "launch-agent", "tune", "launcher-exec", "iface", "rmk", "localhost"),
    *("bootstrap", "bootstrap-exec", "bootstrap-exec-args"),
)
_TWO_VALUES = {*_SETTINGS, "genv", "env"}
_ONE_VALUE = {
    *("x", *_ROUTES, "bind-to", "map-by", "rank-by", "cpu-list", "cpu-set", "cpus-per-proc"),
    *("N", "npernode", "npersocket", "ppn", "rankfile", "membind", "gpus-per-proc", "display"),
    *("with-ft", "runtime-options", "timeout", "tmpdir", "output", "genvlist", "envlist"),
    *("perhost", "binding", "cpu-bind"),
}
_OURS_INSTEAD = {
    **dict.fromkeys(["np", "n", "c"], "use -n"),
    **dict.fromkeys(["H", "host", "hosts"], "use --hosts"),
    **dict.fromkeys(["f", "hostfile", "machinefile", "default-hostfile"], "use --hostfile"),
    **dict.fromkeys(["wd", "wdir"], "ranks start in the working folder of `paradev run`"),
    "launcher": "--launcher names mpiexec itself; set HYDRA_LAUNCHER to say how it reaches hosts",
}


def set_aside(words: Sequence[str], own: Mapping[str, bool]) -> tuple[list[str], list[Flag]]:
    """Splits the command's words. `own` says of each of our flags whether it takes a value."""
    kept: list[str] = []
    flags: list[Flag] = []
    rest = iter(words)
    for word in rest:
        flag, equals, _ = word.partition("=")
        if word in ("-", "--", "-m") or not word.startswith("-"):
            kept += [word, *rest]
        elif flag in own:
            kept += [word, *itertools.islice(rest, int(own[flag] and not equals))]
        elif word[:2] in own and word[2:].isdigit():  # -n4
            kept.append(word)
        else:
            name = flag.lstrip("-")
            count = 2 if name in _TWO_VALUES else int(name in _ONE_VALUE)
            if not count:
                _refuse_if_meant_for_us(flag, own)
            given = word.split("=", 1) if count else [word]
            flags.append((*given, *itertools.islice(rest, count + 1 - len(given))))
            if len(flags[-1]) <= count:
                raise LaunchError(f"{flag} takes {'a name and ' * (count - 1)}a value")
    return kept, flags


def take_variables(
    flags: Iterable[Flag], env: Mapping[str, str]
) -> tuple[list[Flag], dict[str, str]]:
    """Moves `-x` and its kin out of the flags and into `env`, all of which the ranks get."""
    others, env = [], dict(env)
    for flag in flags:
        if _name(flag) not in _VARIABLES:
            others.append(flag)
            continue
        variable, equals, value = "=".join(flag[1:]).partition("=")
        if equals and variable:
            env[variable] = value
    return others, env


def has(flags: Iterable[Flag], *names: str) -> bool:
    return any(_name(flag) in names for flag in flags)


def settings(flags: Iterable[Flag]) -> set[str]:
    """Names the MCA parameters that the flags set."""
    return {flag[1] for flag in flags if _name(flag) in _SETTINGS}


def for_reaching_hosts(flags: Iterable[Flag]) -> list[Flag]:
    """Leaves out the flags that place ranks or change their output."""
    return [flag for flag in flags if _name(flag) in (*_SETTINGS, *_ROUTES, "noprefix")]


def _name(flag: Flag) -> str:
    return flag[0].lstrip("-").partition("=")[0]


def _refuse_if_meant_for_us(flag: str, own: Collection[str]) -> None:
    name = flag.lstrip("-")
    if advice := _OURS_INSTEAD.get(name):
        raise LaunchError(f"{flag} is not passed to the launcher: {advice}")
    ours = {option.lstrip("-"): option for option in own if option.startswith("--")}
    close = difflib.get_close_matches(name.lower(), ours, 1, 0.75)
    if close := close or [other for other in ours if len(name) > 2 and other.startswith(name)]:
        raise LaunchError(f"there is no option {flag}. Did you mean {ours[close[0]]}?")
