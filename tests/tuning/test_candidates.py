"""The settings that a search tries, and the check of their answers."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec.comparing import compare
from tilec.tuning import checking
from tilec.tuning.candidates import candidates_near
from tilec.tuning.records import Setting


def call_of(examples, name, **keywords):
    return tilec.load(examples / f"{name}.tile")[name].using(target="sm_90a")._tunable((), keywords)


def test_columns_are_tried_between_the_powers_of_two(examples):
    choices = [
        dict(setting.choices[0][1]) for setting in candidates_near(call_of(examples, "matmul"), Setting())
    ]
    assert {choice["@n"] for choice in choices} >= {80, 96, 112, 128, 160, 192, 224}
    assert {choice["@m"] for choice in choices if "swapped" not in choice} == {64, 128, 192, 256}
    assert any("swapped" in choice for choice in choices)
    assert {choice["warps"] for choice in choices} == {4, 8}


def test_a_constant_that_the_call_sets_is_left_alone(examples):
    def constants(**keywords):
        settings = candidates_near(call_of(examples, "split_k_matmul", **keywords), Setting())
        return {value for setting in settings for _, value in setting.constants}

    assert constants() >= {2, 32}
    assert constants(SPLITS=4) == set()


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "choice",
    [
        {"@m": 128, "@n": 80, "@k": 32, "warps": 4},
        {"@m": 64, "@n": 32, "@k": 64, "warps": 8, "across": 2},
        {"@m": 128, "@n": 64, "@k": 32, "warps": 8, "across": 2},
    ],
    ids=["odd", "narrow halves", "two bands of halves"],
)
def test_a_choice_gives_the_right_product(examples, target, backend, choice):
    matmul = tilec.load(examples / "matmul.tile").matmul.using(target=target)
    a, b = np.random.default_rng(0).normal(size=(2, 136, 136)).astype(ml_dtypes.bfloat16)
    instance, variant = matmul._tunable((a, b), {}).under(Setting(choices=((0, tuple(choice.items())),)))
    chosen = instance.compiled(variant, None)
    instance.adopt(matmul.specialize((a, b), {})[1], chosen)
    assert compare(matmul.using(backend=backend)(a, b), matmul(a, b))


def test_a_sample_sees_a_wrong_last_row_and_the_whole_sees_any(monkeypatch):
    monkeypatch.setattr(checking, "SAMPLE_ELEMENTS", 100)
    right = np.ones((100, 10), np.float32)

    def noticed(row, whole):
        got = right + np.float32(1e-7)
        got[row, 3] = 2
        return checking.difference({"y": got}, {"y": right}, None, whole) is not None

    assert (noticed(99, whole=False), noticed(98, whole=False), noticed(98, whole=True)) == (
        True,
        False,
        True,
    )
