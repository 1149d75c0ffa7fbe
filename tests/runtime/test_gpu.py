"""The `gpu` backend: on a fake driver everywhere, and with PyTorch where there is a GPU."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilec
from tests.runtime import handwritten
from tilec.runtime import driver
from tilec.runtime.driver import why_no_gpu


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_on_a_fake_driver(child_environment):
    cases = Path(__file__).with_name("on_fake_gpu.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, env=child_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_missing_gpu_is_reported_with_the_way_round(monkeypatch):
    if why_no_gpu() is None:
        pytest.skip("there is a GPU")
    with pytest.raises(tilec.DeviceError, match=r"(?s)NVIDIA driver.*backend=\"sim\""):
        handwritten.shift_kernel(monkeypatch).using(backend="gpu")(np.ones((2, 2), np.float32), 1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("target", [None, "sm_80"])
def test_the_ptx_runs_as_it_would_on_a_driver_for_cuda_12(monkeypatch, examples, target):
    """The newer driver assembles it, though."""
    images, cuda = [], driver._cuda()
    load = cuda.cuModuleLoadData
    monkeypatch.setattr(cuda, "cuModuleLoadData", lambda image: images.append(image) or load(image))
    old = driver.Device(0, driver._facts(0) | {"driver": (12, 8)})
    monkeypatch.setattr(driver, "_opened", lambda ordinal: old)
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 384, 384)).astype(np.float16)
    matmul = tilec.load(examples / "matmul.tile").matmul.using(backend="gpu", target=target)
    assert np.array_equal(matmul(a, b), a.astype(np.float32) @ b.astype(np.float32))
    assert images == [matmul.compile(a, b).ptx.encode() + b"\0"]


def test_ref_needs_neither_the_bindings_nor_the_assembler(child_environment, examples):
    script = f"""
import shutil, sys
sys.modules["cuda"], shutil.which = None, lambda *_, **__: None
from tilec.cli import main
main(["run", {str(examples / "softmax.tile")!r}, "--on", "ref", "-DM=2"])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], env=child_environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "NumPy reference" in done.stdout + done.stderr, done.stderr


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.mark.gpu
def test_outputs_are_cuda_tensors(torch, monkeypatch):
    x = torch.randn(7, 9, device="cuda").T
    assert torch.equal(handwritten.shift_kernel(monkeypatch)(x, 1, 1), x + 1)


@pytest.mark.gpu
def test_a_call_is_captured_in_a_graph(torch, monkeypatch):
    shift, x = handwritten.shift_kernel(monkeypatch), torch.zeros(7, 9, device="cuda")
    shift(x, 1, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = shift(x, 1, 2)
    x.fill_(5)
    graph.replay()
    assert torch.equal(y, x + 2)


@pytest.mark.gpu
def test_a_call_from_a_new_thread(torch, monkeypatch):
    shift, x = handwritten.shift_kernel(monkeypatch), torch.zeros(7, 9, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(shift, x, 1, 3).result()
    assert torch.equal(y, x + 3)
