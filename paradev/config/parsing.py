"""Turns a source into one of our messages, and names the fields that our schema lacks.

Nothing in protobuf's bytes or text says which message they hold, so that is told from the fields.
"""

from __future__ import annotations

import contextlib
import difflib
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from paradev.config import sources
from paradev.config.schema_pb2 import ServerDef
from paradev.config.tokens import MOST_BYTES, Tokens
from paradev.status import InvalidArgumentError

Kinds = Sequence[type[Message]]
Path = tuple[str, ...]

_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_VALUE_START = re.compile(r"""[\w"'+\-.{<\[]""")
_DEEPEST = 64
_LONGEST_LOOKALIKE = 4096
_MOST_PARTS = 20_000
_MOST_SPELLINGS = 100
_UNKNOWN = "paradev has no such field"


class Parsed(NamedTuple):
    message: Any
    unknown: dict[str, str]
    """What to tell the user, by the path of the field."""


def parse(source: object, kinds: Kinds) -> Parsed:
    """The first of `kinds` is taken unless the fields speak for another."""
    title = kinds[0].DESCRIPTOR.name
    if isinstance(source, Message):
        return _convert(source, kinds)
    data, place = sources.read(source, title)
    if _CONTROL_BYTES.search(data):
        _check_size(data, title + place)
        if binary := _parse_binary(data, kinds):
            return binary
        problem = "it is neither that message's bytes nor UTF-8 text"
    else:
        try:
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
            return _parse_text(Tokens(text, f"the {title}{place}"), kinds)
        except (text_format.ParseError, UnicodeDecodeError) as error:
            binary = _parse_binary(data, kinds) if len(data) <= _LONGEST_LOOKALIKE else None
            if binary and not binary.unknown:  # A timeout of 100 ms, in binary, reads "Xd".
                return binary
            problem = str(error)
    raise InvalidArgumentError(f"Unparseable {title}{place}: {problem}")


def _check_size(data: bytes, what: str) -> None:
    if len(data) > MOST_BYTES:
        raise InvalidArgumentError(f"the {what} is no text, and over the limit of 1 MiB for bytes")


def _convert(message: Message, kinds: Kinds) -> Parsed:
    """Also takes TensorFlow's message of the same name, whose descriptor names its own fields."""
    for kind in kinds:
        if kind.DESCRIPTOR.name == message.DESCRIPTOR.name:
            _check_size(data := message.SerializeToString(), kind.__name__)
            return _with_unknown(kind.FromString(data), message.DESCRIPTOR)
    expected = " or a ".join(kind.DESCRIPTOR.name for kind in kinds)
    raise InvalidArgumentError(f"expected a {expected}, not a {message.DESCRIPTOR.name}")


def _parse_binary(data: bytes, kinds: Kinds) -> Parsed | None:
    readings = []
    for kind in kinds:
        with contextlib.suppress(DecodeError):
            readings.append(_with_unknown(kind.FromString(data), kind.DESCRIPTOR))

    def misfit(reading: Parsed) -> tuple[bool, int]:
        # A cluster also parses as a ConfigProto's device_count, with a job for its key.
        jobs = reading.message.cluster.job if isinstance(reading.message, ServerDef) else []
        return not any(job.name or job.tasks for job in jobs), len(reading.unknown)

    return min(readings, key=misfit, default=None)


def _with_unknown(message: Any, names: Any) -> Parsed:
    found: dict[str, str] = {}
    count = 0
    for part, part_names, prefix in _parts(message, names, ""):
        unknown: Any = UnknownFieldSet(part)
        if (count := count + 1 + len(unknown)) > _MOST_PARTS:
            raise InvalidArgumentError(
                f"the config is over the limit of {_MOST_PARTS:,} jobs and unknown fields"
            )
        known = {} if part_names is part.DESCRIPTOR else part_names.fields_by_number
        for number in sorted({field.field_number for field in unknown}):
            name = known[number].name if number in known else f"<field {number}>"
            found[prefix + name] = _UNKNOWN
    return Parsed(message, found)


def _parts(message: Any, names: Any, prefix: str) -> Iterator[tuple[Any, Any, str]]:
    """The message and those inside it, each with the descriptor that names its fields."""
    yield message, names, prefix
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            inner = names.fields_by_number.get(field.number, field).message_type
            for part in [value] if isinstance(value, Message) else value:
                yield from _parts(part, inner, f"{prefix}{field.name}.")


def _parse_text(tokens: Tokens, kinds: Kinds) -> Parsed:
    if tokens.words[:1] == ["{"]:
        raise text_format.ParseError(
            "it looks like JSON. Write protobuf text, as in `operation_timeout_in_ms: 30000`."
        )
    try:
        paths = dict.fromkeys(_field_paths(tokens.words))
        outermost = {path[0] for path in paths}
        kind = max(kinds, key=lambda k: len(outermost.intersection(k.DESCRIPTOR.fields_by_name)))
        message = text_format.Parse("\n".join(tokens.words), kind(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise text_format.ParseError(tokens.located(str(error))) from None
    unknown: dict[str, str] = {}
    for path in paths:
        if (known := _siblings_of_unknown(path, kind.DESCRIPTOR)) is not None:
            is_shown = len(unknown) < _MOST_SPELLINGS
            close = is_shown and difflib.get_close_matches(path[-1][:200], list(known), 1, 0.85)
            unknown[".".join(path)] = f"{_UNKNOWN}; did you mean {close[0]}?" if close else _UNKNOWN
    return Parsed(message, unknown)


def _field_paths(words: list[str]) -> Iterator[Path]:
    """Of every field that the text sets. protobuf skips unknown ones without saying which."""
    path = [""]
    for line, (previous, token) in enumerate(itertools.pairwise(["", *words, ""])):
        # For an unknown field, protobuf's own error would have no position.
        if previous == ":" and not _VALUE_START.match(token):
            raise text_format.ParseError('Expected a value after ":".', line, 1)
        if token in (":", "{", "<") and previous.isidentifier():
            path[-1] = previous
            yield tuple(path)
        if token in ("{", "<"):
            path.append("")
            if len(path) > _DEEPEST:
                raise text_format.ParseError("Messages are nested too deeply.", line + 1, 1)
        elif token in ("}", ">") and len(path) > 1:
            path.pop()


def _siblings_of_unknown(path: Path, descriptor: Any) -> Any:
    """The fields by name. None for a field that we know, or that lies inside an unknown one."""
    for name in path[:-1]:
        field = descriptor.fields_by_name.get(name)
        if not field or not field.message_type:
            return None
        descriptor = field.message_type
    return None if path[-1] in descriptor.fields_by_name else descriptor.fields_by_name
