"""If-converts whole branches, so that what passes through it can be forwarded or streamed.

if causal:
    t[m, n] = where(seen, x, -inf)      ─►      t[m, n] = where(seen, x, -inf)
else:                                           store(t[m, n], x, where=not causal)
    t[m, n] = x
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation

from tilec.analysis.dataflow import is_pure
from tilec.dialects import tile
from tilec.passes.rewriting import ops_in, replace
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Nest
from tilec.transforms.if_conversion import if_convert


def if_converted(nest: Nest, ctx: FusionContext) -> Nest:
    """A draft without the branches that can go; the nest itself if none can."""
    return ctx.restyled(nest, _next_branch, _run_both_sides)


def _next_branch(nest: Nest) -> scf.IfOp | None:
    """An innermost one. A loop stays behind its branch, which may be all that keeps it short."""

    def can_always_run(op: Operation) -> bool:
        return not op.regions and (is_pure(op, set()) or isinstance(op, tile.StoreOp | scf.YieldOp))

    branches = (op for op in nest.ops if isinstance(op, scf.IfOp) and nest.block.is_ancestor(op))
    return next(
        (op for op in branches if all(can_always_run(x) for side in op.regions for x in side.ops)), None
    )


def _run_both_sides(branch: scf.IfOp, nest: Nest, ctx: FusionContext) -> None:
    stores = {op for op in ops_in(branch, tile.StoreOp) if not _is_stored_either_way(op, branch, nest)}
    ops = {op for side in branch.regions for op in list(side.ops)[:-1]}
    replace(branch, if_convert(branch, ops, stores, branch.results))


def _is_stored_either_way(store: tile.StoreOp, branch: scf.IfOp, nest: Nest) -> bool:
    """Whether it is on the first side, and all that the second does with its tensor is to overwrite it."""
    others = [op for op in branch.false_region.ops if isinstance(op, tile.Access) and op.base is store.base]
    return (
        store.parent_region() is branch.true_region
        and [(type(op), op.mask) for op in others] == [(tile.StoreOp, None)]
        and nest.cuts(store) is not None
        and nest.cuts(store) == nest.cuts(others[0])
    )
