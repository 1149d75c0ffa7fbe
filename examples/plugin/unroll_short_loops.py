"""Unrolls each loop of a few trips, so that its counter becomes a constant."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilec.dialects.build import Builder
from tilec.passes.rewriting import clone_body, constant_trips, ops_in, replace


@dataclass(frozen=True)
class UnrollShortLoops(ModulePass):
    name = "unroll-short-loops"
    before = "simplify"  # which then folds what the counters decide

    most: int = 4  # an option: --with 'unroll-short-loops{most=8}'

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for loop in reversed(ops_in(op, scf.ForOp)):  # inner loops first
            trips = constant_trips(loop)
            if trips is not None and len(trips) <= self.most:
                b, carried = Builder.before(loop), list(loop.iter_args)
                for counter in trips:
                    carried = clone_body(b, loop, b.constant(counter), carried)
                replace(loop, carried)
