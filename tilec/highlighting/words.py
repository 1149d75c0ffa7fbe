"""The language's words, read from the frontend's tables."""

from __future__ import annotations

from tilec.frontend.lexer import KEYWORDS, SOFT_KEYWORDS

LITERALS = ("False", "None", "True")
DEFINING = ("fn", "kernel")
ACCESSES = ("inout", "out")
HARD_KEYWORDS = sorted(KEYWORDS - set(LITERALS))

# Patterns that mean the same to Python and to Oniguruma. The lexer decides likewise what is a keyword here.
SOFT_KEYWORD = (
    rf"(?:{'|'.join(sorted(SOFT_KEYWORDS))})(?=[ \t]+(?!(?:and|or|if|in|is)\b)[^\W\d])"
    r"|grid(?=[ \t]*:[ \t]*(?:#|$))|require(?=[ \t]*[(\d~])"
)
ACCESS = rf"\b(?:{'|'.join(ACCESSES)})(?=[ \t]+\w+[ \t]*:)"
NUMBER = r"\b0[xXoObB]\w+|(?:\b\d[\d_]*(?:\.[\d_]*)?|\.\d[\d_]*)(?:[eE][-+]?\d+)?"
OPERATOR = r"[-+*/%@&|^<>=!~]+"


def keywords() -> list[str]:
    return sorted({*KEYWORDS, *SOFT_KEYWORDS, *ACCESSES})
