"""Kernels and libraries through pickle, `copy` and `torch.save`."""

import copy
import io
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tilec
from tilec.api.options import Options
from tilec.reference import SECOND_TILING

X = np.arange(4, dtype=np.float32)
MAIN = """\
from parts import twice
kernel f(x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        y[n] = twice(x[n])
"""
# As it was first written. Users' checkpoints hold such bytes, so they must stay readable.
VERSION_1 = (
    b"ccopyreg\n__newobj__\n(ctilec\nKernel\ntR(dVversion\nI1\nsVfile\nVk.tile\nsVsources\n(dVk.tile\n"
    b"Vkernel f(inout x: f32[N]):\\u000a grid n in tiles(N):\\u000a  x[n] += 1\nssVrecords\nNsVkernel\nVf\n"
    b"sVoptions\n(dVseed\nI3\nssb."
)


def reloaded(thing):
    return pickle.loads(pickle.dumps(thing))


def test_another_process_needs_no_source_file(tmp_path, child_environment):
    (folder := tmp_path / "source").mkdir()
    (folder / "main.tile").write_text(MAIN)
    (folder / "parts.tile").write_text("fn twice(x):\n return 2 * x\n")
    kernels = tilec.load(folder / "main.tile")
    kernels.f(X)
    stored = pickle.dumps((kernels, kernels.f.using(backend="sim", target="sm_80"), X))
    (folder / "parts.tile").write_text("fn twice(x):\n return 3 * x\n")
    assert np.array_equal(tilec.load(folder / "main.tile").f(X), 3 * X)
    assert np.array_equal(pickle.loads(stored)[0].f(X), 2 * X)
    shutil.rmtree(folder)
    script = "import pickle, sys; ks, f, x = pickle.load(sys.stdin.buffer)\n"
    script += "print(ks.f(x), f(x), f.compile().target)"
    environment = child_environment | {"TILEC_CACHE_BYTES": "0"}
    printed = subprocess.check_output([sys.executable, "-c", script], input=stored, env=environment)
    assert printed == b"[0. 2. 4. 6.] [0. 2. 4. 6.] sm_80\n"


def test_options_are_kept_but_for_a_streams_handle(kernels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"backend": "ref", "target": "sm_80", "check": True, "seed": 5, "tile_size": SECOND_TILING}
    again = reloaded(kernels.scale.using(**options, stream=0x7700, tuning="mine.json"))
    assert again.options == Options(**options, tuning=str(tmp_path / "mine.json"))
    assert np.array_equal(again(X), 2 * X)


def test_a_pipeline_is_kept(kernels):
    pipeline = tilec.Pipeline.default().without("simplify")
    again = reloaded(kernels.scale.using(backend="sim", pipeline=pipeline))
    assert again.options.pipeline.names == pipeline.names and np.array_equal(again(X), 2 * X)


def test_the_tuning_records_are_still_those_beside_the_source(examples):
    kernels = tilec.load(examples / "matmul.tile")
    assert reloaded(kernels).matmul._records is reloaded(kernels.matmul)._records is kernels.matmul._records


def test_copies_share_what_is_compiled(kernels):
    for thing in (kernels, kernels.scale):
        assert copy.copy(thing) is copy.deepcopy(thing) is thing


def test_version_1_is_read_and_a_later_one_refused():
    kernel, x = pickle.loads(VERSION_1), X.copy()
    kernel(x)
    assert np.array_equal(x, X + 1) and kernel.options.seed == 3
    with pytest.raises(tilec.Error, match="of version 2, and tilec reads version 1"):
        pickle.loads(VERSION_1.replace(b"I1\n", b"I2\n"))


def test_torch_saves_a_model_that_holds_kernels(kernels, device):
    torch = pytest.importorskip("torch")
    model, file, x = torch.nn.Module(), io.BytesIO(), torch.ones(1, device=device)
    model.scale, model.kernels = kernels.scale, kernels
    for _ in range(3):
        model.scale(x)
    torch.save(model, file)
    with torch.serialization.safe_globals([torch.nn.Module, set, tilec.Kernel, tilec.Kernels]):
        again = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert again.scale(x).item() == again.kernels.scale(x).item() == 2
