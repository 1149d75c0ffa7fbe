"""`pipeline-loops` and `orient-products`: small edits of attention and GEMMs stay right, and overlapped."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec.abi.plan import TensorMap
from tilec.codegen.ptxas import assemble
from tilec.passes.sm.pipeline_loops import PipelineLoops

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
on_the_chip = pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])

ATTENTION = """
kernel f(
    q: bf16[H, S, 64], k: {keys}[H, S, 64], v: {values}[H, S, 64], r: bf16[S, 32], bias: bf16[S, S],
    out o: f32[H, S, 64],
):
    grid h in range(H), m in tiles(S, size=128):
        top, total, acc = full([m], -1e30, f32), zeros([m], f32), zeros([m, 64], f32)
        for n in tiles(S, size=64):
            s = q[h, m, :] @ k[h, n, :].to(bf16).T{more}
            new_top = maximum(top, max(s, axis=1))
            p, keep = exp(s - new_top[:, None]), exp(top - new_top)
            top, total = new_top, total * keep + sum(p, axis=1)
            acc = acc * keep[:, None] + p.to(bf16) @ v[h, n, :].to(bf16)
        o[h, m, :] = acc / total[:, None]
"""
EDITS = {
    "two-scores": ("bf16", "bf16", " + r[m, :] @ r[n, :].T"),
    "weighted-scores": ("bf16", "bf16", " * 0.5 + r[m, :] @ r[n, :].T * 0.25"),
    "fp8": ("f8e4m3", "f8e4m3", ""),
    "fp8-keys": ("f8e4m3", "bf16", ""),
    "fp8-values": ("bf16", "f8e4m3", ""),
    "bias": ("bf16", "bf16", " + bias[m, n]"),
}


def normal(*shape, dtype=BF16) -> np.ndarray:
    return (np.random.default_rng(shape).standard_normal(shape) * 0.5).astype(dtype)


def main_loops(kernel, *arguments):
    (launch,) = kernel.explain(*arguments).launches
    return launch.main_loops


def check_against_ref(kernel, *arguments):
    """An operand that is rounded to bf16 may differ by its last bit."""
    results, wanted = kernel(*arguments), kernel.using(backend="ref")(*arguments)
    np.testing.assert_allclose(results, wanted, atol=2**-8 * np.abs(wanted).max())


@on_the_chip
@pytest.mark.parametrize("edit", EDITS)
def test_a_small_edit_of_attention_keeps_its_overlap(edit, backend):
    keys, values, more = EDITS[edit]
    source = ATTENTION.format(keys=keys, values=values, more=more)
    kernel, types = (
        tilec.loads(source).f.using(backend=backend, target="sm_90a"),
        {"bf16": BF16, "f8e4m3": FP8},
    )
    q, k, v = normal(1, 328, 64), normal(1, 328, 64)[:, ::-1].astype(types[keys]), normal(1, 328, 64) * 2
    arguments = q, k.copy(), v.astype(types[values]), normal(328, 32), normal(328, 328)
    check_against_ref(kernel, *arguments)
    assert {(loop.overlap, loop.ping_pong) for loop in main_loops(kernel, *arguments)} == {("chained", True)}


@on_the_chip
def test_the_keys_are_released_by_a_lane_that_the_softmax_picks(backend):
    """So ptxas cannot lift the wait for the values. Large rows pick another lane than small ones."""
    source = ATTENTION.format(keys="bf16", values="bf16", more="").replace("size=64", "size=128")
    kernel, q = tilec.loads(source).f.using(backend=backend, target="sm_90a"), normal(1, 392, 64)[:, :, ::-1]
    large = (q * np.where(np.arange(392)[:, None] % 48, 1, 256)).astype(BF16)
    arguments = large, normal(1, 392, 64), normal(1, 392, 64) * 2, normal(392, 32), normal(392, 392)
    check_against_ref(kernel, *(np.ascontiguousarray(x) for x in arguments))
    lines = [x for x in kernel.compile(*arguments).ptx.splitlines() if ".loc" not in x]
    assert re.search(
        r"vote\S+ (%p\d+),.*\n *selp.b32 \S+ 1, 0, \1;(\n.*){1,6}mbarrier.arrive", "\n".join(lines)
    )


@on_the_chip
@pytest.mark.parametrize(("width", "row_bytes"), [(72, 128), (96, 64), (136, 128)])
def test_heads_of_an_odd_width_are_fetched_in_wide_rows(width, row_bytes, backend):
    """The NaNs beside each row must reach no MMA."""
    source = ATTENTION.format(keys="bf16", values="bf16", more="").replace("64]", f"{width}]")
    kernel = tilec.loads(source).f.using(backend=backend, target="sm_90a")
    heads = [normal(1, 200, 192) * scale for scale in (1, -1, 2)]
    for head in heads:
        head[..., width:] = np.nan
    arguments = *(head.astype(BF16)[..., :width] for head in heads), normal(200, 32), normal(200, 200)
    check_against_ref(kernel, *arguments)
    (launch,) = kernel.compile(*arguments).launches
    assert [x.swizzle_bytes for x in launch.arguments if isinstance(x, TensorMap)] == [row_bytes] * 3


WEIGHTS = """
kernel f(x: bf16[M, K], w: i8[K, N], scale: bf16[N], out y: f32[{result}]):
    grid m in tiles(M, size=128), n in tiles(N, size=128):
        acc = zeros([{tile}], f32)
        for k in tiles(K, size=64):
            acc += {product}
        y[{tile}] = acc
