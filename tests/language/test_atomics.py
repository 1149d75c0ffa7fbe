"""Swaps, bitwise atomics, and sums in 16 bits."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from xdsl.utils.exceptions import VerifyException

import tilec
from tests.frontend.harness import build, refusal
from tilec.checking.accuracy import measure
from tilec.dialects import parse_ir, print_ir

BITWISE = """
kernel k[T = i32](x: T[N], at: i32[N], inout h: T[4, 7], out old: T[N]):
    grid n in tiles(N, size=64):
        atomic_and(h[0, at[n]], x[n] | x[n] >> 1 | x[n] >> 2 | x[n] >> 3)
        atomic_or(h[1, at[n]], x[n] & 0x55, where=x[n] % 9 == 0)
        atomic_xor(h[2, at[n]], x[n])
        old[n] = atomic_xor(h[3, n], 1)
"""
SUMS = """
kernel k[T = f16](x: f32[N], at: i32[N], inout h: T[7], inout each: T[N], out old: T[N]):
    grid n in tiles(N, size=64):
        atomic_add(h[at[n]], x[n])
        old[n] = atomic_add(each[n], 0.1, where=x[n] != 0)
"""
SWAPS = """
kernel k(x: i32[N], inout h: i32[N], inout last: i32[]):
    grid n in tiles(N):
        atomic_cas(h[n], x[n], -5)
        atomic_exchange(last[()], 10 + x[n.start] % 2)
"""
AT = np.random.default_rng(0).integers(0, 8, 150, np.int32)


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_bitwise(kernel, dtype):
    x = np.random.default_rng(1).integers(0, np.iinfo(dtype).max, 150, dtype)
    h = np.zeros((4, 7), dtype)
    h[0], h[3] = np.iinfo(dtype).max, 6
    expected = np.pad(h, [(0, 0), (0, 1)])
    np.bitwise_and.at(expected[0], AT, x | x >> 1 | x >> 2 | x >> 3)
    np.bitwise_or.at(expected[1], AT, np.where(x % 9 == 0, x & 0x55, 0))
    np.bitwise_xor.at(expected[2], AT, x)
    expected[3] = 7
    assert kernel(BITWISE)(x, AT, h).tolist() == [6] * 7 + [0] * 143
    assert_array_equal(h, expected[:, :7])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sums_in_16_bits(kernel, dtype):
    x = np.random.default_rng(1).integers(-2, 5, 150).astype(np.float32)
    h, each = np.ones(7, dtype), x.astype(dtype)
    old = kernel(SUMS)(x, AT, h, each)
    assert_array_equal(h.astype(float), 1 + np.bincount(AT, x)[:7])
    assert_array_equal(old.astype(float), x)
    assert_array_equal(each.astype(float), np.where(x != 0, x.astype(dtype) + dtype(0.1), 0).astype(float))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_exchanges_lose_no_value_and_keep_their_order(kernel, dtype):
    h, own = np.zeros(8, dtype), np.zeros(200, dtype)
    old = kernel("""
        kernel k[T = f32](at: i32[N], inout h: T[8], inout own: T[200], out old: T[N]):
            grid n in tiles(N, size=64):
                old[n] = atomic_exchange(h[at[n]], n.index + 1)
            grid:
                atomic_exchange(own[:], -1)
                atomic_exchange(own[199 - arange(200)], arange(200))
    """)(AT, h, own)
    assert sorted([*old, *h]) == [0] * 8 + list(range(1, 151))
    assert_array_equal(own, np.arange(200)[::-1])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_hash_table_by_compare_and_swap(kernel, dtype):
    keys, table = np.random.default_rng(2).integers(1, 60, 150, dtype) * 12, np.zeros(64, dtype)
    slots = kernel("""
        kernel insert[T = i32](keys: T[N], inout table: T[64], out slots: i64[N]):
            grid n in tiles(N, size=32):
                key = keys[n]
                slot, is_open = (key % 64).to(i64), key != 0
                while any(is_open):
                    found = atomic_cas(table[slot], 0, key, where=is_open)
                    is_open &= (found != 0) & (found != key)
                    slot = where(is_open, (slot + 1) % 64, slot)
                slots[n] = slot
    """)(keys, table)
    assert_array_equal(table[slots], keys)
    assert sorted(table[table != 0]) == sorted(set(keys))


def test_compare_and_swap_retries_and_compares_bits(kernel):
    product, floats = np.ones(()), np.float32([0, -0.0, np.nan, 1])
    kernel("""
        kernel k(inout product: f64[], inout floats: f32[4], expected: f32[4]):
            grid i in range(6):
                guess = (1).to(f64)
                while True:
                    found = atomic_cas(product[()], guess, guess * (i + 1))
                    if found == guess:
                        break
                    guess = found
            grid i in range(4):
                atomic_cas(floats[i], expected[i], 7)
    """)(product, floats, np.float32([0, 0, np.nan, 2]))
    assert (product, floats.tolist()) == (720, [7, 0, 7, 1])


def test_error_bounds_allow_every_order_and_little_more():
    x = np.arange(150, dtype=np.int32)
    bounds = measure(tilec.loads(SWAPS).k, x, x // 2 * 2, np.array(10, np.int32))
    assert_array_equal([bounds["h"].ends.low, bounds["h"].ends.high], [np.where(x % 2, x - 1, -5)] * 2)
    assert 10 == bounds["last"].ends.low <= bounds["last"].ends.high <= 11

    bitwise, h = tilec.loads(BITWISE).k, np.full((4, 7), -2, np.int32)
    ends = measure(bitwise, x, AT, h)["h"].ends
    bitwise(x, AT, h)
    assert_array_equal([ends.low, ends.high], [h, h])

    sums, terms = tilec.loads(SUMS).k, np.random.default_rng(3).random(150, np.float32)
    for dtype in (np.float16, ml_dtypes.bfloat16):
        ends = measure(sums, terms, AT, np.zeros(7, dtype), np.zeros(150, dtype))["h"].ends
        for order in (np.argsort(terms), np.argsort(-terms)):
            sums(terms[order], AT[order], h := np.zeros(7, dtype), np.zeros(150, dtype))
            found = h.astype(float)
            assert ((0.85 * found < ends.low) & (ends.low <= found) & (found <= ends.high)).all()


@pytest.mark.parametrize(
    ("dtype", "call", "message"),
    [
        ("f32", "atomic_or(h[0], 1)", "integer type, not f32"),
        ("f16", "atomic_exchange(h[0], 1)", "32- or 64-bit type, not f16"),
        ("i8", "atomic_add(h[0], 1)", "f16 or bf16, not i8"),
        ("i32", "atomic_cas(h[0], 1)", "needs its argument `value`"),
    ],
)
def test_misuse(dtype, call, message):
    error = refusal(f"kernel k(inout h: {dtype}[4]):\n grid:\n  {call}")
    assert message in error.message and error.place.line == 3


def test_the_verifier_pairs_expected_with_cas():
    text = print_ir(build(SWAPS)[0])
    parse_ir(text).verify()
    for old, new in (('"cas"', '"add"'), ('"exchange"', '"cas"')):
        with pytest.raises(VerifyException, match="no other, has `expected`"):
            parse_ir(text.replace(old, new)).verify()
