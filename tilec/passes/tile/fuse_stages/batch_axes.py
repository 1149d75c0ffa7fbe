"""Gives a grid the batch axes of the tensors that it shares with another stage, by (de)linearising.

grid i in range(B * H):                  ─►      grid b in range(B), h in range(H):
    s[i // H, i % H] = …                             s[b, h] = …

grid b in range(B), h in range(H):       ─►      grid i in range(B * H):
    s[b * H + h] = …                                 s[i] = …
"""

from __future__ import annotations

import itertools
from collections.abc import Collection

from xdsl.ir import SSAValue

from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import is_scalar, tensor_of
from tilec.passes.rewriting import move, replace
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, number_of

Lengths = dict[Size, Size]  # for each index of an access, the length of the tensor's axis


def rebatched(nest: Nest, tensors: Collection[SSAValue], ctx: FusionContext) -> Nest:
    """A draft; the nest itself if its axes are those of the tensors already."""

    def lengths_at(nest: Nest) -> list[Lengths]:
        accesses = (op for op in nest.accesses if op.base in tensors)
        return [dict(zip(map(nest.polynomials, op.starts), tensor_of(op.base).shape)) for op in accesses]

    nest = ctx.restyled(nest, lambda x: _axis_to_split(x, lengths_at(x)), _split)
    return ctx.restyled(nest, lambda x: _axes_to_merge(x, lengths_at(x)), _merge)


def _axis_to_split(nest: Nest, accesses: list[Lengths]) -> tuple[Cut, Size, Size] | None:
    for lengths, cut in itertools.product(accesses, (cut for cut in nest.axes if cut.is_scalar)):
        position = nest.polynomials(number_of(cut))
        for index, inner in lengths.items():
            outer = lengths.get(Size.call("floordiv", position, inner))
            is_remainder = index == Size.call("mod", position, inner) and inner.constant != 1
            if is_remainder and outer is not None and outer * inner == cut.high:
                return cut, outer, inner
    return None


def _axes_to_merge(nest: Nest, accesses: list[Lengths]) -> tuple[Cut, Cut] | None:
    dimensions = {size for op in nest.accesses for size in tensor_of(op.base).shape}  # never negative
    pairs = itertools.permutations((cut for cut in nest.axes if cut.is_scalar and cut.high in dimensions), 2)
    return next((pair for pair in pairs if any(_flat_position(nest, *pair) in x for x in accesses)), None)


def _flat_position(nest: Nest, outer: Cut, inner: Cut) -> Size:
    return nest.polynomials(number_of(outer)) * inner.high + nest.polynomials(number_of(inner))


def _split(found: tuple[Cut, Size, Size], nest: Nest, ctx: FusionContext) -> None:
    cut, outer, inner = found
    position = nest.polynomials(number_of(cut))
    parts = [_values_of(nest, Size.call(kind, position, inner)) for kind in ("floordiv", "mod")]
    (b, h), builder = _add_axes(nest, [outer, inner], ctx)
    _drop_axis(cut, builder.map("add", builder.map("mul", b, builder.size(inner, ctx.symbols)), h))
    for values, new in zip(parts, (b, h)):
        for value in values:
            value.replace_all_uses_with(new)


def _merge(found: tuple[Cut, Cut], nest: Nest, ctx: FusionContext) -> None:
    outer, inner = found
    flat = _values_of(nest, _flat_position(nest, outer, inner))
    (i,), builder = _add_axes(nest, [outer.high * inner.high], ctx)
    length = builder.size(inner.high, ctx.symbols)
    for cut, position in zip(found, [builder.map(kind, i, length) for kind in ("floordiv", "mod")]):
        _drop_axis(cut, position)
    for value in flat:
        value.replace_all_uses_with(i)


def _values_of(nest: Nest, formula: Size) -> list[SSAValue]:
    return [x for op in nest.ops for x in op.results if is_scalar(x) and nest.polynomials(x) == formula]


def _add_axes(nest: Nest, lengths: list[Size], ctx: FusionContext) -> tuple[list[SSAValue], Builder]:
    """Around the whole grid. Gives their positions, and a builder for the start of what is within them."""
    body, positions = list(nest.stage.body.ops), []
    builder = Builder(nest.stage.body.block, None, nest.stage.location)
    for length in lengths:
        builder = builder.inside(builder.add(tile.GridOp(builder.size(length, ctx.symbols))).body.block)
        positions += builder.block.args
    for op in body:
        move(op, builder)
    return positions, Builder.before(body[0])


def _drop_axis(cut: Cut, position: SSAValue) -> None:
    assert cut.loop is not None
    number_of(cut).replace_all_uses_with(position)
    for op in list(cut.loop.body.ops):
        move(op, Builder.before(cut.loop))
    replace(cut.loop, [])
