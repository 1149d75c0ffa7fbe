"""Widening, mixing, constants, conversions and integer arithmetic."""

import numpy as np
import pytest

from tests.frontend.harness import array, evaluate, run, same


@pytest.mark.parametrize(
    ("expression", "a", "b", "result"),
    [
        ("a + b", "f16", "bf16", "f32"),
        ("a + b", "f8e4m3", "f64", "f64"),
        ("a + b", "i8", "u16", "i32"),
        ("a + b", "i32", "u32", "i64"),
        ("a + b", "u32", "u64", "u64"),
        ("a + b", "u8", "u64", "u64"),
        ("a + b", "i64", "f16", "f32"),
        ("a + b", "bool", "bool", "i32"),
        ("a & b | ~a ^ True", "bool", "bool", "bool"),
        ("a & b", "bool", "u8", "i32"),
        ("a / b", "i64", "i32", "f32"),
        ("a / b", "i64", "f64", "f64"),
        ("a + 1", "u32", "u32", "u32"),
        ("a + 1.5", "i64", "i64", "f32"),
        ("a * 0.1", "f64", "f64", "f64"),
        ("-a", "bf16", "i8", "f32"),
        ("exp(a)", "i32", "i8", "f32"),
        ("floor(b)", "i32", "i8", "i32"),
        ("a < b", "f16", "i8", "bool"),
        ("max(a)", "bf16", "i8", "f32"),
        ("sum(a)", "bool", "i8", "i32"),
        ("mean(b)", "bool", "i8", "f32"),
        ("cumsum(b)", "bool", "i8", "i32"),
        ("a @ a", "i8", "i8", "i32"),
        ("a @ b", "f8e4m3", "f8e5m2", "f32"),
        ("where(a, b, b)", "bool", "f16", "f16"),
        ("where(a, b, 0)", "bool", "u8", "u8"),
        ("where(a, b, 0.5)", "bool", "u8", "f32"),
        ("where(a, 1, 2)", "bool", "u8", "i64"),
        ("where(a > 0, a, b)", "f16", "bf16", "f32"),
        ("sort(a)", "bf16", "i8", "bf16"),
        ("concat([a, a])[1::2].T", "f16", "i8", "f16"),
        ("1 + 2", "i8", "i8", "i64"),
        ("1 / 2", "i8", "i8", "f32"),
        ("a.to(wide(b.dtype))", "f32", "u16", "i32"),
    ],
)
def test_result_type(expression, a, b, result):
    assert evaluate(expression, a=array([1, 1], a), b=array([1, 1], b)).dtype == array(0, result).dtype


def test_division_rounds_down_as_data_and_as_constants():
    a, b = array([-7, 7, -7, 7, 5], "i32"), array([2, -2, -2, 2, 0], "i32")
    for operator, expected in (("//", [-4, -4, 3, 3, 0]), ("%", [1, -1, -1, 1, 0])):
        same(evaluate(f"a {operator} b", a=a, b=b), expected, "i32")
        same(evaluate(f"stack([{', '.join(f'{x} {operator} {y}' for x, y in zip(a, b))}])"), expected)
    same(evaluate("cdiv(a, b)", a=a, b=b), [-3, -3, 4, 4, 0])


def test_integers_wrap_and_shift_everything_out():
    a = array([2**31 - 1, -8], "i32")
    same(evaluate("a + 1", a=a), [-(2**31), -7])
    same(evaluate("a << 32", a=a), [0, 0])
    same(evaluate("a >> 40", a=a), [0, -1])
    same(evaluate("a.to(u32) >> 28", a=a), [7, 15])
    same(evaluate("(a + 1) // -1", a=a), [-(2**31), 7])


def test_integer_powers():
    a, b = array([3, -2, 2, -1, 0, 7], "i32"), array([4, 5, -1, -3, 0, 100], "i32")
    same(evaluate("a ** b", a=a, b=b), [81, -32, 0, -1, 1, np.int64(7**100 % 2**32).astype(np.int32)], "i32")
    same(evaluate("a ** 3", a=a), a**3)
    same(evaluate("2 ** b", b=b), [16, 32, 0, 0, 1, 0], "i32")


def test_float_to_integer_truncates_saturates_and_drops_nan():
    x = array([-1.9, 2.9, 1e30, -np.inf, np.nan], "f32")
    same(evaluate("x.to(i8)", x=x), [-1, 2, 127, -128, 0], "i8")
    same(evaluate("x.to(u64)", x=x), array([0, 2, 2**64 - 1, 0, 0], "u64"))
    same(evaluate("x.to(bool)", x=x), [True] * 5, "bool")
    same(evaluate("stack([(300).to(u8), (-1.9).to(u8), nan.to(u8)])"), [44, 0, 0], "u8")


def test_narrow_floats_round_to_even_and_the_smallest_saturate():
    same(evaluate("x.to(bf16)", x=array([257, 259, 3.4e38], "f32")), [256, 260, np.inf])
    same(evaluate("x.to(f8e4m3)", x=array([1e9, -np.inf, np.nan], "f32")), [448, -448, np.nan])
    same(evaluate("x.to(f8e5m2)", x=array([1e9, np.inf], "f32")), [57344, 57344])
    same(evaluate("x.to(f4e2m1).to(f32)", x=array([100, 2.5], "f32")), [6, 2])


def test_bitcast_keeps_the_bits():
    same(evaluate("x.bitcast(u16)", x=array([1, -2], "bf16")), [0x3F80, 0xC000], "u16")
    same(evaluate("(0x7F800000).bitcast(f32)"), np.inf, "f32")


def test_f32_products_keep_their_accuracy_and_tf32_does_not():
    a, identity = np.full((4, 4), 1 + 2**-12, np.float32), np.eye(4, dtype=np.float32)
    same(evaluate("a @ b", a=a, b=identity), a)
    same(evaluate("a.to(tf32) @ b.to(tf32)", a=a, b=identity), np.ones((4, 4)), "f32")


def test_narrow_sums_are_done_wide():
    same(evaluate("sum(x)", x=array([1] * 257, "bf16")), 257)
    same(evaluate("mean(x)", x=array([60000, 60000], "f16")), 60000)


@pytest.mark.parametrize(
    ("dtype", "value"), [("f16", 42), ("i8", -3), ("f64", 0.1), ("i64", 2**40), ("bool", True)]
)
def test_scalars_come_back_bit_for_bit(dtype, value):
    same(run(f"kernel k(s: {dtype}, out y: {dtype}[]):\n grid:\n  y[()] = s", s=value), value, dtype)


def test_a_constant_is_exact_until_it_meets_an_operand():
    same(evaluate("x + (2**100 + 5 - 2**100)", x=array([1], "i8")), [6], "i32")
    same(evaluate("x * (0.1 + rsqrt(4))", x=array([1], "f64")), [0.6], "f64")


def test_comparisons_chain():
    same(evaluate("1 <= x < 3", x=np.arange(4)), [False, True, True, False])
