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
