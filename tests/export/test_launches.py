"""Exported kernels give the reference's answers, by the launches that the Python runtime would make."""

from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.export.harness import Exported, aligned
from tilec import dtypes
from tilec.comparing import compare
from tilec.export import Export

BF16 = ml_dtypes.bfloat16

# Branches, a loop with a carried number and a temp inside it, a fill, and a size that only an output has.
PLANNED = """
kernel planned(x: f32[2 * N + 1], rounds: i32, out y: f32[N, W] = 7, out count: i64[]):
    step = 1
    for i in range(0, rounds, 2):
        temp t: f32[N + rounds]
        grid n in tiles(N + i):
            t[n] = x[2 * n.index] + step
        if i % 4 == 0:
            grid n in tiles(N):
                y[n, i] = t[n + i]
        else:
            step = step * 3
    grid:
        count[()] = step
"""
RANKED = """
kernel ranked(x: i16[N], out order: i64[N], out top: i16[5], out at: i64[5]):
    grid:
        order[:] = argsort(x[:])
    grid:
        top[:], at[:] = topk(x[:], 5)
"""
TF32 = """
kernel rounded(x: f32[M, 32], y: f32[32, 32], out z: f32[M, 32]):
    grid m in tiles(M):
        z[m, :] = x[m, :].to(tf32) @ y[:, :].to(tf32).T
"""


@pytest.fixture(scope="module", params=["mock", pytest.param("gpu", marks=pytest.mark.gpu)])
def exported(request, examples, tmp_path_factory):
    def example(name):
        return tilec.load(examples / f"{name}.tile")[name]

    real = request.param == "gpu"
    target = None if real else "sm_90a"
    exports = [
        Export(example("matmul").using(target=target), sizes=[{"M": 16, "N": 64, "K": 4096}]),
        Export(example("softmax").using(target=target), sizes=[{"M": 2, "N": 40000}]),
        Export(example("prefix_sum").using(target=target), sizes=[{"N": 40000}]),
        Export(tilec.loads(PLANNED).planned.using(target=target)),
        Export(tilec.loads(TF32).rounded.using(target=target)),
    ]
    fewer = {"MOST_BINARIES": 2, "_EXTENT_TOPS": (128, 1024, 4096, 16384, 65536)}  # each takes a second
    with mock.patch.multiple("tilec.export.variants", **fewer), mock.patch("tilec.export.picks._PROBES", 256):
        return Exported(tmp_path_factory.mktemp("export"), *exports, real=real)


def random(*shape, dtype=np.float32, offset=0):
    return aligned(np.random.default_rng(shape).normal(0.25, 1, shape).astype(dtype), offset)


def check(exported, name, outputs, precision=None, **inputs):
    """All of each output's memory is compared, so a write into a gap shows too."""
    before = {key: array.base.copy() for key, array in outputs.items()}
    exported.exports[name].kernel.using(backend="ref")(**inputs, **outputs)
    expected = {key: array.copy() for key, array in outputs.items()}
    for key, array in outputs.items():
        array.base[...] = before[key]
    exported.run(name, **inputs, **outputs)
    for key, array in outputs.items():
        assert (comparison := compare(array, expected[key], precision)), comparison
        got = array.base.copy()
        array.base[...] = before[key]
        array[...] = np.ndarray(
            array.shape, array.dtype, got, array.ctypes.data - array.base.ctypes.data, array.strides
        )
        assert np.array_equal(array.base, got)


def test_every_call_of_a_spread_scan_clears_its_mailbox(exported):
    for step in (1, 2):
        x = aligned(np.full(40000, step, np.float32), 0)
        check(exported, "prefix_sum", {"y": random(40000)}, x=x)


def test_tensor_maps_round_to_tf32(exported):
    x, z = random(70, 32), random(70, 32)
    exported.run("rounded", x=x, y=aligned(np.eye(32, dtype=np.float32), 0), z=z)
    expected = exported.exports["rounded"].kernel.using(backend="ref")(x, np.eye(32, dtype=np.float32))
    assert (z == expected).all() and (z != x).any()


MATMULS = {
    "aligned": lambda: (random(130, 64, dtype=BF16), random(64, 48, dtype=BF16), random(130, 48, dtype=BF16)),
    "stated": lambda: (
        random(16, 4096, dtype=BF16),
        random(4096, 64, dtype=BF16),
        random(16, 64, dtype=BF16),
    ),
    "one row": lambda: (random(1, 72, dtype=BF16), random(72, 8, dtype=BF16), random(1, 8, dtype=BF16)),
    "pitched": lambda: (
        random(9, 96, dtype=BF16)[:, :32],
        random(32, 16, dtype=BF16),
        random(9, 32, dtype=BF16)[:, 16:],
    ),
    "odd": lambda: (random(5, 33, dtype=BF16), random(33, 7, dtype=BF16), random(5, 7, dtype=BF16)),
    "offset": lambda: (
        random(8, 16, dtype=BF16, offset=2),
        random(16, 16, dtype=BF16),
        random(8, 16, dtype=BF16),
    ),
    "strided": lambda: (
        random(16, 16, dtype=BF16)[::-1],
        random(16, 16, dtype=BF16).T,
        random(16, 32, dtype=BF16)[:, ::2],
    ),
    "no terms": lambda: (random(16, 0, dtype=BF16), random(0, 16, dtype=BF16), random(16, 16, dtype=BF16)),
}


