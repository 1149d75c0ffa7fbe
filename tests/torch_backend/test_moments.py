"""Variances and norms, where the mean is far larger than the spread."""

import math

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

CONSTANTS = [0.1, 12345.678, -7.7e11, 1.2345e30, -3.3e38, 1e-30]
NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x.mT, [6], w, b).mT,
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
}


def constant_rows(compiler, length):
    return torch.tensor(CONSTANTS, device=compiler.device)[:, None].repeat(1, length)


@pytest.mark.parametrize("length", [10, 768])
def test_equal_elements_have_no_spread(compiler_with_sim, length):
    def moments(x):
        return *torch.var_mean(x, 1), x.std(1), x[0].std(), x[1].var(), F.layer_norm(x * 0.7, [length])

    x = constant_rows(compiler_with_sim, length).requires_grad_()
    variance, mean, *spreads = compiler_with_sim(moments)(x)
    assert torch.equal(mean, x[:, 0])
    assert not any(spread.any() for spread in (variance, *spreads))
    sum(spread.sum() for spread in (variance, *spreads)).backward()
    assert not x.grad.any()
    assert compiler_with_sim.left == {}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_equal_elements_is_its_bias(compiler_with_sim, name):
    norm, compiled, device = NORMS[name], compiler_with_sim(NORMS[name]), compiler_with_sim.device
    weight, bias = (torch.randn(6, device=device, requires_grad=True) for _ in range(2))
    seed, zeros = torch.randn(3, 6, 35, device=device), torch.zeros(3, 6, 35, device=device)
    at_zero = torch.autograd.grad(norm(zeros.requires_grad_(), weight, bias), (zeros, weight, bias), seed)
    for constant in CONSTANTS[1:5]:
        x = torch.full_like(zeros, constant, requires_grad=True)
        y = compiled(x, weight, bias)
        assert torch.equal(y, bias[:, None].expand_as(y))
        for got, expected in zip(torch.autograd.grad(y, (x, weight, bias), seed), at_zero):
            assert (got - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_representable_moments_are_exact(compiler_with_sim):
    steps = torch.arange(1.0, 200.0, device=compiler_with_sim.device)
    x = steps[:, None] * torch.tensor([1, 1, 1, 2, 3, 3, 3], device=steps.device)
    got = compiler_with_sim(lambda x: (*torch.var_mean(x, 1), x.std(1)))(x)
    torch.testing.assert_close(got, (steps * steps, 2 * steps, steps), rtol=0, atol=0)


def test_an_outlier_or_an_infinity_at_an_end_costs_no_digits(compiler_with_sim):
    x = torch.randn(5, 5000)
    x[0, 0], x[1, -1], x[2, 0], x[3], x[4] = 1e8, -1e8, math.inf, math.inf, x[4] + 1e4
    got = compiler_with_sim(lambda x: torch.var_mean(x, 1))(x.to(compiler_with_sim.device))
    expected = x.double().var(1).float(), x.double().mean(1).float()
    torch.testing.assert_close([y.cpu() for y in got], expected, rtol=2e-6, atol=0, equal_nan=True)


def test_a_norm_stays_in_the_kernel_that_computes_its_rows(compiler_with_sim):
    def embed(table, ids, scale):
        places = torch.arange(40, device=ids.device)
        return F.layer_norm(F.embedding(ids, table) * scale + places.sin(), [40])

    device = compiler_with_sim.device
    arguments = torch.randn(9, 40) + 3, torch.randint(9, (2, 7)), torch.rand(2, 1, 1)
    arguments = [x.to(device) for x in arguments]
    torch.testing.assert_close(compiler_with_sim(embed)(*arguments), embed(*arguments))
    assert "embedding" in compiler_with_sim.calls[-1]


def test_a_norm_of_a_product_with_equal_columns(compiler_with_sim):
    x, w = constant_rows(compiler_with_sim, 16).repeat(4, 1), torch.eye(16).repeat(1, 3)
    assert not compiler_with_sim(lambda x, w: F.layer_norm(x @ w, [48]))(x, w.to(x.device)).any()
