"""An operand of a `tile.scaled_dot` in 16 bits: in its stage, or decoded once into a temp before it.

A tile of the left operand is multiplied with every tile of the right one, and would be decoded for each. Only
one operand can feed `wgmma` from registers, so the other would also pass through shared memory each time.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.dataflow import defined_inside, written_tensors
from tilec.analysis.polynomials import ScalarPolynomials, is_of_arguments
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import TensorType, dtype_of, extents_of, is_tile, tensor_of, value_type
from tilec.dtypes import DType
from tilec.passes.rewriting import maker
from tilec.passes.tile.specialize import refine_temps
from tilec.passes.tile.strip_mining import AxisNames


def _decoded_type(scales: SSAValue) -> DType:
    return dtypes.bf16 if dtype_of(scales) is dtypes.f8e8m0 else dtypes.f16


def decoded(builder: Builder, values: SSAValue, scales: SSAValue, axis: int, block: int) -> SSAValue:
    """An operand that was transposed is decoded as it lies in memory, and transposed afterwards."""
    if isinstance(view := values.owner, tile.ViewOp) and view.axes.data == (1, 0):
        return builder.view(
            decoded(builder, view.source, builder.view(scales, (1, 0)), 1 - axis, block), (1, 0)
        )
    spread = builder.repeat(builder.cast(scales, _decoded_type(scales)), axis, block)
    return builder.map("mul", builder.cast(values, _decoded_type(scales)), spread)


class LeftOperands:
    """Those of one stage that are slices of a tensor of values, and like slices of one of scales."""

    def __init__(self, stage: tile.StageOp) -> None:
        self.stage, self.kernel, self.written = stage, tile.kernel_of(stage), written_tensors(stage)
        self.polynomials = ScalarPolynomials(self.kernel)
        self.temps: dict[tuple[SSAValue, SSAValue], SSAValue] = {}

    def from_a_temp(self, dot: tile.ScaledDotOp) -> SSAValue | None:
        repack = dot.a.owner if isinstance(dot.a.owner, tile.RepackOp) else None
        values, scales = (repack.source if repack else dot.a).owner, dot.a_scale.owner
        if not (isinstance(values, tile.LoadOp) and isinstance(scales, tile.LoadOp)):
            return None
        stored = dot.block // (repack.ratio if repack else 1)  # elements of `values` for each scale
        if not (
            self._is_a_slice(values) and self._is_a_slice(scales) and self._match(values, scales, stored)
        ):
            return None
        if (key := (values.base, scales.base)) not in self.temps:
            self.temps[key] = self._decode(*key, dot, stored)
        builder, dtype, (*rows, columns) = Builder.before(dot), _decoded_type(scales.base), scales.indices
        indices = [*rows, columns._replace(start=builder.map("mul", columns.start, dot.block))]
        type = value_type(dtype, extents_of(dot.a))
        return builder.add(tile.LoadOp(self.temps[key], indices, builder.constant(0, dtype), type)).result

    def _is_a_slice(self, load: tile.LoadOp) -> bool:
        """And the stage goes through the other axes, if the tensor has any."""
        if is_tile(load.base) or load.base in self.written or load.mask or len(load.indices) < 2:
            return False
        *others, rows, columns = load.indices
        return (
            tile.constant_of(load.value) == 0
            and not any(map(is_tile, load.starts))
            and all(x.axis < 0 and defined_inside(x.start, self.stage) for x in others)
            and [(x.axis, tile.constant_of(x.step)) for x in (rows, columns)] == [(0, 1), (1, 1)]
            and all(map(is_of_arguments, tensor_of(load.base).shape))
        )

    def _match(self, values: tile.LoadOp, scales: tile.LoadOp, stored: int) -> bool:
        """Outside the temp, which reads as zeros, the values are then outside their tensor too."""
        (*rows, length), (*scales_rows, blocks) = (tensor_of(x.base).shape for x in (values, scales))
        (*starts, first), (*scales_starts, block) = (
            map(self.polynomials, x.starts) for x in (values, scales)
        )
        covers = length == blocks * stored or blocks == Size.call("cdiv", length, stored)
        return covers and (rows, starts, first) == (scales_rows, scales_starts, block * stored)

    def _decode(self, values: SSAValue, scales: SSAValue, dot: tile.ScaledDotOp, stored: int) -> SSAValue:
        host, known, dtype = Builder.before(self.stage), tensor_of(scales), _decoded_type(scales)
        host.location, symbols = dot.location, tile.symbols_of(self.kernel)
        *others, rows, blocks = (host.size(size, symbols) for size in known.shape)
        step = tunables.DECODED_K_STEP  # rows of whole steps, which `interleave-operands` can reorder
        columns = Size.call("cdiv", known.shape[-1], step // dot.block) * step
        whole = replace(known, dtype=dtype, shape=(*known.shape[:-1], columns))
        temp = host.add(tile.TempOp(f"decoded_{values.name_hint or 'operand'}", TensorType(whole))).result
        refine_temps(self.kernel)
        height, width = tunables.DECODED_ONCE_TILE
        axis, zero, one = AxisNames(self.kernel).new("rows", 1, height), host.constant(0), host.constant(1)
        builder = host.inside(host.add(tile.StageOp(maker(temp, tile.TempOp).label.data)).body.block)
        counts = (
            builder.add(tile.CountOp(zero, rows, axis)).result,
            builder.map("cdiv", blocks, width // dot.block),
        )
        numbers: list[SSAValue] = []
        for count in (*others, *counts):
            builder = builder.inside(builder.add(tile.GridOp(count)).body.block)
            numbers.append(builder.block.args[0])
        first = builder.add(tile.RangeOp(zero, rows, numbers[-2], axis)).start

        def indices(columns: int) -> list[tile.Index]:
            along = tile.Index(first, one, 0), tile.Index(builder.map("mul", numbers[-1], columns), one, 1)
            return [*(tile.Index(number, one) for number in numbers[:-2]), *along]

        def load(tensor: SSAValue, columns: int) -> SSAValue:
            fill, type = builder.constant(0, dtype_of(tensor)), value_type(dtype_of(tensor), [axis, columns])
            return builder.add(tile.LoadOp(tensor, indices(columns), fill, type)).result

        codes = load(values, width // dot.block * stored)
        if dtype_of(codes) is not dtype_of(dot.a):
            codes = builder.add(tile.RepackOp(codes, dtype_of(dot.a))).result
        result = decoded(builder, codes, load(scales, width // dot.block), 1, dot.block)
        builder.add(tile.StoreOp(temp, indices(width), result))
        return temp
