"""`python -m tilec.highlighting.textmate` prints the TextMate grammar.

It colours every call alike, so only a new keyword or type changes it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable

from tilec import dtypes
from tilec.highlighting.words import ACCESS, DEFINING, HARD_KEYWORDS, LITERALS, NUMBER, OPERATOR, SOFT_KEYWORD


def grammar() -> str:
    def scope(name: str) -> dict[str, str]:
        return {"name": f"{name}.tile"}

    def rule(pattern: str, name: str) -> dict[str, str]:
        return {"match": pattern, **scope(name)}

    def any_of(words: Iterable[str]) -> str:
        return rf"\b(?:{'|'.join(words)})\b"

    escapes = [rule(r"\\(?:.|\n)", "constant.character.escape")]
    patterns = [
        rule(r"#.*", "comment.line.number-sign"),
        {"begin": "[rR]?(\"{3}|'{3})", "end": r"\1", "patterns": escapes, **scope("string.quoted.triple")},
        {"begin": "[rR]?([\"'])", "end": r"\1|(?<!\\\n)$", "patterns": escapes, **scope("string.quoted")},
        {
            "match": rf"^[ \t]*({'|'.join(DEFINING)})[ \t]+(\w+)(?=[ \t]*[(\[])",
            "captures": {"1": scope("storage.type.function"), "2": scope("entity.name.function")},
        },
        {"match": rf"(?:^|(?<=[:;]))[ \t]*({SOFT_KEYWORD})", "captures": {"1": scope("keyword.control")}},
        rule(ACCESS, "storage.modifier"),
        rule(any_of(HARD_KEYWORDS), "keyword.control"),
        rule(any_of(LITERALS), "constant.language"),
        rule(any_of(sorted(dtypes.BY_NAME)), "support.type"),
        rule(NUMBER, "constant.numeric"),
        rule(r"\b[^\W\d]\w*(?=\()", "support.function"),
        rule(OPERATOR, "keyword.operator"),
    ]
    whole = {"name": "Tile", "scopeName": "source.tile", "fileTypes": ["tile"], "patterns": patterns}
    return json.dumps(whole, indent=2)


if __name__ == "__main__":
    print(grammar())
