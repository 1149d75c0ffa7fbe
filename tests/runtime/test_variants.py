"""Which calls share a binary."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilec
from tilec.abi.variant import NARROW_LIMIT, SizeClass, TensorClass
from tilec.runtime.binding.variants import normalized, size_class, tensor_class
from tilec.runtime.frameworks.strided import Strided

F16 = np.dtype(np.float16)


@pytest.mark.parametrize(
    ("shape", "strides", "misalignment", "expected"),
    [
        ((4, 64), (128, 2), 0, TensorClass(1, 16, True)),
        ((64, 4), (2, 128), 0, TensorClass(0, 16, True)),
        ((4, 64), (128, 2), 4, TensorClass(1, 4, False)),
        ((4, 511), (1022, 2), 0, TensorClass(1, 2, False)),
        ((4, 64), (-128, 2), 0, TensorClass(1, 16, False)),
        ((4, 64), (0, 2), 0, TensorClass(1, 16, False)),
        ((4, 64), (1 << 40, 2), 0, TensorClass(1, 16, False)),
        ((4, 64), (256, 4), 0, TensorClass(None, 4, False)),
        ((1, 511), (1022, 2), 0, TensorClass(1, 16, True)),
        ((511, 1), (2, 2), 0, TensorClass(0, 16, True)),
        ((5, 1), (32, 6), 0, TensorClass(1, 16, True)),
        ((0, 3), (0, 0), 2, TensorClass(1, 16, False)),
        ((1 << 31,), (2,), 0, TensorClass(0, 16, False)),
        ((), (), 8, TensorClass(None, 8, False)),
    ],
)
def test_tensor_classes(shape, strides, misalignment, expected):
    assert tensor_class(Strided(F16, shape, strides), misalignment) == expected


small_tensors = st.lists(st.tuples(st.integers(0, 4), st.integers(-12, 12)), max_size=4).map(
    lambda axes: Strided(F16, tuple(n for n, _ in axes), tuple(2 * s for _, s in axes))
)


def offsets(strided):
    return [sum(i * s for i, s in zip(position, strided.strides)) for position in np.ndindex(strided.shape)]


@given(small_tensors)
def test_a_class_is_true_of_the_strides_that_the_kernel_gets(strided):
    found, passed = tensor_class(strided, 0), normalized(strided)
    assert offsets(passed) == offsets(strided)
    for axis, stride in enumerate(passed.strides):
        assert stride == 2 if axis == found.unit_axis else stride % found.alignment == 0


@given(small_tensors, small_tensors, st.integers(-20, 20))
def test_overlap_is_exact(first, second, distance):
    assert first.overlaps_itself() == (len(set(offsets(first))) < len(offsets(first)))
    shared = set(offsets(first)) & {offset + 2 * distance for offset in offsets(second)}
    assert first.overlaps(second, 2 * distance) == bool(shared)


@pytest.mark.parametrize(
    ("value", "as_extent", "as_other"),
    [
        (0, (0, 0), (0, 0)),
        (1, (1, 8), (1, 16)),
        (9, (9, 16), (1, 16)),
        (96, (96, 96), (65, 128)),
        (255, (193, 256), (129, 256)),
        (256, (256, 256), (129, 256)),
        (1025, (1025, 1536), (1025, 1536)),
        (40000, (32769, 40960), (32769, NARROW_LIMIT)),
        (1 << 30, (1 << 30, 1 << 30), (NARROW_LIMIT + 1, 1 << 40)),
        (-5, (-(1 << 63), -1), (-(1 << 63), -1)),
    ],
)
def test_size_classes(value, as_extent, as_other):
    assert size_class(value, is_extent=True, divides=False) == SizeClass(*as_extent)
    assert size_class(value, is_extent=False, divides=False) == SizeClass(*as_other)


@given(st.integers(-(1 << 63), (1 << 64) - 1), st.booleans())
def test_a_size_is_in_its_class(value, is_extent):
    found = size_class(value, is_extent, divides=True)
    assert found.low <= value <= found.high
    assert value % found.divisor == 0


def variant(kernel, *positional, **keywords):
    return kernel.using(target="sm_90a").classify(positional, keywords).variant


def test_a_sweep_of_rows_needs_few_variants(examples):
    matmul, a = tilec.load(examples / "matmul.tile").matmul, np.zeros((4096, 64), np.float16)
    assert len({variant(matmul, a[:rows], a[:64]) for rows in range(1, 4097, 7)}) == 10


def test_with_no_arrays_a_size_that_is_not_given_may_be_any(examples):
    matmul, a = tilec.load(examples / "matmul.tile").matmul, np.zeros((2048, 2048), np.float16)
    assumed = variant(matmul, T="f16")
    assert assumed.tensors == variant(matmul, a, a).tensors
    assert dict(assumed.sizes)["K"] == SizeClass(1, NARROW_LIMIT, 16)
    assert variant(matmul, T="f16", M=2048, N=2048, K=75) == variant(matmul, a[:, :75].copy(), a[:75])


def test_with_no_arrays_an_extent_is_the_examples(examples):
    sizes = dict(variant(tilec.load(examples / "softmax.tile").softmax).sizes)
    assert sizes == {"M": SizeClass(1, NARROW_LIMIT), "N": SizeClass(769, 1024, 8)}


def test_only_scalars_that_shape_something_are_classed():
    source = "kernel k(n: i32, other: i32, out y: i32[n]):\n    grid i in tiles(n):\n        y[i] = other\n"
    assert variant(tilec.loads(source).k, 24, 5).sizes == (("n", SizeClass(17, 64, 8)),)
