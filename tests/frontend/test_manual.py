"""docs/language.md keeps up with the language."""

import re
from pathlib import Path

import numpy as np

from tests.frontend.harness import build, run
from tilec.frontend.library import BUILTINS

MANUAL = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")
SNIPPETS = re.findall(r"```tile\n(.*?)```", MANUAL, re.DOTALL)


def test_every_builtin_is_mentioned():
    assert [name for name in BUILTINS if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", MANUAL)] == []


def test_every_snippet_runs_on_its_example():
    assert SNIPPETS
    for snippet in SNIPPETS:
        signature = build(snippet)[1]
        given = {"E": 3, **signature.example}
        for parameter in signature.parameters:
            if getattr(parameter, "access", None) == "in" and parameter.name not in given:
                shape = [size.evaluate(given) for size in parameter.shape]
                given[parameter.name] = np.full(shape, 0.5, parameter.dtype.numpy)
        results = run(snippet, lambda axis: 128, **given)
        for result in results if isinstance(results, tuple) else [results]:
            assert np.isfinite(result.astype(np.float64)).all() and result.any()
