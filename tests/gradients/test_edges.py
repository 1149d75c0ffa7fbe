"""Where a gradient could be wrong unnoticed: branches not taken, empty loops, guards, ties and kinks."""

import re
import textwrap

import numpy as np
import pytest

import tilec
from tests.fuzz.gradients import small_tiles
from tilec.api.inputs import complete_inputs
from tilec.checking.differences import Differences

HELPERS = """
fn segmented(f, g):
    return f[0] | g[0], where(g[0], g[1], f[1] + g[1])

fn compose(f, g):
    return f[0] * g[0], f[1] * g[0] + g[1]

fn better(f, g):
    return where(g[1] > f[1], g[0], f[0]), maximum(f[1], g[1])
"""
TYPES = {"x": "f32[M, N]", "z": "f32[M, N]", "w": "f32[N]", "u": "f32[M]", "count": "i32[M]"}
ROWS = {"u": np.float32([0.7, -1.2, 1.5, -0.3]), "count": np.int32([2, 0, 3, 1])}

# Each is the body of a grid over the rows `i`.
BODIES = {
    "a scan with flags first": "y[i, :] = scan(segmented, (z[i, :] > 0.5, x[i, :] ** 2))[1]",
    "a fold with positions first": """
        at, best = reduce(better, (arange(N), x[i, :]))
        y[i, :] = best * w[at] + at * z[i, :]""",
    "one sum on both sides of a branch": """
        if u[i] > 0:
            y[i, :] = x[i, :] * rsqrt(sum(x[i, :] ** 2))
        else:
            y[i, :] = z[i, :] * rsqrt(sum(x[i, :] ** 2))""",
    "a loop in a branch": """
        a = x[i, :]
        if u[i] > 0:
            for j in range(2):
                a = sin(a) * sqrt(u[i]) + z[i, j]
        y[i, :] = a""",
    "scans and sorts in a branch": """
        if u[i] > 0:
            a = x[i, :] * log(u[i])
            store(y[i, :], cumsum(a) + sort(a) * reduce(hypot, a) + prod(a), where=z[i, :] > 0)""",
    "reshapes in a branch": """
        if u[i] > 0:
            a = x[i, 0:4] * log(u[i])
            y[i, 0:4] = reshape(reshape(a, [2, 2]).T, [4]) + repeat(a[0:2], 2, 0) + a[arange(4) // 2]""",
    "the mean of no rows": """
        a = zeros([N], f32)
        for k in tiles(count[i]):
            a += sum(x[k, :] * w[:], axis=0) / count[i]
        y[i, :] = a""",
    "a recurrence of no steps": """
        a = x[i, :]
        for k in range(count[i]):
            a = sin(a) + w[:] * u[i] / count[i]
        y[i, :] = a""",
    "a loop over tiles in a while": """
        a, j = 0.0, 0
        while j < count[i]:
            for n in tiles(N, size=2):
                a = sin(a) + sum(x[i, n])
            j += 1
        y[i, 0] = a""",
    "a floor under a sum that is small": """
        e = exp(x[i, :] - (30 + u[i]))
        y[i, :] = 1e4 * e / maximum(sum(e), 1e-9)""",
    "a choice by another value's infinities": """
        e = where(where(z[i, :] > 0, 0, -inf) == -inf, w[:] ** 2, exp(x[i, :] - u[i]))
        y[i, :] = e / sum(e)""",
    "a fallback for masked rows": """
        s = where(u[i] > 0, x[i, :], -inf)
        top = max(s)
        y[i, :] = where(top == -inf, x[i, :] - mean(x[i, :]), exp(s - where(top == -inf, 0, top)))""",
    "a fallback for empty sums": """
        total = sum(where(u[i] > 0, exp(x[i, :]), 0))
        y[i, :] = where(total > 0, total, max(x[i, :]))""",
    "a mean with a sign": "c = x[i, :] - u[i]\ny[i, :] = c - sum(c) / (-N)",
}

# These are whole grids, in which the tiles' size decides where some of the work is done.
GRIDS = {
    "the diagonal apart": """
        grid m in tiles(M):
            top = full([m], -inf, f32)
            for k in tiles(m.start):
                top = maximum(top, max(x[m, :] @ z[k, :].T, axis=1))
            s = where(m.index[:, None] >= m.index, x[m, :] @ z[m, :].T, -inf)
            y[m, :] = maximum(top, max(s, axis=1))[:, None]""",
    "a sum less its surplus": """
        grid m in tiles(M):
            a = zeros([N], f32)
            for k in tiles(m.stop):
                a += sum(x[k, :] ** 2, axis=0)
            y[m, :] = sin(a - cumsum(x[m, :] ** 2, axis=0, reverse=True))""",
    "tiles of tiles": """
        grid m in tiles(M):
            for k in tiles(m.start, m.stop):
                y[k, :] = sin(x[k, :])""",
    "a break among tiles": """
        grid m in tiles(M):
            a = zeros([m, N], f32)
            for k in tiles(M):
                if k.start >= m.stop: break
                a += where(m.index[:, None] >= k.index, x[m, :] @ z[k, :].T, 0) @ z[k, :]
            y[m, :] = sin(a)""",
    "partial sums along each axis": """
        grid i in range(M), j in range(N):
            y[i, j] = sin(x[i, j] * w[j] * u[i] * w[0])""",
}


