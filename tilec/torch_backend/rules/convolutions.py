"""Convolutions in one and two dimensions, and their gradients. Kernels see the channels last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilec.torch_backend.operations import Unsupported, View
from tilec.torch_backend.recorder import Recorder, aten, composite
from tilec.torch_backend.rules.movement import padded_index
from tilec.torch_backend.sizes import sizes_of
from tilec.torch_backend.stages.convolution import Convolution, FilterGradient, ImageGradient, Slide
from tilec.torch_backend.stages.gemm import Gemm

_CUDNN: Any = torch.backends.cudnn
_FEW_CHANNELS = 16  # below this, a tap's product would be mostly padding
_ALIGNED = 8  # elements, to which a row of patches is padded


def _channels_last(x: Tensor) -> Tensor:
    return (x.unsqueeze(2) if x.ndim == 3 else x).permute(0, 2, 3, 1)


def _channels_first(x: Tensor, rank: int) -> Tensor:
    x = x.permute(0, 3, 1, 2)
    return x.squeeze(2) if rank == 3 else x


class _Filtering(NamedTuple):
    """One convolution's three products."""

    recorder: Recorder
    slides: list[Slide]
    uses_tf32: bool

    @staticmethod
    def of(recorder: Recorder, x: Tensor, groups: int, *settings: Sequence[Any]) -> _Filtering:
        if x.ndim not in (3, 4) or groups != 1:
            raise Unsupported("it has groups, or three dimensions")
        if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise Unsupported(f"it convolves {x.dtype}")
        if not all(isinstance(number, int) for numbers in settings for number in numbers):
            raise Unsupported("its stride, padding or dilation is dynamic")
        slides = [Slide(*(numbers[dim % len(numbers)] for numbers in settings)) for dim in range(x.ndim - 2)]
        uses_tf32 = x.dtype == torch.float32 and x.is_cuda and _CUDNN.conv.fp32_precision == "tf32"
        return _Filtering(recorder, [Slide(1, 0, 1), *slides][-2:], uses_tf32)

    def _is_pointwise(self, w: Tensor) -> bool:
        return sizes_of(w.shape[1:3]) == (1, 1) and all(slide[:2] == (1, 0) for slide in self.slides)

    def _is_one_gemm(self, w: Tensor) -> bool:
        channels = self.recorder.known(w.shape[3])
        return self._is_pointwise(w) or (channels.is_Integer and channels < _FEW_CHANNELS)

    def _dense(self, *tensors: Tensor) -> tuple[View, ...]:
        with self.recorder:
            tensors = tuple(x.contiguous() for x in tensors)
        return tuple(map(self.recorder.view, tensors))

    def _gemm(self, a: Tensor, b: Tensor) -> Tensor:
        result, recorder = torch.empty(a.shape[0], b.shape[1], dtype=a.dtype, device=a.device), self.recorder
        recorder.add(
            Gemm((recorder.view(a), recorder.view(b)), (recorder.new(result),), 1, 1, self.uses_tf32)
        )
        return result

    def _patches(self, x: Tensor, w: Tensor, image: Sequence[Any]) -> Tensor:
        """im2col: a row for each pixel of the result."""
        (down, across), (_, rows, columns, channels) = self.slides, w.shape
        with self.recorder:
            if self._is_pointwise(w):
                return x.contiguous().view(-1, channels)
            count = rows * columns * channels
            tap = torch.arange(count + -count % _ALIGNED, device=x.device, dtype=torch.int32)
            i, j = (torch.arange(n, device=x.device, dtype=torch.int32) for n in image)
            r, s = tap // (columns * channels), tap // channels % columns
            row = (down.under(i[:, None, None], r)).masked_fill(tap >= count, -1)
            patches = padded_index(x, [None, row, across.under(j[:, None], s), tap % channels])
            return patches.reshape(-1, tap.shape[0])

    def forward(self, x: Tensor, w: Tensor, image: Sequence[Any]) -> Tensor:
        recorder, shape = self.recorder, (x.shape[0], *image, w.shape[0])
        if self._is_one_gemm(w):
            patches = self._patches(x, w, image)
            with recorder:
                flat = w.flatten(1)
                flat = flat if self._is_pointwise(w) else F.pad(flat, (0, patches.shape[1] - flat.shape[1]))
                flat = flat.T
            result = self._gemm(patches, flat)
        else:
            result = torch.empty(x.shape[0] * image[0] * image[1], w.shape[0], dtype=x.dtype, device=x.device)
            operands = self._dense(x, w), (recorder.new(result),)
            recorder.add(
                Convolution(*operands, 1, 1, self.uses_tf32, slides=self.slides, image=sizes_of(image))
            )
        with recorder:
            return result.view(shape)

    def image_gradient(self, dy: Tensor, w: Tensor, image: Sequence[Any]) -> Tensor:
        recorder, shape = self.recorder, (dy.shape[0], *image, w.shape[3])
        if self._is_pointwise(w) and sizes_of(image) == sizes_of(dy.shape[1:3]):
            with recorder:
                operands = dy.contiguous().flatten(0, 2), w.flatten(1)
            result = self._gemm(*operands)
            with recorder:
                return result.view(shape)
        if any(slide.stride > 1 and slide.dilation > 1 for slide in self.slides):
            raise Unsupported("it has both a stride and a dilation")
        result = torch.empty(shape, dtype=dy.dtype, device=dy.device)
        reads = self._dense(dy, w)
        recorder.add(ImageGradient(reads, (recorder.new(result),), self.slides, self.uses_tf32))
        return result

    def filter_gradient(self, dy: Tensor, x: Tensor, w: Tensor) -> Tensor:
        recorder = self.recorder
        if self._is_one_gemm(w):
            with recorder:
                rows = dy.contiguous().flatten(0, 2).T
            result = self._gemm(rows, self._patches(x, w, dy.shape[1:3]))
            with recorder:
                return result[:, : w[0].numel()].unflatten(1, w.shape[1:])
        result, reads = (
            torch.empty(w.shape, dtype=w.dtype, device=w.device),
            self._dense(dy, x),
        )
        recorder.add(FilterGradient(reads, (recorder.new(result),), self.slides, self.uses_tf32))
        return result


@composite(aten.convolution.default)
def _convolution(
    recorder: Recorder, promised: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    *settings, is_transposed, _, groups = rest
    filtering, image = _Filtering.of(recorder, x, groups, *settings), (1, *promised.shape[2:])[-2:]
    with recorder:
        operands = _channels_last(x), _channels_last(w)
    y = (filtering.image_gradient if is_transposed else filtering.forward)(*operands, image)
    with recorder:
        return _channels_first(y if bias is None else y + bias, x.ndim)


@composite(aten.convolution_backward.default)
def _convolution_backward(recorder: Recorder, _: Any, dy: Tensor, x: Tensor, w: Tensor, *rest: Any) -> Any:
    _, *settings, is_transposed, _, groups, wanted = rest
    filtering, rank = _Filtering.of(recorder, x, groups, *settings), x.ndim
    with recorder:
        dy, x, w = _channels_last(dy).contiguous(), _channels_last(x), _channels_last(w)
    to_image = filtering.forward if is_transposed else filtering.image_gradient
    dx = to_image(dy, w, x.shape[1:3]) if wanted[0] else None
    dw = filtering.filter_gradient(*((x, dy) if is_transposed else (dy, x)), w) if wanted[1] else None
    with recorder:
        return *(d if d is None else _channels_first(d, rank) for d in (dx, dw)), dy.sum((0, 1, 2))
