"""The benchmarks' answers, reports and recovery from a broken row, none of which needs a GPU."""

import dataclasses
import json
import multiprocessing
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from benchmarks import compiling, isolation, measuring, plot, report, table, timing  # noqa: E402
from benchmarks.case import Data, wrong_elements  # noqa: E402

SMALL = Data("cpu", longest=16)
FIRST_OF_EACH_KIND = {
    (getattr(row, "func", row), getattr(row, "keywords", {}).get("causal"), name[-3:] == "-tn"): name
    for name, row in reversed(table.ROWS.items())
}.values()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", FIRST_OF_EACH_KIND)
def test_each_kind_of_row_and_its_peer_agree_with_pytorch(name):
    case = table.ROWS[name](SMALL)
    case.fill()
    expected = case.expected(*case.arguments)
    assert wrong_elements(case.ours(*case.arguments), expected) is None
    if case.peer and ", no " not in case.peer_name:
        assert wrong_elements(case.peer(*case.arguments), expected) is None


def test_a_wrong_answer_is_noticed():
    expected = torch.rand(12, 12) + 1
    answer = expected.clone()
    answer[3, 5] *= 1.01
    problem = wrong_elements((expected, answer), (expected, expected))
    assert problem.startswith("output 1: 1 of 144 elements are wrong; the first, at [3, 5]")


@pytest.fixture
def stopped_clock(monkeypatch):
    """Graphs that do nothing, and a clock on which everything takes 2 ms."""

    def device_seconds(stream, work):
        work()
        return 0.002

    monkeypatch.setattr(timing, "device_seconds", device_seconds)
    stand_ins = {"current_stream": mock.Mock(), "CUDAGraph": mock.Mock(), "graph": mock.MagicMock()}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)


def test_a_row_is_compiled_ahead_timed_and_printed(stopped_clock, monkeypatch):
    spawning = multiprocessing.get_context("spawn")  # a fork could deadlock on the threads of JAX's tests
    monkeypatch.setattr(compiling, "multiprocessing", mock.Mock(get_context=lambda _: spawning))
    binaries = compiling.compile_ahead(["gemm-4096"], dataclasses.replace(SMALL, blank=True), "sm_90a", 300)
    monkeypatch.setattr("tilec.compiler.compile_kernel", None)  # so only that binary can serve
    result = json.loads(json.dumps(measuring.measure("gemm-4096", SMALL, binaries, with_others=False)))
    assert result["tilec"] == pytest.approx(2 * 16**3 / 1e12 / (0.002 / 3))
    assert "TFLOP/s  1.00" in report.row_line("gemm-4096", result, with_others=False)


def test_a_further_column_that_is_wrong_is_named_and_not_timed(stopped_clock, monkeypatch):
    others = {"Triton": lambda: [torch.sub], "torch.compile": lambda: [torch.neg, torch.add]}
    case = dataclasses.replace(table.ROWS["elementwise-add"](SMALL), others=others)
    monkeypatch.setitem(table.ROWS, "elementwise-add", lambda data: case)
    result = measuring.measure("elementwise-add", SMALL, {}, with_others=True)
    assert list(result["others"]) == ["torch.compile"]
    assert "a copy; Triton failed: 16 of 16" in report.row_line("add", result, with_others=True)


def test_small_inputs_take_turns_with_copies_of_the_same_layout(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 1000)
    inputs = timing.outsizing_l2((torch.zeros(10, 10).T,))
    assert len({x.data_ptr() for (x,) in inputs}) == 3
    assert {x.stride() for (x,) in inputs} == {(1, 10)}


def test_rows_are_picked_by_the_start_of_their_names():
    assert len(table.rows_matching(["gemm"])) == 20
    assert table.rows_matching(["gemm-4096$", "back*64-causal"]) == ["gemm-4096", "backward-64-causal"]


def test_a_group_is_summed_up_beside_its_targets():
    results = {"gemm-1024": {"ratio": 0.8}, "gemm-2048": {"ratio": 1.8}, "conv-28x28x256": {"error": "wrong"}}
    gemm, convolution = (report.summary_line(summary).split() for summary in report.summaries(results))
    assert gemm == ["GEMM", "2/20", "1.20", "1.00", "0.80", "0.90", "MISSED"]
    assert convolution[-3:] == ["MISSED", "(1", "failed)"]


@pytest.fixture
def results_file(tmp_path):
    timed = {"unit": "TFLOP/s", "tilec": 800, "peer": 640, "ratio": 1.25, "peer_name": "cuBLAS"}
    rows = {"gemm-4096": timed | {"others": {"Triton": 700}}, "gemm-8192": {"error": "wrong"}}
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"machine": "A GPU", "groups": report.summaries(rows), "rows": rows}))
    return path


def test_the_tables_show_the_failures_too(results_file, capsys):
    assert plot.main([str(results_file)]) == 0
    printed = capsys.readouterr().out
    assert "| GEMM (1 failed) | cuBLAS | 2 | 1.25 | 1.25 |" in printed
    assert "| `gemm-4096` | cuBLAS | TFLOP/s | 800 | 640 | 700 | 1.25 |" in printed
    assert "| `gemm-8192` | failed |" in printed


def test_equal_results_give_an_equal_plot(results_file):
    pytest.importorskip("matplotlib")
    first, second = (plot.svg(json.loads(results_file.read_text())) for _ in range(2))
    assert first == second and b"GEMM / cuBLAS" in first


# With `eval` to measure, a row's name is its code, and the child process need not import PyTorch.
def test_a_row_that_raises_or_dies_does_not_stop_the_others():
    rows = ["__import__('os')._exit(1)", "1 // 0", "{'ratio': 1}"]
    died, raised, fine = (result for _, result in isolation.measure_apart(eval, rows, patience=300))
    assert died == {"error": "the process died"}
    assert raised["error"].startswith("ZeroDivisionError")
    assert fine == {"ratio": 1}


def test_a_row_that_hangs_is_given_up():
    ((_, result),) = isolation.measure_apart(eval, ["__import__('threading').Event().wait()"], patience=0.1)
    assert result == {"error": "no end in 0.1 s"}
