"""The lexer and the grammar know the language's own words."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from pygments.token import Error, Keyword, Name

from tilec import dtypes
from tilec.frontend.lexer import KEYWORDS, SOFT_KEYWORDS, tokenize
from tilec.frontend.library import BUILTINS
from tilec.highlighting.pygments_lexer import TileLexer
from tilec.highlighting.textmate import grammar

ROOT = Path(__file__).resolve().parents[2]
EXTENSION = ROOT / "editors/vscode"
SOFT = "kernel k(out out: f32[]):\n    temp = 1\n    grid:\n        out[()] = temp if temp else grid\n"


def test_pygments_and_the_compiler_agree_on_what_is_a_keyword():
    files = [*ROOT.glob("examples/**/*.tile"), ROOT / "tilec/frontend/prelude.tile"]
    for text in [SOFT, *(file.read_text(encoding="utf-8") for file in files)]:
        coloured = list(TileLexer().get_tokens(text))
        assert Error not in dict(coloured)
        got = [word for kind, word in coloured if kind in (Keyword, Keyword.Constant)]
        wanted = [token.text for token in tokenize(text, "") if token.kind in KEYWORDS | SOFT_KEYWORDS]
        assert [word for word in got if word not in ("out", "inout")] == wanted


def test_pygments_knows_every_built_in_name():
    for name in BUILTINS:
        kind = Keyword.Type if name in dtypes.BY_NAME else Name.Builtin
        assert next(iter(TileLexer().get_tokens(name))) == (kind, name)


def test_the_lexer_is_registered():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert points["pygments.lexers"] == {"tile": f"{TileLexer.__module__}:{TileLexer.__name__}"}


def test_the_extension_has_the_current_grammar():
    contributed = json.loads((EXTENSION / "package.json").read_text())["contributes"]["grammars"][0]
    remedy = "python -m tilec.highlighting.textmate > editors/vscode/tile.tmLanguage.json"
    assert (EXTENSION / contributed["path"]).read_text() == grammar() + "\n", remedy
    assert contributed["scopeName"] == json.loads(grammar())["scopeName"]


@pytest.mark.parametrize(
    ("line", "scope"),
    [
        ("kernel add(", "storage.type.function"),
        ("    grid m in", "keyword.control"),
        ("grid:", "keyword.control"),
        ("out y: f32[]", "storage.modifier"),
        ("f8e4m3", "support.type"),
        ("1e-5", "constant.numeric"),
        ("exp(x)", "support.function"),
        ("temp = 1", None),
        ("out[n]", None),
    ],
)
def test_the_grammar_colours_the_first_word(line, scope):
    rules = (rule for rule in json.loads(grammar())["patterns"] if re.match(rule.get("match", "$^"), line))
    names = (rule["captures"]["1"]["name"] if "captures" in rule else rule["name"] for rule in rules)
    assert next(names, None) == (scope and f"{scope}.tile")
