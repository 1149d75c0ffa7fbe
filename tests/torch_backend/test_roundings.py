"""What feeds a step function has the bits of eager PyTorch, whatever lies between."""

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional


def exactly(compiler, function, *arguments):
    arguments = [x.to(compiler.device) for x in arguments]
    got, expected = compiler(function)(*arguments), function(*(x.cpu() for x in arguments))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)
    return got


def paths(make, order):
    """`make` is called for each, since a value with several readers is rounded anyway."""
    yield make()
    yield torch.cat([make(), make()])
    yield make()[order]
    yield make().view(2, -1).T.contiguous()
    yield make()[:, None].expand(-1, 2).sum(1)
    yield make()[:, None] @ torch.ones(1, 3, dtype=make().dtype, device=order.device)
    yield F.pad(make(), (1, 1))
    yield make().flip(0)  # PyTorch runs these two
    yield torch.unbind_copy(make().view(2, -1))[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_product_is_rounded_before_it_is_added(compiler_with_sim, dtype):
    def function(a, b, order):
        pairs = (a * b).sum(-1) == 0, (a * b).sum(-1).any()
        return *pairs, *(y == 0 for y in paths(lambda: a[:, 0] * b[:, 0] + a[:, 1], order))

    eps = torch.finfo(dtype).eps
    a, b = (torch.tensor([row] * 6, dtype=dtype) for row in ([1 + eps, -1 - 2 * eps], [1 + eps, 1]))
    assert exactly(compiler_with_sim, function, a, b, torch.randperm(6))[0].all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_powers_and_numbers_are_rounded_as_on_that_device(compiler_with_sim, dtype):
    def results(x):
        return x**2, x**3, x**5, x**-2, x + 0.3, 0.3 - x, x * 0.3

    x = (torch.rand(256, device=compiler_with_sim.device) + 0.5).to(dtype)
    compiled = compiler_with_sim(lambda x, wanted: [y == z for y, z in zip(results(x), wanted)])
    assert [bool(same.all()) for same in compiled(x, results(x))] == [True] * 7


def test_steps_that_pytorch_runs_count_too(compiler_with_sim):
    def function(a, b, c):
        return (a * b + c).sort().values, (a * b + c) // 0.25, (a * b + c).frac(), (a * b + c).cumsum(0) > 1

    arguments = list(torch.randn(3, 64, device=compiler_with_sim.device).bfloat16())
    torch.testing.assert_close(compiler_with_sim(function)(*arguments), function(*arguments), rtol=0, atol=0)


def test_an_overflow_shows_in_a_test_for_it(compiler_with_sim):
    function = lambda x: ((x * x - x * x).isnan(), (x * x / x).isinf())  # noqa: E731
    assert all(exactly(compiler_with_sim, function, torch.tensor([300.0]).half()))


def test_a_quotient_before_a_step_is_exact(compiler_with_sim):
    def function(x, y, order):
        others = (y * y).sqrt().long(), ((y * y) ** 0.5).floor(), x / y == 7, (x / 7).floor()
        others += ((x.view(25, 16) @ torch.eye(16, device=x.device) / 7).floor(),)
        return *others, *(z.floor() for z in paths(lambda: x / y * 2, order))

    divisors = torch.arange(1.0, 401.0)
    exactly(compiler_with_sim, function, divisors * 7, divisors, torch.randperm(400))


def test_a_representable_result_is_exact(compiler_with_sim):
    def results(n, twos, tens):
        powers = 10**n, n.exp2(), twos**-2, (twos * twos).rsqrt(), (twos * twos) ** -0.5
        return *powers, twos.log2(), tens.log10(), tens * 3 / 3, twos.reciprocal()

    def function(*tensors):
        return *results(*tensors), torch.cat([y * 1024 for y in results(*tensors)]).floor()

    n = torch.arange(10.0)
    exactly(compiler_with_sim, function, n, 2**n, 10**n)


def test_log10_over_the_whole_range(compiler_with_sim):
    powers = torch.arange(-37.0, 39.0).double()
    x = torch.cat(
        [10**powers, 10 ** (powers + 0.47), torch.tensor([0, -1, torch.inf, 999999, 1.0001])]
    ).float()
    got = compiler_with_sim(torch.log10)(x.to(compiler_with_sim.device)).cpu()
    assert torch.equal(got[: len(powers)], powers.float())
    assert got[-2] < 6
    torch.testing.assert_close(got, x.double().log10().float(), rtol=1e-6, atol=0, equal_nan=True)
