"""Streams, threads and graphs on a GPU, with PyTorch's and CuPy's arrays and with foreign ones."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilec
from tests.conftest import ROOT
from tests.embedding.conftest import SOURCE
from tests.embedding.test_dlpack import Wrapped

pytestmark = pytest.mark.gpu
LONG = 1 << 22


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    yield torch
    torch.cuda.synchronize()


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


class Interfaced:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def fill_late(torch, tensor, value):
    """On the current stream, after so long that a launch which does not wait finds the old values."""
    torch.cuda._sleep(50_000_000)
    tensor.fill_(value)


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_first_call_is_captured(torch, child_environment, mode):
    """In a process without JAX, whose threads make calls that end any capture in the global mode."""
    program = f"from tests.embedding.test_streams import capture_first_calls as run; run({mode!r})"
    subprocess.run([sys.executable, "-c", program], env=child_environment, check=True, timeout=120)


def capture_first_calls(mode):
    import torch

    fresh_kernels, matmul = tilec.loads(SOURCE), tilec.load(ROOT / "examples" / "matmul.tile").matmul
    x, a = torch.zeros(999, device="cuda"), torch.zeros(256, 256, device="cuda", dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        results = [(fresh_kernels.rotate4(x + i), matmul(a + i, a)) for i in range(4)]
    x.uniform_(), a.fill_(1)
    graph.replay()
    for i, (y, c) in enumerate(results):
        assert torch.equal(y, x.roll(-4) + i) and (c == 256 * (1 + i)).all()


def test_each_thread_launches_on_its_own_stream(torch, kernels):
    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(LONG, device="cuda")
            for _ in range(3):
                fill_late(torch, x, value := value + 1)
                assert (kernels.rotate4(x) == value).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 40, 10)))


def test_calls_keep_their_order_in_a_green_context(torch, fresh_kernels, examples):
    if not hasattr(torch.cuda, "GreenContext"):
        pytest.skip("this PyTorch has no green contexts")
    matmul = tilec.load(examples / "matmul.tile").matmul
    x, a = torch.zeros(LONG, device="cuda"), torch.zeros(256, 256, device="cuda", dtype=torch.bfloat16)
    green = torch.cuda.GreenContext.create(num_sms=16, device_id=0)
    for value, is_green in enumerate([True, True, False, True, True, False], 1):
        torch.cuda.synchronize()
        if is_green:
            green.set_context()
        try:
            fill_late(torch, x, value)
            a.fill_(value)
            y, z, c = fresh_kernels.scale(x), fresh_kernels.rotate4(x), matmul(a, a)
            assert (y == 2 * value).all() and (z == value).all() and (c == 256 * value**2).all()
        finally:
            if is_green:
                green.pop_context()
    torch.cuda.synchronize()


def test_a_thread_that_has_never_used_cuda(torch, kernels):
    x = torch.ones(8, device="cuda")
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            assert (pool.submit(kernels.scale, x).result() == 2).all()


def test_tensor_maps_follow_their_tensors(torch, examples):
    matmul = tilec.load(examples / "matmul.tile").matmul
    whole = torch.randint(-2, 3, (1 << 28,), device="cuda", dtype=torch.float16)
    for start in (0, 8, 64, 1 << 20, (1 << 27) + 24, 0):
        a, b = whole[start : start + 2 * 256 * 256].view(2, 256, 256)
        assert torch.equal(matmul(a, b), (a.float() @ b.float()).half())


def test_cupy_arrays_on_their_stream_and_in_a_graph(cupy, fresh_kernels):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.arange(12, dtype=cupy.float32)
        rows = x.reshape(3, 4)[::-1, 1:]
        y = fresh_kernels.add(rows, rows)
        assert isinstance(y, cupy.ndarray) and (y == 2 * rows).all()
        assert np.array_equal(fresh_kernels.rotate4(x).get(), np.roll(np.arange(12), -4))
        stream.begin_capture()
        y = fresh_kernels.rotate4(x)
        graph = stream.end_capture()
        x += 1
        later = [cupy.zeros(128, cupy.float32) for _ in range(32)]  # they take whatever the pool has free
        graph.launch(stream)
        assert not any(array.any() for array in later)
        assert np.array_equal(y.get(), np.roll(np.arange(12) + 1, -4))


def test_two_frameworks_wait_for_each_other(torch, cupy, kernels):
    x, y = torch.zeros(LONG, device="cuda"), cupy.zeros(LONG, cupy.float32)
    for value in (1, 2):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
            fill_late(torch, x, value)
            assert (kernels.scale(x, y=y) == 2 * value).all()
            fill_late(torch, x, -value)
            kernels.tally(y, x)
            assert (y == value).all()


@pytest.mark.parametrize("named", [False, True])
def test_dlpack_arrays_wait_for_their_producer(torch, kernels, named):
    x, y, stream = torch.zeros(LONG, device="cuda"), torch.zeros(LONG, device="cuda"), torch.cuda.Stream()
    rotate4 = kernels.rotate4.using(stream=stream.cuda_stream if named else None)
    for value in (1, 2):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            fill_late(torch, x, value)
            rotate4(Wrapped(x), y=Wrapped(y))
            assert (y == value).all()


def test_foreign_arrays_are_captured_on_a_named_stream(torch, fresh_kernels):
    x, y = torch.zeros(999, device="cuda"), torch.zeros(999, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        fresh_kernels.rotate4.using(stream=stream.cuda_stream)(Wrapped(x), y=Interfaced(y))
    x.uniform_()
    graph.replay()
    assert torch.equal(y, x.roll(-4))


def test_the_cuda_array_interface_names_its_stream(cupy, kernels):
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.arange(LONG, dtype=cupy.float32), cupy.zeros(LONG // 2, cupy.float32)
        kernels.scale(Interfaced(x[::2]), y=Interfaced(y))
        assert (y == 2 * x[::2]).all()
