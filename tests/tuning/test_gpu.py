"""Timing and tuning: on a fake driver everywhere, and for real where there is a GPU."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import tilec
from tilec.cli import main
from tilec.comparing import compare
from tilec.runtime.driver import why_no_gpu

X = np.ones(4, np.float32)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_on_a_fake_driver(child_environment):
    cases = Path(__file__).with_name("on_fake_gpu.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, env=child_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_timing_with_no_gpu_is_refused(command, examples):
    if why_no_gpu() is None:
        pytest.skip("there is a GPU")
    result = CliRunner().invoke(main, [command, str(examples / "matmul.tile")], catch_exceptions=False)
    assert result.exit_code == 1 and "timing needs a GPU" in result.output


def test_tuning_refuses_what_it_cannot_do(examples):
    add = tilec.load(examples / "vector_add.tile").vector_add
    with pytest.raises(tilec.ArgumentError, match="positive number of seconds"):
        add.tune(X, X, time_limit=float("nan"))
    with pytest.raises(tilec.ArgumentError, match="needs the backend `gpu`"):
        add.using(backend="sim").tune(X, X)
    with pytest.raises(tilec.ArgumentError, match="must be a path"):
        add.using(tuning=3)
    with pytest.raises(tilec.Error, match="cannot write"):
        add.using(tuning=examples / "no such folder" / "records.json").tune(X, X)


@pytest.mark.gpu
def test_a_tuned_matmul_is_right(examples, tmp_path):
    matmul = tilec.load(examples / "matmul.tile").matmul.using(
        backend="gpu", tuning=tmp_path / "records.json"
    )
    a, b = np.random.default_rng(0).normal(size=(2, 512, 512)).astype(ml_dtypes.bfloat16)
    tuned = matmul.tune(a, b, time_limit=5)
    assert [trial for trial in tuned.trials if "wrong" in (trial.problem or "")] == []
    assert json.loads(tuned.path.read_text())["records"][0]["kernel"] == "matmul"
    assert compare(matmul(a, b), (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype))


@pytest.mark.gpu
def test_bench_counts_and_times(examples):
    arguments = ["bench", str(examples / "vector_add.tile"), "-D", "N=1000000", "--json"]
    figures = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).output)
    assert figures["bytes_read"] == 8e6 and figures["seconds"] > 0 and figures["most_bytes_per_second"] > 0
