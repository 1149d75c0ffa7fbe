import functools
import gc
import itertools
import os
import tempfile
import textwrap
from pathlib import Path

import pytest

import tilec
from tilec.hardware.targets import DEFAULT_TARGET
from tilec.runtime.driver import device, why_no_gpu

ROOT = Path(__file__).resolve().parent.parent
_CACHE_NUMBERS = itertools.count()


def pytest_configure(config):
    """No test, and no process that one starts, touches the user's cache."""
    folder = tempfile.TemporaryDirectory(prefix="tilec-test-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["TILEC_CACHE_DIR"] = folder.name
    os.environ.pop("TILEC_CACHE_BYTES", None)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with other tests


def pytest_collection_finish():
    """Compiling makes many objects, and each full collection would go through PyTorch and JAX again."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch):
    """Each test has an empty cache, so none gets a binary from a compiler that another has patched."""
    folder = Path(os.environ["TILEC_CACHE_DIR"], str(next(_CACHE_NUMBERS)))
    monkeypatch.setenv("TILEC_CACHE_DIR", str(folder))
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(params=["ref", "sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(params=["sm_80", "sm_90a"])
def target(request):
    return request.param


def pytest_collection_modifyitems(items):
    """`ref` has no target, so it runs once."""

    def is_repeat(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return chosen.get("backend") == "ref" and chosen.get("target", DEFAULT_TARGET) != DEFAULT_TARGET

    items[:] = [item for item in items if not is_repeat(item)]


@pytest.fixture
def kernel(backend, target):
    """From source to its last kernel, on this backend and target."""
    if backend == "gpu" and target not in ("sm_80", device().target):
        pytest.skip(f"this GPU cannot run {target}")

    def last_kernel(source, **options):
        return _last_kernel_of(source).using(backend=backend, target=target, **options)

    return last_kernel


@functools.cache
def _last_kernel_of(source):
    kernels = tilec.loads(textwrap.dedent(source))
    return kernels[list(kernels)[-1]]


@pytest.fixture(scope="session")
def examples():
    return ROOT / "examples"


@pytest.fixture(scope="session")
def child_environment():
    """For a child process that must import this checkout, installed or not."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}
