"""Split-K, for any long accumulating loop: several blocks share it, where the grid cannot fill the GPU.

    tile.stage {                                  %parts = tile.temp : f32[4, "N"]
      tile.grid n in tiles(N) {                   tile.stage {
        %sum = scf.for k in tiles(K)                tile.grid i in range(4), n in tiles(N) {
                 iter_args(%first) { … }   ─►         %part = scf.for k in tiles(share i of K)
        tile.store %y, relu(%sum)                               iter_args(%zero) { … }
      }                                               tile.store %parts, %part starts(i, n)
    }                                               }
                                                  }
                                                  tile.stage {
                                                    tile.grid n2 in tiles(N) {
                                                      %sum = %first + %parts[0, n2] + … + %parts[3, n2]
                                                      tile.store %y, relu(%sum)
                                                    }
                                                  }

There are no atomics, so every run gives the same bits. The second stage has all the rest, so a chain of
reductions is split one link at a time, and loops that only store are dealt out last. `accumulation.py` and
`independent.py` say which loops can be split, and `cost/split_k.py` into how many shares. Each stage's
attribute `split` tells what became of it, or why a long loop stayed whole.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilec.analysis.accumulators import effects_up_to
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import innermost_block, written_tensors
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.cost import split_k, tunables
from tilec.dialects import tile
from tilec.dialects.decisions import Split, SplitAttr, search_of
from tilec.dialects.forms import Form
from tilec.dialects.kinds import Unsplit
from tilec.passes.rewriting import kernels_in, ops_in
from tilec.passes.tile.simplify import simplify
from tilec.passes.tile.split_reductions.accumulation import Accumulation, accumulation_in, carry_whole_folds
from tilec.passes.tile.split_reductions.cutting import Cutter
from tilec.passes.tile.split_reductions.independent import Loops, deal_out, why_not_independent
from tilec.passes.tile.split_reductions.moments import PARTS, squares_in
from tilec.passes.tile.split_reductions.shares import GridAxis, loops_over_tiles, rectangular_grid


@dataclass(frozen=True)
class SplitReductions(ModulePass):
    name = "split-reductions"
    needs = Form.REPORTED.up_to(Form.STREAMED)

    plain: bool = False
    """Splits only a stage that is one sum, and whose grid is too small even at its largest."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            bounds, stages = Bounds(kernel), tile.stages_in(kernel)
            if self.plain:
                stages = [stage for stage in stages if _is_one_sum_on_few_blocks(stage, bounds)]
            if any([_Splitter(stage, bounds, self.plain).run() for stage in stages]):
                simplify(kernel)


def accumulates(stage: tile.StageOp) -> bool:
    """Whether it is one loop that could be split, at some sizes."""
    polynomials, loops = ScalarPolynomials(tile.kernel_of(stage)), list(loops_over_tiles(stage))
    grid = rectangular_grid(stage, polynomials)
    if grid is None or len(loops) != 1 or not loops[0].res or effects_up_to(loops[0], stage):
        return False
    return isinstance(accumulation_in(stage, grid, loops[0], polynomials), Accumulation)


def _is_one_sum_on_few_blocks(stage: tile.StageOp, bounds: Bounds) -> bool:
    grid = rectangular_grid(stage, ScalarPolynomials(tile.kernel_of(stage)))
    if grid is None or not accumulates(stage):
        return False
    (loop,) = loops_over_tiles(stage)
    return split_k.never_fills_the_gpu(stage, _spans(grid), loop, bounds)


def stages_added(stage: tile.StageOp) -> int:
    """By a split of this stage, which is tried on a copy that has no choices."""
    if not loops_over_tiles(stage):
        return 0
    copy, stages = tile.kernel_of(stage).clone(), tile.stages_in(tile.kernel_of(stage))
    copy.attributes.pop("search", None)
    _Splitter(tile.stages_in(copy)[stages.index(stage)], Bounds(copy)).run()
    return len(tile.stages_in(copy)) - len(stages)


