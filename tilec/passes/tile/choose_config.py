"""Makes each stage's choices, which later passes obey: sizes, padding, warps, order and instructions.

    tile.stage label="matmul" {
becomes
    tile.stage label="matmul" warps=8 resident=1 sizes=<@m = 128, …> padded=<@m = 128, …> {

The kernel's `search` can ask for a stage's second or later choice, after shared memory has overflowed or
ptxas has spilled, or hold the choice that tuning made.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from immutabledict import immutabledict
from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, ModuleOp, UnitAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import Slice, defining_op, inner_loops_around
from tilec.cost import tunables
from tilec.cost.search_space import config_of
from tilec.cost.stage_model import Config, StageModel
from tilec.cost.tiling import configs_for
from tilec.dialects import tile
from tilec.dialects.decisions import search_of
from tilec.dialects.forms import Form
from tilec.dialects.syntax import place_of
from tilec.dialects.types import Axis, Extent, ExtentsAttr, dtype_of, extents_of
from tilec.errors import CompileError
from tilec.hardware.targets import REGISTERS, MmaUnit
from tilec.passes.rewriting import kernels_in
from tilec.passes.tile.transposing import transpose_tiles

_MAX_REGISTERS_OF_A_TILE = 4 * REGISTERS  # beyond this, spilling is no remedy


class NoConfigLeft(Exception):
    """A stage has no configuration of the rank asked for."""


class ChooseConfig(ModulePass):
    name = "choose-config"
    needs = Form.STREAMED
    leaves = Form.CONFIGURED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            bounds, search = Bounds(kernel), search_of(kernel)
            tuned, retries = dict(search.tuned), dict(search.retries)
            for number, stage in enumerate(tile.stages_in(kernel)):
                rank = retries.get(number, 0)
                choice = next(itertools.islice(configs_for(stage, bounds), rank, None), None)
                if (table := tuned.pop(number, None)) is not None and choice:
                    choice = None if rank else (choice[0], config_of(choice[0], dict(table)))
                if choice is None:
                    raise NoConfigLeft
                model, config = choice[0].oriented(choice[1].swapped), choice[1]
                _check_fits(model, config)
                _record(model, config)
                if config.swapped:
                    transpose_tiles(stage)
            for number in tuned:
                raise CompileError(f"the kernel has no stage {number}")


def _check_fits(model: StageModel, config: Config) -> None:
    def words(live_set: Sequence[SSAValue]) -> int:
        return sum(model.elements(extents_of(value), config.sizes) for value in live_set)

    live_set = max([*model.live_sets, *([value] for value in model.tiles)], key=words, default=[])
    if words(live_set) >= _MAX_REGISTERS_OF_A_TILE * config.cluster:
        value = max(live_set, key=lambda value: words([value]))
        shape = ", ".join(str(model.padded(extent, config.sizes)) for extent in extents_of(value))
        whole = any(isinstance(extent, Size) for extent in extents_of(value))
        raise CompileError(
            f"a tile of {dtype_of(value)}[{shape}] fits neither registers nor shared memory: the tiles that "
            f"are alive together must have fewer than {_MAX_REGISTERS_OF_A_TILE} elements",
            place_of(defining_op(value)),
            hint="loop over the long axis with `tiles`"
            if whole
            else "use a smaller `size=`, or leave it out",
        )


def _record(model: StageModel, config: Config) -> None:
    stage = model.stage
    stage.warps = IntAttr(config.warps)
    stage.across = IntAttr(config.across) if config.across > 1 else None
    stage.cluster = IntAttr(config.cluster) if config.cluster > 1 else None
    stage.split_k = IntAttr(config.split_k) if config.split_k > 1 else None
    stage.stream_k = UnitAttr() if config.stream_k else None
    stage.sizes = ExtentsAttr(immutabledict[Extent, int](config.sizes.items()))
    stage.padded = ExtentsAttr(
        immutabledict({e: model.padded(e, config.sizes) for e in model.extents if e != 1})
    )
    for dot in model.dots:
        dot.unit = tile.UnitKindAttr(model.target.mma if dot in model.mmas else MmaUnit.FMA)
    if model.mmas:
        # Fewer than eight warps leave the tensor cores idle whenever they do anything else.
        stage.resident = IntAttr(8 // config.warps if model.waves(config.sizes) > 1 else 1)
        _choose_order(model, config)


def _axis_of(grid: tile.GridOp) -> Axis | None:
    return grid.count.owner.axis.data if isinstance(grid.count.owner, tile.CountOp) else None


def _choose_order(model: StageModel, config: Config) -> None:
    """Balances a causal grid by pairing long rows with short, or rasterises a GEMM's in groups for L2."""
    loops = [loop for dot in model.mmas for loop in inner_loops_around(dot) if isinstance(loop, scf.ForOp)]
    work = Slice(loops).values
    for grid in reversed(model.grids):
        if _axis_of(grid) is not None and grid.body.block.args[0] in work:
            grid.mirrored = UnitAttr()
            return
    axes = [_axis_of(grid) for grid in model.grids[-2:]]
    if len(axes) == 2 and axes[0] and any(set(axes) == set(extents_of(dot.result)) for dot in model.mmas):
        model.grids[-2].group = IntAttr(
            max(1, tunables.ROWS_SHARING_L2 // model.padded(axes[0], config.sizes))
        )
