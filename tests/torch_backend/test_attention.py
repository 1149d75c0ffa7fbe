import math

import pytest

import tilec

torch = pytest.importorskip("torch")
attend = torch.nn.functional.scaled_dot_product_attention


def mask_of(kind, queries, keys):
    rows, columns = torch.arange(queries)[:, None], torch.arange(keys)
    shown = {
        "triangle": rows >= columns,
        "window": (rows >= columns) & (rows < columns + 100) & ((rows != 140) | (columns != 70)),
        "padding": columns < torch.tensor([keys, 7]).view(2, 1, 1, 1),
        "rows": (rows % 5 != 0).expand(queries, keys),  # some queries see no key
        "scattered": torch.rand(2, 4, queries, keys) < 0.5,
    }
    if kind == "slopes":
        return torch.where(shown["triangle"], (columns - rows) / 16, -math.inf)
    return shown.get(kind)


def check(compiler, kind, dtype, queries=150, keys=270, widths=(32, 16), with_gradients=True, dynamic=False):
    """Against f64, with the query heads laid out as a model has them."""
    shapes = [(2, queries, 4, widths[0]), (2, keys, 2, widths[0]), (2, keys, 2, widths[1])]
    inputs = [(torch.randn(shape) + 0.2).to(dtype).transpose(1, 2) for shape in shapes]
    mask = mask_of(kind, queries, keys)

    def function(q, k, v, mask):
        return attend(q, k, v, mask, is_causal=kind == "causal", enable_gqa=True)

    def outcome(function, device, dtype):
        tensors = [x.to(device, dtype).requires_grad_(with_gradients) for x in inputs]
        masking = mask if mask is None else mask.to(device, dtype if mask.is_floating_point() else None)
        result = function(*tensors, masking)
        seed = torch.linspace(-1, 1, result.numel()).bfloat16().view(result.shape).to(result)
        gradients = torch.autograd.grad(result, tensors, seed) if with_gradients else ()
        return [x.detach().cpu().double() for x in (result, *gradients)]

    for got, exact in zip(
        outcome(compiler(function, dynamic=dynamic), compiler.device, dtype),
        outcome(function, "cpu", torch.float64),
    ):
        assert (got - exact).abs().max() <= (
            2e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        ) * exact.abs().max()
    assert "attention" in compiler.taken
    assert compiler.left == {}


@pytest.mark.parametrize("kind", ["none", "causal", "window", "padding", "rows", "scattered", "slopes"])
def test_attention_and_its_gradients(compiler, kind):
    check(compiler, kind, torch.float32)
    if compiler.device == "cuda":
        check(compiler, kind, torch.bfloat16, widths=(64, 64))


@pytest.mark.parametrize(("kind", "with_gradients"), [("triangle", True), ("slopes", False)])
def test_masked_attention_on_tensor_cores(compiler_on, kind, with_gradients):
    check(compiler_on("sim"), kind, torch.bfloat16, 144, 144, (64, 64), with_gradients)


def test_lengths_may_change(compiler):
    for queries, keys in [(20, 140), (131, 33)]:
        check(compiler, "triangle", torch.float32, queries, keys, dynamic=True)
    assert [report.direction for report in compiler.reports] == ["forward", "backward"]


def test_a_row_of_the_least_float_is_averaged(compiler_with_sim):
    q = torch.randn(1, 1, 20, 16, device=compiler_with_sim.device)
    mask = torch.zeros(20, 20, device=q.device)
    mask[3] = mask[:, 15:] = torch.finfo(torch.float32).min
    got = compiler_with_sim(lambda q, mask: attend(q, q, q, mask))(q, mask)
    torch.testing.assert_close(got, (q @ q.mT / 4 + mask).softmax(-1) @ q)


def test_layers_look_through_a_shared_mask_once(compiler):
    def layers(x, mask):
        for _ in range(3):
            x = attend(x, x, x, mask)
        return x

    x, mask = torch.randn(2, 20, 8, device=compiler.device), (torch.rand(20, 20) < 0.8).to(compiler.device)
    torch.testing.assert_close(compiler(layers)(x, mask), layers(x, mask), rtol=1e-4, atol=1e-5)
    assert [name.rpartition("_")[0] for name in compiler.calls] == ["mask_reach", *["attention"] * 3]


