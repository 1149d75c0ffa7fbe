"""Blocks that share a main loop: split-K within a cluster, and stream-K. The data are small integers."""

import dataclasses
import re

import numpy as np
import pytest
from xdsl.passes import ModulePass

import tilec
from tests.export.harness import Exported, aligned
from tests.passes.test_tile_shapes import BF16, compiled, exact, integers, label, shape
from tilec.dialects.decisions import Search, SearchAttr
from tilec.dialects.queries import kernels_in
from tilec.errors import CompileError, ExecutionError
from tilec.export.variants import Served

LOOP = """
kernel f[T = bf16, U = f32](a: T[M, K], b: T[K, N], bias: f32[N], out c: U[M, N]):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], wide(T))
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
"""
GEMM = LOOP + "        c[m, n] = maximum(acc.to(f32) + bias[n], 0).to(U)\n"
NARROW = GEMM.replace("U = f32", "U = bf16")
BOTH = [shape(64, 32, split_k=3), shape(64, 32, stream_k=1)]


def operands(m, n, k, dtype=BF16):
    order = "C" if dtype is BF16 else "F"
    return (
        integers(m, k, dtype=dtype),
        integers(k, n, dtype=dtype, order=order),
        integers(n, dtype=np.float32),
    )


def kernel_with(source, choice, arguments, **options):
    kernel = tilec.loads(source).f.using(**{"backend": "sim", "target": "sm_90a", "tuning": False, **options})
    built = compiled(kernel, arguments, choice)
    assert not built.assembler_notes
    assert not any(launch.spill_bytes for launch in built.launches)
    return kernel, built


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


def check_gemm(source, choice, arguments, **options):
    kernel, built = kernel_with(source, choice, arguments, **options)
    a, b, bias = map(exact, arguments)
    got = kernel(*arguments)
    np.testing.assert_array_equal(got, np.maximum(a @ b + bias, 0).astype(got.dtype))
    return built


@pytest.mark.parametrize(
    "choice, sizes, invites",
    [
        (shape(8, 64, swapped=1, split_k=8), (3, 72, 328), False),  # two shares are empty
        (shape(88, 64, swapped=1, split_k=3, resident=1), (85, 56, 264), False),
        (shape(128, 256, 8, split_k=2), (100, 200, 136), True),
        (shape(192, 48, 4, split_k=5), (130, 40, 328), True),
        (shape(128, 128, 8, split_k=5), (70, 101, 328), True),  # an odd width: one block takes all, in rounds
        (shape(64, 32, split_k=2), (70, 35, 71), False),  # no TMA
    ],
    ids=label,
)
def test_split_k(backend, choice, sizes, invites):
    built = check_gemm(NARROW, choice, operands(*sizes), backend=backend)
    assert len(built.launches) == 1
    assert f".reqnctapercluster {choice['split_k']}," in built.ptx
    assert ("mbarrier.arrive.shared::cluster" in built.ptx) == invites


@pytest.mark.parametrize(
    "choice, sizes",
    [
        (shape(8, 64, swapped=1, resident=4, split_k=8), (3, 72, 648)),  # a tile to a cluster
        (shape(8, 64, swapped=1, resident=4, split_k=2), (3, 264, 200)),  # the last cluster has six to spare
        (shape(64, 32, resident=3, split_k=2), (70, 56, 264)),  # a tile in both bundles
        (shape(64, 64, swapped=1, resident=2, split_k=4), (60, 72, 328)),  # staged stores
        (shape(64, 64, resident=3, split_k=6), (60, 61, 392)),  # invitations, in rounds
    ],
    ids=label,
)
def test_bundles(backend, choice, sizes):
    built = check_gemm(NARROW, choice | {"bundled": 1}, operands(*sizes), backend=backend)
    assert [(x.threads, x.cluster) for x in built.launches] == [(160 * choice["resident"], 2)]


@pytest.mark.parametrize(
    "choice, sizes",
    [
        (shape(64, 32, stream_k=1), (60, 24, 456)),  # one tile for all blocks
        (shape(8, 64, swapped=1, stream_k=1), (3, 840, 200)),  # whole waves first
        (shape(128, 256, 8, stream_k=1), (130, 200, 136)),
    ],
    ids=label,
)
def test_stream_k(backend, choice, sizes):
    built = check_gemm(NARROW, choice, operands(*sizes), backend=backend)
    assert [launch.is_stage for launch in built.launches] == [False, True]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("choice", [shape(64, 32), shape(8, 64, swapped=1, split_k=3), *BOTH], ids=label)
