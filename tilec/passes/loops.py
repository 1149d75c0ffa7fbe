"""What a pass on loops needs. Public, by way of `rewriting.py`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.queries import ops_in, values_in
from tilec.dialects.syntax import place_of
from tilec.dialects.types import Axis, AxisAttr, Extent, dtype_of, extents_of, retype, value_type
from tilec.errors import CompileError


def clone_body(
    builder: Builder, loop: scf.ForOp, counter: SSAValue, carried: Sequence[SSAValue]
) -> list[SSAValue]:
    """Adds one trip of a loop, for this counter and these carried values. Gives those that it hands on.

    Each `tile.range` in the copy gets an axis of its own. So a loop over `tiles` can be copied only if they
    have a `size=`, or after `pad-tiles`: two axes might otherwise be given different sizes.
    """
    axes = _new_axes(loop)
    values: dict[SSAValue, SSAValue] = dict(zip(loop.body.block.args, (counter, *carried), strict=True))
    *work, end = loop.body.block.ops
    for op in work:
        _rename_axes(builder.add(op.clone(values)), axes)
    return [values.get(value, value) for value in end.operands]


def _new_axes(loop: scf.ForOp) -> dict[Extent, Axis]:
    taken = {op.axis.data.name for op in ops_in(tile.kernel_of(loop), tile.RangeOp)}
    counted, axes = {op.axis.data for op in ops_in(loop, tile.CountOp)}, dict[Extent, Axis]()
    for axis in (op.axis.data for op in ops_in(loop, tile.RangeOp)):
        if axis.size is None and axis not in counted:
            message = f"cannot copy a trip of the loop over `{axis.name}`, whose tiles have no size yet"
            raise CompileError(message, place_of(loop), "put the pass after `pad-tiles`")
        taken.add(name := next(x for n in itertools.count(2) if (x := f"{axis.name}_{n}") not in taken))
        axes[axis] = Axis(name, axis.size)
    return axes


def _rename_axes(root: Operation, axes: dict[Extent, Axis]) -> None:
    for value in values_in(root):
        if not axes.keys().isdisjoint(extents := extents_of(value)):
            retype(value, value_type(dtype_of(value), [axes.get(e, e) for e in extents]))
    for op in root.walk():
        if isinstance(op, tile.RangeOp | tile.CountOp) and op.axis.data in axes:
            op.axis = AxisAttr(axes[op.axis.data])
