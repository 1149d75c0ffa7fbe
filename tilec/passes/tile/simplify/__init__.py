"""Constant folding, CSE, DCE and loop-invariant code motion (LICM), with `identities.py` and `dots.py`.

    scf.for … {                                   %q = tile.load …
      %q = tile.load …                            scf.for … {
      %p = tile.dot %q, %k               ─►         %new = tile.dot %q, %k addend(%acc)
      %new = tile.map add(%acc, %p)

xDSL's own `licm` cannot know that a load is pure where its stage does not write the tensor, or that a tile
must stay below the range that defines its extent.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.bounds import Bounds, is_integral
from tilec.analysis.dataflow import (
    GRID_LOOP,
    ancestors,
    defined_inside,
    is_cheap,
    is_pure,
    terminator_of,
    written_tensors,
)
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import extents_of, is_scalar
from tilec.passes.rewriting import erase, kernels_in, move, ops_in, remove_dead_code, replace
from tilec.passes.tile.simplify import dots, identities
from tilec.transforms.cse import merge_if_available

_MAX_ROUNDS = 6


class Simplify(ModulePass):
    name = "simplify"
    needs = Form.WRITTEN.up_to(Form.EXCHANGED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            simplify(kernel)


def simplify(kernel: func.FuncOp) -> None:
    for _ in range(_MAX_ROUNDS):
        canonicalizer = _Canonicalizer(kernel)
        canonicalizer.visit(kernel.body.block, ChainMap(), set())
        remove_dead_code(kernel)
        hoisted = [_hoist_from(op, canonicalizer.bounds) for op in _inside_out(kernel)]
        if not canonicalizer.changed and not any(hoisted):
            break


def _inside_out(root: Operation) -> list[Operation]:
    """The operations that have regions, each after those in it."""
    inner = (op for region in root.regions for block in region.blocks for op in block.ops if op.regions)
    return [*(x for op in inner for x in _inside_out(op)), root]


class _Canonicalizer:
    """One walk that applies the rules and merges equal operations."""

    def __init__(self, kernel: func.FuncOp) -> None:
        self.bounds = Bounds(kernel)
        self.entry = kernel.body.block
        self.changed = False

    def visit(self, block: Block, seen: ChainMap[Hashable, Operation], written: set[SSAValue]) -> None:
        op = block.first_op
        while op is not None:
            previous = op.prev_op
            if self._rewrite(op):
                self.changed = True
                op = previous.next_op if previous else block.first_op  # what the rule made comes next
                continue
            following = op.next_op
            if not op.regions:
                self._merge(op, seen, written)
            elif not isinstance(op, tile.FoldOp | tile.ScanOp):
                inner = written_tensors(op) if isinstance(op, tile.StageOp) else written
                for body in (body for region in op.regions for body in region.blocks):
                    self.visit(body, seen.new_child(), inner)
            op = following

    def _rewrite(self, op: Operation) -> bool:
        if isinstance(op, scf.IfOp) and (truth := tile.constant_of(op.cond)) is not None:
            _inline_branch(op, bool(truth))
            return True
        if isinstance(op, sm.ZeroTailOp) and tile.constant_of(op.when) == 0:
            erase(op)
            return True
        if (value := identities.rewritten(op, self.bounds) or dots.rewritten(op)) is None:
            return False
        if value.type != op.results[0].type:
            value = Builder.before(op).add(tile.MapOp("broadcast", [value], op.results[0].type)).result
        replace(op, [value])
        return True

    def _merge(self, op: Operation, seen: ChainMap[Hashable, Operation], written: set[SSAValue]) -> None:
        is_global = isinstance(op, tile.ConstantOp) and is_scalar(op.result)  # these go to the kernel's top
        if merge_if_available(op, seen.maps[-1] if is_global else seen, written):
            self.changed = True
        elif is_global and op is not self.entry.first_op:
            move(op, Builder(self.entry, self.entry.first_op))


def _inline_branch(branch: scf.IfOp, truth: bool) -> None:
    region = branch.true_region if truth else branch.false_region
    for op in list(region.block.ops)[:-1] if region.blocks else ():
        move(op, Builder.before(branch))
    replace(branch, list(terminator_of(region.block).operands) if region.blocks else [])


def _hoist_from_branch(branch: scf.IfOp) -> bool:
    """Scalar arithmetic that the loop around the branch does not change goes straight out of that loop."""
    loop, moved = branch.parent_op(), False
    if not isinstance(loop, scf.ForOp):
        return False
    for op in [op for region in branch.regions for op in region.ops]:
        is_arithmetic = isinstance(op, tile.MapOp) and is_scalar(op.result)
        if is_arithmetic and not any(defined_inside(x, loop) for x in op.operands):
            move(op, Builder.before(loop))
            moved = True
    return moved


def _holds_before(op: Operation, parent: Operation, stage: Operation, bounds: Bounds) -> bool:
    """What is assumed in a loop that never runs may be false, and a load that trusted it would stray."""
    assumes = isinstance(op, tile.AssumeOp) and bounds(op.source) != bounds(op.result)
    # Once the grid is scheduled, a load's checks are dropped wherever its loop's counter makes them needless.
    trusts = isinstance(op, tile.LoadOp) and isinstance(stage, tile.StageOp) and stage.blocks is not None
    if not assumes and not trusts:
        return True
    if isinstance(parent, scf.ForOp):
        return bounds(parent.lb).high < bounds(parent.ub).low
    return (
        bounds(parent.count).low > 0 if isinstance(parent, tile.GridOp) else isinstance(parent, tile.StageOp)
    )


def _hoist_from(parent: Operation, bounds: Bounds) -> bool:
    """Moves invariant operations out of a loop, and integer arithmetic out of a stage, to the host."""
    if isinstance(parent, scf.IfOp):
        return _hoist_from_branch(parent)
    if not isinstance(parent, scf.ForOp | scf.WhileOp | tile.GridOp | tile.StageOp):
        return False
    is_stage = isinstance(parent, tile.StageOp)
    stage = next((op for op in ancestors(parent) if isinstance(op, tile.StageOp)), parent)
    written, own_axes = written_tensors(stage), {op.axis.data for op in ops_in(parent, tile.RangeOp)}
    keeps_tiles = is_stage or isinstance(parent, tile.GridOp) or GRID_LOOP in parent.attributes

    def pays(op: Operation) -> bool:
        if is_stage:
            arithmetic = isinstance(op, tile.AssumeOp) or (
                isinstance(op, tile.MapOp) and not op.is_inline_ptx
            )
            return arithmetic and all(is_scalar(x) and is_integral(x) for x in (*op.operands, *op.results))
        if all(map(is_scalar, op.results)):
            return True
        movable = isinstance(op, tile.LoadOp | tile.MapOp | tile.ViewOp | tile.ReduceOp) and not keeps_tiles
        return movable and not is_cheap(op.results[0]) and own_axes.isdisjoint(extents_of(op.results[0]))

    moved = False
    for op in [op for region in parent.regions for op in region.block.ops]:
        is_invariant = is_pure(op, written) and not any(defined_inside(x, parent) for x in op.operands)
        if is_invariant and pays(op) and _holds_before(op, parent, stage, bounds):
            move(op, Builder.before(parent))
            moved = True
    return moved
