"""The `gpu` backend against the fake driver. test_gpu.py runs this file in a process of its own."""

import math
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from click.testing import CliRunner

import tilec
from tests.runtime import handwritten
from tests.runtime.fake_driver import FIRST_CONTEXT, SMALL_MAP_BIT, FakeDriver
from tilec.abi import plan
from tilec.api.compile_cache import Instance
from tilec.cli import main
from tilec.runtime import driver, gpu
from tilec.runtime.frameworks import dlpack
from tilec.runtime.frameworks.strided import Strided
from tilec.runtime.launch.schedule import make_schedule

X = np.arange(15, dtype=np.float32).reshape(3, 5)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return FakeDriver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(autouse=True)
def fake(installed):
    installed.reset()
    driver._opened.cache_clear()
    driver.direct.cache_clear()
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
        requires_grad, _version = False, 0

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

    class TensorGuards:
        def __init__(self, *tensors, **_):
            self.expected = self.facts(tensors)

        def facts(self, tensors):
            return [isinstance(t, Tensor) and (t.shape, t.dtype, t.device) for t in tensors]

        def check(self, *tensors):
            return self.facts(tensors) == self.expected

    def on_gpu(array, index=0):
        tensor = Tensor(array.shape, dtype(array.dtype.name), device("cuda", index))
        tensor.values[...] = array
        return tensor

    def increment_version(tensors):
        for tensor in tensors:
            tensor._version += 1

    module = types.ModuleType("torch")
    vars(module).update(Tensor=Tensor, empty=Tensor, device=device, on_gpu=on_gpu, streams=[0, 0])
    module.is_grad_enabled = lambda: True
    module.autograd = types.SimpleNamespace(
        forward_ad=types.SimpleNamespace(_current_level=-1),
    )
    module.float32, module.uint8 = dtype("float32"), dtype("uint8")
    module._C = types.SimpleNamespace(_cuda_getCurrentRawStream=lambda index: module.streams[index])
    module._C._is_tracing, module._C._get_dispatch_mode = lambda: False, lambda key: None
    module._C._len_torch_dispatch_stack = lambda: 0
    module._C._increment_version = increment_version
    module._C._TorchDispatchModeKey = types.SimpleNamespace(PROXY=1)
    module._C._dynamo = types.SimpleNamespace(guards=types.SimpleNamespace(TensorGuards=TensorGuards))
    module.nn = types.SimpleNamespace(Parameter=Tensor)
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
    assert fake.calls == ["cuCtxGetCurrent", "cuLaunchKernelEx", "cuLaunchKernelEx"]


def test_another_devices_context_is_restored(shift, fake, torch):
    fake.contexts.append(FIRST_CONTEXT + 1)
    shift(torch.on_gpu(X, 0), 2, 0)
    assert fake.contexts.pop() == FIRST_CONTEXT + 1
    assert {device for _, _, device in fake.launches} == {0}


def test_a_call_runs_in_whichever_context_of_its_gpu_is_current(shift, fake, torch):
    x, y = torch.on_gpu(X), torch.on_gpu(-X)
    for number, context in enumerate([0x10, 0, 0, 0x10, 0x20, 0x20, 0]):
        fake.contexts.append(FIRST_CONTEXT + context)
        shift(x, number, 1, y=y)
        assert fake.contexts.pop() == FIRST_CONTEXT + context and fake.launches[-1] == ("add", 0, context)
        assert np.array_equal(y.values, X + number) and y._version == number + 1
    assert len(fake.modules) == 3 and "cuCtxPushCurrent" not in fake.calls


def test_a_new_context_at_an_old_address_gets_its_own_code(shift, fake, torch):
    fake.contexts.append(FIRST_CONTEXT + 0x10)
    for fake.context_ids[fake.contexts[-1]] in (1, 1, 1, 2):
        shift(torch.on_gpu(X), 1, 0)
    fake.contexts.pop()
    assert len(fake.modules) == 2


