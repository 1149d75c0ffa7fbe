import numpy as np
import pytest

import tilec
from tests.checking import faulty
from tilec.checking import bisect, check_pass
from tilec.dialects import new_context, parse_ir, print_ir
from tilec.passes.plugins import load_plugin

SOURCE = """
kernel f(x: f32[M, N], out y: f32[M]):
    example M = 2, N = 3000
    grid m in tiles(M):
        y[m] = sum(exp(x[m, :]), axis=1) * x[m, 0]
"""
F = tilec.loads(SOURCE).f.using(target="sm_90a")


def with_pass(kind, after):
    return F.using(pipeline=tilec.Pipeline.default().insert_after(after, kind))


def test_a_right_pass_passes_its_check_and_does_its_job(examples):
    (trap_nan,) = load_plugin(examples / "plugin/trap_nan.py")
    assert check_pass(trap_nan, F)["y"].elements == 2
    x = np.ones((2, 3000), np.float32)
    x[1, 7] = np.nan
    with pytest.raises(tilec.ExecutionError, match=r"with the pass trap-nan: .* stores a NaN") as caught:
        check_pass(trap_nan, F, x)
    assert caught.value.line == 5


def test_a_wrong_pass_fails_its_check():
    with pytest.raises(
        tilec.ExecutionError, match="the pass miscompute changes the answer of `f`, in `y`: 2 of 2"
    ):
        check_pass(faulty.Miscompute, F, N=10)


def test_a_check_that_could_not_fail_says_so():
    with pytest.warns(tilec.TileWarning, match="shows nothing"):
        check_pass(faulty.Idle(), F, N=10)


@pytest.mark.parametrize(
    ("kind", "after", "message"),
    [
        (faulty.Miscompute, "simplify", "after miscompute the IR gives another answer, in `y`"),
        (faulty.Miscompute, "schedule-grid", "after miscompute the IR gives another answer"),
        (faulty.Unmask, "pad-tiles", "after unmask the IR gives another answer"),
        (faulty.Crash, "simplify", "the pass crash crashed: IndexError"),
        (faulty.UseEarly, "simplify", "left invalid IR: tile.store: operand 3 is used where its definition"),
        (faulty.LoseRange, "simplify", "has the extent @m, whose tile.range is not before it"),
        (faulty.Mistype, "assign-layouts", "left invalid IR: tile.map: shl does not take f32"),
    ],
)
def test_bisect_names_the_pass(kind, after, message):
    verdict = bisect(with_pass(kind, after))
    assert verdict.culprit == kind.name and message in verdict.error.message
    assert list(verdict.passed)[-1] == after


def test_the_saved_ir_shows_the_fault_again():
    module = parse_ir(bisect(with_pass(faulty.Mistype, "simplify")).ir_before)
    with pytest.raises(tilec.CompileError, match="mistype left invalid IR"):
        tilec.Pipeline((faulty.Mistype(),)).run(module)


def test_a_fault_that_shows_later_is_traced_back():
    verdict = bisect(with_pass(faulty.Forget, "choose-config"), N=10)
    assert verdict.culprit in ("expand-collectives", "pad-tiles") and "forget" in verdict.error.hint
    assert verdict.cures == ["forget"]
    racing = tilec.Pipeline.default("sm_80").insert_after("insert-barriers", faulty.DropBarriers)
    verdict = bisect(F.using(target="sm_80", pipeline=racing), N=8000)  # several warps of one block
    assert (verdict.culprit, verdict.cures) == (None, ["drop-barriers"])


def test_a_kernel_may_have_the_names_of_the_options():
    kernel = tilec.loads("""
kernel f[P = 1, Q = P + 1](target: f32[N], pipeline: f32, out y: f32[N]):
    grid n in tiles(N):
        y[n] = target[n] * pipeline * Q
""").f
    arguments = {"target": np.ones(5, np.float32), "pipeline": 3.0, "P": 4}
    assert bisect(kernel, **arguments).error is None
    assert kernel.explain(**arguments).values == {"P": 4, "Q": 5, "N": 5, "pipeline": 3.0}
    assert kernel.compile(target="sm_80", pipeline=tilec.Pipeline.default()).target == "sm_80"


def test_a_program_that_depends_on_its_tiles_blames_no_pass():
    kernel = tilec.loads("kernel f(out y: i64[N]):\n    grid n in tiles(N):\n        y[n] = n.start\n").f
    with pytest.raises(tilec.ExecutionError, match="no pass is to blame"):
        bisect(kernel, N=100)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("attention", {"S": 70, "H": 1, "causal": True}),  # persistent blocks, and roles
        ("softmax", {"M": 1, "N": 40000}),  # a cluster
        ("histogram", {"N": 100}),  # two stages, and atomics
    ],
)
def test_after_every_pass_the_ir_is_right_and_its_text_is_all_that_the_next_needs(examples, name, sizes):
    kernel = tilec.load(examples / f"{name}.tile")[name]
    pipeline, texts = tilec.Pipeline.default(), {}
    watched = pipeline.observed_by(lambda label, module, _: texts.update({label: print_ir(module, True)}))
    verdict = bisect(kernel.using(target="sm_90a", pipeline=watched), **sizes)
    assert verdict.error is None and list(verdict.passed) == pipeline.labels
    assert verdict.passed["pad-tiles"] == verdict.passed["schedule-grid"] == "valid, and the same answer"
    modules = [parse_ir(text) for text in texts.values()]
    assert [print_ir(module, True) for module in modules] == list(texts.values())
    for module, step, after in zip(modules, pipeline.passes[1:], modules[1:]):
        step.apply(new_context(), module)
        assert module.is_structurally_equivalent(after), step.name
