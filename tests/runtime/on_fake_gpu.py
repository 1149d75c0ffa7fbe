"""The `gpu` backend against the fake driver. test_gpu.py runs this file in a process of its own."""

import math
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from click.testing import CliRunner

import tilec
from tests.runtime import handwritten
from tests.runtime.fake_driver import FIRST_CONTEXT, FakeDriver
from tilec import plan
from tilec.builder import Instance
from tilec.cli import main
from tilec.runtime import driver

X = np.arange(15, dtype=np.float32).reshape(3, 5)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return FakeDriver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(autouse=True)
def fake(installed):
    installed.reset()
    driver.device.cache_clear()
    driver.encode_tensor_map.cache_clear()
    yield installed
    assert installed.contexts == []


@pytest.fixture
def shift(fake, monkeypatch):
    for target in ("sm_80", "sm_90a"):
        fake.ptx_of_cubin[handwritten.compiled(target).cubin] = handwritten.compiled(target).ptx
    return handwritten.shift_kernel(monkeypatch)


@pytest.fixture
def torch(fake, monkeypatch):
    """As much of PyTorch as the runtime uses, with its tensors in the fake GPU's memory."""

    @dataclass(frozen=True)
    class device:
        type: str
        index: int

    @dataclass(frozen=True)
    class dtype:
        name: str

        def __str__(self):
            return f"torch.{self.name}"

    dtype.__module__ = "torch"

    class Tensor:
        def __init__(self, shape, dtype, device):
            self.shape, self.dtype, self.device = tuple(shape), dtype, device
            self.address = fake.allocate(math.prod(shape) * np.dtype(dtype.name).itemsize)
            self.values = fake.allocations[self.address].view(dtype.name).reshape(shape)

        def data_ptr(self):
            return self.address

        def stride(self):
            return tuple(stride // self.values.itemsize for stride in self.values.strides)

        def is_neg(self):
            return False

    def on_gpu(array, index=0):
        tensor = Tensor(array.shape, dtype(array.dtype.name), device("cuda", index))
        tensor.values[...] = array
        return tensor

    module = types.SimpleNamespace(Tensor=Tensor, empty=Tensor, device=device, on_gpu=on_gpu, streams=[0, 0])
    module.float32, module.uint8 = dtype("float32"), dtype("uint8")
    module._C = types.SimpleNamespace(_cuda_getCurrentRawStream=lambda index: module.streams[index])
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


def test_host_arrays_are_copied_there_and_back_and_nothing_leaks(shift, fake):
    assert np.array_equal(shift.using(backend="gpu")(X, 0.5, 2), X + 1)
    assert len(fake.launches) == 4
    assert fake.allocations == {}


def test_copies_keep_strides_and_leave_the_gaps_alone(shift):
    whole = np.full((3, 11), -1, np.float32)
    shift.using(backend="gpu")(X[::-1], 1, 1, y=whole[:, 9::-2])
    assert np.array_equal(whole[:, 9::-2], X[::-1] + 1)
    assert (whole[:, ::2] == -1).all()


def test_empty_tensors_launch_nothing(shift, fake):
    assert shift.using(backend="gpu")(X[:0], 1, 1).shape == (0, 5)
    assert fake.launches == []


def test_a_fault_leaves_the_callers_arrays_as_they_were(shift, fake, monkeypatch):
    overrunning = handwritten.shift_kernel(monkeypatch, (handwritten.add("x", "y", 0.0, blocks=4),))
    y = np.zeros_like(X)
    with pytest.raises(tilec.DeviceError, match=r"running the kernel failed.*CUDA_ERROR_ILLEGAL_ADDRESS"):
        overrunning.using(backend="gpu")(X, 1, 1, y=y)
    assert not y.any()
    assert fake.allocations == {}


def test_running_out_of_device_memory_is_a_device_error(shift, fake):
    with pytest.raises(tilec.DeviceError, match=r"allocating 134217728 bytes.*OUT_OF_MEMORY"):
        shift.using(backend="gpu")(np.broadcast_to(X[0, 0], (1 << 20, 32)), 1, 1)
    assert fake.allocations == {}


def test_gpu_tensors_run_in_place_on_their_device_and_stream(shift, fake, torch):
    torch.streams[1] = 0x7700
    y = shift(torch.on_gpu(X, 1), 2, 1)
    assert np.array_equal(y.values, X + 2)
    assert y.device.index == 1
    assert fake.launches == [("add", 0x7700, 1)] * 3
    assert not any(call.startswith("cuMem") for call in fake.calls)


def test_a_warm_call_does_nothing_that_a_graph_capture_forbids(shift, fake, torch):
    shift(torch.on_gpu(X), 2, 0)
    fake.calls.clear()
    fake.contexts.append(FIRST_CONTEXT)
    y = shift(torch.on_gpu(X + 1), 2, 0)
    fake.contexts.pop()
    assert np.array_equal(y.values, X + 1)
    assert fake.calls == ["cuCtxGetCurrent", "cuLaunchKernel", "cuLaunchKernel"]


def test_another_devices_context_is_restored(shift, fake, torch):
    fake.contexts.append(FIRST_CONTEXT + 1)
    shift(torch.on_gpu(X, 0), 2, 0)
    assert fake.contexts.pop() == FIRST_CONTEXT + 1
    assert {device for _, _, device in fake.launches} == {0}


def test_calls_from_new_threads(shift, torch):
    inputs = [torch.on_gpu(X + i) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: shift(x, 1, 1), inputs))
    assert all(np.array_equal(y.values, X + i + 1) for i, y in enumerate(outputs))


