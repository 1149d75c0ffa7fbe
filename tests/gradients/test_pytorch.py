"""Derived gradients under PyTorch's autograd: plain calls, and operators."""

import pytest

import tilec

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close


@pytest.fixture
def leaf(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device).requires_grad_()


def attend(q, k, v):
    return (q @ k.T).softmax(1) @ v


def assert_same_gradients(ours, theirs, inputs):
    assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs), rtol=1e-4, atol=1e-4)


def test_a_call_follows_its_constants_scalars_and_optional_inputs(kernels, leaf):
    x, w, bias = leaf(3, 5), leaf(5), leaf(5)
    for by in (2.0, 2.0, 2.0, 3.0):  # the third is a fast call
        y, top = kernels.gain(x, w, by=by)
        assert_same_gradients(y.sum() + top @ top, (x * x * w * by).sum() + (x.amax(1) ** 2).sum(), [x, w])
        with torch.no_grad():
            assert not kernels.gain(x, w, by=by)[0].requires_grad
    y, _ = kernels.gain(x, w, bias, POWER=3)
    assert_same_gradients(y.sin().sum(), (x**3 * w + bias).sin().sum(), [x, w, bias])


def test_only_the_needed_gradients_are_derived_and_only_what_they_read_is_kept(kernels, leaf):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        x = leaf(7)
        kernels.total(x).backward()
        assert x.grad.tolist() == [1] * 7 and kept == []
        bias = leaf(5)
        kernels.gain(leaf(3, 5).detach(), leaf(5).detach(), bias)[0].sum().backward()
        assert bias.grad.tolist() == [3] * 5 and kept == []


def test_one_tensor_may_be_several_inputs_and_an_output_may_be_passed(kernels, leaf):
    x = leaf(5, 4)
    o = torch.empty_like(x)
    assert kernels.attend(x, x, x, o=o) is o
    assert_same_gradients(o.square().sum(), attend(x, x, x).square().sum(), [x])


def test_a_change_to_a_kept_tensor_is_noticed(kernels, leaf):
    x = leaf(3, 5) * 1
    y, _ = kernels.gain(x, leaf(5))
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_second_derivatives(kernels, leaf):
    def penalty(function, inputs):
        first = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return sum(gradient.square().sum() for gradient in first)

    for ours, theirs, inputs in [
        (lambda x, w: kernels.gain(x, w)[0], lambda x, w: x * x * w, [leaf(3, 5), leaf(5)]),
        (kernels.attend, attend, [leaf(5, 4) for _ in range(3)]),
    ]:
        assert_same_gradients(penalty(ours, inputs), penalty(theirs, inputs), inputs)


@pytest.mark.parametrize("as_operator", [False, True])
def test_what_has_no_derivative_runs_and_fails_only_when_a_gradient_arrives(kernels, leaf, as_operator):
    x = leaf(4)
    y = (kernels.mangle.as_torch_op() if as_operator else kernels.mangle)(x)
    assert_close(y, x)
    with pytest.raises(
        tilec.CompileError, match=r"(?s)`mangle` has no derivative.*atomic_exchange"
    ) as caught:
        y.sum().backward()
    assert (caught.value.file, caught.value.line) == ("own.tile", 33)


def test_an_operator_passes_opcheck_and_is_traced_with_its_gradient(kernels, leaf, device):
    operator, inputs = kernels.attend.as_torch_op(), [leaf(5, 4) for _ in range(3)]
    assert set(torch.library.opcheck(operator, tuple(inputs)).values()) == {"SUCCESS"}
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(
        lambda *x: operator(*x).sin().sum(), fullgraph=True, dynamic=True, backend=backend
    )
    for inputs in ([leaf(length, 4) for _ in range(3)] for length in (5, 7)):
        assert_same_gradients(compiled(*inputs), attend(*inputs).sin().sum(), inputs)


def test_an_operator_takes_scalars_and_constants_and_a_given_derivative_wins(kernels, leaf):
    x, w = leaf(3, 5), leaf(5)
    operator = kernels.gain.as_torch_op()
    assert_same_gradients(operator(x, w, None, 2.0, POWER=3)[0].sum(), (2 * x**3 * w).sum(), [x, w])
    operator = kernels.total.as_torch_op()
    operator.register_autograd(lambda ctx, dy: dy.new_full([5], 7))
    assert torch.autograd.grad(operator(w), w)[0].tolist() == [7] * 5


def test_the_pair_follows_the_names_that_an_operator_expects(kernels, leaf):
    forward, backward = kernels.attend.grad()
    inputs = [leaf(5, 4) for _ in range(3)]
    o = forward.as_torch_op(backward=backward)(*inputs)[0]
    assert_same_gradients(o.sin().sum(), attend(*inputs).sin().sum(), inputs)


def test_an_output_may_be_a_view_and_a_gradient_of_any_kind(kernels, leaf, device):
    x, whole = leaf(5), torch.zeros(3, device=device)
    kernels.total(x, y=whole[1])
    assert torch.autograd.grad(whole @ torch.arange(2.0, 5, device=device), x)[0].tolist() == [3] * 5
    assert torch.autograd.grad(kernels.total(x).sgn(), x)[0].tolist() == [0] * 5
    x, w = leaf(3, 5), leaf(5)
    row = torch.embedding(kernels.gain(x, w)[0], torch.tensor([1], device=device), sparse=True)
    assert_same_gradients(row.sum(), (x[1] ** 2 * w).sum(), [x, w])


def test_what_a_passed_output_held_is_not_taken_for_zeros(leaf):
    source = "kernel f(x: f32[N], out y: f32[N]):\n    grid:\n        {}y[:] *= x[:]"
    x = leaf(4)
    with pytest.raises(tilec.ArgumentError, match="may read what it held"):
        tilec.loads(source.format("")).f(x, y=torch.ones_like(x)).sum().backward()
    y = tilec.loads(source.format("y[:] = x[:]\n        ")).f(x, y=torch.ones_like(x))
    assert_same_gradients(y.sum(), x @ x, [x])


def test_an_operator_has_no_second_derivative(kernels, leaf):
    x = leaf(3, 5)
    (first,) = torch.autograd.grad(kernels.gain.as_torch_op()(x, leaf(5))[0].sum(), x, create_graph=True)
    with pytest.raises(tilec.ArgumentError, match="no second derivative"):
        first.sum().backward()