"""
RIGHT = WEIGHTS.format(result="M, N", tile="m, n", product="x[m, k] @ (w[k, n] * scale[None, n]).to(bf16)")
LEFT = WEIGHTS.format(result="N, M", tile="n, m", product="w[k, n].T.to(bf16) @ x[m, k].T")


@on_the_chip
@pytest.mark.parametrize(
    ("source", "converter", "overlap"),
    [(RIGHT, True, "accumulating"), (RIGHT, False, "accumulating"), (LEFT, True, "decoding")],
    ids=["by-the-producer", "by-the-consumers", "in-registers"],
)
def test_weights_are_converted_under_the_mma_before(source, converter, overlap, backend):
    own = PipelineLoops(converter=converter)
    pipeline = tilec.Pipeline(
        tuple(own if x.name == own.name else x for x in tilec.Pipeline.default("sm_90a").passes)
    ).without("orient-decodes")
    kernel = tilec.loads(source).f.using(backend=backend, target="sm_90a", pipeline=pipeline)
    x, w, scale = (np.random.default_rng(0).integers(-4, 4, shape) for shape in ((130, 400), (400, 128), 128))
    arguments = x.astype(BF16), w.astype(np.int8), scale.astype(BF16)
    np.testing.assert_array_equal(kernel(*arguments), x @ (w * scale) if source is RIGHT else (x @ w).T)
    assert {loop.overlap for loop in main_loops(kernel, *arguments)} == {overlap}
    assert not assemble(kernel.compile(*arguments).ptx, "sm_90a").notes


KEY_GRADIENTS = """
kernel f(
    q: bf16[S, D], k: bf16[S, D], v: bf16[S, D], do: bf16[S, D], lse: f32[S],
    out dk: f32[S, D], out dv: f32[S, D],
):
    grid n in tiles(S, size=128):
        k_acc, v_acc = zeros([n, D], f32), zeros([n, D], f32)
        for m in tiles(n.start, S):
            s = where(m.index[:, None] >= n.index[None, :], q[m, :] @ k[n, :].T * 0.125, -inf)
            p = exp(s - lse[m][:, None])
            v_acc += p.to(bf16).T @ do[m, :]
            ds = p * (do[m, :] @ v[n, :].T - lse[m, None])
            k_acc += ds.T.to(bf16) @ q[m, :]
        dk[n, :], dv[n, :] = k_acc, v_acc
