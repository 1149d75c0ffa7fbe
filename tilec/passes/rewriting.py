"""Small edits of the IR that several passes make. Public, for people who write passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, Region, SSAValue

from tilec.analysis.dataflow import constant_trips, has_effect
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.queries import kernels_in, maker, ops_in, target_of, values_in
from tilec.dialects.types import Extent, dtype_of, extents_of, is_tile, retype, value_type
from tilec.passes.loops import clone_body
from tilec.transforms.dce import remove_dead_code

__all__ = [
    "add_for",
    "add_if",
    "clone_body",
    "constant_trips",
    "erase",
    "has_effect",
    "inline_combine",
    "kernels_in",
    "maker",
    "move",
    "ops_in",
    "remove_dead_code",
    "rename_extents",
    "repeat_in_else",
    "replace",
    "shift_positions",
    "target_of",
    "values_in",
]


def erase(op: Operation) -> None:
    """Removes an operation whose results have no use."""
    op.detach()
    op.erase()


def replace(op: Operation, values: Sequence[SSAValue]) -> None:
    """Gives the uses of each result to a value, and removes the operation."""
    for result, value in zip(op.results, values, strict=True):
        value.name_hint = value.name_hint or result.name_hint
        result.replace_all_uses_with(value)
    erase(op)


def move(op: Operation, builder: Builder) -> None:
    """To where the builder inserts."""
    op.detach()
    builder.add(op)


def add_for(
    builder: Builder, start: SSAValue, stop: SSAValue, step: SSAValue, initial: Sequence[SSAValue] = ()
) -> tuple[scf.ForOp, Builder]:
    """A loop, and a builder for its body, which the caller ends with a yield."""
    body = Block(arg_types=[start.type, *(value.type for value in initial)])
    return builder.add(scf.ForOp(start, stop, step, initial, body)), builder.inside(body)


def add_if(
    builder: Builder, condition: SSAValue, like: Sequence[SSAValue] = ()
) -> tuple[scf.IfOp, Builder, Builder]:
    """A branch with results typed `like`, and a builder for each side, which the caller ends with a yield."""
    then, otherwise = Block(), Block()
    branch = scf.IfOp(condition, [value.type for value in like], Region(then), Region(otherwise))
    return builder.add(branch), builder.inside(then), builder.inside(otherwise)


def repeat_in_else(branch: scf.IfOp, wanted: Callable[[Operation], bool]) -> None:
    """Gives the empty side of a branch without results some of the other's operations, and all they need."""
    branch.false_region.erase_block(0, safe_erase=False)
    branch.true_region.clone_into(branch.false_region)
    remove_dead_code(branch, lambda op: branch.true_region.is_ancestor(op) or wanted(op))


def inline_combine(builder: Builder, combine: Block, tiles: Sequence[SSAValue]) -> list[SSAValue]:
    """What a block of constants and maps on scalars, such as a fold's or a scan's, gives for whole tiles."""
    values: dict[SSAValue, SSAValue] = dict(zip(combine.args, tiles))
    *work, end = combine.ops
    for op in work:
        if isinstance(op, tile.MapOp):
            operands = (values.get(operand, operand) for operand in op.of)
            values[op.result] = builder.map(op.kind.data, *operands, dtype=dtype_of(op.result))
            maker(values[op.result], tile.MapOp).attributes |= op.attributes
        else:
            builder.add(op.clone(values)).location = builder.location
    return [values.get(result, result) for result in end.operands]


def shift_positions(op: Operation, extent: Extent, offset: SSAValue) -> Sequence[SSAValue]:
    """Makes an operation's positions along an extent count from `offset`. Gives its results, perhaps new."""
    builder = Builder.before(op)
    if isinstance(op, tile.IotaOp) and extent in extents_of(op.result):
        own = builder.iota(extents_of(op.result), op.axis.data, dtype_of(op.result))
        shifted = [builder.map("add", own, builder.cast(offset, dtype_of(own)))]
        replace(op, shifted)
        return shifted
    if isinstance(op, tile.Access) and extent not in extents_of(op.base):  # such a base begins there too
        indices = op.indices
        for i, index in enumerate(indices):
            if index.axis >= 0 and extents_of(op.tile)[index.axis] == extent:
                start = builder.map("add", index.start, builder.map("mul", offset, index.step))
                indices[i] = index._replace(start=start)
        op.update(op.mask, op.lengths, indices)
    return op.results


def rename_extents(root: Operation, names: Mapping[Extent, Extent]) -> None:
    """In the type of every tile that is made within `root`."""
    for value in filter(is_tile, values_in(root)):
        retype(value, value_type(dtype_of(value), [names.get(e, e) for e in extents_of(value)]))
