"""An infinity that no result shows stays out of the gradients, which are then PyTorch's."""

import pytest

import tilec
from tests.gradients.test_edges import kernel_of

torch = pytest.importorskip("torch")


def recurrence(a, b):
    h = [b[:, 0]]
    for t in range(1, a.shape[1]):
        h.append(h[-1] * a[:, t] + b[:, t])
    return torch.stack(h, 1)


def steps(a, b):
    for _ in range(2):
        a = (a * b).sin() + a
    return a


def rows_of(y):
    return y[:, None].expand(-1, 5)


# x and z are 4 by 5, so a slice of 8 reads zeros past the edge. `count` is 2, 0, 3, 1.
PAST_THE_EDGE = {
    "a scan": ("y[i, 0:8] = cumsum(log(x[i, 0:8]) * u[i])", lambda x, u: (x.log() * u[:, None]).cumsum(1)),
    "a running product": ("y[i, 0:8] = cumprod(u[i] / x[i, 0:8])", lambda x, u: (u[:, None] / x).cumprod(1)),
    "a recurrence": (
        "y[i, 0:8] = scan(compose, (u[i] / x[i, 0:8], log(z[i, 0:8])))[1]",
        lambda x, z, u: recurrence(u[:, None] / x, z.log()),
    ),
    "a scan of its own function": (
        "y[i, 0:8] = scan(hypot, u[i] / x[i, 0:8])",
        lambda x, u: (u[:, None] / x).square().cumsum(1).sqrt(),
    ),
    "a sort": (
        "y[i, 0:8] = sort(u[i] / x[i, 0:8])",
        lambda x, u: (u[:, None] / x).sort()[0],
    ),
    "a reshape": (
        "y[i, 0:8] = reshape(tanh(reshape(log(x[i, 0:8]) * u[i], [2, 4])), [8])",
        lambda x, u: (x.log() * u[:, None]).tanh(),
    ),
    "a flip": (
        "y[i, 0:8] = flip(flip(log(x[i, 0:8]) * u[i], 0) * 2, 0)",
        lambda x, u: x.log() * u[:, None] * 2,
    ),
    "a gather": (
        "y[i, 0:4] = (log(x[i, 0:8]) * u[i])[(arange(4) * 3) % 5]",
        lambda x, u: torch.nn.functional.pad((x.log() * u[:, None])[:, [0, 3, 1, 4]], (0, 1)),
    ),
    "a scatter": (
        "y[i, (arange(8) >= N) * 9 + arange(8) + count[i] * 0] = cumsum(x[i, 0] / (N - arange(8)))",
        lambda x, count: (x[:, :1] / (5 - torch.arange(5).to(x))).cumsum(1),
    ),
    "a loop's variable": (
        """
        a = log(x[i, 0:8]) * u[i]
        for j in range(2):
            a = sin(a / z[i, 0:8]) + a
        y[i, 0:8] = a""",
        lambda x, z, u: steps(x.log() * u[:, None], 1 / z),
    ),
    "a loop's trips": (
        """
        a = 0.0
        for j in range(8):
            a = a * u[i] + log(x[i, j])
            y[i, j] = a""",
        lambda x, u: recurrence(rows_of(u), x.log()),
    ),
    "a sum under a mask": (
        """
        r = u[i] / x[i, 0:8]
        is_real = (arange(8)[:, None] < N) & (arange(8) <= arange(8)[:, None])
        y[i, 0:8] = sum(where(is_real, r[:, None] * r, 0), axis=1)""",
        lambda x, u: u[:, None] / x * (u[:, None] / x).cumsum(1),
    ),
    "a product under a mask": (
        """
        grid:
            v = x[0:8, :] * rsqrt(sum(x[0:8, :] ** 2, axis=1, keepdims=True))
            s = where(arange(8)[:, None] >= arange(8), (z[0:8, :] * w[:]) @ v.T, 0)
            y[0:8, :] = s @ z[0:8, :]""",
        lambda x, z, w: (z * w @ (x / x.norm(dim=1, keepdim=True)).T).tril() @ z,
    ),
    "a scan of a product": (
        """
        grid:
            y[0:8, :] = cumsum(log(x[0:8, 0:4]) @ z[0:4, :], axis=0)""",
        lambda x, z: (x[:, :4].log() @ z).cumsum(0),
    ),
    "an infinite fill": ("y[i, 0:8] = load(x[i, 0:8], fill=-inf) * u[i]", lambda x, u: x * u[:, None]),
    "an infinite fill under a maximum": (
        "y[i, :] = max(cumsum(load(x[i, 0:8], fill=-inf) * u[i]))",
        lambda x, u: rows_of((x * u[:, None]).cumsum(1).amax(1)),
    ),
    "a row that is all masked": (
        """
        grid:
            s = where((arange(8)[:, None] < M) & (arange(8) < N), x[0:8, 0:8], -inf)
            y[0:8, 0:8] = cumsum(max(s, axis=1, keepdims=True) * w[0:8], axis=0)""",
        lambda x, w: (x.amax(1, True) * w).cumsum(0),
    ),
    "an exponential that overflows": (
        "y[i, 0:8] = exp(u[i] + 200 - 2000 * minimum(x[i, 0:8], 0.1))",
        lambda x, u: (u[:, None] + 0 * x).exp(),
    ),
    "a temp with padding": (
        """
        temp t: f32[M, 8]
        grid i in range(M):
            t[i, :] = log(x[i, 0:8]) * u[i]
        grid i in range(M):
            y[i, :] = sin(t[i, :N])""",
        lambda x, u: (x.log() * u[:, None]).sin(),
    ),
}

