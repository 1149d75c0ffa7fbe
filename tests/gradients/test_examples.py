"""The examples' derived gradients, by plain calls, against PyTorch's autograd in f64."""

import functools
import inspect
import re

import numpy as np
import pytest

import tilec
from tests.conftest import ROOT
from tilec.api.inputs import complete_inputs

torch = pytest.importorskip("torch")

from tests.gradients.in_pytorch import IN_PYTORCH  # noqa: E402

# One of each kind runs without a GPU too.
ON_REF = """
    attention_backward:attention_forward batch_norm conv2d dense embedding grouped_matmul linear_recurrence
    gpt2/layers:linear_gelu nearest_neighbours packed_attention
""".split()  # noqa: SIM905
LONG_TO_COMPILE = "attention_backward"  # a second derivative, of 50 stages


def masked(tensors, name, fill):
    """Half of each row, and for a finite fill one row whole."""
    tensors[name][:, ::2] = fill
    tensors[name][1] = fill if np.isfinite(fill) else tensors[name][1]


def ignore_some(tensors):
    tensors["logits"][:, 16:] = -np.inf
    tensors["labels"][::3] = -1


def enlarged(tensors, name, factor):
    tensors[name] *= tensors[name].dtype.type(factor)


HARD = {
    "softmax, masked": ("softmax", lambda x: masked(x, "x", -np.inf), {}),
    "softmax, masked whole": ("softmax", lambda x: masked(x, "x", -1e30), {}),
    "softmax, large": ("softmax", lambda x: enlarged(x, "x", 1e4), {}),
    "logsumexp, masked": ("logsumexp", lambda x: masked(x, "x", -np.inf), {}),
    "cross entropy, ignored": ("cross_entropy", ignore_some, {}),
    "cross entropy, large": ("cross_entropy", lambda x: enlarged(x, "logits", 1e4), {}),
    "attention, causal": ("attention", lambda x: None, {"causal": True}),
    "attention, large": ("attention", lambda x: enlarged(x, "q", 64), {"causal": True}),
    "window, large": ("window_attention", lambda x: enlarged(x, "q", 64), {}),
}


@functools.cache
def example(key):
    file, _, name = key.partition(":")
    return tilec.load(ROOT / "examples" / f"{file}.tile")[name or file.rpartition("/")[2]]


def assert_like_pytorch(key, device, change=lambda tensors: None, **keywords):
    """In the example's own types on a GPU, and in f32 on `ref`."""
    kernel, function = example(key), IN_PYTORCH[key]
    types = {"T": "f32"} if device == "cpu" and "T" in kernel.declaration.constants else {}
    inputs = complete_inputs(kernel, types | keywords, seed=0)
    change(inputs.tensors)
    exact, ours = {}, {}
    for name, array in inputs.tensors.items():
        is_float = array.dtype.kind not in "iu"
        is_wanted = is_float and "e8m0" not in array.dtype.name
        exact[name] = torch.tensor(array.astype(np.float64 if is_float else np.int64))
        ours[name] = exact[name].to(device, getattr(torch, array.dtype.name), copy=True)
        for tensor in (exact[name], ours[name]):
            tensor.requires_grad_(is_wanted)
    results = kernel(**ours, **inputs.numbers)
    results = results if isinstance(results, tuple) else (results,)
    if inspect.isfunction(function) and "results" in inspect.signature(function).parameters:
        keywords["results"] = [y.cpu() for y in results]
    expected = function(*exact.values(), **keywords)
    expected = expected if isinstance(expected, tuple) else (expected,)
    floats = [(y, right) for y, right in zip(results, expected, strict=True) if y.is_floating_point()]
    generator = torch.Generator().manual_seed(0)
    incoming = [torch.randn(y.shape, generator=generator).to(y.dtype) for y, _ in floats]
    torch.autograd.backward([right for _, right in floats], [dy.double() for dy in incoming])
    # As in training, the gradients are scaled to the range of fp8.
    narrow = [exact[name].grad.abs().max() for name, x in ours.items() if x.requires_grad and x.itemsize == 1]
    scale = 2.0 ** -max(narrow).div(256).log2().ceil().clamp(0).item() if narrow else 1
    incoming = [(dy.float() * scale).to(device, dy.dtype) for dy in incoming]
    torch.autograd.backward([y for y, _ in floats], incoming)
    coarsest = min(
        (x.dtype for x in (*ours.values(), *results) if x.is_floating_point()), key=lambda x: x.itemsize
    )
    for name, x in ours.items():
        if x.requires_grad:
            got, right = x.grad.cpu().double() / scale, exact[name].grad
            allowed = {1: 0.07, 2: 0.02, 4: 2e-4}[max(coarsest.itemsize, min(x.itemsize, 2))]
            assert (got - right).abs().max() <= allowed * right.abs().max(), name
            assert (got - right).norm() <= allowed * right.norm(), name


def test_every_example_that_has_a_gradient_is_compared():
    missing = set()
    for path in (ROOT / "examples").rglob("*.tile"):
        file = str(path.relative_to(ROOT / "examples").with_suffix(""))
        for name, parameters in re.findall(r"(?ms)^kernel (\w+)(.*?)\):$", path.read_text()):
            key = file if name == path.stem else f"{file}:{name}"
            if key not in IN_PYTORCH and "inout" not in parameters and "plugin" not in file:
                missing.add(key)
    for key in missing:
        with pytest.raises(tilec.Error, match=r"tensor of floats|float's bits"):
            example(key).grad()


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return "cuda"


@pytest.mark.parametrize("key", [*ON_REF, LONG_TO_COMPILE])
def test_on_ref(key):
    assert_like_pytorch(key, "cpu")


@pytest.mark.parametrize("name", HARD)
def test_masked_rows_and_large_scores_on_ref(name):
    key, change, keywords = HARD[name]
    assert_like_pytorch(key, "cpu", change, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("key", [key for key in IN_PYTORCH if key != LONG_TO_COMPILE])
def test_on_the_gpu(key, cuda):
    assert_like_pytorch(key, cuda)


@pytest.mark.gpu
@pytest.mark.parametrize("name", HARD)
def test_masked_rows_and_large_scores_on_the_gpu(name, cuda):
    key, change, keywords = HARD[name]
    assert_like_pytorch(key, cuda, change, **keywords)
