import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec import dtypes
from tilec.comparing import coarsest_type, compare

NAN, INF = float("nan"), float("inf")


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("got", "expected"), [(NAN, 1), (1, NAN), (INF, -INF), (INF, 3e38), (1, INF), (NAN, INF)]
)
def test_what_is_no_number_agrees_only_with_itself(got, expected):
    assert compare(f32(1, got), f32(1, expected)).worst == (1,)
    assert not compare(f32(1, got), f32(1, expected))
    assert compare(f32(1, got), f32(1, got))


def test_an_infinity_does_not_loosen_its_neighbours():
    assert not compare(f32(INF, 2), f32(INF, 1))


def test_a_narrow_float_may_round_the_other_way_but_no_further():
    expected = np.array([1.0, 2.0], ml_dtypes.bfloat16)
    assert compare((expected.view(np.uint16) + 1).view(expected.dtype), expected)
    assert not compare((expected.view(np.uint16) + 2).view(expected.dtype), expected)


def test_f32_tolerates_another_order_of_sums_but_not_tf32():
    a = np.random.default_rng(0).normal(size=(64, 2048)).astype(np.float32)
    exact = (a.astype(np.float64) @ a[::-1].T.astype(np.float64)).astype(np.float32)
    truncated = (a.view(np.uint32) & ~np.uint32(0x1FFF)).view(np.float32)
    assert compare(a @ a[::-1].T, exact)
    assert not compare(truncated @ truncated[::-1].T, exact)
    assert compare(truncated @ truncated[::-1].T, exact, dtypes.tf32)


def test_integers_must_be_equal_however_large():
    assert not compare(np.array([2**62 + 1]), np.array([2**62]))
    assert not compare(np.array(True), np.array(False))


def test_the_worst_element_is_reported():
    found = compare(f32(1, 2.5, 9).reshape(3, 1), f32(1, 2, 3).reshape(3, 1))
    assert str(found).startswith("2 of 3 elements differ; the worst, at [2, 0], is 9.0 for 3.0")


def test_empty_and_rank_0_tensors():
    assert compare(f32(), f32())
    assert not compare(f32(1).reshape(()), f32(0).reshape(()))


def test_different_shapes_are_an_error():
    with pytest.raises(tilec.ArgumentError, match=r"float32\[1\] with float32\[2\]"):
        compare(f32(1), f32(1, 1))


@pytest.mark.parametrize(("name", "expected"), [("matmul", "f32"), ("attention", "bf16"), ("dense", "bf16")])
def test_only_roundings_on_the_way_loosen_the_check(examples, name, expected):
    instance = tilec.load(examples / f"{name}.tile")[name].kernel_cache.instance({})
    assert coarsest_type(instance.module).name == expected
