"""Signatures, stages, calls between kernels, and the shape of the IR that the passes rely on."""

import subprocess
import sys

import numpy as np
import pytest

from tests.frontend.harness import build, run, same
from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dialects.syntax import place_of
from tilec.errors import ArgumentError, TileWarning
from tilec.frontend import load_file, load_source
from tilec.passes.tile.expand_functions import expand_functions

HEADER = '''
const GROUP = 2 * 64
fn relu(x): return maximum(x, 0)

kernel inner(x: f32[N]):
    tune DEPTH = 2 in (1, 2)

kernel k[T = bf16, D = GROUP // 2, act = relu, flag = False](
    x: T[B + 1, D], s: f32[cdiv(K, GROUP)], out y: wide(T)[n, D if flag else 1], n: i32 = 3
):
    """First line.

    Second line.
    """
    tune BM = 8 in (8, 16)
    example B = 2, K = 130, s = [1, 2.5]
    inner(s)
    grid m in tiles(n, size=BM):
        y[m, 0] = act(sum(x[:, 0]))
'''
ADD = """
kernel add[T = f32, W = 1](x: T[N, W], out y: T[N, W], amount: f32 = 1):
    grid n in tiles(N):
        y[n, :] = x[n, :] + amount
"""


def test_a_declaration_keeps_compile_time_parameters_as_symbols():
    declaration = load_source(HEADER).declarations["k"]
    assert declaration.doc == "First line.\n\nSecond line."
    assert declaration.constants == {"T": "bf16", "D": 64, "act": "relu", "flag": False}
    assert declaration.tunables == ("BM", "DEPTH")
    assert [
        (p.access, p.type_name, p.shape and tuple(map(str, p.shape))) for p in declaration.parameters
    ] == [
        ("in", "T", ("B + 1", "D")),
        ("in", "f32", ("cdiv(K, 128)",)),
        ("out", None, ("n", "None")),
        ("in", "i32", None),
    ]


def test_a_default_may_be_any_constant_expression():
    source = "fn half(x): return x // 2\nkernel k[D = half(10), E = D + 1, T = wide(i8), f = exp](): pass"
    assert load_source(source).declarations["k"].constants == {"D": 5, "E": 6, "T": "i32", "f": "exp"}


def test_a_signature_has_its_constants_fixed():
    module, signature = build(HEADER, T="i8", D=32, flag=True, BM=5, act="abs")
    x, _, y, n = signature.parameters
    assert (x.dtype, y.dtype, y.shape, n.default) == (dtypes.i8, dtypes.i32, (Size.of("n"), Size.of(32)), 3)
    assert signature.sizes == ("B", "K") and signature.extent_symbols == {"B"}
    assert signature.tunables == {"BM": (8, 16), "DEPTH": (1, 2)}
    assert signature.example == {"B": 2, "K": 130, "s": [1, 2.5]}
    assert tile.argument_names(module.body.block.first_op) == ["x", "s", "y", "n", "B", "K"]
    assert [op.axis.data.size for op in module.walk() if isinstance(op, tile.RangeOp)] == [5]


