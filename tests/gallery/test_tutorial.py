"""Follows docs/tutorial.md as a reader would: one .tile file, one script, and the commands."""

import re
import shlex

import pytest
from click.testing import CliRunner

from tests.gallery.harness import ROOT
from tilec.cli import main

TUTORIAL = ROOT / "docs" / "tutorial.md"
BLOCKS = list(re.finditer(r"^```(\w*)\n(.*?)^```$", TUTORIAL.read_text(), re.M | re.S))


def blocks_in(language):
    return [block for block in BLOCKS if block[1] == language]


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch):
    (tmp_path / "tutorial.tile").write_text("\n".join(block[2] for block in blocks_in("tile")))
    monkeypatch.chdir(tmp_path)


def test_every_block_is_of_a_kind_that_runs():
    assert {block[1] for block in BLOCKS} == {"tile", "python", "sh"}


def test_the_script():
    pytest.importorskip("torch")
    names = {}
    for block in blocks_in("python"):
        lines_before = "\n" * block.string.count("\n", 0, block.start(2))  # so a failure shows its line
        exec(compile(lines_before + block[2], TUTORIAL, "exec"), names)


@pytest.mark.parametrize("command", [line for block in blocks_in("sh") for line in block[2].splitlines()])
def test_the_commands(command):
    program, *arguments = shlex.split(command)
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert (program, result.exit_code) == ("tilec", 0), result.output
