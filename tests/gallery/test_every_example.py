"""What holds for every file in examples/."""

import re

import pytest
from click.testing import CliRunner

from tests.gallery.harness import EXAMPLES, TARGETS, kernels_of
from tilec.cli.run import run_command
from tilec.hardware.targets import target_named

FILES = sorted(path.stem for path in EXAMPLES.glob("*.tile"))
KERNELS = pytest.mark.parametrize(("file", "name"), [(f, name) for f in FILES for name in kernels_of(f)])


@KERNELS
@pytest.mark.parametrize("on", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.filterwarnings("error::tilec.TileWarning")
def test_run_passes_its_check(file, name, on):
    arguments = [str(EXAMPLES / f"{file}.tile"), "-k", name, "--on", on, "--check"]
    result = CliRunner().invoke(run_command, arguments, catch_exceptions=False)
    assert result.output.endswith("check passed\n")
    assert "NaN" not in result.output, "the example's inputs make no sense"


@KERNELS
@pytest.mark.parametrize("target", [*TARGETS, "sm_100a"])
def test_default_build_is_clean(file, name, target):
    built = kernels_of(file)[name].compile(target=target)
    # No spills at all, but for the few words that sm_80 allows a launch that has all 255 registers.
    assert built.launches
    assert [x for x in built.launches if target_named(target).spills_badly(x.registers, x.spill_bytes)] == []
    assert built.assembler_notes == ()


def test_every_kernel_is_documented():
    assert [name for file in FILES for name in kernels_of(file) if not kernels_of(file)[name].__doc__] == []


def test_the_index_lists_every_file_once():
    assert sorted(re.findall(r"^\|.*?\]\((\w+)\.tile\)", (EXAMPLES / "README.md").read_text(), re.M)) == FILES
