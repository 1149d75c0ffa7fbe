"""Where a view lies in its buffer, dimension by dimension."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilec.torch_backend.operations import Operation, View
from tilec.torch_backend.sizes import ZERO, Size, quotient, times, typical


class Window(NamedTuple):
    starts: list[Size]  # for each dimension of the buffer
    steps: list[tuple[int, Size] | None]  # for each of the view's, the one that it walks and how fast

    def through(self, view: View, shape: tuple[Size, ...]) -> View:
        """The same window on another view, which has the buffer's shape."""
        strides = tuple(
            ZERO if step is None else times(view.strides[step[0]], step[1]) for step in self.steps
        )
        offset = view.offset + sum(times(*pair) for pair in zip(self.starts, view.strides))
        return View(view.buffer, shape, strides, offset)


def window_of(view: View, is_slice: bool = False) -> Window | None:
    """None if a dimension of the view may cross from one of the buffer's into another.

    A slice along one dimension never does, even where its dynamic sizes do not show that.
    """
    buffer = view.buffer
    dims = [
        dim for dim, pair in enumerate(zip(buffer.shape, buffer.strides)) if pair[0] != 1 and pair[1] != 0
    ]
    dims.sort(key=lambda dim: -typical(buffer.strides[dim]))
    starts, rest = [ZERO] * len(buffer.shape), view.offset
    for dim in dims:
        stride = buffer.strides[dim]
        start = rest // stride if rest.is_Integer and stride.is_Integer else quotient(rest, stride)
        if start is not None:
            starts[dim], rest = start, rest - times(start, stride)
    steps: list[tuple[int, Size] | None] = []
    lasts = list(starts)
    for length, stride in zip(view.shape, view.strides):
        walks = ((dim, step) for dim in dims if (step := quotient(stride, buffer.strides[dim])) is not None)
        if length == 1 or stride == 0:
            steps.append(None)
        elif step := next(walks, None):
            steps.append(step)
            lasts[step[0]] += times(step[1], length - 1)
        else:
            return None
    spare = (times(length - 1 - last) for length, last in zip(buffer.shape, lasts))
    fits = is_slice or all(x.is_nonnegative for x in (*starts, *spare))
    return Window(starts, steps) if rest == 0 and fits else None


def operands_at(operation: Operation, view: View) -> list[View] | None:
    """The elements of a map's operands from which this view of its result comes."""
    if window := window_of(view):
        return [window.through(read, view.shape) for read in operation.reads]
    moving = [dim for dim, length in enumerate(view.buffer.shape) if length != 1]
    if all(read.dims(moving).strides == view.buffer.whole.dims(moving).strides for read in operation.reads):
        return [
            replace(view, buffer=read.buffer, offset=read.offset + view.offset) for read in operation.reads
        ]
    return None