class _Splitter:
    """`stage` is what is left to do: after each split, the stage that has the totals."""

    def __init__(self, stage: tile.StageOp, bounds: Bounds, plain: bool = False) -> None:
        self.stage, self.bounds, self.kernel, self.plain = stage, bounds, tile.kernel_of(stage), plain
        self.polynomials, self.changed = ScalarPolynomials(self.kernel), False
        self.room = tunables.MOST_PARTIAL_BYTES  # each link of a chain has half of the last one's

    def run(self) -> bool:
        """Says whether it changed the stage."""
        if self.stage.hints and self.stage.hints.data.cluster > 1:  # the program has said how blocks share
            return False
        while (grid := rectangular_grid(self.stage, self.polynomials)) is not None and self._step(grid):
            self.changed, self.room = True, self.room // 2
        return self.changed

    def _splits(self, grid: list[GridAxis], loop: scf.ForOp, cut: tile.RangeOp, parts: int = 1) -> int:
        return split_k.splits_for(
            self.stage, _spans(grid), loop, cut, self.bounds, self.room // parts, self.plain
        )

    def _is_settled(self) -> bool:
        """By a choice that says how blocks share the main loop."""
        search, number = search_of(self.kernel), tile.stages_in(self.kernel).index(self.stage)
        choice = dict(dict(search.picked + search.tuned).get(number, ()))
        return "split_k" in choice or "stream_k" in choice

    def _step(self, grid: list[GridAxis]) -> bool:
        """Says whether there may be more to split."""
        stage, loops = self.stage, loops_over_tiles(self.stage)
        long = {loop: cut for loop, cut in loops.items() if self._splits(grid, loop, cut) > 1}
        if not long:
            others = (x for x in innermost_block(stage).ops if isinstance(x, scf.ForOp) and x not in loops)
            crawls = any(split_k.crawls(stage, _spans(grid), loop, self.bounds) for loop in others)
            return self._leave(Unsplit.RANGE) if crawls else False
        if self._is_settled():
            return False
        if ops_in(stage, tile.DotOp) and (len(loops) > 1 or any(effects_up_to(x, stage) for x in loops)):
            return self._leave(Unsplit.PRODUCTS)
        if any(loop.res for loop in long):
            return self._split_a_link(grid, {carry_whole_folds(loop): cut for loop, cut in long.items()})
        if why := why_not_independent(stage, long, self.polynomials):
            return self._leave(why)
        deal_out(stage, long, splits := max(self._splits(grid, *loop) for loop in long.items()))
        stage.attributes["split"], self.changed = SplitAttr(Split("spread", splits)), True
        return False

    def _split_a_link(self, grid: list[GridAxis], long: Loops) -> bool:
        found = [accumulation_in(self.stage, grid, loop, self.polynomials) for loop in long if loop.res]
        fit = [x for x in found if isinstance(x, Accumulation)]
        if (first := next((x for x in fit if long.keys().isdisjoint(x.needs)), None)) is None:
            return self._leave(next(x for x in found if isinstance(x, Unsplit)))
        splits, second = self._splits(grid, first.loop, first.range), None
        for later in (x for x in fit if squares_in(x, first)):
            halves = ((first, 2), (later, 2 * PARTS))  # of the room
            if (fewer := min(self._splits(grid, x.loop, x.range, parts) for x, parts in halves)) > 1:
                splits, second = fewer, later
                break
        is_last = len(long) == 1 + bool(second) and not any(map(written_tensors, long))
        parts = splits * (1 + PARTS * bool(second))
        apart = not is_last and split_k.are_worth_a_launch(
            self.stage, _spans(grid), first.loop, self.bounds, parts
        )
        self.stage = Cutter(first, second, splits, self.bounds, self.polynomials).run(apart)
        return True

    def _leave(self, why: Unsplit) -> bool:
        self.stage.attributes["split"] = SplitAttr(Split("whole", why=why))
        return False


def _spans(grid: list[GridAxis]) -> split_k.Grid:
    return [(axis.extent, axis.span) for axis in grid]
