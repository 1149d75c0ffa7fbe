"""`scaled_dot` in each of its formats and shapes, and its errors."""

import numpy as np
import pytest

import tilec
from tests.narrow.formats import E2M1, E4M3, E5M2, E8M0, pack, random_nvfp4

MX = """
    kernel mx[A = f8e4m3, B = f8e4m3, KA = 128, KB = 128](
        a: u8[M, KA], a_scales: f8e8m0[M, 4], b: u8[N, KB], b_scales: f8e8m0[N, 4], out c: f32[M, N]
    ):
        grid m in tiles(M), n in tiles(N):
            c[m, n] = scaled_dot(a[m, :].bitcast(A), a_scales[m, :], b[n, :].bitcast(B).T, b_scales[n, :].T)
"""
NAMES = {E2M1: "f4e2m1", E4M3: "f8e4m3", E5M2: "f8e5m2"}


def mx_product(kernel, a, a_powers, b, b_powers):
    """The kernel's answer, the exact one, and the sum of the terms' sizes."""
    stored = [pack(x) if x.dtype == E2M1 else x.view(np.uint8) for x in (a, b)]
    scales = [(powers + 127).astype(np.uint8).view(E8M0) for powers in (a_powers, b_powers)]
    got = kernel(MX)(
        *(stored[0], scales[0], stored[1], scales[1]),
        **{
            "A": NAMES[a.dtype.type],
            "B": NAMES[b.dtype.type],
            "KA": stored[0].shape[1],
            "KB": stored[1].shape[1],
        },
    )
    x, y = (v.astype(np.float64) * s.astype(np.float64).repeat(32, 1) for v, s in zip((a, b), scales))
    return got, x @ y.T, np.abs(x) @ np.abs(y).T


@pytest.mark.parametrize(("left", "right"), [(E2M1, E2M1), (E4M3, E5M2), (E4M3, E2M1)], ids=NAMES.get)
def test_mx_scales_keep_their_whole_range(kernel, left, right):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(0.5, 2, (rows, 128)).astype(dtype) for rows, dtype in ((50, left), (40, right)))
    # Far beyond f16, and opposite on the two sides, so that every block counts.
    extremes = np.array([-114, 114, 0, 40])
    got, exact, sizes = mx_product(
        kernel, a, extremes + rng.integers(-3, 4, (50, 4)), b, rng.integers(-3, 4, (40, 4)) - extremes
    )
    assert np.all(np.abs(got - exact) <= 2.0**-20 * sizes)


def test_the_least_scale_is_no_zero_and_a_nan_spoils_only_its_row(kernel):
    a, b = np.full((50, 128), 1.5, E2M1), np.full((40, 128), 0.5, E2M1)
    a_powers = np.full((50, 4), -127)
    a_powers[7, 2] = 128
    got, exact, _ = mx_product(kernel, a, a_powers, b, np.full((40, 4), 127))
    assert exact[0, 0] == 96
    np.testing.assert_array_equal(got, exact)


def test_fp8_under_the_least_scales_keeps_to_its_bound(kernel):
    a = np.zeros((50, 128), E4M3)
    a[:, 0] = np.arange(1, 51, dtype=np.uint8).view(E4M3)
    b = np.ones((40, 128), E5M2)
    powers = np.tile([[-124] * 4, [-127] * 4], (25, 1))
    got, exact, _ = mx_product(kernel, a, powers, b, np.full((40, 4), 100))
    assert np.all(np.abs(got - exact) <= np.where(powers[:, :1] == -127, 2.0 ** (100 - 134), 0))


def test_every_nvfp4_number_is_exact(kernel):
    """Each of the 16 values under each of the 256 scales, picked out by an identity matrix."""
    values = np.tile(np.arange(16, dtype=np.uint8).view(E2M1), (256, 2))
    scales = np.arange(256, dtype=np.uint8).view(E4M3)[:, None].repeat(2, 1)
    got = kernel("""
        kernel decoded(a: u8[M, 16], scales: f8e4m3[M, 2], out c: f32[M, 32]):
            grid m in tiles(M):
                identity = (arange(32)[:, None] == arange(32)[None, :]).to(f4e2m1)
                ones = full([2, 32], 1, f8e4m3)
                c[m, :] = scaled_dot(a[m, :].bitcast(f4e2m1), scales[m, :], identity, ones)
    """)(pack(values), scales)
    np.testing.assert_array_equal(got, values.astype(np.float32) * scales[:, :1].astype(np.float32))


def test_a_row_times_a_matrix_and_a_depth_that_is_no_power_of_two(kernel):
    rng = np.random.default_rng(0)
    (*a, x), (*b, w) = random_nvfp4(rng, 3, 48), random_nvfp4(rng, 20, 48)
    row, all_rows = kernel("""
        kernel products(
            a: u8[3, 24], sa: f8e4m3[3, 3], b: u8[N, 24], sb: f8e4m3[N, 3],
            out row: f32[1, N], out c: f32[3, N]
        ):
            grid n in tiles(N):
                w, scales = b[n, :].bitcast(f4e2m1).T, sb[n, :].T
                row[:, n] = scaled_dot(a[1:2, :].bitcast(f4e2m1), sa[1:2, :], w, scales)
                c[:, n] = scaled_dot(a[:, :].bitcast(f4e2m1), sa[:, :], w, scales)
    """)(*a, *b)
    np.testing.assert_allclose(row, x[1:2] @ w.T, atol=1e-5)
    np.testing.assert_allclose(all_rows, x @ w.T, atol=1e-5)


