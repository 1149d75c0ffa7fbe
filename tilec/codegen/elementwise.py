"""Operations that stay within a thread."""

from __future__ import annotations

from collections.abc import Callable

from tilec import dtypes
from tilec.codegen.arithmetic import apply, compare_without_wrap
from tilec.codegen.assembly import Assembly
from tilec.codegen.conversions import can_convert, convert, narrow_pair
from tilec.codegen.elements import (
    Element,
    Fragment,
    Literal,
    LocalIndex,
    Offset,
    Part,
    in_register,
    register,
    with_entry,
)
from tilec.codegen.emitter import Emitter, emit
from tilec.dialects import sm, tile
from tilec.dialects.syntax import place_of
from tilec.dialects.types import dtype_of, is_tile, layout_of, shape_of
from tilec.dtypes import DType
from tilec.passes.rewriting import not_lowered


@emit.register
def _constant(op: tile.ConstantOp, out: Emitter) -> None:
    out[op.result] = Fragment(layout_of(op.result).local_shape, lambda _: Literal(op.number))


@emit.register
def _assume(op: tile.AssumeOp, out: Emitter) -> None:
    out[op.result] = out[op.source][()]


@emit.register
def _query(op: sm.QueryOp, out: Emitter) -> None:
    unit = "clusterid" if out.stage.cluster_size > 1 else "ctaid"
    special = out.asm.fresh("r", "mov.u32", {"block": f"%{unit}.x", "blocks": f"%n{unit}.x"}[op.what.data])
    out[op.result] = out.asm.fresh("d", "cvt.u64.u32", special)


@emit.register
def _iota(op: tile.IotaOp, out: Emitter) -> None:
    layout, axis = layout_of(op.result), op.axis.data
    base, positions = out.thread_position(layout, axis), layout.register_positions(axis)
    base = out.asm.value("d", "cvt.u64.u32", base) if dtype_of(op.result).bits == 64 else base
    out[op.result] = Fragment(
        layout.local_shape, lambda index: Offset(base, positions[index[axis]], exact=True)
    )


def define(
    op: tile.MapOp | tile.ViewOp | sm.TransposeQuadsOp,
    out: Emitter,
    make: Callable[[LocalIndex], Element],
    locate: Callable[[LocalIndex], LocalIndex] = lambda index: index,
) -> None:
    place, sources = place_of(op), [(out[operand], locate) for operand in op.operands]

    def located(index: LocalIndex) -> Element:
        outer, out.asm.place = out.asm.place, place
        element = make(index)
        out.asm.place = outer
        return element

    fragment = Fragment(layout_of(op.result).local_shape, located, sources)
    if is_tile(op.result):
        out.defer(op.result, fragment)
    else:
        out[op.result] = Fragment.of(fragment.shape, fragment.elements())


@emit.register
def _view(op: tile.ViewOp, out: Emitter) -> None:
    source, axes = out[op.source], op.axes.data
    order = [axes.index(axis) if axis in axes else None for axis in range(len(source.shape))]

    def locate(index: LocalIndex) -> LocalIndex:
        return tuple(0 if i is None else index[i] for i in order)

    define(op, out, lambda index: source[locate(index)], locate)


@emit.register
def _map(op: tile.MapOp, out: Emitter) -> None:
    asm, kind, operands = out.asm, op.kind.data, [out[operand] for operand in op.of]
    source, result = dtype_of(op.of[-1]), dtype_of(op.result)
    if kind == "cast" and (lacking := [x for x in (source, result) if not can_convert(x, out.target)]):
        raise not_lowered(op, f"converting {lacking[0]} on {out.target.name}")

    def make(index: LocalIndex) -> Element:
        elements = [operand[index] for operand in operands]
        if kind == "broadcast":
            return elements[0]
        if kind == "bitcast":
            return (
                elements[0]
                if isinstance(elements[0], Part)
                else in_register(register(asm, elements[0], source), result)
            )
        if kind == "cast":
            return convert(asm, elements[0], source, result, out.target)
        if kind == "lt" and _is_never_padding(op, index, out):
            return Literal(1)
        if tile.NO_WRAP in op.attributes:
            return compare_without_wrap(asm, kind, elements, source)
        return apply(asm, kind, elements, source, is_tile(op.result))

    shape = layout_of(op.result).local_shape
    pairs_up = kind == "cast" and source is dtypes.f32 and result.is_float and result.bits < 32
    even_axes = [axis for axis, extent in enumerate(shape) if extent % 2 == 0]
    if pairs_up and even_axes:
        axis = max(even_axes, key=lambda axis: (layout_of(op.result).run_length(axis), axis))
        define(op, out, _narrowed_in_pairs(asm, operands[0], axis, result))
    else:
        define(op, out, make)


def _is_never_padding(comparison: tile.MapOp, index: LocalIndex, out: Emitter) -> bool:
    """Of `iota < length`: the least length that the variant allows covers this element in every thread."""
    iota = comparison.of[0].owner
    if not isinstance(iota, tile.IotaOp):
        return False
    local = index[iota.axis.data] if shape_of(iota.result)[iota.axis.data] > 1 else 0
    return layout_of(iota.result).farthest(iota.axis.data, local) < out.bounds(comparison.of[1]).low


def _narrowed_in_pairs(
    asm: Assembly, source: Fragment, axis: int, result: DType
) -> Callable[[LocalIndex], Element]:
    """Neighbours end up packed, as stores and MMAs want them."""
    pairs: dict[LocalIndex, tuple[Part, Part]] = {}

    def make(index: LocalIndex) -> Element:
        even, odd = (with_entry(index, axis, index[axis] & ~1 | bit) for bit in (0, 1))
        if even not in pairs:
            low, high = (register(asm, source[i], dtypes.f32) for i in (even, odd))
            pairs[even] = narrow_pair(asm, low, high, result)
        return pairs[even][index[axis] & 1]

    return make