def test_a_learned_mask_gets_its_gradient_from_pytorch(compiler):
    q = torch.randn(1, 2, 8, 8, device=compiler.device, requires_grad=True)
    bias = torch.randn(1, 2, 8, 8, device=compiler.device, requires_grad=True)
    function = lambda q, bias: attend(q, q, q, bias).square().sum()  # noqa: E731
    gradients = (torch.autograd.grad(f(q, bias), (q, bias)) for f in (compiler(function), function))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    assert "attention" not in compiler.taken


def test_attention_is_found_in_pytorchs_modules_and_under_checkpointing(compiler):
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True, device=compiler.device)

    def block(x, padding):
        x = layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]
        return (
            torch.utils.checkpoint.checkpoint(lambda x: attend(x, x, x), x, use_reentrant=False)
            .square()
            .sum()
        )

    x = torch.randn(3, 7, 16, device=compiler.device, requires_grad=True)
    padding = (torch.arange(7) >= torch.tensor([[7], [4], [1]])).to(compiler.device)
    gradients = (torch.autograd.grad(f(x, padding), x) for f in (compiler(block), block))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    assert compiler.reports[0].taken["attention"] == 2
    assert compiler.left == {}


def written_out(q, k, v, mask):
    """In f32, where a large mask swallows a score. PyTorch's fused gradients lose the sum there."""
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return torch.ops.aten._safe_softmax(scores, -1) @ v


def check_extreme(compiler, compiled, q, k, v, mask=None):
    """A score's gradient is a difference of sums, so those of q and k are as noisy as k and q are large."""
    seed = torch.linspace(-1, 1, q.shape[-2] * v.shape[-1]).bfloat16().view(1, 1, -1, v.shape[-1])

    def outcome(function, device, dtype):
        tensors = [x.to(device, dtype).requires_grad_() for x in (q.clone(), k.clone(), v.clone())]
        masking = mask if mask is None else mask.to(device, dtype if mask.is_floating_point() else None)
        result = function(*tensors, masking)
        return [
            x.detach().cpu().float() for x in (result, *torch.autograd.grad(result, tensors, seed.to(result)))
        ]

    tolerance = 2e-5 if q.dtype == torch.float32 else 2 * torch.finfo(q.dtype).eps
    sizes = [1, max(1, float(k.abs().max())), max(1, float(q.abs().max())), 1]
    got, expected = outcome(compiled, compiler.device, q.dtype), outcome(written_out, "cpu", torch.float32)
    for ours, theirs, size in zip(got, expected, sizes):
        assert (ours - theirs).abs().max() <= tolerance * (size + theirs.abs().max())
    assert compiler.left == {}


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "kind"),
    [
        (torch.float32, 37, 70, "none"),
        (torch.float32, 1, 70, "none"),
        (torch.float32, 33, 1, "none"),
        (torch.float32, 37, 70, "slopes"),
        (torch.bfloat16, 70, 150, "triangle"),
    ],
    ids=str,
)
def test_scores_of_any_size(compiler_with_sim, dtype, queries, keys, kind):
    compiled, mask = compiler_with_sim(attend), mask_of(kind, queries, keys)
    q, k, v = (torch.randn(1, 1, length, 48) for length in (queries, keys, keys))
    if kind == "slopes":
        mask = mask * 1000
    for a, b in [(q * 3e4, k * 3e4), (q * 1e17, k * 1e17), (q.abs() * 3e15, k.abs() * -3e15)]:
        check_extreme(compiler_with_sim, compiled, a.to(dtype), b.to(dtype), v.to(dtype), mask)


def test_rows_that_a_mask_hides_whole(compiler_with_sim):
    q, k, v = (torch.randn(1, 1, length, 16) for length in (9, 140, 140))
    mask, least = torch.zeros(9, 140), torch.finfo(torch.float32).min
    for row, hiding in enumerate([-1e9, least, -math.inf]):
        mask[row] = mask[row + 3, :130] = mask[row + 6, 5:] = hiding
    check_extreme(compiler_with_sim, compiler_with_sim(attend), q, k, v, mask)


