"""GEMMs on the units that other programs seldom reach: f64, split f32, fp8 by `mma.sync`, and Turing's."""

from dataclasses import replace

from tests.fuzz import inexact, products
from tests.fuzz.inexact.program import Program
from tests.fuzz.programs import generate
from tilec import dtypes

_TARGETS = {
    "f64": ["sm_90a", "sm_90a", "sm_80"],
    "f32": ["sm_90a", "sm_90a", "sm_80"],
    "f8e4m3": ["sm_89", "sm_89", "sm_75"],
    **{name: ["sm_75"] for name in ("f16", "i8", "bf16")},
}


def units(dice):
    name = dice.weighted(dict.fromkeys(_TARGETS, 1) | {"f32": 3, "f64": 2})
    if name == "f32" and dice.chance(30):
        inexact.products.alone(program := Program(dice, "f32"))
        return replace(program.finish(), always_splits=True)
    first = dice.weighted({products.matmul: 4, products.chain: 1})
    case = generate(dice, first, dtypes.BY_NAME[name])
    choices = {"is_forced": dice.chance(40), "always_splits": dice.chance(70)}
    return replace(case, target=dice.pick(_TARGETS[name]), **choices)