def kernel_of(body):
    inputs = ", ".join(f"{name}: {type}" for name, type in TYPES.items() if re.search(rf"\b{name}\[", body))
    body = textwrap.dedent(body)
    body = body if "grid" in body else "grid i in range(M):\n" + textwrap.indent(body, "    ")
    body = textwrap.indent(body, "    ")
    return tilec.loads(f"{HELPERS}kernel f({inputs}, out y: f32[M, N] = 0):\n{body}").f


@pytest.mark.parametrize("name", BODIES)
def test_against_finite_differences(name):
    kernel = kernel_of(BODIES[name])
    given = {key: x for key, x in ROWS.items() if f"{key}[" in BODIES[name]}
    findings = Differences(complete_inputs(kernel, {"M": 4, "N": 5, **given}, 0), kernel.grad()).findings()
    assert {finding.verdict for finding in findings.values()} == {"agrees"}, findings


@pytest.mark.parametrize("name", GRIDS)
def test_at_any_size_of_tiles(name):
    kernel = kernel_of(GRIDS[name])
    inputs = complete_inputs(kernel, {"M": 9, "N": 3}, 0)
    findings = Differences(inputs, kernel.grad(), tiling=small_tiles).findings()
    assert {finding.verdict for finding in findings.values()} == {"agrees"}, findings


@pytest.mark.parametrize(
    "lines",
    [
        ["y[m, 0] = max(x[m, :] @ z[:, :].T, axis=1)"],
        [
            "best = full([m], -inf, f32)",
            "for k in tiles(M): best = maximum(best, max(x[m, :] @ z[k, :].T, axis=1))",
            "y[m, 0] = best",
        ],
        ["s = x[m, :] @ z[:, :].T", "y[m, 0] = sum(where(s == scan(maximum, s, axis=1), s, 0), axis=1)"],
        ["s = x[m, :] @ z[:, :].T", "y[m, 0] = sum(where(s >= topk(s, 3)[0][:, 2][:, None], s, 0), axis=1)"],
    ],
)
def test_the_best_sum_is_found_though_another_stage_adds_in_another_order(lines):
    kernel = kernel_of("\n    ".join(["grid m in tiles(M):", *lines]))
    findings = Differences(complete_inputs(kernel, {"M": 50, "N": 77}, 0), kernel.grad()).findings()
    assert {finding.verdict for finding in findings.values()} == {"agrees"}, findings


def gradients(text, device):
    torch = pytest.importorskip("torch")
    x = torch.tensor(
        [[0.0, 1, 1, -1, 2, 2, 0.5], [0, 0, 0, 0, 0, 0, 0], [3, 3, -1, -1, 0, 1, 3]], device=device
    )
    z = torch.tensor([[0.0, 1, 2, -1, 0, 2, -0.5], [0, 1, -1, 2, 0, 0, 0.5], [3, 0, -1, 2, 0, 1, 3]]).to(x)
    kernel = kernel_of(f"a, b = x[i, :], z[i, :]\ny[i, :] = {text}")
    return torch, kernel, [x.requires_grad_(), z.requires_grad_()], torch.arange(21.0).view(3, 7).sin().to(x)


KINKS = {
    "abs(a) + maximum(a, b) + 2 * minimum(a, b)": lambda a, b: a.abs() + a.maximum(b) + 2 * a.minimum(b),
    "clip(a, 0, 1) + clip(a, b, None)": lambda a, b: a.clamp(0, 1) + a.clamp(b),
    "softplus(a) + copysign(a, b)": lambda a, b: a.logaddexp(0 * b) + a.copysign(b),
    "max(a) * min(b) + std(a)": lambda a, b: a.amax(1, True) * b.amin(1, True) + a.std(1, False, True),
    "max(cumsum(a * b))": lambda a, b: (a * b).cumsum(1).amax(1, True),
    "b / (1 + exp(-100 * a)) + 1 / (exp(44 * b) + 1)": lambda a, b: (
        b * (100 * a).sigmoid() + (-44 * b).sigmoid()
    ),
    "prod(a) + cumprod(b) + sort(a)": lambda a, b: a.prod(1, True) + b.cumprod(1) + a.sort(stable=True)[0],
}


@pytest.mark.parametrize("text", KINKS)
def test_ties_and_kinks_are_pytorchs(text, device):
    torch, kernel, inputs, dy = gradients(text, device)
    ours, theirs = (torch.autograd.grad(f(*inputs).expand_as(dy), inputs, dy) for f in (kernel, KINKS[text]))
    torch.testing.assert_close(ours, theirs)


def test_stop_gradient_stops_the_second_derivative_too(device):
    torch, kernel, inputs, dy = gradients("a * a * stop_gradient(a) * b", device)
    found = []
    for function in (kernel, lambda a, b: a * a * a.detach() * b):
        (first,) = torch.autograd.grad(function(*inputs), inputs[0], dy, create_graph=True)
        found.append(torch.autograd.grad(first.sum(), inputs))
    torch.testing.assert_close(*found)
