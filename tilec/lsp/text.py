"""A buffer's text. The compiler counts characters from 1; an editor counts code units from 0."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from tilec.errors import Place

_TOKEN = re.compile(r"""\d[\w.]*|\w+|"[^"]*"|'[^']*'|[-+*/%@&|^<>=!]+|\S""")
_PROSE = re.compile(  # a comment or a string, which may be cut short
    r"""\#[^\n]*
    | (?P<long>"{3}|'{3}) (?:\\.|(?!(?P=long)).)* (?P<long_end>(?P=long))?
    | (?P<short>["']) (?:\\.|(?!(?P=short))[^\n])* (?P<short_end>(?P=short))?""",
    re.VERBOSE | re.DOTALL,
)
_UNITS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


class Word(NamedTuple):
    text: str
    place: Place

    @property
    def name(self) -> str:
        """As the lexer reads it."""
        return unicodedata.normalize("NFKC", self.text)


class Text:
    def __init__(self, file: str, source: str) -> None:
        self.file = file
        self.lines = re.split(r"\r\n|\r|\n", source.lstrip("\ufeff"))  # `splitlines` knows more line ends
        self._mark = source[: len(source) - len(source.lstrip("\ufeff"))]

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""

    def place(self, line: int, units: int, encoding: str) -> Place:
        codec, width = _UNITS[encoding]
        mark = self._mark * (line == 0)
        before = (
            (mark + self.line(line + 1)).encode(codec, "replace")[: units * width].decode(codec, "ignore")
        )
        return Place(self.file, line + 1, max(len(before) - len(mark), 0) + 1)

    def position(self, place: Place, encoding: str) -> tuple[int, int]:
        codec, width = _UNITS[encoding]
        line = min(place.line, len(self.lines))
        before = self._mark * (line == 1) + self.line(line)[: place.column - 1]
        return line - 1, len(before.encode(codec, "replace")) // width

    def end_of_token(self, place: Place) -> Place:
        token = _TOKEN.match(self.line(place.line), place.column - 1)
        return place._replace(column=token.end() + 1) if token else place

    def word_at(self, place: Place) -> Word | None:
        """The token under the cursor, or a name that ends just before it."""
        tokens = [
            t for t in _TOKEN.finditer(self.line(place.line)) if t.start() < place.column <= t.end() + 1
        ]
        token = next((t for t in tokens if t[0].isidentifier()), tokens[-1] if tokens else None)
        return Word(token[0], place._replace(column=token.start() + 1)) if token else None

    def is_in_prose(self, place: Place) -> bool:
        """Whether the cursor is in a comment or a string."""
        lines = [*self.lines[: place.line - 1], self.line(place.line)[: place.column - 1]]
        *_, last = None, *_PROSE.finditer(before := "\n".join(lines))
        return last is not None and last.end() == len(before) and not (last["long_end"] or last["short_end"])
