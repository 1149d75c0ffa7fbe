"""A product, a softmax and a second product become one loop, however they are written."""

import re
import textwrap

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.passes.rewritten import Rewritten, surrounded
from tilec.dialects import tile
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.fuse_stages import UNFUSED, FuseStages

EACH = "grid b in range(B), m in tiles(S), n in tiles(L):"
ROWS = "grid b in range(B), m in tiles(S):"
SCORES = f"""
{EACH}
    acc = zeros([m, n], f32)
    for d in tiles(D):
        acc += q[b, m, d] @ k[b, n, d].T
    s[b, m, n] = acc * 0.125
"""
ONE_STEP = f"{EACH}\n    s[b, m, n] = q[b, m, :] @ k[b, n, :].T * 0.125"
MIX = """
grid b in range(B), m in tiles(S), e in tiles(E):
    acc = zeros([m, e], f32)
    for n in tiles(L):
        acc += p[b, m, n] @ v[b, n, e]
    o[b, m, e] = acc
"""
MASK = "m.index[:, None] - 2 >= arange(L)[None, :]"  # the first two rows see nothing


def on_rows(weights="e / total", shifted="x - top", x="s[b, m, :]"):
    return f"""
{ROWS}
    x = {x}
    top = max(x, axis=1, keepdims=True)
    e = exp({shifted})
    total = sum(e, axis=1, keepdims=True)
    p[b, m, :] = {weights}
"""


def online(size=""):
    return f"""
{ROWS}
    top, total = full([m], -inf, f32), zeros([m], f32)
    for n in tiles(L{size}):
        new = maximum(top, max(s[b, m, n], axis=1))
        total = total * exp(top - new) + sum(exp(s[b, m, n] - new[:, None]), axis=1)
        top = new
    for n in tiles(L{size}):
        p[b, m, n] = exp(s[b, m, n] - top[:, None]) / total[:, None]
"""


def program(*stages, temps="temp s: f32[B, S, L]\ntemp p: T[B, S, L]", more=""):
    head = f"kernel f[T = f32](q: T[B, S, D], k: T[B, L, D], v: T[B, L, E], out o: f32[B, S, E]{more}):\n"
    return head + textwrap.indent("\n".join([temps, *stages]), "    ") + "\n"


