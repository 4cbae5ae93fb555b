"""Finds a device's config, and carries one from a launcher to its ranks.

What travels is the plain form, so a rank needs neither the file nor protobuf.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import os
import warnings
from pathlib import Path

from paradev.config.layout import Layout
from paradev.config.settings import Config, DeviceOptions, Ignored, Placement
from paradev.status import InvalidArgumentError, StatusError

VARIABLE = "PARADEV_CONFIG"
SHARED_IDENTITY = {
    "job_name, task_index": "every rank got the same, so each one's task follows from its rank"
}

_PACKED = "paradev-config-"
_VERSION = "1"
_LONGEST_VALUE = 100_000  # Linux takes 128 KiB in one variable.
_MOST_NAMED = 100


def load(source: object) -> Config:
    """Reads a message, bytes, text, a path or the plain form. None stands for the variable."""
    if isinstance(source, Config):
        return source
    if source is not None:
        return _parse(source)
    if not (value := os.environ.get(VARIABLE)):
        return Config()
    try:
        return _unpack(value) if value.startswith(_PACKED) and "=" in value else _parse(value)
    except StatusError as error:
        raise type(error)(f"{VARIABLE}: {error.message}") from None


def for_environment(path: str | os.PathLike[str]) -> str:
    """Checks a file, warns of its idle fields, and gives the value of PARADEV_CONFIG for a job."""
    config = _parse(Path(path))
    plain = {
        "options": dataclasses.asdict(config.options),
        "jobs": config.layout and config.layout.jobs,
    }
    value = f"{_PACKED}{_VERSION}={base64.urlsafe_b64encode(json.dumps(plain).encode()).decode()}"
    if len(value) > _LONGEST_VALUE:
        raise InvalidArgumentError(
            f"the cluster in {path} has too many jobs to pass in the environment. Have the script "
            "give the file to ParallelDevice(config=...)."
        )
    is_shared = config.task and config.layout and config.layout.size > 1
    warn_of(config.ignored | (SHARED_IDENTITY if is_shared else {}), "config")
    return value


def warn_of(ignored: Ignored, whole: str) -> None:
    lines = [f"  {name:.200}: {why}" for name, why in ignored.items()]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"  and {len(lines) - _MOST_NAMED} more"]
    if lines:
        # Always from this line, so that Python shows it once however many devices are opened.
        heading = f"paradev cannot honour these fields of the {whole}:"
        warnings.warn("\n".join([heading, *lines]), stacklevel=1)


def _parse(source: object) -> Config:
    from paradev.config import messages  # Late, since it imports protobuf.

    return messages.of_config(source)


def _unpack(value: str) -> Config:
    version, _, packed = value.removeprefix(_PACKED).partition("=")
    if version != _VERSION:
        raise InvalidArgumentError("the value was packed by another version of paradev")
    try:
        plain = json.loads(base64.urlsafe_b64decode(packed))
        options = plain["options"] | {"placement": Placement(plain["options"]["placement"])}
        jobs = tuple((name, count) for name, count in plain["jobs"] or ())
        return Config(DeviceOptions(**options), Layout(jobs) if jobs else None)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InvalidArgumentError(f"the packed value is damaged: {error!r}") from None