def test_a_residual_is_loaded_before_the_loop_and_added_once(backend, choice, dtype):
    source = LOOP.replace("out c: U", f"inout c: {dtype}") + "        c[m, n] += acc\n"
    a, b, bias = operands(70, 40, 264)
    c = integers(70, 40, dtype=np.float32 if dtype == "f32" else BF16)
    wanted = (exact(c) + exact(a) @ exact(b)).astype(c.dtype)
    kernel, built = kernel_with(source, choice, (a, b, bias, c), backend=backend)
    kernel(a, b, bias, c)
    np.testing.assert_array_equal(c, wanted)
    assert dtype != "f32" or built.ptx.index("ld.global") < built.ptx.index("wgmma.mma_async")


def test_a_residual_that_the_loop_writes_is_loaded_after_it(backend):
    source = LOOP.replace("out c", "inout c") + "            c[m, n] += 1\n        c[m, n] += acc\n"
    a, b, bias = operands(70, 40, 256)
    c = np.zeros((70, 40), np.float32)
    kernel_with(source, shape(64, 32, k=64), (a, b, bias, c), backend=backend)[0](a, b, bias, c)
    np.testing.assert_array_equal(c, 4 + exact(a) @ exact(b))


@pytest.mark.gpu
@pytest.mark.parametrize("choice", [shape(128, 256, 8, stream_k=1), shape(128, 128, 8, split_k=4)], ids=label)
def test_more_tiles_than_multiprocessors_give_the_same_bits_each_time(choice):
    arguments = operands(2500, 4104, 520)
    check_gemm(GEMM, choice, arguments, backend="gpu")
    noisy = [np.random.default_rng(0).normal(size=x.shape).astype(x.dtype) for x in arguments]
    kernel, _ = kernel_with(GEMM, choice, noisy, backend="gpu")
    assert len({kernel(*noisy).tobytes() for _ in range(4)}) == 1


@pytest.mark.parametrize(
    "target, choice, dtype",
    [
        ("sm_80", shape(32, 32, 2, k=32, stream_k=1), np.int8),
        ("sm_100a", shape(128, 32, 8, stream_k=1), BF16),
        ("sm_100a", shape(128, 32, 8, split_k=4), BF16),
    ],
    ids=label,
)
def test_other_targets(target, choice, dtype):
    check_gemm(GEMM, choice, operands(40, 56, 176, dtype), target=target)


@pytest.mark.parametrize("way", [{"split_k": 3}, {"stream_k": 1}], ids=label)
def test_sums_of_f64_travel_whole(backend, way):
    a, b, bias = operands(40, 24, 104, np.float64)
    a = a * (1 + 2.0**-40)  # so that the low words count
    source = LOOP.replace("U = f32", "U = f64") + "        c[m, n] = acc\n"
    kernel, _ = kernel_with(source, shape(32, 32, 2, k=16, **way), (a, b, bias), backend=backend)
    np.testing.assert_array_equal(kernel(a, b, bias), a @ b)


@pytest.mark.parametrize("choice", BOTH, ids=label)
def test_every_order_of_blocks_and_warps_gives_the_same_bits(choice):
    random = np.random.default_rng(0)
    arguments = [
        (random.normal(size=x.shape) * 9 ** random.normal(size=x.shape)).astype(x.dtype)
        for x in operands(20, 24, 384)
    ]
    kernel, _ = kernel_with(GEMM, choice, arguments)
    assert len({kernel.using(seed=seed)(*arguments).tobytes() for seed in range(6)}) == 1


def run_edited(pattern, new):
    arguments = operands(20, 24, 384)
    kernel, built = kernel_with(GEMM, BOTH[1], arguments)
    ptx, count = re.subn(pattern, new, built.ptx)
    assert count
    instance, variant = kernel.specialize(arguments, {})
    instance.adopt(variant, dataclasses.replace(built, ptx=ptx))
    a, b, bias = map(exact, arguments)
    np.testing.assert_array_equal(kernel(*arguments), np.maximum(a @ b + bias, 0))


@pytest.mark.parametrize(
    "edit", [("atom.acq_rel", "atom.relaxed"), ("ld.acquire", "ld.relaxed"), ("bar.sync 1,.*", "")], ids=str
)
def test_the_simulator_reports_partial_sums_that_nothing_orders(edit):
    with pytest.raises(ExecutionError, match="global-memory race"):
        run_edited(*edit)


def test_a_tail_that_finds_the_others_only_after_leaving_its_part_finishes_too():
    """On a GPU they can come between its two looks at the counter. Here the first look sees nothing."""
    run_edited(".*ld.acquire.*", "")


def test_stream_k_cuts_a_few_long_tiles_alike(backend, monkeypatch):
    monkeypatch.setattr(
        "tilec.cost.tunables.LEAST_ALIGNED_SHARES", 3
    )  # the simulator has few multiprocessors
    choice = shape(64, 32, k=16, stream_k=1, resident=2)
    check_gemm(GEMM, choice, operands(70, 24, 16 * (7 if backend == "sim" else 401)), backend=backend)


