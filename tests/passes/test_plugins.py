"""What a plugin can add: an operation, cache hints, and copies of a loop's body."""

import re

import numpy as np
import pytest
from xdsl.dialects import scf
from xdsl.passes import ModulePass

import tilec
from tilec.checking import bisect, check_pass
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.passes import rewriting
from tilec.passes.plugins import load_plugin
from tilec.passes.rewriting import clone_body, ops_in


def with_pass(apply, after="simplify"):
    kind = type("Mine", (ModulePass,), {"name": "mine", "apply": lambda self, ctx, op: apply(op)})
    return tilec.Pipeline.default().insert_after(after, kind)


@pytest.fixture
def manuals_passes(examples):
    """The names that the manual's code on operations and hints defines."""
    text = (examples.parent / "docs/passes.md").read_text("utf-8").partition("## Adding an operation")[2]
    names = {}
    for code in re.findall(r"```python\n(.*?)```", text.partition("## On the command line")[0], re.S):
        exec(code, names)
    return names


def test_an_operation_has_its_ptx_and_its_meaning(manuals_passes):
    source = "kernel k(x: f32[N], out y: bf16[N]):\n grid n in tiles(N):\n  y[n] = tanh(x[n])"
    kernel = tilec.loads(source).k.using(
        pipeline=tilec.Pipeline.default().insert(manuals_passes["QuickTanh"])
    )
    ptx = kernel.compile().ptx
    assert "tanh.approx.f32" in ptx and "ex2" not in ptx
    verdict = bisect(kernel, np.linspace(-3, 3, 5, dtype=np.float32))
    assert verdict.error is None and verdict.passed["quick-tanh"] == "valid, and the same answer"


GPU = pytest.mark.gpu
HINTED = [
    ("matmul", "sm_90a", {"M": 128, "N": 256, "K": 64}, "cp.async.bulk.tensor"),
    ("matmul", "sm_80", {"M": 64, "N": 64, "K": 64}, "cp.async.cg"),
    ("softmax", "sm_90a", {"M": 3, "N": 1001}, "ld.global"),
    ("conv1d", "sm_90a", {}, "ld.global"),
    pytest.param("matmul", "sm_90a", {"M": 2048, "N": 2048, "K": 512}, "cp.async.bulk.tensor", marks=GPU),
    pytest.param("matmul", "sm_80", {"M": 500, "N": 264, "K": 520}, "cp.async.cg", marks=GPU),
    pytest.param("softmax", "sm_90a", {"M": 300, "N": 1001}, "ld.global", marks=GPU),
]


@pytest.mark.parametrize(("name", "target", "sizes", "opcode"), HINTED)
def test_cache_hints_reach_every_instruction_of_their_access(request, examples, name, target, sizes, opcode):
    def hint(module):
        for access in ops_in(module, tile.Access):
            is_load = isinstance(access, tile.LoadOp)
            tile.set_cache_hints(access, l1="no_allocate", l2="evict_first" if is_load else "evict_last")

    backend = "gpu" if request.node.get_closest_marker("gpu") else "sim"
    kernel, pipeline = tilec.load(examples / f"{name}.tile")[name].using(target=target), with_pass(hint)
    check_pass(pipeline, kernel.using(backend=backend), **sizes)
    ptx = kernel.compile(pipeline=pipeline, **sizes).ptx
    moves = re.findall(r"\b(?:(?:ld|st)\.global|cp\.async\.(?:c[ag]|bulk\.tensor))\S*", ptx)
    assert any(x.startswith(opcode) for x in moves) and "L2::evict_last" in ptx
    assert "L2::evict_first" in ptx or opcode == "cp.async.cg"
    assert [x for x in moves if ("L2::cache_hint" in x) == x.startswith("cp.async.c")] == []
    assert [x for x in moves if ("L1::no_allocate" in x) == x.startswith("cp")] == []


def test_a_wrong_hint_is_refused(examples):
    pipeline = with_pass(lambda module: tile.set_cache_hints(ops_in(module, tile.LoadOp)[0], l2="soon"))
    with pytest.raises(tilec.CompileError, match="`l2` is one of evict_first"):
        tilec.load(examples / "saxpy.tile").saxpy.compile(pipeline=pipeline)


def test_the_example_unrolls_a_loop_with_ranges_inside(examples):
    (unroll,) = load_plugin(examples / "plugin/unroll_short_loops.py")
    kernel = tilec.load(examples / "plugin/test/powers.tile").powers
    assert check_pass(unroll, kernel, M=5, N=70)["y"]
    unroll().apply(None, module := kernel.ir())
    assert len({op.axis for op in ops_in(module, tile.RangeOp)}) == 4 and len(ops_in(module, scf.ForOp)) == 3


def test_a_trip_over_tiles_of_no_size_cannot_be_copied(examples):
    (loop,) = ops_in(tilec.load(examples / "matmul.tile").matmul.ir(), scf.ForOp)
    with pytest.raises(tilec.CompileError, match="no size yet"):
        clone_body(Builder.before(loop), loop, loop.lb, loop.iter_args)


def test_each_public_helper_has_a_docstring():
    methods = [getattr(Builder, name) for name in vars(Builder) if not name.startswith("_")]
    assert [x for x in (*methods, *map(vars(rewriting).get, rewriting.__all__)) if not x.__doc__] == []


def test_a_pipeline_that_would_not_run_warns(examples):
    kernel = tilec.load(examples / "vector_add.tile").vector_add.using(pipeline=tilec.Pipeline.default())
    with pytest.warns(tilec.TileWarning, match="runs no pass"):
        kernel(*np.ones((2, 4), np.float32))
