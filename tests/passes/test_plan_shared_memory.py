"""A stage asks for no more blocks on a multiprocessor than its shared memory lets in."""

import re

import numpy as np
import pytest

import tilec
from tilec.hardware.targets import TARGETS

# Small products, so few warps and several blocks; but deep operands, so few of those blocks fit.
DEEP = """
kernel deep[ROWS = 64, STEP = 64](a: f16[M, K], b: f16[K, 64], out c: f32[M, 64]):
    grid m in tiles(M, size=ROWS):
        total = zeros([m, 64], f32)
        for k in tiles(K, size=STEP):
            total += a[m, k] @ b[k, :]
        c[m, :] = total
"""
# The grid's length is data, so its blocks are persistent; the transposition goes through shared memory.
RAGGED = """
kernel ragged(count: i32[], x: f32[B, 128, 128], inout y: f32[B, 128, 128]):
    grid b in range(count[()]):
        t = x[b, :, :]
        y[b, :, :] = t + t.T
"""


def explained(source, target, **numbers):
    kernels = tilec.loads(source)
    explanation = kernels[next(iter(kernels))].explain(target=target, **numbers)
    (launch,) = explanation.launches
    asked = re.search(r"\.minnctapersm (\d+)", explanation.ptx)
    return launch, launch.blocks / explanation.card.multiprocessors, asked and int(asked[1])


@pytest.mark.parametrize("target", TARGETS)
def test_resident_blocks_and_the_grid_follow_from_shared_memory(target):
    rows = 128 if target == "sm_100a" else 64
    step = 512 if TARGETS[target].shared_bytes > 128 * 1024 and rows == 64 else 256
    launch, launched, asked = explained(DEEP, target, M=65536, K=4096, ROWS=rows, STEP=step)
    assert asked == launched == launch.occupancy.limits["shared memory"] == 1


def test_blocks_that_fit_stay(target):
    launch, launched, asked = explained(DEEP, target, M=65536, K=4096)
    assert 2 <= asked == launched <= launch.occupancy.limits["shared memory"]


def test_a_persistent_grid_without_products_follows_too():
    launch, launched, asked = explained(RAGGED, "sm_86", B=4096)
    assert asked is None and launched == launch.occupancy.limits["shared memory"] == 1


def test_fewer_blocks_still_cover_the_grid(kernel, target):
    x = np.random.default_rng(0).integers(-4, 5, (3, 128, 128)).astype(np.float32)
    y = np.zeros_like(x)
    kernel(RAGGED)(np.array(2, np.int32), x, y)
    assert np.array_equal(y[:2], (x + x.transpose(0, 2, 1))[:2]) and not y[2].any()
