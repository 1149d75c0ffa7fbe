"""`flex_attention`, against the same scores written out."""

import math

import pytest

import tilec

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")


@pytest.fixture(autouse=True)
def gradients_on_the_cpu(monkeypatch):
    """PyTorch refuses them for its own kernels' sake."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def written_out(q, k, v, score_mod, shown):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3])
    places = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
    scores = score_mod(scores, *places).where(shown(*places), -math.inf)
    return torch.ops.aten._safe_softmax(scores, -1) @ v, scores.logsumexp(-1)


def check(compiler, function, score_mod, shown, dtype, shapes, learned=(), with_gradients=True):
    inputs = [torch.randn(shape).to(compiler.device, dtype) for shape in shapes]

    def outcome(function, dtype):
        tensors = [x.to(dtype).requires_grad_(with_gradients) for x in inputs]
        result = function(*tensors)
        seed = torch.linspace(-1, 1, result.numel()).bfloat16().view(result.shape).to(result)
        return result, *(torch.autograd.grad(result, [*tensors, *learned], seed) if with_gradients else ())

    got = outcome(compiler(function), dtype)
    tolerance = 2e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    for ours, exact in zip(got, outcome(lambda *xs: written_out(*xs, score_mod, shown)[0], torch.float64)):
        assert (ours - exact).abs().max() <= tolerance * exact.abs().max()
    assert compiler.left == {}


def test_a_window_within_documents_with_slopes_and_a_cap(compiler_with_sim):
    device, length = compiler_with_sim.device, 300 if compiler_with_sim.backend != "sim" else 136
    slopes, document = torch.tensor([0.01, 0.1], device=device), torch.arange(length, device=device) // 280

    def score_mod(score, b, h, i, j):
        return 5 * torch.tanh(score / 5) + slopes[h] * (j - i)

    def shown(b, h, i, j):
        return (i >= j) & (i - j < 260) & (document[i] == document[j]) & (i != 7)

    mask = flex.create_block_mask(shown, None, None, length, length, device=device)
    function = lambda *xs: flex.flex_attention(*xs, score_mod, mask, enable_gqa=True)  # noqa: E731
    shapes = [(1, 2, length, 32), (1, 1, length, 32), (1, 1, length, 32)]
    dtype = torch.float32 if compiler_with_sim.backend == "ref" else torch.bfloat16
    check(
        compiler_with_sim,
        function,
        score_mod,
        shown,
        dtype,
        shapes,
        with_gradients=compiler_with_sim.backend != "sim",
    )
    assert [name.rpartition("_")[0] for name in compiler_with_sim.reports[0].calls][:2] == [
        "block_states",
        "flex_attention",
    ]


def test_scores_are_not_rounded_to_the_type_of_the_queries(compiler):
    score_mod, shown = lambda s, b, h, i, j: s + (j + torch.tensor(1000)), lambda b, *_: b >= 0
    function = lambda *xs: flex.flex_attention(*xs, score_mod)  # noqa: E731
    check(compiler, function, score_mod, shown, torch.bfloat16, [(1, 1, 8, 16)] * 3, with_gradients=False)


def test_lists_of_blocks_count_though_no_function_hides_the_others(compiler):
    blocks = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 1, 1]], device=compiler.device)
    lists = blocks.sum(1).int(), blocks.argsort(dim=1, descending=True, stable=True).int()
    mask = flex.BlockMask.from_kv_blocks(*(x[None, None] for x in lists), BLOCK_SIZE=16)
    function = lambda *xs: flex.flex_attention(*xs, block_mask=mask)  # noqa: E731
    shown = lambda b, h, i, j: blocks[i // 16, j // 16] == 1  # noqa: E731
    shapes = [(2, 2, 48, 16), (2, 2, 64, 16), (2, 2, 64, 16)]
    check(compiler, function, lambda score, *_: score, shown, torch.float32, shapes)


def test_a_learned_bias_and_keys_that_batches_share(compiler):
    bias = torch.randn(2, 20, 24, device=compiler.device, requires_grad=True)
    mask = flex.create_block_mask(lambda b, h, i, j: j <= i + b, 3, None, 20, 24, device=compiler.device)
    function = lambda *xs: flex.flex_attention(*xs, lambda s, b, h, i, j: s + bias[h][i, j], mask)  # noqa: E731
    score_mod, shapes = lambda s, b, h, i, j: s + bias[h, i, j], [(3, 2, 20, 16), *[(1, 2, 24, 16)] * 2]
    check(compiler, function, score_mod, mask.mask_mod, torch.float32, shapes, [bias])


def test_the_log_sum_exp_and_its_gradient_at_any_length(compiler, monkeypatch):
    options = flex._apply_kernel_options
    monkeypatch.setattr(
        flex, "_apply_kernel_options", lambda q, k, v, _, given, aux: options(q, k, v, False, given)
    )

    def function(q):
        return flex.flex_attention(q, q, q, return_aux=flex.AuxRequest(lse=True))[1].lse

    compiled = compiler(function, dynamic=True)
    for length in (9, 21):
        q = torch.randn(2, 3, length, 16, device=compiler.device, requires_grad=True)
        got, exact = compiled(q), written_out(q, q, q, lambda s, *_: s, lambda b, *_: b >= 0)[1]
        torch.testing.assert_close(got, exact, rtol=1e-4, atol=1e-5)
        gradients = (torch.autograd.grad(x.square().sum(), q) for x in (got, exact))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert (len(compiler.reports), compiler.left) == (2, {})


def test_it_says_so_where_pytorch_holds_all_the_scores(compiler):
    q = torch.randn(1, 1, 8, 16, device=compiler.device)
    function = lambda q: flex.flex_attention(q, q, q, lambda s, *_: s.digamma())  # noqa: E731
    with pytest.warns(tilec.TileWarning, match="all its scores in memory.*digamma"):
        compiler(function)(q)
