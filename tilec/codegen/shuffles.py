"""Warp shuffles and votes: butterfly reductions, and transposes within a warp."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from tilec import dtypes
from tilec.analysis.masks import masked_terms
from tilec.codegen.arithmetic import apply
from tilec.codegen.assembly import Assembly, vector
from tilec.codegen.conversions import convert
from tilec.codegen.elements import (
    Element,
    Fragment,
    LocalIndex,
    from_words,
    in_runs,
    local_indices,
    register,
    to_words,
    with_entry,
)
from tilec.codegen.elementwise import define
from tilec.codegen.emitter import Emitter, emit
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.layout import WARP
from tilec.dialects.tile.collectives import FUSED, PACKED
from tilec.dialects.types import dtype_of, layout_of
from tilec.dtypes import DType


@emit.register
def _warp_reduce(op: sm.WarpReduceOp, out: Emitter) -> None:
    asm, source, axis, dtype = out.asm, out[op.source], op.axis.data, dtype_of(op.source)
    lane_bits = (layout_of(op.source).thread_bits & ~layout_of(op.result).thread_bits) % WARP

    mask, terms, fill = masked_terms(op) or (None, op.source, None)
    factors = [out[x] for x in tile.operands_of(terms, "mul")] if FUSED in op.attributes else []

    def tree(elements: Sequence[Element]) -> Element:
        half = len(elements) // 2
        return (
            apply(asm, op.kind.data, [tree(elements[:half]), tree(elements[half:])], dtype)
            if half
            else elements[0]
        )

    def pairwise(indices: Sequence[LocalIndex]) -> Element:
        if len(indices) == 1:
            return out[terms][indices[0]]
        if factors and len(indices) <= tunables.LONGEST_FMA_CHAIN:
            earlier = pairwise(indices[:-1])
            return apply(asm, "fma", [*(factor[indices[-1]] for factor in factors), earlier], dtype)
        half = len(indices) // 2
        return apply(asm, op.kind.data, [pairwise(indices[:half]), pairwise(indices[half:])], dtype)

    def by_runs(indices: Sequence[LocalIndex]) -> Element:
        """Neighbours that are valid together need one mask, on their total."""
        if mask is None or fill is None:
            return pairwise(indices)
        runs = itertools.groupby(indices, out[mask].__getitem__)
        return tree(
            [apply(asm, "select", [valid, pairwise([*run]), out[fill][()]], dtype) for valid, run in runs]
        )

    def in_pairs(indices: Sequence[LocalIndex]) -> Element:
        (narrow,) = tile.operands_of(op.source, "cast")
        half = dtype_of(narrow)
        words = to_words(asm, [out[narrow][index] for index in indices], half)
        for i in range(0, 2 * len(words) - 2, 2):  # a tree, whose root comes last
            words.append(asm.value("r", f"{op.kind.data}.NaN.{half}x2", *words[i : i + 2]))
        both = [convert(asm, x, half, dtype, out.target) for x in from_words(asm, words[-1:], half, 2)]
        return apply(asm, op.kind.data, both, dtype)

    shape, join = with_entry(source.shape, axis, 1), in_pairs if PACKED in op.attributes else by_runs
    totals = [join([with_entry(i, axis, j) for j in range(source.shape[axis])]) for i in local_indices(shape)]
    for distance in (1 << bit for bit in range(5) if lane_bits >> bit & 1):
        others = [_from_other_lane(asm, register(asm, total, dtype), distance, dtype) for total in totals]
        totals = [apply(asm, op.kind.data, pair, dtype) for pair in zip(totals, others)]
    out[op.result] = Fragment.of(shape, totals)


def _from_other_lane(asm: Assembly, value: str, distance: int, dtype: DType) -> str:
    if dtype.bits == 32:
        return asm.fresh("r", "shfl.sync.bfly.b32", value, distance, 31, -1)
    halves = [_from_other_lane(asm, half, distance, dtypes.u32) for half in asm.halves("r", value)]
    return asm.fresh("d", "mov.b64", vector(halves))


@emit.register
def _transpose_quads(op: sm.TransposeQuadsOp, out: Emitter) -> None:
    """Each lane has four pairs. In two rounds it swaps half of them with a neighbour."""
    asm, source, axis, dtype = out.asm, out[op.source], op.axis.data, dtype_of(op.source)

    def transposed(run: Sequence[LocalIndex]) -> list[Element]:
        elements = [source[index] for index in run]
        pairs = [to_words(asm, elements[i : i + 2], dtype)[0] for i in range(0, 8, 2)]
        for distance in (1, 2):
            is_lower = asm.has_none_of(out.thread, distance)
            for i in (0, 3 - distance):
                low, high = pairs[i], pairs[i + distance]
                given = asm.fresh("r", "selp.b32", high, low, is_lower)
                got = _from_other_lane(asm, given, distance, dtypes.u32)
                pairs[i] = asm.fresh("r", "selp.b32", low, got, is_lower)
                pairs[i + distance] = asm.fresh("r", "selp.b32", got, high, is_lower)
        return [element for pair in pairs for element in from_words(asm, [pair], dtype, 2)]

    define(op, out, in_runs(axis, 8, transposed))


@emit.register
def _transpose_squares(op: sm.TransposeSquaresOp, out: Emitter) -> None:
    asm, source, axis, dtype = out.asm, out[op.source], op.axis.data, dtype_of(op.source)
    other = next(i for i, count in enumerate(layout_of(op.result).local_shape) if count < source.shape[i])

    def first_source(index: LocalIndex) -> LocalIndex:
        return with_entry(with_entry(index, axis, index[axis] // 2), other, 2 * index[other])

    def transposed(run: Sequence[LocalIndex]) -> list[Element]:
        first = first_source(run[0])
        pair = [source[with_entry(first, other, first[other] + i)] for i in (0, 1)]
        word = asm.fresh("r", "movmatrix.sync.aligned.m8n8.trans.b16", *to_words(asm, pair, dtype))
        return from_words(asm, [word], dtype, 2)

    define(op, out, in_runs(axis, 2, transposed), first_source)


@emit.register
def _any_in_warp(op: sm.AnyInWarpOp, out: Emitter) -> None:
    asm, elements = out.asm, out[op.source].elements()
    own = functools.reduce(lambda a, b: apply(asm, "or", [a, b], dtypes.bool_), elements)
    out[op.result] = asm.fresh("p", "vote.sync.any.pred", register(asm, own, dtypes.bool_), -1)