def test_what_names_no_gpu_takes_the_current_one(shift, fake):
    fake.capabilities = [(7, 5), (8, 0)]
    fake.contexts.append(FIRST_CONTEXT + 1)
    assert shift.compile().target == "sm_80"
    assert np.array_equal(shift.using(backend="gpu")(X, 1, 1), X + 1)
    fake.contexts.pop()
    assert {gpu for _, _, gpu in fake.launches} == {1}


def test_tuning_records_are_those_of_the_tensors_gpu(shift, fake, torch, monkeypatch):
    fake.capabilities, asked = [(7, 5), (8, 0)], []
    monkeypatch.setattr("tilec.tuning.records.Records.exist", lambda _: True)
    monkeypatch.setattr("tilec.tuning.call.TunableCall.recorded_binary", lambda *given: asked.append(given))
    x = torch.on_gpu(X, 1)
    assert shift.compile(x, 1, 1).target == "sm_80" and np.array_equal(shift(x, 1, 1).values, X + 1)
    assert len(asked) == 2


def test_an_empty_array_with_no_address_is_on_the_gpu_of_the_others(compiling, fake, torch):
    source = "kernel f(e: f32[E], inout x: f32[N]):\n grid n in tiles(N):\n  x[n] += E + 1"
    empty, x, fake.gpu_of_memory = Interfaced(torch.on_gpu(X[0, :0])), torch.on_gpu(X[0], 1), 1
    empty.__cuda_array_interface__["data"] = 0, False
    tilec.loads(source).f(empty, Interfaced(x))
    assert np.array_equal(x.values, X[0] + 1) and fake.launches[-1][2] == 1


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
    ("capability", "rows", "keeps_bit"), [((10, 0), 4095, False), ((10, 0), 4096, True), ((9, 0), 3, True)]
)
def test_small_tensor_maps_lose_a_bit_on_blackwell(
    compiling, fake, torch, monkeypatch, capability, rows, keeps_bit
):
    steps = (plan.Launch("ignore", 1, 32, 0, (plan.TensorMap("x", (1, 0), (16, 2), 64),)),)
    kernel = handwritten.shift_kernel(monkeypatch, steps)
    fake.capabilities[0], fake.marks_maps = capability, True
    fake.ptx_of_cubin[kernel.compile().cubin] = kernel.compile().ptx
    for _ in range(2):  # the second call moves the map
        kernel(torch.on_gpu(np.zeros((rows, 8), np.float32)), 1, 1)
        assert bool(np.frombuffer(fake.last_arguments[0], np.uint64)[1] & SMALL_MAP_BIT) == keeps_bit


class Interfaced:
    """An array of an unknown library, with the CUDA array interface."""

    def __init__(self, tensor, stream=None):
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (tensor.address, False),
            "typestr": "<f4",
            "shape": tensor.shape,
            "stream": stream,
        }


def test_the_streams_of_other_libraries_are_waited_for_and_made_to_wait(shift, fake, torch):
    torch.streams[0], y = 0x7700, torch.on_gpu(-X)
    shift(torch.on_gpu(X), 1, 0, y=Interfaced(y, stream=0x8800))
    assert np.array_equal(y.values, X)
    assert fake.launches == [("wait", 0x7700, 0x8800), *[("add", 0x7700, 0)] * 2, ("wait", 0x8800, 0x7700)]
    assert "cuStreamSynchronize" not in fake.calls and fake.handles == {}


def test_arrays_with_no_known_stream_are_waited_for_unless_one_is_named(shift, fake, torch):
    x, y = Interfaced(torch.on_gpu(X)), Interfaced(written := torch.on_gpu(-X))
    assert shift.using(stream=0x9900)(x, 1, 1, y=y) is y
    assert np.array_equal(written.values, X + 1) and len(fake.allocations) == 2
    assert {stream for _, stream, _ in fake.launches} == {0x9900} and "cuStreamSynchronize" not in fake.calls
    shift(x, 1, 1, y=y)
    assert fake.launches[-1] == ("add", 0, 0) and "cuStreamSynchronize" in fake.calls
    with pytest.raises(tilec.ArgumentError, match="pass each `out` tensor"):
        shift(x, 1, 1)
    with pytest.raises(tilec.ArgumentError, match="make the stream current"):
        shift.using(stream=0x9900)(written, 1, 1)


