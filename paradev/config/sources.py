"""Gets the bytes of a message from whatever a user passed, within the limit on their size."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from paradev.status import InvalidArgumentError, NotFoundError

_LIMIT_BYTES = 16 << 20
# Any text that sets a field has one of these.
_TEXT_MARKS = re.compile(r"[:{<#\n]|\A\s*+\Z")
# Such a word may parse, as a comment or an unknown field, but it is meant as a file.
_FILE_NAME = re.compile(r"""(?=[^\s"'{<]++\Z)(?:#|.*/|.*\.[A-Za-z]\w*+\Z)""")


class Source(NamedTuple):
    data: bytes
    place: str = ""
    """For messages, such as " in run.pbtxt"."""


def read(source: object, title: str) -> Source:
    """`title` names the message that is expected."""
    if isinstance(source, str) and _is_text(source):
        found = Source(source.encode(errors="surrogateescape"))
    elif isinstance(source, str | os.PathLike):
        found = _read_file(os.fsdecode(source), title)
    elif isinstance(source, bytes | bytearray | memoryview):
        found = Source(bytes(source))
    else:
        raise InvalidArgumentError(
            f"a {title} is given as a message, bytes, text or a path, not as {source!r:.80}"
        )
    if len(found.data) > _LIMIT_BYTES:
        raise InvalidArgumentError(f"the {title}{found.place} is over the limit of 16 MiB")
    return found


def _is_text(source: str) -> bool:
    could_be = _TEXT_MARKS.search(source) and not _FILE_NAME.match(source)
    return bool(could_be) and not os.path.exists(os.path.expanduser(source))


def _read_file(path: str, title: str) -> Source:
    try:
        with open(
            os.path.expanduser(path), "rb"
        ) as file:  # A pipe or a device has no size to ask for.
            return Source(file.read(_LIMIT_BYTES + 1), f" in {path}")
    except FileNotFoundError:
        raise NotFoundError(f"there is no file {path!r:.300} to read a {title} from") from None
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"cannot read a {title} from a file: {error!s:.300}") from None
