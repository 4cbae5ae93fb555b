"""Turns a source into one of our messages, and names the fields that our schema lacks.

Nothing in protobuf's bytes or text says which message they hold, so that is told from the fields.
"""

from __future__ import annotations

import contextlib
import difflib
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from paradev.config.schema_pb2 import ServerDef
from paradev.config.settings import Ignored
from paradev.status import InvalidArgumentError, NotFoundError

M = TypeVar("M", bound=Message)
Path = tuple[str, ...]

_LIMIT_BYTES = 16 << 20
# Any text that sets a field has one of these.
_TEXT_MARKS = re.compile(r"[:{<#\n]|\A\s*+\Z")
# Such a word may parse, as a comment or an unknown field, but it is meant as a file.
_FILE_NAME = re.compile(r"""(?=[^\s"'{<]++\Z)(?:#|.*/|.*\.[A-Za-z]\w*+\Z)""")
_MOST_BYTES = 1 << 20
_MOST_TOKENS = 100_000
_TOKEN = re.compile(
    r"""\s*+ (?:\#[^\n]*+\s*+)*+
    ( [\w.+-]++ | "(?:[^"\\\n]++|\\.)*+"? | '(?:[^'\\\n]++|\\.)*+'? | \S | \Z )""",
    re.VERBOSE,
)
_PLACE = re.compile(r"(\d+):(\d+) : ")
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_VALUE_START = re.compile(r"""[\w"'+\-.{<\[]""")
_DEEPEST = 64
_LONGEST_LOOKALIKE = 4096
_MOST_PARTS = 20_000
_MOST_SPELLINGS = 100
_UNKNOWN = "paradev has no such field"


class Parsed(NamedTuple, Generic[M]):
    message: M
    unknown: Ignored


def parse(source: object, kinds: Sequence[type[M]]) -> Parsed[M]:
    """Reads a message, bytes, text or a file as the first of `kinds`, or one that fits better."""
    title = kinds[0].DESCRIPTOR.name
    if isinstance(source, Message):
        return _convert(source, kinds)
    data, place = _read(source, title)
    if _CONTROL_BYTES.search(data):
        _check_size(data, title + place)
        if binary := _parse_binary(data, kinds):
            return binary
        problem = "it is neither that message's bytes nor UTF-8 text"
    else:
        try:
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
            return _parse_text(_Tokens(text, f"the {title}{place}"), kinds)
        except (text_format.ParseError, UnicodeDecodeError) as error:
            binary = _parse_binary(data, kinds) if len(data) <= _LONGEST_LOOKALIKE else None
            if binary and not binary.unknown:  # A timeout of 100 ms, in binary, reads "Xd".
                return binary
            problem = str(error)
    raise InvalidArgumentError(f"Unparseable {title}{place}: {problem}")


def _read(source: object, title: str) -> tuple[bytes, str]:
    """Gives the bytes, and words such as " in run.pbtxt". `title` names the expected message."""
    place = ""
    if isinstance(source, str) and _is_text(source):
        data = source.encode(errors="surrogateescape")
    elif isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        data, place = _read_file(path, title), f" in {path}"
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    else:
        raise InvalidArgumentError(
            f"a {title} is given as a message, bytes, text or a path, not as {source!r:.80}"
        )
    if len(data) > _LIMIT_BYTES:
        raise InvalidArgumentError(f"the {title}{place} is over the limit of 16 MiB")
    return data, place


def _is_text(source: str) -> bool:
    could_be = _TEXT_MARKS.search(source) and not _FILE_NAME.match(source)
    return bool(could_be) and not os.path.exists(os.path.expanduser(source))


def _read_file(path: str, title: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(_LIMIT_BYTES + 1)  # A pipe or a device has no size to ask for.
    except FileNotFoundError:
        raise NotFoundError(f"there is no file {path!r:.300} to read a {title} from") from None
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"cannot read a {title} from a file: {error!s:.300}") from None


def _check_size(data: bytes, what: str) -> None:
    if len(data) > _MOST_BYTES:
        raise InvalidArgumentError(f"the {what} is no text, and over the limit of 1 MiB for bytes")


