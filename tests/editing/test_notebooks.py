"""The magic, in a real IPython shell, and the tutorial's notebook."""

import html
import json
import sys

import numpy as np
import pytest

import tilec
from tests.editing.tutorial_notebook import NOTEBOOK, notebook

SCALE = """%%tile
kernel scale(x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        y[n] = factor(x[n])
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    InteractiveShell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.display_formatter.active_types = ["text/plain", "text/html"]
    run(shell, "%load_ext tilec")
    yield shell
    shell.cleanup()
    InteractiveShell.clear_instance()


def run(shell, cell):
    shell.run_cell(cell, store_history=True).raise_error()


def scaled(shell):
    return shell.user_ns["scale"](np.float32([1, 2])).tolist()


def test_a_cell_uses_earlier_cells_and_files_as_they_are_when_it_runs(shell, tmp_path):
    (tmp_path / "gains.tile").write_text("const GAIN = 2")
    run(shell, "%%tile\nfrom gains import GAIN\nfn factor(x):\n    return GAIN * x")
    run(shell, SCALE)
    assert scaled(shell) == [2, 4]
    (tmp_path / "gains.tile").write_text("const GAIN = 3")
    run(shell, SCALE)
    assert scaled(shell) == [3, 6]
    run(shell, "%%tile\n  fn factor(x):\n      return -GAIN * x")
    assert scaled(shell) == [3, 6]
    run(shell, SCALE)
    assert scaled(shell) == [-3, -6]


@pytest.mark.parametrize(
    ("cell", "shown"),
    [
        (SCALE, "cell_2.tile:4:16: error: `factor` is not defined\n        y[n] = factor(x[n])\n"),
        (SCALE.replace("(x[n])", "(x[n]"), "cell_2.tile:4:22: error: this `(` is never closed\n        y[n]"),
    ],
)
def test_errors_point_into_the_cell_without_a_traceback(shell, capsys, cell, shown):
    with pytest.raises(tilec.CompileError):
        run(shell, cell)
    assert capsys.readouterr().out.startswith(shown)
    assert "scale" not in shell.user_ns


def test_an_unknown_option_is_refused(shell):
    with pytest.raises(Exception, match="takes only --explain"):
        run(shell, SCALE.replace("%%tile", "%%tile --fast"))


def test_explanations_are_shown_inline(shell):
    from IPython.utils.capture import capture_output

    with capture_output() as captured:
        run(shell, SCALE.replace("%%tile", "%%tile --explain").replace("factor", "abs"))
    (shown,) = (output.data for output in captured.outputs)
    assert "at cell_2.tile:3:5" in shown["text/plain"] and "occupancy" in shown["text/html"]


def test_a_users_text_stays_text():
    explanation = tilec.loads(SCALE[6:].replace("factor", "abs"), "<b>&.tile").scale.explain()
    inside = explanation._repr_html_().removeprefix("<pre>").removesuffix("</pre>")
    assert "<" not in inside and html.unescape(inside) == str(explanation) and "<b>&" in str(explanation)


def test_the_notebook_is_in_step_with_the_tutorial():
    assert NOTEBOOK.read_text(encoding="utf-8") == notebook(), "python -m tests.editing.tutorial_notebook"


def test_the_notebook_runs(shell):
    pytest.importorskip("torch")
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            run(shell, "".join(cell["source"]))
    assert shell.user_ns["got"].shape == (2, 150, 64)
