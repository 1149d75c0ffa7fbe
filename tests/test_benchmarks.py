"""The benchmarks' answers, reports and recovery from a broken row, none of which needs a GPU."""

import dataclasses
import json
import math
import multiprocessing
import re
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from benchmarks import ahead, compiling, drawn, isolation, measuring, plot, report, table, timing  # noqa: E402
from benchmarks.case import Data, wrong_elements  # noqa: E402
from benchmarks.field import drawn as drawn_field  # noqa: E402
from benchmarks.sweeping.jobs import Plan  # noqa: E402
from benchmarks.sweeping.progress import Progress  # noqa: E402
from tilec.tuning.records import Setting  # noqa: E402
from tilec.tuning.search import Trial, Tuned  # noqa: E402

SMALL = Data("cpu", longest=16)
RESTLESS = dataclasses.replace(timing.FULL, rest_seconds=0)
DRAWN_FIELD = {name: row for rows in drawn_field.rows(0, 4).values() for name, row in rows.items()}
ROWS = table.ROWS | DRAWN_FIELD
FIRST_OF_EACH_KIND = {
    (getattr(row, "func", row), getattr(row, "keywords", {}).get("causal"), name[-3:] == "-tn"): name
    for name, row in reversed(ROWS.items())
}.values()


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", FIRST_OF_EACH_KIND)
def test_each_kind_of_row_and_its_peer_agree_with_pytorch(name):
    torch.manual_seed(0)
    case = ROWS[name](SMALL)
    case.fill()
    expected = case.expected(*case.arguments)
    assert wrong_elements(case.answer(), expected, case.tolerance) is None
    for peer in filter(None, (case.peer if ", no " not in case.peer_name else None, case.compiled)):
        assert wrong_elements(peer(*case.arguments), expected, case.tolerance) is None


def test_every_example_has_a_row(examples):
    """Those of the other folders have benchmarks of their own."""
    files = [*examples.glob("*.tile"), *examples.glob("narrow/*.tile")]
    kernels = {name for file in files for name in re.findall(r"^kernel (\w+)", file.read_text("utf-8"), re.M)}
    assert kernels <= {ROWS[name](SMALL).kernel.name for name in FIRST_OF_EACH_KIND}


def test_a_wrong_answer_is_noticed():
    expected = torch.rand(12, 12) + 1
    answer = expected.clone()
    answer[3, 5] *= 1.01
    problem = wrong_elements((expected, answer), (expected, expected))
    assert problem.startswith("output 1: 1 of 144 elements are wrong; the first, at [3, 5]")
    assert wrong_elements(answer, expected, 1e-4).startswith("the relative error is")
    assert wrong_elements(torch.tensor([1 << 40]), torch.tensor([1 + (1 << 40)])).startswith("1 of 1")


@pytest.fixture
def stopped_clock(monkeypatch):
    """Graphs that do nothing, and a clock on which everything takes 2 ms."""

    def device_seconds(stream, work):
        work()
        return 0.002

    monkeypatch.setattr(timing, "device_seconds", device_seconds)
    stand_ins = {"current_stream": mock.Mock(), "CUDAGraph": mock.Mock(), "stream": mock.MagicMock()}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timing, "_capturing", lambda: (mock.Mock(), mock.Mock()))


def test_a_row_is_compiled_ahead_timed_and_printed(stopped_clock, monkeypatch, tmp_path):
    spawning = multiprocessing.get_context("spawn")  # a fork could deadlock on the threads of JAX's tests
    monkeypatch.setattr(ahead, "multiprocessing", mock.Mock(get_context=lambda _: spawning))
    rows = {"gemm-4096": table.ROWS["gemm-4096"]}
    blank = dataclasses.replace(SMALL, blank=True)
    binaries = compiling.Binaries(rows, blank, "sm_90a", tmp_path, 300, estimates=True)
    monkeypatch.setattr("tilec.compiler.compile_kernel", None)  # so only that binary can serve
    result = json.loads(json.dumps(measuring.measure("gemm-4096", rows, SMALL, binaries, False, RESTLESS)))
    assert result["tilec"] == pytest.approx(2 * 16**3 / 1e12 / (0.002 / 3))
    assert "TFLOP/s  1.00" in report.row_line("gemm-4096", result, with_others=False)
    assert 1 < result["estimated_microseconds"] < 20
    assert "on 0 of 1 rows; 0 have no" in report.estimates_line({"gemm-4096": result})


