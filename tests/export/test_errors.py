"""What an exported kernel refuses, and its life among contexts and threads."""

import random
import subprocess
from collections import Counter
from ctypes import c_char_p

import pytest

import tilec
from tests.export.harness import (
    HERE,
    STRICT,
    Exported,
    Status,
    build_mock,
    cuda_include,
    run_tool,
    write_files,
)
from tilec.export import Export

SOURCE = """
kernel staged(x: f32[M, N], scale: f16, out y: f32[M - 1, N]):
    temp t: f32[M, N]
    grid m in tiles(M), n in tiles(N):
        t[m, n] = x[m, n] * scale
    require M % 2 == 0, "M must be even: 100% \\"sure\\"??/"
    grid m in tiles(M - 1), n in tiles(N):
        y[m, n] = t[m.index + 1, n] + t[0, n][None, :]
"""
X, Y, SPARE = 1 << 30, 2 << 30, 3 << 30
GOOD = {"x": (X, None), "y": (Y, None), "scale": 2.0, "M": 4, "N": 32}
ROOM = (SPARE, 4 * 32 * 4)


@pytest.fixture(scope="module")
def built(tmp_path_factory, examples):
    staged = tilec.loads(SOURCE).staged.using(target="sm_90a")
    matmul = tilec.load(examples / "matmul.tile").matmul.using(target="sm_90a")
    exports = (Export(kernel, fallbacks=False) for kernel in (staged, matmul))
    exported = Exported(tmp_path_factory.mktemp("export"), *exports)
    exported.simulates = False
    return exported


@pytest.fixture
def exported(built, request):
    built.enter(hash(request.node.name) % 2**62 + 2)  # a context that has seen nothing
    built.mock("modules").value, built.mock("version").value = 0, 13000
    built.mock("failing", c_char_p).value = b""
    return built


def test_a_good_call_launches_on_its_stream(exported):
    assert exported.workspace("staged", GOOD) == (Status.SUCCESS, ROOM[1])
    assert exported.call("staged", GOOD, ROOM, stream=0x77) == Status.SUCCESS
    assert [seen.stream for seen in exported.seen] == [0x77, 0x77]


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"N": -32}, Status.ARGUMENT, "the size N cannot be negative: -32"),
        ({"M": 0}, Status.ARGUMENT, "give axis 0 of `y` the length -1"),
        ({"M": 1 << 40, "N": 1 << 40}, Status.ARGUMENT, "too large for any memory"),
        ({"x": (X, [1 << 61, 1])}, Status.ARGUMENT, "too large for any memory"),
        ({"x": (0, None)}, Status.ARGUMENT, "`x` is NULL"),
        ({"x": (X + 2, None)}, Status.ARGUMENT, "`x` is not aligned to its elements"),
        ({"scale": 65520.0}, Status.ARGUMENT, "`scale` cannot hold 65520"),
        ({"M": 3}, Status.REQUIREMENT, 'M must be even: 100% "sure"??/'),
        ({"y": (X, None)}, Status.OVERLAP, "`y` is written, but may overlap `x`"),
        ({"y": (X + 4 * 32 * 4 - 16, None)}, Status.OVERLAP, "may overlap `x`"),
        ({"x": (X, [64, 1]), "y": (X + 4 * 36, [64, 1])}, Status.OVERLAP, "may overlap `x`"),
        ({"y": (Y, [16, 1])}, Status.OVERLAP, "may overlap itself"),
        ({"y": (Y, [0, 1])}, Status.OVERLAP, "may overlap itself"),
        ({"x": (SPARE + 256, None)}, Status.OVERLAP, "`workspace` is written, but may overlap `x`"),
        ({"N": 24}, Status.NO_VARIANT, "N is 24, but must be a multiple of 16"),
        ({"N": 0}, Status.NO_VARIANT, "N is 0, but must be from 1 to 268435456"),
        ({"x": (X + 4, None)}, Status.NO_VARIANT, "`x` must be aligned to 16 bytes"),
        ({"x": (X, [33, 1])}, Status.NO_VARIANT, "`x` must be aligned to 16 bytes"),
        ({"x": (X, [1, 4])}, Status.NO_VARIANT, "axis 1 of `x` must have the stride 1"),
        ({"x": (X, [-32, 1])}, Status.NO_VARIANT, "strides from 1"),
        ({"M": 6}, Status.WORKSPACE, "needs 768 bytes"),
    ],
)
def test_a_bad_argument_is_an_error_and_launches_nothing(exported, change, status, message):
    assert exported.call("staged", GOOD | change, ROOM) == status
    assert message in exported.error and exported.seen == []


def test_no_real_overlap_gets_through(exported):
    generator, outcomes = random.Random(0), Counter()
    for _ in range(3000):
        strides = [[generator.choice([0, 1, 2, 3, 8, 16, -1, -2, -16]) for _ in "MN"] for _ in "xy"]
        distance = generator.randrange(-40, 40)
        x, y = ([i * a + j * b for i in range(m) for j in range(3)] for m, (a, b) in zip((4, 3), strides))
        overlaps = len(set(y)) < len(y) or any(place + distance in x for place in y)
        change = {"x": (X, strides[0]), "y": (X + 4 * distance, strides[1]), "N": 3}
        outcomes[overlaps, exported.call("staged", GOOD | change, ROOM) == Status.OVERLAP] += 1
    assert outcomes[True, False] == 0 and min(outcomes[True, True], outcomes[False, False]) > 500


