"""Kernels as PyTorch's custom operators."""

import copy
import pickle

import pytest

import tilec

torch = pytest.importorskip("torch")

SOURCE = """\
kernel power[T = f32, D = 4, square = True](
    x: T[M, D], gain: f32 = 3, w: T[D], out y: T[M, D], out top: T[M]
):
    grid m in tiles(M):
        rows = x[m, :]
        y[m, :] = gain * (rows * rows if square else rows) * w[None, :]
        top[m] = max(rows, axis=1)

kernel power_backward[T = f32, D = 4, square = False](
    dy: T[M, D], x: T[M, D], w: T[D], gain: f32 = 100, out dx: T[M, D]
):
    grid m in tiles(M):
        dx[m, :] = gain * (2 * x[m, :] if square else 1) * w[None, :] * dy[m, :]

kernel misnamed(g: f32[M, 4], out dx: f32[M, 4]):
    grid m in tiles(M):
        dx[m, :] = g[m, :]

kernel stretch[T = f32](
    x: T[B + 1], fill: T, extra: i32 = 1, out y: T[2 * B + extra], out z: i32[cdiv(B, 2), K]
):
    grid n in tiles(2 * B + extra):
        y[n] = load(x[n], fill=fill)
    grid b in tiles(cdiv(B, 2)), k in tiles(K):
        z[b, k] = K

kernel times[P = 2, Q = P + 1](x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        y[n] = x[n] * Q

kernel times_backward[Q = 3](dy: f32[N], out dx: f32[N]):
    times(dy, y=dx, Q=Q)

kernel bump(inout x: f32[N], by: f32 = 1):
    grid n in tiles(N):
        x[n] += by

kernel count(out y: i64[N]):
    grid n in tiles(N):
        y[n] = n.index
"""


@pytest.fixture(scope="module")
def own():
    return tilec.loads(SOURCE)


@pytest.fixture(scope="module")
def power(own):
    return own.power.as_torch_op(backward=own.power_backward)


def compiled(function, device):
    """Inductor's code for the CPU would take a C++ compiler many seconds."""
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def test_operators_pass_opcheck(own, kernels, power, device):
    x = torch.rand(5, 3, device=device, requires_grad=True)
    plain = x.detach()
    for operator, positional, keywords in [
        (power, (x, 0.5, plain[0]), {"square": False}),
        (own.stretch.as_torch_op(), (plain[:, 0], 7.0, 2), {"K": 3}),
        (kernels.tally.as_torch_op(), (plain[0].clone(), plain[1]), {}),
        (own.bump.as_torch_op(), (plain[0].clone(),), {}),
    ]:
        assert set(torch.library.opcheck(operator, positional, keywords).values()) == {"SUCCESS"}


