"""Says what is wrong where the parser stops, and which habit from another language probably caused it."""

from __future__ import annotations

from tilec.errors import CompileError
from tilec.frontend.lexer import KEYWORDS, Token

_DESCRIPTIONS = {
    "NAME": "a name",
    "_NEWLINE": "the end of the line",
    "_INDENT": "an indented block",
    "_DEDENT": "the end of the block",
    "$END": "the end of the file",
}
_STATEMENT_HINTS = {
    "def": "write `kernel name(…):` for what is launched, and `fn name(…):` for a helper",
    "@": "there are no decorators: `kernel name(…):` is enough",
    "import": "built-in functions need no import; for another .tile file, write `from other import name`",
    "from": "write `from other import a, b` at the top level, for the file other.tile beside this one",
    "tune": "write `tune BM = 128 in (64, 128, 256)`",
    "temp": "write `temp t: f32[M, N]`",
    "example": "write `example M = 256, N = 256`",
    "hint": "write `hint warps = 8, slots = 3`",
    "grid": "write `grid i in range(B), m in tiles(M):`",
    "for": "write `for i in range(N):`, `for n in tiles(N):` or `for d in (-1, 0, 1):`",
    "fn": "write `fn name(x, y):` at the top level, with no types",
    "const": "write `const NAME = value` at the top level; in a body, plain `NAME = value` is enough",
    "kernel": "write `kernel name[T = f32](x: T[N], out y: T[N]):` at the top level",
}
_TOKEN_HINTS = {
    "lambda": "define the function at the top level, with `fn`",
    "for": "there are no comprehensions: compute on whole tiles, starting from `arange(n)`",
    "->": "results have no annotation: a kernel writes its `out` tensors",
}


def explain_unexpected(tokens: list[Token], position: int, expected: set[str]) -> CompileError:
    token = tokens[position]
    first = position
    while first and tokens[first - 1].kind not in ("_NEWLINE", "_INDENT", "_DEDENT"):
        first -= 1
    if token.kind == "_INDENT":
        return CompileError("this line is indented, but no block starts above it", token.place)
    found = _DESCRIPTIONS[token.kind] if not token.text else f"`{token.text[:40]}`"
    wanted = _wanted(expected, tokens[first], token)
    message = f"expected {wanted}, not {found}" if wanted else f"did not expect {found} here"
    hint = None if "_INDENT" in expected else _hint(tokens[first : position + 1], expected)
    return CompileError(message, token.place, hint)


def _wanted(expected: set[str], first: Token, token: Token) -> str | None:
    if "kernel" in expected:
        return "`kernel`, `fn`, `const` or `from`"
    if "NUMBER" in expected and "+=" not in expected and "else" not in expected:
        return "a statement" if "pass" in expected else "a value"
    if len(expected) <= 3:
        return " or ".join(_DESCRIPTIONS.get(kind, f"`{kind}`") for kind in sorted(expected))
    if token.kind == "_NEWLINE" and first.kind in ("grid", "for", "while", "if", "elif") and ":" in expected:
        return "`:`"
    return None


def _hint(line: list[Token], expected: set[str]) -> str | None:
    first, token = line[0], line[-1]
    for near in line[-2:]:
        if near.text in _TOKEN_HINTS and near is not first:
            return _TOKEN_HINTS[near.text]
    if token.kind == "=" and first.kind in ("if", "elif", "while", "require", "assert"):
        return "compare with `==`"
    if token.kind in KEYWORDS and "NAME" in expected and len(expected) <= 3:
        return f"`{token.text}` is a keyword, and cannot be a name"
    if token.kind in ("&", "|") and len(line) > 1 and line[-2].kind == token.kind:
        return "write `and` and `or` for scalars, `&` and `|` for tiles of bool"
    if token.kind == ":" and len(line) == 2 and first.kind == "NAME":
        return "a variable has no annotation; for a tensor that lives for this call, write `temp t: f32[N]`"
    if first.kind == "//":
        return "comments start with `#`"
    if "kernel" in expected and first.text not in _STATEMENT_HINTS:
        return "statements belong in a kernel or a fn; a constant is written `const NAME = value`"
    return _STATEMENT_HINTS.get(first.text)
