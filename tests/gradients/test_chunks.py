"""Recurrences over chunks of a sequence, and the triangular systems within a chunk."""

import numpy as np
import pytest
from xdsl.dialects import scf

from tests.gradients.differences import arguments_for, build, check, gradients, in_f64
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import dtype_of
from tilec.gradients import differentiate

SUBSTITUTION = """
kernel f(x: f32[5, 5], out y: f32[5, 5]):
    grid:
        i = arange(5)
        a, t = {matrix}, {start}
        for r in range({rows}):
            {step}
        y[:, :] = t * sin(t)
"""
USUAL = {
    "matrix": "tril(x[:, :], -1)",
    "start": "(i[:, None] == i[None, :]).to(f32)",
    "rows": "1, 5",
    "step": "t[r, :] -= a[r, :] @ t",
}
RECURRENCE = """
kernel f(q: bf16[L, 4], v: bf16[L, 4], out o: bf16[L, 4]):
    grid j in tiles(4, size=2):
        state = zeros([4, j], f32)
        for t in tiles(L, size=3):
            fresh = v[t, j] - q[t, :] @ state.to(bf16)
            o[t, j] = {result}
            state = state * 0.5 + q[t, :].T @ fresh.to(bf16)
"""


def loops_in(pair):
    return len(ops_in(pair.backward[0], scf.ForOp))


def tapes_of(pair):
    temps = ops_in(pair.backward[0], tile.TempOp)
    return {op.label.data: dtype_of(op.result).name for op in temps if "tape" in op.label.data}


@pytest.mark.parametrize(
    "change, inverts",
    [
        ({}, True),
        ({"rows": "2, 4"}, True),
        ({"rows": "-1, 7", "step": "t = where(i[:, None] == r, t + (a[r, :] @ t)[None, :], t)"}, True),
        ({"matrix": "x[:, :] * (i[:, None] > i[None, :] + 1).to(f32)"}, True),
        ({"matrix": "tril(x[:, :])"}, False),
        ({"matrix": "tril(x[:, :], -1).T"}, False),
        ({"start": "where(i[:, None] == i[None, :], 2.0, 0.0)"}, False),
        ({"step": "t[r, :] -= a[r - 1, :] @ t"}, False),
        ({"step": "t[r, :] = a[r, :] @ t - t[r, :]"}, False),
        ({"step": "t = where(i[None, :] == r, t - (a[r, :] @ t)[None, :], t)"}, False),
    ],
)
def test_only_an_inverse_has_a_gradient_without_a_loop(change, inverts):
    pair = check(build(SUBSTITUTION.format(**USUAL | change)), {})
    assert (loops_in(pair) == 0) == inverts


def test_the_gated_delta_rule_keeps_its_inverse_and_loops_only_to_fill_tapes():
    kernel = build("benchmarks/field/gated_delta.tile", D=4, C=4)
    decays = -np.linspace(0.1, 0.5, 7).reshape(1, 7, 1)
    check(kernel, {"B": 1, "L": 7, "H": 1, "g": decays, "beta": -decays})
    pair = differentiate(*kernel)
    assert [p.dtype.name for p in pair.forward[1].parameters if p.name in pair.saved] == ["bf16"]
    assert tapes_of(pair) == dict.fromkeys(("state_tape", "fresh_tape", "dstate_tape"), "bf16")
    assert loops_in(pair) == 2
    for stage in tile.stages_in(pair.backward[0])[-2:]:  # no result waits for all the others
        steps = [type(op) for op in stage.walk()]
        assert tile.DotOp in steps[steps.index(tile.StoreOp) :]


def test_an_inverse_that_fits_f16_only_once_it_is_scaled():
    kernel = build("""
kernel f(a: f32[16, 16], v: f16[16, 16], out y: f32[16, 16]):
    grid:
        i = arange(16)
        low, t = tril(a[:, :], -1), (i[:, None] == i[None, :]).to(f32)
        for r in range(1, 16):
            t[r, :] -= low[r, :] @ t
        y[:, :] = (t * 0.001).to(f16) @ v[:, :]
""")
    a, v, dy = np.full((16, 16), -1.5, np.float32), np.ones((16, 16), np.float16), np.full((16, 16), 0.01)
    found = gradients(differentiate(*kernel), {"a": a, "v": v}, {"y": dy.astype(np.float32)})[1]
    inverse = np.linalg.inv(np.eye(16) + np.tril(a, -1))
    assert inverse.max() > np.finfo(np.float16).max
    np.testing.assert_allclose(found["v"], 0.001 * inverse.T @ dy, rtol=0.002)
    np.testing.assert_allclose(
        found["a"], np.tril(-inverse.T @ (0.001 * dy @ v.T) @ inverse.T, -1), rtol=0.002
    )


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_what_is_kept_in_16_bits_moves_no_gradient_by_more_than_rounding(dtype):
    kernel, rng = build("benchmarks/field/gated_delta.tile", T=dtype, D=16, C=8), np.random.default_rng(0)
    rates, keys = rng.random((1, 21, 2)), rng.standard_normal((1, 21, 2, 16)) / 4
    values = arguments_for(
        kernel[1], {"B": 1, "L": 21, "H": 2, "k": keys, "g": -rates / 4, "beta": rates}, rng
    )
    seeds = {"o": rng.standard_normal(keys.shape).astype(values["k"].dtype)}
    wide = [{k: x.astype(np.float64) if np.ndim(x) else x for k, x in own.items()} for own in (values, seeds)]
    found = gradients(differentiate(*kernel, of=["o"]), values, seeds)[1]
    for name, exact in gradients(differentiate(*in_f64(*kernel), of=["o"]), *wide)[1].items():
        assert np.linalg.norm(found[name].astype(np.float64) - exact) < 0.01 * np.linalg.norm(exact), name


@pytest.mark.parametrize(
    "result, is_joined",
    [
        ("sin(fresh)", True),
        ("fresh * sum(fresh, axis=1, keepdims=True)", False),
        ("fresh * (j.number + 1).to(f32)", False),
        ("fresh * arange(2)[j.index - j.start].to(f32)[None, :]", False),
    ],
)
def test_a_cut_axis_is_joined_only_if_no_result_depends_on_the_cut(result, is_joined):
    pair = check(build(RECURRENCE.format(result=result)), {"L": 8})
    assert (loops_in(pair) == 2) == is_joined


def test_what_feeds_a_function_is_not_read_from_a_rounded_tape():
    assert "fresh_tape" not in tapes_of(differentiate(*build(RECURRENCE.format(result="sin(fresh)"))))
