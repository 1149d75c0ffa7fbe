"""GEMMs in the tile shapes that a choice can ask for: swapped, of any width, and of 192 rows."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec.analysis.bounds import Bounds
from tilec.compiler import lower
from tilec.cost.search_space import config_of
from tilec.cost.stage_model import StageModel
from tilec.dialects import sm, tile
from tilec.dialects.queries import ops_in
from tilec.passes.tile.specialize import attach_variant

BF16 = ml_dtypes.bfloat16

GEMM = """
kernel f[T = bf16](a: T[M, K], b: T[K, N], out c: bf16[M, N]):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], wide(T))
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc.to(bf16)
"""


def integers(*shape, dtype=BF16, order="C"):
    return np.asarray(np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype), order=order)


def exact(array):
    return array.astype(np.float64)


def shape(m, n, warps=4, k=64, **more):
    return {"@m": m, "@n": n, "@k": k, "warps": warps, **more}


def label(value):
    if isinstance(value, dict):
        return " ".join(f"{name.strip('@')}={x}" for name, x in value.items())


def compiled(kernel, arguments, choice, stage=0):
    instance, variant = kernel.specialize(arguments, {})
    chosen = instance.compiled(dataclasses.replace(variant, choices=((stage, tuple(choice.items())),)), None)
    instance.adopt(variant, chosen)
    return chosen


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    def run(source, choice, *arguments, target="sm_90a", stage=0):
        """Gives the result and the PTX."""
        kernel = tilec.loads(source).f.using(backend=request.param, target=target, tuning=False)
        built = compiled(kernel, arguments, choice, stage)
        assert not built.assembler_notes
        assert not any(launch.spill_bytes for launch in built.launches)
        return kernel(*arguments), built.ptx

    return run


@pytest.mark.parametrize(
    "choice, orders, instruction",
    [
        (shape(8, 64, swapped=1), "CF", "m64n8k16"),
        (shape(8, 128, swapped=1, k=128), "FC", "m64n8k16"),
        (shape(88, 64, swapped=1), "CC", "x2.trans"),
        (shape(104, 256, 8, swapped=1), "FF", "m64n104k16"),
        (shape(176, 192, 8, across=2, swapped=1), "CC", "m64n88k16"),
        (shape(288, 128, 8, across=2, swapped=1), "CF", "m64n144k16"),
        (shape(128, 104, 8), "CC", "m64n104k16"),
        (shape(64, 24), "FC", "m64n24k16"),
        (shape(192, 120, resident=1), "CF", "m64n120k16"),
        (shape(192, 160, 8, across=2), "FC", "m64n80k16"),
        (shape(320, 112, 8, across=2), "CF", "m64n56k16"),
    ],
    ids=label,
)
def test_ragged_sizes_in_every_kind_of_shape(run, choice, orders, instruction):
    rows, columns = choice["@m"] + 8 + 5 * (orders[0] == "C"), choice["@n"] + 24
    a, b = integers(rows, 136, order=orders[0]), integers(136, columns, order=orders[1])
    c, ptx = run(GEMM, choice, a, b)
    np.testing.assert_array_equal(c, (exact(a) @ exact(b)).astype(BF16))
    assert instruction in ptx
    assert "cp.async.cg" not in ptx
    assert "div.s64" not in ptx  # it would delay the first fetch
    assert ("st.global" in ptx) == (choice["@m"] == 8)


@pytest.mark.parametrize(
    "choice",
    [
        shape(192, 192, 8, across=2, swapped=1),
        shape(176, 64, 8, across=2, swapped=1),
        shape(64, 160, 8, across=2),
    ],
    ids=label,
)
def test_warps_side_by_side_share_rows_of_an_odd_length(run, choice):
    """Their results change places in shared memory, where a warp's columns start within a swizzled chunk."""
    a, b = integers(choice["@m"] + 5, 72), integers(72, choice["@n"] + 7)
    np.testing.assert_array_equal(run(GEMM, choice, a, b)[0], (exact(a) @ exact(b)).astype(BF16))


@pytest.mark.parametrize(
    "dtype, orders, target",
    [(np.int8, "CF", "sm_90a"), (ml_dtypes.float8_e4m3fn, "CF", "sm_90a"), (BF16, "FC", "sm_80")],
)
def test_other_types_and_targets_swap_too(run, dtype, orders, target):
    a, b = integers(21, 144, dtype=dtype, order=orders[0]), integers(144, 136, dtype=dtype, order=orders[1])
    c, _ = run(GEMM, shape(16, 128, swapped=1), a, b, target=target)
    np.testing.assert_array_equal(c, (exact(a) @ exact(b)).astype(BF16))


def test_a_swapped_epilogue_with_two_products_and_a_batch(run):
    source = """
kernel f(x: bf16[B, M, K], u: bf16[K, N], v: bf16[N, K], bias: f32[N], scale: f32[M], old: bf16[B, M, N],
         out y: bf16[B, M, N], out totals: f32[B, M] = 0):
    grid i in range(B), m in tiles(M), n in tiles(N):
        gate = zeros([m, n], f32)
        up = zeros([m, n], f32)
        for k in tiles(K):
            gate += x[i, m, k] @ u[k, n]
            up += x[i, m, k] @ v[n, k].T
        z = maximum(gate + bias[n][None, :], 0) * up * scale[m][:, None] + old[i, m, n]
        y[i, m, n] = where(m.index[:, None] <= n.index[None, :], z, 0)
        atomic_add(totals[i, m], sum(up, axis=1))
"""
    x, u, v, old = integers(2, 45, 72), integers(72, 136), integers(136, 72), integers(2, 45, 136)
    bias, scale = integers(136, dtype=np.float32), integers(45, dtype=np.float32)
    (y, totals), ptx = run(source, shape(40, 128, 8, swapped=1), x, u, v, bias, scale, old, stage=1)
    up = exact(x) @ exact(v).T
    z = np.maximum(exact(x) @ exact(u) + bias, 0) * up * scale[:, None] + exact(old)
    np.testing.assert_array_equal(y, np.triu(z).astype(BF16))
    np.testing.assert_array_equal(totals, up.sum(axis=2))
    assert "m64n40k16" in ptx and "movmatrix" in ptx


