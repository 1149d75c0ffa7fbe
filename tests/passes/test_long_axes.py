"""What the manual promises of long scans, sorts and reductions: every target, and a bounded workspace."""

import numpy as np
import pytest

import tilec
from tilec.cost import tunables
from tilec.explaining.calls import call_of
from tilec.runtime.launch.schedule import make_schedule

SOURCE = """
kernel ordered[T = i32](x: T[M, N], out order: i64[M, N]):
    grid m in tiles(M):
        order[m, :] = argsort(x[m, :])

kernel best[T = i32, K = 3](x: T[M, N], out order: i64[M, K]):
    grid m in tiles(M):
        order[m, :] = topk(x[m, :], K)[1]

kernel running[T = i32](x: T[M, N], out y: i32[M, N]):
    grid m in tiles(M):
        y[m, :] = cumsum(x[m, :], axis=1)

kernel greatest[T = i32](x: T[M, N], out at: i64[M]):
    grid m in tiles(M):
        at[m] = argmax(x[m, :], axis=1)
"""


@pytest.mark.parametrize("target", ["sm_75", "sm_100a", "sm_120"])  # other tests have the rest
def test_other_targets_spread_a_long_axis_too(target, monkeypatch):
    limits = {"LONGEST_BLOCK_SORT": 256, "RADIX_CHUNK": 128, "RADIX_WARPS": 4, "MOST_SELECTED_BYTES": 2048}
    limits |= {"MOST_HELD": 1024, "MOST_SCANNED": 256, "LONGEST_SERIAL_SCAN": 0, "SPREAD_WORDS": 256}
    for name, limit in (limits | {"RADIX_SHARES": 4}).items():
        monkeypatch.setattr(tunables, name, limit)
    monkeypatch.setenv("TILEC_CACHE_BYTES", "0")
    x = np.random.default_rng(0).integers(-9, 9, (1, 1100), np.int8)
    expected = {
        "ordered": np.argsort(x, kind="stable"),
        "best": np.argsort(-x, kind="stable")[:, :3],
        "running": x.cumsum(1),
    }
    for name, answer in expected.items():
        kernel = tilec.loads(SOURCE)[name].using(backend="sim", target=target)
        np.testing.assert_array_equal(kernel(x), answer)
        assert len(kernel.compile(x).launches) > 1


@pytest.mark.parametrize(
    ("name", "sizes", "copies"),
    [
        ("ordered", {"M": 1, "N": 1 << 28}, 2),
        ("ordered", {"M": 100_000, "N": 8200}, 2),
        ("best", {"M": 64, "N": 1 << 24, "K": 20}, 2),
        ("running", {"M": 1, "N": 1 << 34}, 0),
        ("greatest", {"M": 3, "N": 1 << 32}, 0),
    ],
)
def test_the_workspace_is_two_copies_of_what_is_sorted_and_64_mb(name, sizes, copies):
    kernel = tilec.loads(SOURCE)[name].using(target="sm_90a")
    call = call_of(kernel.kernel_cache, sizes, kernel.options)
    schedule = make_schedule(call.instance.compiled(call.variant, None), call.binding, 132)
    assert 0 < schedule.workspace_bytes <= copies * (4 + 8) * sizes["M"] * sizes["N"] + 64_000_000
    assert max(launch.blocks for launch in schedule.launches) >= 132
