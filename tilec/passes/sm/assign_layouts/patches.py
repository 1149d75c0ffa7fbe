"""The layouts and the wide accesses of stencils."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import IntAttr

from tilec.analysis.polynomials import Polynomials
from tilec.dialects import tile
from tilec.dialects.layout import Digit, Layout
from tilec.dialects.types import layout_of


def in_patches(shape: Sequence[int], patch: Sequence[int], warps: int, inner: int) -> Layout:
    """Each thread has so many neighbours along each axis, and the patches are coalesced."""
    patches = Layout.coalesced([extent // side for extent, side in zip(shape, patch)], warps, inner, 1)
    return Layout.of([Digit(side), *digits] for side, digits in zip(patch, patches.axes))


def settle_window(window: tile.WindowOp, polynomials: Polynomials) -> None:
    """Keeps the runs in which all threads of all blocks begin at the same place."""
    along, pitch = window.run_axis, window.pitch.data if window.pitch else 1
    axis, start = window.axes.data[along], polynomials(window.starts[along]) * pitch
    digits = layout_of(window.taps[0]).thread_digits(axis) if axis >= 0 else []
    apart = (weight * window.steps.data[along] * pitch for _, weight in digits)
    phase = dict(start.terms).get((), 0)
    vector = math.gcd(window.vector.data, polynomials.bound(start - phase).divisor, *apart)
    window.vector, window.phase = IntAttr(vector), IntAttr(phase % vector)
