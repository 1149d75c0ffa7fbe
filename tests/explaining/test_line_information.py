"""PTX and machine code point at the `.tile` lines that they came from, and NVIDIA's tools can tell."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tilec
from tilec.codegen.ptxas import find_ptxas
from tilec.explaining.listings import ptx_lines

HELPERS = """\
fn swish(x):
    return x / (1 + exp(-x))
"""
LAYER = """\
from helpers import swish

kernel layer(a: bf16[M, K], b: bf16[K, N], bias: f32[N], out c: bf16[M, N], inout sums: f32[M]):
    grid m in tiles(M, size=64), n in tiles(N, size=64):
        acc = zeros([m, n], f32)
        for k in tiles(K, size=64):
            left = a[m, k]
            right = b[k, n]
            acc += left @ right
        shift = bias[None, n]
        result = swish(acc + shift)
        c[m, n] = result
        atomic_add(sums[m], sum(result, axis=1))
"""
# What each kind of instruction must point at: its pattern in PTX, and in machine code.
EXPECTED = [
    (
        r"cp\.async\.(bulk\.tensor\.\dd\.shared|c[ag]\.)",
        r"UTMALDG|LDGSTS\b",
        {("layer.tile", 7), ("layer.tile", 8)},
    ),
    (r"\b(wgmma\.mma_async|mma\.sync)", r"HG?MMA", {("layer.tile", 9)}),
    (r"ld\.global", r"\bLDG\.", {("layer.tile", 10)}),
    (r"ex2\.", r"MUFU\.EX2", {("helpers.tile", 2)}),
    (r"st\.global|cp\.async\.bulk\.tensor\.\dd\.global", r"UTMASTG|\bSTG\.", {("layer.tile", 12)}),
    (r"\bred\.global", r"\sREDG?\.", {("layer.tile", 13)}),
]


@pytest.fixture
def layer_file(tmp_path):
    folder = tmp_path / "my kernels"
    folder.mkdir()
    (folder / "helpers.tile").write_text(HELPERS)
    (folder / "layer.tile").write_text(LAYER, newline="\r\n")
    return folder / "layer.tile"


def tool(name):
    found = shutil.which(name, path=Path(find_ptxas()).parent) or shutil.which(name)
    return found or pytest.skip(f"needs {name}")


def test_loads_products_and_stores_point_at_their_lines(layer_file, target):
    lines = ptx_lines(tilec.load(layer_file).layer.compile(target=target).ptx, ())
    assert all(Path(place.file).is_file() for _, place in lines if place)
    for pattern, _, expected in EXPECTED:
        places = [place for text, place in lines if re.search(pattern, text)]
        assert {(Path(place.file).name, place.line) for place in places} == expected, pattern


def test_the_machine_code_keeps_the_lines(layer_file, target, tmp_path):
    nvdisasm = tool("nvdisasm")
    (tmp_path / "layer.cubin").write_bytes(tilec.load(layer_file).layer.compile(target=target).cubin)
    listing = subprocess.check_output([nvdisasm, "-c", "-g", tmp_path / "layer.cubin"], text=True)
    runs = re.findall(r'//## File "(.*?)", line (\d+)(.*?)(?=//## File|\Z)', listing, re.DOTALL)
    assert all(Path(file).is_file() for file, _, _ in runs)
    for _, pattern, expected in EXPECTED:
        found = {(Path(file).name, int(line)) for file, line, code in runs if re.search(pattern, code)}
        # ptxas itself books some of a group of `wgmma`s to the waits next to them, in the same loop.
        strays = {("layer.tile", line) for line in (6, 7, 8) if "MMA" in pattern and target == "sm_90a"}
        assert found - strays == expected, pattern


# tilec checks every access against its tensor, so the only way to a bad one is a tensor that lies.
OVERRUN = """
import sys, torch, tilec
x = torch.ones(1 << 20, device="cuda")
x.untyped_storage().resize_(1 << 10)
tilec.load(sys.argv[1]).double(x)
torch.cuda.synchronize()
"""
DOUBLE = """\
kernel double(x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        value = x[n]
        y[n] = 2 * value
"""


@pytest.mark.gpu
def test_compute_sanitizer_names_the_line_of_a_bad_load(tmp_path, child_environment):
    pytest.importorskip("torch")
    (tmp_path / "double.tile").write_text(DOUBLE)
    options = ["--print-limit", "1", "--show-backtrace", "no", "--report-api-errors", "no"]
    done = subprocess.run(
        [tool("compute-sanitizer"), *options, sys.executable, "-c", OVERRUN, tmp_path / "double.tile"],
        env=child_environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    report = done.stdout + done.stderr
    if "Device not supported" in report:
        pytest.skip("compute-sanitizer cannot attach to this GPU")
    assert re.search(r"Invalid __global__ read.*\n.*double\.tile:3\b", report), report
