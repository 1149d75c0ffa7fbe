"""The fuzzer's programs reach private copies, chains of splits and widened runs, and agree with `ref`."""

import pytest

from tests.fuzz.checking import check
from tests.fuzz.dice import Dice
from tests.fuzz.spreading import spreading
from tests.fuzz.workers import retargeted
from tilec.passes.sm import privatize_atomics
from tilec.passes.tile import split_reductions, widen_runs
from tilec.passes.tile.split_reductions import moments
from tilec.runtime.driver import default_target

LOWERINGS = [
    (privatize_atomics, "_flush"),
    (moments, "sweep_once"),
    (split_reductions, "deal_out"),
    (widen_runs, "_Widening"),
]


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_spread_programs_agree_with_ref(backend, monkeypatch):
    seen = set()
    for module, name in LOWERINGS:

        def noted(*arguments, name=name, lowering=getattr(module, name)):  # noqa: B008
            seen.add(name)
            return lowering(*arguments)

        monkeypatch.setattr(module, name, noted)
    for seed in (1, 2, 13, 23, 41):
        case = retargeted(spreading, default_target() if backend == "gpu" else None, Dice.seeded(seed))
        outcome = check(case, backend)
        assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"
    assert seen == {name for _, name in LOWERINGS}
