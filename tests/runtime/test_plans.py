"""Running a launch plan."""

import itertools
import random
import struct

import numpy as np
import pytest

import tilec
from tests.runtime import handwritten
from tilec import dtypes
from tilec.abi import plan
from tilec.abi.plan import MapShape
from tilec.reference.elementwise import evaluate_map
from tilec.runtime.binding import scalars
from tilec.runtime.binding.arguments import bind
from tilec.runtime.binding.constants import describe_tensors
from tilec.runtime.launch.schedule import Pending, make_schedule

X = np.arange(15, dtype=np.float32).reshape(3, 5)


@pytest.fixture
def shift(monkeypatch, backend):
    return handwritten.shift_kernel(monkeypatch).using(backend=backend)


def schedule_of(*steps, x=X):
    kernel = tilec.loads(handwritten.SOURCE).shift
    named = {"x": x, "by": 0.5, "times": 3}
    arrays = describe_tensors(kernel.declaration, named)
    binding = bind(kernel.declaration, kernel.kernel_cache.instance({}).signature, named, arrays)
    return make_schedule(plan.Compiled("sm_90a", "", b"", steps), binding, multiprocessors=7)


def launch(*arguments, blocks=1):
    return plan.Launch("k", blocks, 32, 0, arguments)


@pytest.mark.parametrize("times", [0, 1, 3])
def test_loops_and_temps(shift, times):
    assert np.array_equal(shift(X, 0.5, times), X + 0.5 * times)


@pytest.mark.parametrize(
    "x", [X.T, X[::-1, ::-2], np.broadcast_to(X[0], (4, 5)), X[1:, 1:], X[:1], X[:, :1], X[:0], X[:, :0]]
)
def test_any_strides_are_read_and_written(shift, x):
    whole = np.full((2 * x.shape[0], 3 * x.shape[1]), np.nan, np.float32)
    y = whole[::-2, 1::3]
    assert shift(x, 1, 1, y=y) is y
    assert np.array_equal(y, x + 1)
    assert np.isnan(whole).sum() == whole.size - y.size


def test_a_failed_requirement_comes_before_any_write(shift):
    y = np.zeros_like(X)
    with pytest.raises(tilec.ArgumentError, match="too many times") as caught:
        shift(X, 1, 10, y=y)
    assert caught.value.source_line.strip().startswith("require")
    assert not y.any()


def test_the_simulator_names_the_tensor_that_is_overrun(monkeypatch):
    kernel = handwritten.shift_kernel(monkeypatch, (handwritten.add("x", "y", 0.0, blocks=4),))
    with pytest.raises(tilec.ExecutionError, match=r"out of bounds.*`x`"):
        kernel.using(backend="sim")(X, 1, 1)


def test_the_simulator_reports_progress(monkeypatch):
    told = []
    kernel = handwritten.shift_kernel(monkeypatch).using(
        backend="sim", progress=lambda *now: told.append(now)
    )
    kernel(X, 1, 0)
    assert told.count(("add", 3, 3)) == 2


def test_branches_and_launches_of_no_blocks():
    schedule = schedule_of(
        plan.Assign("$blocks", "min", "i64", "i64", (plan.MULTIPROCESSORS, 100)),
        plan.Branch(False, (launch(blocks=1),), (launch(blocks="$blocks"),)),
        launch(blocks=0),
        launch(blocks=-2),
    )
    assert [ready.blocks for ready in schedule.launches] == [7]


def test_a_temp_in_a_loop_gets_the_most_that_any_trip_needs():
    body = plan.Temp("$t", "f16", ("$i", 9)), launch(plan.Stride("$t", 0), *map(plan.Address, ("$t", "$u")))
    schedule = schedule_of(plan.Temp("$u", "u8", (1,)), plan.Loop("$i", 1, 4, 1, body))
    assert schedule.temps == {"$t": (0, 3 * 32), "$u": (256, 16)}
    assert schedule.launches[0].arguments[0] == struct.pack("<q", 32)


def test_a_chain_of_temps_needs_room_for_two_but_in_a_loop_for_all():
    names = ["x", *(f"${i}" for i in range(6)), "y"]
    temps = [plan.Temp(name, "u8", (1024,)) for name in (*names[1:-1], "$unused")]
    chain = tuple(launch(plan.Address(a), plan.Address(b)) for a, b in itertools.pairwise(names))
    assert schedule_of(*temps, *chain).workspace_bytes == 2 * 1024
    assert schedule_of(*temps, plan.Loop("$i", 0, 2, 1, chain)).workspace_bytes == 6 * 1024


def test_temps_that_live_at_once_share_no_byte():
    dice = random.Random(0)
    for _ in range(100):
        temps = [plan.Temp(f"${i}", "u8", (dice.choice([0, 1, 256, 300, 1000]),)) for i in range(6)]
        uses = [{temp.tensor for temp in dice.sample(temps, 2)} for _ in range(6)]
        steps = [launch(*map(plan.Address, sorted(used))) for used in uses]
        schedule = schedule_of(*temps, *steps, plan.Report("$0", ()))
        for now in range(len(uses)):
            live = {"$0"} | set().union(*uses[: now + 1]) & set().union(*uses[now:])
            taken = [byte for at, size in map(schedule.temps.get, live) for byte in range(at, at + size)]
            assert len(set(taken)) == len(taken) >= sum(t.shape[0] for t in temps if t.tensor in live)
            assert max(taken, default=-1) < schedule.workspace_bytes


def test_arguments_are_packed_as_the_plan_describes():
    arguments = plan.Stride("x", 0), plan.Scalar(-3, "i8"), plan.Scalar("by", "bf16"), plan.Scalar("N", "i64")
    (ready,) = schedule_of(launch(*arguments), x=X[::-1]).launches
    assert ready.arguments == (struct.pack("<q", -20), b"\xfd\0\0\0", b"\0\x3f\0\0", struct.pack("<q", 5))


def test_a_tensor_map_gets_a_valid_stride_for_an_axis_of_length_one():
    (ready,) = schedule_of(launch(plan.TensorMap("x", (1, 0), (8, 1), 0)), x=X[:1]).launches
    assert ready.arguments == (Pending("x", MapShape(4, (5, 1), (32,), (8, 1), 0)),)


@pytest.mark.parametrize("step", [launch(blocks=1 << 31), plan.Temp("$t", "f32", (-1,))])
def test_impossible_steps_are_refused(step):
    with pytest.raises(tilec.ArgumentError, match=r"blocks|shape"):
        schedule_of(step)


@pytest.mark.parametrize("kind", ["add", "sub", "mul", "floordiv", "cdiv", "mod", "min", "xor", "shl", "lt"])
@pytest.mark.parametrize("dtype", [dtypes.i32, dtypes.u32, dtypes.i64], ids=str)
def test_host_arithmetic_is_the_references(kind, dtype):
    low, high = dtype.limits
    values = [value for value in (low, -7, -1, 0, 2, 7, high) if value >= low]
    result = dtypes.bool_ if kind == "lt" else dtype
    for operands in ((a, b) for a in values for b in values):
        assert scalars.evaluate(kind, operands, dtype, result) == evaluate_map(kind, operands, dtype, result)


def test_host_arithmetic_on_floats_rounds_to_the_type():
    assert scalars.evaluate("div", (1.0, 3.0), dtypes.f32, dtypes.f32) == np.float32(1 / 3).item()
    assert scalars.evaluate("cast", (1e10,), dtypes.f32, dtypes.i32) == 2**31 - 1
