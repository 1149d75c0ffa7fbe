"""Slices and offsets of a packed temp, and norms before a product of one row."""

import textwrap
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.passes.rewritten import Rewritten, reasons, surrounded
from tilec.dialects import tile
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.fuse_stages import FuseStages

EACH = "grid m in tiles(M), n in tiles(N):\n    "
WIDE = "temp t: f32[M, 2 * N]\ngrid m in tiles(M), n in tiles(2 * N):\n    "
SQUARES = f"{WIDE}t[m, n] = w[m, n] * w[m, n] + 1"
PRODUCT = f"""{WIDE}acc = zeros([m, n], f32)
    for k in tiles(K):
        acc += x[m, k] @ w[k, n]
    t[m, n] = acc + 1"""
HALVES = f"{EACH}y[m, n] = t[m, n] * t[m, n + N]"
HEADS = "grid h in range(2), m in tiles(M), n in tiles(N):\n    "
ROWS = "temp u: bf16[M, K]\ngrid m in tiles(M):\n    "
CENTRED = f"{ROWS}u[m, :] = (x[m, :] - max(x[m, :], axis=1, keepdims=True)) * w[:, 0][None, :]"
TIMES_W = f"""{EACH}acc = zeros([m, n], f32)
    for k in tiles(K):
        acc += u[m, k] @ w[k, n]
    y[m, n] = acc"""


def program(*stages):
    head = "kernel f(x: bf16[M, K], w: bf16[K, 2 * N], out y: f32[M, N]):\n"
    return head + textwrap.indent("\n".join(stages), "    ") + "\n"


FUSED = {
    "halves": program(SQUARES, HALVES),
    "halves of a product": program(PRODUCT, HALVES),
    "in a loop of launches": program(
        "for _ in range(N // 32):", textwrap.indent(f"{PRODUCT}\n{HALVES}", "    ")
    ),
    "rows outside the temp": program(PRODUCT, f"{EACH}y[m, n] = t[m - 1, n] + load(t[m + 2, n + N], fill=7)"),
    "columns outside the temp": program(SQUARES, f"{EACH}y[m, n] = t[m, n - 3] * t[m, n + N + 5]"),
    "an offset from data": program(SQUARES, f"{EACH}y[m, n] = t[m + x[0, 0].to(i64) - 5, n]"),
    "heads of a product": program(
        PRODUCT,
        "grid m in tiles(M), h in range(N // 64):\n"
        "    low, high = t[m, h * 128 : h * 128 + 64], t[m, h * 128 + arange(64) + 64]\n"
        "    y[m, h * 64 : h * 64 + 64] = low - max(high, axis=1, keepdims=True)",
    ),
    "rows of a reduction": program(
        "temp t: f32[M, N]\ngrid i in range(M):\n    t[i, :] = w[i, :N] - sum(w[i, :N])",
        "grid m in tiles(M):\n    y[m, :] = t[m + 1, :]",
    ),
    "half as an operand": program(
        "temp u: bf16[M, 2 * K]\ngrid m in tiles(M), k in tiles(2 * K):\n    u[m, k] = x[m, k - K] + 1",
        TIMES_W.replace("u[m, k]", "u[m, k + K]"),
    ),
    "stored and loaded by heads": program(
        f"temp t: f32[2 * M, N]\n{HEADS}t[m + h * M, n] = w[m, n + h * N]",
        f"{HEADS}store(y[m, n], t[m + h * M, n], where=n.index[None, :] % 2 == h)",
    ),
    "stored and loaded by halves": program(
        f"temp t: f32[M, 2 * N]\n{EACH}t[m, n] = x[m, :] @ w[:, n]\n{EACH}t[m, n + N] = w[m, n] * 2", HALVES
    ),
    "a norm": program(CENTRED, TIMES_W),
    "a norm by rows, with a loop": program(
        "temp u: bf16[M, K]\ngrid i in range(M):\n    total = 0.0\n    for k in tiles(K):\n"
        "        total += sum(x[i, k].to(f32))\n    for k in tiles(K):\n"
        "        u[i, k] = x[i, k] + total % 3 + k.index % 2",
        TIMES_W,
    ),
    "a norm before halves": program(CENTRED, PRODUCT.replace("x[", "u["), HALVES),
}


