import functools

import pytest

from tests.faults.fences import run_fenced


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def guarded(kernel, backend, request):
    """As `kernel`, but a call takes its outputs by keyword, and checks the memory around each tensor."""
    device = request.getfixturevalue("torch").device("cuda") if backend == "gpu" else None
    return lambda source, **options: functools.partial(run_fenced, kernel(source, **options), device)
