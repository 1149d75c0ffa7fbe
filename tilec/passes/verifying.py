"""Finds what is wrong with IR: dominance, which xDSL leaves out, each operation's rules, and protocols."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import Block, ErasedSSAValue, Operation, SSAValue
from xdsl.parser import ForwardDeclaredValue
from xdsl.utils.exceptions import DiagnosticException

from tilec.dialects import tile
from tilec.dialects.sm.protocol import Violation, verify_protocol
from tilec.dialects.types import Axis, extents_of


class Problem(NamedTuple):
    op: Operation
    reason: str

    def __str__(self) -> str:
        return f"{self.op.name}: {self.reason}"


def problem_in(root: Operation) -> Problem | None:
    """The first operation that is wrong, and why; None if the IR is valid."""
    return next(_used_too_early(root, set()), None) or _broken_rule(root) or _broken_protocol(root)


def reason_of(error: BaseException) -> str:
    if isinstance(error, DiagnosticException):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _broken_rule(root: Operation) -> Problem | None:
    for op in root.walk(region_first=True):  # inner ones come first, so the first that fails is to blame
        try:
            op.verify(verify_nested_ops=False)
            for block in _blocks_of(op):
                if block.first_op is None:  # only the block's own verifier misses its terminator then
                    block.verify()
        except Exception as error:  # a verifier may trip over one fault while it looks for another
            return Problem(op, reason_of(error))
    return None


def _broken_protocol(root: Operation) -> Problem | None:
    try:
        for stage in tile.stages_in(root):
            verify_protocol(stage)
    except Violation as violation:
        return Problem(violation.op, str(violation))
    return None


def _blocks_of(op: Operation) -> list[Block]:
    return [block for region in op.regions for block in region.blocks]


def _used_too_early(parent: Operation, visible: set[SSAValue | Axis]) -> Iterator[Problem]:
    """Regions have one block, so a definition reaches just what follows it in its block, at any depth."""
    for block in _blocks_of(parent):
        defined: list[SSAValue | Axis] = [*block.args]
        visible.update(defined)
        for op in block.ops:
            for number, operand in enumerate(op.operands):
                if operand not in visible:
                    yield Problem(op, f"operand {number} {_absence_of(operand)}")
            for extent in (extent for result in op.results for extent in extents_of(result)):
                if isinstance(extent, Axis) and extent not in visible:
                    yield Problem(
                        op, f"its result has the extent {extent}, whose tile.range is not before it"
                    )
            yield from _used_too_early(op, visible)
            own = [*op.results, op.axis.data] if isinstance(op, tile.RangeOp) else op.results
            defined += (new for new in own if new not in visible)
            visible.update(own)
        visible.difference_update(defined)


def _absence_of(value: SSAValue) -> str:
    if isinstance(value, ForwardDeclaredValue):
        return "is used before its definition"
    if isinstance(value, ErasedSSAValue) or value.owner.parent is None:
        return "comes from an operation that was erased, or never inserted"
    return "is used where its definition does not reach: before it, or outside its block"
