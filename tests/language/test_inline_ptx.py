"""`ptx(text, operands…, meaning=fn)`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilec
from tests.frontend.harness import refusal
from tilec.checking import bisect

MIXED = r"""
fn halve(x):
    return (x * 0.5).to(f16)

fn pick(a, b, is_first):
    return where(is_first, a, b)

fn larger(a, b):
    return ptx("max.s32 $0, $1, $2;", a, b, meaning=maximum)

kernel k(x: f32[M, N], h: f16[N], i: i32[M, N], shift: i64, out y: f32[M, N], out j: i64[M, N]):
    grid m in tiles(M):
        e = ptx("ex2.approx.ftz.f32 $0, $1;", x[m, :], meaning=exp2)
        half = ptx("{ .reg .b16 t; mov.b16 t, 0x3800; mul.f16 $0, $1, t; }", h[:], meaning=halve)
        y[m, :] = ptx("selp.f32 $0, $1, $2, $3;", e, half.to(f32), i[m, :] > 0, meaning=pick)
        # It overwrites its operand, which stays as it was.
        twice = ptx("add.s64 $1, $1, $1; mov.b64 $0, $1;", shift, meaning=2 * shift)
        j[m, :] = scan(larger, i[m, :], axis=1) + twice + shift
"""


def one(expression):
    return f"kernel k(x: f32[N], out y: f32[N]):\n grid n in tiles(N):\n  y[n] = {expression}"


def test_types_broadcasting_scalars_and_a_scans_combiner(kernel):
    random = np.random.default_rng(0)
    x, h = random.normal(size=(5, 40)).astype(np.float32), random.normal(size=40).astype(np.float16)
    i = random.integers(-99, 99, x.shape, np.int32)
    y, j = kernel(MIXED)(x, h, i, 7)
    assert_allclose(y, np.where(i > 0, np.exp2(x), h / 2), rtol=1e-6)
    assert_array_equal(j, np.maximum.accumulate(i, axis=1) + 21)


def test_ref_runs_the_meaning_and_the_simulator_the_text():
    kernel = tilec.loads(one('ptx("neg.f32 $0, $1;", x[n], meaning=abs)')).k
    x = np.float32([1, -2])
    assert (kernel(x).tolist(), kernel.using(backend="sim")(x).tolist()) == ([1, 2], [-1, 2])
    assert "another answer" in bisect(kernel, x).error.message
    assert tilec.from_ir(kernel.ir()).k.compile().ptx.count("neg.f32") and "abs" not in kernel.compile().ptx


def test_who_cannot_run_the_text_says_so_at_its_line():
    with pytest.raises(tilec.CompileError, match=r"3:10: error: ptxas refuses `ex3\.f32`"):
        tilec.loads(one('ptx("ex3.f32 $0, $1;", x[n], meaning=exp2)')).k.compile()
    rare = tilec.loads(one('ptx("fns.b32 $0, $1, 0, 1;", x[n], meaning=abs)')).k
    with pytest.raises(tilec.ExecutionError, match=r"3:\d+: error: unknown instruction `fns"):
        rare.using(backend="sim")(np.float32([1]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ('"abs.f32 $0, $1;", x[n]', "needs an operand, and `meaning=`"),
        ('"abs.f32 $0, $1;", x[n], means=abs', "no parameter `means`"),
        ('"abs.f32 $0, $1", x[n], meaning=abs', "does not end in `;`"),
        ('"abs.f32 $0, $2;", x[n], meaning=abs', "`$2` is not declared"),
        ('"abs.f32 $0, %r1;", x[n], meaning=abs', "`%r1` is not declared"),
        ('"abs.f32 $1, $1;", x[n], meaning=abs', "does not set `$0`"),
        ('"abs.f32 $0, $1; } .entry e {;", x[n], meaning=abs', "neither an instruction"),
        ('"shfl.sync.up.b32 $0, $1, 1, 0, -1;", x[n], meaning=abs', "not elementwise"),
        ('"mov.b32 $0, $1;", x[n].to(u8), meaning=abs', "no register for u8"),
    ],
)
def test_misuse(arguments, message):
    error = refusal(one(f"ptx({arguments})"))
    assert message in error.message and error.place.line == 3
