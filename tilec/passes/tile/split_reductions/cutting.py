"""Cuts a stage in two at an accumulating loop: one makes the parts, and a copy combines them and goes on."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, OpResult, SSAValue

from tilec.analysis.bounds import Bounds
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.decisions import Split, SplitAttr
from tilec.dialects.types import dtype_of, extent_from, extents_of
from tilec.passes.rewriting import maker, ops_in, remove_dead_code
from tilec.passes.tile.split_reductions import moments, shares
from tilec.passes.tile.split_reductions.accumulation import Accumulation, accumulation_in
from tilec.passes.tile.split_reductions.parts import Parts, add_temp
from tilec.passes.tile.strip_mining import AxisNames, rename_axes


class Cutter:
    """`second` is a later loop, with sums of squares that the first takes over."""

    def __init__(
        self,
        first: Accumulation,
        second: Accumulation | None,
        splits: int,
        bounds: Bounds,
        polynomials: ScalarPolynomials,
    ) -> None:
        self.first, self.second, self.splits = first, second, splits
        self.bounds, self.polynomials = bounds, polynomials
        self.squares = moments.squares_in(second, first) if second else []
        sums = (
            [second.loop.res[x.variable] for x in self.squares for _ in range(moments.PARTS)]
            if second
            else []
        )
        self.temps = [add_temp(first.stage, first.grid, x, splits, bounds) for x in (*first.loop.res, *sums)]

    def run(self, combines_apart: bool) -> tile.StageOp:
        """Gives the stage that has the rest. With `combines_apart`, a third stage stands between."""
        stage, copies = _copy(self.first.stage)
        first = self._in_copy(self.first, stage, copies)
        totals = self._combine(first)
        if self.second:
            totals |= self._combine_squares(first, self._in_copy(self.second, stage, copies))
        for result, total in totals.items():
            result.replace_all_uses_with(total)
        self._make_parts()
        self.first.stage.attributes["split"] = SplitAttr(Split("parts", self.splits))
        stage.attributes["split"] = SplitAttr(Split("total", self.splits))
        tidy(stage)
        return self._hand_on(stage, [x for x in totals.values() if x.uses]) if combines_apart else stage

    def _grid_of(self, stage: tile.StageOp) -> list[shares.GridAxis]:
        grid = shares.rectangular_grid(stage, self.polynomials)
        assert grid is not None
        return grid

    def _in_copy(
        self, found: Accumulation, stage: tile.StageOp, copies: dict[SSAValue, SSAValue]
    ) -> Accumulation:
        loop = maker(copies[found.loop.res[0]], scf.ForOp)
        copy = accumulation_in(stage, self._grid_of(stage), loop, self.polynomials)
        assert isinstance(copy, Accumulation)
        return copy

    def _make_parts(self) -> None:
        first, loop = self.first, self.first.loop
        share, before = shares.add_share_axis(first.stage, self.splits), Builder.before(loop)
        ends = shares.ends_of_share(before, first.range, share, self.splits)
        for i, (total, join) in enumerate(zip(loop.res, first.joins)):
            start = tile.identity_of(join, dtype_of(total)) if isinstance(join, str) else 0
            loop.operands[3 + i] = before.constant(start, dtype_of(total), extents_of(total))
        if self.second:
            results = moments.sweep_once(first, self.second, self.squares, *ends)
        else:
            results = loop.res
            shares.run_over(loop, first.range, *ends)
        parts = Parts(Builder.after_definition(results[0]), first.grid)
        _keep_only(
            first.stage, [parts.store(temp, share, x) for temp, x in zip(self.temps, results, strict=True)]
        )

    def _combine(self, found: Accumulation) -> dict[SSAValue, SSAValue]:
        """For each result of the loop, its total."""
        parts, cut, totals = (
            Parts(Builder.before(found.loop), found.grid),
            found.range,
            dict[SSAValue, SSAValue](),
        )
        span = self.polynomials(cut.high) - self.polynomials(cut.low)
        in_use = extent_from(shares.shares_in_use(span, cut.axis.data, self.splits))
        of_folds = {join: temp for join, temp in zip(found.joins, self.temps) if isinstance(join, OpResult)}
        folded: dict[SSAValue, SSAValue] = {}
        for fold in dict.fromkeys(maker(x, tile.FoldOp) for x in of_folds):
            folded |= zip(fold.outputs, parts.folded(fold, of_folds, in_use))
        for result, start, join, temp in zip(found.loop.res, found.loop.iter_args, found.joins, self.temps):
            totals[result] = (
                parts.reduced(join, start, [temp], self.splits) if isinstance(join, str) else folded[join]
            )
        return totals

    def _combine_squares(self, first: Accumulation, second: Accumulation) -> dict[SSAValue, SSAValue]:
        builder, temps = Builder.before(second.loop), iter(self.temps[len(first.joins) :])

        def term(square: moments.Squares, share: SSAValue, own: Sequence[SSAValue]) -> SSAValue:
            count = square.terms_between(
                builder, *shares.ends_of_share(builder, first.range, share, self.splits)
            )
            return moments.about_the_centre(builder, square, own, count)

        return {
            second.loop.res[x.variable]: Parts(builder, first.grid).reduced(
                "add",
                second.loop.iter_args[x.variable],
                [next(temps) for _ in range(moments.PARTS)],
                self.splits,
                functools.partial(term, x),
            )
            for x in moments.squares_in(second, first)
        }

    def _hand_on(self, stage: tile.StageOp, totals: Sequence[SSAValue]) -> tile.StageOp:
        """Leaves only the totals to this stage. The rest loads them."""
        rest, copies = _copy(stage)
        grid, later_grid, stores = self._grid_of(stage), self._grid_of(rest), []
        for total in totals:
            temp, copy = add_temp(stage, grid, total, 1, self.bounds), copies[total]
            builder = Builder.after_definition(total)
            stores.append(Parts(builder, grid).store(temp, builder.constant(0), total))
            builder = Builder.after_definition(copy)
            copy.replace_all_uses_with(Parts(builder, later_grid).load(temp, builder.constant(0), copy))
        _keep_only(stage, stores)
        tidy(rest)
        return rest


def _copy(stage: tile.StageOp) -> tuple[tile.StageOp, dict[SSAValue, SSAValue]]:
    copies: dict[SSAValue, SSAValue] = {}
    return Builder.after(stage).add(stage.clone(copies)), copies


def _keep_only(stage: tile.StageOp, stores: Sequence[Operation]) -> None:
    remove_dead_code(stage, lambda op: op in stores)


def tidy(copy: tile.StageOp) -> None:
    """Each stage picks its own tile sizes, so a copy needs axes of its own."""
    remove_dead_code(copy)
    names, ops = AxisNames(tile.kernel_of(copy)), (*ops_in(copy, tile.CountOp), *ops_in(copy, tile.RangeOp))
    axes = dict.fromkeys(op.axis.data for op in ops)
    rename_axes(copy, {axis: names.new(f"{axis.name}_", 2, axis.size) for axis in axes})
