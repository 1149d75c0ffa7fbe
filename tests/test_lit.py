"""Each file under tests/lit, run by lit, is one test.

PASS.mlir runs that pass alone on IR, so that no other pass can break it. For a new case's IR, run
`tilec compile --stop-after` with the pass before. What passes do together is in end-to-end/, from source.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tilec.passes.pipeline import PASSES

LIT = Path(__file__).parent / "lit"
FILES = sorted(p for p in LIT.rglob("*") if p.suffix in (".mlir", ".tile") and "Inputs" not in p.parts)


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(LIT)))
def test_lit(file, tmp_path):
    pytest.importorskip("lit")
    pytest.importorskip("filecheck")
    lit = [sys.executable, "-c", "from lit.main import main; main()"]
    done = subprocess.run(
        [*lit, "--verbose", "--workers=1", f"--param=output={tmp_path}", file], capture_output=True, text=True
    )
    if done.returncode != 0:
        pytest.fail(done.stdout + done.stderr, pytrace=False)


@pytest.mark.parametrize("name", PASSES)
def test_each_pass_has_a_test_that_runs_it_alone_on_ir(name):
    lines = (LIT / f"{name}.mlir").read_text(encoding="utf-8").splitlines()
    assert f"// RUN: tilec opt %s -p {name} | filecheck %s" in lines
    assert any(line.startswith("// CHECK") for line in lines)