def test_a_row_with_its_own_pipeline_runs_the_binary_made_for_it(monkeypatch, tmp_path):
    row, blank = table.ROWS["sgemm-fma-4096"], dataclasses.replace(SMALL, blank=True)
    built = compiling._binary(row, blank, "sm_90a", None)
    monkeypatch.setattr(compiling, "Ahead", lambda *_: mock.Mock(result=lambda _: built))
    case = compiling.Binaries({"row": row}, blank, "sm_90a", tmp_path, 1).running("row", row(blank))
    assert case.kernel.compile(*case.arguments) is built


def test_a_further_column_that_is_wrong_is_named_and_not_timed(stopped_clock):
    others = {"Triton": lambda: [torch.sub], "torch.compile": lambda: [torch.neg, torch.add]}
    case = dataclasses.replace(table.ROWS["elementwise-add"](SMALL), others=others)
    binaries = mock.Mock(against=None, running=lambda name, case: case, estimated_seconds=lambda name: None)
    result = measuring.measure("add", {"add": lambda data: case}, SMALL, binaries, True, RESTLESS)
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
    assert gemm == ["GEMM", "2/20", "1.20", "1.00", "0.80", "-", "0.80", "0.90", "MISSED"]
    assert convolution[-3:] == ["MISSED", "(1", "failed)"]


@pytest.mark.parametrize(("slow", "met"), [(10, True), (11, False)])
def test_nine_in_ten_drawn_gemms_must_reach_their_target(slow, met):
    groups = table.drawn_groups(seed=0)
    results = {name: {"ratio": 0.9 if n < slow else 1.1} for n, name in enumerate(groups[1].rows)}
    (summary,) = report.summaries(results, groups)
    assert (len(results), summary["tenth"], summary["met"]) == (100, 1.1 if met else 0.9, met)


@pytest.mark.parametrize(("slow", "verdict"), [(2, "met"), (3, "MISSED")])
def test_the_default_must_be_near_the_tuners_best_on_18_of_20_gemms(slow, verdict, monkeypatch):
    group, binaries = table.drawn_groups(seed=0)[-1], mock.Mock(against=None, running=lambda _, case: case)
    untuned = iter([1.06] * slow + [1.04] * 20)
    trials = (Trial(Setting(), 1.0),) * 2
    monkeypatch.setattr("tilec.Kernel.tune", lambda *_, **__: Tuned(Setting(), 1.0, next(untuned), trials))
    results = {name: measuring.measure(name, group.rows, SMALL, binaries, False) for name in group.rows}
    assert report.summary_line(*report.summaries(results, [group])).split()[4::7] == ["20/20", verdict]


@pytest.mark.parametrize("draw", [drawn.gemms, drawn.row_kernels, drawn.attentions])
def test_a_seed_decides_the_shapes_and_a_count_only_how_many(draw):
    assert draw(1, 30)[:10] == draw(1, 10) != draw(2, 10)


def test_so_it_is_for_the_field():
    few, many, other = (drawn_field.rows(*draw) for draw in ((1, 3), (1, 9), (2, 3)))
    assert all([*many[kind]][:3] == [*few[kind]] != [*other[kind]] for kind in drawn_field.KINDS)


