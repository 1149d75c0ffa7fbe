"""Inputs for each example kernel at any sizes, and its answer in plain PyTorch or NumPy.

The answers are written against `xp`, either library, and take and give f32.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    kernel: str
    shapes: object  # sizes -> each input's shape, or for an integer input its values
    answer: object  # (xp, round to the element type, *inputs) -> the result
    usual: dict  # the sizes of the axes that a case does not set
    keywords: tuple = ()


def cuts(total, parts):
    """Uneven boundaries, with an empty part where there is room for one."""
    inner = np.sort(np.random.default_rng(total + parts).integers(0, total + 1, parts - 1))
    if parts > 2:
        inner[1] = inner[0]
    return np.array([0, *inner, total], np.int32)


def softmax(xp, x):
    e = xp.exp(x - xp.amax(x, -1)[..., None])
    return e / e.sum(-1)[..., None]


def attend(xp, q, k, v, causal):
    scores = q @ xp.swapaxes(k, -1, -2) / q.shape[-1] ** 0.5
    if causal:
        scores = xp.where(xp.tril(xp.ones_like(scores)) > 0, scores, -np.inf)
    return softmax(xp, scores) @ v


def attention(causal):
    def answer(xp, rounded, q, k, v):
        kv_heads = [head // (q.shape[1] // k.shape[1]) for head in range(q.shape[1])]
        return attend(xp, q, k[:, kv_heads], v[:, kv_heads], causal)

    return answer


def parts(starts):
    return [
        (i, slice(*ends)) for i, ends in enumerate(itertools.pairwise(starts.tolist())) if ends[0] < ends[1]
    ]


def packed_attention(xp, rounded, q, k, v, starts):
    sequences = [[xp.swapaxes(x[rows], 0, 1) for x in (q, k, v)] for _, rows in parts(starts)]
    return xp.concatenate([xp.swapaxes(attend(xp, *sequence, True), 0, 1) for sequence in sequences])


def grouped_matmul(xp, rounded, x, w, starts):
    return xp.concatenate([x[rows] @ w[i] for i, rows in parts(starts)])


def dense(xp, rounded, x, w, bias):
    h = rounded(x @ w) + bias
    erf = np.vectorize(math.erf, otypes=[np.float32]) if xp is np else xp.erf
    return 0.5 * h * (1 + erf(h / 2**0.5))


def gated_matmul(xp, rounded, x, w_gate, w_up):
    gate = x @ w_gate
    return gate * (0.5 + 0.5 * xp.tanh(gate / 2)) * (x @ w_up)


def logsumexp(xp, rounded, x):
    top = xp.amax(x, 1)
    return top + xp.log(xp.exp(x - top[:, None]).sum(1))


def attention_shapes(B, H, S):
    return [(B, H, S, 128), *[(B, 1 if H % 2 else H // 2, S, 128)] * 2]


PRODUCT = {"M": 200, "N": 264, "K": 136}
PROBLEMS = {
    "matmul": Problem("matmul", lambda M, N, K: [(M, K), (K, N)], lambda xp, _, a, b: a @ b, PRODUCT),
    "dense": Problem("dense", lambda M, N, K: [(M, K), (K, N), (N,)], dense, PRODUCT),
    "gated": Problem("gated_matmul", lambda M, N, K: [(M, K), (K, N), (K, N)], gated_matmul, PRODUCT),
    "batched": Problem(
        "batched_matmul",
        lambda B, M, N, K: [(B, M, K), (B, K, N)],
        lambda xp, _, a, b: a @ b,
        {"B": 3, "M": 70, "N": 136, "K": 72},
    ),
    "grouped": Problem(
        "grouped_matmul",
        lambda E, M, N, K: [(M, K), (E, K, N), cuts(M, E)],
        grouped_matmul,
        {"E": 4, "M": 300, "N": 136, "K": 75},
    ),
    "softmax": Problem(
        "softmax", lambda M, N: [(M, N)], lambda xp, _, x: softmax(xp, x), {"M": 9, "N": 1031}
    ),
    "logsumexp": Problem("logsumexp", lambda M, N: [(M, N)], logsumexp, {"M": 9, "N": 9000}),
    "attention": Problem("attention", attention_shapes, attention(False), {"B": 1, "H": 2, "S": 300}),
    "causal": Problem(
        "attention", attention_shapes, attention(True), {"B": 1, "H": 2, "S": 300}, (("causal", True),)
    ),
    "packed": Problem(
        "packed_attention",
        lambda B, H, S: [*[(S, H, 128)] * 3, cuts(S, B)],
        packed_attention,
        {"B": 4, "H": 2, "S": 500},
    ),
}


def make_inputs(problem, sizes, dtype):
    """Random, with a mean that is not 0, and small enough for f16 to hold any of the sums."""
    rng = np.random.default_rng(0)
    scale = sizes.get("K", 1) ** -0.25
    return [
        shape
        if isinstance(shape, np.ndarray)
        else ((rng.standard_normal(shape, np.float32) + 0.25) * scale).astype(dtype)
        for shape in problem.shapes(**sizes)
    ]