def test_a_finite_mask_hides_no_score_that_outweighs_it(compiler_with_sim):
    q, k, v = torch.ones(1, 1, 2, 16), torch.randn(1, 1, 140, 16), torch.randn(1, 1, 140, 16)
    k[..., -1, :], mask = 2.0**40, torch.zeros(2, 140)
    mask[:, 5:] = -1e9
    got = compiler_with_sim(attend)(*(x.to(compiler_with_sim.device) for x in (q, k, v, mask)))
    torch.testing.assert_close(got.cpu(), v[..., -1:, :].expand(1, 1, 2, 16))


def test_keys_that_are_masked_alike_share_the_gradient(compiler_with_sim):
    device = compiler_with_sim.device
    q, k, v = (torch.randn(1, 1, length, 8, device=device, requires_grad=True) for length in (1, 4, 4))
    compiler_with_sim(attend)(q, k, v, torch.full((1, 4), -1e9, device=device)).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 0.25))


def expanded(x, dim):
    shape = [*x.shape[: dim + 1], 2, *x.shape[dim + 1 :]]
    return x.unsqueeze(dim + 1).expand(shape).reshape(*shape[:dim], -1, *shape[dim + 2 :])


@pytest.mark.parametrize(
    ("repeat", "is_shared"),
    [
        (lambda x: expanded(x, 1).contiguous(), True),
        (lambda x: expanded(x.transpose(1, 2), 2).transpose(1, 2), True),
        (lambda x: x.repeat_interleave(2, dim=1), True),
        (lambda x: x.repeat(1, 2, 1, 1), False),  # another order of heads
        (lambda x: x.repeat_interleave(2, dim=1).mul_(2), False),
    ],
)
def test_repeated_heads_are_not_copied(compiler, repeat, is_shared):
    inputs = [torch.randn(2, heads, 5, 8, device=compiler.device) for heads in (4, 2, 2)]
    function = lambda q, k, v: attend(q, repeat(k), repeat(v), is_causal=True)  # noqa: E731
    torch.testing.assert_close(compiler(function)(*inputs), function(*inputs), rtol=1e-4, atol=1e-5)
    assert (len(compiler.calls) == 1) == is_shared


def test_the_gradients_of_a_band_far_from_the_diagonal(compiler):
    age = torch.arange(272)[:, None] - torch.arange(288)
    q, k, v = (torch.randn(1, 1, length, 16).bfloat16() for length in (272, 288, 288))
    check_extreme(compiler, compiler(attend), q, k, v, (age <= 129) & (age >= -1))


def test_the_gradients_of_wide_heads_of_f32_fit_the_chip(compiler):
    q, k, v = (torch.randn(1, 1, 65, 256).round() for _ in range(3))
    q[..., 0] = k[..., 0] = 128  # scores that are exact, and so large that the stages for those run
    check_extreme(compiler, compiler(attend), q, k, v)
    backward = compiler.reports[-1]
    name = next(name for name in backward.kernels if name.startswith("attention_backward"))
    assert tilec.loads(backward.kernels[name])[name].compile(target="sm_90a").launches


def test_one_query_a_head_with_a_mask_for_each(compiler_with_sim):
    q, k, v = (
        torch.randn(2, heads, n, 16).to(compiler_with_sim.device) for heads, n in [(6, 1), (2, 9), (2, 9)]
    )
    mask = (torch.rand(2, 6, 1, 9) < 0.7).to(q.device) | (torch.arange(9, device=q.device) == 0)
    function = lambda *tensors: attend(*tensors, enable_gqa=True)  # noqa: E731
    got = compiler_with_sim(function)(q, k, v, mask)
    torch.testing.assert_close(got, function(q, k, v, mask), rtol=1e-4, atol=1e-5)


def test_blocks_share_the_keys_of_a_few_queries(compiler):
    q, k, v = (torch.randn(1, 1, length, 16) for length in (4, 512, 512))
    mask = torch.zeros(4, 512)
    mask[1:] = -math.inf
    mask[1, 100:300], mask[2, 500:] = 0, torch.finfo(torch.float32).min
    check_extreme(compiler, compiler(attend), q, k, v, mask)
    assert "range(4)" in str(compiler.reports[0])
