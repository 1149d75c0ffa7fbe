"""Plain calls beside PyTorch's autograd and tracers: first calls, second ones, and those of the fast call."""

import numpy as np
import pytest

import tilec

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
ROUNDS = range(4)


@pytest.fixture(params=[("cpu", "ref"), ("cpu", "sim"), pytest.param(("cuda", "gpu"), marks=pytest.mark.gpu)])
def place(request):
    if request.param[0] == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return request.param


@pytest.fixture
def ones(place):
    return lambda length=4, **more: torch.ones(length, device=place[0], **more)


@pytest.fixture
def scale(kernels, place):
    return kernels.scale.using(backend=place[1])


@pytest.fixture
def tally(kernels, place):
    return kernels.tally.using(backend=place[1])


def no_derivative():
    return pytest.raises(tilec.Error, match=r"a plain call of `.*` has no derivative")


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[4:], lambda x: x.detach()[::2]])
def test_a_write_to_a_saved_tensor_is_noticed(scale, tally, ones, view):
    for write in (lambda x: tally(x, ones(len(x))), lambda x: scale(ones(len(x)), y=x)):
        for _ in ROUNDS:
            x = ones(8)
            loss = (ones(8, requires_grad=True) * x).sum()
            write(view(x))
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_a_read_is_no_write_and_nor_is_a_refused_call(scale, ones):
    x = ones()
    for _ in ROUNDS:
        assert not scale(x).requires_grad
        with pytest.raises(tilec.ArgumentError, match="overlaps"):
            scale(x, y=x)
    assert x._version == 0


def test_a_write_counts_beside_other_arrays(kernels):
    y = torch.ones(4)
    kernels.scale(np.ones(4, np.float32), y=y)
    assert y._version == 1


def test_a_leaf_that_requires_grad_is_written_only_without_grad(tally, ones):
    weight = torch.nn.Parameter(ones())
    for number in ROUNDS:
        for written in (weight, weight[:]):
            with pytest.raises(tilec.ArgumentError, match="leaf that requires grad"):
                tally(written, ones())
        with torch.no_grad():
            tally(weight, ones())
        assert (weight == number + 2).all() and weight._version == number + 1 and weight.is_leaf


def test_a_view_that_pytorch_would_not_write_is_left_as_it_was(tally, ones):
    whole = ones(8, requires_grad=True) * 1
    with pytest.raises(tilec.ArgumentError, match="does not let `total` be written"):
        tally(whole.chunk(2)[0], ones())
    assert (whole == 1).all()


def test_no_gradient_is_dropped(scale, ones):
    for _ in ROUNDS:
        assert not scale(ones()).requires_grad
    for _ in ROUNDS:
        x = ones(requires_grad=True)
        with torch.no_grad():
            assert not scale(x).requires_grad
        y = scale(x)
        assert (y == 2).all()
        (y.detach() * x).sum().backward()
        assert (x.grad == 2).all()
        (y + x).sum().backward()
        assert (x.grad == 5).all()
        assert (torch.autograd.grad(scale(x).sum() + x.sum(), x)[0] == 3).all()


def test_no_gradient_passes_a_tensor_that_was_written(scale, tally, ones):
    for _ in ROUNDS:
        x, whole = ones(requires_grad=True), ones(8)
        inner, passed = x * 1, x * 1
        assert scale(x, y=passed) is passed
        before = tally(inner, ones())
        tally(whole[:4], x, before=whole[4:])
        assert (inner == 2).all() and whole.tolist() == [2] * 4 + [1] * 4
        for result in (passed, inner, before, whole):
            with no_derivative():
                result.sum().backward()


def test_integers_have_no_gradient_to_drop(kernels):
    x = torch.ones(4, requires_grad=True)
    (x * kernels.positions(x)).sum().backward()
    assert x.grad.tolist() == [0, 1, 2, 3]


def test_inference_mode(tally, ones):
    weight, total = torch.nn.Parameter(ones()), ones()
    with torch.inference_mode():
        inner = ones()
        for _ in ROUNDS:
            assert not tally(inner, weight).requires_grad
        for _ in ROUNDS:
            tally(total, weight)
    assert (inner == 5).all() and (total == 5).all() and total._version == 4


def test_a_function_of_the_users_gives_the_derivatives(scale, ones):
    class Double(torch.autograd.Function):
        forward = backward = jvp = staticmethod(lambda ctx, x: scale(x))

    for _ in ROUNDS:
        x = ones(requires_grad=True)
        (Double.apply(x) + x).sum().backward()
        assert (x.grad == 3).all()
        with forward_ad.dual_level():
            assert (
                forward_ad.unpack_dual(Double.apply(forward_ad.make_dual(ones(), ones()))).tangent == 2
            ).all()


def test_no_tangent_is_dropped(scale, ones):
    for _ in ROUNDS:
        with forward_ad.dual_level(), torch.no_grad():
            assert (scale(ones()) == 2).all()
            with pytest.raises(tilec.ArgumentError, match="`x` has a tangent"):
                scale(forward_ad.make_dual(ones(), ones()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
def test_a_tracer_is_refused_a_plain_call_and_records_an_operator(scale, ones, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    def trace(function):
        def call(x):
            return function(x)

        return torch.jit.trace(call, ones()) if tracer == "jit" else make_fx(call)(ones())

    for _ in ROUNDS:
        for _ in range(2):
            with pytest.raises(tilec.ArgumentError, match=r"(?s)PyTorch is tracing.*as_torch_op"):
                trace(scale)
        scale(ones())
    assert (trace(scale.as_torch_op())(3 * ones()) == 6).all()