STYLES = {
    "plain": program(SCORES, on_rows(), MIX),
    "whole axes": program(ONE_STEP, on_rows(), f"{ROWS}\n    o[b, m, :] = p[b, m, :] @ v[b, :, :]"),
    "online": program(SCORES, online(), MIX),
    "sizes": program(
        SCORES.replace("(S)", "(S, size=32)").replace("(L)", "(L, size=64)").replace("(D)", "(D, size=16)"),
        online(", size=24"),
        MIX.replace("(S)", "(S, size=64)").replace("(L)", "(L, size=32)"),
    ),
    "a row at a time": program(
        SCORES,
        "grid i in range(S), b in range(B):\n    e = exp(s[b, i, :] - max(s[b, i, :]))\n"
        "    p[b, i, :] = e * (1 / sum(e))",
        MIX,
    ),
    "batch in tiles": program(
        SCORES, on_rows().replace("range(B)", "tiles(B)").replace("axis=1", "axis=2"), MIX
    ),
    "filled temps": program(SCORES, on_rows(), MIX, temps="temp s: f32[B, S, L] = 1\ntemp p: T[B, S, L] = 0"),
    "a stage for each step": program(
        SCORES,
        "temp top: f32[B, S]\ntemp e: f32[B, S, L]\ntemp total: f32[B, S]",
        f"{ROWS}\n    top[b, m] = max(s[b, m, :], axis=1)",
        f"{EACH}\n    e[b, m, n] = exp(s[b, m, n] - top[b, m, None])",
        f"{ROWS}\n    total[b, m] = sum(e[b, m, :], axis=1)",
        f"{EACH}\n    p[b, m, n] = e[b, m, n] / total[b, m, None]",
        MIX,
    ),
    "divided afterwards": program(
        SCORES,
        "temp totals: f32[B, S]",
        on_rows("e") + "    totals[b, m, None] = total",
        MIX.replace("= acc\n", "= acc / totals[b, m, None]\n"),
    ),
    "transposed scores": program(
        f"{EACH}\n    s[b, n, m] = k[b, n, :] @ q[b, m, :].T * 0.125",
        on_rows(x="s[b, :, m].T"),
        MIX,
        temps="temp s: f32[B, L, S]\ntemp p: T[B, S, L]",
    ),
    "log-sum-exp": program(SCORES, on_rows("exp(x - top - log(total))"), MIX),
    "no maximum": program(SCORES, on_rows(shifted="x"), MIX),
    "scaled afterwards": program(SCORES, on_rows(shifted="(x - top) / (B - 2.5)"), MIX),
    "masked in a stage": program(
        SCORES,
        f"{EACH}\n    s[b, m, n] = where(m.index[:, None] - 2 >= n.index[None, :], s[b, m, n], -inf)",
        on_rows(),
        MIX,
    ),
    "a mask from another stage": program(
        "temp mask: f32[S, L] = -inf",
        "grid m in tiles(S), n in tiles(L):\n    store(mask[m, n], 0, where=m.index[:, None] >= n.index)",
        SCORES,
        f"{EACH}\n    s[b, m, n] += mask[m, n]",
        on_rows(),
        MIX,
    ),
    "a mask behind a branch": program(
        SCORES,
        f"{EACH}\n    if B > 1 and n.stop > m.start:\n"
        "        s[b, m, n] = where(m.index[:, None] >= n.index[None, :], s[b, m, n], -inf)",
        on_rows(),
        MIX,
    ),
    "a temperature for each row": program(
        SCORES, on_rows(shifted="(x - top) / (m.index[:, None] - 9.5)"), MIX
    ),
    "finite mask": program(SCORES, on_rows(x=f"where({MASK}, s[b, m, :], -1e30) * 0.3"), MIX),
    "zeros for masked rows": program(
        SCORES, on_rows("where(top == -inf, 0, e / total)", x=f"where({MASK}, s[b, m, :], -inf)"), MIX
    ),
    "masked weights": program(
        SCORES,
        on_rows(f"where({MASK}, exp(s[b, m, :] - top) / total, 0)", x=f"where({MASK}, s[b, m, :], -inf)"),
        MIX,
    ),
    "dropout": program(
        SCORES,
        on_rows(),
        f"{EACH}\n    p[b, m, n] = where(rand(7, m.index[:, None] + n.index) < 0.5, p[b, m, n] * 2, 0)",
        MIX,
    ),
}


def inputs(S=37, L=300, D=24, E=40, dtype=np.float32):
    rng = np.random.default_rng(L)
    return [surrounded(rng.normal(0.3, 1, (2, *shape)).astype(dtype)) for shape in ((S, D), (L, D), (L, E))]


def compare(source, backend, q, k, v, tolerance=2e-5, **outputs):
    """With the program as it was written. Gives the answer, and the stages after fusion."""
    outputs["o"] = np.full((*q.shape[:2], v.shape[2]), -1, np.float32)
    expected = {name: array.copy() for name, array in outputs.items()}
    tilec.loads(source).f(q, k, v, **expected)
    fused = Rewritten(source, [FuseStages()], q, k, v, **outputs)
    fused.run(backend)
    for name, array in outputs.items():
        np.testing.assert_allclose(array, expected[name], tolerance, tolerance, equal_nan=True)
    return outputs["o"], fused.module


def is_streamed(module):
    return len(tile.stages_in(module)) == 1 and not ops_in(module, tile.TempOp)


@pytest.mark.parametrize("style", STYLES)
def test_each_style_becomes_one_loop_and_keeps_its_answer(style):
    for keys in (300, 50, 0):
        assert is_streamed(compare(STYLES[style], "ref", *inputs(L=keys))[1])


