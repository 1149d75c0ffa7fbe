"""Whether a stage is one sweep whose trips depend on each other only through scans and running totals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.dataflow import has_effect, innermost_block, terminator_of, written_tensors
from tilec.analysis.polynomials import ScalarPolynomials, is_of_arguments
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, dtype_of, extents_of, value_type
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.split_reductions.shares import GridAxis, rectangular_grid
from tilec.passes.tile.spread_scans.look_back import LookBack


class ScanChain(NamedTuple):
    """The variables that carry a scan on, each by the number of its tile. Some tiles may need none."""

    scan: tile.ScanOp
    variables: dict[int, SSAValue]
    last: SSAValue  # the position at which the scan of a chunk ends

    @property
    def totals(self) -> Sequence[SSAValue]:
        """Tiles of the totals' types and, but for the sweep's axis, their extents."""
        return self.scan.outputs

    def replace_variables(self, look_back: LookBack, is_last: SSAValue) -> None:
        builder, axis = Builder.after(self.scan), self.scan.axis.data
        last = _computed_again(builder, self.last, self.scan)
        totals = [builder.slice(output, axis, last) for output in self.scan.outputs]
        earlier = look_back.before(builder, totals, self.scan.combine.block)
        for number, variable in self.variables.items():
            variable.replace_all_uses_with(earlier[number])
        self.scan.chunked = None


class TotalChain(NamedTuple):
    """A reduction beside the scans, such as a count. Only what follows the loop looks at it."""

    update: tile.MapOp
    variable: SSAValue
    initial: SSAValue

    @property
    def totals(self) -> Sequence[SSAValue]:
        return [self.variable]

    def replace_variables(self, look_back: LookBack, is_last: SSAValue) -> None:
        builder, kind = Builder.before(self.update), self.update.kind.data
        combine = Block(arg_types=[value_type(dtype_of(self.variable), ())] * 2)
        inside = builder.inside(combine)
        inside.add(tile.YieldOp([inside.map(kind, *combine.args)]))
        part = builder.broadcast(
            self.update.of[self.update.of[0] is self.variable], extents_of(self.variable)
        )
        (earlier,) = look_back.before(builder, [part], combine, is_wanted=is_last)
        has_earlier, joined = builder.map("gt", look_back.trip, 0), builder.map(kind, self.initial, earlier)
        self.variable.replace_all_uses_with(builder.map("select", has_earlier, joined, self.initial))


def _computed_again(builder: Builder, scalar: SSAValue, after: Operation) -> SSAValue:
    """A scalar that may stand later than that operation."""
    op = scalar.owner
    if not isinstance(op, tile.MapOp | tile.ConstantOp) or op.parent is not after.parent:
        return scalar
    return builder.add(op.clone({x: _computed_again(builder, x, after) for x in op.operands})).result


class Sweep(NamedTuple):
    grid: list[GridAxis]
    loop: scf.ForOp
    axis: Axis
    span: Size
    chains: list[ScanChain | TotalChain]


def sweep_in(stage: tile.StageOp, polynomials: ScalarPolynomials) -> Sweep | None:
    loop = next((op for op in innermost_block(stage).ops if isinstance(op, scf.ForOp)), None)
    if loop is None or not isinstance(count := loop.ub.owner, tile.CountOp):
        return None
    grid, span = rectangular_grid(stage, polynomials), polynomials(count.high) - polynomials(count.low)
    if grid is None or not is_of_arguments(span) or not _stands_alone(loop, stage):
        return None
    chains = _chains_of(loop, count.axis.data)
    return Sweep(grid, loop, count.axis.data, span, chains) if chains else None


def _stands_alone(loop: scf.ForOp, stage: tile.StageOp) -> bool:
    """Every block will repeat what precedes the loop, and one will do what follows while others still run."""
    ops = list(stage.body.walk())
    before, after = ops[: ops.index(loop)], ops[ops.index(terminator_of(loop.body.block)) + 1 :]
    if any(isinstance(op, scf.ForOp | scf.WhileOp) for op in before):
        return False
    if any(has_effect(op) and not isinstance(op, tile.RangeOp) for op in before):
        return False
    early, within, late = (
        {op.base for op in part if isinstance(op, tile.Access)} for part in (before, loop.walk(), after)
    )
    speaks = bool(ops_in(stage, tile.MessageOp))
    return not speaks and written_tensors(stage).isdisjoint(early | (within & late))


def _chains_of(loop: scf.ForOp, axis: Axis) -> list[ScanChain | TotalChain]:
    """None unless they account for every variable, and one is a scan."""
    body, scans, totals = loop.body.block, dict[tile.ScanOp, ScanChain](), []
    for variable, initial, value in zip(body.args[1:], loop.iter_args, terminator_of(body).operands):
        op = value.owner
        if dtype_of(variable).bits not in (1, 32, 64):
            return []
        if isinstance(op, tile.LoadOp) and (choice := tile.operands_of(op.base, "select")):
            scan = choice[2].owner
            if not (isinstance(scan, tile.ScanOp) and scan.chunked and scan.parent is body):
                return []
            if extents_of(choice[2])[scan.axis.data] != axis:
                return []
            chain = scans.setdefault(scan, ScanChain(scan, {}, op.starts[scan.axis.data]))
            chain.variables[list[SSAValue](scan.outputs).index(choice[2])] = variable
        elif isinstance(op, tile.MapOp) and op.kind.data in list(tile.ReduceKind):
            if variable.get_user_of_unique_use() is not op or not value.has_one_use():
                return []
            totals.append(TotalChain(op, variable, initial))
        else:
            return []
    return [*scans.values(), *totals] if scans else []