@pytest.mark.parametrize("choice", [*BOTH, shape(64, 32, resident=3, split_k=3, bundled=1)], ids=label)
def test_exported_c_runs_it(backend, choice, tmp_path, monkeypatch):
    arguments = operands(70, 40, 200)
    kernel, built = kernel_with(GEMM, choice, arguments)
    variant = kernel.specialize(arguments, {})[1]
    monkeypatch.setattr("tilec.export.compile_variants", lambda *_: [Served(variant, (built,))])
    exported = Exported(tmp_path, kernel, real=backend == "gpu")
    a, b, bias, c = map(aligned, (*arguments, np.zeros((70, 40), np.float32)))
    exported.run("f", a=a, b=b, bias=bias, c=c)
    np.testing.assert_array_equal(c, np.maximum(exact(a) @ exact(b) + bias, 0))
    assert (exported.workspace("f", {"M": 70, "N": 40, "K": 200})[1] > 0) == ("stream_k" in choice)


@dataclasses.dataclass(frozen=True)
class Choose(ModulePass):
    name = "choose"
    after = "specialize"

    choice: int = 0

    def apply(self, ctx, op):
        for kernel in kernels_in(op):
            kernel.attributes["search"] = SearchAttr(Search(((0, tuple(BOTH[self.choice].items())),)))


@pytest.mark.parametrize("choice, line", [(0, "split-K in 3: a cluster's"), (1, "stream-K: blocks share")])
def test_explain_says_so_and_no_second_stage_adds_the_parts(choice, line):
    pipeline = tilec.Pipeline.default().insert(Choose(choice))
    explanation = tilec.loads(GEMM).f.using(target="sm_90a", pipeline=pipeline).explain(M=64, N=64, K=8192)
    assert len(explanation.launches) == 1 and line in str(explanation)


EPILOGUES = """
kernel f(a: bf16[R, M, K], b: bf16[R, K, N], w: bf16[N, P], inout y: f32[M, N],
         out z: f32[M, P], out top: f32[M]):
    grid m in tiles(M):
        acc, squares = y[m, :], zeros([m], f32)
        for r in range(R):
            for k in tiles(K):
                x = a[r, m, k]
                acc += x @ b[r, k, :]
                squares += sum(x.to(f32) * x.to(f32), axis=1)
        y[m, :] = acc
        top[m] = max(acc, axis=1) + squares
        z[m, :] = acc.to(bf16) @ w[:, :]
"""


@pytest.mark.parametrize("sharing", [{"split_k": 2}, {"stream_k": 1}], ids=label)
def test_initial_values_further_sums_nested_loops_and_any_epilogue(backend, sharing):
    a, b, w, y = (
        integers(3, 70, 40),
        integers(3, 40, 24),
        integers(24, 16),
        integers(70, 24, dtype=np.float32),
    )
    total = y + np.einsum("rmk,rkn->mn", exact(a), exact(b))
    kernel, _ = kernel_with(
        EPILOGUES, {"@m": 64, "@k": 32, "warps": 4, **sharing}, (a, b, w, y), backend=backend
    )
    *_, z, top = kernel(a, b, w, y)
    np.testing.assert_array_equal(y, total)
    np.testing.assert_array_equal(top, total.max(axis=1) + (exact(a) ** 2).sum(axis=(0, 2)))
    np.testing.assert_array_equal(z, exact(total.astype(BF16)) @ exact(w))


@pytest.mark.parametrize(
    "source, sharing, target, reason",
    [
        (GEMM, {"split_k": 2}, "sm_80", "sm_80 has no clusters"),
        (GEMM, {"split_k": 9}, "sm_90a", "from 2 to 8 blocks"),
        (GEMM, {"split_k": 2, "stream_k": 1}, "sm_90a", "it uses stream-K"),
        (GEMM.replace("acc += ", "acc = acc * 0.5 + "), {"stream_k": 1}, "sm_90a", "does more than add"),
        (GEMM.replace("tiles(K)", "tiles(m.stop)"), {"split_k": 2}, "sm_90a", "do not fix the trips"),
        (GEMM.replace("tiles(N)", "tiles(m.stop)"), {"stream_k": 1}, "sm_90a", "no rectangle"),
        (
            GEMM.replace("        for k", "        c[m, n] = 0\n        for k"),
            {"stream_k": 1},
            "sm_90a",
            "it writes",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_an_obstacle_is_named(source, sharing, target, reason):
    with pytest.raises(CompileError, match=reason):
        kernel_with(source, shape(64, 32, **sharing), operands(64, 64, 64), target=target)
