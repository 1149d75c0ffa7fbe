"""Each example against an answer that owes nothing to tilec."""

import functools
import itertools
from pathlib import Path

import numpy as np
import pytest

import tilec
from tests.examples.problems import PROBLEMS, make_inputs
from tilec import dtypes
from tilec.comparing import compare

SIZES = (1, 1000, 1031, 4096)
TYPES = pytest.mark.parametrize("dtype", [dtypes.f16, dtypes.bf16], ids=str)


@functools.cache
def example(name):
    return tilec.load(Path(__file__).parents[2] / "examples" / f"{name}.tile")[name]


def assert_agrees(problem, dtype, got, expected):
    # These round on the way, so a difference in the last place of a sum can reach the result.
    rounds_midway = problem.kernel in ("attention", "packed_attention", "dense")
    comparison = compare(got, expected.astype(got.dtype), dtype if rounds_midway else None)
    assert comparison, str(comparison)


def widened(array):
    return array if array.dtype == np.int32 else array.astype(np.float32)


@TYPES
@pytest.mark.parametrize("name", PROBLEMS)
def test_agrees_with_numpy(name, dtype, backend):
    problem = PROBLEMS[name]
    inputs = make_inputs(problem, problem.usual, dtype.numpy)
    got = example(problem.kernel).using(backend=backend)(*inputs, **dict(problem.keywords))
    expected = problem.answer(np, lambda x: widened(x.astype(dtype.numpy)), *map(widened, inputs))
    assert_agrees(problem, dtype, got, expected)


def size_cases():
    """Every combination for matmul and softmax; otherwise each axis alone, and the matrix axes together."""
    for name, problem in PROBLEMS.items():
        axes = list(problem.usual)
        if name in ("matmul", "softmax"):
            cases = [dict(zip(axes, sizes)) for sizes in itertools.product(SIZES, repeat=len(axes))]
        else:
            cases = [{axis: size} for axis in axes for size in SIZES]
            cases += [{axis: size for axis in axes if axis in "MNK"} for size in SIZES if "M" in axes]
        for case in cases:
            short = {"S": 40} if "S" in axes and "S" not in case else {}  # keeps `ref` quick
            sizes = problem.usual | short | case
            yield pytest.param(name, sizes, id=f"{name}-{'-'.join(f'{k}{v}' for k, v in sizes.items())}")


@pytest.mark.gpu
@TYPES
@pytest.mark.parametrize(("name", "sizes"), list(size_cases()))
def test_agrees_with_pytorch_and_ref_at_awkward_sizes(name, sizes, dtype):
    torch = pytest.importorskip("torch")
    problem, narrow = PROBLEMS[name], {dtypes.f16: torch.float16, dtypes.bf16: torch.bfloat16}[dtype]
    kernel, keywords = example(problem.kernel), dict(problem.keywords)
    inputs = make_inputs(problem, sizes, dtype.numpy)
    wide = [torch.from_numpy(widened(array)).cuda() for array in inputs]
    result = kernel(*(x.to(narrow) if x.is_floating_point() else x for x in wide), **keywords)
    on_ref = kernel(*inputs, **keywords)
    got = result.float().cpu().numpy().astype(on_ref.dtype)
    assert_agrees(problem, dtype, got, on_ref)
    assert_agrees(
        problem, dtype, got, problem.answer(torch, lambda x: x.to(narrow).float(), *wide).cpu().numpy()
    )
