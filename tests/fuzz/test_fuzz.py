from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from tests.fuzz.case import Case, Tensor
from tests.fuzz.checking import check
from tests.fuzz.compositions import compose, decoder
from tests.fuzz.convolutions import convolution
from tests.fuzz.decoded import decode
from tests.fuzz.dice import Dice
from tests.fuzz.hints import hinted
from tests.fuzz.programs import forced, generate
from tests.fuzz.reducing import reduced
from tests.fuzz.rows import rows
from tests.fuzz.scaled import scale
from tests.fuzz.scans import scans
from tests.fuzz.sorts import sorts
from tests.fuzz.stencils import pixels, short_iterations, stencil
from tests.fuzz.tiles import tiles
from tests.fuzz.units import units
from tests.fuzz.workers import outcomes, retargeted
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.passes.sm.bound_accesses import BoundAccesses
from tilec.passes.sm.insert_barriers import InsertBarriers
from tilec.runtime.driver import default_target


@st.composite
def programs(draw):
    return generate(Dice(lambda count: draw(st.integers(0, count - 1))))


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_random_programs_agree_with_ref(backend):
    seen = Counter()

    @settings(
        max_examples=40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def agrees(case):
        note(str(case))
        outcome = check(case, backend)
        seen.update([outcome.verdict, *outcome.features])
        assert outcome.verdict in ("agreed", "refused"), outcome.detail

    agrees()
    assert seen["refused"] <= seen["agreed"] // 20
    assert seen["wgmma"] and seen["cp.async.bulk"]


@pytest.mark.parametrize(
    ("backend", "count"), [("fused", 40), ("sim", 4), pytest.param("gpu", 12, marks=pytest.mark.gpu)]
)
def test_fused_compositions_agree_with_ref(backend, count):
    seen = Counter()
    for case in (compose(Dice.seeded(seed)) for seed in range(count)):
        outcome = check(case, backend)
        assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"
        seen.update(outcome.features)
    assert backend != "fused" or seen["launch"] < seen["stage"] / 2


@pytest.mark.parametrize(("backend", "count"), [("sim", 2), pytest.param("gpu", 12, marks=pytest.mark.gpu)])
def test_decoded_products_agree_with_ref(backend, count):
    for seed in range(1, 1 + count):
        case = retargeted(decode, default_target() if backend == "gpu" else None, Dice.seeded(seed))
        outcome = check(case, backend)
        assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(4, 10))
def test_scaled_products_agree_with_ref(backend, seed):
    case = retargeted(scale, default_target() if backend == "gpu" else None, Dice.seeded(seed))
    outcome = check(case, backend)
    assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(5))
def test_gemms_in_random_configurations_agree_with_ref(backend, seed):
    case = retargeted(forced, default_target() if backend == "gpu" else "sm_90a", Dice.seeded(seed))
    outcome = check(case, backend)
    assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("make", [stencil, pixels, short_iterations])
def test_stencils_and_short_iterations_agree_with_ref(backend, make):
    for seed in range(4):
        case = retargeted(make, default_target() if backend == "gpu" else None, Dice.seeded(seed))
        outcome = check(case, backend)
        assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"


@pytest.mark.parametrize(("backend", "count"), [("sim", 2), pytest.param("gpu", 8, marks=pytest.mark.gpu)])
def test_convolutions_agree_with_ref(backend, count):
    seen = Counter()
    for seed in range(count):
        case = retargeted(convolution, default_target() if backend == "gpu" else None, Dice.seeded(seed))
        outcome = check(case, backend)
        assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"
        seen.update(outcome.features)
    assert seen["im2col"] or backend == "gpu"  # which may have no TMA


@pytest.mark.parametrize(("backend", "count"), [("sim", 3), pytest.param("gpu", 8, marks=pytest.mark.gpu)])
def test_hints_change_no_answer(backend, count):
    target = default_target() if backend == "gpu" else None
    outcomes = [check(retargeted(hinted, target, Dice.seeded(seed)), backend) for seed in range(count)]
    assert [x.detail for x in outcomes if x.verdict not in ("agreed", "refused")] == []
    assert any(x.verdict == "agreed" for x in outcomes)