""".replace("D]", "128]")


@on_the_chip
def test_a_backward_pass_that_transposes_its_scores_keeps_them_in_registers(backend):
    kernel = tilec.loads(KEY_GRADIENTS).f.using(backend=backend, target="sm_90a")
    arguments = *normal(4, 200, 128), normal(200, dtype=np.float32)
    check_against_ref(kernel, *arguments)
    compiled = kernel.compile(*arguments)
    assembled = assemble(compiled.ptx, "sm_90a")
    assert "st.shared" not in compiled.ptx and "stmatrix" not in compiled.ptx.rpartition("wgmma.mma")[0]
    assert not assembled.notes and not any(assembled.spill_bytes.values())
    assert {loop.overlap for loop in main_loops(kernel, *arguments)} == {"interleaved"}


def test_a_plain_backward_pass_spills_nothing_where_stream_k_would_even_out_its_waves():
    source = """
kernel f(
    q: bf16[B, H, S, D], k: bf16[B, H, S, D], v: bf16[B, H, S, D], do: bf16[B, H, S, D],
    lse: f32[B, H, S], delta: f32[B, H, S], out dk: bf16[B, H, S, D], out dv: bf16[B, H, S, D],
):
    grid b in range(B), h in range(H), n in tiles(S):
        k_acc, v_acc = zeros([n, D], f32), zeros([n, D], f32)
        for m in tiles(S):
            p = exp(q[b, h, m, :] @ k[b, h, n, :].T * 0.125 - lse[b, h, m, None])
            ds = p * (do[b, h, m, :] @ v[b, h, n, :].T - delta[b, h, m, None])
            v_acc += p.T.to(bf16) @ do[b, h, m, :]
            k_acc += ds.T.to(bf16) @ q[b, h, m, :]
        dk[b, h, n, :], dv[b, h, n, :] = k_acc * 0.125, v_acc
""".replace("D]", "128]")
    explanation = tilec.loads(source).f.explain(B=1, H=5, S=4001, target="sm_90a")
    assert not explanation.retries and not any(x.spill_bytes for x in explanation.launches)


RECURRENCE = """
kernel f(x: bf16[64, 64], w: bf16[L, 64, 64], out y: f32[64, 64]):
    grid i in range(1):
        state = x[:, :].to(f32)
        for layer in range(L):
            state = state.to(bf16) @ w[layer, :, :]
        y[:, :] = state
"""


@pytest.mark.parametrize(
    ("target", "obstacle", "words"),
    [("sm_90a", "result", "needs each MMA's result"), ("sm_80", "synchronous", "neither mma.sync nor")],
)
def test_explain_says_why_a_loop_has_no_overlap(target, obstacle, words):
    kernel = tilec.loads(RECURRENCE).f.using(backend="sim", target=target)
    explanation = kernel.explain(normal(64, 64), normal(9, 64, 64))
    assert [(x.overlap, x.obstacle) for x in explanation.launches[0].main_loops] == [("serial", obstacle)]
    assert words in str(explanation)


@on_the_chip
@pytest.mark.parametrize("result", ["f16", "bf16"])
@pytest.mark.parametrize("source", ["i8", "u8"])
def test_every_byte_is_widened_exactly_in_pairs(source, result, backend):
    head = f"kernel f(x: {source}[4096], out y: {result}[4096]):"
    text = f"{head}\n    grid n in tiles(4096):\n        y[n] = x[n].to({result})"
    kernel = tilec.loads(text).f.using(backend=backend, target="sm_90a")
    x = (
        (np.arange(4096) // 16 + np.arange(4096) * 37)
        .astype(np.uint8)
        .view({"i8": np.int8, "u8": np.uint8}[source])
    )
    y = kernel(x)
    assert y.tobytes() == x.astype(y.dtype).tobytes()
    assert "cvt.rn" not in kernel.compile(x).ptx


@on_the_chip
def test_a_scan_and_a_store_run_under_the_mmas_of_a_recurrence(backend):
    source = """
