"""Turns a source into one of our messages, and names the fields that our schema lacks.

Nothing in protobuf's bytes or text says which message they hold, so that is told from the fields.
"""

from __future__ import annotations

import contextlib
import difflib
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from paradev.config import sources
from paradev.config.schema_pb2 import ServerDef
from paradev.status import InvalidArgumentError

Kinds = Sequence[type[Message]]
Path = tuple[str, ...]

_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_VALUE_START = re.compile(r"""[\w"'+\-.{<\[]""")
_DEEPEST = 64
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
    binary = _parse_binary(data, kinds)
    if _CONTROL_BYTES.search(data):
        if binary:
            return binary
        problem = "it is neither that message's bytes nor UTF-8 text"
    else:
        try:
            return _parse_text(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read(), kinds)
        except (text_format.ParseError, UnicodeDecodeError) as error:
            if binary and not binary.unknown:  # A timeout of 100 ms, in binary, reads "Xd".
                return binary
            problem = _located(str(error))
    raise InvalidArgumentError(f"Unparseable {title}{place}: {problem}")


def _convert(message: Message, kinds: Kinds) -> Parsed:
    """Also takes TensorFlow's message of the same name, whose descriptor names its own fields."""
    for kind in kinds:
        if kind.DESCRIPTOR.name == message.DESCRIPTOR.name:
            ours = kind.FromString(sources.read(message.SerializeToString(), kind.__name__).data)
            return Parsed(ours, dict.fromkeys(_unknown_numbers(ours, message.DESCRIPTOR), _UNKNOWN))
    expected = " or a ".join(kind.DESCRIPTOR.name for kind in kinds)
    raise InvalidArgumentError(f"expected a {expected}, not a {message.DESCRIPTOR.name}")


def _parse_binary(data: bytes, kinds: Kinds) -> Parsed | None:
    readings = []
    for kind in kinds:
        with contextlib.suppress(DecodeError):
            message = kind.FromString(data)
            unknown = dict.fromkeys(_unknown_numbers(message, kind.DESCRIPTOR), _UNKNOWN)
            readings.append(Parsed(message, unknown))

    def misfit(reading: Parsed) -> tuple[bool, int]:
        # A cluster also parses as a ConfigProto's device_count, with a job for its key.
        jobs = reading.message.cluster.job if isinstance(reading.message, ServerDef) else []
        return not any(job.name or job.tasks for job in jobs), len(reading.unknown)

    return min(readings, key=misfit, default=None)


def _unknown_numbers(message: Any, names: Any, prefix: str = "") -> Iterator[str]:
    unknown: Any = UnknownFieldSet(message)
    for number in sorted({field.field_number for field in unknown}):
        is_named = number in names.fields_by_number and names is not message.DESCRIPTOR
        yield prefix + (names.fields_by_number[number].name if is_named else f"<field {number}>")
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            inner = names.fields_by_number.get(field.number, field).message_type
            for part in [value] if isinstance(value, Message) else value:
                yield from _unknown_numbers(part, inner, f"{prefix}{field.name}.")


def _parse_text(text: str, kinds: Kinds) -> Parsed:
    paths = dict.fromkeys(_field_paths(text))
    outermost = {path[0] for path in paths}
    kind = max(kinds, key=lambda kind: len(outermost.intersection(kind.DESCRIPTOR.fields_by_name)))
    message = text_format.Parse(text, kind(), allow_unknown_field=True)
    remarks = ((".".join(path), _remark_on(path, kind.DESCRIPTOR)) for path in paths)
    return Parsed(message, {name: remark for name, remark in remarks if remark})


def _field_paths(text: str) -> Iterator[Path]:
    """Of every field that the text sets. protobuf skips unknown ones without saying which."""
    tokens: Any = text_format.Tokenizer(text.split("\n"))
    path, previous = [""], ""
    while not tokens.AtEnd():
        token = tokens.token
        if previous == ":" and not _VALUE_START.match(token):
            break
        if token in (":", "{", "<") and previous.isidentifier():
            path[-1] = previous
            yield tuple(path)
        if token in ("{", "<"):
            path.append("")
            if len(path) > _DEEPEST:
                raise tokens.ParseError("Messages are nested too deeply.")
        elif token in ("}", ">") and len(path) > 1:
            path.pop()
        previous = token
        tokens.NextToken()
    if previous == ":":  # For an unknown field, protobuf's own error would have no position.
        raise tokens.ParseErrorPreviousToken('Expected a value after ":".')


def _remark_on(path: Path, descriptor: Any) -> str | None:
    """None for a field that we know, or that lies inside an unknown one."""
    for name in path[:-1]:
        field = descriptor.fields_by_name.get(name)
        if not field or not field.message_type:
            return None
        descriptor = field.message_type
    if path[-1] in descriptor.fields_by_name:
        return None
    close = difflib.get_close_matches(path[-1], list(descriptor.fields_by_name), 1, 0.85)
    return f"{_UNKNOWN}; did you mean {close[0]}?" if close else _UNKNOWN


def _located(problem: str) -> str:
    """protobuf's `3:7 : ...` in words. It quotes the line, which may be megabytes long."""
    problem = re.sub(r"^(\d+):(\d+) : ", r"line \1, column \2: ", problem)
    return problem if len(problem) < 400 else f"{problem[:200]} ... {problem[-200:]}"
