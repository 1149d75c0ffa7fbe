"""Binding a call's arguments to a kernel."""

import copy

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tilec

SOURCE = """\
kernel add[T = f32](x: T[M, N], z: T[M, N], out y: T[M, N]):
    "Adds two matrices."
    grid m in tiles(M), n in tiles(N):
        y[m, n] = x[m, n] + z[m, n]

kernel sizes[D = 4](starts: i32[B + 1], pairs: f32[2 * N, D], out y: i64[3]):
    grid:
        y[0] = B
        y[1] = N
        y[2] = D

kernel count(out y: i64[N], out twice: i64[2 * N]):
    grid n in tiles(N):
        y[n] = n.index
    grid n in tiles(2 * N):
        twice[n] = 2 * n.index

kernel bump(inout x: f32[N], by: f32 = 1):
    grid n in tiles(N):
        x[n] += by

kernel echo[T = f32](value: T, out y: T[]):
    grid:
        y[()] = value
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def kernels():
    return tilec.loads(SOURCE)


def refused(message):
    return pytest.raises(tilec.ArgumentError, match=message)


def test_kernels_are_attributes_and_items(kernels):
    assert list(kernels) == ["add", "sizes", "count", "bump", "echo"]
    assert kernels.add is kernels["add"] is copy.copy(kernels).add
    assert kernels.add.__doc__ == "Adds two matrices."
    assert not hasattr(kernels, "ad")
    with refused("did you mean `add`"):
        kernels["ad"]


def test_a_call_returns_one_tensor_a_tuple_or_nothing(kernels):
    assert np.array_equal(kernels.add(X, z=X), 2 * X)
    assert [y.tolist() for y in kernels.count(N=2)] == [[0, 1], [0, 2, 4, 6]]
    x = np.zeros(2, np.float32)
    assert kernels.bump(x) is None
    assert x.tolist() == [1, 1]


def test_an_out_that_is_passed_is_returned_and_gives_sizes(kernels):
    twice = np.zeros(4, np.int64)
    first, second = kernels.count(y=None, twice=twice)
    assert second is twice
    assert (first.tolist(), twice.tolist()) == ([0, 1], [0, 2, 4, 6])


def test_sizes_and_constants_are_read_off_the_shapes(kernels):
    assert kernels.sizes(np.zeros(4, np.int32), np.zeros((10, 7), np.float32)).tolist() == [3, 5, 7]
    assert kernels.sizes(np.zeros(1, np.int32), np.zeros((0, 4), np.float32)).tolist() == [0, 0, 4]


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8, np.float64]
)
def test_a_type_is_read_off_the_arrays(kernels, dtype):
    y = kernels.add(X.astype(dtype), X.astype(dtype))
    assert y.dtype == dtype
    assert np.array_equal(y.astype(np.float32), 2 * X)


def test_a_type_may_be_spelled_as_numpy_does(kernels):
    assert kernels.echo(2, T=np.float16).dtype == kernels.echo(2, T=np.dtype("float16")).dtype == np.float16


@pytest.mark.parametrize(
    ("name", "value"),
    [("f16", 42), ("i8", -3), ("f64", 0.1), ("i64", 1 << 40), ("u64", (1 << 64) - 1), ("bool", True)],
)
def test_scalars_come_back_bit_for_bit(kernels, backend, name, value):
    assert kernels.echo.using(backend=backend)(value, T=name).item() == value


def test_scalars_that_are_equal_but_not_the_same_are_told_apart(kernels):
    assert [np.signbit(kernels.echo(zero)) for zero in (0.0, -0.0)] == [False, True]
    assert kernels.echo(1, T="i32") == 1
    with refused("must be an integer, not 1.0"):
        kernels.echo(1.0, T="i32")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("i8", 128, "from -128 to 127, not 128"),
        ("u32", -1, "from 0 to 4294967295, not -1"),
        ("f16", 1e5, "cannot hold 100000.0"),
        ("f8e4m3", float("inf"), "cannot hold inf"),
        ("f32", "one", "must be a number, not str"),
        ("f32", X, "must be a number, not ndarray"),
        pytest.param("f64", 10**5000, "cannot hold an integer of 16610 bits", id="endless"),
    ],
)
def test_a_scalar_must_fit(kernels, name, value, message):
    with refused(message):
        kernels.echo(value, T=name)


@pytest.mark.parametrize(
    ("positional", "keywords", "message"),
    [
        ((X,), {}, "needs the argument `z`"),
        ((X, X, X), {}, r"(?s)takes 2 positional arguments \(x, z\), not 3.*y=\.\.\."),
        ((X, X), {"x": X}, "`x` is given both by position and by keyword"),
        ((X, X), {"yy": X}, "(?s)named `yy`.*did you mean `y`"),
        ((X, X.T), {}, "axis 0 should be 2, since M = 2 from axis 0 of `x`"),
        ((X, X), {"N": 4}, "axis 1 should be 4, since N = 4"),
        ((X, X), {"N": -1}, "cannot be negative"),
        ((X, X[0]), {}, r"`z` must have rank 2, as f32\[M, N\], but its shape is \(3,\)"),
        ((X, X.astype(np.float16)), {}, "`z` must hold f32, not f16"),
        ((X, X), {"T": "f16"}, "`x` must hold f16, not f32"),
        ((X, X), {"T": [1]}, "`T` is fixed at compile time and cannot be a list"),
        ((X.astype(np.complex64), X), {}, "must hold f32, not complex64"),
        ((X.astype(">f4"), X), {}, "must hold f32, not >f4"),
        ((X.tolist(), X), {}, "`x` must be an array, not list"),
        ((np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3), X), {}, "`x` is misaligned"),
        ((as_strided(X, (2, 3), (2, 4)), X), {}, "`x` is misaligned"),
        ((X, X), {"y": np.broadcast_to(X, (2, 3))}, "read-only"),
        (
            (X, X),
            {"y": as_strided(X.copy(), (2, 3), (8, 4))},
            "`y` is written by the kernel, but overlaps itself",
        ),
        ((X.copy(), X), {"y": X}, "`y` is written by the kernel, but overlaps `z`"),
    ],
)
def test_wrong_arguments_are_explained(kernels, positional, keywords, message):
    with refused(message):
        kernels.add(*positional, **keywords)


def test_an_error_points_at_the_parameter(kernels):
    with refused("`z`") as caught:
        kernels.add(X, X.T)
    assert caught.value.source_line[caught.value.column - 1 :].startswith("z: T[M, N]")


def test_sizes_that_cannot_be_solved_are_explained(kernels):
    with refused("no size N makes 2 \\* N equal 7"):
        kernels.sizes(np.zeros(4, np.int32), np.zeros((7, 4), np.float32))
    with refused("no size B makes B \\+ 1 equal 0"):
        kernels.sizes(np.zeros(0, np.int32), np.zeros((2, 4), np.float32))
    with refused("(?s)the size N does not follow from the arguments.*N=\\.\\.\\."):
        kernels.count()
    with refused("too large for any memory"):
        kernels.count(N=1 << 61)


def test_overlap_is_checked_on_every_call_and_interleaving_is_none(kernels):
    whole = np.ones((2, 16), np.float32)
    x, z = whole[:, 0:6:2], whole[:, 8:14:2]
    assert (kernels.add(x, z, y=whole[:, 1:7:2]) == 2).all()
    kernels.add(x, x, y=whole[:, 8:14:2])
    with refused("overlaps"):
        kernels.add(x, x, y=whole[:, 4:10:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "the backends are gpu, sim, ref"),
        ({"target": "sm_70"}, "the targets are"),
        ({"pipeline": ["simplify"]}, "must be a tilec.Pipeline"),
        ({"bakend": "sim"}, "did you mean `backend`"),
    ],
)
def test_wrong_options_are_explained(kernels, options, message):
    with refused(message):
        kernels.add.using(**options)


def test_a_variant_is_compiled_once_for_calls_and_compile(kernels):
    built = kernels.add.compile(X, X)
    assert kernels.add.using(backend="sim").compile(X + 1, X, T="f32") is built
    assert built.cubin.startswith(b"\x7fELF")
    assert [launch.name in built.ptx and launch.registers > 0 for launch in built.launches] == [True]


def test_pytorch_tensors_on_the_cpu(kernels, backend):
    torch = pytest.importorskip("torch")
    x = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T.requires_grad_()
    assert torch.equal(kernels.add.using(backend=backend)(x, x), x + x)


def test_pytorch_tensors_that_are_not_plain_are_refused(kernels):
    torch = pytest.importorskip("torch")
    x = torch.ones(2, 3)
    for odd in (x.to_sparse(), x.to("meta"), torch.complex(x, x).conj().imag):
        with refused("not a plain strided tensor"):
            kernels.add(odd, x)
    with refused("holds torch.complex64"):
        kernels.add(torch.complex(x, x), x)
