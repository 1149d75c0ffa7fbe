"""Released records still apply where the compiler has since learnt to cut a kernel into other stages."""

import dataclasses
from pathlib import Path

import pytest

import tilec
from tests.passes.test_products import PRODUCT
from tilec.compiler import lower
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.hardware.targets import MmaUnit
from tilec.passes.plain import plain_pipeline
from tilec.tuning.records import Records, Setting

SOURCE = Path(__file__).with_name("recut.tile")
RECORDS = Records(SOURCE.with_suffix(".tuning.json"))  # from a release's tuner: never edit it
ENTRIES = {entry["kernel"]: entry for entry in RECORDS.entries().values()}


def call_of(name):
    kernel = tilec.load(SOURCE)[name].using(target="sm_90a")
    return kernel._tunable((), ENTRIES[name]["measured"]["sizes"])


def configured(call, setting):
    instance, variant = call.under(setting)
    return tile.stages_in(lower(instance.module, variant, tilec.Pipeline.default().up_to("choose-config")))


@pytest.mark.parametrize("name", ENTRIES)
def test_each_choice_reaches_its_stage_alone_and_with_the_others(name):
    call = call_of(name)
    setting = RECORDS.find(call.key(ENTRIES[name]["gpu"]))
    for choices in {setting.choices, *((choice,) for choice in setting.choices)}:
        stages = configured(call, dataclasses.replace(setting, choices=choices))
        assert len(stages) == len(setting.choices)
        for number, choice in choices:
            sizes = {str(axis): size for axis, size in stages[number].sizes.data.items()}
            assert sizes | {"warps": stages[number].warps.data} == dict(choice)


@pytest.mark.parametrize(
    ("dtype", "size", "choice", "unit"),
    [
        ("f32", "", {"@m": 128, "@n": 64, "@k": 16, "warps": 8}, MmaUnit.FMA),
        ("f32", ", size=64", {"warps": 16}, MmaUnit.FMA),
        ("f64", "", {"@m": 64, "@n": 64, "@k": 8, "warps": 8}, MmaUnit.FMA),
        ("f64", ", size=64", {"warps": 16}, MmaUnit.FMA),
        ("f64", "", {"@m": 64, "@n": 64, "@k": 16, "warps": 4}, MmaUnit.MMA_SYNC),
    ],
)
def test_a_choice_that_was_tuned_for_fmas_reaches_its_product(dtype, size, choice, unit):
    source = f"""
kernel f(a: {dtype}[M, K], b: {dtype}[K, N], out c: {dtype}[M, N]):
    grid m in tiles(M{size}), n in tiles(N{size}):
        acc = zeros([m, n], {dtype})
        for k in tiles(K{size}):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc
"""
    call = tilec.loads(source).f.using(target="sm_90a")._tunable((), dict.fromkeys("MNK", 2048))
    (stage,) = configured(call, Setting(choices=((0, tuple(choice.items())),)))
    assert {str(axis): x for axis, x in stage.sizes.data.items()} | {"warps": stage.warp_count} == choice
    assert [dot.runs_on for dot in ops_in(stage, tile.DotOp)] == [unit]


@pytest.mark.parametrize(("side", "depth", "stages"), [(256, 65536, 1), (32, 2048, 2)])
def test_a_long_product_of_f64_has_the_plain_stages_of_fmas(side, depth, stages):
    """The first must need no workspace in exported C, and a record may name the second's last stage."""
    kernel = tilec.loads(PRODUCT).f.using(target="sm_90a")
    call = kernel.classify((), dict(T="f64", M=side, N=side, K=depth))
    early = plain_pipeline(tilec.Pipeline.default().up_to("split-reductions"))
    assert len(tile.stages_in(lower(call.instance.module, call.variant, early))) == stages


def test_explain_follows_such_a_record(monkeypatch):
    call = call_of("ragged")
    setting = RECORDS.find(call.key(ENTRIES["ragged"]["gpu"]))
    monkeypatch.setattr("tilec.api.classified.Classified.picked", lambda _: variant)
    variant = call.under(setting)
    kernel = tilec.load(SOURCE).ragged.using(target="sm_90a", tuning=False)
    unpacked = "1,048,576 iterations"
    assert unpacked in str(kernel.explain(**ENTRIES["ragged"]["measured"]["sizes"]))


def test_a_choice_that_fits_no_cut_is_refused_for_the_usual_one():
    setting = Setting(choices=((0, (("@k", 64), ("warps", 4))),))
    with pytest.raises(tilec.CompileError, match="the stage needs @m, warps, not @k, warps"):
        configured(call_of("peaks"), setting)


def test_a_choice_for_a_stage_that_barely_pays_to_fuse_still_reaches_it(examples):
    kernel = tilec.load(examples / "fusion/layers.tile").dequantised_linear.using(target="sm_90a")
    call = kernel.classify((), dict(M=1024, N=1024, K=256))
    early = tilec.Pipeline.default().up_to("choose-config")
    assert len(tile.stages_in(lower(call.instance.module, call.variant, early))) == 1
    choice = (("@m", 64), ("@n2", 32), ("@k2", 64), ("warps", 4))
    tuned = dataclasses.replace(call.variant, choices=((1, choice),))
    assert tile.stages_in(lower(call.instance.module, tuned, early))[1].warp_count == 4
