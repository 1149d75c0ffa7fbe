"""A convolution and its two gradients as implicit GEMMs, in which a pixel is a row.

Images are [batch, height, width, channel], and filters [filter, row, column, channel]. Padding costs nothing,
because a read outside the image gives 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilec.ir import Range, Value
from tilec.torch_backend.operations import View
from tilec.torch_backend.sizes import Size
from tilec.torch_backend.stages.gemm import Gemm, product
from tilec.torch_backend.stages.standalone import Standalone
from tilec.torch_backend.writer import Writer, named


class Slide(NamedTuple):
    """How a filter moves along one axis."""

    stride: int
    padding: int
    dilation: int

    def under(self, place: Any, tap: Any) -> Any:
        """The position under a tap. Both are values of a kernel, or tensors."""
        return place * self.stride + tap * self.dilation - self.padding


def _pixels(p: Range, height: Value | int, width: Value | int) -> tuple[Value, Value, Value]:
    index = p.index
    return index // (height * width), index // width % height, index % width


def _over(
    writer: Writer, counts: Sequence[Value | int], acc: Value, body: Callable[..., Value], *taps: Value
) -> Value:
    """`body(*taps, acc)` for each tap."""
    if not counts:
        return body(*taps, acc)
    return writer.k.for_range(
        counts[0], acc, lambda tap, acc: _over(writer, counts[1:], acc, body, *taps, tap)
    )


@dataclass(eq=False)
class Convolution(Gemm):
    """Reads images and filters. Its result has a row for each pixel, so that an epilogue can fuse."""

    slides: Sequence[Slide] = ()
    image: Sequence[Size] = ()  # the result's height and width

    @property
    def loads(self) -> Sequence[View]:
        return self.reads

    def write(self, writer: Writer) -> None:
        (x, w), result, k, (down, across) = self.reads, self.results[0].whole, writer.k, self.slides
        images, filters = writer.tensor(x, "x"), writer.tensor(w, "w")
        with k.grid() as grid:
            p, f = grid.tiles(writer.size(result.shape[0])), grid.tiles(writer.size(w.shape[0]), name="n")
            b, i, j = _pixels(p, *map(writer.size, self.image))

            def tap(r: Value, s: Value, acc: Value) -> Value:
                def step(c: Range, acc: Value) -> Value:
                    patch = images[b, down.under(i, r), across.under(j, s), c]
                    return named(acc, "acc") + product(patch, filters[f, r, s, c].transpose(), self.uses_tf32)

                return k.for_tiles(writer.size(w.shape[3]), acc, step)

            total = _over(writer, list(map(writer.size, w.shape[1:3])), k.zeros([p, f]), tap)
            writer.store(result, [p, f], "y", total)


@dataclass(eq=False)
class ImageGradient(Standalone):
    """Reads the result's gradient and the filters. It is also a transposed convolution.

    Pixels whose positions leave the same remainders by the strides meet the same taps, so they share a tile.
    """

    slides: Sequence[Slide]  # a dilated one has a stride of 1
    uses_tf32: bool

    def write(self, writer: Writer) -> None:
        (dy, w), dx, k = self.reads, self.results[0].whole, writer.k
        gradients, filters, result = writer.tensor(dy, "dy"), writer.tensor(w, "w"), writer.tensor(dx, "dx")
        batch, *sides, channels = map(writer.size, dx.shape)
        height, width = ((side + slide.stride - 1) // slide.stride for side, slide in zip(sides, self.slides))
        with k.grid() as grid:
            p = grid.tiles(batch * height * width)
            phases = [grid.range(slide.stride) if slide.stride > 1 else 0 for slide in self.slides]
            c, (b, *places) = grid.tiles(channels, name="n"), _pixels(p, height, width)

            def over(axis: int, acc: Value, *taps: tuple[Value, Value]) -> Value:
                if axis == len(places):
                    (r, i), (s, j) = taps

                    def step(f: Range, acc: Value) -> Value:
                        return named(acc, "acc") + product(
                            gradients[b, i, j, f], filters[f, r, s, c], self.uses_tf32
                        )

                    return k.for_tiles(writer.size(w.shape[0]), acc, step)
                stride, padding, dilation = self.slides[axis]
                first = phases[axis] + padding

                def tap(r: Value, acc: Value) -> Value:
                    return over(axis + 1, acc, *taps, (r, places[axis] + (first - r * dilation) // stride))

                return k.for_range(
                    writer.size(w.shape[1 + axis]), acc, tap, start=first % stride, step=stride
                )

            total = over(0, k.zeros([p, c]))
            i, j = (place * slide.stride + phase for place, slide, phase in zip(places, self.slides, phases))
            result[b, i, j, c] = total


@dataclass(eq=False)
class FilterGradient(Standalone):
    """Reads the result's gradient and the images. For each tap, it is a GEMM that sums over all pixels."""

    slides: Sequence[Slide]
    uses_tf32: bool

    def write(self, writer: Writer) -> None:
        (dy, x), dw, k, (down, across) = self.reads, self.results[0].whole, writer.k, self.slides
        gradients, images = writer.tensor(dy, "dy"), writer.tensor(x, "x")
        (filters, rows, columns, channels), (batch, height, width, _) = (
            map(writer.size, v.shape) for v in (dw, dy)
        )
        with k.grid() as grid:
            r, s, c, f = (
                grid.range(rows),
                grid.range(columns),
                grid.tiles(channels),
                grid.tiles(filters, name="n"),
            )

            def step(p: Range, acc: Value) -> Value:
                b, i, j = _pixels(p, height, width)
                patch = images[b, down.under(i, r), across.under(j, s), c]
                return named(acc, "acc") + product(patch.transpose(), gradients[b, i, j, f], self.uses_tf32)

            total = k.for_tiles(batch * height * width, k.zeros([c, f]), step)
            writer.store(dw, [f, r, s, c], "dw", total.transpose())
