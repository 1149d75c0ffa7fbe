"""Gives a stage's first sweep a stage of its own, where another follows, as in `sums / sums[N - 1]`."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.dialects import scf

from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import Slice, has_effect
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.passes.rewriting import erase, maker, ops_in, remove_dead_code, replace
from tilec.passes.tile.split_reductions.accumulation import depends_on_tiling
from tilec.passes.tile.split_reductions.cutting import tidy
from tilec.passes.tile.split_reductions.parts import Parts, add_temp
from tilec.passes.tile.split_reductions.shares import loops_over_tiles, rectangular_grid
from tilec.passes.tile.spread_scans.chains import sweep_in


def cut_off_first_sweep(stage: tile.StageOp, spread: Callable[[tile.StageOp], bool]) -> bool:
    """Only if `spread` takes the new stage. Its results reach the rest through temps."""
    kernel = tile.kernel_of(stage)
    if ops_in(kernel, tile.DotOp):  # their choices go by the stages' numbers, which are already settled
        return False
    polynomials, bounds = ScalarPolynomials(kernel), Bounds(kernel)
    if len(loops_over_tiles(stage)) < 2 or (sweep := sweep_in(stage, polynomials)) is None:
        return False
    loop, totals = sweep.loop, [x for x in sweep.loop.res if x.uses]
    needed = Slice(list(loop.walk())).ops
    if depends_on_tiling([op for op in stage.walk() if op in needed], totals, sweep.grid, polynomials):
        return False
    temps, copies = [add_temp(stage, sweep.grid, x, 1, bounds) for x in totals], {}
    first = Builder.before(stage).add(stage.clone(copies))
    own, grid = maker(copies[loop.res[0]], scf.ForOp), rectangular_grid(first, polynomials)
    assert grid is not None
    builder = Builder.after(own)
    stores = [Parts(builder, grid).store(t, builder.constant(0), copies[x]) for t, x in zip(temps, totals)]
    remove_dead_code(first, lambda op: op in stores or (has_effect(op) and own.is_ancestor(op)))
    tidy(first)
    if not spread(first):
        for op in (first, *(maker(temp, tile.TempOp) for temp in temps)):
            erase(op)
        return False
    builder = Builder.before(loop)
    loaded = {x: Parts(builder, sweep.grid).load(t, builder.constant(0), x) for t, x in zip(temps, totals)}
    replace(loop, [loaded.get(x, initial) for x, initial in zip(loop.res, loop.iter_args)])
    remove_dead_code(stage)
    return True
