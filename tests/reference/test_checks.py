"""What `ref` reports: races, memory that nothing wrote, assertions and requirements."""

import numpy as np
import pytest

from tests.frontend.harness import run, same
from tilec.errors import ArgumentError, ExecutionError


def run_grid(statement, y=None):
    source = f"kernel k(at: i64[N], out y: i32[N]):\n grid i in range(N):\n  {statement}"
    return run(source, at=[1, 0, 1], y=np.zeros(3, np.int32) if y is None else y)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("y[0] = 1", r"writes y\[0\], and another iteration of the grid writes it"),
        ("y[i] = y[i + 1]", r"writes y\[1\], and another iteration of the grid reads it"),
        ("y[i] = y[i - 1]", r"reads y\[0\], and another iteration of the grid writes it"),
        ("y[at[i]] += 1", r"reads y\[1\]"),
        ("store(y[0], y[0], where=i == 2)", r"writes y\[0\], and another iteration of the grid reads it"),
        ("store(y[at[:]], 1, where=i == 0)", r"writes y\[1\] more than once"),
        (
            "atomic_add(y[0], y[0])",
            r"reads y\[0\], and another iteration of the grid does an atomic_add on it",
        ),
        ("atomic_add(y[0], 1) if i else atomic_max(y[0], 1)", "does an atomic_max on it"),
    ],
)
def test_a_race_is_reported_with_its_element_and_place(statement, words):
    with pytest.raises(ExecutionError, match=f"race: this .*{words}") as caught:
        run_grid(statement)
    assert caught.value.line == 3


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("y[i] = 1; y[i] += y[i]", [2, 2, 2]),
        ("store(y[i], y[0] + 5, where=i > 0)", [0, 5, 5]),
        ("atomic_add(y[at[:]], 1)", [3, 6, 0]),
        ("y[N + at[:]] = 1", [0, 0, 0]),
    ],
)
def test_what_is_no_race(statement, expected):
    same(run_grid(statement), expected)


def test_a_stage_may_touch_what_an_earlier_one_wrote():
    source = """
    kernel k(out y: i64[N]):
        temp t: i64[N]
        grid n in tiles(N): t[n] = n.index
        grid n in tiles(N): y[n] = t[N - 1 - n]
    """
    same(run(source, N=6), [5, 4, 3, 2, 1, 0])


def test_reading_what_nothing_wrote():
    source = "kernel k(out y: f32[]):\n temp t: f32[2, 3]\n grid:\n  t[0, :] = 1\n  y[()] = sum(t[:, 1:])"
    with pytest.raises(
        ExecutionError, match=r"<string>:5:15: error: this reads t\[1, 1\], which nothing wrote"
    ):
        run(source)
    with pytest.raises(ExecutionError, match=r"atomic_add on y\[\(\)\], which nothing wrote\nhint: .*= 0"):
        run("kernel k(out y: f32[]):\n grid: atomic_add(y[()], 1)")


def test_returning_what_nothing_wrote_unless_the_caller_passed_it():
    source = "kernel k(out y: i32[5]):\n grid: y[::2] = 1"
    with pytest.raises(ExecutionError, match=r"nothing wrote y\[1\]: 2 of the 5 elements"):
        run(source)
    same(run(source, y=[9] * 5), [1, 9, 1, 9, 1])


def test_a_failed_assertion():
    with pytest.raises(ExecutionError, match="<string>:3:3: error: assertion failed: zero"):
        run_grid('assert at[i], "zero"')


def test_requirements_are_checked_before_any_stage_runs():
    source = 'kernel k(inout y: i32[N]):\n for r in range(3):\n  require r < N, "too short"\n  grid: y[r] = 1'
    y = np.zeros(2, np.int32)
    with pytest.raises(ArgumentError, match="too short"):
        run(source, y=y)
    same(y, [0, 0])
