"""A table that codes select their values from, as NF4's do, is loaded once and kept in shared memory.

    %w = tile.load %table starts(%codes)     ─►     %t = tile.load %table : [16]      before the loop
                                                    %w = tile.load %t starts(%codes)

A look-up there takes a 32-bit address, and no turn at the cache.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import defined_inside, inner_loops_around, written_tensors
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.types import dtype_of, is_tile, shape_of, value_type
from tilec.passes.rewriting import replace
from tilec.passes.tile.decode_in_pairs.quotients import hides_its_padding

_MOST_ENTRIES = 256


def keep_tables(decode: Sequence[Operation], bounds: Bounds) -> None:
    for load in (op for op in decode if isinstance(op, tile.LoadOp) and _is_a_look_up(op)):
        stage, (index,), fill = stage_of(load), load.indices, tile.constant_of(load.value)
        if stage is None or fill is None or not bounds(index.start).within(0, _MOST_ENTRIES - 1):
            continue
        if defined_inside(load.base, stage) or load.base in written_tensors(stage):
            continue
        top, dtype = Builder.before(inner_loops_around(load)[-1]), dtype_of(load.result)
        count = 1 << max(bounds(index.start).high, 1).bit_length()
        whole = [tile.Index(top.constant(0), top.constant(1), 0)]
        type, lengths = value_type(dtype, [count]), [top.constant(count)]
        table = top.add(tile.LoadOp(load.base, whole, top.constant(fill, dtype), type, None, lengths)).result
        builder = Builder.before(load)
        indices = [index._replace(start=builder.cast(_unconverted(index.start, bounds), dtypes.i32))]
        unpadded = hides_its_padding(load.result)
        lengths = list(map(builder.constant, shape_of(load.result))) if unpadded else load.lengths
        look_up = tile.LoadOp(table, indices, load.value, load.result.type, load.mask, lengths)
        replace(load, builder.add(look_up).results)


def _unconverted(codes: SSAValue, bounds: Bounds) -> SSAValue:
    source = tile.operands_of(codes, "cast")
    is_kept = source and dtype_of(source[0]).is_integer and not bounds.may_wrap(codes)
    return _unconverted(source[0], bounds) if is_kept else codes


def _is_a_look_up(load: tile.LoadOp) -> bool:
    if is_tile(load.base) or len(load.indices) != 1 or not inner_loops_around(load):
        return False
    (start, _, axis), is_as_stored = load.indices[0], dtype_of(load.result) is dtype_of(load.base)
    return is_as_stored and axis < 0 and sum(extent > 1 for extent in shape_of(start)) > 1