def test_gemms_are_drawn_as_documented():
    shapes = drawn.gemms(3, 3000)
    gradients, others = ([s for s in shapes if (s.layouts == "tn") == wanted] for wanted in (True, False))
    assert len(gradients) == 300 and all(2048 <= s.k <= 32768 and s.m % 8 == 0 for s in gradients)
    assert {s.layouts for s in others} == {"nn", "nt"}
    assert min(s.m for s in others) == 1 and 16000 < max(s.m for s in others) <= 16384
    assert sum(s.m <= 128 for s in others) / len(others) == pytest.approx(1 / 2, abs=0.03)
    widths = [width for s in others for width in (s.n, s.k)]
    assert all(512 <= width <= 20000 and width % 8 == 0 for width in widths)
    assert sum(width % 64 > 0 for width in widths) / len(widths) == pytest.approx(1 / 5, abs=0.02)


def test_rows_and_attention_are_drawn_as_documented():
    rows, attentions = drawn.row_kernels(3, 600), drawn.attentions(3, 600)
    assert all(64 <= s.n <= 262144 and 0 <= s.m * s.n - (1 << 27) < s.n for s in rows)
    assert sum(s.n % 2 for s in rows) == 200 and len({(s.kernel, s.n % 2) for s in rows}) == 8
    assert all(128 <= s.length <= 16384 and 4096 <= s.batch * s.length <= 32768 for s in attentions)
    assert {s.heads for s in attentions} == set(range(8, 33))
    assert len({(s.head, s.causal) for s in attentions}) == 8


def test_a_drawn_row_and_its_job_are_the_same_call():
    shapes = (drawn.attentions(0, 4), drawn.gemms(0, 10), drawn.row_kernels(0, 4))
    for group, of_group in zip(table.drawn_groups(0, 10), shapes):
        for shape in of_group:
            case = group.rows[f"drawn-{shape}"](Data("cpu", blank=True))
            ((trial,),) = Plan([shape.job()], "sm_90a").by_job
            arrays = list(trial.job.binding().arrays.values())
            assert case.kernel.name == trial.job.kernel
            for tensor, array in zip(case.arguments, arrays):
                assert (tensor.shape, tensor.nbytes) == (array.strided.shape, array.strided.span[1])
                assert math.prod(array.strided.strides) == math.prod(
                    s * tensor.itemsize for s in tensor.stride()
                )


def tiles(n, **more):
    return {0: {"@m": 128, "@n": n, "@k": 64, "warps": 8, **more}}


def test_a_sweep_compiles_a_choice_once_for_any_size_and_refuses_a_bad_job_alone():
    shapes = [drawn.Gemm(3, 512, 520, "nt"), drawn.Gemm(999, 4096, 8192, "nt"), drawn.Gemm(3, 512, 520, "nn")]
    jobs = [shape.job(choices=[tiles(64), tiles(128)], any_size=True) for shape in shapes]
    plan = Plan([*jobs, jobs[0] | {"transposed": ["w"]}], "sm_90a")
    assert [trial.binary for trial in plan.trials] == [0, 1, 0, 1, 2, 3]
    assert plan.refused == [
        {"job": 3, "kernel": "matmul", "problem": "ValueError: `matmul` has no tensor `w`"}
    ]


def test_a_sweep_gives_up_a_binary_that_fails_and_a_setting_that_fails_twice(tmp_path):
    choices = [tiles(n, multicast=blocks, swapped=0) for blocks in (2, 1) for n in (64, 128, 256)]
    plan = Plan(
        [drawn.Gemm(m, 512, 512, "nt").job(choices=choices, any_size=True) for m in (5, 900)], "sm_90a"
    )
    progress = Progress(plan, tmp_path / "timings.jsonl")
    for culprit, left in enumerate([[1, 2, 3, 4, 5], [3, 4, 5]]):
        progress.running.value = culprit
        assert progress.blame("it hangs")
        assert [trial.number for trial in progress.next_visit(range(6))[1]] == left
        assert progress.done[:6] == progress.done[6:]
    assert "two with multicast=2 failed" in (tmp_path / "timings.jsonl").read_text()
    assert not progress.blame("the process died")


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
