"""Fused stages give the answers of separate ones, and stages that must stay apart do."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.passes.rewritten import Rewritten, reasons, surrounded
from tilec.dialects import tile
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.fuse_stages import UNFUSED, FuseStages

M, N = 19, 37
SQUARE = "grid m in tiles(M), n in tiles(N):\n        t[m, n] = x[m, n] * x[m, n]"
EACH = "grid m in tiles(M), n in tiles(N):\n        "
COPY = f"{EACH}y[m, n] = t[m, n]"


def program(*stages):
    head = "kernel f(x: f32[M, N], out y: f32[M, N]):\n    temp t: f32[M, N]\n"
    return head + "".join(f"    {stage}\n" for stage in stages)


def data(*shape):
    """Small integers, so that every sum and product is exact."""
    return surrounded(np.random.default_rng(shape).integers(1, 9, shape).astype(np.float32))


def run(source, backend, *inputs, shape=(M, N), **outputs):
    """The kernel's `y`, which starts as -1, and the fused IR. On `ref` it is the fused IR that runs."""
    y = surrounded(np.full(shape, -1, np.float32))
    fused = Rewritten(source, [FuseStages()], *inputs, y=y, **outputs)
    fused.run(backend)
    assert np.isnan(y.base).sum() == y.base.size - y.size
    return y, fused


ROW, COLUMN = np.indices((M, N))
FUSED = {
    "chain": (
        [SQUARE, "temp u: f32[M, N]", f"{EACH}u[m, n] = t[m, n] + 1", f"{EACH}y[m, n] = u[m, n] * t[m, n]"],
        lambda x: (x * x + 1) * x * x,
    ),
    "grid axes swapped": (
        [SQUARE, "grid n in tiles(N), m in tiles(M):\n        y[m, n] = t[m, n] + m.index[:, None]"],
        lambda x: x * x + ROW,
    ),
    "through a transpose": (
        ["temp u: f32[N, M]", f"{EACH}u[n, m] = x[m, n].T * 2", f"{EACH}y[m, n] = u[n, m].T + x[m, n]"],
        lambda x: 3 * x,
    ),
    "scalar axes": (
        [
            "grid i in range(M), n in tiles(N):\n        t[i, n] = x[i, n] * 2",
            "grid n in tiles(N), j in range(M):\n        y[j, n] = t[j, n] + j",
        ],
        lambda x: 2 * x + ROW,
    ),
    "scalar axis into ranges": (
        ["grid i in range(M):\n        t[i, :] = x[i, :] * 2", f"{EACH}y[m, n] = t[m, n] + m.index[:, None]"],
        lambda x: 2 * x + ROW,
    ),
    "consumer with a size": (
        [
            SQUARE,
            "grid m in tiles(M, size=3), n in tiles(N, size=5):\n"
            "        y[m, n] = t[m, n] + n.index[None, :]",
        ],
        lambda x: x * x + COLUMN,
    ),
    "consumer with a whole axis": (
        [SQUARE, "grid m in tiles(M):\n        y[m, :] = t[m, :] * x[m, :] + arange(N)[None, :]"],
        lambda x: x**3 + COLUMN,
    ),
    "producer with a whole axis": (
        ["grid m in tiles(M):\n        t[m, :] = x[m, :] - max(x[m, :], axis=1, keepdims=True)", COPY],
        lambda x: x - x.max(axis=1, keepdims=True),
    ),
    "two producers": (
        [SQUARE, "temp u: f32[M, N]", f"{EACH}u[m, n] = x[m, n] + 1", f"{EACH}y[m, n] = t[m, n] - u[m, n]"],
        lambda x: x * x - x - 1,
    ),
    "masked load": (
        [SQUARE, f"{EACH}y[m, n] = load(t[m, n], fill=7, where=x[m, n] > 4)"],
        lambda x: np.where(x > 4, x * x, 7),
    ),
    "scalar between": (
        [SQUARE, "s = M * 2 + N", f"{EACH}y[m, n] = t[m, n] + s"],
        lambda x: x * x + 2 * M + N,
    ),
    "masked store over a fill": (
        [f"{EACH}t[m, n] = 0", f"{EACH}store(t[m, n], x[m, n], where=x[m, n] > 4)", COPY],
        lambda x: np.where(x > 4, x, 0),
    ),
    "stored twice": ([f"{SQUARE}\n        t[m, n] = x[m, n]", COPY], lambda x: x),
    "consumer that sees its ranges": (
        [SQUARE, "grid m in tiles(M, size=4), n in tiles(N):\n        y[m, n] = t[m, n] + m.number"],
        lambda x: x * x + ROW // 4,
    ),
    "into a reduction": (
        [SQUARE, "grid m in tiles(M):\n        y[m, :] = t[m, :] - max(t[m, :], axis=1, keepdims=True)"],
        lambda x: x * x - (x * x).max(axis=1, keepdims=True),
    ),
    "out of a reduction, by a broadcast": (
        [
            "temp r: f32[M]",
            "grid i in range(M):\n        r[i] = max(x[i, :])",
            f"{EACH}y[m, n] = x[m, n] - r[m, None]",
        ],
        lambda x: x - x.max(axis=1, keepdims=True),
    ),
    "a cheap vector, broadcast": (
        [
            "temp r: f32[N]",
            "grid n in tiles(N):\n        r[n] = x[0, n] * 2",
            f"{EACH}y[m, n] = x[m, n] + r[None, n]",
        ],
        lambda x: x + 2 * x[0],
    ),
    "into a reduction that loops": (
        [
            SQUARE,
            "grid m in tiles(M):\n        s = zeros([m], f32)\n"
            "        for n in tiles(N, size=8):\n            s += sum(t[m, n], axis=1)\n"
            "        for n in tiles(N):\n            y[m, n] = t[m, n] - s[:, None]",
        ],
        lambda x: x * x - (x * x).sum(axis=1, keepdims=True),
    ),
    "a producer that loops over an axis": (
        ["grid m in tiles(M):\n        for j in range(N):\n            t[m, j] = x[m, j] + j", COPY],
        lambda x: x + COLUMN,
    ),
    "a sum into a filled temp": (
        [f"{EACH}t[m, n] = 1", f"{EACH}for j in range(3):\n            t[m, n] += x[m, n] * j", COPY],
        lambda x: 3 * x + 1,
    ),
    "in place": (
        [f"{EACH}y[m, n] = y[m, n] - x[m, n]", f"{EACH}t[m, n] = y[m, n] * 2", f"{EACH}y[m, n] += t[m, n]"],
        lambda x: -3 * (x + 1),
    ),
    "rounding": (
        ["temp u: bf16[M, N]", f"{EACH}u[m, n] = x[m, n] * 257", f"{EACH}y[m, n] = u[m, n] + 1"],
        lambda x: (x * 257).astype(ml_dtypes.bfloat16).astype(np.float32) + 1,
    ),
}