@pytest.mark.parametrize(
    ("constants", "words"),
    [
        ({"flga": True}, "did you mean `flag`"),
        ({"T": "float16"}, "write `f16`"),
        ({"T": 3}, "must be a type"),
        ({"D": "f32"}, "must be a number"),
        ({"D": 2**20000}, "128 bits"),
        ({"flag": 2}, "must be a truth value"),
        ({"act": "rlu"}, "did you mean `relu`"),
        ({"act": "inner"}, "must be a fn"),
        ({"BM": True}, "must be a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_constant_is_an_argument_error(constants, words):
    with pytest.raises(ArgumentError, match=words):
        build(HEADER, **constants)


def test_loading_does_not_import_xdsl(examples, child_environment):
    script = "import sys, tilec.frontend as f; f.load_file(sys.argv[1]); sys.exit('xdsl' in sys.modules)"
    assert (
        subprocess.run(
            [sys.executable, "-c", script, examples / "dense.tile"], env=child_environment
        ).returncode
        == 0
    )


def test_a_callee_reads_its_constants_and_sizes_off_the_arguments():
    source = (
        ADD
        + "kernel k(x: i32[2 * M, 3], out y: i32[2 * M, 3]):\n h = add(x, 10)\n add(add(h), y=y, amount=M)"
    )
    x = np.arange(18, dtype=np.int32).reshape(6, 3)
    same(run(source, x=x, M=3), x + 14)
    module, _ = build(source)
    assert [stage.label.data for stage in tile.stages_in(module)] == ["add"] * 3
    assert [op.axis.data.name for op in module.walk() if isinstance(op, tile.RangeOp)] == ["n", "n2", "n3"]


def test_a_callee_solves_linear_dimensions_and_fills_its_outputs():
    source = """
    kernel lengths(starts: i32[B + 1], out each: i32[B], out total: i32[] = 0):
        tune BLOCK = 2 in (2, 4)
        grid b in tiles(B, size=BLOCK):
            each[b] = starts[b + 1] - starts[b]
            atomic_add(total[()], sum(each[b]) + BLOCK * 100)

    kernel k(starts: i32[N], out y: i32[N - 1]):
        each, total = lengths(starts, BLOCK=8)
        grid:
            y[:] = each[:] + total[()]
    """
    same(run(source, starts=[0, 2, 7]), [809, 812])
    with pytest.raises(ArgumentError, match="B of lengths would be negative"):
        run(source, starts=[], y=[])


def test_sizes_that_may_differ_are_required_equal_before_anything_runs():
    source = (
        ADD + "kernel k(x: f32[M, 1], out y: f32[M, 1], out z: f32[K, 1]):\n    add(x, y=y)\n    add(x, y=z)"
    )
    names = [op.name for op in build(source)[0].walk()]
    assert names.index("tile.require") < names.index("tile.stage")
    same(run(source, x=[[1]], K=1)[1], [[2]])
    with pytest.raises(ArgumentError, match=r"y of add must be f32\[M, 1\], but z is f32\[K, 1\]"):
        run(source, x=[[1]], K=2)


def test_a_requirement_on_constants_is_reported_before_what_it_guards():
    source = """
    kernel k[D = 4](x: f32[D]):
        require D % 2 == 0, "D must be even"
        grid:
            t = reshape(x[:], [2, -1])
    """
    with pytest.raises(ArgumentError, match="D must be even"):
        build(source, D=5)


def test_stages_run_under_loops_and_branches():
    source = """
    kernel k(inout x: i64[N], rounds: i32):
        temp t: i64[N] = 1
        scale = 1
        for r in range(rounds):
            if r % 2 == 0:
                grid n in tiles(N):
                    t[n] += x[n] * scale
            scale *= 10
        grid n in tiles(N):
            x[n] = t[n]
    """
    same(run(source, x=[1, 2], rounds=3), [102, 203])


def test_a_name_that_one_grid_hides_is_back_in_the_next():
    source = """
    kernel k(x: i32[N], out y: i32[2]):
        grid: x = x[:]; max = max(x); y[0] = max
        grid: y[1] = max(-x[:])
    """
    same(run(source, x=[3, 5]), [5, -3])


def test_a_ragged_grid():
    source = """
    kernel k(starts: i32[E + 1], out y: i64[N] = -1):
        grid e in range(E - 1, -1, -1), m in tiles(starts[e], starts[e + 1] if e else starts[1] - 1):
            y[m] = e
    """
    same(run(source, starts=[0, 2, 2, 8], E=3, N=9), [0, -1, 2, 2, 2, 2, 2, 2, -1])


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3, 5, 6)])
def test_an_out_is_filled_even_when_it_is_passed(shape):
    same(
        run(f"kernel k(out y: f16{list(shape)} = 1.5): pass", y=np.zeros(shape, np.float16)),
        np.full(shape, 1.5),
    )


@pytest.mark.parametrize(
    ("statement", "words"), [("y = x[n]", "to write the `out` tensor"), ("t = tiles(N, 64)", "size=64")]
)
def test_likely_slips_are_warned_of(statement, words):
    with pytest.warns(TileWarning, match=words):
        build(f"kernel k(x: f32[N], out y: f32[N]):\n grid n in tiles(N):\n  {statement}")


def test_every_operation_has_a_place_in_the_users_files(examples):
    module, _ = load_file(examples / "dense.tile").build("dense", {})
    assert expand_functions(module)
    places = {op: place_of(op) for op in module.walk()}
    assert all(op.location.name != "unknown_loc" for op in places)
    assert {place.file for place in places.values()} == {
        str(examples / f"{n}.tile") for n in ("dense", "matmul")
    }
    inside_erf = {
        place for op, place in places.items() if isinstance(op, tile.MapOp) and op.kind.data == "fma"
    }
    assert [(place.line, place.column) for place in inside_erf] == [(4, 27)]


def test_a_product_keeps_its_operands_narrow_and_its_indices_scalar(examples):
    module, _ = load_file(examples / "matmul.tile").build("matmul", {})
    (dot,) = (op for op in module.walk() if isinstance(op, tile.DotOp))
    assert dot.addend is None
    for load in (dot.a.owner, dot.b.owner):
        assert [(type(i.start.owner), i.axis) for i in load.indices] == [(tile.RangeOp, 0), (tile.RangeOp, 1)]
