"""What a call from C runs: a tuning record's code, a pick by its sizes, and temps that share memory."""

import ctypes
import dataclasses
import json
from unittest import mock

import numpy as np
import pytest

import tilec
from tests.export.harness import STRICT, Exported, Status, aligned, run_tool
from tilec.abi.variant import NARROW_LIMIT
from tilec.cost import timing
from tilec.export import Export, export_c
from tilec.export.estimates import picking_in_c
from tilec.export.picks import picks_for
from tilec.export.text import block
from tilec.export.variants import MOST_BINARIES, _aligned, _menus, _unaligned
from tilec.hardware.targets import target_named
from tilec.tuning.records import Setting, key_of, records_in

DOUBLED = """
kernel f(x: f32[N], out y: f32[N]):
    tune SIZE = 256 in (64, 256)
    grid n in tiles(N, size=SIZE):
        y[n] = 2 * x[n]
"""
CHAIN = """
kernel reversed_sum(x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        y[n] = x[n] + x[N - 1 - n.index] + x[n.index * 7 % N]
kernel f(x: f32[N], rounds: i32, out y: f32[N]):
    temp a: f32[N]
    temp b: f32[N]
    temp c: f32[N]
    reversed_sum(x, y=a)
    reversed_sum(a, y=b)
    for _ in range(rounds):
        reversed_sum(b, y=c)
        reversed_sum(c, y=b)
    reversed_sum(b, y=y)
"""


@pytest.fixture
def tuned(tmp_path):
    """With records for odd lengths from 513 to 1024: one for the mock, and one for another GPU."""
    kernel = tilec.loads(DOUBLED).f.using(target="sm_90a", tuning=tmp_path / "f.tuning.json")
    variant = kernel.classify((), {"N": 1001}).variant
    for gpu, warps in (("Mock GPU", 2), ('other "GPU" */', 1)):
        setting = Setting((("SIZE", 64),), ((0, (("warps", warps),)),))
        records_in(tmp_path / "f.tuning.json").save(key_of("f", gpu, {}, variant), setting, {})
    return kernel


def test_a_record_serves_the_calls_that_it_would_in_python(tuned, tmp_path):
    exported = Exported(tmp_path, tuned)

    def is_tuned(length, threads=64):
        x, y = aligned(np.arange(length, dtype=np.float32)), aligned(np.zeros(length, np.float32))
        exported.run("f", x=x, y=y)
        np.testing.assert_array_equal(y, 2 * x)
        return exported.seen[0].launch[1:3] == (-(-length // 64), threads)

    assert [is_tuned(length) for length in (1001, 513, 1002, 1025)] == [True, True, False, False]
    for context, name in enumerate((b'other "GPU" */', b"a third"), 2):
        exported.mock("name", ctypes.c_char_p).value = name
        exported.enter(context)
        assert is_tuned(1001, threads=32) == (context == 2)


def test_records_that_do_not_apply_are_left_out(tuned, tmp_path):
    def header(kernel, numbers={}):  # noqa: B006
        return export_c("k", [Export(kernel, numbers, fallbacks=False)]).header

    assert header(tuned).count("tuned, on") == 2
    assert "tuned, on" not in header(tuned.using(tuning=False)) + header(tuned, {"SIZE": 256})
    path = tmp_path / "f.tuning.json"
    document = json.loads(path.read_text())
    document["records"][0]["stages"]["0"]["warps"] = 3
    document["records"][1]["variant"]["sizes"]["N"] = "1 to 2, 0}; int"
    path.write_text(json.dumps(document))
    with pytest.warns(tilec.TileWarning, match="is ignored"):
        assert "tuned, on" not in header(tuned)


def test_temps_that_are_never_alive_together_share_the_workspace(tmp_path):
    kernel = tilec.loads(CHAIN).f.using(
        target="sm_90a", pipeline=tilec.Pipeline.default().without("fuse-stages")
    )
    exported = Exported(tmp_path, Export(kernel, fallbacks=False))
    x, y = aligned(np.arange(64, dtype=np.float32)), aligned(np.zeros(64, np.float32))
    for rounds in (0, 2):
        assert exported.workspace("f", {"N": 64, "rounds": rounds}) == (Status.SUCCESS, 2 * 256)
        exported.run("f", x=x, y=y, rounds=rounds)
        np.testing.assert_array_equal(y, kernel.using(backend="ref", pipeline=None)(x, rounds))


@pytest.mark.parametrize("is_odd", [False, True])
def test_c_picks_nearly_what_the_model_would(examples, tmp_path, is_odd):
    call = tilec.load(examples / "matmul.tile").matmul.using(target="sm_90a").classify((), {})
    variant = (_unaligned if is_odd else _aligned)(call.instance.signature, call.variant, NARROW_LIMIT)
    (menu,), target = _menus(dataclasses.replace(call, variant=variant)), target_named("sm_90a")
    with mock.patch("tilec.export.picks._PROBES", 1024):
        picks, estimates = picks_for([menu], variant, MOST_BINARIES)
    body = [*picking_in_c(estimates, "MKN"), "return best;"]
    (tmp_path / "pick.c").write_text(
        "\n".join(["#include <math.h>", *block("int pick(const long long *sizes)", body)])
    )
    run_tool("gcc", *STRICT, "-shared", "-fPIC", "-o", "pick.so", "pick.c", "-lm", folder=tmp_path)
    pick = ctypes.CDLL(str(tmp_path / "pick.so")).pick
    table, losses = timing.table_of([dict(choice) for ((_, choice),) in picks]), []
    for numbers in (16 * 2 ** np.random.default_rng(1).uniform(0, 9, (60, 3)).round(1)).astype(int):
        sizes = dict(zip("MKN", (numbers // 16 * 16 + bool(is_odd)).tolist()))
        seconds = timing.seconds(menu.workload, table, sizes, target, target.card)
        losses.append(seconds[pick((ctypes.c_longlong * 3)(*sizes.values()))] / seconds.min())
    assert 1 < len(picks) <= MOST_BINARIES and np.mean(losses) < 1.03
    for extreme in (0, 1 << 62):
        assert pick((ctypes.c_longlong * 3)(*[extreme] * 3)) in range(len(picks))
