"""Which computed positions TMA moves in its im2col mode, and that the answers are those of `ref`."""

import numpy as np
import pytest

import tilec
from tests.export.harness import Exported, aligned
from tests.passes.test_tile_shapes import BF16, compiled, integers, label
from tilec.analysis.accesses import box_or_obstacle
from tilec.analysis.bounds import Bounds
from tilec.analysis.polynomials import Polynomials
from tilec.dialects import tile
from tilec.dialects.queries import kernels_in, ops_in
from tilec.export import Export
from tilec.passes.tile.specialize import Specialize, attach_variant

ACCESS = """
kernel f(x: bf16[B, H, W, C], out y: bf16[B, P, Q, C]):
    {requirement}
    grid r in range(3), p in tiles(B * P * Q):
        n = p.index
        b, i, j = n // (P * Q), n // Q % P, n % Q
        y[b, i, j, :] = x[{position}, :]
"""


def box_for(position, requirement="", side=9):
    kernel = tilec.loads(ACCESS.format(position=position, requirement=requirement)).f
    instance, variant = kernel.specialize((), {"B": 2, "C": 64} | dict.fromkeys("HWPQ", side))
    (function,) = kernels_in(module := instance.module.clone())
    attach_variant(function, variant)
    tilec.Pipeline((Specialize(),)).run(module)
    return box_or_obstacle(ops_in(function, tile.LoadOp)[0], Polynomials(function, Bounds(function)))


@pytest.mark.parametrize(
    ("position", "sides"),
    [
        ("b, 2 * i + 3 * r - 4, j + 1", [(1, "P", 2, -4), (2, "Q", 1, 1)]),
        ("n // Q // P, n % (P * Q) // Q - r, n - n // Q * Q", [(1, "P", 1, -2), (2, "Q", 1, 0)]),
        ("b, j, (i + r) * 8", [(2, "P", 8, 0), (1, "Q", 1, 0)]),
        ("r, n // Q, j", "no `require`"),  # B * P rows may reach far beyond H
        ("b, i, j // 2", "not the digits"),
        ("b, i, (n + 1) % Q", "not the digits"),
        ("b, i, i", "not the digits"),
        ("b, n // Q % H, j", "not the digits"),
        ("b % 2, i, j", "wrap round"),
        ("b, 9 * i, j", "from 1 to 8"),
        ("b, i, 4 - j", "from 1 to 8"),
        ("b, i + 65 * r, j", "more than 128"),
    ],
)
def test_what_is_recognised(position, sides):
    box = box_for(position)
    if isinstance(sides, str):
        assert sides in box
    else:
        assert [(x.axis, str(x.count), x.stride, x.lower) for x in box.pixels.sides] == sides


def test_a_requirement_ties_the_sizes_of_large_images():
    assert "no `require` keeps" in box_for("b, 2 * i, j", side=500)
    assert box_for("b, 2 * i, j", "require P == cdiv(H, 2) and W == Q", side=500).pixels


def test_a_filter_of_any_size_keeps_the_class_that_bounds_its_taps(examples):
    source = (examples / "conv2d.tile").read_text().replace("R = 3, S = 3, ", "", 1)
    kernel = tilec.loads(source).conv2d.using(target="sm_90a")
    _, variant = kernel.specialize((), dict(B=2, H=9, W=9, C=16, F=16, R=3, S=5))
    assert dict(variant.sizes)["R"].high == dict(variant.sizes)["S"].high == 16


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def agrees(kernel, device, arguments, choice):
    """Gives the PTX."""
    built = kernel.using(backend=device, target="sm_90a", tuning=False)
    ptx = (compiled(built, arguments, choice) if choice else built.compile(*arguments)).ptx
    np.testing.assert_array_equal(built(*arguments), kernel.using(backend="ref")(*arguments))
    assert ".im2col.mbarrier" in ptx and "cp.async.cg" not in ptx
    return ptx


def with_stride(examples, file, name, stride):
    return tilec.loads((examples / f"{file}.tile").read_text().replace("STRIDE = 1", f"STRIDE = {stride}"))[
        name
    ]


@pytest.mark.parametrize(
    ("stride", "choice"),
    [
        (2, {"@p": 64, "@f": 32, "@c": 32, "warps": 4, "multicast": 2, "multicast_a": 1}),
        (1, {"@p": 72, "@f": 64, "@c": 32, "warps": 4, "swapped": 1, "ping_pong": 1}),
    ],
    ids=label,
)
def test_a_convolution_loads_and_stores_pixels(examples, device, stride, choice):
    x, w = integers(2 if device == "sim" else 75, 7, 11, 24), integers(3, 3, 24, 40)
    ptx = agrees(with_stride(examples, "conv2d", "conv2d", stride), device, (x, w), choice)
    assert (".multicast" in ptx) == ("multicast" in choice)
    assert ".im2col_no_offs" in ptx or stride == 2


def test_a_position_may_be_a_tile_that_is_the_same_for_all_pixels(device):
    """As in the convolution of images of one row, which is PyTorch's `conv1d`."""
    kernel = tilec.loads("""
kernel f(x: bf16[3, 1, 50, 32], w: bf16[3, 32, 32], out y: f32[150, 32]):
    grid p in tiles(150), n in tiles(32):
        acc = zeros([p, n], f32)
        for s in range(3):
            acc += x[p.index // 50, p.index // 50 % 1, p.index % 50 + s - 1, :] @ w[s, :, n]
        y[p, n] = acc
""").f
    agrees(kernel, device, (integers(3, 1, 50, 32), integers(3, 32, 32)), None)


def test_a_sum_over_pixels_that_ends_inside_the_tensor_sees_nothing_beyond(device):
    kernel = tilec.loads("""
kernel f(x: bf16[B, H, W, C], out gram: f32[C, C]):
    grid c in tiles(C), d in tiles(C):
        acc = zeros([c, d], f32)
        for p in tiles((B - 1) * H * W):
            b, i, j = p.index // (H * W), p.index // W % H, p.index % W
            acc += x[b, i, j, c].T @ x[b, i - 1, j + 2, d]
        gram[c, d] = acc
""").f
    x = integers(3, 5, 7, 16)
    x[-1] = np.nan
    agrees(kernel, device, (x,), None)


def test_exported_c_encodes_the_same_maps(examples, device, tmp_path):
    """The first axis is cropped by more than a corner can say, and the tensor is one image."""
    kernel = tilec.loads("""
kernel f(x: bf16[H, W, C], w: bf16[C, C], out y: bf16[3, cdiv(W, 2), C]):
    grid p in tiles(3 * cdiv(W, 2)), f in tiles(C):
        i, j = p.index // cdiv(W, 2), p.index % cdiv(W, 2)
        acc = zeros([p, f], f32)
        for c in tiles(C):
            acc += x[2 * i - 1, 2 * j + 1, c] @ w[c, f]
        y[i, j, f] = acc
""").f.using(target="sm_90a")
    exported = Exported(tmp_path, Export(kernel, fallbacks=False), real=device == "gpu")
    x, w, y = map(aligned, (integers(150, 9, 16), integers(16, 16), np.zeros((3, 5, 16), BF16)))
    exported.run("f", x=x, w=w, y=y)
    np.testing.assert_array_equal(y, kernel.using(backend="ref")(x, w))
    assert device == "gpu" or ".im2col" in exported.seen[0].compiled.ptx
