"""A mask against a scalar of any size is computed in 32 bits, and is still right."""

import numpy as np
import pytest

import tilec

MASKS = tilec.loads("""
kernel masks(limit: i64, out y: bool[4, N]):
    grid n in tiles(N):
        position = n.index - 50
        y[0, n] = position < limit
        y[1, n] = limit <= position
        y[2, n] = position == limit
        y[3, n] = limit != position
""").masks


@pytest.mark.parametrize("limit", [-(2**63), -(2**32) + 7, -3, 7, 2**31, 2**32 + 7, 2**63 - 1])
def test_positions_against_any_limit(backend, limit):
    position = np.arange(100) - 50
    expected = [position < limit, limit <= position, position == limit, limit != position]
    np.testing.assert_array_equal(MASKS.using(backend=backend)(limit, N=100), expected)


def test_the_comparisons_are_in_32_bits():
    ptx = MASKS.compile(N=100_000).ptx
    assert [line for line in ptx.splitlines() if "setp" in line and "s64" in line] == []