@pytest.mark.parametrize("choice", [shape(64, 40), shape(40, 64, swapped=1)], ids=label)
def test_a_store_of_an_odd_width_leaves_its_neighbours_alone(run, choice):
    """Every other tile is skipped, and the sum and both axes end inside their tensors."""
    source = """
kernel f(a: bf16[M, K], b: bf16[K, N], out c: bf16[M, N] = 7):
    grid m in tiles(M - 3), n in tiles(N - 8):
        if (m.start == 0) == (n.start == 0):
            acc = zeros([m, n], f32)
            for k in tiles(K - 5):
                acc += a[m, k] @ b[k, n]
            c[m, n] = acc
"""
    a, b = integers(136, 72, order="F"), integers(72, 144)
    a[:, -5:] = b[-5:] = np.nan
    rows, columns = np.ogrid[:136, :144]
    is_stored = ((rows < choice["@m"]) == (columns < choice["@n"])) & (rows < 133) & (columns < 136)
    expected = np.where(is_stored, exact(a[:, :-5]) @ exact(b[:-5]), 7)
    np.testing.assert_array_equal(run(source, choice, a, b, stage=1)[0], expected.astype(BF16))


@pytest.mark.parametrize(
    "choice, slots",
    [
        (shape(8, 64, swapped=1, resident=1), 23),
        (shape(24, 64, swapped=1, resident=2), 9),
        (shape(128, 104, 8), 6),
        (shape(176, 192, 8, across=2, swapped=1), 4),
    ],
    ids=label,
)
def test_the_model_foresees_the_rings_and_the_staging(choice, slots):
    foreseen = []

    def after_pass(name, module):
        if name == "split-reductions":
            (stage,) = tile.stages_in(module)
            model = StageModel(stage, Bounds(module), swapped="swapped" in choice)
            config = config_of(model, choice)
            foreseen.extend([model.ring_slots(config, config.resident or 1), model.staging_bytes(config)])

    instance, variant = (
        tilec.loads(GEMM).f.using(target="sm_90a").specialize((integers(8, 512), integers(512, 64)), {})
    )
    lowered = lower(
        instance.module, dataclasses.replace(variant, choices=((0, tuple(choice.items())),)), None, after_pass
    )
    assert min(ring.slots.data for ring in ops_in(lowered, sm.ChannelOp)) == slots
    assert foreseen == [slots, sum(op.bytes for op in ops_in(lowered, sm.StagingOp))]


@pytest.mark.parametrize(
    "source, choice, message",
    [
        (GEMM, shape(8, 64), "@m cannot have the size 8"),
        (GEMM, shape(64, 100), "@n cannot have the size 100"),
        (GEMM, shape(192, 128, 8), "8 warps cannot share these tiles"),
        (GEMM, shape(64, 176, 8, across=2), "with across = 2 cannot share"),
        (GEMM.replace("acc.to", "cumsum(acc, axis=1).to"), shape(64, 64, swapped=1), "cannot be swapped"),
    ],
    ids=["rows", "columns", "warps", "halves of an MN-major operand", "a scan"],
)
def test_a_shape_that_cannot_be_is_refused(source, choice, message):
    with pytest.raises(tilec.CompileError, match=message):
        compiled(tilec.loads(source).f.using(target="sm_90a"), (integers(8, 64), integers(64, 64)), choice)


def test_explain_says_that_the_operands_are_swapped(monkeypatch):
    def choose(kernel, variant, search):
        attach_variant(kernel, dataclasses.replace(variant, choices=((0, tuple(choice.items())),)), search)

    choice = shape(8, 64, swapped=1)
    monkeypatch.setattr("tilec.compiler.attach_variant", choose)
    text = " ".join(str(tilec.loads(GEMM).f.using(target="sm_90a").explain(M=3, N=512, K=512)).split())
    assert "GEMM of 64 × 64 × 8" in text and "with its operands swapped" in text
    assert "too few elements to be worth staging" in text


@pytest.mark.parametrize("sizes", [(4096, 50257, 1001), (9345, 1033, 2048), (300, 1001, 30001)], ids=str)
def test_the_pick_for_odd_rows_fits_at_once(sizes):
    """Copies through registers favour large tiles, and those must leave room for the result."""
    kernel, retries = tilec.loads(GEMM).f.using(target="sm_90a", tuning=False), []
    instance, variant = kernel.specialize((), dict(zip("MNK", sizes)))
    lower(instance.module, variant, retries=retries)
    ((_, choice),) = variant.picked
    assert not retries and not dict(choice)["stream_k"]


def test_odd_rows_get_right_answers_from_a_large_calls_tiles(run):
    kernel = tilec.loads(GEMM).f.using(target="sm_90a", tuning=False)
    ((_, choice),) = kernel.specialize((), {"M": 4096, "N": 4099, "K": 4099})[1].picked
    choice = dict(choice)
    a, b = integers(choice["@m"] + 5, 71), integers(71, choice["@n"] + 7)
    np.testing.assert_array_equal(run(GEMM, choice, a, b)[0], (exact(a) @ exact(b)).astype(BF16))
