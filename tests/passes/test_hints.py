"""`hint` pins the compiler's choices, leaves the answer alone, and says why where it cannot."""

import numpy as np
import pytest

import tilec
from tests.passes.test_tile_shapes import exact, integers
from tilec.compiler import lower
from tilec.dialects import sm, tile
from tilec.dialects.queries import ops_in

GEMM = """
kernel f(a: bf16[M, K], b: bf16[K, N], out c: f32[M, N]):
    tune SLOTS = 3 in (2, 3)
    grid m in tiles(M), n in tiles(N):
        hint HINTS
        acc = zeros([m, n], f32)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc
"""
ROWS = """
kernel f(x: f32[M, N], out y: f32[M, N]):
    grid m in tiles(M):
        hint HINTS
        y[m, :] = x[m, :] - max(x[m, :], axis=1, keepdims=True)
"""
THEN = """
kernel g(a: bf16[M, K], b: bf16[K, N], out y: f32[M, N]):
    c = f(a, b)
    grid m in tiles(M), n in tiles(N):
        OWN
        y[m, n] = c[m, n] + 1
"""


def hinted(source, hints, **options):
    kernels = tilec.loads(source.replace("HINTS", hints), "hinted.tile")
    return kernels[list(kernels)[-1]].using(**{"target": "sm_90a", "tuning": False} | options)


def stages_of(kernel, *arguments, **keywords):
    instance, variant = kernel.specialize(arguments, keywords)
    return tile.stages_in(lower(instance.module, variant))


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize(
    ("target", "warps", "slots", "cluster"), [("sm_90a", 8, 3, 2), ("sm_90a", 4, 11, 3), ("sm_80", 2, 5, 1)]
)
def test_a_gemm_obeys(device, target, warps, slots, cluster):
    hints = f"warps = {warps}, slots = SLOTS, cluster = {cluster}"
    kernel, a, b = hinted(GEMM, hints, backend=device, target=target), integers(24, 264), integers(264, 40)
    (stage,) = stages_of(kernel, a, b, SLOTS=slots)
    assert (stage.warp_count, stage.blocks_in_cluster) == (warps, cluster)
    assert [ring.slots.data for ring in ops_in(stage, sm.ChannelOp)] == [slots] * 2
    np.testing.assert_array_equal(kernel(a, b, SLOTS=slots), exact(a) @ exact(b))


def test_slots_take_their_room_from_the_tiles():
    (stage,) = stages_of(hinted(GEMM, "slots = 7"), M=8192, N=8192, K=8192)
    assert [ring.slots.data for ring in ops_in(stage, sm.ChannelOp)] == [7, 7]


def test_rows_obey(device):
    kernel, x = (
        hinted(ROWS, "warps = 2; hint cluster = 4", backend=device),
        integers(3, 1000, dtype=np.float32),
    )
    (launch,) = kernel.compile(x).launches
    assert (launch.threads, launch.cluster) == (64, 4)
    np.testing.assert_array_equal(kernel(x), x - x.max(1, keepdims=True))


@pytest.mark.parametrize(("own", "warps"), [("pass", [4]), ("hint warps = 2", [4, 2])])
def test_stages_fuse_unless_their_hints_differ(own, warps):
    kernel = hinted(GEMM + THEN.replace("OWN", own), "warps = 4")
    assert [stage.warp_count for stage in stages_of(kernel, M=64, N=64, K=64)] == warps


def test_hints_survive_as_ir_and_as_printed_source():
    from tilec.printing import print_kernels

    instance, _ = hinted(GEMM, "slots = SLOTS").specialize((), {})
    assert "hint slots = 3\n" in print_kernels([(instance.module, instance.signature, "")])
    (stage,) = tile.stages_in(tilec.from_ir(hinted(GEMM, "slots = 2").ir()).f.specialize((), {})[0].module)
    assert stage.hints.data.slots == 2


@pytest.mark.parametrize(
    ("source", "hints", "target", "message"),
    [
        (GEMM, "warp = 4", "sm_90a", "(?s)no hint `warp`.*warps"),
        (GEMM, "warps = 3", "sm_90a", "power of 2"),
        (GEMM, "slots = 0", "sm_90a", "at least 1"),
        (GEMM, "slots = M", "sm_90a", "constant"),
        (GEMM, "slots = 2, slots = 3", "sm_90a", "already has"),
        (
            GEMM.replace("tune SLOTS = 3 in (2, 3)", "hint warps = 4"),
            "slots = 2",
            "sm_90a",
            "belongs in a grid",
        ),
        (GEMM, "warps = 2", "sm_90a", "warps = 2` cannot be met: the warps that .* are 4 or 8"),
        (GEMM, "cluster = 2", "sm_80", "sm_80 has no clusters"),
        (GEMM.replace("(K)", "(K, size=256)"), "slots = 16", "sm_90a", r"16 slots of \d+ bytes do not fit"),
        (ROWS, "slots = 2", "sm_90a", "only a product on the tensor cores"),
        (ROWS, "cluster = 3", "sm_90a", "power of 2 of blocks"),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_a_hint_that_cannot_be_met_says_why(source, hints, target, message):
    with pytest.raises(tilec.CompileError, match=message) as caught:
        hinted(source, hints, target=target).compile()
    assert caught.value.place.file == "hinted.tile"


def test_hint_can_still_name_a_variable():
    kernel = tilec.loads("kernel f(out y: i32[]):\n    grid:\n        hint = 2\n        y[()] = hint\n").f
    assert kernel.using(backend="ref")() == 2
