"""Each file under tests/lit, run by lit, is one test."""

import subprocess
import sys
from pathlib import Path

import pytest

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
