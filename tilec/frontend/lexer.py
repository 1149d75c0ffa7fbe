"""Python's lexical rules: text to tokens, with INDENT and DEDENT. The limits on nesting are checked here."""

from __future__ import annotations

import gc
import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from tilec.errors import CompileError, Place
from tilec.frontend import limits

KEYWORDS = frozenset(
    "and as assert break continue elif else for from if import in is not or pass return while True False None".split()  # noqa: E501, SIM905
)
# Keywords only where they open a statement, so that `temp` or `kernel` can name a variable.
SOFT_KEYWORDS = frozenset(("kernel", "fn", "const", "grid", "temp", "tune", "require", "example", "hint"))

_BLANK = " \t\f\u00a0"  # text pasted from a web page has no-break spaces
_TOKEN = re.compile(
    rf"""[{_BLANK}]*(?:
      (?P<STRING>[rR]?(?:"{{3}}(?:[^\\]|\\.)*?"{{3}}|'{{3}}(?:[^\\]|\\.)*?'{{3}}
                  |"(?!"")(?:[^"\\\n]|\\.)*"|'(?!'')(?:[^'\\\n]|\\.)*'))
    | (?P<NAME>[^\W\d]\w*)
    | (?P<NUMBER>0[xX]\w*|\.?[0-9](?:[eE][-+]|[\w.])*)
    | (?P<symbol>\.\.\.|->|(?:\*\*|//|<<|>>|[-+*/%@&|^<>=])=?|!=|[~()\[\],:;.])
    | (?P<newline>(?:\#[^\n]*)?\n)
    | (?P<joined>\\[{_BLANK}]*\n)
    | (?P<stray>.))""",
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]"}
_OPERATORS = frozenset("+ - * / // % @ ** << >> & | ^ ~ < > <= >= == != and or not if is".split())  # noqa: SIM905
_OPERAND_ENDS = frozenset(("NAME", "NUMBER", "STRING", ")", "]", "True", "False", "None"))
_STRAY_HINTS = {
    "{": "blocks are indented under a `:`, as in Python",
    "!": "write `not` for a scalar, `~` for a tile of bool",
    "?": "write `a if c else b`, or `where(c, a, b)` for tiles",
    "\ufffd": "the file is damaged, or in an old encoding: save it as UTF-8",
    **dict.fromkeys("“”‘’", 'use straight quotes: "'),
    **dict.fromkeys("−–—", "use the ASCII minus sign: -"),
}


class Token(NamedTuple):
    kind: str  # NAME, NUMBER, STRING, _NEWLINE, _INDENT, _DEDENT, or a keyword or symbol itself
    text: str
    place: Place


@dataclass
class _Level:
    """What has been seen since the last comma inside one bracket, or outside all."""

    opener: Token | None = None
    binary: int = 0
    unary: int = 0  # prefix and postfix operators on the latest operand


