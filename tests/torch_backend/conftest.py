import warnings

import pytest

import tilec


class Compiler:
    """`torch.compile` with our backend, which keeps the reports."""

    def __init__(self, backend):
        self.backend, self.device = backend, "cuda" if backend == "gpu" else "cpu"
        self.reports = []
        self._options = {"report": self.reports.append, "backend": backend}

    def __call__(self, function, **options):
        import torch

        options = {"fullgraph": True, "dynamic": False} | options
        return torch.compile(function, backend="tilec", options=self._options, **options)

    @property
    def taken(self):
        return {name for report in self.reports for name in report.taken}

    @property
    def left(self):
        return {name: reason for report in self.reports for name, reason in report.left.items()}

    @property
    def calls(self):
        return [name for report in self.reports for name in report.calls]

    @property
    def source(self):
        return "\n".join(map(str, self.reports))


@pytest.fixture
def compiler_on():
    torch = pytest.importorskip("torch")
    pytest.importorskip("tilec.torch_backend")
    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():  # else a kernel that fails to compile would pass, by PyTorch's answer
        warnings.filterwarnings("error", "PyTorch runs this graph", tilec.TileWarning)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # for tolerances of f32
            yield Compiler


@pytest.fixture(params=["ref", pytest.param("gpu", marks=pytest.mark.gpu)])
def compiler(compiler_on, request):
    return compiler_on(request.param)


@pytest.fixture
def compiler_with_sim(compiler_on, backend):
    return compiler_on(backend)
