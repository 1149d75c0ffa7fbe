"""Approximate instructions use the room that the manual gives them, and no more."""

import functools

import numpy as np
import pytest

from tests.simulator.harness import simulate
from tests.simulator.test_arithmetic import INF, LANES, NAN, as_slots, evaluate, from_slots, scalar_type
from tilec.errors import ExecutionError


def results(run, instruction, *columns):
    name = instruction.rpartition(".")[2]
    slots = [as_slots(name, column) for column in columns]
    inputs = np.zeros((1, 4, len(slots[0])), np.uint64)
    inputs[0, : len(slots)] = slots
    form = " ".join([instruction, *[name] * (1 + len(columns))])
    return from_slots(name, evaluate(run, [form], inputs)[0]).astype(np.float64)


def ulps(count):
    return lambda exact: count * np.spacing(np.abs(exact).astype(np.float32))


def relative(exponent):
    return lambda exact: np.abs(exact) * 2.0**exponent


def absolute(exponent):
    return lambda exact: 2.0**exponent


BOUNDS = [
    ("div.full.f32", np.divide, (-1e3, 1e3), ulps(2)),
    ("div.approx.ftz.f32", np.divide, (-1e3, 1e3), ulps(2)),
    ("rcp.approx.f32", np.reciprocal, (-1e3, 1e3), ulps(1)),
    ("sqrt.approx.f32", np.sqrt, (0, 1e3), relative(-23)),
    ("rsqrt.approx.f32", lambda a: a**-0.5, (0, 1e3), relative(-22.9)),
    ("ex2.approx.ftz.f32", np.exp2, (-120, 120), ulps(2)),
    ("ex2.approx.f16x2", np.exp2, (-13, 15), relative(-9.9)),
    ("ex2.approx.ftz.bf16", np.exp2, (-20, 20), relative(-7)),
    ("lg2.approx.f32", np.log2, (0.5, 2), absolute(-22)),
    ("lg2.approx.f32", np.log2, (2, 1e3), relative(-22)),
    ("sin.approx.f32", np.sin, (-6.28, 6.28), absolute(-20.5)),
    ("cos.approx.f32", np.cos, (-314, 314), absolute(-14.7)),
    ("tanh.approx.f32", np.tanh, (-5, 5), relative(-11)),
    ("tanh.approx.f16", np.tanh, (-5, 5), absolute(-10.987)),
    ("tanh.approx.bf16x2", np.tanh, (-5, 5), absolute(-8)),
]


@pytest.mark.parametrize(("instruction", "function", "span", "bound"), BOUNDS, ids=[row[0] for row in BOUNDS])
def test_errors_come_close_to_the_bound_on_both_sides(instruction, function, span, bound):
    shape = (2 if instruction.startswith("div") else 1, LANES * (2 if instruction.endswith("x2") else 1))
    columns = np.random.default_rng(0).uniform(*span, shape).astype(scalar_type(instruction.split(".")[-1]))
    exact = function(*columns.astype(np.float64))
    share = (results(simulate, instruction, *columns) - exact) / bound(exact)
    assert -1 <= share.min() < -0.8 and 0.8 < share.max() <= 1


POWERS = 2.0 ** np.arange(-120, 121, 4)
EXACT = [
    ("div.full.f32", [[0, 5, 5, INF, -1], [-3, 0, INF, 7, NAN]], [-0.0, INF, 0, INF, NAN]),
    ("div.full.f32", [np.full(len(POWERS), 1.7), POWERS], np.float32(1.7) / POWERS),
    ("rcp.approx.f32", [[-INF, -0.0, 0, INF, NAN, *POWERS]], [-0.0, -INF, INF, 0, NAN, *1 / POWERS]),
    ("sqrt.approx.f32", [[-INF, -1, -0.0, 0, INF, NAN]], [NAN, NAN, -0.0, 0, INF, NAN]),
    ("rsqrt.approx.f32", [[-INF, -1, -0.0, 0, INF, NAN]], [NAN, NAN, -INF, INF, 0, NAN]),
    ("ex2.approx.ftz.f32", [[-INF, -0.0, 1e-40, INF, NAN, 128.5, -200.5]], [0, 1, 1, INF, NAN, INF, 0]),
    ("ex2.approx.ftz.f32", [np.arange(-126, 128)], 2.0 ** np.arange(-126, 128)),
    ("ex2.approx.f16", [[-INF, 0, INF, *range(-14, 16)]], [0, 1, INF, *2.0 ** np.arange(-14, 16)]),
    ("lg2.approx.f32", [[-INF, -1, -0.0, 0, INF, NAN, 1]], [NAN, NAN, -INF, -INF, INF, NAN, 0]),
    ("sin.approx.f32", [[-INF, -0.0, 0, INF, NAN]], [NAN, -0.0, 0, NAN, NAN]),
    ("cos.approx.f32", [[-INF, -0.0, 0, INF, NAN]], [NAN, 1, 1, NAN, NAN]),
    ("tanh.approx.f32", [[-INF, -0.0, 0, INF, NAN, 2.0**-130]], [-1, -0.0, 0, 1, NAN, 2.0**-130]),
]


@pytest.mark.parametrize(("instruction", "columns", "expected"), EXACT, ids=[row[0] for row in EXACT])
def test_special_values_are_exact(run, instruction, columns, expected):
    assert repr(results(run, instruction, *columns).tolist()) == repr(np.float64(expected).tolist())


def test_a_representable_result_is_not_spared():
    n = np.arange(1.0, 201)
    assert (results(simulate, "div.full.f32", 7 * n, n) < 7).any()
    assert (results(simulate, "sqrt.approx.f32", n * n) < n).any()
    assert (results(simulate, "lg2.approx.f32", POWERS) < np.log2(POWERS)).any()


def test_the_error_depends_on_the_operands_and_the_seed_alone():
    rng = np.random.default_rng(0)
    x, places = rng.uniform(-9, 9, 100), rng.integers(0, 100, LANES)

    def powers(x, **options):
        return results(functools.partial(simulate, **options), "ex2.approx.ftz.f32", x)

    first = powers(x, seed=5)
    assert (powers(x[places], seed=5, blocks=2) == first[places]).all()
    assert (powers(x, seed=6) != first).mean() > 0.5


def test_a_form_that_ptx_lacks_is_refused():
    with pytest.raises(ExecutionError, match=r"unknown instruction `lg2\.approx\.f64`"):
        results(simulate, "lg2.approx.f64", [2.0])
