"""Arrays of unknown libraries, on the host."""

import types
import weakref

import numpy as np
import pytest

import tilec

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Wrapped:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Old(Wrapped):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Standard(Wrapped):
    device = "its own"

    def __array_namespace__(self):
        return types.SimpleNamespace(
            float32="single", empty=lambda shape, dtype, device: Standard(np.empty(shape, dtype))
        )


@pytest.mark.parametrize("kind", [Wrapped, Old])
def test_views_are_read_and_written_in_place(kernels, backend, kind):
    whole = np.full((3, 5), np.nan, np.float32)
    y = kind(whole[::-1, 1::2])
    assert kernels.add.using(backend=backend)(kind(X.T), X.T, y=y) is y
    assert np.array_equal(y.array, 2 * X.T) and np.isnan(whole[:, ::2]).all()


@pytest.mark.parametrize("dtype", ["f2", "f8", "i1", "u2", "i8", "u8"])
def test_types_are_read_off_the_capsule(kernels, dtype):
    y = kernels.add(Wrapped(X.astype(dtype)), Wrapped(X.astype(dtype)))
    assert y.dtype == dtype and np.array_equal(y, 2 * X)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "bool"])
def test_types_that_numpy_cannot_export(kernels, name):
    torch = pytest.importorskip("torch")
    x = torch.tensor([[0, 1]]).to(getattr(torch, name))
    y = kernels.add(Wrapped(x), Wrapped(torch.zeros_like(x)))
    assert y.dtype.name == name and y.astype(float).tolist() == [[0, 1]]


def test_outputs_come_from_the_arrays_namespace(kernels):
    y = kernels.add(Standard(X), X)
    assert type(y) is Standard and np.array_equal(y.array, 2 * X)
    assert type(kernels.add(Wrapped(X), X)) is np.ndarray


def test_what_is_exported_lives_through_the_call_and_no_longer(kernels):
    exports, alive = [], []

    class Lazy(Wrapped):
        def __dlpack__(self, **options):
            values = self.array + 1
            exports.append(weakref.ref(values))
            return values.__dlpack__(**options)

    watching = kernels.add.using(tile_size=lambda axis: alive.append(exports[0]() is not None) or 8)
    assert np.array_equal(watching(Lazy(X), X), 2 * X + 1)
    assert alive and all(alive) and not any(export() is not None for export in exports)


def test_what_cannot_be_used_is_explained(kernels):
    frozen, elsewhere = X.copy(), Wrapped(X)
    frozen.flags.writeable = False
    elsewhere.__dlpack_device__ = lambda: (10, 0)
    for y, message in [
        (Wrapped(frozen), "read-only"),
        (Wrapped(X), "overlaps"),
        (Wrapped(X.astype(np.complex64)), "no type of the language"),
        (Wrapped(X.astype(">f4")), "cannot be read through DLPack"),
        (elsewhere, "neither a CPU nor a CUDA GPU"),
    ]:
        with pytest.raises(tilec.ArgumentError, match=message):
            kernels.add(X, X, y=y)