kernel f(q: bf16[L, 64], k: bf16[L, 64], g: f32[L], out o: bf16[L, 64]):
    grid:
        state = zeros([64, 64], f32)
        for t in tiles(L, size=64):
            decay = exp(cumsum(g[t]))
            fresh = q[t, :] @ state.to(bf16) * decay[:, None] + q[t, :]
            o[t, :] = fresh
            state = state / 2 + k[t, :].T @ (fresh / 8).to(bf16)
"""
    kernel = tilec.loads(source).f.using(backend=backend, target="sm_90a")
    arguments = normal(150, 64), normal(150, 64)[::-1].copy(), normal(150, dtype=np.float32) / 8
    got, wanted = (np.float32(f(*arguments)) for f in (kernel, kernel.using(backend="ref")))
    np.testing.assert_allclose(got, wanted, atol=2**-7 * np.abs(wanted).max())
    steps = re.findall(r"wgmma.commit|wgmma.wait|shfl.sync.up|st.global", kernel.compile(*arguments).ptx)
    order = [step for step, _ in itertools.groupby(steps)]
    assert order[:6] == [
        "wgmma.commit",
        "shfl.sync.up",
        "wgmma.wait",
        "wgmma.commit",
        "st.global",
        "wgmma.wait",
    ]


@on_the_chip
@pytest.mark.parametrize(("turn", "form"), [("", "x4.shared"), (".T", "x4.trans.shared")])
def test_a_recurrence_moves_its_tiles_as_matrices_and_fetches_its_decays(backend, turn, form):
    source = f"""
kernel f(q: bf16[L, 64], u: bf16[L, 64], g: f32[L, 4], out y: f32[64, 64]):
    grid:
        state = zeros([64, 64], f32)
        for c in range(cdiv(L, 64)):
            t = c * 64
            fresh = q[t : t + 64, :] @ state.to(bf16) + u[t : t + 64, :]{turn}
            state = q[t : t + 64, :].T @ (fresh * cumsum(g[t : t + 64, 1])[:, None] / 64).to(bf16)
        y[:, :] = state
