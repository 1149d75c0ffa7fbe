"""Kernels as people train with them, against PyTorch's autograd."""

import pytest

import tilec
from tilec.dialects import tile
from tilec.dialects.queries import ops_in

SOURCE = """\
kernel in_blocks(x: f32[M, N], w: f32[N], u: f32[M], out y: f32[M, N]):
    grid i in range(M), c in range(cdiv(N, 8)):
        y[i, c * 8 : c * 8 + 8] = log(x[i, c * 8 : c * 8 + 8]) / w[c * 8 : c * 8 + 8] * u[i]

kernel normed_blocks(x: f32[M, K], w: f32[K, 4], out y: f32[M, 4]):
    grid c in range(cdiv(M, 8)):
        v = x[c * 8 : c * 8 + 8, :]
        y[c * 8 : c * 8 + 8, :] = (v * rsqrt(sum(v * v, axis=1, keepdims=True))) @ w[:, :]

kernel gated[T = bf16](q: T[B, H, S, 16], k: T[B, H, S, 16], slope: f32[H], c: f32[], out o: T[B, H, S, 16]):
    grid b in range(B), h in range(H), m in tiles(S):
        acc = zeros([m, 16], f32)
        for n in tiles(m.stop):
            p = sigmoid(q[b, h, m, :] @ k[b, h, n, :].T * slope[h] + c[()])
            acc += where(m.index[:, None] >= n.index, p, 0).to(T) @ k[b, h, n, :]
        o[b, h, m, :] = acc

kernel rnn(x: f32[B, L, 16], w: f32[16, 16], out y: f32[B, L, 16]):
    grid m in tiles(B):
        h = zeros([m, 16], f32)
        for t in range(L):
            h = sin(x[m, t, :] + h @ w[:, :] / 8)
            y[m, t, :] = h

kernel swiglu(x: bf16[M, 2 * N], out y: bf16[M, N]):
    grid m in tiles(M), n in tiles(N):
        y[m, n] = silu(x[m, n]) * x[m, n + N]
"""


def two_steps(x, w):
    y = x.sin()
    y[:, 1] = (x[:, 1] + x[:, 0].sin() @ w / 8).sin()
    return y


# The inputs' shapes, and the same function in PyTorch.
CASES = {
    "in_blocks": ([(3, 13), (13,), (3,)], lambda x, w, u: x.log() / w * u[:, None]),
    "normed_blocks": ([(11, 5), (5, 4)], lambda x, w: x / x.norm(dim=1, keepdim=True) @ w),
    "rnn": ([(150, 2, 16), (16, 16)], two_steps),
    "gated": (
        [(3, 2, 150, 16), (3, 2, 150, 16), (2,), ()],
        lambda q, k, slope, c: (q @ k.mT * slope[:, None, None] + c).sigmoid().tril() @ k,
    ),
}


@pytest.fixture(scope="module")
def library():
    return tilec.loads(SOURCE)


@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(library, name, device):
    torch = pytest.importorskip("torch")
    (shapes, function), generator = CASES[name], torch.Generator().manual_seed(0)
    inputs = [(torch.rand(x, generator=generator) / 2 + 0.1).to(device).requires_grad_() for x in shapes]
    y = library[name](*inputs)
    dy = torch.rand(y.shape, generator=generator).to(device)
    expected = torch.autograd.grad(function(*(x.double() for x in inputs)), inputs, dy)
    torch.testing.assert_close(torch.autograd.grad(y, inputs, dy), expected, rtol=1e-4, atol=1e-4)


def test_a_scalar_that_is_summed_from_products_fills_the_gpu(library):
    explained = str(library.gated.grad(wrt="c").backward.explain(target="sm_90a", B=4, H=16, S=4096))
    assert "512 iterations" in explained and "wgmma" in explained


def test_the_halves_of_a_packed_tensor_are_stored_without_a_temp(library, device):
    torch = pytest.importorskip("torch")
    assert not ops_in(library.swiglu.grad().backward.ir(), tile.TempOp)
    x = torch.arange(78.0, device=device).view(3, 26).sin().bfloat16().requires_grad_()
    gate, up = x.float().chunk(2, dim=1)
    ours, theirs = (torch.autograd.grad(y.sum(), x) for y in (library.swiglu(x), gate * gate.sigmoid() * up))
    torch.testing.assert_close(ours, theirs)