@pytest.mark.parametrize("case", FUSED)
def test_matching_stages_become_one_without_temps(case, backend):
    stages, expected = FUSED[case]
    x = data(M, N)
    y, fused = run(program(*stages), backend, x)
    np.testing.assert_array_equal(y, expected(x))
    assert len(tile.stages_in(fused.module)) == 1
    assert not ops_in(fused.module, tile.TempOp)


ZERO = f"{EACH}t[m, n] = 0"
REFUSED = {
    "neighbour": ([SQUARE, f"{EACH}y[m, n] = t[m, n] + t[m, n + 1]"], "another iteration's tile"),
    "first row": ([SQUARE, f"{EACH}y[m, n] = t[m, n] + t[0, n][None, :]"], "another iteration's tile"),
    "masked": ([f"{EACH}store(t[m, n], x[m, n], where=x[m, n] > 0)", COPY], "masked"),
    "in a loop": (
        [ZERO, f"{EACH}for i in range(N - 99):\n            t[m, n] = i", COPY],
        "branch or a loop",
    ),
    "atomic": ([ZERO, f"{EACH}atomic_add(t[m, n], x[m, n])", COPY], "atomically"),
    "partial": ([ZERO, SQUARE.replace("tiles(N)", "tiles(N - 1)"), COPY], "different parts"),
    "beyond the tensor": (
        [
            "temp u: f32[M, N - 1]",
            f"{EACH}u[m, n] = x[m, n]",
            f"{EACH}y[m, n] = u[m, n]",
        ],
        "may leave `u`",
    ),
    "overwrites an input": (
        [f"{EACH}y[m, n] = x[m, n]", f"{EACH}t[m, n] = y[m, n + 1]", COPY],
        "overwrites `y`",
    ),
    "stage between": (
        [
            SQUARE,
            "temp u: f32[M, N]",
            f"{EACH}u[m, n] = t[m + 1, n] + t[m - 1, n]",
            f"{EACH}y[m, n] = t[m, n] + u[m, n + 1] + u[m, n]",
        ],
        "must run between",
    ),
    "branch": ([SQUARE, f"if N > 1:\n        {EACH}    y[m, n] = t[m, n]"], "different branches"),
    "a loop that sees its ranges": (
        [
            "grid m in tiles(M):\n        t[m, :] = cumsum(x[m, :], axis=1)",
            "grid m in tiles(M):\n        for n in tiles(N, size=8):\n"
            "            y[m, n] = t[m, n] - max(t[m, n], axis=1, keepdims=True)",
        ],
        "depend on them",
    ),
    "both print": (
        ["grid:\n        t[:, :] = cumsum(x[:, :], axis=1)\n        print(1)", f"{COPY}\n        print(2)"],
        "lines would mix",
    ),
    "both see their ranges": (
        [
            "grid m in tiles(M, size=3), n in tiles(N):\n        t[m, n] = x[m, n] + m.start",
            "grid m in tiles(M, size=4), n in tiles(N):\n        y[m, n] = t[m, n] + m.number",
        ],
        "depend on them",
    ),
    "rows after columns": (
        [
            "temp u: f32[4 * M, N]",
            "grid n in tiles(N):\n        u[:, n] = cumsum(x[: 4 * M, n], axis=0)",
            "grid m in tiles(4 * M):\n        y[m, :] = cumsum(u[m, :], axis=1)",
        ],
        "along different axes",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_keeps_the_answer_and_gives_its_reason(case):
    stages, reason = REFUSED[case]
    x, expected = data(M, N), np.full((M, N), -1, np.float32)
    tilec.loads(program(*stages)).f(x, y=expected)
    y, fused = run(program(*stages), "ref", x)
    np.testing.assert_array_equal(y, expected)
    assert reason in tile.stages_in(fused.module)[-1].attributes[UNFUSED].data


RESTYLED = {  # with the number of stages that are left
    "a store on one side of a branch": ([ZERO, f"{EACH}if N > 100:\n            t[m, n] = x[m, n]", COPY], 1),
    "stores on both sides": (
        [f"{EACH}if N > 100:\n            t[m, n] = 1\n        else:\n            t[m, n] = x[m, n]", COPY],
        1,
    ),
    "the second side reads what the first would store": (
        [
            SQUARE,
            f"{EACH}if N > 100:\n            t[m, n] = 1\n        else:\n            t[m, n] += 1",
            COPY,
        ],
        1,
    ),
    "a filled temp that only an atomic reads": (
        ["temp u: f32[M, N] = 5", f"{EACH}y[m, n] = atomic_add(u[m, n], x[m, n])"],
        1,
    ),
    "a loop whose trips add into the same elements": (
        [
            "grid m in tiles(M):\n        t[m, :] = cumsum(x[m, :], axis=1)",
            "grid m in tiles(M):\n        for n in tiles(N, size=8):\n"
            "            lane = n.index % 8\n            y[m, lane] += t[m, n]",
        ],
        2,
    ),
    "a loop that adds whole rows at several offsets": (
        [
            SQUARE,
            "grid m in tiles(M):\n        for j in range(3):\n            y[m, j : j + N] += t[m, :]",
        ],
        1,
    ),
}


@pytest.mark.parametrize("case", RESTYLED)
def test_a_stage_keeps_its_effects_in_another_style(case):
    stages, left = RESTYLED[case]
    x, expected = data(M, N), np.full((M, N), -1, np.float32)
    tilec.loads(program(*stages)).f(x, y=expected)
    fused = Rewritten(program(*stages), [FuseStages()], x, y=(y := np.full((M, N), -1, np.float32)))
    fused.run("ref", tile_size=lambda *_: 8)
    np.testing.assert_array_equal(y, expected)
    assert len(tile.stages_in(fused.module)) == left


def test_a_reason_tells_tensors_of_one_name_apart():
    shift = f"kernel shift(x: f32[M, N], out y: f32[M, N]):\n    {EACH}y[m, n] = x[m, n] + x[m, n + 1]\n"
    source = shift + program("shift(shift(x), y=y)")
    assert "`y` (line 6, column 11)" in reasons(source, M=M, N=N)[-1]


def test_a_transposed_reader_of_a_square_tile_stays_apart(backend):
    source = program(SQUARE, f"{EACH}y[m, n] = t[m, n] + t[n, m].T").replace("M", "N")
    x = data(N, N)
    y, fused = run(source, backend, x, shape=(N, N))
    np.testing.assert_array_equal(y, x * x + (x * x).T)
    assert len(tile.stages_in(fused.module)) == 2


def test_a_temp_with_another_reader_keeps_its_store(backend):
    stages = [
        SQUARE,
        "temp u: f32[M, N]",
        f"{EACH}u[m, n] = t[m, n] + 1",
        f"{EACH}y[m, n] = t[m + 1, n] + t[m + 1, n + N] + u[m, n]",
    ]
    x = data(M, N)
    y, fused = run(program(*stages), backend, x)
    np.testing.assert_array_equal(y, np.pad((x * x)[1:], [(0, 1), (0, 0)]) + x * x + 1)
    assert len(tile.stages_in(fused.module)) == 2


def test_an_out_keeps_its_store(backend):
    source = f"kernel f(x: f32[M, N], out t: f32[M, N], out y: f32[M, N]):\n    {SQUARE}\n    {COPY} + 1\n"
    x, t = data(M, N), data(M, N)
    y, fused = run(source, backend, x, t=t)
    np.testing.assert_array_equal(t, x * x)
    np.testing.assert_array_equal(y, x * x + 1)
    assert len(tile.stages_in(fused.module)) == 1


LAYER = """
kernel f(a: bf16[B, M, K], w: bf16[K, N], bias: f32[N], skip: f32[B, M, N], out y: f32[B, M, N]):
    temp h: bf16[B, M, N]
    grid b in range(B), m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        for k in tiles(K):
            acc += a[b, m, k] @ w[k, n]
        h[b, m, n] = acc
    temp g: f32[B, M, N]
    grid b in range(B), m in tiles(M):
        g[b, m, :] = maximum(h[b, m, :] - 50 * bias[None, :], 1000)
    grid m in tiles(M), b in range(B), n in tiles(N, size=1024):
        y[b, m, n] = g[b, m, n] + skip[b, m, n]
"""


def test_a_batched_product_takes_a_chain_of_epilogues(backend):
    a, w, bias, skip = data(2, M, 72), data(72, N), data(N), data(2, M, N)
    narrow = [surrounded(x.astype(ml_dtypes.bfloat16)) for x in (a, w)]
    y, fused = run(LAYER, backend, *narrow, bias, skip, shape=(2, M, N))
    h = (a @ w).astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(y, np.maximum(h - 50 * bias, 1000) + skip)
    assert len(tile.stages_in(fused.module)) == 1


def test_dense_is_one_launch_and_two_without_the_pass(examples):
    dense = tilec.load(examples / "dense.tile").dense
    assert len(dense.compile().launches) == 1
    assert len(dense.compile(pipeline=tilec.Pipeline.default().without("fuse-stages")).launches) == 2


CENTRED = """
kernel f(x: f32[N], out y: f32[N]):
    temp total: f32[]
    grid:
        total[()] = mean(x[:])
    grid n in tiles(N):
        y[n] = x[n] - total[()]
"""
VARIANCE = """
kernel f(x: f32[M, N], out y: f32[N]):
    temp centre: f32[N]
    grid n in tiles(N):
        centre[n] = mean(x[:, n], axis=0)
    grid n in tiles(N):
        total = zeros([n], f32)
        for m in tiles(M):
            total += sum((x[m, n] - centre[None, n]) ** 2, axis=0)
        y[n] = total / M
"""
TURNED = """
kernel f(x: f32[M, N], out y: f32[N, M]):
    temp t: f32[M, N]
    grid m in tiles(M):
        t[m, :] = x[m, :] / sum(x[m, :], axis=1, keepdims=True)
    grid m in tiles(M), n in tiles(N):
        y[n, m] = t[m, n].T
"""
IN_PLACE = """
kernel f(inout x: f32[M, N], out y: f32[M, N]):
    grid m in tiles(M), n in tiles(N):
        x[m, n] += 1
    grid m in tiles(M):
        y[m, :] = x[m, :] / sum(x[m, :], axis=1, keepdims=True)
"""


@pytest.mark.parametrize(
    ("source", "small", "large", "reason"),
    [
        (CENTRED, {"N": 1000}, {"N": 1 << 24}, "too few blocks"),
        (VARIANCE, {"M": 64, "N": 256}, {"M": 65536, "N": 256}, "too few blocks"),
        (TURNED, {"M": 4096, "N": 256}, {"M": 65536, "N": 4096}, "store them as columns"),
        (IN_PLACE, {"M": 4096, "N": 4096}, {"M": 4096, "N": 1 << 20}, "the input is overwritten"),
    ],
)
def test_what_pays_at_one_size_is_refused_at_another(source, small, large, reason):
    assert reasons(source, **small) == [""]
    assert reason in reasons(source, **large)[1]


def test_an_f32_temp_is_not_merged_into_an_fma(backend):
    """(1 + 2⁻¹²)² rounds to 1 + 2⁻¹¹, and an FMA would keep the 2⁻²⁴."""
    source = program(SQUARE, f"{EACH}y[m, n] = t[m, n] - (1 + 2.0**-11)")
    y, fused = run(source, backend, np.full((M, N), 1 + 2**-12, np.float32))
    assert (y == 0).all()
    assert "mul" not in [op.kind.data for op in ops_in(fused.module, tile.MapOp)]


def test_sixty_stages_become_one():
    steps = [f"temp t{i + 1}: f32[M, N]\n    {EACH}t{i + 1}[m, n] = t{i or ''}[m, n] + 1" for i in range(58)]
    x = data(M, N)
    y, fused = run(program(SQUARE, *steps, f"{EACH}y[m, n] = t58[m, n]"), "ref", x)
    np.testing.assert_array_equal(y, x * x + 58)
    assert len(tile.stages_in(fused.module)) == 1
