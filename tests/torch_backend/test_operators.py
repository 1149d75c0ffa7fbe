"""What PyTorch's samples of scatters, sorts, products and convolutions leave out."""

import math

import pytest

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn


def agree(compiler, function, *inputs, **tolerances):
    inputs = [x.to(compiler.device) for x in inputs]
    torch.testing.assert_close(compiler(function)(*inputs), function(*inputs), equal_nan=True, **tolerances)
    assert compiler.left == {}


@pytest.mark.parametrize("backend", ["ref", "sim"])
def test_the_last_write_to_an_element_wins_as_on_the_cpu(compiler_on, backend):
    def write(x, at, new):
        return x.index_put((at,), new), x.scatter(1, at.abs().expand(5, 4), new.T.repeat(2, 1)[:5])

    agree(compiler_on(backend), write, torch.randn(5, 3), torch.tensor([2, -1, 2, 1]), torch.randn(4, 3))


def test_every_write_to_an_element_adds(compiler_with_sim):
    def add(x, at, new):
        spread = at[:1].expand(6)
        return (
            x.index_add(0, at, new),
            x.index_add(0, spread, new[:1].expand(6, 3)),
            x.index_put((x > 0,), new[0, 0], True),
        )

    agree(compiler_with_sim, add, torch.randn(5, 3), torch.tensor([2, 4, 2, 1, 2, 4]), torch.randn(6, 3))


def test_a_scatter_out_of_range_is_an_error(compiler_on):
    with pytest.raises(IndexError, match="out of range"):
        compiler_on("ref")(lambda x, at: x.index_copy(0, at, x[:1]))(torch.ones(4, 2), torch.tensor([4]))


def test_the_gradient_of_a_large_table_sums_repeats_and_skips_padding(compiler_with_sim):
    gradient = lambda dy, ids: torch.ops.aten.embedding_dense_backward(dy, ids, 50, 3, False)  # noqa: E731
    agree(compiler_with_sim, gradient, torch.randn(2, 4, 8), torch.tensor([[7, 3, 49, 7], [0, 7, 3, 0]]))


def test_a_sort_orders_zeros_and_nan_as_pytorch_does(compiler_with_sim):
    x = torch.tensor([[0.0, -0.0, math.nan, 0.0, -math.inf, 2, -0.0, 2, math.nan]])
    agree(compiler_with_sim, lambda x: [x.sort(stable=True, descending=way) for way in (False, True)], x)


def test_a_grouped_product_and_its_gradients(compiler_with_sim):
    device = compiler_with_sim.device
    x, w = (torch.randint(-2, 3, shape).to(device, torch.bfloat16) for shape in [(48, 32), (4, 16, 32)])
    ends, dy = torch.tensor([5, 5, 30, 48], device=device).int(), x[:, :16].contiguous()
    inputs = x.requires_grad_(), w.requires_grad_()
    got = compiler_with_sim(lambda x, w: torch._grouped_mm(x, w.mT, ends))(*inputs)
    exact = torch.cat([part @ own.T for part, own in zip(x.split([5, 0, 25, 18]), w)])
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y, inputs, dy)) for y in (got, exact)), rtol=0, atol=0
    )
    assert compiler_with_sim.left == {}


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_product_of_8_bit_floats(compiler, by_rows):
    def product(a, b, scales, bias):
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        return torch._scaled_mm(a, b.T, *scales, bias, out_dtype=torch.bfloat16)

    a, b, bias = (
        torch.randint(-3, 4, shape).to(compiler.device, torch.bfloat16)
        for shape in [(16, 32), (48, 32), (48,)]
    )
    scales = [2.0 ** torch.randint(-2, 3, shape * by_rows, device=a.device) for shape in [(16, 1), (1, 48)]]
    exact = (a.float() @ b.float().T * scales[0] * scales[1] + bias).bfloat16()
    assert torch.equal(compiler(product)(a, b, scales, bias), exact)
    assert compiler.left == {}


def test_a_cast_to_8_bits_overflows_as_in_pytorch(compiler_with_sim):
    x = torch.tensor([0.3, 448, 464, 465, 57344, 61439, 61440, 1e30, math.inf, math.nan, 1e-3])
    casts = lambda x: [x.to(dtype).float() for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]  # noqa: E731
    agree(compiler_with_sim, casts, torch.cat([x, -x]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(16, 24, (3, 2), (2, 3), (1, 2)),
        lambda: nn.Conv2d(16, 8, 3, padding=1, dilation=2, bias=False),
        lambda: nn.ConvTranspose2d(16, 16, 3, 2, 1, output_padding=1),
    ],
    ids=["strided", "dilated", "transposed"],
)
def test_a_convolution_and_its_gradients(compiler, layer):
    layer, x = (
        layer().to(compiler.device).half(),
        torch.randint(-2, 3, (2, 16, 7, 9)).to(compiler.device).half(),
    )
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(torch.randint_like(parameter, -2, 3))

    def outcome(function):
        y = function(x.requires_grad_())
        return y, torch.autograd.grad(y, [x, *layer.parameters()], y.detach() % 3 - 1)

    torch.testing.assert_close(outcome(compiler(layer)), outcome(layer), rtol=0, atol=0)
    assert compiler.left == {}


def test_a_residual_network_stays_channels_last_and_fuses_its_norms(compiler):
    def unit(*sizes):
        return (
            nn.Sequential(nn.Conv2d(*sizes, bias=False), nn.BatchNorm2d(sizes[1])).to(compiler.device).eval()
        )

    stem, first, second, third = unit(3, 32, 3, 2, 1), unit(32, 16, 1), unit(16, 16, 3, 1, 1), unit(16, 32, 1)

    def network(x):
        x = F.max_pool2d(stem(x).relu(), 3, 2, 1)
        for _ in range(2):
            x = (x + third(second(first(x).relu()).relu())).relu()
        return x.mean((2, 3))

    with torch.no_grad():
        agree(compiler, network, torch.randn(2, 3, 26, 22), rtol=1e-4, atol=1e-5)
    stems = [name.split("_")[:2] for name in compiler.calls]
    assert stems.count(["convolution", "batch"]) == 6  # the last norm goes with the mean
    assert stems.count(["max", "pool2d"]) == 1


def test_a_window_of_a_cache_rolls_in_place(compiler):
    def step(cache, new):
        cache.copy_(cache.roll(-1, 1))
        cache[:, -1] = new
        cache[0].zero_()
        return torch.true_divide(cache, 2)

    cache, new = torch.randn(3, 7, 4, device=compiler.device), torch.randn(3, 4, device=compiler.device)
    torch.testing.assert_close((compiler(step)(ours := cache.clone(), new), ours), (step(cache, new), cache))
    assert compiler.left == {}
