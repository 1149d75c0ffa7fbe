"""The benchmarks' answers and their recovery from a broken row, neither of which needs a GPU."""

import dataclasses
import json
import os
import threading
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from benchmarks import rows, run, timing  # noqa: E402

SMALL = rows.Data("cpu", longest=12)


@pytest.mark.parametrize("name", rows.ROWS)
def test_each_row_agrees_with_pytorch(name):
    assert rows.wrong_elements(rows.ROWS[name](SMALL)) is None


def test_a_wrong_answer_is_noticed():
    case = rows.ROWS["softmax-f32"](SMALL)
    expected = case.expected()
    expected[3, 5] *= 1.01
    problem = rows.wrong_elements(dataclasses.replace(case, expected=lambda: expected))
    assert problem.startswith("1 of 144 elements are wrong; the first, at [3, 5]")


def test_a_row_is_timed_and_printed(monkeypatch):
    """With graphs that do nothing, and a clock on which everything takes 2 ms."""
    event = mock.Mock(**{"return_value.elapsed_time.return_value": 2.0})
    for name, stand_in in {"Event": event, "CUDAGraph": mock.Mock(), "graph": mock.MagicMock()}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(run, "Data", lambda: SMALL)
    result = json.loads(json.dumps(run.measure("matmul-4096")))
    assert result["tilec"] == pytest.approx(2 * 12**3 / 1e12 / (0.002 / 3))
    assert "TFLOP/s   1.00" in run.table_line("matmul-4096", result)


def misbehave(name):
    if name == "dies":
        os._exit(1)
    if name == "hangs":
        threading.Event().wait()
    return {"length": 1 // len(name)}


def test_a_row_that_raises_or_dies_does_not_stop_the_others():
    results = dict(run.measure_apart(misbehave, ["dies", "", "a"], patience=300))
    assert results["dies"] == {"error": "the process died"}
    assert results[""]["error"].startswith("ZeroDivisionError")
    assert results["a"] == {"length": 1}


def test_a_row_that_hangs_is_given_up():
    assert dict(run.measure_apart(misbehave, ["hangs"], patience=0.1)) == {
        "hangs": {"error": "no end in 0.1 s"}
    }
