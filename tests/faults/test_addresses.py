"""Where addresses and grids go wrong: strides, empty tensors, and counts past 16 and 32 bits."""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.faults.fences import blank, fenced

COPY_ROWS = """
kernel copy[T = f32](x: T[M, N], out y: T[M, N]):
    grid m in tiles(M), n in tiles(N):
        y[m, n] = x[m, n]
"""
COPY_FROM = """
kernel copy(x: i8[N], first: i64, out y: i8[N]):
    grid n in tiles(first, N):
        y[n] = x[n]
"""
ON_THE_CPU = pytest.mark.parametrize("backend", ["ref", "sim"])
ON_THE_GPU = pytest.mark.parametrize("backend", [pytest.param("gpu", marks=pytest.mark.gpu)])


def strided(values, strides):
    """A view with these strides in elements, in the middle of NaN."""
    view = np.ndarray(
        values.shape, np.float32, np.full(64, np.nan, np.float32), 32 * 4, np.multiply(strides, 4)
    )
    view[...] = values
    return view


@pytest.mark.parametrize("strides", [(1, 2), (4, 1), (0, 1), (-3, 1)], ids=str)
def test_views_are_read_and_written_at_their_own_strides(guarded, strides):
    x = strided(np.arange(1, 7).reshape(2, 3), strides)
    y = strided(np.zeros((2, 3)), strides if all(strides) else (3, 1))
    guarded(COPY_ROWS)(x, y=y)
    assert y.tolist() == [[1, 2, 3] if all(strides) else [4, 5, 6], [4, 5, 6]]


def test_a_misaligned_view_does_not_get_the_code_of_an_aligned_one(guarded):
    copy, x = guarded(COPY_ROWS), fenced([np.arange(1, 66)], "f32")
    for first in (0, 1):
        y = blank((1, 65), "f32")[:, first : first + 64]
        copy(x[:, first : first + 64], y=y)
        assert_array_equal(y[0], np.arange(64) + 1 + first)


def test_rows_of_no_elements_sum_to_zero(guarded):
    guarded("""
        kernel row_sums(x: f32[M, N], out y: f32[M]):
            grid m in tiles(M):
                y[m] = sum(x[m, :], axis=1)
    """)(blank((4, 0), "f32"), y=(y := blank(4, "f32")))
    assert y.tolist() == [0] * 4


@pytest.mark.parametrize("backend", ["ref", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_second_axis_longer_than_65535(guarded):
    guarded("""
        kernel number(out y: i32[1, 70000], rows: i64):
            grid i in range(rows), j in range(70000):
                y[i, j] = j + 1
    """)(1, y=(y := blank((1, 70000), "i32")))
    assert_array_equal(y[0], np.arange(70000) + 1)


def untouched(size):
    """Zeros that take no memory until they are written."""
    try:
        return np.frombuffer(mmap.mmap(-1, size), np.int8)
    except OSError:
        pytest.skip(f"cannot reserve {size} bytes")


@ON_THE_CPU
def test_rows_a_gigabyte_apart(kernel):
    x, y = (np.ndarray((3, 16), np.int8, untouched(2**31 + 16), 0, (2**30, 1)) for _ in range(2))
    x[...] = np.arange(1, 49).reshape(3, 16)
    kernel(COPY_ROWS)(x, y=y)
    assert y.ravel().tolist() == list(range(1, 49))


@ON_THE_GPU
def test_rows_a_gigabyte_apart_on_the_gpu(kernel, torch):
    wholes = [torch.full([2**31 + 32], 99, dtype=torch.int8, device="cuda") for _ in range(2)]
    x, y = (whole.as_strided((3, 16), (2**30, 1)) for whole in wholes)
    x.copy_(torch.arange(1, 49).reshape(3, 16))
    kernel(COPY_ROWS)(x, y=y)
    assert y.cpu().flatten().tolist() == list(range(1, 49))
    assert torch.equal(*wholes)


@pytest.mark.parametrize("backend", ["sim"])
def test_the_end_of_a_vector_longer_than_32_bits_count(kernel):
    x, y = untouched(2**31 + 1), untouched(2**31 + 1)
    x[-100:] = np.arange(1, 101)
    kernel(COPY_FROM)(x, len(x) - 90, y=y)
    assert y[-100:].tolist() == [0] * 10 + list(range(11, 101))


@ON_THE_GPU
def test_all_of_a_vector_longer_than_32_bits_count(kernel, torch):
    x = torch.arange(1, 98, dtype=torch.int8, device="cuda").repeat(2**31 // 97 + 1)[: 2**31 + 1]
    y = torch.full([len(x) + 16], 99, dtype=torch.int8, device="cuda")
    kernel(COPY_FROM)(x, 0, y=y[:-16])
    assert torch.equal(y[:-16], x)
    assert y[-16:].tolist() == [99] * 16