def test_nothing_keeps_a_dlpack_tensor_after_its_call(shift, torch, monkeypatch):
    class Capsuled:
        def __dlpack__(self, **_):
            return self

    def export(array):
        address = dlpack.HeldAddress(x.address)
        address.owner = array
        return dlpack.Exported(address, Strided.row_major(X.dtype, X.shape), True, 0)

    monkeypatch.setattr(dlpack, "export", export)
    x, y, array = torch.on_gpu(X), torch.on_gpu(-X), Capsuled()
    shift(array, 1, 1, y=y)
    owner, array = weakref.ref(array), None
    assert np.array_equal(y.values, X + 1) and owner() is None


def test_each_call_takes_the_stream_that_is_current(shift, fake, torch):
    for torch.streams[0] in (0x7700, 0x8800, 0):
        shift(torch.on_gpu(X), 1, 0)
    assert [stream for _, stream, _ in fake.launches[::2]] == [0x7700, 0x8800, 0]


def test_a_matmul_follows_its_tensors_to_new_addresses(compiling, fake, torch, examples):
    matmul = tilec.load(examples / "matmul.tile").matmul
    for value in (1, 2):
        a, c = (torch.on_gpu(np.full((64, 64), fill, np.float16)) for fill in (value, 0))
        assert (matmul(a, a, c=c).values == 64 * value**2).all()
    assert fake.calls.count("cuTensorMapReplaceAddress") == len(fake.tensor_maps) > 0


def test_scalars_that_steer_nothing_change_without_a_new_schedule(fake, torch, monkeypatch):
    doubled = plan.Assign("$2", "mul", "f32", "f32", ("by", 2.0))
    loop = plan.Loop("$i", 0, "times", 1, (handwritten.add("y", "y", "$2"),))
    shift = handwritten.shift_kernel(monkeypatch, (doubled, handwritten.add("x", "y", "by"), loop))
    fake.ptx_of_cubin[shift.compile().cubin] = shift.compile().ptx
    x, schedules = torch.on_gpu(X), []
    monkeypatch.setattr(gpu, "make_schedule", lambda *given: schedules.append(1) or make_schedule(*given))
    for by, times in [(1.0, 1), (2.0, 1), (3.0, 1), (2.0, 1), (4.0, 2), (5.0, 2), (-6.0, 1)]:
        assert np.array_equal(shift(x, by, times).values, X + by + 2 * by * times)
    assert len(schedules) == 2
    with pytest.raises(tilec.ArgumentError, match="`by` is f32, which cannot hold 1e"):
        shift(x, 1e39, 1)
    with pytest.raises(tilec.ArgumentError, match="`by` is f32 and must be a number"):
        shift(x, x, 1)


def test_a_varying_seed_gives_what_the_reference_does(compiling, torch):
    source = """\
kernel noise(x: f32[N], seed: i64, low: i8, by: f16, count: i32, out y: f32[N]):
    require count > 0
    grid n in tiles(count):
        y[n] = rand(seed, n.index) * by + low + x[n]
"""
    noise, x = tilec.loads(source).noise, X.ravel()
    for numbers in [(1, 2, 0.5, 15), (-1, -3, 2.0, 15), (1 << 40, 0, -1.0, 15), (1 << 40, 0, -1.0, 4)]:
        got = noise(torch.on_gpu(x), *numbers, y=torch.on_gpu(x)).values
        assert np.allclose(got, noise(x, *numbers, y=x.copy()), rtol=1e-6, atol=0)
    with pytest.raises(tilec.ArgumentError, match="count > 0"):
        noise(torch.on_gpu(x), 1, 2, 0.5, 0, y=torch.on_gpu(x))


def test_a_kernel_that_prints_refuses_to_be_captured(compiling, fake, torch):
    fake.capture = []
    with pytest.raises(tilec.ArgumentError, match=r"(?s)3:3: .*a graph cannot capture it"):
        tilec.loads("kernel f(x: f32[3, 5]):\n grid:\n  print(x[0, 1])").f(torch.on_gpu(X))
    assert fake.capture == []


