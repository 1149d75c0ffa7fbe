"""`kernel.grad`, `tilec grad`, `tilec run --grad`, and the check by finite differences."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import tilec
from tests.fuzz.checking import check
from tests.fuzz.dice import Dice
from tests.fuzz.smooth import smooth
from tests.gradients.conftest import SOURCE
from tilec.api.inputs import complete_inputs
from tilec.checking.differences import Differences
from tilec.cli import main

X, W = np.float32([[1, 2, 3], [-1, 0.5, 4]]), np.float32([2, 3, 4])
DY, DTOP = np.ones_like(X), np.zeros(2, np.float32)


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "own.tile").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_the_pair_is_as_generic_as_its_kernel(kernels):
    forward, backward = kernels.gain.grad(wrt="x")
    assert (forward.name, backward.name) == ("gain_forward", "gain_backward")
    y, _, *saved = forward(X, W)
    assert np.array_equal(y, X * X * W)
    assert np.array_equal(backward(DY, DTOP, X, W, None, 1, *saved), 2 * X * W)
    dx = pickle.loads(pickle.dumps(backward))(
        np.float16(DY), DTOP, np.float16(X), np.float16(W), None, 2, *saved, POWER=3
    )
    assert dx.dtype == np.float16 and np.array_equal(dx, 6 * X * X * W)
    assert kernels.gain.grad(["bias"]).backward(DY, DTOP, X, W, W).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"wrt": "z"}, "z"),
        ({"wrt": []}, "one or more"),
        ({"unordered": "yes"}, "True or False"),
        ({"N": 3}, "`N`"),
    ],
)
def test_bad_arguments(kernels, arguments, message):
    with pytest.raises(tilec.ArgumentError, match=message):
        kernels.gain.grad(**arguments)


def test_a_warm_start_imports_no_compiler(child_environment, cache_folder):
    script = f"import sys, tilec; [k.compile() for k in tilec.loads({SOURCE!r}).total.grad()]"
    exec(script)
    environment = child_environment | {"TILEC_CACHE_DIR": str(cache_folder)}
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert 'xdsl' not in sys.modules"], env=environment, check=True
    )


def test_the_printed_pair_runs(command):
    assert command("grad own.tile -k gain --wrt w,x -D POWER=3 -o pair.tile").exit_code == 0
    pair = tilec.load("pair.tile")
    assert list(pair) == ["gain_forward", "gain_backward"]
    dx, dw = pair.gain_backward(DY, DTOP, X, W, 2, *pair.gain_forward(X, W, 2)[2:])
    assert np.array_equal(dx, 6 * X * X * W) and np.array_equal(dw, 2 * (X**3).sum(0))


def test_the_command_names_the_line_that_has_no_derivative(command):
    result = command("grad own.tile -k mangle")
    assert result.exit_code == 1 and result.output.startswith("own.tile:33:")


def test_run_checks_gradients(command):
    result = command("run own.tile -k gain --on sim --check --grad")
    assert "dw, in f64 against finite differences: all 5 elements agree" in result.output
    assert result.output.endswith("check passed\n")


@pytest.mark.parametrize(
    "body, derived_from, complaint",
    [
        ("x[:] * stop_gradient(x[:]) + floor(x[:])", None, None),
        ("sort(x[:].to(bf16))", None, None),
        ("1 + 0 * x[:]", "1 + 1e-12 * x[:]", None),  # which no step can show
        ("1 + 0 * x[:]", "1 + 1e-6 * (x[:] - stop_gradient(x[:]))", "it differs"),
        (
            "sin(x[:])",
            "sin(x[:]) + where(arange(N) == 17, 0.01, 0) * (x[:] - stop_gradient(x[:]))",
            "at [17]",
        ),
        ("exp(x[:])", "1.001 * exp(x[:]) - 0.001 * stop_gradient(exp(x[:]))", "it differs"),
    ],
)
def test_finite_differences_find_a_wrong_gradient_and_no_other(body, derived_from, complaint):
    kernel, other = (
        tilec.loads(f"kernel f(x: f32[N], out y: f32[N]):\n    grid:\n        y[:] = {text}").f
        for text in (body, derived_from or body)
    )
    (finding,) = Differences(complete_inputs(kernel, {"N": 300}, 0), other.grad()).findings().values()
    assert finding.verdict == ("differs" if complaint else "agrees")
    assert (complaint or "") in str(finding)


def test_random_programs():
    for seed in range(4):
        outcome = check(replace(smooth(Dice.seeded(seed)), is_derived=True), "ref")
        assert (outcome.verdict, outcome.detail, outcome.decided) == ("agreed", "", 1)


def test_names_that_are_taken_and_types_that_hold_no_gradient():
    kernel = tilec.loads(
        "kernel f(t: f32[N], dt: f32[N], s: f8e8m0[N], out y: f32[N]):\n"
        "    grid:\n        y[:] = t[:] * dt[:] * s[:]"
    ).f
    assert [x.name for x in kernel.grad().backward.declaration.parameters[-3:]] == ["s", "d_t", "ddt"]
    with pytest.raises(tilec.ArgumentError, match="no sign"):
        kernel.grad("s")
