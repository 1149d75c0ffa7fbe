"""Reductions, scans, sorts, products and shape functions, against NumPy."""

import numpy as np
import pytest

from tests.frontend.harness import array, evaluate, run, same

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-3, 6, (2, 3, 4)).astype(np.int32)
AFFINE = """
fn compose(f, g):
    return f[0] * g[0], f[1] * g[0] + g[1]
"""


@pytest.mark.parametrize("function", ["sum", "prod", "mean", "max", "min", "argmax", "argmin", "any", "all"])
def test_reductions(function):
    x = X.astype(np.float64)
    for keywords in (
        "",
        "axis=0",
        "axis=-1, keepdims=True",
        "keepdims=True",
        *["axis=(0, 2)"] * ("arg" not in function),
    ):
        np.testing.assert_allclose(
            evaluate(f"{function}(x, {keywords})", x=x), eval(f"np.{function}(x, {keywords})")
        )


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [
        *[("sum(", 0), ("prod(", 1), ("mean(", np.nan), ("max(", -np.inf), ("min(", np.inf), ("argmax(", 0)],
        *[("any(", 0), ("all(", 1), ("reduce(maximum, ", 0)],
    ],
)
def test_over_nothing_a_reduction_gives_its_identity(reduction, expected):
    source = (
        f"kernel k(x: f32[M, N], out y: f32[M]):\n grid m in tiles(M):\n  y[m] = {reduction}x[m, :], axis=1)"
    )
    same(run(source, x=np.zeros((2, 0), np.float32)), [expected] * 2)


def test_nan_is_passed_on_and_the_first_of_equals_wins():
    x = array([[6, np.nan, 8], [5, 5, 1]], "f32")
    same(evaluate("max(x, axis=1)", x=x), [np.nan, 5])
    same(evaluate("argmax(x, axis=1)", x=x), [1, 0], "i64")
    same(evaluate("argmin(x, axis=1)", x=x), [1, 2])
    same(evaluate("minimum(x, 6)", x=x), np.minimum(x, 6))


def test_reduce_and_scan_keep_their_order():
    a, b = RANDOM.integers(-2, 3, 11), RANDOM.integers(-5, 5, 11)

    def recurrence(a, b):
        states = [0]
        for factor, term in zip(a, b):
            states.append(states[-1] * factor + term)
        return states[1:]

    same(evaluate("scan(compose, (a, b))[1]", AFFINE, a=a, b=b), recurrence(a, b))
    same(
        evaluate("scan(compose, (a, b), reverse=True)[1]", AFFINE, a=a, b=b),
        recurrence(a[::-1], b[::-1])[::-1],
    )
    same(evaluate("reduce(compose, (a, b), axis=0)[1]", AFFINE, a=a, b=b), recurrence(a, b)[-1])
    same(evaluate("reduce(compose, (a[:0], b[:0]), init=(1, 7))[1]", AFFINE, a=a, b=b), 7)


def test_a_combining_fn_may_branch_and_carry_flags():
    restart = """
    fn restart(a, b):
        if b[1]:
            return b
        return a[0] + b[0], a[1]
    fn add(a, b):
        return a + b
    """
    flags = array([0, 0, 1, 0, 1], "bool")
    same(
        evaluate("scan(restart, (x, f))[0]", restart, x=array([1, 2, 3, 4, 5], "i8"), f=flags),
        [1, 3, 3, 7, 5],
    )
    same(evaluate("reduce(add, f)", restart, f=flags), 2, "i32")


def test_sorts_are_stable_with_nan_largest():
    x = array([2, np.nan, -np.inf, 2, 7], "f16")
    same(evaluate("sort(x)", x=x), [-np.inf, 2, 2, 7, np.nan], "f16")
    same(evaluate("argsort(x)", x=x), [2, 0, 3, 4, 1])
    same(evaluate("argsort(x, descending=True)", x=x), [1, 4, 0, 3, 2])
    same(evaluate("topk(x, 3)[0]", x=x), [np.nan, 7, 2])
    same(evaluate("topk(x, 1, axis=1)[1]", x=X), np.argmax(X, 1, keepdims=True))


@pytest.mark.parametrize(
    "expression",
    [
        "x.T",
        "transpose(x, [1, 0, 2])",
        "take_along_axis(x, argsort(x[:1], axis=1), axis=1)",
        "take_along_axis(x[:1], argmax(x, axis=2, keepdims=True), axis=2)",
        *(
            f"reshape(x, {shape})"
            for shape in ("-1", [6, 4], [2, 3, 2, 2], [4, 6], [1, 2, 3, 1, 4], [3, -1, 2])
        ),
        "concat([x, x[:, :1] + 1, x], axis=1)",
        "stack([x, x + 1, x + 2], axis=-1)",
        "stack([x])",
        "repeat(x, 3, axis=1)",
        "repeat(x, 2)",
        "broadcast_to(x[0, :, :1], [2, 3, 5])",
        "full([2, 2], 7) + arange(2) + zeros([1])",
        "cumsum(x, axis=1)",
        "clip(abs(x), 1, 3)",
    ],
)
def test_as_numpy(expression):
    names = vars(np) | {"x": X, "argsort": lambda x, axis: np.argsort(x, axis, kind="stable")}
    same(evaluate(expression, x=X), eval(expression, names))


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((2, 3), (3,)), ((3,), (2, 3, 4)), ((2, 1, 2, 3), (5, 3, 4)), ((2, 0), (0, 3))]
)
def test_products_of_vectors_matrices_and_batches(a, b):
    a, b = (RANDOM.integers(-100, 100, shape).astype(np.int8) for shape in (a, b))
    same(evaluate("a @ b", a=a, b=b), a.astype(np.int32) @ b, "i32")


def test_reshape_and_pad_beside_a_range():
    source = """
    kernel k(x: i32[M, 4], out swapped: i32[M, 4], out pairs: i32[cdiv(M, 2), 4]):
        grid m in tiles(M, size=4):
            halves = reshape(x[m, :], [m, 2, 2])
            swapped[m, :] = reshape(stack([halves[:, :, 1], halves[:, :, 0]], axis=2), [m, 4])
            pairs[m.number * 2 + arange(2), :] = sum(reshape(pad(x[m, :], 100, axis=0), [2, 2, 4]), axis=1)
    """
    x = np.arange(20, dtype=np.int32).reshape(5, 4)
    swapped, pairs = run(source, x=x)
    same(swapped, x[:, [1, 0, 3, 2]])
    same(pairs, [x[0] + x[1], x[2] + x[3], x[4] + 100])


def test_print_shows_text_constants_and_values(capsys):
    run('kernel k(x: f32[N]):\n grid n in tiles(N):\n  print("{n}", n, x[n], x[0], 2, f32)', x=[1.5, 2])
    assert capsys.readouterr().out == "{n} 0:2 [1.5 2. ] 1.5 2 f32\n"
