"""Every `.to`, bit for bit. The types of 4 bits, which no tensor holds, are in tests/narrow."""

import functools

import ml_dtypes
import numpy as np
import pytest

from tilec import dtypes

TYPES = [dtype for dtype in dtypes.BY_NAME.values() if dtype not in dtypes.IN_TILES_ALONE]
FP8 = (dtypes.f8e4m3, dtypes.f8e5m2)
TO_EVERY_TYPE = (
    f"kernel casts[T = f32](x: T[N], {', '.join(f'out as_{t}: {t}[N]' for t in TYPES)}):\n"
    "    grid n in tiles(N, size=512):\n" + "".join(f"        as_{t}[n] = x[n].to({t})\n" for t in TYPES)
)


def every_byte(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype.numpy)


@functools.cache
def edges(dtype):
    """Values at, between and beside those of each narrower type."""
    if dtype.bits <= 8:
        return np.array([False, True]) if dtype is dtypes.bool_ else every_byte(dtype)
    # Ties to even and to odd at each precision, where f16 and each integer type end, and far beyond.
    ties = [
        (1 << top) + (halves << (top - precision))
        for top in (8, 11, 14, 15, 24, 30, 31, 53, 62, 63)
        for precision in (3, 4, 8, 11, 24, 53)
        for halves in (0, 1, 3)
        if precision <= top
    ]
    whole = {
        sign * (n + d)
        for n in (0, 128, 448, 464, 65520, 1 << 16, 1 << 32, 1 << 64, *ties)
        for d in (-1, 0, 1)
        for sign in (1, -1)
    }
    if dtype.is_integer:
        return np.array(sorted(n for n in whole if dtype.limits[0] <= n <= dtype.limits[1]), dtype.numpy)
    with np.errstate(all="ignore"):
        steps = [np.sort(every_byte(narrow)[:0x7F].astype(np.float64)) for narrow in FP8]
        halfway = np.concatenate([(step[1:] + step[:-1]) / 2 for step in steps])
        tiny = [m * 2.0**-e for m in (1, 3) for e in (14, 24, 25, 126, 133, 134, 136, 137, 149, 150, 1074)]
        ends = [float(ml_dtypes.finfo(t.numpy).max) for t in TYPES if t.is_float]
        values = np.array([*halfway, *tiny, *ends, *(float(n) for n in whole if n >= 0), np.inf], np.float64)
        bits = np.unique(values.astype(dtype.numpy).view(f"u{dtype.bytes}"))
        near = np.concatenate([bits - 1, bits, bits + 1])  # with NaNs, beyond infinity and before zero
        if dtype is dtypes.tf32:
            near = np.unique(near & 0xFFFFE000)
        return np.concatenate([near, near ^ (1 << (dtype.bits - 1))]).view(dtype.numpy)


def assert_same_bits(got, expected, inputs, what):
    with np.errstate(all="ignore"):
        both_nan = (got != got) & (expected != expected)
    bits = f"u{got.itemsize}"
    wrong = (got.view(bits) != expected.view(bits)) & ~both_nan
    assert not wrong.any(), f"{what}: {inputs[wrong]} became {got[wrong]}, not {expected[wrong]}"


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_cast_agrees_with_ref(kernel, source):
    casts, x = kernel(TO_EVERY_TYPE), edges(source)
    x = np.resize(x, -(-len(x) // 16) * 16)
    expected = casts.using(backend="ref")(x, T=source.name)
    for result, got, wanted in zip(TYPES, casts(x, T=source.name), expected, strict=True):
        assert_same_bits(got, wanted, x, f"{source} to {result}")


def test_narrow_floats_round_once_and_to_even(kernel):
    e4m3, e5m2, tf32, bf16 = kernel("""
        kernel f(x: f64[8], n: i64[2], out a: f8e4m3[8], out b: f8e5m2[8], out c: f32[8], out d: bf16[2]):
            grid:
                a[:] = x[:]
                b[:] = x[:]
                c[:] = x[:].to(tf32)
                d[:] = n[:]
    """)(
        np.array([17, 17 + 1e-9, 19, -1e9, np.inf, np.nan, 2049, 2051]),
        np.int64([2**60 + 2**52, -(2**60) - 2**52 - 1]),
    )
    np.testing.assert_array_equal(e4m3.astype(float), [16, 18, 20, -448, 448, np.nan, 448, 448])
    np.testing.assert_array_equal(e5m2.astype(float), [16, 16, 20, -57344, 57344, np.nan, 2048, 2048])
    np.testing.assert_array_equal(tf32[-4:], [np.inf, np.nan, 2048, 2052])
    assert bf16.astype(float).tolist() == [2**60, -(2**60) - 2**53]


def test_constants_and_scalars_round_as_data_does(kernel):
    rounded = kernel("""
        kernel rounded(x: f64[], s: tf32, h: bf16, out y: f32[6], out z: f8e4m3[]):
            grid:
                y[0] = x[()].to(tf32)
                y[1] = s
                y[2] = where(x[()] > 0, 1.00390625001, s)
                y[3] = x[()].to(bf16)
                y[4] = h
                y[5] = where(x[()] > 0, 1.00390625001, h)
                z[()] = h.to(f8e5m2)
    """)
    number = 1.00390625001  # in f32 it is a tie between two bf16
    y, z = rounded(np.array(number), number, number)
    assert y.tolist() == [1 + 2**-8] * 3 + [1 + 2**-7] * 3
    assert float(z) == 1


def test_a_nan_made_outside_a_grid_keeps_its_bits(kernel):
    y = kernel("""
        kernel through(a: i32, b: i16, out y: i32[2]):
            p, q = a.bitcast(f32), b.bitcast(bf16)
            grid:
                y[0], y[1] = p.bitcast(i32), q.bitcast(i16)
    """)(0x7F800001, 0x7F81)
    assert y.tolist() == [0x7F800001, 0x7F81]


def test_bitcast_keeps_the_bits(kernel):
    x = np.random.default_rng(0).integers(0, 256, (4, 32), np.uint8)
    inputs = x[0], x[1].view(np.int16), x[2].view(np.float32), x[3].view(np.uint64)
    outputs = kernel("""
        kernel same(
            a: u8[32], b: i16[16], c: f32[8], d: u64[4],
            out p: f8e4m3[32], out q: f16[16], out r: u32[8], out s: f64[4],
        ):
            grid:
                p[:], q[:] = a[:].bitcast(f8e4m3), b[:].bitcast(f16)
                r[:], s[:] = c[:].bitcast(u32), d[:].bitcast(f64)
    """)(*inputs)
    assert [y.tobytes() for y in outputs] == [row.tobytes() for row in x]