def test_one_graph_serves_every_size(own, kernels, device):
    stretch, tally = own.stretch.as_torch_op(), kernels.tally.as_torch_op()

    def function(x, total):
        before = tally(total, x)
        y, z = stretch(before, 9, x.shape[0], K=x.shape[0] + 1)
        return y * 2, z

    fast = compiled(function, device)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in (5, 8, 13):
            x, total = torch.rand(n, device=device), torch.ones(n, device=device)
            y, z = fast(x, total)
            assert y.tolist() == [2] * n + [18] * (2 * n - 2) and torch.equal(total, 1 + x)
            assert z.tolist() == [[n + 1] * (n + 1)] * (n // 2)


def test_a_plain_call_only_breaks_the_graph(kernels):
    scale = kernels.scale.using(backend="sim")
    function = torch.compile(lambda x: scale(x + 1, by=3) - 1, backend="eager")
    assert [function(torch.full((2,), float(i)))[0].item() for i in range(4)] == [2, 5, 8, 11]


def test_a_length_that_depends_on_data(kernels, device):
    scale = kernels.scale.as_torch_op()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        y = compiled(lambda x: scale(x[x > 0]), device)(torch.tensor([1.0, -1, 3], device=device))
    assert y.tolist() == [2, 6]


@pytest.mark.parametrize("compiles", [False, True])
def test_gradients_use_the_forward_calls_scalars_and_constants(power, device, compiles):
    def loss(x, w, gain):
        y, top = power(x, gain, w)
        return (y * y).sum(), top

    loss = compiled(loss, device) if compiles else loss
    for rows, width, gain in [(5, 4, None), (7, 3, 0.5), (7, 3, 0.25)]:
        x, w = torch.rand(rows, width, device=device, requires_grad=True), torch.rand(width, device=device)
        value, top = loss(x, w, gain)
        expected = torch.autograd.grad((((gain or 3) * x * x * w) ** 2).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(value, x), expected)
        assert not top.requires_grad


def test_gradients_use_a_default_that_depends_on_another_constant(own):
    x = torch.ones(1, requires_grad=True)
    own.times.as_torch_op(backward=own.times_backward)(x, P=5).backward()
    assert x.grad.item() == 6


def test_a_scalar_before_a_tensor_keeps_its_default(power):
    x = torch.ones(1, 4, requires_grad=True)
    y, _ = power(x, w=torch.ones(4))
    assert y.tolist() == [[3] * 4] and torch.autograd.grad(y.sum(), x)[0].tolist() == [[6] * 4]


def test_attention_trains(examples, device):
    kernels = tilec.load(examples / "attention_backward.tile")
    attention = kernels.attention_forward.as_torch_op(backward=kernels.attention_backward)
    dtype, generator = torch.float16, torch.Generator().manual_seed(0)
    exact = [
        torch.randn(1, 2, 24, 64, generator=generator).to(dtype).float().requires_grad_() for _ in range(3)
    ]
    ours = [tensor.detach().to(device, dtype).requires_grad_() for tensor in exact]
    attention(*ours, causal=True)[0].square().sum().backward()
    torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True).square().sum().backward()
    for got, expected in zip(ours, exact):
        assert (got.grad.cpu() - expected.grad).abs().max() < 0.005 * expected.grad.abs().max()


def test_an_operator_has_its_name_and_its_kernels_options(kernels):
    told = []
    kernels.scale.using(backend="sim", progress=lambda *now: told.append(now)).as_torch_op("mine::scale")
    assert torch.ops.mine.scale(torch.ones(2), by=5).tolist() == [5, 5] and told
    assert torch.ops.mine.scale(torch.ones(2, device="meta")).shape == (2,)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_what_cannot_work_is_explained(own, kernels, power):
    x = torch.rand(4, 4, requires_grad=True)
    for fail, message in [
        (lambda: own.count.as_torch_op(), "takes a tensor and writes one"),
        (lambda: own.power.as_torch_op("power"), "like 'mylib::matmul'"),
        (lambda: own.power.as_torch_op(backward=print), "must be a kernel"),
        (lambda: own.power.as_torch_op(backward=own.misnamed), "`g` is neither a tensor of `power`"),
        (lambda: kernels.tally.as_torch_op(backward=own.power_backward), "`total` is `inout`"),
        (lambda: power(x, 1.0, x[0]), "`w` requires a gradient"),
        (lambda: power(x), "needs the argument `w`"),
        (lambda: torch.func.jvp(kernels.scale.as_torch_op(), (x[0],), (x[0],)), "no forward-mode derivative"),
        (lambda: power(x, 1.0, x.detach()), "`w` must have rank 1"),
        (lambda: own.stretch.as_torch_op()(torch.ones(3, device="meta"), 1), "the size K does not follow"),
    ]:
        with pytest.raises(tilec.ArgumentError, match=message):
            fail()


def test_a_module_that_holds_an_operator_can_be_pickled(power):
    model = torch.nn.Module()
    model.power = power
    x = torch.ones(1, 4, requires_grad=True)
    for again in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        y, _ = again.power(x, w=torch.ones(4))
        assert y.tolist() == [[3] * 4] and torch.autograd.grad(y.sum(), x)[0].tolist() == [[6] * 4]
