"""Deals out loops whose iterations are independent, such as the sweep that stores a softmax."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from tilec.analysis.dataflow import defined_inside, has_effect, innermost_block, written_tensors
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.kinds import Unsplit
from tilec.dialects.types import extents_of, is_tile
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.split_reductions.shares import add_share_axis, ends_of_share, run_over, runs_forwards

Loops = Mapping[scf.ForOp, tile.RangeOp]


def why_not_independent(stage: tile.StageOp, loops: Loops, polynomials: ScalarPolynomials) -> Unsplit | None:
    """Of loops without variables. Every share repeats the rest of the stage, but for its writes."""
    for loop, cut in loops.items():
        if not runs_forwards(loop, cut) or (cut.axis.data.size is None and not cut.number.has_one_use()):
            return Unsplit.NUMBERED
    if any(has_effect(op) and not isinstance(op, tile.Access | tile.RangeOp) for op in stage.body.walk()):
        return Unsplit.ORDERED
    for tensor in written_tensors(stage):
        accesses = [op for op in ops_in(stage, tile.Access) if op.base is tensor]
        homes = {next((loop for loop in loops if loop.is_ancestor(op)), None) for op in accesses}
        kinds = {
            op.kind.data if isinstance(op, tile.AtomicOp) and op.commutes and not op.result.uses else None
            for op in accesses
        }
        if homes == {None}:
            is_fine = not any(result.uses for op in accesses for result in op.results)
        elif len(kinds) == 1 and None not in kinds:
            is_fine = True
        else:
            home = homes.pop()
            is_fine = (
                not homes and home is not None and keep_to_their_range(accesses, loops[home], polynomials)
            )
        if not is_fine:
            return Unsplit.ORDERED
    return None


def keep_to_their_range(
    accesses: list[tile.Access], cut: tile.RangeOp, polynomials: ScalarPolynomials
) -> bool:
    """Whether, along some axis of the tensor, all have the same positions, and no other iteration has."""
    (start,), loop = polynomials(cut.start).symbols, cut.parent_op()
    assert loop is not None

    def line_of(access: tile.Access, index: tile.Index) -> object:
        follows = index.axis >= 0 and extents_of(access.tile)[index.axis] == cut.axis.data
        if not follows or is_tile(index.start) or not tile.constant_of(index.step):
            return None
        line = polynomials(index.start).linear_in(start)
        if line is None or line[0] != polynomials(index.step):
            return None
        return None if any(defined_inside(polynomials.symbols[x], loop) for x in line[1].symbols) else line

    axes = ({line_of(*pair) for pair in zip(accesses, axis)} for axis in zip(*(x.indices for x in accesses)))
    return any(len(lines) == 1 and None not in lines for lines in axes)


def deal_out(stage: tile.StageOp, loops: Loops, splits: int) -> None:
    share = add_share_axis(stage, splits)
    for loop, cut in loops.items():
        run_over(loop, cut, *ends_of_share(Builder.before(loop), cut, share, splits))
    for op in [op for op in innermost_block(stage).walk() if isinstance(op, tile.StoreOp | tile.AtomicOp)]:
        if not any(loop.is_ancestor(op) for loop in loops):
            _only_in_the_first(op, share)


def _only_in_the_first(write: tile.Access, share: SSAValue) -> None:
    builder = Builder.before(write)
    conditions = [builder.map("eq", share, 0), *filter(None, [write.mask])]
    write.update(builder.all_of(conditions), write.lengths)
