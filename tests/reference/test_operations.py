"""Parts of the dialect that only passes produce, and the pieces that others reuse."""

import random

import ml_dtypes
import numpy as np
import pytest

from tilec import dtypes, reference
from tilec.dialects import parse_ir
from tilec.errors import ExecutionError
from tilec.reference import evaluate_map
from tilec.reference.selection import Box, Scattered

PADDED = """
func.func @k(%x: !tile.tensor<f32["N"]>, %y: !tile.tensor<f32[2, 4]>, %N: i64)
    attributes {names = ["x", "y", "N"]} {
  %n = tile.assume %N low=1 high=8 divisor=3 : i64
  tile.stage label="k" sizes=#tile.extents<@n = 4> {
    %zero = tile.constant value="0" : i64
    %one = tile.constant value="1" : i64
    %count = tile.count %zero, %n axis=#tile.axis<@n> : i64
    tile.grid %count {
    ^bb0(%i: i64):
      %start, %stop = tile.range %zero, %n, %i axis=#tile.axis<@n> : i64, i64
      %fill = tile.constant value="-1.0" : f32
      %three = tile.constant value="3" : i64
      %t = tile.load %x, %fill starts(%start) steps(%one) lengths(%one) axes=[0] : !tile.tile<f32[4]>
      tile.store %y, %t starts(%i, %zero) steps(%one, %one) lengths(%three) axes=[-1, 0]
    }
  }
  func.return
}
"""


def test_lengths_chosen_sizes_and_assumptions_are_obeyed():
    x, y = np.arange(6, dtype=np.float32) + 10, np.zeros((2, 4), np.float32)
    reference.run(parse_ir(PADDED), [x, y, 6])
    assert y.tolist() == [[10, -1, -1, 0], [14, -1, -1, 0]]
    with pytest.raises(ExecutionError, match="5 was assumed to be a multiple of 3"):
        reference.run(parse_ir(PADDED), [x[:5], y, 5])


def test_slicing_agrees_with_the_general_way():
    rng = random.Random(0)
    for _ in range(500):
        base = np.arange(1, 61).reshape(3, 4, 5)
        rank = rng.randint(0, 3)
        axes = rng.sample([*range(rank), *[-1] * (3 - rank)], 3)
        shape = (*(rng.randint(0, 5) for _ in range(rank)), 1)
        positions = [(np.int64(rng.randint(-3, 4)), np.int64(rng.randint(1, 3)), axis) for axis in axes]
        lengths = tuple(rng.randint(0, 9) for _ in shape)
        quick, general = (
            Box(base.shape, shape, positions, lengths),
            Scattered(base.shape, shape, positions, lengths, None),
        )
        assert quick.is_empty == general.is_empty
        np.testing.assert_array_equal(quick.read(base, -1), general.read(base, -1))
        if not quick.is_empty:
            value, copy = -np.arange(np.prod(shape)).reshape(shape), base.copy()
            quick.write(base, value)
            general.write(copy, value)
            np.testing.assert_array_equal(base, copy)


def test_python_numbers_take_the_operands_type():
    result = evaluate_map("add", [2**31 - 1, 1], dtypes.i32, dtypes.i32)
    assert (result, result.dtype, result.shape) == (-(2**31), np.int32, ())
    assert evaluate_map("select", [False, 1.5, 0.1], dtypes.f16, dtypes.f16) == np.float16(0.1)
    assert evaluate_map("lt", [0.1, np.float32(0.1)], dtypes.f32, dtypes.bool_) == np.False_


def test_narrowing_rounds_once():
    just_past_a_tie = 1 + 2**-8 + 2**-40
    assert float(evaluate_map("cast", [just_past_a_tie], dtypes.f64, dtypes.bf16)) == 1 + 2**-7
    assert float(evaluate_map("cast", [2**30 + 2**22 + 1], dtypes.i32, dtypes.bf16)) == 2**30 + 2**23


@pytest.mark.parametrize("source", dtypes.BY_NAME.values(), ids=str)
def test_every_type_casts_to_every_other(source):
    for result in dtypes.BY_NAME.values():
        for ones in (np.ones((), source.numpy), np.ones(2, source.numpy)):
            converted = evaluate_map("cast", [ones], source, result)
            assert converted.dtype == result.numpy and (converted.astype(np.float64) == 1).all()


@pytest.mark.parametrize(("dtype", "bits"), [(dtypes.f32, 15), (dtypes.f64, 30)])
def test_fma_does_not_round_its_product(dtype, bits):
    assert evaluate_map("fma", [1 + 2.0**-bits, 1 - 2.0**-bits, -1], dtype, dtype) == -(2.0 ** (-2 * bits))


@pytest.mark.parametrize(
    ("a", "b", "c", "expected"),
    [
        (2.0, 2.0**1023, -(2.0**1023), 2.0**1023),  # as in a remainder: only the product overflows
        (2.0, 2.0**1023, -np.inf, -np.inf),
        (2.0, -(2.0**1023), 0.0, -np.inf),
        (1 + 2.0**-52, 2.0**-53 - 2.0**-106, 1.0, 1 + 2.0**-52),  # just above a tie
        (2.0**-600, 2.0**-475, 2.0**-1074, 2.0**-1073),
        (-0.0, 2.0**1023, -0.0, -0.0),
        (np.inf, 0.0, 1.0, np.nan),
    ],
)
def test_fma_of_f64_is_rounded_once(a, b, c, expected):
    assert repr(float(evaluate_map("fma", [a, b, c], dtypes.f64, dtypes.f64))) == repr(expected)


@pytest.mark.parametrize("dtype", [dtypes.bf16, dtypes.f32], ids=str)
@pytest.mark.parametrize("tiny", [2.0**-90, 0.75 * 2.0**-52])
def test_a_tiny_addend_breaks_the_tie_of_a_fused_product(dtype, tiny):
    step = float(ml_dtypes.finfo(dtype.numpy).eps)
    tie = 1.5, 1 + step  # halfway between 1.5 + step and 1.5 + 2 * step
    got = [float(evaluate_map("fma", [*tie, c], dtype, dtype)) for c in (-tiny, 0.0, tiny)]
    assert got == [1.5 + step, 1.5 + 2 * step, 1.5 + 2 * step]