@pytest.mark.parametrize(
    "style", ["plain", "sizes", "masked in a stage", "zeros for masked rows", "masked weights"]
)
def test_nan_and_infinities_spread_as_without_fusion(style):
    q, k, v = inputs(S=12)
    q[0, 3, 0], q[0, 5], v[0, 9, 1], v[0, 1, 2], k[1, 7, 0] = np.nan, 3e38, np.nan, np.inf, np.nan
    o, _ = compare(STYLES[style], "ref", q, k, v)
    assert np.isnan(o[0, 3, 0]) and np.isnan(o[0, 4, 1]) and np.isfinite(o[0, 4, 0])


AGE = "(m.index[:, None] - arange(L)[None, :])"
EARLY, LATE = 0, 299
MASKS = {  # with the keys that the loop then leaves out
    "causal": (f"where({AGE} >= 0, s[b, m, :], -inf)", [LATE]),
    "negated and scaled": (f"where(~({AGE} > B), -inf, s[b, m, :]) / (B + 1)", [LATE]),
    "added": (f"s[b, m, :] + where({AGE} < 0, -inf, 0)", [LATE]),
    "a window": (f"where(({AGE} <= -100) & ({AGE} > -110 - B), s[b, m, :], -inf)", [EARLY, LATE]),
    "a prefix": (f"where(({AGE} >= 0) | (2 * arange(L) < 151), s[b, m, :], -inf)", [LATE]),
    "behind a flag": (f"where({AGE} >= 0, s[b, m, :], -inf) if B > 1 else s[b, m, :]", [LATE]),
    "behind a flag that is off": (f"where({AGE} >= 0, s[b, m, :], -inf) if B > 2 else s[b, m, :]", []),
    "a length from data": ("where(arange(L) <= q[b, 0, 0].to(i32) + 64, s[b, m, :], -inf)", [LATE]),
    "a huge limit": (f"where(-{AGE} <= 2**63 - 3 + B, s[b, m, :], -inf)", []),
    "a negative scale": (f"where({AGE} >= 0, s[b, m, :], -inf) * (1 - B)", []),
    "finite": (f"where({AGE} >= 2, s[b, m, :], -1e30)", []),
}


@pytest.mark.parametrize("mask", MASKS)
def test_the_loop_leaves_out_the_keys_that_a_mask_hides(mask):
    """A NaN among their values shows it."""
    (x, hidden), (q, k, v) = MASKS[mask], inputs()
    source = program(SCORES, on_rows(x=x), MIX)
    o, module = compare(source, "ref", q, k, v)
    assert is_streamed(module)
    v[:, EARLY, 0] = v[:, LATE, 1] = np.nan
    Rewritten(source, [FuseStages()], q, k, v, o=o).run("ref")
    assert [key for i, key in enumerate((EARLY, LATE)) if np.isfinite(o[:, -1, i]).all()] == hidden


@pytest.mark.parametrize(
    "style", ["plain", "a row at a time", "batch in tiles", "masked in a stage", "finite mask"]
)
def test_on_tensor_cores_only_the_rounding_of_the_weights_differs(style, backend):
    o, _ = compare(STYLES[style], backend, *inputs(L=270, dtype=ml_dtypes.bfloat16), tolerance=2**-6)
    assert np.isnan(o).any() == (style == "masked in a stage")


def test_narrow_scores_are_not_rounded(backend):
    """The scores 257 and 256 are one number in bf16."""
    q, k, v = np.ones((1, 2, 2)), np.array([[[2048, 8], [2048, 0]]]), np.array([[[1, 1], [0, 0]]])
    source = program(SCORES, on_rows(), MIX, temps="temp s: T[B, S, L]\ntemp p: T[B, S, L]")
    narrow, o = [x.astype(ml_dtypes.bfloat16) for x in (q, k, v)], np.zeros((1, 2, 2), np.float32)
    Rewritten(source, [FuseStages()], *narrow, o=o).run(backend)
    np.testing.assert_allclose(o, 1 / (1 + np.exp(-1)), 2**-8)
    assert (tilec.loads(source).f(*narrow) == 0.5).all()


def test_a_value_for_each_row_may_be_an_output():
    source = program(
        SCORES, on_rows() + "    lse[b, m, None] = top + log(total)", MIX, more=", out lse: f32[B, S]"
    )
    assert is_streamed(compare(source, "ref", *inputs(), lse=np.zeros((2, 37), np.float32))[1])


