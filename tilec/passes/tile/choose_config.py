"""Makes each stage's choices, which later passes obey: sizes, padding, warps, order and instructions.

    tile.stage label="matmul" {
becomes
    tile.stage label="matmul" warps=8 resident=1 sizes=<@m = 128, …> padded=<@m = 128, …> {

The kernel's `search` holds what tuning chose, or what the call's own sizes picked; with neither, the
variant's largest sizes decide. After an overflow of shared memory or a spill, it asks for something smaller.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence

from immutabledict import immutabledict
from xdsl.context import Context
from xdsl.dialects.builtin import IntAttr, ModuleOp, UnitAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import defining_op
from tilec.cost import tunables
from tilec.cost.hints import adapted, hints_of
from tilec.cost.private_atomics import privatization
from tilec.cost.rows import growing
from tilec.cost.search_space import config_of
from tilec.cost.sharing import multicast_grid
from tilec.cost.stage_model import Config, StageModel
from tilec.cost.tiling import Candidates
from tilec.cost.workload import axis_of, grid_to_mirror, growth_of
from tilec.dialects import tile
from tilec.dialects.decisions import Cause, Search, search_of
from tilec.dialects.forms import Form
from tilec.dialects.syntax import place_of
from tilec.dialects.types import Extent, ExtentsAttr, dtype_of, extents_of
from tilec.errors import CompileError
from tilec.hardware.targets import REGISTERS, MmaUnit
from tilec.passes.rewriting import kernels_in
from tilec.passes.tile.transposing import transpose_tiles

_MAX_REGISTERS_OF_A_TILE = 4 * REGISTERS  # beyond this, spilling is no remedy


class NoConfigLeft(Exception):
    """Every configuration of a stage has overflowed or spilled."""


class ChoiceMisfit(CompileError):
    """A tuned choice names a stage, an axis or a value that the kernel does not have."""


class ChooseConfig(ModulePass):
    name = "choose-config"
    needs = Form.STREAMED
    leaves = Form.CONFIGURED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            bounds, search = Bounds(kernel), search_of(kernel)
            stages = tile.stages_in(kernel)
            for number in dict(search.tuned).keys() - range(len(stages)):
                raise ChoiceMisfit(f"the kernel has no stage {number}")
            for number, stage in enumerate(stages):
                model, config = choose(stage, number, bounds, search)
                model = model.oriented(config.swapped)
                _check_fits(model, config)
                _record(model, config)
                # Copies take shared memory, and their resident blocks limit the registers.
                retries = sum(retry.stage == number for retry in search.retries)
                if retries < 2 and not search.has_retried(number, Cause.OVERFLOW):
                    _record_copies(model, config)
                if config.swapped:
                    transpose_tiles(stage)


def choose(stage: tile.StageOp, number: int, bounds: Bounds, search: Search) -> tuple[StageModel, Config]:
    retries = [x for x in search.retries if x.stage == number and x.cause in (Cause.OVERFLOW, Cause.TILES)]
    tuned, picked = (dict(choices).get(number) for choices in (search.tuned, search.picked))
    model, config = StageModel(stage, bounds), None
    if tuned is not None:
        if retries:
            raise NoConfigLeft
        return _as_tuned(model, dict(tuned))
    if picked:
        with contextlib.suppress(CompileError):  # a user's pass has changed the stage
            config = config_of(model, dict(picked))
    config = config or Candidates(model).best_for_the_variant()
    must_have_rings = bool(config and hints_of(stage).slots)
    while config and retries:
        retry = retries.pop(0)
        spilled_bytes = retry.bytes if retry.cause is Cause.TILES else 0
        config = Candidates(model, config, spilled_bytes).best_after_a_failure()
    if config is None and not must_have_rings and not any(dot.scales for dot in model.mmas):
        model = StageModel(stage, bounds, tensor_cores=False) if model.mmas else model
        configs = adapted(model, growing(model)) if hints_of(stage) else growing(model)
        config = next(itertools.islice(configs, len(retries), None), None)
    if config is None:
        raise NoConfigLeft
    return model, config


def _as_tuned(model: StageModel, choice: Mapping[str, int]) -> tuple[StageModel, Config]:
    """FMAs of f64 have half the tensor cores' rate, so a choice that only they can follow is taken too."""
    by_fmas = StageModel(model.stage, model.bounds, tensor_cores=False) if model.mmas else model
    models = [by_fmas] if not Candidates(model) else [model, by_fmas] if model.is_of_f64 else [model]
    reasons = []
    for each in models:
        try:
            return each, config_of(each, choice)
        except CompileError as error:
            reasons.append(error.message)
    raise ChoiceMisfit(reasons[0])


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
    stage.occupancy = IntAttr(config.resident) if not model.mmas and config.resident else None
    stage.split_k = IntAttr(config.split_k) if config.split_k > 1 else None
    stage.bundled = UnitAttr() if config.bundled else None
    stage.stream_k = UnitAttr() if config.stream_k else None
    stage.sizes = ExtentsAttr(immutabledict[Extent, int](config.sizes.items()))
    stage.padded = ExtentsAttr(
        immutabledict({e: model.padded(e, config.sizes) for e in model.extents if e != 1})
    )
    stage.warp_mma = UnitAttr() if model.is_of_f64 else None
    for dot in model.dots:
        dot.unit = tile.UnitKindAttr(model.target.mma if dot in model.mmas else MmaUnit.FMA)
    if model.mmas:
        # Fewer than eight warps leave the tensor cores idle whenever they do anything else.
        stage.resident = IntAttr(
            config.resident or (8 // config.warps if model.waves(config.sizes) > 1 else 1)
        )
        _choose_order(model, config)
        _record_sharing(model, config)


def _record_copies(model: StageModel, config: Config) -> None:
    if found := privatization(model, config.warps):
        model.stage.resident = IntAttr(found.resident)
        for atomic in found.atomics:
            atomic.copies = IntAttr(found.copies)


def _record_sharing(model: StageModel, config: Config) -> None:
    stage = model.stage
    if config.ping_pong:
        stage.ping_pong, stage.resident = UnitAttr(), IntAttr(1)
    if config.multicast > 1 and (grid := multicast_grid(model, config)):
        stage.multicast, grid.clustered = IntAttr(config.multicast), UnitAttr()


def _choose_order(model: StageModel, config: Config) -> None:
    """Balances a causal grid by pairs or by a queue, or rasterises a GEMM's in groups for L2."""
    if grid := grid_to_mirror(model):
        if config.queued or config.split_k > 1:
            grid.queued = IntAttr(growth_of(model))
        else:
            grid.mirrored = UnitAttr()
        return
    axes = [axis_of(grid.count) for grid in model.grids[-2:]]
    if len(axes) == 2 and axes[0] and any(set(axes) == set(extents_of(dot.result)) for dot in model.mmas):
        model.grids[-2].group = IntAttr(
            max(1, tunables.ROWS_SHARING_L2 // model.padded(axes[0], config.sizes))
        )
