"""Dead code elimination (DCE). Unlike xDSL's `dce`, it sees through loop-carried values."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.dialects import func, scf
from xdsl.ir import Operation
from xdsl.traits import IsTerminator

from tilec.analysis.dataflow import Slice, has_effect, terminator_of
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.queries import ops_in


def remove_dead_code(root: Operation, wanted: Callable[[Operation], bool] = has_effect) -> None:
    """Keeps the backward slice of the wanted operations. A loop that is wanted keeps all its variables."""
    roots = [op for op in root.walk() if wanted(op) and not op.has_trait(IsTerminator)]
    # Facts about arguments stay, since types mention the arguments without using them.
    facts = [op for op in ops_in(root, tile.AssumeOp) if isinstance(op.parent_op(), func.FuncOp)]
    live = Slice([root, *facts, *(op for op in roots if not isinstance(op, tile.RangeOp))])
    live.extend(values=(x for op in roots if isinstance(op, scf.ForOp) for x in op.results))
    # A range defines an extent, so it stays as long as anything around it does.
    live.extend([op for op in ops_in(root, tile.RangeOp) if op.parent_op() in live.ops])
    dead: list[Operation] = []
    _detach_dead(root, live, dead)
    for op in dead:
        op.drop_all_references()


def _detach_dead(parent: Operation, live: Slice, dead: list[Operation]) -> None:
    for op in [op for region in parent.regions for op in region.ops]:
        if op in live.ops:
            _detach_dead(op, live, dead)
            if isinstance(op, scf.ForOp | scf.IfOp) and not live.values.issuperset(op.results):
                _drop_results(op, [i for i, result in enumerate(op.results) if result in live.values])
        elif not op.has_trait(IsTerminator):
            op.detach()
            dead.append(op)


def _drop_results(op: scf.ForOp | scf.IfOp, kept: list[int]) -> None:
    regions = [op.detach_region(region) for region in op.regions]
    for region in regions:
        end = terminator_of(region.block)
        end.operands = [end.operands[i] for i in kept]
    if isinstance(op, scf.ForOp):
        body = regions[0].block
        for argument in [argument for i, argument in enumerate(body.args[1:]) if i not in kept]:
            body.erase_arg(argument, safe_erase=False)
        new = scf.ForOp(op.lb, op.ub, op.step, [op.iter_args[i] for i in kept], regions[0])
    else:
        new = scf.IfOp(op.cond, [op.results[i].type for i in kept], regions[0], regions[1])
    new.attributes |= op.attributes
    Builder.before(op).add(new)
    for i, result in zip(kept, new.results):
        op.results[i].replace_all_uses_with(result)
    op.detach()
    op.erase(safe_erase=False)
