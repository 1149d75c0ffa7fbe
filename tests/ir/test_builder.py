"""KernelBuilder, and the einsum example that is written with it."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilec
from examples.einsum.einsum import einsum, kernel_for
from tilec.dtypes import bf16, f16, f32, i32, i64
from tilec.ir import KernelBuilder

LENGTHS = dict(zip("bhijk", (2, 3, 20, 24, 9)))
SPECS = [
    "ik,kj->ji",
    "bhik,bhjk->bihj",
    "ihk,hkj->ij",
    "ik,k->i",
    "ii->i",
    "i,j->ij",
    "ij->",
    "ij,jk,k,->ik",
    "ihk,kj->ij",
]


def operands(spec, dtype):
    random = np.random.default_rng(0)
    return [
        random.integers(-2, 3, [LENGTHS[x] for x in term]).astype(dtype)
        for term in spec.split("->")[0].split(",")
    ]


@pytest.mark.parametrize("spec", SPECS)
def test_einsum_is_numpys(spec):
    assert_array_equal(
        einsum(spec, *operands(spec, np.float32)), np.einsum(spec, *operands(spec, np.float32))
    )


@pytest.mark.parametrize(
    ("backend", "spec"),
    [("sim", SPECS[1]), *(pytest.param("gpu", spec, marks=pytest.mark.gpu) for spec in SPECS)],
)
def test_einsum_compiled(backend, spec):
    arrays = operands(spec, np.float16)
    assert_array_equal(kernel_for(spec, f16).using(backend=backend)(*arrays), np.einsum(spec, *arrays))


def test_einsum_gets_the_gemms_instructions(examples):
    kernels = kernel_for("MK,KN->MN", bf16), tilec.load(examples / "matmul.tile").matmul
    ours, gemms = (
        re.findall(r"^ +(?:@\S+ )?([a-z]\S+)", x.compile(M=4096, N=4096, K=4096).ptx, re.M) for x in kernels
    )
    assert ours == gemms and any(opcode.startswith("wgmma") for opcode in ours)


def test_every_statement(backend):
    k = KernelBuilder("steps")
    rows, columns = k.size("M"), k.size("N", example=5)
    x, gain = k.input("x", f32, [rows, columns]), k.scalar("gain", f32, default=2)
    y, counts = k.output("y", f32, [rows, columns - 1]), k.output("counts", i32, [2], fill=0)
    halvings, best = k.output("halvings", i64, [rows]), k.temp("best", f32, [rows, columns])
    k.require(columns > 1, "too few columns")
    with k.grid() as grid:
        i = grid.range(rows)
        best[i, :] = k.call("scan", lambda a, b: k.where(a > b, a, b), x[i, :])
        start = abs(x[i, :]).max(), k.full([], 0)
        halvings[i] = k.while_(lambda s: s[0] >= 1, start, lambda s: (s[0] / 2, s[1] + 1))[1]
        k.branch(x[i, 0] > 0, lambda: counts.atomic("add", 0, 1), lambda: counts.atomic("add", 1, 1))
    with k.grid() as grid:
        m, n = grid.tiles(rows), grid.tiles(columns - 1)
        y[m, n] = np.float32(1) - gain * k.call("tanh", best[m, n + 1]) + n.index
    steps = tilec.from_ir(k.module()).steps.using(backend=backend)
    data = np.random.default_rng(0).normal(0, 3, (7, 40)).astype(np.float32)
    y, counts, halvings = steps(data)
    assert_allclose(y, 1 - 2 * np.tanh(np.maximum.accumulate(data, 1)[:, 1:]) + np.arange(39), atol=1e-5)
    assert counts.tolist() == [(data[:, 0] > 0).sum(), (data[:, 0] <= 0).sum()]
    assert_array_equal(halvings, np.frexp(abs(data).max(1))[1])
    with pytest.raises(tilec.ArgumentError, match="too few columns"):
        steps(data[:, :1])


def leak(k, x, m):
    inner = []
    k.for_range(3, None, lambda i, _: inner.append(i))
    x[m] = inner[0]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda k, x, m: x[m] + k.zeros([4]), "the extents m and 4 differ"),
        (lambda k, x, m: x[m, m], "has rank 1"),
        (lambda k, x, m: 1 if x[0] else 2, "not known while it is built"),
        (lambda k, x, m: k.call("exponential", x[m]), "no function `exponential`"),
        (
            lambda k, x, m: k.for_range(3, x[m], lambda i, t: t.to(i32)),
            r"carries a tile f32\[m\], but .* i32",
        ),
        (lambda k, x, m: k.for_range(3, 0, lambda i, t: t), "not the constant 0"),
        (lambda k, x, m: x[KernelBuilder("other").size("N")], "another kernel"),
        (lambda k, x, m: x[m] + np.ones(3), "not ndarray"),
        (lambda k, x, m: k.size("x"), "already an argument"),
        (leak, "its definition does not reach"),
    ],
)
def test_misuse_is_an_error_at_the_python_line(misuse, message):
    k = KernelBuilder("k")
    x = k.inout("x", f32, [length := k.size("N")])
    with pytest.raises(tilec.CompileError, match=message) as caught:
        with k.grid() as grid:
            misuse(k, x, grid.tiles(length))
        k.module()
    assert caught.value.file == __file__ and re.search("lambda|inner", caught.value.source_line)


def test_the_manuals_example_runs(examples):
    (code,) = re.findall(r"```python\n(.*?)```", (examples.parent / "docs/ir.md").read_text("utf-8"), re.S)
    exec(code, names := {})
    assert names["kernel"].name == "matmul_relu"
