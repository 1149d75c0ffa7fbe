"""Programs at a limit build, programs past it are refused, and no mutation of a program crashes."""

import random
import re
import warnings

import pytest

from tests.frontend.harness import build, refusal
from tilec.errors import ArgumentError, CompileError
from tilec.frontend import load_source


def kernel(body, definitions=""):
    lines = "".join(f"  {line}\n" for line in body.split("\n"))
    return f"{definitions}\nkernel k(inout x: f32[4], n: i64):\n grid:\n  t = x[:]\n{lines}  x[:] = t"


def calls(depth, body):
    chain = "".join(f"fn g{i}(t): return {body.format(f'g{i - 1}')}\n" for i in range(2, depth + 1))
    return kernel(f"t = g{depth}(t)", f"fn g1(t): return t + 1\n{chain}")


SCALED = {
    "brackets": (50, "brackets are nested more than 50", lambda n: kernel(f"t = {'(1 + ' * n}t{')' * n}")),
    "blocks": (
        48,
        "blocks are nested more than 50",
        lambda n: kernel("".join(f"{' ' * i}if n > {i}:\n" for i in range(n)) + " " * n + "t += 1"),
    ),
    "elifs": (49, "nested more than 50", lambda n: kernel("if n: t += 1" + "\nelif n: t += 1" * n)),
    "inlining": (50, "inlining is nested more than 50", lambda n: calls(n, "{}(t) + 1")),
    "operators": (200, "more than 200 operators", lambda n: kernel("t = t" + " + t" * n)),
    "signs": (200, "more than 200 operators", lambda n: kernel("t = " + "-" * n + "t")),
    "bits": (127, "128 bits", lambda n: kernel(f"t += 2 ** {n} >> {n}")),
    "rank": (8, "rank 8", lambda n: kernel(f"u = t[{'None, ' * (n - 1)}:]")),
}


@pytest.mark.parametrize("name", SCALED)
def test_a_limit_is_exact(name):
    limit, words, program = SCALED[name]
    assert build(program(limit))[1].name == "k"
    assert words in refusal(program(limit + 1)).message


EXPLOSIONS = {
    "source": ("#" * 2**20 + "\n", "1 MiB"),
    "doubling calls": (calls(40, "{0}({0}(t))"), "100,000 operations"),
    "doubling tuples": (kernel("a = 1\n" + "a = a, a\n" * 60), "100,000 operations"),
    "built-ins": (kernel("t += rand(1, n)\n" * 1000), "100,000 operations"),
    "power": (kernel("t += 10 ** 10 ** 10"), "128 bits"),
    "shift": (kernel("t += 1 << 10 ** 30"), "128 bits"),
    "digits": (kernel("t += " + "9" * 10_000), "128 bits"),
    "tile": (kernel("t = zeros([65536, 65536], f32)"), "neither registers nor shared memory"),
    "tensor rank": (f"kernel k(x: f32[{'N, ' * 9}]): pass", "rank 8"),
    "depth times length": (calls(50, "{}(t)" + " + 1" * 199), "nested more than 50"),
}


@pytest.mark.parametrize("name", EXPLOSIONS)
def test_what_would_explode_is_refused(name):
    source, words = EXPLOSIONS[name]
    assert words in refusal(source).message


def test_polynomials_do_not_explode():
    module, _ = build(kernel("i = n\n" + "i = (i + n) * (i // 3 + 1)\n" * 150 + "t = x[i : i + 4]"))
    assert sum(1 for _ in module.walk()) < 700


def mutated(text, words, rng):
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(rng.choice([1, 1, 2, 3])):
        i = rng.choice([i for i, token in enumerate(tokens) if not token.isspace() or rng.random() < 0.1])
        alike = [word for word in words if word.isidentifier() == tokens[i].isidentifier()]
        tokens[i : i + 1] = rng.choice([[], [tokens[i]] * 2, *[[rng.choice(alike)]] * 6])
    return "".join(tokens)


def test_mutated_examples_raise_only_our_errors(examples):
    texts = [
        path.read_text(encoding="utf-8") for path in (examples / "attention.tile", examples / "softmax.tile")
    ]
    texts = [re.sub(r'(?s)""".*?"""|#[^\n]*', "", text) for text in texts]
    words = sorted({*re.findall(r"\w+|\S", "".join(texts)), "None", "inf", "-1", "()", "...", "**", "1e99"})
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        try:
            with warnings.catch_warnings(action="ignore"):
                program = load_source(mutated(rng.choice(texts), words, rng))
                for name in program.declarations:
                    program.build(name, {})
            outcomes.add("built")
        except (CompileError, ArgumentError) as error:
            assert error.source_line is not None
            outcomes.add("refused")
    assert outcomes == {"built", "refused"}
