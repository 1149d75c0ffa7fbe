"""If-conversion: work of a branch runs whichever side is taken, and a `select` picks each result.

    %v = scf.if %c {                           %x = tile.load … mask(%c)
      %x = tile.load …                 ─►      %v = tile.map select(%c, %x, %other)
      scf.yield %x
    } else { scf.yield %other }

The caller knows which operations are safe to speculate, and which accesses must be predicated instead.
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from xdsl.dialects import scf
from xdsl.ir import Operation, OpResult, SSAValue

from tilec.analysis.dataflow import terminator_of
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import extents_of


def if_convert(
    branch: scf.IfOp, ops: Container[Operation], predicated: Container[Operation], results: Iterable[OpResult]
) -> list[SSAValue]:
    """Copies `ops` to below the branch, which stays, and gives a `select` for each of its `results`."""
    builder, copies = Builder.after(branch), dict[SSAValue, SSAValue]()
    for side, taken in zip(branch.regions, (branch.cond, builder.map("not", branch.cond))):
        for op in (op for op in side.ops if op in ops):
            copy = op.clone(copies)
            if isinstance(copy, tile.Access) and op in predicated:
                _predicate(copy, taken, builder)
            builder.add(copy)
    return [
        builder.map("select", branch.cond, *(copies.get(x, x) for x in yielded_for(result)))
        for result in results
    ]


def yielded_for(result: OpResult) -> list[SSAValue]:
    return [terminator_of(side.block).operands[result.index] for side in result.op.regions]


def _predicate(access: tile.Access, taken: SSAValue, builder: Builder) -> None:
    if isinstance(access, tile.LoadOp):
        mask = taken if access.mask is None else builder.map("and", taken, access.mask)
    else:
        mask = taken if access.mask is None else builder.map("and", access.mask, taken)
        mask = builder.broadcast(mask, extents_of(access.value))
    access.update(mask, access.lengths)