def test_the_second_product_may_stop_at_the_diagonal():
    source = program(SCORES, on_rows(x=f"where({MASK}, s[b, m, :], -inf)"), MIX.replace("(L)", "(m.stop)"))
    assert is_streamed(compare(re.sub(r"\bL\b", "S", source), "ref", *inputs(S=300))[1])


def test_a_constant_number_of_one_query_streams_too():
    assert is_streamed(compare(re.sub(r"\bS\b", "1", STYLES["plain"]), "ref", *inputs(S=1))[1])


def test_a_product_that_makes_the_keys_stays_out_of_a_short_loop():
    keys = "grid b in range(B), n in tiles(L):\n    u[b, n, :] = k[b, n, :] @ k[b, :D, :] / 9"
    source = program("temp u: T[B, L, D]", keys, SCORES.replace("k[", "u["), on_rows(), MIX)
    assert [op.label.data for op in ops_in(compare(source, "ref", *inputs(L=50))[1], tile.TempOp)] == ["u"]


@pytest.mark.parametrize(
    ("grid", "batches", "index"),
    [("i in range(B * 2)", "B, 2", "i // 2, i % 2"), ("b in range(B), h in range(2)", "B * 2", "b * 2 + h")],
)
def test_batches_may_be_flat_in_the_grid_or_in_the_temps(grid, batches, index):
    own, rank = ("i // 2, i % 2", "b, h") if "," in batches else ("b, h", "i")
    other = "b in range(B), h in range(2)" if "," in batches else "i in range(B * 2)"
    source = f"""
kernel f(q: f32[B, 2, S, D], out o: f32[B, 2, S, D]):
    temp s: f32[{batches}, S, S]
    grid {grid}, m in tiles(S), n in tiles(S):
        s[{index}, m, n] = q[{own}, m, :] @ q[{own}, n, :].T
    grid {other}, m in tiles(S):
        s[{rank}, m, :] = exp(s[{rank}, m, :]) / sum(exp(s[{rank}, m, :]), axis=1, keepdims=True)
    grid m in tiles(S), {grid}:
        o[{own}, m, :] = s[{index}, m, :] @ q[{own}, :, :]
"""
    q = np.random.default_rng(0).normal(size=(3, 2, 20, 4)).astype(np.float32)
    fused = Rewritten(source, [FuseStages()], q, o=(o := np.zeros_like(q)))
    fused.run("ref")
    np.testing.assert_allclose(o, tilec.loads(source).f(q), 2e-5, 2e-5)
    assert is_streamed(fused.module)


def test_heads_of_unknown_width_keep_their_columns_in_the_grid():
    built = tilec.loads(STYLES["plain"]).f.compile(T="bf16", target="sm_90a")
    assert len(built.launches) == 1 and "wgmma" in built.ptx


REFUSED = {
    "wide values": (STYLES["plain"], {"E": 300}, "computed again"),
    "two wide products": (
        program(SCORES, on_rows(), MIX.replace("= acc\n", "= acc + p[b, m, :] @ v[b, :, e + 1]\n")),
        {"E": 200},
        "would not fit the registers",
    ),
    "few rows": (STYLES["plain"], {"S": 3, "L": 5000}, "leave most of the GPU idle"),
    "squared weights": (
        program(SCORES, on_rows("e / total * (e / total)"), MIX),
        {},
        "not `exp` of the scores",
    ),
    "a scan": (program(SCORES, on_rows("cumsum(e, axis=1) / total"), MIX), {}, "whole row of scores"),
    "another reader": (
        program(SCORES, on_rows(), MIX, f"{ROWS}\n    o[b, m, 0] = p[b, m, 1]"),
        {},
        "`p` is an output or has another reader",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_keeps_the_answer_and_gives_its_reason(case):
    source, sizes, reason = REFUSED[case]
    _, module = compare(source, "ref", *inputs(**sizes))
    assert reason in tile.stages_in(module)[2].attributes[UNFUSED].data
