"""GEMMs and GEMVs. `linear`, `matmul` and `einsum` reach the graph as these."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilec.torch_backend.elements import literal, wide
from tilec.torch_backend.operations import Unsupported
from tilec.torch_backend.recorder import Recorder, aten, decomposition, rule
from tilec.torch_backend.sizes import times
from tilec.torch_backend.stages.gemm import Gemm, GroupedGemm


def uses_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


@rule(aten.addmm.default, aten.baddbmm.default)
def _added_product(
    recorder: Recorder,
    result: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    beta: Any = 1,
    alpha: Any = 1,
) -> None:
    if not result.is_floating_point():
        raise Unsupported("it multiplies integers")
    if any(x is not None and x.dtype != result.dtype for x in (a, b, bias)):
        raise Unsupported("its operands differ in type")
    factors = [float(literal(factor, wide(result.dtype))) for factor in (alpha, beta)]
    if alpha == 0:
        raise Unsupported("it ignores its product")
    buffer, depth = recorder.new(result), recorder.known(a.shape[-1])
    *batch, rows, columns = buffer.shape
    reads = [recorder.broadcast(a, (*batch, rows, depth)), recorder.broadcast(b, (*batch, depth, columns))]
    if bias is not None and beta != 0:  # then even a NaN in it is ignored
        reads.append(recorder.broadcast(bias, buffer.shape))
    recorder.add(Gemm(tuple(reads), (buffer,), factors[0], factors[1], uses_tf32(a)))


@rule(aten.mm.default, aten.bmm.default)
def _product(recorder: Recorder, result: Tensor, a: Tensor, b: Tensor) -> None:
    _added_product(recorder, result, None, a, b)


@rule(aten._scaled_mm.default)
def _scaled_product(
    recorder: Recorder,
    result: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *_: Any,
    **__: Any,
) -> None:
    if result.dtype.itemsize == 1:
        raise Unsupported("its result has 8 bits")
    buffer, reads = recorder.new(result), [recorder.view(a), recorder.view(b)]
    for scale, shape in ((scale_a, (buffer.shape[0], 1)), (scale_b, (1, buffer.shape[1]))):
        view = recorder.view(scale)
        if scale.dtype != torch.float32 or not (times(*view.shape) == 1 or view.shape == shape):
            raise Unsupported("its scales are for blocks")
        reads.append(view.broadcast_to(buffer.shape))
    reads += [] if bias is None else [recorder.broadcast(bias, buffer.shape)]
    recorder.add(Gemm(tuple(reads), (buffer,), 1, 1, uses_tf32=False, scale_count=2))


@rule(aten._grouped_mm.default)
def _grouped_product(
    recorder: Recorder,
    result: Tensor,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    if bias is not None or not result.dtype == a.dtype == b.dtype:
        raise Unsupported("it has a bias, or operands of two types")
    if offs is None:
        return _product(recorder, result, a, b)
    axis = "m" if b.ndim == 3 else "n" if a.ndim == 3 else "k"
    recorder.add(
        GroupedGemm(tuple(map(recorder.view, (a, b, offs))), (recorder.new(result),), axis, uses_tf32(a))
    )


@decomposition(aten.mv.default, aten.dot.default)
def _vector_product(a: Tensor, b: Tensor) -> Tensor:
    return (a.to(wide(a.dtype)) * b.to(wide(b.dtype))).sum(-1).to(a.dtype)