@pytest.mark.parametrize("case", MATMULS)
def test_a_product_of_any_size_and_layout(exported, case):
    a, b, c = MATMULS[case]()
    check(exported, "matmul", {"c": c}, a=a, b=b)
    if not exported.real:
        has_maps = any(not isinstance(argument, bytes) for argument in exported.seen[0].arguments)
        assert has_maps == (case in ("aligned", "stated", "one row", "pitched"))
        python = exported.exports["matmul"].kernel.using(backend="sim")
        assert case != "stated" or exported.seen[0].compiled == python.compile(a, b)


def test_a_kernel_with_temps_only_for_speed_runs_without_a_workspace(tmp_path):
    kernels = tilec.load(Path(__file__).parents[1] / "tuning" / "recut.tile")
    sizes = {"running": {"M": 1, "N": 40000}, "centred": {"M": 4096, "C": 16}}
    exports = [Export(kernels[k].using(target="sm_90a"), sizes[k], fallbacks=False) for k in sizes]
    exported = Exported(tmp_path, *exports)
    x = aligned(np.arange(40000, dtype=np.float32)[None] % 2)
    y, spread = aligned(np.zeros_like(x)), aligned(np.zeros(16, np.float32))
    assert all(exported.workspace(name, sizes[name])[1] > 0 for name in sizes)
    exported.run("running", with_workspace=False, x=x, y=y)
    np.testing.assert_array_equal(y, x.cumsum(1))
    x = aligned(np.arange(4096, dtype=np.float32)[:, None].repeat(16, 1) % 2)
    exported.run("centred", with_workspace=False, x=x, spread=spread, y=aligned(x))
    np.testing.assert_array_equal(spread, 2048)


@pytest.mark.parametrize("length", [1, 128, 132, 1000, 1001, 1025, 4096, 4100, 16388, 40000])
def test_rows_of_any_length(exported, length):
    check(exported, "softmax", {"y": random(2, length)}, x=random(2, length))
    if length == 40000 and not exported.real:
        assert ".reqnctapercluster" in exported.seen[0].compiled.ptx


def test_tensors_that_interleave_do_not_overlap(exported):
    both = random(3, 64)
    check(exported, "softmax", {"y": both[:, 32:]}, x=both[:, :32])


@pytest.mark.parametrize(("length", "rounds"), [(5, 0), (37, 7), (0, 3)])
def test_branches_loops_temps_and_fills(exported, length, rounds):
    outputs = {"y": random(length, 6), "count": aligned(np.zeros((), np.int64))}
    check(exported, "planned", outputs, dtypes.f32, x=random(2 * length + 1), rounds=rounds)
    assert outputs["count"] == {0: 1, 3: 3, 7: 9}[rounds]


def test_an_empty_problem_launches_nothing(exported):
    exported.run("softmax", x=random(0, 16), y=random(0, 16))
    assert exported.seen == []


@pytest.mark.gpu
def test_a_first_call_can_be_captured_in_a_graph(tmp_path, examples):
    torch = pytest.importorskip("torch")
    add = tilec.load(examples / "vector_add.tile").vector_add
    exported = Exported(tmp_path, Export(add, fallbacks=False), real=True)
    a, b, c = (torch.full([4096], float(n), device="cuda") for n in (1, 2, 0))
    values = {name: (x.data_ptr(), None) for name, x in zip("abc", (a, b, c))} | {"N": 4096}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert not exported.call("vector_add", values, stream=torch.cuda.current_stream().cuda_stream)
    assert (c == 0).all()
    graph.replay()
    assert (c == 3).all()


def test_a_long_sort_and_a_topk(tmp_path):
    kernel = tilec.loads(RANKED).ranked.using(target="sm_90a")
    exported = Exported(tmp_path, Export(kernel, sizes=[{"N": 9000}], fallbacks=False), real=False)
    x = aligned(np.random.default_rng(0).integers(-999, 999, 9000, np.int16), 0)
    outputs = {"order": (9000, np.int64), "top": (5, np.int16), "at": (5, np.int64)}
    check(exported, "ranked", {name: random(n, dtype=dtype) for name, (n, dtype) in outputs.items()}, x=x)
