"""The kernels of examples/narrow, against NumPy and ml_dtypes."""

import functools

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.conftest import ROOT
from tests.narrow.formats import E2M1, E4M3, E8M0, pack, random_nvfp4
from tilec.hardware.targets import target_named

BF16 = ml_dtypes.bfloat16
FILES = sorted((ROOT / "examples" / "narrow").glob("*.tile"))


@functools.cache
def kernels():
    return {name: library[name] for library in map(tilec.load, FILES) for name in library}


@pytest.fixture
def example(kernel):
    """By name, on this backend and target."""
    options = kernel("kernel nothing():\n    grid:\n        x = 0").options
    return lambda name: kernels()[name].using(backend=options.backend, target=options.target)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_close(got, exact, sizes):
    """To the rounding of the result, and that of an f32 sum whose terms have these sizes in all."""
    error = np.abs(got.astype(np.float64) - exact)
    assert np.all(error <= float(ml_dtypes.finfo(got.dtype).eps) * np.abs(exact) + 2.0**-18 * sizes)


def spread_out(rng, rows, columns):
    """Blocks of very different sizes, and one of zeros."""
    x = rng.normal(0.2, 1, (rows, columns)) * np.repeat(
        2.0 ** rng.integers(-12, 14, (rows, columns // 32)), 32, 1
    )
    x[1, :32] = 0
    return x.astype(ml_dtypes.bfloat16)


def test_quantize_nvfp4(example, rng):
    x = spread_out(rng, 37, 288)
    blocks = x.astype(np.float32).reshape(37, -1, 16)
    q, scales = example("quantize_nvfp4")(x)
    # A quotient may be 2 ulp off, which decides a tie.
    slack = np.float32([1 - 2**-22, 1 + 2**-22]).reshape(2, 1, 1)
    allowed = np.minimum(np.abs(blocks).max(2) / 6 * slack, 448).astype(E4M3)
    assert (scales == allowed).any(0).all()
    divisors = np.where(scales > 0, scales.astype(np.float32), np.inf)[..., None]
    allowed = np.clip(blocks / divisors * slack[..., None], -6, 6).astype(E2M1)
    values = np.stack([q & 15, q >> 4], -1).view(E2M1).reshape(blocks.shape)
    assert (values == allowed).any(0).all()
    assert pack(values.reshape(37, -1)).tobytes() == q.tobytes()


def test_quantize_mxfp8(example, rng):
    x = spread_out(rng, 37, 288)
    blocks = x.astype(np.float64).reshape(37, -1, 32)
    powers = 2.0 ** np.maximum(np.floor(np.log2(np.maximum(np.abs(blocks).max(2), 1e-300))) - 8, -127)
    q, scales = example("quantize_mxfp8")(x)
    assert scales.tobytes() == powers.astype(E8M0).tobytes()
    assert q.tobytes() == np.clip(blocks / powers[..., None], -448, 448).astype(E4M3).tobytes()


@pytest.mark.parametrize(("m", "n", "k"), [(130, 200, 400), (33, 70, 131)])
def test_fp8_matmuls(example, rng, m, n, k):
    # Small integers, whose sums even the few bits of an fp8 accumulator hold.
    a, b = (rng.integers(-3, 5, (rows, k)).astype(np.float64) for rows in (m, n))
    operands = a.astype(E4M3), b.astype(E4M3)
    c = example("fp8_matmul")(*operands, np.array(0.5, np.float32), np.array(3, np.float32), T="f32")
    np.testing.assert_array_equal(c, 1.5 * a @ b.T)

    a_scales, b_scales = (
        rng.uniform(0.5, 2, (rows, -(-k // 128))).astype(np.float32) for rows in (m, -(-n // 128))
    )
    a, b = a * a_scales.repeat(128, 1)[:, :k], b * b_scales.repeat(128, 0).repeat(128, 1)[:n, :k]
    c = example("fp8_block_matmul")(*operands, a_scales, b_scales, T="f32")
    assert_close(c, a @ b.T, np.abs(a) @ np.abs(b).T)


@pytest.mark.parametrize(("m", "k"), [(40, 2048), (7, 16 * 67)])
def test_nvfp4_gemv(example, rng, m, k):
    (*a, left), (*x, right) = random_nvfp4(rng, m, k), random_nvfp4(rng, k)
    assert_close(example("nvfp4_gemv")(*a, *x), left @ right, np.abs(left) @ np.abs(right))


@pytest.mark.parametrize(("m", "n", "k"), [(130, 72, 512), (19, 45, 16 * 21)])
def test_nvfp4_matmul(example, rng, m, n, k):
    (*a, left), (*b, right) = random_nvfp4(rng, m, k), random_nvfp4(rng, n, k)
    assert_close(example("nvfp4_matmul")(*a, *b), left @ right.T, np.abs(left) @ np.abs(right).T)


def test_nvfp4_dual_matmul(example, rng):
    (*a, x), (*b1, w1), (*b2, w2) = (random_nvfp4(rng, rows, 512) for rows in (67, 40, 40))
    gate, up = x @ w1.T, x @ w2.T
    exact = gate / (1 + np.exp(-gate)) * up
    sizes = np.abs(x) @ np.abs(w1).T * np.abs(up) + np.abs(x) @ np.abs(w2).T * np.abs(gate)
    assert_close(example("nvfp4_dual_matmul")(*a, *b1, *b2), exact, sizes)


def test_nvfp4_grouped_matmul(example, rng):
    starts = np.int32([0, 37, 37, 170, 171])
    (*a, x), (*b, w) = random_nvfp4(rng, 171, 512), random_nvfp4(rng, 4, 40, 512)
    w = np.repeat(w, np.diff(starts), 0)
    exact, sizes = np.einsum("mk,mnk->mn", x, w), np.einsum("mk,mnk->mn", np.abs(x), np.abs(w))
    assert_close(example("nvfp4_grouped_matmul")(*a, *b, starts), exact, sizes)


def nibbles_of(words, order=range(8)):
    return (words[..., None] >> 4 * np.array(order) & 15).reshape(*words.shape[:-1], -1)


@pytest.mark.parametrize(("name", "target"), [("gptq", "sm_90a"), ("awq", "sm_90a"), ("awq", "sm_80")])
def test_four_bit_weights(example, rng, name):
    m, k, n, dtype = 11, 384, 96, BF16 if name == "gptq" else np.float16
    x, scales = rng.normal(size=(m, k)).astype(dtype), rng.normal(size=(k // 128, n)).astype(dtype)
    shapes = (k // 8, n) if name == "gptq" else (k, n // 8), (k // 128, n // 8)
    packed, points = (rng.integers(-(2**31), 2**31, shape).astype(np.int32) for shape in shapes)
    if name == "gptq":
        q, zeros = nibbles_of(packed.T).T, nibbles_of(points) + 1
    else:
        q, zeros = (nibbles_of(words, [0, 4, 1, 5, 2, 6, 3, 7]) for words in (packed, points))
    w = ((q - zeros.repeat(128, 0)) * scales.astype(float).repeat(128, 0)).astype(dtype).astype(float)
    left = x.astype(float)
    assert_close(example(f"{name}_matmul")(x, packed, scales, points), left @ w, np.abs(left) @ np.abs(w))


@pytest.mark.parametrize("target", ["sm_90a"])
def test_int8_weights(example, rng):
    x, w = rng.normal(size=(9, 208)).astype(BF16), rng.integers(-128, 128, (70, 208)).astype(np.int8)
    scales, left = rng.uniform(0.5, 2, 70).astype(np.float32), x.astype(float)
    exact, sizes = left @ w.T * scales, np.abs(left) @ np.abs(w.T.astype(float)) * scales
    assert_close(example("int8_matmul")(x, w, scales), exact, sizes)


@pytest.mark.parametrize("target", ["sm_90a"])
def test_mxfp4_weights(example, rng):
    starts, x = np.int32([0, 13, 13, 30]), rng.normal(size=(30, 288)).astype(BF16)
    values, powers = rng.normal(0, 3, (3, 40, 288)).astype(E2M1), 2.0 ** rng.integers(-9, 9, (3, 40, 9))
    w, left = values.astype(float) * powers.repeat(32, 2), x.astype(float)
    packed, scales = pack(values), powers.astype(E8M0)
    assert_close(
        example("mxfp4_matmul")(x, packed[0], scales[0]), left @ w[0].T, np.abs(left) @ np.abs(w[0].T)
    )
    w = np.repeat(w, np.diff(starts), 0)
    exact, sizes = np.einsum("mk,mnk->mn", left, w), np.einsum("mk,mnk->mn", np.abs(left), np.abs(w))
    assert_close(example("mxfp4_grouped_matmul")(x, packed, scales, starts), exact, sizes)


@pytest.mark.parametrize(("tokens", "tile"), [(4, 8), (128, 32), (4096, 128)])
def test_an_experts_tile_follows_its_share_of_the_tokens(tokens, tile):
    kernel = kernels()["mxfp4_grouped_matmul"].using(target="sm_90a")
    ((_, choice),) = kernel.specialize((), {"M": tokens, "N": 2880, "S": 128, "E": 8})[1].picked
    assert dict(choice)["@m"] == tile


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("name", kernels())
def test_a_large_problem_builds_cleanly(name, target):
    built = kernels()[name].compile(target=target)
    assert [x for x in built.launches if target_named(target).spills_badly(x.registers, x.spill_bytes)] == []
    assert built.assembler_notes == ()
    assert ("mma" in built.ptx) == ("matmul" in name)
