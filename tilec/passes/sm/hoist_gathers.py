"""Works out the unchanging part of a gather's addresses once, before its loop.

    scf.for %r { sm.copy %x starts(%rows + %r, %column) }
becomes
    %offsets = %rows * sm.stride %x
    scf.for %r { sm.copy %x starts(%r, %offsets + %column) }

The offsets join the index of the contiguous axis. That is no longer a position in the tensor, but
`bound-accesses` has already put all checks into the mask.
"""

from __future__ import annotations

import functools

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import defined_inside, inner_loops_around
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import is_tile, retype, tensor_of
from tilec.passes.rewriting import kernels_in, ops_in, remove_dead_code


class HoistGathers(ModulePass):
    name = "hoist-gathers"
    needs = Form.LAID_OUT.up_to(Form.PIPELINED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            if sum(map(_hoist, ops_in(kernel, sm.CopyOp))):
                remove_dead_code(kernel)


def _hoist(copy: sm.CopyOp) -> bool:
    loops, unit, indices = inner_loops_around(copy), tensor_of(copy.base).known.unit_axis, copy.indices
    if not loops or unit is None or is_tile(indices[unit].start):
        return False
    outside, inside = Builder.before(loops[0]), Builder.before(copy)
    offsets: list[SSAValue] = []
    for axis, index in enumerate(indices):
        if is_tile(index.start) and (parts := _split(index.start, loops[0], outside, inside)):
            offsets.append(outside.map("mul", parts[0], outside.add(sm.StrideOp(copy.base, axis)).result))
            indices[axis] = index._replace(start=parts[1])
    if offsets:
        total = functools.reduce(lambda a, b: outside.map("add", a, b), offsets)
        indices[unit] = indices[unit]._replace(start=inside.map("add", total, indices[unit].start))
        copy.update(copy.mask, copy.lengths, indices)
    return bool(offsets)


def _split(
    value: SSAValue, loop: Operation, outside: Builder, inside: Builder
) -> tuple[SSAValue, SSAValue] | None:
    """A tile from before the loop, and a scalar to add to it."""
    op = value.owner
    if not defined_inside(value, loop):
        return value, inside.constant(0)
    if isinstance(op, tile.ViewOp) and (parts := _split(op.source, loop, outside, inside)):
        viewed = outside.view(parts[0], op.axes.data)
        retype(viewed, value.type)
        return viewed, parts[1]
    if isinstance(op, tile.MapOp) and op.kind.data in ("add", "sub"):
        for tiled, scalar in (op.of, op.of[::-1]) if op.kind.data == "add" else (op.of,):
            if not is_tile(scalar) and (parts := _split(tiled, loop, outside, inside)):
                return parts[0], inside.map(op.kind.data, parts[1], scalar)
    return None
