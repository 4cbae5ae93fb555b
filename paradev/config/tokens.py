"""Protobuf text with one token on each line, and within limits.

protobuf's parser needs gigabytes for a long run of spaces, and copies the whole line for each
value that it tries in vain. Given only the tokens, its cost follows their number.
"""

from __future__ import annotations

import itertools
import re

from paradev.status import InvalidArgumentError

MOST_BYTES = 1 << 20
_MOST_TOKENS = 100_000
_TOKEN = re.compile(
    r"""\s*+ (?:\#[^\n]*+\s*+)*+
    ( [\w.+-]++ | "(?:[^"\\\n]++|\\.)*+"? | '(?:[^'\\\n]++|\\.)*+'? | \S | \Z )""",
    re.VERBOSE,
)
_PLACE = re.compile(r"(\d+):(\d+) : ")


class Tokens:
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
        if sum(map(len, self.words)) > MOST_BYTES:
            raise InvalidArgumentError(f"{what} is over the limit of 1 MiB of names and values")

    def located(self, problem: str) -> str:
        """protobuf's `3:7 : ...`, with the place that this has in the user's text."""
        if (place := _PLACE.match(problem)) and self._matches:
            token = self._matches[min(int(place[1]), len(self._matches)) - 1]
            at = token.start(1) + int(place[2]) - 1
            line, column = self._text.count("\n", 0, at) + 1, at - self._text.rfind("\n", 0, at)
            problem = f"line {line}, column {column}: {problem[place.end() :]}"
        return problem if len(problem) < 400 else f"{problem[:200]} ... {problem[-200:]}"
