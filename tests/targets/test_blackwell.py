"""sm_100a on the simulator, which is the only place where it runs. Small integers are exact."""

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import tilec
from tests.narrow.formats import E2M1, E4M3, E5M2, E8M0, pack
from tests.passes.rewritten import surrounded
from tests.passes.test_products import BANDED, PRODUCT, exact, integers
from tilec.cli.run import run_command


def run(source, *arguments, instruction="tcgen05.mma", without=None, **keywords):
    pipeline = without and tilec.Pipeline.default("sm_100a").without(without)
    kernel = tilec.loads(source).f.using(backend="sim", target="sm_100a", pipeline=pipeline)
    assert instruction in kernel.compile(*arguments, **keywords).ptx
    return kernel(*arguments, **keywords)


@pytest.mark.parametrize(
    "arguments",
    [
        "matmul.tile -D M=300 -D N=264 -D K=200",
        "attention.tile -D causal=True",
        "attention_backward.tile -k attention_backward -D D=64",
        "grouped_matmul.tile",
        "conv2d.tile -k conv2d",
        *(f"narrow/nvfp4.tile -k nvfp4_{x}" for x in ("gemv", "matmul", "dual_matmul", "grouped_matmul")),
    ],
)
@pytest.mark.filterwarnings("error::tilec.TileWarning")
def test_examples_agree_with_ref(examples, arguments):
    file, *options = arguments.split()
    options += ["--on", "sim", "--target", "sm_100a", "--check"]
    result = CliRunner().invoke(run_command, [str(examples / file), *options], catch_exceptions=False)
    assert result.output.endswith("check passed\n")


@pytest.mark.parametrize(
    ("dtype", "order"), [(np.float16, "CC"), (np.float16, "FF"), (np.int8, "CF"), (E4M3, "FC")]
)
def test_types_and_storage_orders(dtype, order):
    a, b = (np.asarray(integers(*s, dtype=dtype), order=o) for s, o in zip([(144, 144), (144, 48)], order))
    np.testing.assert_array_equal(run(PRODUCT, a, b), exact(a) @ exact(b))


def test_a_sum_that_may_not_run_keeps_its_start_and_sees_nothing_past_its_range():
    source = """
kernel f(a: bf16[B, 256, K], b: bf16[K, 32], stops: i32[B], out c: f32[B, 256, 32]):
    grid i in range(B):
        acc = full([256, 32], 7, f32)
        for k in tiles(stops[i]):
            acc += a[i, :, k] @ b[k, :]
        c[i, :, :] = acc
"""
    a, b, stops = integers(3, 256, 200), integers(200, 32), np.array([0, 70, 200], np.int32)
    a[0], a[1, :, 70:] = np.nan, np.nan
    expected = [7 + exact(a[i, :, :stop]) @ exact(b[:stop]) for i, stop in enumerate(stops)]
    np.testing.assert_array_equal(run(source, a, b, stops), expected)


@pytest.mark.parametrize("without", [None, "pipeline-loops"])
def test_a_chain_with_and_without_roles(without):
    q, k = integers(300, 32), integers(301, 32)[1:]
    scores = np.triu(np.tril(exact(q) @ exact(k).T), -229)
    o, totals = run(BANDED, q, k, without=without)
    np.testing.assert_array_equal(o, scores @ exact(k))
    np.testing.assert_array_equal(totals, scores.sum(axis=1) + 3)


SCALED = """
kernel f[T = u8, U = u8, S = f8e4m3, block = 16, pairs = True](
    a: T[M, K], sa: S[M, J], b: U[N, K], sb: S[N, J], out c: f32[M, N]
):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        count = 128 // block * (2 if pairs else 1)
        for j in range(cdiv(K, 128)):
            x, y = a[m, 128 * j : 128 * (j + 1)], b[n, 128 * j : 128 * (j + 1)]
            x, y = (x.bitcast(f4e2m1), y.bitcast(f4e2m1)) if pairs else (x, y)
            at = count * j
            acc += scaled_dot(x, sa[m, at : at + count], y.T, sb[n, at : at + count].T)
        c[m, n] = acc
"""


