"""Combining extents, by NumPy's rule, and explaining it when they do not combine."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from tilec.dialects.syntax import place_of
from tilec.dialects.types import Axis, Extent, extents_of
from tilec.errors import CompileError
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.values import describe, show_extent, show_extents


def combined_extents(
    emit: Emitter, operands: Sequence[SSAValue], leading: int | None = None
) -> tuple[Extent, ...]:
    """The extents that the operands broadcast to, or only the `leading` ones."""
    rank = max((len(extents_of(x)) for x in operands), default=0)
    combined: list[Extent] = [1] * rank
    owners: dict[int, SSAValue] = {}
    for operand in operands:
        for axis, extent in enumerate(extents_of(operand)[:leading], rank - len(extents_of(operand))):
            if combined[axis] == 1:
                combined[axis], owners[axis] = extent, operand
            elif extent not in (1, combined[axis]):
                problem = f"cannot combine {describe(owners[axis])} with {describe(operand)}"
                raise mismatch(emit, problem, (combined[axis], owners[axis]), (extent, operand))
    return tuple(combined[:leading])


def with_rank(emit: Emitter, value: SSAValue, rank: int) -> SSAValue:
    """A tile with axes of 1 in front, up to `rank`. A scalar broadcasts as it is."""
    own = len(extents_of(value))
    return emit.view(value, [-1] * (rank - own) + list(range(own))) if 0 < own < rank else value


def elementwise(emit: Emitter, kind: str, *operands: SSAValue) -> SSAValue:
    """A `tile.map` on operands whose types agree already."""
    rank = len(combined_extents(emit, operands))
    return emit.map(kind, *(with_rank(emit, operand, rank) for operand in operands))


def aligned_to(emit: Emitter, value: SSAValue, extents: Sequence[Extent]) -> SSAValue:
    """The value, ready to broadcast to `extents` and no further."""
    own = extents_of(value)
    surplus = len(own) - len(extents)
    problem = f"cannot broadcast {describe(value)} to {show_extents(extents)}"
    if surplus > 0:
        if any(extent != 1 for extent in own[:surplus]):
            raise emit.error(f"{problem}: it has more axes", "reduce it first, or index with `None`")
        value = emit.view(value, range(surplus, len(own)))
    for extent, wanted in zip(reversed(own), reversed(extents)):
        if extent not in (1, wanted):
            raise mismatch(emit, problem, (extent, value), (wanted, None))
    return with_rank(emit, value, len(extents))


def mismatch(emit: Emitter, problem: str, *sides: tuple[Extent, SSAValue | None]) -> CompileError:
    """The error for two extents that differ, each with the tile that has it."""
    names = " and ".join(show_extent(extent) for extent, _ in sides)
    notes = [note for extent, value in sides if (note := _origin(emit, extent, value))]
    kinds = {type(extent) for extent, _ in sides}
    if kinds == {int, Axis}:
        notes.append(
            "the last range is shorter than the others, so shape tiles by the ranges themselves, as in "
            "`zeros([m, n], f32)`, or use `pad`"
        )
    elif kinds == {Axis}:
        notes.append("ranges match only if they come from one `tiles`; `t[:, None]` and `t.T` line axes up")
    return emit.error(f"{problem}: the extents {names} differ", "; ".join(notes) or None)


def _origin(emit: Emitter, extent: Extent, value: SSAValue | None) -> str | None:
    if isinstance(extent, Axis):
        start = emit.ranges[extent].start
        value = start if isinstance(start, SSAValue) else None
    op: Operation | None = None
    while value is not None:  # back to the first operation that had this extent
        op = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
        value = next((x for x in op.operands if extent in extents_of(x)), None) if op else None
    place = place_of(op)
    if place is None:
        return None
    where = f"line {place.line}, column {place.column}" if place.file == emit.place.file else str(place)
    return f"{show_extent(extent)} comes from {'the `tiles` at ' * isinstance(extent, Axis)}{where}"
