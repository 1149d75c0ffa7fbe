import itertools
import re
import statistics
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from tests.fuzz import inexact, planted
from tests.fuzz.__main__ import main
from tests.fuzz.case import Case, Tensor
from tests.fuzz.checking import check
from tests.fuzz.dice import Dice
from tests.fuzz.floats import Floats
from tests.fuzz.reducing import reduced
from tilec.checking.accuracy import ErrorBound
from tilec.passes.order import OPTIONAL


def programs(pattern=""):
    """Those of the first seeds whose text and inputs have this in them."""
    for seed in range(2000):
        case = inexact.generate(Dice.seeded(seed))
        if re.search(pattern, f"{[tensor.data for tensor in case.tensors]}\n{case.source}"):
            yield case


@pytest.mark.parametrize(("backend", "count"), [("sim", 12), pytest.param("gpu", 30, marks=pytest.mark.gpu)])
def test_programs_on_inexact_floats_stay_within_their_bounds(backend, count):
    seen, decided = Counter(), []
    for case in (inexact.generate(Dice.seeded(seed)) for seed in range(1, 1 + count)):
        outcome = check(case, backend)
        assert outcome.verdict == "agreed", f"{outcome.detail}\n{case}"
        seen.update(outcome.features)
        decided.append(outcome.decided)
    assert seen["fusion"] and seen["wgmma"]
    assert statistics.mean(decided) > 0.75


# Each pattern only saves time, by skipping programs that the rewrite would leave alone.
PLANTED = {
    planted.quotient_by_reciprocal: r"\* 7 /",
    planted.one_of_two_products_fused: r"\* 0\.1 - ",
    planted.scale_fused_into_the_shift: r"\.T\n.*\n.* \* .*\n.*max",
    planted.maximum_with_a_finite_floor: r"exponent=5\d.*sign=-1(?s:.*)exp",
    planted.factor_moved_into_a_sum: r"cancelling(?s:.*)sum\(.*\)\) \* ",
    planted.rounding_skipped: r"16\)\.to\(f32",
    planted.finite_mask: r", -inf\)",
    planted.tf32_truncated: r"tf32\)\)\.to\(tf32",
}


@pytest.mark.parametrize("rewrite", PLANTED, ids=lambda rewrite: rewrite.__name__)
def test_a_wrong_rewrite_is_found(monkeypatch, rewrite):
    cases = itertools.islice(programs(PLANTED[rewrite]), 15)
    with monkeypatch.context() as patch:
        planted.plant(patch, rewrite)
        found = next((case for case in cases if check(case, "fused").detail.startswith("wrong result")), None)
    assert found and check(found, "fused").verdict == "agreed"


QUOTIENT = """kernel k0(x0: f32[N0, N1], out y: f32[N0, N1]):
    grid m in tiles(N0):
        v = x0[m, :]
        v = abs(v)
        y[m, :] = floor(v * 7 / v)

kernel fuzzed(
    x0: f32[N0, N1],
    out y: f32[N0, N1],
):
    k0(x0, y=y)
"""


def test_a_called_kernel_is_cut_down(monkeypatch):
    x = Tensor("x0", "f32", (2, 100), Floats(0, "whole"), (0, 1), (1, 1))
    case = Case(QUOTIENT, (x, replace(x, name="y", data="small")), {}, 0, "sm_90a", None, (), is_exact=False)
    planted.plant(monkeypatch, planted.quotient_by_reciprocal)
    assert reduced(case, "fused").source == QUOTIENT.replace("        v = abs(v)\n", "")


def test_a_value_that_only_fusion_loses_is_found_where_the_bounds_allow_anything(monkeypatch):
    case = next(
        case for case in programs(r"temp(?s:.*)temp") if check(case, "fused").features.count("launch") == 1
    )
    assert "fusion" in check(case, "sim").features
    monkeypatch.setattr(ErrorBound, "judge", lambda self, got: True)
    planted.plant(
        monkeypatch, lambda op, b: b.map("mul", op.of[0], np.nan) if op.kind.data == "add" else None
    )
    assert check(case, "sim").detail.startswith("wrong result: finite only unfused")


def test_every_optional_pass_is_sometimes_left_out():
    assert {name for case in itertools.islice(programs(), 400) for name in case.without} == set(OPTIONAL)


def test_a_run_says_how_much_it_decided():
    result = CliRunner().invoke(main, ["--inexact", "--programs", "2", "--seed", "1", "--on", "fused"])
    assert result.exit_code == 0 and re.search(r"decided: \d+\.\d% of the results", result.output)