@pytest.mark.parametrize(
    ("generator", "backend", "count"),
    [
        (decoder, "fused", 10),
        (tiles, "sim", 8),
        *(pytest.param(x, "gpu", 10, marks=pytest.mark.gpu) for x in (decoder, tiles)),
    ],
)
def test_decoders_and_steps_on_a_tile_agree_with_ref(generator, backend, count):
    for seed in range(count):
        case = retargeted(generator, default_target() if backend == "gpu" else None, Dice.seeded(seed))
        outcome = check(case, backend)
        assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"


def test_a_wrong_fusion_is_noticed(monkeypatch):
    monkeypatch.setattr("tilec.passes.tile.fuse_stages.joining.is_pointwise", lambda nest, cut: True)
    assert any(check(compose(Dice.seeded(seed)), "fused").verdict == "failed" for seed in range(60))


ROW_SUMS = Case(
    """kernel fuzzed(
    x: f32[N],
    out y: f32[N],
    out z: f32[],
):
    grid:
        y[:] = x[:] + 1
        z[()] = sum(x[:] + 1)
""",
    tuple(
        Tensor(name, "f32", shape, "small", (0,) * len(shape), (1,) * len(shape))
        for name, shape in (("x", (200,)), ("y", (200,)), ("z", ()))
    ),
    {"N": 200},
    seed=0,
    target="sm_90a",
    slots=None,
    without=(),
)


def test_a_wrong_value_is_noticed_and_its_program_cut_down(monkeypatch):
    assert check(ROW_SUMS, "sim").verdict == "agreed"
    monkeypatch.setattr("tilec.passes.tile.pad_tiles._pads_with", lambda value, number: True)
    assert check(ROW_SUMS, "sim").detail.startswith("wrong result\nz[]")
    assert "y" not in reduced(ROW_SUMS, "sim").source


def test_a_missing_barrier_is_noticed(monkeypatch):
    monkeypatch.setattr(InsertBarriers, "apply", lambda *_: None)
    tensors = tuple(replace(x, shape=(8000,) * len(x.shape)) for x in ROW_SUMS.tensors)  # for several warps
    case = replace(ROW_SUMS, tensors=tensors, numbers={"N": 8000}, target="sm_80")  # no clusters
    assert check(case, "sim").detail.startswith("shared-memory race")


def test_a_write_between_the_elements_of_a_view_is_noticed(monkeypatch):
    source = "kernel fuzzed(out y: f32[N, 3]):\n    grid i in range(N - 1):\n        y[i, 0:4] = 7\n"
    padded = Tensor("y", "f32", (4, 3), "small", (0, 1), (1, 1), row_bytes=16)
    case = replace(ROW_SUMS, source=source, tensors=(padded,), numbers={"N": 4})
    assert check(case, "sim").verdict == "agreed"
    bound = BoundAccesses.apply

    def forget_lengths(self, context, module):
        bound(self, context, module)
        for store in [op for op in module.walk() if isinstance(op, tile.StoreOp)]:
            store.update(store.mask, [Builder.before(store).constant(4)])

    monkeypatch.setattr(BoundAccesses, "apply", forget_lengths)
    assert check(case, "sim").detail.startswith("a write outside the view")


def test_a_program_that_takes_too_long_costs_only_itself():
    results = dict(outcomes([1, 2], "sim", jobs=1, timeout=0))
    assert {seed: outcome.detail for seed, outcome in results.items()} == {1: "timed out", 2: "timed out"}


def features_of_agreeing(generator, seeds, backend):
    seen = Counter()
    for seed in seeds:
        case = retargeted(generator, default_target() if backend == "gpu" else None, Dice.seeded(seed))
        outcome = check(case, backend)
        assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"
        seen.update(outcome.features)
    return seen


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_rows_agree_with_ref(backend):
    assert features_of_agreeing(rows, range(12), backend)["misaligned"]


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_sorts_agree_with_ref(backend):
    assert features_of_agreeing(sorts, range(3, 10 if backend == "sim" else 24), backend)["radix"]


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_scans_agree_with_ref(backend):
    assert features_of_agreeing(scans, range(12), backend)["nanosleep"]


@pytest.mark.parametrize(("backend", "count"), [("sim", 2), pytest.param("gpu", 12, marks=pytest.mark.gpu)])
def test_rarer_units_agree_with_ref(backend, count):
    for case in (units(Dice.seeded(seed)) for seed in range(count)):
        outcome = check(case, backend)
        assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"
