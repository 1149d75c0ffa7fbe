"""Casts and bitcasts of the 8- and 4-bit floats, against ml_dtypes over all bit patterns."""

import ml_dtypes
import numpy as np
import pytest

from tests.narrow.formats import E2M1, E4M3, E5M2, E8M0, pack, unpack

BYTES = np.arange(256, dtype=np.uint8)


def assert_same(got, expected):
    """Bit for bit, but that a NaN is any NaN."""
    bits = f"u{got.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (got != got) & (expected != expected)
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(got.view(bits)[~both_nan], expected.view(bits)[~both_nan])


def saturated(x, dtype):
    limits = ml_dtypes.finfo(dtype)
    with np.errstate(invalid="ignore"):
        x = np.clip(x.astype(np.float32), np.float32(limits.min), np.float32(limits.max))
        return (np.where(np.isnan(x), np.float32(-0.0), x) if dtype is E2M1 else x).astype(dtype)


def test_every_pattern_widens_exactly(kernel):
    widened = kernel("""
        fn put(x, row, n, a, b, c):
            a[row, n], b[row, n], c[row, n] = x, x, x

        kernel widened(x: u8[256], out a: f32[5, 256], out b: f16[5, 256], out c: bf16[5, 256]):
            grid:
                for_all = arange(256)
                put(x[:].bitcast(f8e4m3), 0, for_all, a, b, c)
                put(x[:].bitcast(f8e5m2), 1, for_all, a, b, c)
                put(x[:].bitcast(f8e8m0), 2, for_all, a, b, c)
                put(x[:128].bitcast(f4e2m1), 3, for_all, a, b, c)
                put(x[128:].bitcast(f4e2m1), 4, for_all, a, b, c)
    """)
    rows = [BYTES.view(E4M3), BYTES.view(E5M2), BYTES.view(E8M0), *unpack(BYTES).reshape(2, 256)]
    exact = np.stack([row.astype(np.float32) for row in rows])
    for got in widened(BYTES):
        with np.errstate(over="ignore"):
            assert_same(got, exact.astype(got.dtype))


def test_every_16_bit_float_rounds_and_saturates(kernel):
    narrowed = kernel("""
        kernel narrowed(
            h: f16[2 * N], b: bf16[2 * N],
            out p: f8e4m3[2, 2 * N], out q: f8e5m2[2, 2 * N], out r: f8e8m0[2, 2 * N], out s: u8[2, N],
        ):
            grid i in range(2), j in range(cdiv(N, 2048)):
                x = where(i == 0, h[4096 * j : 4096 * (j + 1)].to(f32), b[4096 * j : 4096 * (j + 1)].to(f32))
                p[i, 4096 * j : 4096 * (j + 1)] = x
                q[i, 4096 * j : 4096 * (j + 1)] = x
                r[i, 4096 * j : 4096 * (j + 1)] = x
                s[i, 2048 * j : 2048 * (j + 1)] = x.to(f4e2m1).bitcast(u8)
    """)
    inputs = [np.arange(65536, dtype=np.uint16).view(dtype) for dtype in (np.float16, ml_dtypes.bfloat16)]
    *bytes_, nibbles = narrowed(*inputs)
    for got, dtype in zip([*bytes_, unpack(nibbles)], (E4M3, E5M2, E8M0, E2M1), strict=True):
        assert_same(got, np.stack([saturated(x, dtype) for x in inputs]))


def test_f4_rounds_once_from_any_type(kernel):
    rounded = kernel("""
        kernel rounded(x: f64[8], h: bf16[8], n: i32[8], out y: f32[4, 8]):
            grid:
                y[0, :], y[1, :], y[2, :] = x[:].to(f4e2m1), h[:].to(f4e2m1), n[:].to(f4e2m1)
                y[3, :] = x[:].to(f4e2m1).to(i8)
    """)
    x = np.array([0.25, 0.25 + 1e-12, 0.75, 2.5, 2.5 + 1e-12, 5, -1e300, np.nan])
    y = rounded(x, x.clip(-9, 9).astype(ml_dtypes.bfloat16), np.int32([0, 1, 5, 7, -3, -5, 2**31 - 1, 4]))
    assert y.tolist() == [
        [0, 0.5, 1, 2, 3, 4, -6, 0],
        [0, 0, 1, 2, 2, 4, -6, 0],
        [0, 1, 4, 6, -3, -4, 6, 4],
        [0, 0, 1, 2, 3, 4, -6, 0],
    ]


@pytest.mark.parametrize("columns", [37, 2003, 20_000])
def test_a_whole_axis_of_any_length_is_unpacked_and_packed(kernel, columns):
    x = np.random.default_rng(0).integers(0, 256, (2, columns), np.uint8)
    values, negated, total = kernel("""
        kernel both(x: u8[M, N], out values: f16[M, 2 * N], out negated: u8[M, N], out total: f32[M]):
            grid m in tiles(M):
                values[m, :] = x[m, :].bitcast(f4e2m1)
                negated[m, :] = (-x[m, :].bitcast(f4e2m1)).to(f4e2m1).bitcast(u8)
                total[m] = sum(x[m, :].bitcast(f4e2m1) + 1, axis=1)
    """)(x)
    assert_same(total, (unpack(x).astype(np.float32) + 1).sum(1))
    assert_same(values, unpack(x).astype(np.float16))
    assert_same(negated, x ^ 0x88)


def test_f4_is_moved_like_any_other_type(kernel):
    x = np.random.default_rng(0).integers(0, 256, (6, 21), np.uint8)
    turned, ordered, total = kernel("""
        kernel moved(x: u8[6, N], out turned: i8[48, 3], out ordered: u8[6, 24], out total: f32[6]):
            grid n in tiles(N, size=24):
                values = pad(x[:, n]).bitcast(f4e2m1)
                turned[:, :] = values.T.bitcast(i8)
                ordered[:, :] = sort(where(values > 0, values, 0.5)).bitcast(u8)
                total[:] = sum(values, axis=1)
    """)(x)
    values = unpack(np.pad(x, [(0, 0), (0, 3)])).astype(np.float32)
    assert turned.tobytes() == pack(values.T.astype(E2M1)).tobytes()
    assert_same(ordered, pack(np.sort(np.where(values > 0, values, 0.5)).astype(E2M1)))
    assert_same(total, values.sum(1))


def test_the_padding_of_e8m0_is_not_seen_though_it_has_no_zero(kernel):
    total, outside = kernel("""
        kernel sums(x: f8e8m0[N], out total: f32[], out outside: u8[]):
            grid:
                total[()], outside[()] = sum(x[:]), x[N].bitcast(u8)
    """)(np.uint8([2, 1, 0]).view(E8M0))
    assert (total, outside) == (7 * 2.0**-127, 0)
