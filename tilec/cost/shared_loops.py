"""When several blocks can share a stage's main loop: by split-K within a cluster, or by stream-K."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.accumulators import effects_up_to, reduction_of
from tilec.analysis.bounds import is_integral
from tilec.analysis.dataflow import defined_inside, inner_loops_around, innermost_block
from tilec.analysis.slices import operand_slice
from tilec.cost.stage_model import Config, StageModel
from tilec.cost.workload import grid_to_mirror, growth_of, stays_nested
from tilec.dialects import sm, tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import dtype_of, is_scalar, is_tile
from tilec.hardware.targets import MOST_CLUSTER_BLOCKS, bundles_hold_whole_tiles

_REASONS: WeakKeyDictionary[StageModel, str | None] = WeakKeyDictionary()  # each is asked many times


def shared_loop_obstacles(model: StageModel, config: Config) -> Iterator[str]:
    if config.split_k != 1 and (reason := _against_split_k(model, config) or against_sharing(model)):
        yield f"the stage cannot use split-K: {reason}"
    if config.bundled and not _can_be_bundled(model, config):
        yield "bundles need `wgmma`, 4 warps, resident blocks, and a split-K that divides twice their number"
    if config.stream_k and (reason := against_sharing(model)):
        yield f"the stage cannot use stream-K: {reason}"
    if config.stream_k and grid_to_mirror(model):
        yield "the stage cannot use stream-K: its tiles differ in length"
    if config.queued and not (model.mmas and _has_known_rectangle(model) and growth_of(model)):
        yield "only tiles whose loops of MMAs grow or shrink along a rectangular grid can be queued"
    if config.queued and (config.ping_pong or config.multicast > 1):
        yield "queued tiles go with neither ping-pong nor multicast"


def _against_split_k(model: StageModel, config: Config) -> str | None:
    if not model.target.has_clusters:
        return f"{model.target.name} has no clusters"
    if not 2 <= config.split_k <= MOST_CLUSTER_BLOCKS:
        return f"a cluster has from 2 to {MOST_CLUSTER_BLOCKS} blocks, not {config.split_k}"
    return "it uses stream-K" if config.stream_k else None


def _can_be_bundled(model: StageModel, config: Config) -> bool:
    has_whole_tiles = bundles_hold_whole_tiles(config.resident, config.split_k)
    return model.target.has_wgmma and config.warps == 4 and config.resident > 1 and has_whole_tiles


def against_sharing(model: StageModel) -> str | None:
    """Why no tile sizes would let blocks share the main loop."""
    if model not in _REASONS:
        _REASONS[model] = _reason(model)
    return _REASONS[model]


def _reason(model: StageModel) -> str | None:
    nests = [loops for dot in model.mmas if (loops := inner_loops_around(dot))]
    if len({loops[-1] for loops in nests}) != 1:
        return "it has several loops of MMAs" if nests else "it has no loop of MMAs"
    main = nests[0][-1]
    if main.parent is not innermost_block(model.stage):
        return "its main loop is within a branch"
    if not _has_known_rectangle(model):
        return "its grid is no rectangle that the call's sizes fix"
    for loop in (loop for loops in nests for loop in loops):
        may_vary = loop is not main and stays_nested(model, loop) and growth_of(model)
        if not isinstance(loop, scf.ForOp) or not (may_vary or _host_knows(loop.operands[:3], model.stage)):
            return "the call's sizes do not fix the trips of its main loop"
    assert isinstance(main, scf.ForOp)
    if tile.constant_of(main.step) != 1:
        return "its main loop has a step other than 1"
    if not main.res or not all(_is_a_sum(carried, main) for carried in main.body.block.args[1:]):
        return "its main loop does more than add to tiles of f32, f64 or i32"
    effects = effects_up_to(main, model.stage)
    is_harmless = all(_raises_a_flag(op) or _adds_unseen(op, main, model.stage) for op in effects)
    return None if is_harmless else "it writes before its main loop ends"


def _has_known_rectangle(model: StageModel) -> bool:
    return bool(model.grids) and _host_knows((grid.count for grid in model.grids), model.stage)


def _adds_unseen(op: Operation, main: scf.ForOp, stage: tile.StageOp) -> bool:
    """Each trip still runs once, and the stage cannot tell in which block."""
    if not isinstance(op, tile.AtomicOp) or op.kind.data != tile.AtomicKind.ADD or op.result.uses:
        return False
    return main.is_ancestor(op) and all(x is op or x.base is not op.base for x in ops_in(stage, tile.Access))


def _raises_a_flag(op: Operation) -> bool:
    """As the test of a split operand's range does. Once more changes nothing."""
    is_a_maximum = isinstance(op, tile.AtomicOp) and op.kind.data == tile.AtomicKind.MAX
    return is_a_maximum and tile.SELDOM in op.attributes and not op.results[0].uses


def _host_knows(values: Iterable[SSAValue], stage: tile.StageOp) -> bool:
    """Whether integer arithmetic makes them of what is known before the launch."""
    made = operand_slice(values, lambda value: defined_inside(value, stage))
    return all(
        isinstance(value.owner, tile.CountOp | tile.MapOp | tile.ConstantOp | tile.AssumeOp)
        and is_scalar(value)
        and is_integral(value)
        for value in made
        if defined_inside(value, stage)
    )


def _is_a_sum(carried: SSAValue, loop: scf.ForOp) -> bool:
    is_of_words = is_tile(carried) and dtype_of(carried) in sm.SUMMED_TYPES
    return is_of_words and reduction_of(carried, loop, nested=True) == "add"
