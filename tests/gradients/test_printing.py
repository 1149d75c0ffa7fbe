"""Source that is printed from IR reads as it was written, and gives the same answers."""

import textwrap

import numpy as np
import pytest

import tilec
from tests.fuzz.checking import check
from tests.fuzz.dice import Dice
from tests.fuzz.programs import generate
from tilec.api.inputs import complete_inputs
from tilec.frontend.program import load_source
from tilec.printing import print_kernels

AS_WRITTEN = """\
fn combine(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]

kernel f(x: bf16[M, N], ids: i32[M], scale: f32 = 0.5, out y: bf16[M, N] = 0, out total: f32[] = 0):
    example M = 5, N = 9
    require N > 1, "too \\"short\\""
    temp means: f32[M]
    grid m in tiles(M, size=4):
        top = full([m], -inf, f32)
        acc = zeros([m], f32)
        for n in tiles(1, N):
            s = x[m, n - 1] * scale
            s = where(m.index[:, None] >= n.index[None, :], s, -1e+30)
            new_top = maximum(top, max(s, axis=1))
            acc *= exp(top - new_top)
            acc += sum(tanh(s - new_top[:, None]), axis=1)
            top = new_top
        if m.number > 0:
            acc = -acc
        means[m] = acc + sum(x[ids[m], :], axis=1) / N
    grid i in range(M):
        hint warps = 2
        decay, h = scan(combine, (sigmoid(x[i, :]), x[i, :].to(f32)), reverse=True)
        store(y[i, :], h - load(x[i, 1:N + 1], fill=1) * means[i], where=decay < 0.4)
        atomic_add(total[()], means[i])
"""


def printed(source, name="f"):
    return print_kernels([(*load_source(source).build(name, {}), "")])


def assert_same_answers(kernel, source):
    inputs = complete_inputs(kernel, {}, seed=0)
    expected, got = inputs.run(kernel), inputs.run(tilec.loads(source)[kernel.name])
    for name in expected:
        np.testing.assert_array_equal(got[name].astype(np.float64), expected[name].astype(np.float64))


def test_a_plain_program_is_printed_as_it_was_written():
    assert printed(AS_WRITTEN) == AS_WRITTEN


@pytest.mark.parametrize(
    "body",
    [
        # Variables that swap, and one whose old value is needed after its new one exists.
        "a, b = x[:], 2 * x[:]\nfor i in range(3):\n    a, b = b + a, a\ny[:] = a - b",
        "a = x[:]\nfirst = a\nfor i in range(3):\n    a = a * first\ny[:] = a + first",
        # A load must not move past a store.
        "y[:] = x[:]\nswap = y[0], y[1]\ny[1] = swap[0]\ny[0] = swap[1]",
        "a = x[0]\nfor n in tiles(N, size=2):\n    if a > 1: break\n    a += sum(abs(x[n]))\ny[:] = a",
        "a = x[:]\nwhile sum(a * a) < 100 and max(a) < 50:\n    a *= 2\ny[:] = a",
        "if x[0] > 0:\n    t = x[1]\n    y[0] = t\nelse:\n    t = x[2]\n    y[0] = t\nfor n in tiles(1, N):\n"
        "    u = x[n] * 2\n    y[n] = u * u",
        "t = concat([x[:3], flip(x[3:7], 0)], 0)\nt[1:6:2] = x[0]\ny[:7] = t",
        "y[:] = reshape(x[2:3], [])",
        "y[:] = (-x[:]) ** 2 - (x[:] - 1) / (2 * x[:]) + (1).to(f32) / 3 + x[:] // 0.3 % 2",
    ],
)
def test_the_answers_stay(body):
    source = "kernel f(x: f32[N], out y: f32[N] = 0):\n    example N = 7\n    grid:\n"
    source += textwrap.indent(body, " " * 8)
    assert_same_answers(tilec.loads(source).f, printed(source))


def test_a_parameter_may_hide_a_built_in_function():
    source = "kernel f(x: f32[N], out sum: f32[]):\n    grid:\n        sum[()] = mean(x[:])"
    assert "const sum_ = sum" in printed(source)
    assert_same_answers(tilec.loads(source).f, printed(source))


def test_the_examples_keep_their_answers(examples):
    for name in ("packed_attention", "conv2d", "layer_norm_dropout", "sampling", "rope", "narrow/nvfp4"):
        kernels = tilec.load(examples / f"{name}.tile")
        for kernel in (kernels[each] for each in kernels):
            instance = kernel.kernel_cache.instance({})
            assert_same_answers(kernel, print_kernels([(instance.module, instance.signature, "")]))


def test_random_programs_keep_their_answers():
    assert [check(generate(Dice.seeded(seed)), "printed").detail for seed in range(5)] == [""] * 5
