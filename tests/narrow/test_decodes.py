"""Decoded operands, which must have the bits that `ref` gives them, and `bitcast` between any widths."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.passes.test_tile_shapes import compiled

BF16 = ml_dtypes.bfloat16
SHIFTS = np.arange(0, 32, 4)
NIBBLES = "reshape((w[:, n][:, None, :] >> (4 * arange(8)).to(i32)[None, :, None]) & 15, [32, n])"

# The identity times each decode shows all its elements. With each, whether it needs no f32.
DECODES = {
    "(q - z) * s": True,
    "(q - z - 1) * s": True,
    "((q ^ 8) - 8) * s": True,
    "(q.to(T) - z.to(T)) * s": True,
    "(q.to(i4) * s).to(T) + s": True,
    "(b.to(i8) * s)": True,
    "(b.to(u8) - z) * s": True,
    "(q - points[None, n]) * s": True,
    "s - q * s": True,
    "(q - z) * (s * 1.001)": False,
    "(b >> 20) * s": False,
}


def decoding(decodes):
    products = "".join(
        f"            y[{i}, :, n] = x[:, :] @ ({text}).to(T)\n" for i, text in enumerate(decodes)
    )
    return f"""
    kernel decodes[T = bf16](
        x: T[32, 32], w: i32[4, N], whole: i32[32, N], points: u8[N], scales: T[N],
        out y: f32[{len(decodes)}, 32, N]
    ):
        grid n in tiles(N, size=64):
            q, b, z, s = {NIBBLES}, whole[:, n], points[None, n] & 15, scales[None, n]
{products}"""


@pytest.mark.parametrize(("dtype", "target"), [(BF16, "sm_90a"), (np.float16, "sm_90a"), (BF16, "sm_80")])
@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_decodes_round_as_written(kernel, dtype):
    """Scales have any digits, and any size that leaves the products finite, subnormal ones too."""
    rng, limits = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    sizes = 2.0 ** np.linspace(limits.minexp - limits.nmant, limits.maxexp - 13, 64)
    scales = (rng.uniform(1, 2, 64) * rng.choice([-1, 1], 64) * sizes).astype(dtype)
    words, whole = (rng.integers(-(2**31), 2**31, (rows, 64)).astype(np.int32) for rows in (4, 32))
    arguments = np.eye(32, dtype=dtype), words, whole, rng.integers(0, 256, 64).astype(np.uint8), scales
    decodes = kernel(decoding(DECODES))
    np.testing.assert_array_equal(decodes(*arguments), decodes.using(backend="ref")(*arguments))


@pytest.mark.parametrize("target", ["sm_90a"])
@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_scale_and_a_bias_round_once(kernel):
    """3 * 87 * 2²⁰ lies halfway between two bf16. Adding 1 decides the tie, though f32 would lose that 1."""
    words, whole, ones = (
        np.full((4, 64), 0x33333333, np.int32),
        np.zeros((32, 64), np.int32),
        np.ones(64, np.uint8),
    )
    arguments = np.eye(32, dtype=BF16), words, whole, ones, np.full(64, 87 << 20, BF16)
    above, below = kernel(decoding(["q * s + z", "q * s - z"]))(*arguments)
    assert (set(above.flat), set(below.flat)) == ({262 << 20}, {260 << 20})


@pytest.mark.parametrize("is_packed", [True, False])
def test_only_exact_decodes_leave_f32_out(is_packed):
    texts = [text for text, expected in DECODES.items() if expected == is_packed]
    ptx = tilec.loads(decoding(texts).replace("\n    ", "\n")).decodes.compile(N=64, target="sm_90a").ptx
    assert ptx.count("mul.rn.f32") + ptx.count("fma.rn.f32") >= 16 * len(texts) * (not is_packed)
    assert ("mul.rn.f32" in ptx) != is_packed


@pytest.mark.parametrize("target", ["sm_90a"])
def test_words_and_scales_at_computed_positions(kernel):
    """The last step is short, the ring wraps round, and the scales' rows are too short for TMA."""
    rng = np.random.default_rng(0)
    x, words = rng.integers(-3, 4, (5, 3280)), rng.integers(-(2**31), 2**31, (410, 64)).astype(np.int32)
    scales = 2.0 ** rng.integers(-2, 2, (64, 32))
    arguments = x.astype(BF16), words, scales.astype(BF16)
    gathering = kernel("""
        kernel gathering(x: bf16[M, K], w: i32[K // 8, N], s: bf16[N, G], out y: f32[M, N]):
            grid m in tiles(M), n in tiles(N):
                acc = zeros([m, n], f32)
                for k in tiles(K):
                    q = (w[k.index // 8, n] >> (k.index % 8 * 4).to(i32)[:, None]) & 15
                    acc += x[m, k] @ ((q - 8) * s[n, k.index // 128].T).to(bf16)
                y[m, n] = acc
    """)
    weights = ((words[:, None] >> SHIFTS[:, None] & 15).reshape(-1, 64) - 8) * scales.T.repeat(128, 0)[:3280]
    np.testing.assert_array_equal(gathering(*arguments), x @ weights)
    ptx = gathering.compile(*arguments).ptx
    assert "ld.shared.u8" in ptx and "mul.rn.f32" not in ptx and "ld.global.nc" not in ptx


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_a_table_of_values(kernel):
    """It lacks the last code, which reads as 0. The rows end within a tile."""
    rng = np.random.default_rng(0)
    x, packed = rng.integers(-3, 4, (5, 192)), rng.integers(0, 256, (72, 96)).astype(np.uint8)
    table, scales = rng.integers(1, 40, 15) / 8, 2.0 ** rng.integers(-2, 2, (72, 3))
    arguments = x.astype(BF16), packed, table.astype(np.float32), scales.astype(np.float32)
    looking_up = kernel("""
        kernel nf4(x: bf16[M, 64 * G], w: u8[N, 32 * G], table: f32[15], s: f32[N, G], out y: f32[M, N]):
            grid m in tiles(M), n in tiles(N):
                acc = zeros([m, n], f32)
                for g in range(G):
                    values = table[w[n, 32 * g : 32 * g + 32].bitcast(u4)] * s[n, g, None]
                    acc += x[m, 64 * g : 64 * g + 64] @ values.to(bf16).T
                y[m, n] = acc
    """)
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(72, -1)
    weights = np.append(table, 0)[codes] * scales.repeat(64, 1)
    np.testing.assert_array_equal(looking_up(*arguments), x @ weights.T)
    assert looking_up.compile(*arguments).ptx.count("ld.global") < 16


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("group", [32, 128])
def test_neighbours_in_words_of_16_bits(kernel, group):
    """Two of them share a register, so a shift and a mask take a field of each."""
    rng = np.random.default_rng(0)
    x, words = rng.integers(-3, 4, (5, 256)), rng.integers(-(2**15), 2**15, (64, 64)).astype(np.int16)
    quarters = kernel("""
        kernel quarters[G = 128](x: bf16[M, 256], w: i16[64, N], out y: f32[M, N]):
            grid m in tiles(M), n in tiles(N):
                acc, shifts = zeros([m, n], f32), (4 * arange(4)).to(i16)
                for g in range(256 // G):
                    q = (w[None, G // 4 * g : G // 4 * (g + 1), n] >> shifts[:, None, None]) & 15
                    acc += x[m, G * g : G * (g + 1)] @ (reshape(q, [G, n]) - 8).to(bf16)
                y[m, n] = acc
    """)
    levels = words.reshape(-1, 1, group // 4, 64) >> SHIFTS[:4, None, None] & 15
    np.testing.assert_array_equal(quarters(x.astype(BF16), words, G=group), x @ (levels.reshape(-1, 64) - 8))
    compiled = quarters.compile(x.astype(BF16), words, G=group)
    assert "prmt" not in compiled.ptx or (compiled.target, group) != ("sm_90a", 128)


@pytest.mark.parametrize("target", ["sm_90a"])
@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_chain_of_bundles_with_scaled_sums(kernel):
    """Both products share a loop and a wait, and start early. The last cluster has members to spare."""
    rng = np.random.default_rng(0)
    x, w, s = (
        rng.integers(-2, 3, (2, 1024)),
        rng.integers(-8, 8, (2, 1024, 320)),
        rng.integers(1, 3, (2, 8, 320)),
    )
    source = """
        kernel product(x: bf16[M, 1024], w: i8[1024, N], s: bf16[8, N], out y: f32[M, N]):
            grid m in tiles(M), n in tiles(N):
                acc = zeros([m, n], f32)
                for g in range(8):
                    k = 128 * g
                    acc += (x[m, k : k + 128] @ w[k : k + 128, n].to(bf16)) * s[g, None, n]
                y[m, n] = acc

        kernel both(
            x: bf16[2, 1024], v: i8[1024, 320], w: i8[1024, 320], r: bf16[8, 320], s: bf16[8, 320],
            out y: f32[2, 320],
        ):
            temp u: bf16[2, 1024]
            grid m in tiles(2):
                u[m, :] = x[m, :] - max(x[m, :], axis=1, keepdims=True)
            first, second = product(u, v, r), product(u, w, s)
            grid m in tiles(2), n in tiles(320):
                y[m, n] = first[m, n] - second[m, n]
    """
    both, arguments = kernel(source), (x.astype(BF16), *w.astype(np.int8), *s.astype(BF16))
    choice = {"@m2": 8, "@n": 64, "warps": 4, "resident": 3, "split_k": 2, "bundled": 1}
    built = compiled(both, arguments, choice, stage=1)
    first, second = (x - 2) @ (w * s.repeat(128, 1))
    np.testing.assert_array_equal(both(*arguments), first - second)
    assert built.launches[-1].threads == 480 and built.ptx.count("wgmma.wait_group") == 2
    assert "launch_dependents" in built.ptx and not built.assembler_notes


@pytest.mark.parametrize("target", ["sm_90a"])
@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_residual_is_loaded_before_a_loop_that_decodes(kernel):
    rng = np.random.default_rng(0)
    x, w, y = rng.integers(-2, 3, (3, 1024)), rng.integers(-8, 8, (1024, 64)), rng.integers(-8, 8, (3, 64))
    adding = kernel("""
        kernel adding(x: bf16[M, 1024], w: i8[1024, N], inout y: f32[M, N]):
            grid m in tiles(M), n in tiles(N):
                acc = zeros([m, n], f32)
                for k in tiles(1024):
                    acc += x[m, k] @ w[k, n].to(bf16)
                y[m, n] += acc
    """)
    arguments = x.astype(BF16), w.astype(np.int8), y.astype(np.float32)
    choice = {"@m": 8, "@n": 64, "@k": 128, "warps": 4, "resident": 2, "split_k": 4, "bundled": 1}
    ptx = compiled(adding, arguments, choice).ptx
    adding(*arguments)
    np.testing.assert_array_equal(arguments[2], y + x @ w)
    assert ptx.index("ld.global") < ptx.index("wgmma")


GROUPS = """
    kernel groups(x: bf16[M, K], w: i32[W, N], s: bf16[G, N], out y: f32[M, N]):
        grid m in tiles(M), n in tiles(N):
            acc = zeros([m, n], f32)
            for g in range(K // 32):
                words = w[4 * g : 4 * g + 4, None, n]
                q = reshape((words >> (4 * arange(8)).to(i32)[None, :, None]) & 15, [32, n])
                acc += x[m, 32 * g : 32 * g + 32] @ ((q - 8) * s[g, None, n]).to(bf16)
            y[m, n] = acc
"""


@pytest.mark.parametrize("target", ["sm_90a"])
@pytest.mark.parametrize("has_more", [False, True])
def test_short_groups_share_a_step(kernel, has_more):
    """Five groups leave the second step short. Where the tensors may go on, each group keeps its own."""
    rng, source = np.random.default_rng(0), GROUPS
    x, words = rng.integers(-3, 4, (5, 160)), rng.integers(-(2**31), 2**31, (20, 64)).astype(np.int32)
    scales = 2.0 ** rng.integers(-2, 2, (5, 64))
    expected = x @ (((words[:, None] >> SHIFTS[:, None] & 15).reshape(-1, 64) - 8) * scales.repeat(32, 0))
    if has_more:
        x, scales = (
            np.pad(x * 1.0, [(0, 0), (0, 16)], constant_values=np.nan),
            np.vstack([scales, scales * np.nan]),
        )
    else:
        source = source.replace("[W,", "[K // 8,").replace("[G,", "[K // 32,")
        source = source.replace("        grid", '        require K % 32 == 0, "whole groups"\n        grid')
    groups, arguments = kernel(source), (x.astype(BF16), words, scales.astype(BF16))
    np.testing.assert_array_equal(groups(*arguments), expected)
    assert groups.compile(*arguments).ptx.count("wgmma.mma_async") == (2 if has_more else 8)


@pytest.mark.parametrize("target", ["sm_90a"])
def test_block_scales_by_rows_go_round_their_ring(kernel):
    """They share the operands' mbarriers, of which the loop tests the next under its MMA."""
    rng = np.random.default_rng(0)
    a, b, scales = (
        rng.integers(-2, 3, (256, 1536)),
        rng.integers(-2, 3, (16, 1536)),
        rng.integers(1, 4, (256, 12)),
    )
    arguments = a.astype(ml_dtypes.float8_e4m3fn), b.astype(ml_dtypes.float8_e4m3fn), np.float32(scales)
    scaled = kernel("""
        kernel scaled(a: f8e4m3[256, K], b: f8e4m3[16, K], s: f32[256, G], out c: f32[256, 16]):
            grid:
                hint cluster = 1, slots = 3
                acc = zeros([256, 16], f32)
                for k in tiles(K, size=128):
                    acc += (a[:, k] @ b[:, k].T) * s[:, k.number, None]
                c[:, :] = acc
    """)
    np.testing.assert_array_equal(scaled(*arguments), a * scales.repeat(128, 1) @ b.T)
    ptx = scaled.compile(*arguments).ptx
    assert "mbarrier.test_wait" in ptx and ptx.count("mbarrier.init") == 6


def test_bitcast_between_widths(kernel):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (5, 12)).astype(np.int32)
    nibbles = (x[..., None] >> SHIFTS & 15).reshape(5, -1)
    unsigned, signed, halves, pairs, floats, again, whole = kernel("""
        kernel casts(
            x: i32[M, N], out unsigned: i32[M, 64], out signed: i32[M, 8 * N], out halves: f16[M, 24],
            out pairs: i64[M, 6], out floats: f32[M, 64], out again: i32[M, 8], out whole: u16[M, 2 * N],
        ):
            grid m in tiles(M):
                words = x[m, 0:8]
                unsigned[m, :] = words.bitcast(u4)
                halves[m, :] = x[m, 0:12].bitcast(f16)
                pairs[m, :] = x[m, 0:12].bitcast(i64)
                floats[m, :] = words.bitcast(f4e2m1)
                again[m, :] = words.bitcast(i4).bitcast(f4e2m1).bitcast(u4).bitcast(i32)
            grid m in tiles(M):
                signed[m, :] = x[m, :].bitcast(i4)
                whole[m, :] = x[m, :].bitcast(u8).bitcast(u16)
    """)(x)
    np.testing.assert_array_equal(unsigned, nibbles[:, :64])
    np.testing.assert_array_equal(signed, (nibbles ^ 8) - 8)
    np.testing.assert_array_equal(floats, nibbles[:, :64].astype(np.uint8).view(ml_dtypes.float4_e2m1fn))
    np.testing.assert_array_equal(again, x[:, :8])
    assert halves.tobytes() == pairs.tobytes() == whole.tobytes() == x.tobytes()


@pytest.mark.parametrize("target", ["sm_90a"])
def test_four_bit_integers_clamp_floats_and_wrap_integers(kernel):
    x = np.float32([-100, -8.9, -7.5, -0.5, 3.9, 7.9, 8, 15.5, 16, 1e9, np.nan, -np.inf, 1, 2, 3, 4])
    k = np.arange(-20, 28, 3, dtype=np.int32)
    y, product = kernel("""
        kernel narrowed(x: f32[16], k: i32[16], out y: i32[5, 16], out product: i32[]):
            grid:
                y[0, :], y[1, :], y[2, :], y[3, :] = x[:].to(i4), x[:].to(u4), k[:].to(i4), k[:].to(u4) * 100
                y[4, :] = sort(k[:].to(i4))
                product[()] = k[:].to(u4) @ k[:].to(u4)
    """)(x, k)
    whole, signed = np.trunc(np.nan_to_num(x)), (k + 8) % 16 - 8
    np.testing.assert_array_equal(
        y, [whole.clip(-8, 7), whole.clip(0, 15), signed, k % 16 * 100, np.sort(signed)]
    )
    assert product == (k % 16) @ (k % 16)