def _convert(message: Message, kinds: Sequence[type[M]]) -> Parsed[M]:
    """Also takes TensorFlow's message of the same name, whose descriptor names its own fields."""
    for kind in kinds:
        if kind.DESCRIPTOR.name == message.DESCRIPTOR.name:
            _check_size(data := message.SerializeToString(), kind.__name__)
            return _with_unknown(kind.FromString(data), message.DESCRIPTOR)
    expected = " or a ".join(kind.DESCRIPTOR.name for kind in kinds)
    raise InvalidArgumentError(f"expected a {expected}, not a {message.DESCRIPTOR.name}")


def _parse_binary(data: bytes, kinds: Sequence[type[M]]) -> Parsed[M] | None:
    readings = []
    for kind in kinds:
        with contextlib.suppress(DecodeError):
            readings.append(_with_unknown(kind.FromString(data), kind.DESCRIPTOR))

    def misfit(reading: Parsed[M]) -> tuple[bool, int]:
        # A cluster also parses as a ConfigProto's device_count, with a job for its key.
        jobs = reading.message.cluster.job if isinstance(reading.message, ServerDef) else []
        return not any(job.name or job.tasks for job in jobs), len(reading.unknown)

    return min(readings, key=misfit, default=None)


def _with_unknown(message: M, names: Any) -> Parsed[M]:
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


def _parts(message: Message, names: Any, prefix: str) -> Iterator[tuple[Message, Any, str]]:
    """Yields the message and those inside it, each with the descriptor that names its fields."""
    yield message, names, prefix
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            inner = names.fields_by_number.get(field.number, field).message_type
            for part in [value] if isinstance(value, Message) else value:
                yield from _parts(part, inner, f"{prefix}{field.name}.")


class _Tokens:
    """Protobuf text as its tokens, within limits.

    protobuf's parser needs gigabytes for a long run of spaces, and copies the whole line for each
    value that it tries in vain. Given one token on each line, its cost follows their number.
    """

    def __init__(self, text: str, what: str) -> None:
        """`what` names the text, as in "the ConfigProto in run.pbtxt"."""
        self._text = text
        matches = itertools.takewhile(lambda match: match[1], _TOKEN.finditer(text))
        self._matches = list(itertools.islice(matches, _MOST_TOKENS + 1))
        self.words = [match[1] for match in self._matches]
        if len(self.words) > _MOST_TOKENS:
            raise InvalidArgumentError(
                f"{what} is over the limit of {_MOST_TOKENS:,} names, values and marks. Give a "
                "cluster that is so large as bytes."
            )
        if sum(map(len, self.words)) > _MOST_BYTES:
            raise InvalidArgumentError(f"{what} is over the limit of 1 MiB of names and values")

    def located(self, problem: str) -> str:
        """Rewrites protobuf's `3:7 : ...` with the place that this has in the user's text."""
        if (place := _PLACE.match(problem)) and self._matches:
            token = self._matches[min(int(place[1]), len(self._matches)) - 1]
            at = token.start(1) + int(place[2]) - 1
            line, column = self._text.count("\n", 0, at) + 1, at - self._text.rfind("\n", 0, at)
            problem = f"line {line}, column {column}: {problem[place.end() :]}"
        return problem if len(problem) < 400 else f"{problem[:200]} ... {problem[-200:]}"


def _parse_text(tokens: _Tokens, kinds: Sequence[type[M]]) -> Parsed[M]:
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
            close = is_shown and difflib.get_close_matches(path[-1][:200], known, 1, 0.85)
            unknown[".".join(path)] = f"{_UNKNOWN}; did you mean {close[0]}?" if close else _UNKNOWN
    return Parsed(message, unknown)


def _field_paths(words: list[str]) -> Iterator[Path]:
    """Yields the path of each field that is set, since protobuf skips unknown ones silently."""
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


def _siblings_of_unknown(path: Path, descriptor: Any) -> list[str] | None:
    """Gives the names beside an unknown field, unless it lies inside another unknown one."""
    for name in path[:-1]:
        field = descriptor.fields_by_name.get(name)
        if not field or not field.message_type:
            return None
        descriptor = field.message_type
    return None if path[-1] in descriptor.fields_by_name else list(descriptor.fields_by_name)
