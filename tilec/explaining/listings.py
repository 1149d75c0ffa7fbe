"""IR and PTX as lines, each with the place in the source that it came from."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from tilec.errors import Place

Line = tuple[str, Place | None]

_FILE, _LOC = re.compile(r'\.file (\d+) "(.*)"'), re.compile(r"\s*\.loc (\d+) (\d+) (\d+)")


def ptx_lines(ptx: str, places: Collection[Place]) -> list[Line]:
    """`places` are those of the IR, whose files PTX can name only in plain ASCII."""
    lines: list[Line] = []
    names, found, place = dict[str, str](), dict[str, Place](), None
    for text in ptx.removesuffix("\n").split("\n"):
        if file := _FILE.match(text):
            names[file[1]] = file[2]
        elif loc := _LOC.match(text):
            if text not in found:
                found[text] = _resolved(Place(names[loc[1]], int(loc[2]), int(loc[3])), places)
            place = found[text]
        elif text == "}":
            place = None
        lines.append((text, place))
    return lines


def _resolved(written: Place, places: Collection[Place]) -> Place:
    """In a `.file`, each `?` may stand for any character."""
    if written in places:
        return written
    pattern = re.compile(".".join(map(re.escape, written.file.split("?"))), re.DOTALL)
    return min((p for p in places if p[1:] == written[1:] and pattern.fullmatch(p.file)), default=written)


def entry_in(ptx: Sequence[Line], name: str) -> Sequence[Line]:
    texts = [text for text, _ in ptx]
    start = texts.index(f".visible .entry {name}(")
    return ptx[start : texts.index("}", start) + 1]
