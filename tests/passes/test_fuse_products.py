"""Epilogues, siblings and prologues of products: their answers, and when they stay apart."""

import textwrap

import ml_dtypes
import numpy as np
import pytest
from xdsl.dialects import scf

import tilec
from tests.passes.rewritten import Rewritten, reasons, surrounded
from tilec.comparing import compare
from tilec.dialects import tile
from tilec.dtypes import bf16
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.fuse_stages import FuseStages
from tilec.passes.tile.simplify import Simplify

M, N, K = 70, 40, 80
EACH = "grid m in tiles(M), n in tiles(N):"
WEIGHTS = "temp u: bf16[K, N]\ngrid k in tiles(K), n in tiles(N):"
MATMUL = """
kernel matmul(a: bf16[M, K], b: bf16[K, N], out c: f32[M, N]):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc
"""
CENTRE = "grid m in tiles(M):\n    y[m, :] = h[m, :] - max(h[m, :], axis=1, keepdims=True)"


def program(*stages):
    head = "kernel f(x: bf16[M, K], w: bf16[K, N], v: bf16[K, N], out y: f32[M, N]):\n"
    return MATMUL + head + textwrap.indent("\n".join(stages), "    ") + "\n"


FUSED = {
    "an epilogue by rows": (
        program("h = matmul(x, w)", "grid i in range(M):\n    y[i, :] = h[i, :] + i"),
        lambda x, w, v: x @ w + np.arange(M)[:, None],
    ),
    "a narrow reduction": (
        program("h = matmul(x, w)", CENTRE),
        lambda x, w, v: x @ w - (x @ w).max(axis=1, keepdims=True),
    ),
    "a reduction by groups": (
        program(
            "h = matmul(x, w)", f"{EACH[:-2]}, size=32):\n    y[m, n] = max(h[m, n], axis=1, keepdims=True)"
        ),
        lambda x, w, v: np.maximum.reduceat(x @ w, [0, 32], axis=1)[:, np.arange(N) // 32],
    ),
    "a product that loops over its columns": (
        program(
            "temp h: f32[M, N]",
            "grid m in tiles(M):\n    for n in tiles(N):\n        h[m, n] = x[m, :] @ w[:, n]",
            f"{EACH}\n    y[m, n] = h[m, n] * 2",
        ),
        lambda x, w, v: 2 * x @ w,
    ),
    "siblings": (
        program(
            "h = matmul(x, w)", "g = matmul(x, v)", f"{EACH}\n    y[m, n] = maximum(h[m, n], 0) * g[m, n]"
        ),
        lambda x, w, v: np.maximum(x @ w, 0) * (x @ v),
    ),
    "a prologue": (
        program(f"{WEIGHTS}\n    u[k, n] = w[k, n] * v[0, n][None, :]", "matmul(x, u, c=y)"),
        lambda x, w, v: x @ (w * v[0]),
    ),
    "a prologue with a scale for each group": (
        program(
            f"{WEIGHTS.replace('(K)', '(K, size=32)')}\n    u[k, n] = w[k, n] * v[k.number, n][None, :]",
            "matmul(x, u, c=y)",
        ),
        lambda x, w, v: x @ (w * v[np.arange(K) // 32]),
    ),
    "a prologue with groups that are no tile of the product": (
        program(
            f"{WEIGHTS.replace('(K)', '(K, size=12)')}\n    u[k, n] = w[k, n] * v[k.number, n][None, :]",
            "matmul(x, u, c=y)",
        ),
        lambda x, w, v: x @ (w * v[np.arange(K) // 12]),
    ),
    "a prologue by rows, for two products": (
        program(
            "temp u: bf16[M, K]\ngrid i in range(M):\n    u[i, :] = x[i, :] + 1",
            "h = matmul(u, w)\ng = matmul(u, v)",
            f"{EACH}\n    y[m, n] = h[m, n] - g[m, n]",
        ),
        lambda x, w, v: (x + 1) @ (w - v),
    ),
    "part of a transposed copy": (
        program(
            "temp u: bf16[N, K]\ngrid n in tiles(N):\n    u[n, :] = w[:, n].T",
            f"{EACH}\n    y[m, n] = x[m, :] @ u[n + 1, 3 : K + 3].T",
        ),
        lambda x, w, v: x @ np.pad(w[3:, 1:], [(0, 3), (0, 1)]),
    ),
}


def inputs():
    """Small integers, so that every sum and product is exact."""
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 5, shape).astype(np.float32) for shape in ((M, K), (K, N), (K, N))]


def narrowed(arrays):
    return [surrounded(array.astype(ml_dtypes.bfloat16)) for array in arrays]


@pytest.mark.parametrize("case", FUSED)
def test_the_stages_become_one_without_temps(case, backend):
    (source, expected), y = FUSED[case], surrounded(np.zeros((M, N), np.float32))
    fused = Rewritten(source, [FuseStages()], *narrowed(inputs()), y=y)
    fused.run(backend)
    np.testing.assert_array_equal(y, expected(*inputs()))
    assert len(tile.stages_in(fused.module)) == 1
    assert not ops_in(fused.module, tile.TempOp)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sums_of_narrow_temps_round_as_in_memory(kernel, dtype):
    """Any bits at all: ties, subnormals, overflow, zeros of both signs, infinities and NaN."""
    source = f"""
    kernel f[T = bf16](x: T[M, K], w: T[K, N], bias: T[N], z: T[M, N], out y: T[M, N]):
        temp h: T[M, N]
        temp g: T[M, N]
        {EACH}
            h[m, n] = x[m, :] @ w[:, n]
        {EACH}
            g[m, n] = h[m, n] + bias[None, n]
        {EACH}
            y[m, n] = z[m, n] + g[m, n]
    """
    rng, (x, w, _) = np.random.default_rng(0), inputs()
    bias, z = (rng.integers(0, 1 << 16, shape, np.uint16).view(dtype) for shape in (N, (M, N)))
    bias[::2], x[:8], bias[1], z[0] = rng.normal(size=N // 2), 0, 1e-40, -0.0
    x, w = x.astype(dtype), w.astype(dtype)
    with np.errstate(all="ignore"):
        h = (x.astype(np.float32) @ w.astype(np.float32)).astype(dtype)
        expected = (z + (h + bias)).astype(np.float32)
    np.testing.assert_array_equal(kernel(source)(x, w, bias, z).astype(np.float32), expected)


def test_siblings_with_outputs_of_their_own_share_one_loop_and_one_load():
    source = program("matmul(x, w, c=y)", "matmul(x, v, c=z)").replace("out y:", "out z: f32[M, N], out y:")
    (x, w, v), (y, z) = inputs(), np.zeros((2, M, N), np.float32)
    fused = Rewritten(source, [FuseStages(), Simplify()], *narrowed((x, w, v)), y=y, z=z)
    fused.run("ref")
    np.testing.assert_array_equal([y, z], [x @ w, x @ v])
    (loop,) = ops_in(fused.module, scf.ForOp)
    assert len(ops_in(loop, tile.LoadOp)) == 3


@pytest.mark.parametrize(("groups", "loops"), [("5", 1), ("4", 2), ("0, 5, 2", 2)])
def test_siblings_that_count_through_the_same_groups_share_one_loop(groups, loops):
    def product(name, weights, groups):
        step = f"acc += x[m, 16 * i : 16 * (i + 1)] @ {weights}[16 * i : 16 * (i + 1), n]"
        body = f"acc = zeros([m, n], f32)\nfor i in range({groups}):\n    {step}\n{name}[m, n] = acc"
        return f"temp {name}: f32[M, N]\n{EACH}\n{textwrap.indent(body, '    ')}"

    source = program(
        product("h", "w", 5), product("g", "v", groups), f"{EACH}\n    y[m, n] = h[m, n] * g[m, n]"
    )
    (x, w, v), y = inputs(), np.zeros((M, N), np.float32)
    fused = Rewritten(source, [FuseStages()], *narrowed((x, w, v)), y=y)
    fused.run("ref")
    taken = np.isin(np.arange(K) // 16, range(*map(int, groups.split(","))))
    np.testing.assert_array_equal(y, (x @ w) * (x * taken @ v))
    assert len(ops_in(fused.module, scf.ForOp)) == loops


def test_a_product_takes_the_sizes_of_its_sibling():
    sized = "grid m in tiles(M, size=128), n in tiles(N, size=128):\n    g[m, n] = x[m, :] @ v[:, n]"
    source = program(
        "temp g: f32[M, N]", sized, "h = matmul(x, w)", f"{EACH}\n    y[m, n] = g[m, n] * h[m, n]"
    )
    assert reasons(source, M=4096, N=4096, K=64) == [""]


def test_a_norm_keeps_its_own_steps_from_the_product_before_it():
    """As an epilogue, the squares would be a second temp."""
    squares = f"h = matmul(x, w)\ntemp s: f32[M, N]\n{EACH}\n    s[m, n] = h[m, n] * h[m, n]"
    source = program(
        squares, "grid m in tiles(M):\n    y[m, :] = h[m, :] / sum(s[m, :], axis=1, keepdims=True)"
    )
    module = Rewritten(source, [FuseStages()], M=4096, N=4096, K=4096).module
    assert len(tile.stages_in(module)) == 2 and len(ops_in(module, tile.TempOp)) == 1


LARGE = {"M": 4096, "N": 4096, "K": 4096}
REFUSED = {
    "a wide reduction": (FUSED["a narrow reduction"][0], LARGE, "whole rows are needed"),
    "few rows": (FUSED["a narrow reduction"][0], {"M": 256, "N": 256, "K": 4096}, "too few blocks"),
    "small groups": (FUSED["a reduction by groups"][0], LARGE, "do not suit the tensor cores"),
    "a prologue for many rows": (FUSED["a prologue"][0], LARGE, "each element of `u` 25 times or more"),
    "a dear prologue": (
        program(f"{WEIGHTS}\n    u[k, n] = sin(w[k, n])", "matmul(x, u, c=y)"),
        {"M": 16},
        "keep the tensor cores waiting",
    ),
    "a norm before": (
        program(
            "temp u: bf16[M, K]\ngrid m in tiles(M):\n    u[m, :] = x[m, :] / sum(x[m, :], axis=1)[:, None]",
            "matmul(u, w, c=y)",
        ),
        LARGE,
        "repeat the reduction",
    ),
    "a product before": (
        program(
            "temp u: bf16[M, K]\ngrid m in tiles(M), k in tiles(K):\n    u[m, k] = x[m, :] @ x[k, :].T",
            "matmul(u, w, c=y)",
        ),
        LARGE,
        "repeat the product",
    ),
    "no common operand": (
        program("h = matmul(x, w)", "g = matmul(z, v)", f"{EACH}\n    y[m, n] = h[m, n] + g[m, n]").replace(
            "out y:", "z: bf16[M, K], out y:"
        ),
        LARGE,
        "share no operand",
    ),
    "an overwritten operand": (
        program("h = matmul(x, w)", "grid m in tiles(M), n in tiles(N):\n    x[m, n] = h[m, n]").replace(
            "f(x", "f(inout x"
        ),
        LARGE,
        "overwrites `x`",
    ),
    "an overwritten source": (
        program(
            f"{WEIGHTS}\n    u[k, n] = w[k, n] * 2", "grid:\n    w[0, 0] = 0", "matmul(x, u, c=y)"
        ).replace(" w: bf16", " inout w: bf16"),
        {"M": 16},
        "`w` is overwritten",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_gives_its_reason(case):
    source, sizes, reason = REFUSED[case]
    assert reason in reasons(source, **sizes)[-1]


@pytest.mark.parametrize(("stored", "source", "launches"), [("K, N", "N, K", 1), ("N, K", "K, N", 2)])
def test_a_transpose_stays_where_the_tensor_cores_need_it(stored, source, launches):
    own, other = stored.lower(), source.lower()
    operand = "u[k, n]" if stored == "K, N" else "u[n, k].T"
    text = f"""
    kernel f(x: i8[M, K], w: i8[{source}], out y: i32[M, N]):
        temp u: i8[{stored}]
        grid k in tiles(K), n in tiles(N):
            u[{own}] = w[{other}].T
        {EACH}
            acc = zeros([m, n], i32)
            for k in tiles(K):
                acc += x[m, k] @ {operand}
            y[m, n] = acc
    """
    assert len(reasons(textwrap.dedent(text), **LARGE)) == launches


def test_epilogues_that_load_leave_the_product_its_widest_tile(examples):
    built = tilec.load(examples / "fusion" / "layers.tile").linear.compile(target="sm_90a", **LARGE)
    assert "m64n256k16" in built.ptx and built.launches[0].spill_bytes == 0


EXAMPLES = {
    "turned_sum": [(24, 72), (72,), (72, 24)],
    "add_norm_quantise": [(5, 300), (5, 300), (300,)],
    "linear": [(M, K), (K, N), (N,), (M, N)],
    "gated": [(M, K), (K, N), (K, N)],
    "dequantised_linear": [(16, K), (K, 48), (48,)],
    "attention": [(1, 270, 32)] * 3,
}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("on", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_each_example_is_one_launch_with_the_unfused_answer(name, on, examples):
    kernel = tilec.load(examples / "fusion" / ("attention.tile" if name == "attention" else "layers.tile"))[
        name
    ]
    rng = np.random.default_rng(0)  # small integers, so that attention's scores need no rounding
    types = [bf16.numpy, np.int8, np.float32] if name == "dequantised_linear" else [bf16.numpy] * 4
    arrays = [rng.integers(-2, 4, shape).astype(type) for shape, type in zip(EXAMPLES[name], types)]
    # The GPU's division is not `ref`'s to the last bit, which decides how a tie is quantised.
    unfused = tilec.Pipeline.default().without("fuse-stages")
    apart = kernel.using(backend="gpu", pipeline=unfused) if on == "gpu" else kernel
    got, expected = kernel.using(backend=on)(*arrays), apart(*arrays)
    for ours, right in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, expected))):
        assert (comparison := compare(ours, right, bf16)), str(comparison)
    assert len(kernel.using(backend=on).compile(*arrays).launches) == 1