@pytest.mark.parametrize(
    ("types", "scale_type", "choices", "kind"),
    [
        ((E2M1, E2M1), E4M3, ([0, 0.5, 1, 3], [0.5, 2]), "mxf4nvf4"),
        ((E2M1, E2M1), E4M3, ([-1.5, -0.0, 1], [0.5, 2]), "mxf4nvf4"),
        ((E2M1, E2M1), E4M3, ([-1.5, 1], [-0.5, 2]), "mxf4nvf4"),
        ((E2M1, E2M1), E8M0, ([0.5, 1, 4], [0.25, 2]), "mxf4."),
        ((E4M3, E5M2), E8M0, ([0.5, 1, 4], [0.25, 2]), "mxf8f6f4"),
    ],
)
def test_blocks_are_scaled_natively(types, scale_type, choices, kind):
    rng, block, depth = np.random.default_rng(0), 16 if scale_type is E4M3 else 32, 320
    arguments, values = [], []
    for rows, dtype, scales in zip((150, 140), types, choices):
        x, s = (
            integers(rows, depth, dtype=dtype),
            rng.choice(scales, (rows, depth // block)).astype(scale_type),
        )
        arguments += [pack(x) if dtype is E2M1 else x, s]
        values.append(exact(x) * exact(s).repeat(block, 1))
    got = run(SCALED, *arguments, block=block, pairs=types[0] is E2M1, instruction=f"kind::{kind}")
    np.testing.assert_array_equal(got, values[0] @ values[1].T)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "index", "kind"),
    [
        (16, 512, 16, ":", "mxf8f6f4"),
        (16, 512, 16, "arange(K)", "f16"),
        (256, 256, 16, ":", "mxf8f6f4"),
        (256, 128, 256, ":", "mxf8f6f4"),
    ],
    ids=["deep", "deep and gathered", "tall", "square"],
)
def test_a_product_that_is_too_large_to_hold_keeps_its_scales(rows, depth, columns, index, kind):
    source = f"""
kernel f[M = 1, K = 1, N = 1](
    a: f8e4m3[M, K], sa: f8e8m0[M, K // 32], b: f8e4m3[N, K], sb: f8e8m0[N, K // 32], out c: f32[M, N]
):
    grid:
        c[:, :] = scaled_dot(a[:, {index}], sa[:, :], b[:, :].T, sb[:, :].T)
"""
    rng = np.random.default_rng(0)
    a, b = (integers(count, depth, dtype=E4M3) for count in (rows, columns))
    sa, sb = (rng.choice([0.5, 1, 4], (count, depth // 32)).astype(E8M0) for count in (rows, columns))
    x, y = (exact(values) * exact(scales).repeat(32, 1) for values, scales in ((a, sa), (b, sb)))
    got = run(source, a, sa, b, sb, M=rows, K=depth, N=columns, instruction=f"kind::{kind}")
    np.testing.assert_array_equal(got, x @ y.T)


def test_sums_that_overflow_tensor_memory_are_listed():
    source = """
kernel f(a: u8[M, 128], sa: f8e4m3[M, 16], out c: f32[M, M]):
    grid m in tiles(M, size=256), n in tiles(M, size=256):
        c[m, n] = scaled_dot(a[m, :].bitcast(f4e2m1), sa[m, :], a[n, :].bitcast(f4e2m1).T, sa[n, :].T)
"""
    with pytest.raises(tilec.CompileError, match=r"(?s)bytes of tensor memory.*f32\[256, 256\]"):
        tilec.loads(source).f.compile(target="sm_100a")


def test_explain_tells_the_roles_and_the_two_memories_apart(examples):
    a = surrounded(np.zeros((1024, 1024), ml_dtypes.bfloat16))
    (launch,) = tilec.load(examples / "matmul.tile").matmul.explain(a, a, target="sm_100a").launches
    assert [role.name for role in launch.roles] == ["producer", "issuer", "consumer"]
    assert [x.name for x in launch.buffers if x.kind == "tensor memory"] == ["sums"]
    assert launch.products[0].instruction.startswith("tcgen05.mma")
