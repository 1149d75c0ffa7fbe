"""Timing and tuning against the fake driver, whose clock a test sets. test_gpu.py runs this file apart."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

import tilec
from tests.runtime.on_fake_gpu import fake, installed, torch  # noqa: F401
from tilec.cli import main
from tilec.runtime.driver import Device, opened_device
from tilec.runtime.launch.stopwatch import device_seconds, samples_in_turn
from tilec.tuning import rig, search, workers

# ruff: noqa: F811

DOUBLE = """
kernel double(inout x: f32[N], out y: f32[N]):
    tune FACTOR = 2 in (2, 3)
    grid n in tiles(N):
        y[n] = x[n] * FACTOR
        x[n] += 1
"""
CHUNKED = """
kernel chunked(x: f32[N], out y: f32[N]):
    tune CHUNK = 128 in (128, 4096, 100)
    require CHUNK != 100
    example N = 2000
    grid n in tiles(N, size=CHUNK):
        y[n] = x[n] + 1
"""
X = np.arange(2000, dtype=np.float32)


@pytest.fixture(autouse=True)
def quick(fake, monkeypatch, tmp_path):
    load = Device.load

    def registering_load(device, compiled):
        fake.ptx_of_cubin[compiled.cubin] = compiled.ptx
        return load(device, compiled)

    monkeypatch.setattr(Device, "load", registering_load)
    monkeypatch.setattr(rig, "REST_SECONDS", 0)
    monkeypatch.setattr(search, "ROUND_CANDIDATES", 7)
    monkeypatch.setattr(workers, "MOST_WORKERS", 2)
    monkeypatch.chdir(tmp_path)
    yield
    assert fake.handles == {}


def command(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_the_fastest_right_setting_is_kept_and_later_calls_use_it(fake, torch, tmp_path):
    (tmp_path / "double.tile").write_text(DOUBLE)
    kernel = tilec.load("double.tile").double
    x, y = torch.on_gpu(X), torch.on_gpu(-X)
    kernel(torch.on_gpu(X), y=torch.on_gpu(X))
    usual = kernel.compile(x).launches[0].threads
    fake.cost = lambda function, threads: 0.5 if threads == usual // 2 else 1.0
    steps = []

    tuned = kernel.using(progress=lambda *step: steps.append(step)).tune(x, y=y, time_limit=600)

    assert (tuned.seconds, tuned.untuned_seconds) == (pytest.approx(5e-4), pytest.approx(1e-3))
    assert [str(t.setting) for t in tuned.trials if t.problem and "`y` is wrong" in t.problem] == ["FACTOR=3"]
    assert np.array_equal(x.values, X) and np.array_equal(y.values, -X)
    assert steps[-1] == ("double", len(steps) + 1, len(steps) + 1)
    assert tuned.path == tmp_path / "double.tuning.json"

    start = fake.clock
    kernel(x, y=y)  # like the call that it had prepared before
    assert fake.clock - start == 0.5 and np.array_equal(y.values, 2 * X)
    assert tilec.load("double.tile").double.compile(x).launches[0].threads == usual // 2
    assert kernel.using(tuning=False).compile(x).launches[0].threads == usual

    tuned.path.write_text(re.sub(r'"warps": \d+', '"warps": 3', tuned.path.read_text()))
    with pytest.warns(tilec.TileWarning, match="double.tuning.json is ignored: 3 warps"):
        assert np.array_equal(kernel.using()(torch.on_gpu(X)).values, 2 * X)


def test_the_command_tunes_a_constant_and_bench_uses_it(fake, tmp_path):
    (tmp_path / "chunked.tile").write_text(CHUNKED)
    fast = tilec.load("chunked.tile").chunked.compile(X, CHUNK=4096).ptx.count("st.global")
    fake.cost = lambda function, threads: 0.25 if function["ptx"].count("st.global") >= fast else 1.0
    output = command("tune chunked.tile --all --time-limit 600")
    assert "best: 250.0 µs, from 1000.0 µs (4.00x), with CHUNK=4096" in output
    assert "rejected  CHUNK=100" in output
    assert fake.allocations == {}
    assert "250.0 µs a call, tuned, tensors from memory" in command("bench chunked.tile")
    assert json.loads(command("bench chunked.tile --untuned --json"))["seconds"] == pytest.approx(1e-3)
    assert "1000.0 µs a call, untuned" in command("bench chunked.tile --without simplify")


def test_constants_are_not_trusted_once_the_source_has_changed(fake, tmp_path):
    (file := tmp_path / "chunked.tile").write_text(CHUNKED)
    fast = tilec.load(file).chunked.compile(X, CHUNK=4096).ptx.count("st.global")
    fake.cost = lambda function, threads: 0.25 if function["ptx"].count("st.global") >= fast else 1.0
    assert tilec.load(file).chunked.tune(X, time_limit=600).setting.constants == (("CHUNK", 4096),)
    file.write_text("# It's only a comment.\n" + CHUNKED.replace("+ 1", "+ 1  # and another"))
    assert tilec.load(file).chunked.compile(X).ptx.count("st.global") >= fast
    file.write_text(CHUNKED.replace("+ 1", "+ CHUNK"))
    with pytest.warns(tilec.TileWarning, match="the source has changed"):
        assert np.array_equal(tilec.load(file).chunked.using(backend="gpu")(X), X + 128)


def test_a_parameter_may_be_named_as_an_option(fake, tmp_path):
    source = CHUNKED.replace("out y: f32[N]", "out y: f32[N], time_limit: f32, self: f32 = 1")
    (tmp_path / "chunked.tile").write_text(source)
    assert "best: " in command("tune chunked.tile -D time_limit=-3 --time-limit 1e-9")


def test_with_no_time_the_untuned_kernel_stays(fake):
    tuned = tilec.loads(CHUNKED).chunked.tune(X[::-2], time_limit=1e-9)
    assert (str(tuned), tuned.path) == ("1000.0 µs; nothing beat the untuned kernel", None)


def test_bench_compares_with_the_limits_of_the_card(fake, examples):
    fake.cost = lambda function, threads: 0.02
    output = command(f"bench {examples}/matmul.tile -D M=64 -D N=64 -D K=128")
    assert output.splitlines() == [
        "matmul (M = 64, K = 128, N = 64) on Fake GPU, as sm_90a",
        "  time        20.0 µs a call, untuned, tensors from memory",
        "  arithmetic  0.05243 TFLOP/s, 1% of the card's 8",
        "  memory      2.048 GB/s, 0% of the card's 512",
        "  counted     1.049e+06 operations in `@`; 0.03277 MB read and 0.008192 MB written, "
        "each element once",
    ]


def test_the_timer_takes_turns_on_the_default_stream_as_the_benchmarks_use_it(fake):
    order = []

    def sampler(milliseconds):
        def work():
            order.append(milliseconds)
            fake.clock += milliseconds

        return lambda: device_seconds(0, work)

    with opened_device(0).activated():
        samples = samples_in_turn([sampler(1), sampler(4)], rounds=3, rest_seconds=0)
    assert samples == [[0.001] * 3, [0.004] * 3] and order == [1, 4, 4, 1, 1, 4]


def test_a_call_that_launches_nothing_cannot_be_timed(examples):
    assert "nothing to time" in command(f"bench {examples}/vector_add.tile -D N=0", status=1)