@pytest.mark.parametrize("backend", ["sim"])
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_sides_as_long_as_the_rows_of_scales_and_of_bytes(kernel, backend, target):
    rng = np.random.default_rng(0)
    (*a, x), (*b, w) = random_nvfp4(rng, 64, 128), random_nvfp4(rng, 8, 128)
    c = kernel("""
        kernel product(a: u8[64, 64], sa: f8e4m3[64, 8], b: u8[8, 64], sb: f8e4m3[8, 8], out c: f32[64, 8]):
            grid:
                c[:, :] = scaled_dot(a[:, :].bitcast(f4e2m1), sa[:, :], b[:, :].bitcast(f4e2m1).T, sb[:, :].T)
    """)(*a, *b)
    np.testing.assert_allclose(c, x @ w.T, atol=1e-4)


@pytest.mark.parametrize(
    ("product", "rows"),
    [
        ("scaled_dot(x, sa[m, :], w.T, sb[:, :].T)", 24),
        ("scaled_dot(x, sa[m, :], w.T, sb[:, :].T)", 1),
        ("decoded(x, sa[m, :]) @ decoded(w, sb[:, :]).T", 24),
    ],
    ids=["scaled", "vector", "by hand"],
)
def test_a_sum_that_is_too_long_to_hold_and_no_multiple_of_a_step(kernel, product, rows):
    rng = np.random.default_rng(0)
    (*a, x), (*b, w) = random_nvfp4(rng, 20, 4160), random_nvfp4(rng, rows, 4160)
    c = kernel(f"""
        fn decoded(values, scales):
            return (values * repeat(scales, 16, axis=1)).to(f16)

        kernel product[N = 1](
            a: u8[M, 2080], sa: f8e4m3[M, 260], b: u8[N, 2080], sb: f8e4m3[N, 260], out c: f32[M, N]
        ):
            grid m in tiles(M):
                x, w = a[m, :].bitcast(f4e2m1), b[:, :].bitcast(f4e2m1)
                c[m, :] = 3 + {product}
    """)(*a, *b)
    assert np.all(np.abs(c - 3 - x @ w.T) <= 2.0**-18 * (np.abs(x) @ np.abs(w).T))


def test_a_long_sum_may_go_unused(kernel):
    *a, x = random_nvfp4(np.random.default_rng(0), 16, 512)
    c = kernel("""
        kernel product(a: u8[16, 256], scales: f8e4m3[16, 32], out c: f32[16, 16]):
            grid:
                x = a[:, :].bitcast(f4e2m1)
                c[:, :] = scaled_dot(x, scales[:, :], x.T, scales[:, :].T)
                unused = scaled_dot(x, scales[:, :], x.T, scales[:, :].T)
    """)(*a)
    np.testing.assert_allclose(c, x @ x.T, atol=1e-3)


def test_a_long_sum_reads_its_operand_before_it_is_overwritten(kernel):
    rng = np.random.default_rng(0)
    *a, x = random_nvfp4(rng, 16, 512)
    c = kernel("""
        kernel product(inout a: u8[16, 256], scales: f8e4m3[16, 32], out c: f32[16, 16]):
            grid:
                x = a[:, :].bitcast(f4e2m1)
                a[:, :] = 0
                c[:, :] = scaled_dot(x, scales[:, :], x.T, scales[:, :].T)
    """)(*a)
    np.testing.assert_allclose(c, x @ x.T, atol=1e-3)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("scaled_dot(x[:, :], s[:, :], v.T, s[:, :].T)", "does not take u8 with f8e4m3 scales"),
        ("scaled_dot(v, s[:, :], v.T, s[:, :])", r"needs scales of \[2, 8\]"),
        ("scaled_dot(v, s[:, :].to(f32), v.T, s[:, :].T.to(f32))", "does not take f4e2m1 with f32 scales"),
        ("scaled_dot(v, s[:, :], v.T, s[:, :].T.to(f8e8m0))", "the scales need one type"),
        ("scaled_dot(v.to(f8e4m3), s[:, :], v.T, s[:, :].T)", "does not take f8e4m3 with f8e4m3 scales"),
        ("scaled_dot(v, s[:, :], v, s[:, :])", "cannot multiply"),
        ("scaled_dot(v[:, :24], s[:, :], v.T[:24, :], s[:, :].T)", "24 is no multiple"),
        ("scaled_dot(v[:, :N], s[:, :], v.T[:N, :], s[:, :].T)", "sums over a constant extent, not"),
        ("scaled_dot(v, s[:, :], v[0, :], s[0, :])", "tiles of rank 2"),
        ("y[n].bitcast(f4e2m1)", "cannot be the range `n`"),
        ("y[0].bitcast(f4e2m1)", "has none"),
        ("v[:, :7].bitcast(u8)", "the last extent, 7, is no multiple of 2"),
        ("v.bitcast(bool)", "no bits to `bitcast`"),
        ("full([2], -1, f8e8m0)", "does not fit f8e8m0"),
    ],
)
def test_errors(expression, message):
    source = f"""
kernel f(x: u8[8, 16], s: f8e4m3[8, 2], y: u8[N]):
    grid n in tiles(N):
        v = x[:, :].bitcast(f4e2m1)
        t = {expression}
"""
    with pytest.raises(tilec.CompileError, match=message) as caught:
        tilec.loads(source).f.compile()
    assert caught.value.place.line == 5


def test_an_odd_whole_axis_is_refused_before_anything_runs():
    packs = tilec.loads("""
kernel packs(x: f32[N], out y: u8[N // 2]):
    grid:
        y[:] = x[:].to(f4e2m1).bitcast(u8)
""").packs
    assert packs(np.float32([1, -6])).tolist() == [0xF2]
    with pytest.raises(tilec.ArgumentError, match="the last extent, N, is no multiple of 2"):
        packs(np.ones(3, np.float32))