@pytest.mark.parametrize("workspace", [(0, 1 << 20), (SPARE + 8, 1 << 20), (SPARE, ROOM[1] - 1)])
def test_a_bad_workspace(exported, workspace):
    assert exported.call("staged", GOOD, workspace) == Status.WORKSPACE


def test_the_size_of_the_workspace_fails_as_a_launch_would(exported):
    statuses = [exported.workspace("staged", GOOD | change)[0] for change in ({"M": 3}, {"N": 24}, {"N": -1})]
    assert statuses == [Status.REQUIREMENT, Status.NO_VARIANT, Status.ARGUMENT]


def test_each_status_has_its_own_words(exported):
    assert len({exported.c.lib_status_string(status) for status in range(len(Status) + 1)}) == len(Status) + 1


def test_the_wrong_gpu_driver_or_context(exported):
    product = {"a": (X, None), "b": (X, None), "c": (Y, None), "M": 64, "K": 64, "N": 64}
    for context, version, status, message in [
        ((0,), 13000, Status.NO_CONTEXT, "no context"),
        ((11, 80), 13000, Status.WRONG_GPU, "8.0 cannot run code for sm_90a"),
        ((12, 100), 13000, Status.WRONG_GPU, "10.0 cannot"),
        ((13, 90), 12060, Status.WRONG_GPU, "supports CUDA 12.6"),
        ((14, 90, 1024), 13000, Status.WRONG_GPU, "gives a block 1024"),
    ]:
        exported.enter(*context)
        exported.mock("version").value = version
        assert exported.call("matmul", product) == status and message in exported.error
    assert exported.mock("modules").value == 0


@pytest.mark.parametrize("function", [b"cuModuleLoadData", b"cuModuleGetFunction", b"cuLaunchKernelEx"])
def test_a_failure_of_the_driver_is_passed_on_and_not_remembered(exported, function):
    exported.mock("failing", c_char_p).value = function
    assert exported.call("staged", GOOD, ROOM) == Status.DRIVER and "out of memory" in exported.error
    exported.mock("failing", c_char_p).value = b""
    assert exported.call("staged", GOOD, ROOM) == Status.SUCCESS
    assert exported.mock("modules").value == 1


def test_code_is_loaded_once_for_each_context(exported):
    for context in (21, 22, 21, 22):
        exported.enter(context)
        assert exported.call("staged", GOOD, ROOM) == Status.SUCCESS
    assert exported.mock("modules").value == 2
    assert exported.c.lib_load() == Status.SUCCESS and exported.mock("modules").value == 3


def test_a_later_gpu_gets_the_ptx_of_sm_80(tmp_path):
    exported = Exported(tmp_path, Export(tilec.loads(SOURCE).staged.using(target="sm_80"), fallbacks=False))
    exported.simulates = False
    for capability, is_ptx in ((80, False), (87, True), (89, False), (90, True), (120, True)):
        exported.enter(capability, capability)
        assert exported.call("staged", GOOD, ROOM) == Status.SUCCESS
        assert exported.seen[0].is_ptx == is_ptx
    exported.enter(75, 75)
    assert exported.call("staged", GOOD, ROOM) == Status.WRONG_GPU


@pytest.mark.parametrize(("version", "is_ptx"), [(12080, True), (12090, True), (13000, False)])
def test_a_driver_for_cuda_12_gets_the_ptx(exported, version, is_ptx):
    exported.mock("version").value = version
    exported.enter(version)
    assert exported.call("staged", GOOD, ROOM) == Status.SUCCESS
    assert exported.seen[0].is_ptx == is_ptx and "\n.version 8.7\n" in exported.seen[0].compiled.ptx


@pytest.mark.parametrize(("target", "capability"), [("sm_100a", 100), ("sm_90a", 90)])
def test_small_tensor_maps_lose_a_bit_on_blackwell(tmp_path, examples, target, capability):
    matmul, sizes = tilec.load(examples / "matmul.tile").matmul, {"M": 256, "K": 256, "N": 256}
    exported = Exported(tmp_path, Export(matmul.using(target=target), sizes, fallbacks=False))
    exported.simulates, exported.mock("marks_maps").value = False, 1
    exported.enter(1, capability)
    tensors = {"a": (1 << 20, None), "b": (2 << 20, None), "c": (3 << 20, None)}
    assert exported.call("matmul", sizes | tensors | {"M": 240}) == Status.SUCCESS, exported.error
    maps = dict(argument for argument in exported.seen[0].arguments if isinstance(argument, tuple))
    # `a` has 120 KiB, and `b` 128.
    assert [maps[address].element_bytes >> 21 for address in (1 << 20, 2 << 20)] == [capability != 100, 1]


def test_threads_of_a_cpp_program(tmp_path, examples):
    softmax = tilec.load(examples / "softmax.tile").softmax.using(target="sm_90a")
    write_files(tmp_path, "rows", [Export(softmax, {"N": 32}, fallbacks=False)])
    build_mock(tmp_path, "-c")
    sources = [HERE / "threads.cpp", "rows.c", "mock_driver.o"]  # g++ takes the source for C++ too
    run_tool("g++", *STRICT, "-I.", "-isystem", cuda_include(), *sources, "-pthread", folder=tmp_path)
    printed = subprocess.check_output([tmp_path / "a.out"], text=True, timeout=60)
    assert printed == "0 wrong, 2 modules, 800 launches\n"
