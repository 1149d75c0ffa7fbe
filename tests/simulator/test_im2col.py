"""TMA's im2col mode, against a walk of the bounding box that is written out pixel by pixel."""

import numpy as np
import pytest

from tests.simulator.harness import TensorMap, simulate
from tests.simulator.test_copies import BARRIER, ONE_THREAD, coordinates, loading, storing
from tilec.errors import ExecutionError
from tilec.simulator import encode_tensor_map

PIXELS, CHANNELS = 24, 16


def loading_pixels(base, offsets, size):
    moves = " ".join(f"mov.b16 %h{i}, {offset};" for i, offset in enumerate(offsets))
    operand = coordinates([f"%h{i}" for i in range(len(offsets))])
    body = loading(base, size).replace(".global.mbarrier", ".global.im2col.mbarrier")
    return moves + body.replace(f"}}], [%s+{BARRIER}];", f"}}], [%s+{BARRIER}], {operand};")


def storing_pixels(base, size):
    return storing(base, size).replace("d.global.shared::cta.", "d.global.shared::cta.im2col_no_offs.")


def walk(shape, sides, base):
    """The filter bases, outermost axis first."""
    place = list(base[:-1])
    for _ in range(PIXELS):
        yield np.array(place)
        for axis in reversed(range(1, len(place))):
            lower, upper, stride = sides[axis - 1]
            place[axis] += stride
            if place[axis] < shape[axis] + upper:
                break
            place[axis] = lower
        else:
            place[0] += 1


def numbered(shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.uint16).reshape(shape)


@pytest.mark.parametrize(
    ("shape", "sides", "base", "offsets"),
    [
        ((3, 4, 5, 16), [(-1, -1, 1), (-1, -1, 1)], (0, 2, 1, 0), (2, 0)),
        ((4, 7, 6, 24), [(-2, 1, 3), (-1, 0, 2)], (1, 1, 3, 16), (1, 4)),
        ((2, 3, 4, 16), [(0, 0, 1), (1, 2, 1)], (1, 0, 2, -8), (0, 0)),
        ((3, 3, 4, 16), [(0, 0, 1), (0, 0, 1)], (-1, 1, 2, 0), (0, 1)),
        ((2, 3, 4, 16), [(0, 0, 1), (0, 0, 1)], (1 << 30, 1, 2, 0), (0, 0)),
        ((2, 131, 2, 16), [(-3, -128, 2), (-2, 3, 8)], (0, -1, -2, 0), (128, 3)),
        ((9, 5, 6, 16), [(-1, -1, 2), (-1, 0, 3)], (0, 0, 0, 0), (1, 1)),
        ((3, 300, 16), [(-200, -280, 8)], (0, -8, 0), (270,)),
        ((3, 2, 3, 4, 16), [(-1, 0, 2), (0, -1, 1), (-2, -2, 1)], (0, 1, 1, -1, 0), (1, 0, 2)),
    ],
    ids=["3x3", "strides", "last image", "image -1", "far image", "limits", "between places", "1d", "3d"],
)
def test_a_load_walks_the_bounding_box_and_fills_with_zeros(run, shape, sides, base, offsets):
    tensor, out = numbered(shape), np.ones((PIXELS, CHANNELS), np.uint16)
    run(
        loading_pixels(base, offsets, out.nbytes),
        TensorMap(tensor, out.shape, sides=sides),
        out,
        **ONE_THREAD,
    )
    padded = np.pad(tensor, [(0, 0)] * (len(shape) - 1) + [(CHANNELS, CHANNELS)])
    expected = np.zeros_like(out)
    for row, place in enumerate(walk(shape, sides, base)):
        place[1:] += offsets
        if all(0 <= x < length for x, length in zip(place, shape)):
            expected[row] = padded[tuple(place)][CHANNELS + base[-1] :][:CHANNELS]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("base", [(0, 1, 2, 0), (1, 2, 3, 16), (3, 0, 1, 0), (1 << 30, 0, 0, 0)])
def test_a_store_is_clipped_to_the_tensor(run, base):
    storage, box, sides = np.zeros((5, 3, 5, 32), np.uint16), numbered((PIXELS, CHANNELS)), [(0, 0, 1)] * 2
    view, expected = storage[:3, :, :4, :24], np.zeros_like(storage)
    run(storing_pixels(base, box.nbytes), TensorMap(storage, box.shape, 0, view, sides), box, **ONE_THREAD)
    for row, place in zip(box, walk(view.shape, sides, base)):
        if place[0] < len(view):
            expected[tuple(place)][base[-1] : 24][:CHANNELS] = row[: 24 - base[-1]]
    np.testing.assert_array_equal(storage, expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (loading_pixels((0, 0, 3, 0), (0, 0), 768), "outside the bounding box"),
        (loading_pixels((0, 0, 0, 0), (256, 0), 768), "do not fit 8 bits"),
        (loading((0, 0, 0, 0), 768), "both be for the im2col mode"),
        (storing_pixels((0, 0, 0, 0), 768), "must lie inside the tensor"),
    ],
    ids=["base", "offset", "tiled", "store"],
)
def test_a_bad_copy_is_reported(body, message):
    tensor_map = TensorMap(numbered((2, 3, 4, 16)), (PIXELS, CHANNELS), sides=[(-1, -1, 1)] * 2)
    with pytest.raises(ExecutionError, match=message):
        simulate(body, tensor_map, np.zeros(384, np.uint16), **ONE_THREAD)


@pytest.mark.parametrize(
    ("side", "message"),
    [((0, 128, 1), "within 128"), ((2, -2, 1), "must not be empty"), ((0, 0, 9), "1 to 8")],
)
def test_a_map_that_the_driver_refuses_is_refused(side, message):
    with pytest.raises(ExecutionError, match=message):
        encode_tensor_map(0, 2, (16, 4, 4, 2), (32, 128, 512), (16, 8), 0, False, [side, (0, 0, 1)])