def test_mixed_devices_are_refused(shift, torch):
    with pytest.raises(tilec.ArgumentError, match="`x` is on GPU 0, but `y` is on GPU 1"):
        shift(torch.on_gpu(X), 1, 1, y=torch.on_gpu(X, 1))
    with pytest.raises(tilec.ArgumentError, match="`x` is on the CPU, but `y` is on GPU 0"):
        shift(X, 1, 1, y=torch.on_gpu(X))
    with pytest.raises(tilec.ArgumentError, match="`sim` runs on the CPU"):
        shift.using(backend="sim")(torch.on_gpu(X), 1, 1)


def test_tensor_maps_are_encoded_once(shift, fake, torch, monkeypatch):
    steps = (plan.Launch("ignore", 1, 32, 0, (plan.TensorMap("x", (1, 0), (16, 2), 64),)),)
    kernel, x = handwritten.shift_kernel(monkeypatch, steps), torch.on_gpu(np.zeros((3, 8), np.float32))
    kernel(x, 1, 1)
    kernel(x, 2, 1)
    assert fake.tensor_maps == [(4, [8, 3], [32], [16, 2], 64)]
    assert len(fake.launches) == 2


@pytest.mark.parametrize(
    ("capability", "target"), [((8, 6), "sm_80"), ((9, 0), "sm_90a"), ((12, 0), "sm_80")]
)
def test_each_generation_gets_code_that_it_can_load(shift, fake, capability, target):
    fake.capabilities[0] = capability
    assert np.array_equal(shift.using(backend="gpu")(X, 1, 1), X + 1)
    assert shift.compile().target == target


def test_sm_80_code_runs_on_hopper(shift):
    assert np.array_equal(shift.using(backend="gpu", target="sm_80")(X, 1, 1), X + 1)


@pytest.mark.parametrize(
    ("changes", "target", "message"),
    [
        ({"capabilities": [(7, 5)]}, None, r"Fake GPU \(compute capability 7.5\) is too old"),
        ({"capabilities": [(8, 0)]}, "sm_90a", "cannot run code for sm_90a"),
        ({"version": 12040}, None, "supports CUDA 12.4, but tilec needs 13.0"),
        ({"shared_limit": 50_000}, None, "needs 60000 bytes of shared memory"),
    ],
)
def test_an_unfit_gpu_is_refused_before_any_launch(shift, fake, changes, target, message):
    vars(fake).update(changes)
    with pytest.raises(tilec.DeviceError, match=message):
        shift.using(backend="gpu", target=target)(X, 1, 1)
    assert fake.launches == []


def test_doctor_lists_each_gpu(fake):
    fake.capabilities[1] = 7, 0
    report = CliRunner().invoke(main, ["doctor"]).output
    assert "GPU 0      Fake GPU (compute capability 9.0), 2 multiprocessors, sm_90a" in report
    assert "GPU 1      unusable" in report
    assert "gpu, sim, ref" in report


@pytest.fixture
def compiling(fake, monkeypatch):
    """Tells the fake driver the PTX of whatever is compiled."""

    def registered(*arguments, compile=Instance.compiled):
        compiled = compile(*arguments)
        fake.ptx_of_cubin[compiled.cubin] = compiled.ptx
        return compiled

    monkeypatch.setattr(Instance, "compiled", registered)


@pytest.mark.parametrize("in_place", [False, True])
def test_each_call_starts_a_clean_report_and_waits_for_it(compiling, fake, torch, capsys, in_place):
    source = "kernel f(x: f32[3, 5]):\n grid:\n  print(x[0, 1])\n  assert x[0, 1] > 0, 'low'"
    f, place = tilec.loads(source).f.using(backend="gpu", check=True), torch.on_gpu if in_place else np.array
    with pytest.raises(tilec.ExecutionError, match="4:3: error: assertion failed: low"):
        f(place(-X))
    fake.calls.clear()
    f(place(X))
    assert capsys.readouterr().out == "-1.0\n1.0\n"
    order = ["cuMemsetD8Async", "cuLaunchKernelEx", "cuStreamSynchronize", "cuMemcpyDtoH"]
    assert list(dict.fromkeys(call for call in fake.calls if call in order)) == order


def test_a_compiled_matmul_runs_on_the_gpu_by_default(compiling, examples):
    words = ["run", str(examples / "matmul.tile"), "--check", "-DM=72", "-DN=72", "-DK=72"]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert "on gpu, Fake GPU, as sm_90a" in result.output
    assert result.output.endswith("check passed\n")
