"""The map of the source names only files that exist, and every package and pass."""

import re
from pathlib import Path

from tilec.passes.order import DEFAULT, OPTIONAL

ROOT = Path(__file__).resolve().parent.parent
TEXT = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
PATHS = set(re.findall(r"`([\w/]+(?:/|\.py|\.tile))`", TEXT))


def test_its_paths_exist():
    assert [path for path in PATHS if not ((ROOT / "tilec" / path).exists() or (ROOT / path).exists())] == []


def test_it_has_every_package():
    assert {f"{file.parent.name}/" for file in ROOT.glob("tilec/*/__init__.py")} <= PATHS


def test_it_lists_the_passes_in_order_and_marks_the_optional_ones():
    section = TEXT.partition("## The passes")[2].partition("\n## ")[0]
    names = dict.fromkeys(step.name for step in DEFAULT)
    expected = [(name, " ○" * (name in OPTIONAL)) for name in names]
    assert re.findall(r"^\| `([\w-]+)`( ○)? \|", section, re.MULTILINE) == expected