def check(source, backend, M=7, N=64, K=72):
    """Small integers, so that every sum and product is exact."""
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 5, shape).astype(ml_dtypes.bfloat16) for shape in ((M, K), (K, 2 * N)))
    y = surrounded(np.zeros((M, N), np.float32))
    fused = Rewritten(source, [FuseStages()], surrounded(x), surrounded(w), y=y)
    fused.run(backend)
    np.testing.assert_array_equal(y, tilec.loads(source).f(x, w))
    assert len(tile.stages_in(fused.module)) == 1 and not ops_in(fused.module, tile.TempOp)


@pytest.mark.parametrize("case", FUSED)
@pytest.mark.parametrize("on", ["ref", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_stages_become_one_without_temps(case, on):
    check(FUSED[case], on, M=1 if case.startswith("a norm") else 7)


@pytest.mark.parametrize("on", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_norm_of_a_long_row_before_halves(on):
    check(FUSED["a norm before halves"], on, M=1, K=600)


@pytest.mark.parametrize("on", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_norm_by_rows_of_one_constant_row(on):
    check(FUSED["a norm by rows, with a loop"].replace("M", "1"), on, M=1)


LARGE = {"M": 4096, "N": 4096, "K": 4096}
REFUSED = {
    "a stencil": (program(SQUARES, HALVES + " * t[m, n + 1]"), {}, "another iteration's tile"),
    "a part that was never stored": (
        program(SQUARES.replace("tiles(2 * N)", "tiles(N + 1)").replace("2 * N]", "2 * N] = 0"), HALVES),
        {},
        "cover different parts",
    ),
    "a norm's halves": (
        program("temp t: f32[M, 2 * N]\ngrid m in tiles(M):\n    t[m, :] = softmax(w[m, :])", HALVES),
        {},
        "their answers depend on them",
    ),
    "unaligned halves": (FUSED["halves of a product"], {"N": 4100}, "operands unaligned"),
    "a product row by row": (
        program(PRODUCT, "grid i in range(M), n in tiles(N):\n    y[i, n] = t[i, n] * t[i, n + N]"),
        {},
        "do not suit the tensor cores",
    ),
    "an overwritten source": (
        program(SQUARES, HALVES + "\n    w[m, n] = 0").replace(" w: ", " inout w: "),
        {},
        "`w` is overwritten",
    ),
    "a norm of several rows": (FUSED["a norm"], {"M": 2}, "for several rows"),
    "a norm of a long row": (FUSED["a norm"], {"M": 1, "K": 16384}, "over a long row"),
    "a norm before many columns": (FUSED["a norm"], {"M": 1, "N": 65536}, "in several waves"),
    "narrow heads of a large product": (FUSED["heads of a product"], {}, "do not suit the tensor cores"),
    "a norm of columns": (
        program("temp u: bf16[M, K]\ngrid k in tiles(K):\n    u[:, k] = softmax(x[:, k], axis=0)", TIMES_W),
        {"M": 1},
        "repeat the reduction",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_gives_its_reason(case):
    source, sizes, reason = REFUSED[case]
    assert reason in reasons(source, **LARGE | sizes)[-1]


def test_a_choice_for_the_stages_apart_still_applies():
    call = tilec.loads(FUSED["halves"]).f.using(target="sm_90a").classify((), {"M": 64, "N": 64, "K": 64})
    choices = tuple((i, ((f"@m{x}", 4), (f"@n{x}", 64), ("warps", 2))) for i, x in enumerate(("", "2")))
    built = call.instance.compiled(replace(call.variant, choices=choices), None)
    assert [launch.threads for launch in built.launches] == [64, 64]


def test_blocks_share_the_loop_of_a_folded_norm(examples):
    kernel = tilec.load(examples / "fusion" / "decoder.tile").normed_linear.using(target="sm_90a")
    ((_, choice),) = kernel.specialize((), {"M": 1, "K": 4096, "N": 4096})[1].picked
    assert dict(choice)["split_k"] > 1


def test_each_element_of_a_folded_norm_is_made_by_one_thread(examples):
    kernel = tilec.load(examples / "fusion" / "decoder.tile").normed_linear
    ptx = kernel.compile(target="sm_90a", M=1, K=2048, N=3072).ptx
    assert "st.shared.v4" in ptx and "st.shared.u16" not in ptx


def test_a_packed_weight_comes_by_tma(examples):
    kernel = tilec.load(examples / "fusion" / "decoder.tile").packed_gated
    built = kernel.compile(target="sm_90a", M=16, N=2048, K=512)
    assert len(built.launches) == 1 and "cp.async.cg" not in built.ptx