"""
    kernel = tilec.loads(source).f.using(backend=backend, target="sm_90a")
    arguments = normal(150, 64), normal(150, 64)[::-1].copy(), normal(150, 4, dtype=np.float32)
    got, wanted = (f(*arguments) for f in (kernel, kernel.using(backend="ref")))
    np.testing.assert_allclose(got, wanted, atol=2**-7 * np.abs(wanted).max())
    ptx = kernel.compile(*arguments).ptx
    assert f"ldmatrix.sync.aligned.m8n8.{form}" in ptx and "stmatrix" in ptx and "ld.global" not in ptx


BOTH_WAYS = """
kernel f[D = 128](q: bf16[S, D], k: bf16[S, D], out dq: f32[S, D] = 0, out dk: f32[S, D], out dv: f32[S, D]):
    grid n in tiles(S, size=128):
        k_acc, v_acc = zeros([n, D], f32), zeros([n, D], f32)
        for m in tiles(n.start, S, size=8192 // D):
            p = exp2(q[m, :] @ k[n, :].T - 3)
            ds = (p * (p - 1)).to(bf16)
            k_acc += ds.T @ q[m, :]
            v_acc += p.to(bf16).T @ q[m, :] if D > 64 else 0
            atomic_add(dq[m, :], ds @ k[n, :])
        dk[n, :], dv[n, :] = k_acc, v_acc
"""


@on_the_chip
@pytest.mark.parametrize("width", [64, 128])
def test_a_tile_that_is_multiplied_both_ways_goes_round_a_ring_and_its_atomics_overlap(width, backend):
    kernel = tilec.loads(BOTH_WAYS).f.using(backend=backend, target="sm_90a")
    arguments = normal(200, width) / BF16(2), normal(200, width)[::-1] / BF16(2)
    check_against_ref(kernel, *arguments)
    before, _, after = kernel.compile(*arguments).ptx.partition("cp.reduce.async.bulk")
    assert re.findall(r"wgmma.wait_group\S* (\d)", before)[-1] == "1" and "wgmma.wait_group" in after


@on_the_chip
def test_a_vector_that_starts_anywhere_is_fetched_with_its_neighbours(backend):
    source = """
kernel f(q: bf16[S, 64], shift: f32[S], ends: i32[2], out y: f32[64, 64]):
    grid:
        acc = zeros([64, 64], f32)
        for m in tiles(ends[0], ends[1], size=64):
            acc += exp2(q[0:64, :] @ q[m, :].T - shift[None, m]).to(bf16) @ q[m, :]
        y[:, :] = acc
"""
    kernel, shift = (
        tilec.loads(source).f.using(backend=backend, target="sm_90a"),
        normal(200, dtype=np.float32),
    )
    shift[:3] = shift[150:] = np.nan
    arguments = normal(200, 64) / BF16(2), shift, np.int32([3, 150])
    check_against_ref(kernel, *arguments)
    assert not re.search(r"ld\.global\S*\.[bf]32", kernel.compile(*arguments).ptx.partition("wgmma")[2])


RUN_OF_PRODUCTS = """
kernel f(x: {T}[N, L, {D}], w: {T}[N, {D}, {D}], r: f32[N, L, {D}], g: f32[L, N], out y: f32[N, L, {D}]):
    grid n in range(N), t in tiles(L, size=64):
        hint warps = {warps}
        rows, first = x[n, t, :], x[n, t, :] @ w[n, :, :]
        y[n, t, :] = {result}
"""


@on_the_chip
@pytest.mark.parametrize(
    "dtype, width, warps, result",
    [
        ("bf16", 128, 8, "(first * rows).to(bf16) @ w[n, :, :].T * cumsum(g[t, n])[:, None] + r[n, t, :]"),
        ("f16", 80, 4, "first * sum(w[n, :, :].to(f32)) + rows @ w[n, :, :].T * rows"),
        ("bf16", 64, 4, "(rows * r[n, t, :]).to(bf16) @ w[n, :, :].T + first"),
    ],
)
def test_a_run_of_products_reads_all_its_tiles_from_slots(dtype, width, warps, result, backend):
    source = RUN_OF_PRODUCTS.format(T=dtype, D=width, warps=warps, result=result)
    kernel = tilec.loads(source).f.using(backend=backend)
    x, w = (normal(4, rows, width, dtype=BF16 if dtype == "bf16" else np.float16) for rows in (100, width))
    arguments = x, w, normal(4, 100, width, dtype=np.float32), normal(100, 4, dtype=np.float32)
    check_against_ref(kernel, *arguments)
    assert "ld.global" not in kernel.compile(*arguments).ptx


@on_the_chip
@pytest.mark.filterwarnings("ignore:.*spills")
def test_a_long_vector_that_is_used_after_the_last_mma_is_read_before_its_release(backend):
    source = """
kernel f(q: bf16[S, 64], shift: f32[S], out y: f32[128, 64]):
    grid:
        one, other, total = zeros([128, 64], f32), zeros([128, 64], f32), zeros([128], f32)
        for m in tiles(S, size=128):
            weights = shift[None, m]
            p = exp2(q[0:128, :] @ q[m, :].T - 4)
            ds = p * (q[128:256, :] @ q[m, :].T)
            one += p.to(bf16) @ q[m, :]
            other += ds.to(bf16) @ q[m, :]
            total += max(max(one + other, axis=1, keepdims=True) * weights * p, axis=1)
        y[:, :] = one + other + total[:, None]
"""
    pipeline = tilec.Pipeline.default("sm_90a").verifying_each()
    kernel = tilec.loads(source).f.using(backend=backend, target="sm_90a", pipeline=pipeline)
    check_against_ref(kernel, normal(512, 64) / BF16(2), normal(512, dtype=np.float32))