class _Lexer:
    def __init__(self) -> None:
        self.tokens: list[Token] = []
        self.levels = [_Level()]
        self.indents: list[tuple[int, int]] = []  # widths with a tab as 8 and as 1, which must agree
        self.operations = 0  # in the current definition

    def run(self, text: str, file: str) -> list[Token]:
        line, line_start, fresh_line = 1, 0, True
        for match in _TOKEN.finditer(text + "\n"):
            kind = match.lastgroup or "stray"
            word, start = match[kind], match.start(kind)
            place = Place(file, line, start - line_start + 1)
            if kind == "newline":
                if not fresh_line and len(self.levels) == 1:
                    self._add(Token("_NEWLINE", "", place))
                    fresh_line = True
            elif kind != "joined":
                if fresh_line:
                    self._indent(text[line_start:start], place)
                    fresh_line = False
                self._add(_classify(kind, word, place))
            if "\n" in word:
                line, line_start = line + word.count("\n"), start + word.rindex("\n") + 1
        if opener := self.levels[-1].opener:
            raise CompileError(f"this `{opener.text}` is never closed", opener.place)
        end = self.tokens[-1].place if self.tokens else Place(file, 1)
        return self.tokens + [Token("_DEDENT", "", end)] * (len(self.indents) - 1) + [Token("$END", "", end)]

    def _indent(self, blanks: str, place: Place) -> None:
        blanks = blanks.rpartition("\f")[2]
        width = (len(blanks.expandtabs()), len(blanks))
        if not self.indents:  # a source in a Python string may be indented as a whole
            self.indents.append(width)
        elif width[0] > self.indents[-1][0] and width[1] > self.indents[-1][1]:
            if len(self.indents) > limits.NESTING:
                raise CompileError(f"blocks are {limits.TOO_DEEP}", place)
            self.indents.append(width)
            self.tokens.append(Token("_INDENT", "", place))
        elif width not in self.indents:
            mixed = any(wide != narrow for wide, narrow in (*self.indents, width))
            hint = "tabs and spaces are mixed: indent with one of them" if mixed else None
            raise CompileError("this line's indentation matches no block around it", place, hint)
        while self.indents[-1] != width:
            self.indents.pop()
            self.tokens.append(Token("_DEDENT", "", place))
        if len(self.indents) == 1:
            self.operations = 0

    def _add(self, token: Token) -> None:
        kind, level = token.kind, self.levels[-1]
        follows_operand = bool(self.tokens) and self.tokens[-1].kind in _OPERAND_ENDS
        if kind in _OPERATORS and follows_operand:
            level.binary, level.unary = level.binary + 1, 0
            self.operations += 1
        elif kind in _OPERATORS or (follows_operand and kind in (".", "(", "[")):
            level.unary += 1
            self.operations += 1
        elif kind in (",", "=", ":", ";", "_NEWLINE"):
            level.binary = level.unary = 0
        elif kind.endswith("="):  # as in `+=`
            self.operations += 1
        if level.binary > limits.CHAIN or level.unary > limits.CHAIN:
            message = f"a chain of more than {limits.CHAIN} operators, which is the limit"
            raise CompileError(message, token.place, "give parts of it names")
        if self.operations > limits.OPERATIONS:  # known long before the parser would get here
            raise CompileError(limits.TOO_MANY_OPERATIONS, token.place, limits.TOO_MANY_OPERATIONS_HINT)
        if kind in _CLOSERS:
            if len(self.levels) > limits.NESTING:
                raise CompileError(f"brackets are {limits.TOO_DEEP}", token.place)
            self.levels.append(_Level(token))
        elif kind in (")", "]"):
            self._close(token)
        if self.tokens and self.tokens[-1].text in SOFT_KEYWORDS:
            self._promote_soft_keyword(kind)
        self.tokens.append(token)

    def _close(self, token: Token) -> None:
        opener = self.levels.pop().opener
        if opener is None:
            raise CompileError(f"this `{token.text}` closes nothing", token.place)
        if _CLOSERS[opener.kind] != token.kind:
            message = f"this `{token.text}` does not match the `{opener.text}` on line {opener.place.line}"
            raise CompileError(message, token.place)

    def _promote_soft_keyword(self, following: str) -> None:
        tokens = self.tokens
        if tokens[-1].kind != "NAME":
            return
        word = tokens[-1].text
        opens_statement = len(tokens) == 1 or tokens[-2].kind in ("_NEWLINE", "_INDENT", "_DEDENT", ";", ":")
        continues = (
            following == "NAME"
            or (word == "grid" and following == ":")
            or (word == "require" and following in ("NUMBER", "(", "not", "-", "~", "True", "False"))
        )
        if opens_statement and continues and self.levels[-1 - (following == "(")].opener is None:
            tokens[-1] = tokens[-1]._replace(kind=word)


def _classify(kind: str, word: str, place: Place) -> Token:
    if kind == "symbol" or (kind == "NAME" and word in KEYWORDS):
        return Token(word, word, place)
    if kind == "NAME" and not word.isascii():
        if not word.isidentifier():
            raise CompileError(f"`{word}` is not a valid name", place)
        word = unicodedata.normalize("NFKC", word)
    if kind == "stray" and word in "\"'":
        raise CompileError("this string is never closed", place)
    if kind == "stray":
        shown = f"`{word}`" if word.isprintable() else f"U+{ord(word):04X}"
        raise CompileError(f"unexpected character {shown}", place, _STRAY_HINTS.get(word))
    return Token(kind, word, place)


def tokenize(text: str, file: str) -> list[Token]:
    # Tokens hold no cycles, and on a large source the collector would take more time than the lexer.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return _Lexer().run(text, file)
    finally:
        if was_enabled:
            gc.enable()
