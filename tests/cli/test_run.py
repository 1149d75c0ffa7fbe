from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tilec.cli import progress
from tilec.errors import DeviceError
from tilec.runtime.driver import why_no_gpu

SEGMENTS = """\
kernel segments(x: f32[N], starts: i32[B + 1], scale: f32, inout calls: i32[], out file: f32[B]):
    example N = 10, starts = [0, 3, 10], scale = 2
    grid b in range(B):
        total = zeros([], f32)
        for n in tiles(starts[b], starts[b + 1]):
            total += sum(x[n])
        file[b] = total * scale
    grid:
        calls[()] += 1
"""


def test_the_default_backend_is_named_and_checked(tilec_command):
    report = tilec_command("run matmul.tile --check -D M=20 -D N=24 -D K=32").stdout
    assert ("on sim, the simulator" if why_no_gpu() else "on gpu") in report
    assert report.endswith("check passed\n")


def test_files_in_and_out(tilec_command):
    np.save("a.npy", np.ones((3, 5), np.float16))
    np.save("b.npy", np.asfortranarray(np.full((5, 2), 2, ">f2")))
    tilec_command("run matmul.tile --on ref a=a.npy b=b.npy -o out.npz")
    c = np.load("out.npz")["c"]
    assert (c.dtype, c.tolist()) == (np.float16, [[10, 10]] * 3)


def test_narrow_floats_come_raw_or_rounded_and_leave_as_float32(tilec_command):
    np.save("a.npy", np.ones((3, 5), ml_dtypes.bfloat16))
    np.save("b.npy", np.full((5, 2), 2.001))
    report = tilec_command("run matmul.tile --on ref -D T=bf16 a=a.npy b=b.npy -o out.npz").stdout
    assert "from b.npy, converted from float64" in report
    c = np.load("out.npz")["c"]
    assert (c.dtype, c.tolist()) == (np.float32, [[10, 10]] * 3)


def test_the_example_gives_sizes_scalars_and_tensors(tilec_command):
    Path("segments.tile").write_text(SEGMENTS)
    np.save("x.npy", np.ones(10, np.float32))
    np.save("calls.npy", np.array(5))
    tilec_command("run segments.tile --on ref --check x=x.npy calls=calls.npy -o out.npz")
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {
        "calls": 6,
        "file": [6, 14],
    }


def test_random_inputs_follow_the_seed(tilec_command):
    first, again, other = (tilec_command(f"run softmax.tile --on ref --seed {s}").stdout for s in (1, 1, 2))
    assert first == again != other


def test_the_kernel_named_as_the_file_runs_unless_another_is_chosen(tilec_command):
    assert tilec_command("run dense.tile --on ref").stdout.startswith("dense ")
    assert tilec_command("run dense.tile --on ref -k bias_gelu").stdout.startswith("bias_gelu ")


def test_check_catches_a_dependence_on_tile_sizes_and_writes_nothing(tilec_command):
    Path("k.tile").write_text("kernel k(out y: i64[N]):\n    grid n in tiles(N):\n        y[n] = n.start\n")
    result = tilec_command("run k.tile --on ref --check -D N=100 -o out.npz", status=1)
    assert "depend on its tile sizes" in result.stderr
    assert not Path("out.npz").exists()


def test_check_catches_a_backend_that_writes_nothing(tilec_command, monkeypatch):
    monkeypatch.setattr("tilec.api.compile_cache.Instance.compiled", lambda *_: None)
    monkeypatch.setattr("tilec.runtime.sim.sim_runner", lambda *_: lambda addresses: None)
    result = tilec_command("run softmax.tile --on sim --check", status=1)
    assert "64000 of 64000 elements differ; the worst, at [0, 0], is nan" in result.stdout
    assert "on sim does not agree with ref" in result.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("absent.tile", 1, "absent.tile"),
        ("matmul.tile -k matmull", 1, "did you mean `matmul`"),
        ("matmul.tile -D Q=1", 1, "no parameter, size or `tune` constant named `Q`"),
        ("matmul.tile -D M=many", 1, "`M` is i64 and must be an integer"),
        ("matmul.tile -D M=4000000000000000000", 1, "too large"),
        ("matmul.tile -D a=1", 1, "a=PATH.npy"),
        ("matmul.tile -D M", 2, "NAME=VALUE"),
        ("matmul.tile -D M=1 -D M=2", 2, "given twice"),
        ("matmul.tile a.npy", 2, "NAME=PATH.npy"),
        ("matmul.tile z=a.npy", 1, "no tensor named `z`"),
        ("matmul.tile a=absent.npy", 1, "cannot read absent.npy"),
        ("matmul.tile a=matmul.tile", 1, "not a .npy file"),
        ("matmul.tile a=objects.npy", 1, "not a .npy file of numbers"),
        ("softmax.tile -D T=f32 x=halves.npy", 1, "must have rank 2"),
        ("matmul.tile a=halves.npy", 1, "(with T = f64)"),
        ("segments.tile starts=halves.npy", 1, "do not fit"),
        ("attention.tile -D H=3 -D G=2", 1, "query heads must be a multiple of key heads"),
        ("matmul.tile -o absent/out.npz", 1, "cannot write absent/out.npz"),
        ("matmul.tile --target sm_1", 2, "sm_90a"),
    ],
)
def test_mistakes_are_explained(tilec_command, words, status, message):
    Path("segments.tile").write_text(SEGMENTS)
    np.save("objects.npy", np.array([None]))
    np.save("halves.npy", np.array([0.5, 1.5]))
    assert message in tilec_command(f"run --on ref {words}", status).stderr


def test_progress_shows_only_on_a_terminal(monkeypatch, capsys):
    with progress.progress_line() as show:
        assert show is None
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with progress.progress_line() as show:
        show("matmul", 1, 3)
    assert "simulating matmul [##########....................] 1/3 blocks" in capsys.readouterr().err


LONG_ROW = """\
kernel shuffle(x: f32[N], out y: f32[N]):
    grid:
        row = x[:] * 2
        y[:] = row[arange(N) * 7 % N]
"""


@pytest.mark.parametrize("backend", ["ref", "sim"])
def test_check_finds_a_refusal_that_depends_on_sizes(tilec_command, backend):
    Path("shuffle.tile").write_text(LONG_ROW)
    assert "check passed" in tilec_command(f"run shuffle.tile --on {backend} --check -D N=20").stdout
    tilec_command("run shuffle.tile --on ref -D N=300000")
    refused = tilec_command(f"run shuffle.tile --on {backend} --check -D N=300000", status=1)
    assert "shuffle.tile:" in refused.stderr and "must fit on the chip" in refused.stderr


def test_check_on_ref_says_when_it_cannot_compile(tilec_command, monkeypatch):
    def missing():
        raise DeviceError("there is no ptxas")

    monkeypatch.setattr("tilec.api.compile_cache._assembler_version", missing)
    printed = tilec_command("run vector_add.tile --on ref --check -D N=20").stdout
    assert "not compiled" in printed and "there is no ptxas" in printed and "check passed" in printed
