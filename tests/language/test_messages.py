"""`print` and `assert` say the same on every backend."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec.abi.plan import Report


def test_every_kind_of_value_prints_as_numpy_does(kernel, capsys):
    show = kernel("""
        kernel show(x: f32[M, N], scale: f16, big: u64):
            grid m in tiles(M, size=4):
                t = x[m, :]
                print("rows {}", m, "of", (M, f32), scale, big, M > 2)
                print(t)
                print(t.T.to(bf16), t[0].to(i8), t[:, 0] > 0, t[0, 1].to(f64), t[0, :0], t[0].to(f8e5m2))
    """)
    x = np.arange(15, dtype=np.float32).reshape(3, 5) * 1.1 - 4
    x[2, 2] = np.nan
    show(x, 0.1, 2**64 - 1)
    last = x.T.astype(ml_dtypes.bfloat16), x[0].astype(np.int8), x[:, 0] > 0, float(x[0, 1]), "[]"
    assert capsys.readouterr().out == (
        f"rows {{}} 0:3 of (3, f32) 0.1 {2**64 - 1} True\n{x}\n"
        f"{' '.join(map(str, last))} {x[0].astype(ml_dtypes.float8_e5m2)}\n"
    )


def test_lines_keep_their_order_within_an_iteration_and_between_stages(kernel, capsys):
    kernel("""
        kernel count(n: i64):
            grid i in range(n):
                for j in range(i):
                    if j != 1:
                        print(i, j)
            for turn in range(2):
                grid:
                    print("turn", turn)
    """)(6)
    *lines, first_turn, second_turn = capsys.readouterr().out.splitlines()
    assert sorted(lines, key=lambda line: line[0]) == [
        f"{i} {j}" for i in range(6) for j in range(i) if j != 1
    ]
    assert (first_turn, second_turn) == ("turn 0", "turn 1")


def test_what_the_report_has_no_room_for_is_counted(kernel, backend, capsys):
    rows = Report.LOG_WORDS // 4096 + 2
    kernel("""
        kernel flood(n: i64):
            grid i in range(n):
                print(arange(4094))
    """)(rows)
    line = str(np.arange(4094))
    dropped = ["[2 more lines dropped: a call has room for 262144 printed values]"]
    assert capsys.readouterr().out.splitlines() == [line] * (rows - 2) + (
        [line] * 2 if backend == "ref" else dropped
    )


GUARDED = """
kernel guarded(x: i32[N], out y: i32[N]):
    grid:
        for i in range(N):
            print("at", i)
            assert x[i] < 100, "too large"
            assert x[i] >= 0, "négatif {}"
            y[i] = x[i]
"""


def test_the_first_failed_assert_is_raised_after_the_lines_before_it(kernel, capsys):
    guarded = kernel(GUARDED, check=True)
    with pytest.raises(tilec.ExecutionError) as caught:
        guarded(np.int32([1, -1, 500]))
    error = caught.value
    assert (error.message, error.line, error.column) == ("assertion failed: négatif {}", 7, 13)
    assert "assert x[i] >= 0" in str(error)
    assert capsys.readouterr().out == "at 0\nat 1\n"
    assert guarded(np.int32([1, 2, 3])).tolist() == [1, 2, 3]


def test_compiled_code_ignores_assert_unless_it_is_checked(kernel, backend):
    if backend == "ref":
        with pytest.raises(tilec.ExecutionError, match="too large"):
            kernel(GUARDED)(np.int32([500]))
    else:
        assert kernel(GUARDED)(np.int32([500])).tolist() == [500]


def test_a_failed_assert_ends_the_loop_that_it_guards(kernel):
    halvings = kernel(
        """
        kernel halvings(x: i32[N], out y: i32[N]):
            grid i in range(N):
                value, steps = x[i], 0
                while value != 1:
                    assert steps < 40, "it never gets there"
                    value, steps = value // 2, steps + 1
                y[i] = steps
        """,
        check=True,
        step_budget=100_000,
    )
    assert halvings(np.int32([1, 9, 64])).tolist() == [0, 3, 6]
    with pytest.raises(tilec.ExecutionError, match="never gets there"):
        halvings(np.int32([8, 0, 64]))


def test_a_product_is_still_right_with_messages_in_its_loop(kernel, capsys):
    product = kernel(
        """
        kernel product(a: bf16[M, K], b: bf16[K, N], limit: f32, out c: f32[M, N]):
            grid m in tiles(M, size=128), n in tiles(N, size=32):
                acc = zeros([m, n], f32)
                for k in tiles(K, size=32):
                    print(k)
                    assert k.start < limit, "too deep"
                    acc += a[m, k] @ b[k, n]
                assert all(acc >= 0)
                print(acc)
                c[m, n] = acc
        """,
        check=True,
    )
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 5, (70, 72)), rng.integers(0, 5, (72, 8))
    expected = (a @ b).astype(np.float32)
    a, b = a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(product(a, b, 100), expected)
    assert capsys.readouterr().out == f"0:32\n32:64\n64:72\n{expected}\n"
    with pytest.raises(tilec.ExecutionError, match="too deep"):
        product(a, b, 50)


def test_messages_see_all_of_a_row_that_is_too_long_for_the_chip(kernel, capsys):
    x = np.arange(70_000, dtype=np.int32)
    with pytest.raises(tilec.ExecutionError, match="the last"):
        kernel(
            """
            kernel long(x: i32[N]):
                grid:
                    print(x[:] - max(x[:]))
                    assert all(x[:] < N - 1), "the last is too large"
            """,
            check=True,
        )(x)
    assert capsys.readouterr().out == f"{x - x.max()}\n"