# Row 1 sums nothing, so its root has an infinite slope.
EMPTY_SUMS = {
    "a mask": "y[i, :] = sqrt(sum(where(arange(N) < count[i], x[i, :] * u[i], 0)))",
    "a loop": """
        a = 0.0
        for j in range(count[i]):
            a += x[i, j] * u[i]
        y[i, :] = sqrt(a)""",
    "a branch in a loop": """
        a = 0.0
        for j in range(N):
            if j < count[i]:
                a += x[i, j] * u[i]
        y[i, :] = sqrt(a)""",
    "an earlier stage": """
        temp t: f32[M]
        grid i in range(M):
            t[i] = sum(where(arange(N) < count[i], x[i, :] * u[i], 0))
        grid i in range(M):
            y[i, :] = sqrt(t[i])""",
    "an earlier stage's loop": """
        temp t: f32[M]
        grid i in range(M):
            a = 0.0
            for n in tiles(count[i]):
                a += sum(x[i, n] * u[i])
            t[i] = a
        grid i in range(M):
            y[i, :] = sqrt(t[i])""",
}


def compare(body, function, device):
    kernel, generator = kernel_of(body), torch.Generator().manual_seed(0)
    shapes = {"x": (4, 5), "z": (4, 5), "w": (5,), "u": (4,)}
    names = [p.name for p in kernel.declaration.parameters if p.name in shapes]
    inputs = [(torch.rand(shapes[x], generator=generator) + 0.5).to(device).requires_grad_() for x in names]
    counts = [torch.tensor([2, 0, 3, 1], dtype=torch.int32, device=device)] * ("count[" in body)
    y, dy = kernel(*inputs, *counts), torch.rand(4, 5, generator=generator).to(device)
    right = function(*(x.double() for x in inputs), *counts)
    torch.testing.assert_close(y, right.float(), rtol=1e-4, atol=1e-4)
    expected = torch.autograd.grad(right, inputs, dy)
    assert all(x.isfinite().all() for x in expected)
    torch.testing.assert_close(torch.autograd.grad(y, inputs, dy), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", PAST_THE_EDGE)
def test_an_infinity_past_the_edge(name, device):
    body, function = PAST_THE_EDGE[name]
    compare(body, function, device)


@pytest.mark.parametrize("name", EMPTY_SUMS)
def test_an_infinite_gradient_of_an_empty_sum(name, device):
    def root(x, u, count):
        return rows_of((x * u[:, None]).where(torch.arange(5).to(count) < count[:, None], 0).sum(1).sqrt())

    compare(EMPTY_SUMS[name], root, device)


def test_a_gradient_of_0_still_has_a_derivative(device):
    body, function = PAST_THE_EDGE["a running product"]
    x, u, dy = (torch.ones(shape, device=device) * by for shape, by in (((4, 5), 2), (4, 3), ((4, 5), 0)))
    found = []
    for f in (kernel_of(body), function):
        (du,) = torch.autograd.grad(f(x, u.requires_grad_()), u, dy.requires_grad_(), create_graph=True)
        found.append(torch.autograd.grad(du.sum(), dy))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "body",
    [
        "grid: y[:] = sum(x[:, :] * w[:], axis=0) / M",
        "grid: y[0:2] = sum(x[:, :] @ (w[:, None] * array([1, 2], f32)), axis=0) / M",
        "grid n in tiles(N):\n        for m in tiles(M): atomic_add(y[n], sum(x[m, n] * w[n], axis=0) / M)",
    ],
)
def test_the_mean_of_no_rows(body, device):
    kernel = tilec.loads(f"kernel f(x: f32[M, N], w: f32[N], out y: f32[N] = 0):\n    {body}").f
    w = torch.ones(5, device=device, requires_grad=True)
    kernel(torch.ones(0, 5, device=device), w).sum().backward()
    torch.testing.assert_close(w.grad, torch.zeros_like(w))


def test_the_entropy_of_a_subnormal_probability(device):
    p = torch.tensor([[0.5, 1e-20, 1e-40, 1e-42]], device=device, requires_grad=True)
    y = kernel_of("y[i, :] = x[i, :] * log(x[i, :])")(p)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), p)[0], p.double().log().float() + 1)
