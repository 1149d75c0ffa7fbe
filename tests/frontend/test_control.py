"""Branches, loops, jumps and fns, against the same text run by Python."""

import random
import textwrap

import numpy as np
import pytest

from tests.frontend.harness import build, evaluate, run, same


def check_against_python(body, inputs=range(-2, 9)):
    """`body` is that of a function of the integer `n`, valid in both languages."""
    body = textwrap.indent(textwrap.dedent(body), "    ")
    names = {}
    exec(f"def f(n):\n{body}", names)
    kernel = "kernel k(x: i64[N], out y: i64[N]):\n grid i in range(N):\n  y[i] = f(x[i])"
    same(run(f"fn f(n):\n{body}\n{kernel}", x=list(inputs)), [names["f"](n) for n in inputs])


PROGRAMS = {
    "elif": "if n < 0: a = 1\nelif n < 3: a = n\nelse: a = -n\nreturn a",
    "early return": "if n < 0: return 5\na = n * 2\nif a > 6:\n if a > 10: return 7\n a += 1\nreturn a",
    "steps": "t = 0\nfor i in range(n, -3, -2): t = t * 3 + i\n"
    "for i in range(1, 9, n * n + 1): t += i\nreturn t",
    "while": "s = 0\nwhile n > 1:\n n = n // 2 if n % 2 == 0 else 3 * n + 1\n s += 1\nreturn s",
    "break": "t = 0\nfor i in range(2, 7):\n t += i\n if i >= n: break\n t *= 2\nreturn t",
    "while True": "t = 0\nwhile True:\n t += 1\n if t > 2:\n  if t > n: break\n  t += 1\n t += 2\nreturn t",
    "continue": "t = 0\nfor i in range(n):\n if i % 2: continue\n if i > 4: break\n t += i\nreturn t",
    "inner break": "t = 0\nfor i in range(3):\n for j in range(5):\n  if j == n: break\n  t += 1\n"
    " t *= 2\nreturn t",
    "and, or, not": "return (n > 1 and n < 5 or not n) + 10 * (n or 7) + 100 * (n and 3)",
    "tuples": "s = (0, (1, 2))\nfor i in range(n):\n a, (b, c) = s\n s = b, (c, a + c)\nreturn s[-1][1]",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_as_python(name):
    check_against_python(PROGRAMS[name])


def random_block(rng, depth, in_loop):
    def value():
        return rng.choice(["a", "b", "n", "2", "a + b", "b - n", "(a * 3) % 7", "a if b > n else 1"])

    def inner(head, in_loop=in_loop):
        return [head, *(f" {line}" for line in random_block(rng, depth - 1, in_loop))]

    lines = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.random() if depth else 1
        if kind < 0.4:
            lines += inner(f"if {rng.choice([f'({value()}) > ({value()})'] * 4 + ['True', 'False'])}:")
            lines += inner("else:") if rng.random() < 0.5 else []
        elif kind < 0.6:
            lines += [*inner(f"for i{depth} in range(({value()}) % 4):", True)]
        else:
            lines.append(f"{rng.choice('ab')} {rng.choice(['=', '+='])} {value()}")
    if rng.random() < 0.3:
        lines.append(rng.choice(["break", "continue"]) if in_loop else f"return {value()}")
    return lines


def test_random_programs_agree_with_python():
    rng = random.Random(0)
    for _ in range(60):
        check_against_python(
            "\n".join(["a, b = 1, n", *random_block(rng, 3, False), "return a * 100 + b"]), range(5)
        )


@pytest.mark.parametrize("trips", range(4))
def test_carried_tiles_swap(trips):
    source = """
    kernel k(trips: i32, out y: i64[2, 2]):
        grid:
            a, b = arange(2), arange(2) + 10
            for _ in range(trips):
                a, b = b, a
            y[:, :] = stack([a, b])
    """
    same(run(source, trips=trips), [[0, 1], [10, 11]][:: -1 if trips % 2 else 1])


def test_statements_take_effect_in_order():
    source = """
    kernel k(inout x: f32[M, N]):
        grid n in tiles(N):
            for i in range(M - 1):
                x[i + 1, n] = x[i, n] + 1
    """
    same(run(source, x=np.ones((5, 6), np.float32))[:, 5], [1, 2, 3, 4, 5])


def test_a_variable_that_starts_as_a_constant_takes_the_type_that_it_meets():
    source = """
    kernel k(x: f64[M, N], out y: f64[]):
        grid:
            total = 0
            for i in range(M):
                for j in range(N):
                    if x[i, j] > 0:
                        total += x[i, j]
            y[()] = total
    """
    same(run(source, x=[[0.1, -1], [0.2, 0]]), 0.1 + 0.2)


def test_a_loop_carries_only_what_it_changes():
    module, _ = build("""
    kernel k[scaled = False](x: f32[N], out y: f32[4]):
        grid:
            width, q, acc = 4, x[:4], zeros([4], f32)
            for i in range(N):
                if scaled:
                    width, q = 8, q * 2
                step = q + x[i : i + width]
                acc += step
            y[:] = acc
    """)
    assert [len(op.results) for op in module.walk() if op.name == "scf.for"] == [1]


def test_the_side_not_taken_does_not_run():
    source = """
    kernel k(x: i32[N], out calls: i32[] = 0, out y: f32[N, 2]):
        grid i in range(N):
            big = x[i] > 1 and atomic_add(calls[()], 1) >= 0
            y[i, :] = arange(2).to(f32) if big else -1
    """
    calls, y = run(source, x=[0, 5, 1])
    same(calls, 1)
    same(y, [[-1, -1], [0, 1], [-1, -1]])


def test_fns_take_any_values_and_may_shadow_builtins():
    definitions = """
    const SCALE = twice(1.5)
    fn twice(x): return 2 * x
    fn sum(tensor, f = twice, T = i32):
        rows, columns = tensor.shape
        return f(tensor[rows - 1, :]).to(T), columns
    """
    x = np.array([[1, 2], [3, 4]], np.float32)
    same(evaluate("sum(x_)[0] * SCALE", definitions, x=x), [18, 24], "f32")
    same(evaluate("sum(x_, T=u8, f=sqrt)[0]", definitions, x=x), [1, 2], "u8")
