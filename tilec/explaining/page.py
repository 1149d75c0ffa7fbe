"""An explanation as one HTML page. The scripts in `assets/` draw it from a block of JSON.

A user's text reaches the page only inside that JSON, and the scripts only ever make text nodes of it. The
page's policy also forbids every other script, and every request.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
import string
from collections.abc import Sequence
from importlib import resources
from typing import Any

from tilec.explaining.explanation import Explanation, plain
from tilec.explaining.listings import Line
from tilec.explaining.text import heading_of, kernel_rows, launch_rows, values_of

_SCRIPTS = ("elements.js", "code.js", "figures.js", "page.js")


def page_of(explanation: Explanation) -> str:
    script, style = "\n".join(map(_asset, _SCRIPTS)), _asset("page.css")
    return string.Template(_asset("page.html")).substitute(
        title=html.escape(heading_of(explanation)),
        policy=f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data:",
        style=style,
        script=script,
        data=json.dumps(_data(explanation), separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (resources.files("tilec.explaining") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _data(explanation: Explanation) -> dict[str, Any]:
    code = explanation.code
    files = {name: number for number, name in enumerate(code.sources)}

    def listing(lines: Sequence[Line]) -> dict[str, Any]:
        """A line's key is `file:line`, with the file's number."""
        keys = [f"{files[at.file]}:{at.line}" if at and at.file in files else "" for _, at in lines]
        return {"lines": [text for text, _ in lines], "keys": keys}

    passes, previous = [], None
    for name, lines in code.print_ir():
        passes.append({"name": name, "listing": None if lines == previous else listing(lines)})
        previous = lines
    return {
        "facts": plain(explanation),
        "values": values_of(explanation),
        "rows": plain(list(kernel_rows(explanation))),
        "launchRows": [plain(list(launch_rows(launch))) for launch in explanation.launches],
        "files": [{"name": name, "text": text} for name, text in code.sources.items()],
        "passes": passes,
        "ptx": listing(code.ptx),
    }
