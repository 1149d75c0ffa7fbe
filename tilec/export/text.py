"""Users' text as C that stays text, and the layout of C."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 110
_LONGEST_STRING = 900  # bytes; a message must fit its buffer, and C99 promises only 4095


def string(text: str) -> str:
    kept = text.encode(errors="replace")[:_LONGEST_STRING].decode(errors="ignore").encode()
    # Octal, since a hexadecimal escape would swallow the digits after it; `?` could start a trigraph.
    return '"' + re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], kept).decode() + '"'


def comment(lines: Iterable[str]) -> str:
    """Text that cannot end the comment, start another, or join two lines."""
    safe = [_commented(line) for text in lines for line in text.splitlines() or [""]]
    if len(safe) == 1:
        return f"/* {safe[0]} */"
    return "\n".join([f"/* {safe[0]}", *(f" * {line}".rstrip() for line in safe[1:]), " */"])


def _commented(line: str) -> str:
    line = "".join(c if c.isprintable() else "?" for c in line.expandtabs().rstrip())
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?\?)(?=[^\w\s])", " ", line).rstrip("\\ ")


def braced(items: Iterable[object], empty: str = "0") -> str:
    """An initialiser, which C99 does not allow to be empty."""
    return "{" + (", ".join(map(str, items)) or empty) + "}"


def block(head: str, body: Iterable[str], end: str = "}") -> list[str]:
    return [f"{head} {{".lstrip(), *(f"    {line}" for line in body), end]


def prototype(head: str, parameters: Sequence[str]) -> str:
    line = f"{head}({', '.join(parameters)})"
    if len(line) < WIDTH:
        return line
    unbroken = ", ".join(parameter.replace(" ", "\0") for parameter in parameters)
    lines = textwrap.wrap(unbroken, WIDTH - 8, break_long_words=False)
    return "\n    ".join([f"{head}(", *lines]).replace("\0", " ") + ")"


def words(name: str, image: bytes) -> str:
    """Bytes as little-endian words, which are aligned as the driver wants. At least one zero follows them."""
    padded = image + bytes(8 - len(image) % 8)
    numbers = [hex(int.from_bytes(padded[i : i + 8], "little")) for i in range(0, len(padded), 8)]
    rows = (",".join(numbers[i : i + 6]) + "," for i in range(0, len(numbers), 6))
    return "\n".join([f"static const uint64_t {name}[] = {{", *rows, "};"])