@pytest.mark.parametrize(
    ("capability", "chosen", "target", "loads_cubin"),
    [
        ((8, 0), None, "sm_80", True),
        ((8, 7), None, "sm_86", False),
        ((8, 9), None, "sm_89", True),
        ((8, 9), "sm_80", "sm_80", True),
        ((9, 0), None, "sm_90a", True),
        ((9, 0), "sm_89", "sm_89", False),
        ((10, 0), None, "sm_80", False),
        ((10, 0), "sm_100a", "sm_100a", True),
        ((12, 1), None, "sm_120", True),
    ],
)
def test_each_generation_gets_code_that_it_can_load(shift, fake, capability, chosen, target, loads_cubin):
    fake.capabilities[0], shift = capability, shift.using(backend="gpu", target=chosen)
    built = shift.compile()
    fake.ptx_of_cubin = {built.cubin: built.ptx}
    assert built.target == target and np.array_equal(shift(X, 1, 1), X + 1)
    assert fake.cubins_loaded == loads_cubin


@pytest.mark.parametrize("version", [12080, 12090])
def test_a_driver_for_cuda_12_gets_the_ptx(fake, examples, version):
    fake.version, a = version, np.ones((64, 64), np.float16)
    assert (tilec.load(examples / "matmul.tile").matmul.using(backend="gpu")(a, a) == 64).all()
    assert (
        fake.cubins_loaded == 0
        and "assembles each kernel's PTX" in CliRunner().invoke(main, ["doctor"]).output
    )


def test_an_unknown_card_gets_a_target_that_fits_its_shared_memory(shift, fake):
    fake.capabilities[0], fake.shared_limit = (13, 0), 99 * 1024
    assert shift.compile().target == "sm_86"


def test_sm_80_code_runs_on_hopper(shift):
    assert np.array_equal(shift.using(backend="gpu", target="sm_80")(X, 1, 1), X + 1)


@pytest.mark.parametrize(
    ("changes", "target", "message"),
    [
        ({"capabilities": [(7, 0)]}, None, r"Fake GPU \(compute capability 7.0\) is too old"),
        ({"capabilities": [(8, 0)]}, "sm_90a", "cannot run code for sm_90a"),
        ({"capabilities": [(8, 6)]}, "sm_89", "cannot run code for sm_89"),
        ({"capabilities": [(12, 0)]}, "sm_100a", "cannot run code for sm_100a"),
        ({"version": 12040}, None, "supports CUDA 12.4, but tilec needs 12.8"),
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
    assert "can run sm_75, sm_80, sm_86, sm_89, sm_90a\n" in report and "opts in" not in report


def test_doctor_lists_no_target_that_needs_more_shared_memory_than_the_card_has(fake):
    fake.capabilities, fake.shared_limit = [(8, 9)], 99 * 1024
    assert "can run sm_75, sm_86, sm_89\n" in CliRunner().invoke(main, ["doctor"]).output


def test_doctor_says_what_has_not_run_on_hardware(fake):
    fake.capabilities = [(10, 0)]
    report = CliRunner().invoke(main, ["doctor"]).output
    assert "the default is the portable sm_80; `--target sm_100a` opts in" in report
    assert "sm_100a is assembled and simulated, but has not run on hardware" in report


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


@pytest.mark.parametrize("largest", [8, 16])
def test_a_card_gets_clusters_that_it_has_room_for(compiling, fake, examples, monkeypatch, largest):
    fake.largest_cluster, launched = largest, []
    monkeypatch.setattr(fake, "launch", lambda handle, *_: launched.append(fake.functions[handle - 1]["ptx"]))
    softmax = tilec.load(examples / "softmax.tile").softmax.using(backend="gpu")
    softmax(np.zeros((16, 151936), np.float32))
    assert launched and all((".reqnctapercluster 16" in ptx) == (largest == 16) for ptx in launched)


def test_a_compiled_matmul_runs_on_the_gpu_by_default(compiling, examples):
    words = ["run", str(examples / "matmul.tile"), "--check", "-DM=72", "-DN=72", "-DK=72"]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert "on gpu, Fake GPU, as sm_90a" in result.output
    assert result.output.endswith("check passed\n")
