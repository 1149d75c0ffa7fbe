"""Operations that stay within a thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.dialects.builtin import IntAttr

from tilec import dtypes
from tilec.analysis.dataflow import without_views
from tilec.codegen import packed
from tilec.codegen.arithmetic import apply, compare_without_wrap
from tilec.codegen.conversions import convert, converted, narrow_pair
from tilec.codegen.elements import (
    Element,
    Fragment,
    Literal,
    LocalIndex,
    Offset,
    Part,
    from_words,
    in_register,
    in_runs,
    register,
    to_words,
    with_entry,
)
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.fields import two_fields
from tilec.codegen.inline_ptx import run_text
from tilec.codegen.positions import on_positions
from tilec.dialects import sm, tile
from tilec.dialects.layout import Layout
from tilec.dialects.syntax import place_of
from tilec.dialects.types import dtype_of, is_tile, layout_of, shape_of
from tilec.dtypes import DType
from tilec.errors import CompileError


@emit.register
def _constant(op: tile.ConstantOp, out: Emitter) -> None:
    out[op.result] = Fragment(layout_of(op.result).local_shape, lambda _: Literal(op.number))


@emit.register
def _assume(op: tile.AssumeOp, out: Emitter) -> None:
    out[op.result] = out[op.source][()]


@emit.register
def _query(op: sm.QueryOp, out: Emitter) -> None:
    unit = "clusterid" if out.stage.blocks_as_one > 1 else "ctaid"
    names = {"block": f"%{unit}.x", "blocks": f"%n{unit}.x", "rank": "%cluster_ctarank"}
    special = out.counting_members(names[op.what.data])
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
    op: tile.MapOp | tile.ViewOp | tile.Regrouping | sm.WarpTranspose,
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
def _rearrange(op: tile.ViewOp | tile.ReshapeOp | tile.RepeatOp, out: Emitter) -> None:
    source, locate = out[op.source], _locator(op)
    define(op, out, lambda index: source[locate(index)], locate)


def _locator(op: tile.ViewOp | tile.ReshapeOp | tile.RepeatOp) -> Callable[[LocalIndex], LocalIndex]:
    """From an index into the result to one into the source."""
    old, new = layout_of(op.source).local_shape, layout_of(op.result).local_shape
    if isinstance(op, tile.ReshapeOp):
        return lambda index: tuple(map(int, np.unravel_index(np.ravel_multi_index(index, new), old)))
    if isinstance(op, tile.RepeatOp):
        axis = op.axis.data
        return lambda index: with_entry(index, axis, index[axis] // (new[axis] // old[axis]))
    order = [op.axes.data.index(axis) if axis in op.axes.data else None for axis in range(len(old))]
    return lambda index: tuple(0 if i is None else index[i] for i in order)


@emit.register
def _repack(op: tile.RepackOp, out: Emitter) -> None:
    asm, source = out.asm, out[op.source]

    def locate(index: LocalIndex) -> LocalIndex:
        return (*index[:-1], index[-1] // 2 if op.unpacks else index[-1] * op.ratio)

    def unpack(index: LocalIndex) -> Element:
        # Decoders take whole words, so bytes that were read one by one are gathered first.
        byte, together = locate(index)[-1], math.gcd(source.shape[-1], 4)
        run = [source[(*index[:-1], byte - byte % together + i)] for i in range(together)]
        return Part(to_words(asm, run, dtypes.u8)[0], byte % together * 8 + index[-1] % 2 * 4)

    def pack(index: LocalIndex) -> Element:
        first, *others = (source[(*index[:-1], op.ratio * index[-1] + i)] for i in range(op.ratio))
        word = register(asm, first, dtypes.f4e2m1)
        for shift, element in zip(range(4, 32, 4), others):
            if element != Part(word, shift):
                word = asm.value("r", "bfi.b32", register(asm, element, dtypes.f4e2m1), word, shift, 4)
        return in_register(word, dtype_of(op.result))

    define(op, out, unpack if op.unpacks else pack, locate)


@emit.register
def _map(op: tile.MapOp, out: Emitter) -> None:
    asm, kind, operands = out.asm, op.kind.data, [out[operand] for operand in op.of]
    source, result = dtype_of(op.of[-1]), dtype_of(op.result)
    if tile.has_expansion(kind, source):
        hint = "a pass that adds one must come before `expand-functions`"
        raise CompileError(f"there is no PTX for `{kind}` on {source}", place_of(op), hint)

    def make(index: LocalIndex) -> Element:
        if op.is_inline_ptx:
            return run_text(
                asm, op, [operand[index] for operand in operands[: len(operands) - (kind == "ptx")]]
            )
        if kind == "select" and isinstance(known := operands[0][index], Literal):
            return operands[1 if known.number else 2][index]
        elements = [operand[index] for operand in operands]
        if kind == "broadcast":
            return elements[0]
        if kind == "bitcast" and source is dtypes.f4e2m1:
            return Part(asm.value("r", "and.b32", register(asm, elements[0], source), 15), 0)
        if kind == "bitcast":
            is_packed = isinstance(elements[0], Part)
            return elements[0] if is_packed else in_register(register(asm, elements[0], source), result)
        if kind == "dot_fp4":
            return packed.dot_fp4(asm, *(register(asm, element, source) for element in elements))
        if kind == "cast" and isinstance(elements[0], Part) and _widens_loaded_bytes(op):
            return packed.decode_byte(asm, elements[0], source, result)
        if kind == "cast":
            return convert(asm, elements[0], source, result, out.target)
        if not source.is_float and (known := on_positions(op, index, elements, out)):
            return known
        if (
            kind == "mul"
            and source is dtypes.u64
            and all(out.bounds(x).within(*dtypes.u32.limits) for x in op.of)
        ):
            # ptxas would keep the additions of the high words' products.
            halves = (
                register(asm, convert(asm, x, source, dtypes.u32, out.target), dtypes.u32) for x in elements
            )
            return asm.value("d", "mul.wide.u32", *halves)
        if tile.NO_WRAP in op.attributes:
            return compare_without_wrap(asm, kind, elements, source)
        return apply(asm, kind, elements, source)

    def narrow(pair: Sequence[LocalIndex]) -> Sequence[Element]:
        low, high = (converted(asm, operands[0][i], source, dtypes.f32, out.target) for i in pair)
        return narrow_pair(asm, low, high, result)

    def combine(pair: Sequence[LocalIndex]) -> Sequence[Element]:
        words = [to_words(asm, [operand[i] for i in pair], source)[0] for operand in operands]
        word = packed.ARITHMETIC[kind](asm, *words, source)
        return from_words(asm, [word], source, 2)

    if kind == "cast" and _narrows_from_f32(source, result):
        define(op, out, _in_pairs(layout_of(op.result), narrow))
        if _frees_an_accumulator(op):
            out[op.result].elements()
    elif kind == "field":
        define(op, out, _fields(op, out))
    elif kind in packed.ARITHMETIC and source.bits == 16:
        define(op, out, _in_pairs(layout_of(op.result), combine))
    else:
        define(op, out, make)


def _fields(op: tile.MapOp, out: Emitter) -> Callable[[LocalIndex], Element]:
    (word, amount, mask, pattern), layout, hint = op.of, layout_of(op.result), op.attributes.get(tile.NIBBLES)
    axis = _pair_axis(layout)
    are_nibbles = axis is not None and hint == IntAttr(axis) and layout.run_length(axis) % 2 == 0
    numbers = out.bounds(mask).low, out.bounds(pattern).low, out.bounds(amount).divisor

    def two(pair: Sequence[LocalIndex]) -> Sequence[Element]:
        words, amounts = ([out[x][index] for index in pair] for x in (word, amount))
        both = two_fields(out.asm, words, dtype_of(word), amounts, *numbers, are_nibbles)
        return from_words(out.asm, [both], dtype_of(op.result), 2)

    return _in_pairs(layout, two)


def _narrows_from_f32(source: DType, result: DType) -> bool:
    """Whether a cast ends in the instruction that rounds two f32."""
    is_decoding = source is dtypes.f4e2m1 or (source.bits == 8 and result is dtypes.f16)
    return source.wide is dtypes.f32 and result.is_float and result.bits < 32 and not is_decoding


def _widens_loaded_bytes(cast: tile.MapOp) -> bool:
    """Neighbours then share a register, and can be converted two at a time."""
    source = without_views(cast.of[0])
    is_loaded = isinstance(source.owner, sm.FromSharedOp | tile.LoadOp) and is_tile(source)
    are_bytes = dtype_of(source) in (dtypes.i8, dtypes.u8) and dtype_of(cast.result) in (
        dtypes.f16,
        dtypes.bf16,
    )
    return is_loaded and are_bytes and layout_of(source).run_length(len(shape_of(source)) - 1) > 1


def _frees_an_accumulator(cast: tile.MapOp) -> bool:
    """If it rounds all of one now, the rest of the epilogue has half of its registers for what it loads."""
    has_epilogue = any(isinstance(use.operation, tile.MapOp) for use in cast.result.uses)
    return isinstance(cast.of[0].owner, sm.AwaitOp) and cast.of[0].has_one_use() and has_epilogue


def _in_pairs(
    layout: Layout, make_pair: Callable[[Sequence[LocalIndex]], Sequence[Element]]
) -> Callable[[LocalIndex], Element]:
    """Neighbours end up packed, as stores and MMAs want them."""
    if (axis := _pair_axis(layout)) is None:
        return lambda index: make_pair([index, index])[0]
    return in_runs(axis, 2, make_pair)


def _pair_axis(layout: Layout) -> int | None:
    even_axes = [axis for axis, extent in enumerate(layout.local_shape) if extent % 2 == 0]
    return max(even_axes, key=lambda axis: (layout.run_length(axis), axis), default=None)
