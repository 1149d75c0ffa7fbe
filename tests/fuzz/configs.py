"""Gives a program's GEMMs and rows random configurations, of those that a tuning record could ask for."""

import dataclasses
from dataclasses import dataclass

from xdsl.passes import ModulePass

from tests.fuzz.dice import Dice
from tilec.analysis.bounds import Bounds
from tilec.cost import tunables
from tilec.cost.row_timing import RowModel
from tilec.cost.search_space import choice_of, obstacles, sizes_for
from tilec.cost.stage_model import StageModel
from tilec.dialects import tile
from tilec.dialects.decisions import SearchAttr, search_of
from tilec.dialects.forms import Form
from tilec.dialects.queries import kernels_in

_REFINEMENTS = {
    "multicast": [2, 4],
    "split_k": [2, 3, 4],
    "stream_k": [True],
    "ping_pong": [True],
    "queued": [True],
}
_TRIES = 50


@dataclass(frozen=True)
class RandomConfigs(ModulePass):
    name = "random-configs"
    needs = Form.STREAMED

    seed: int = 0

    def apply(self, ctx, op):
        for kernel in kernels_in(op):
            bounds, search, dice, tuned = Bounds(kernel), search_of(kernel), Dice.seeded(self.seed), []
            for number, stage in enumerate(tile.stages_in(kernel)):
                model = StageModel(stage, bounds)
                config = (
                    _drawn(model, dice) if model.mmas else _for_rows(model, dice) if model.along else None
                )
                if (
                    config and not stage.hints and all(x.stage != number for x in search.retries)
                ):  # or it has overflowed or spilled
                    tuned.append((number, tuple(choice_of(config).items())))
            kernel.attributes["search"] = SearchAttr(dataclasses.replace(search, tuned=tuple(tuned)))


def _drawn(model, dice):
    model = model.oriented(model.can_swap and dice.chance(50))
    for _ in range(_TRIES):
        sizes = {axis: dice.pick(_sizes(model, axis)) for axis in model.free_axes}
        fitting = [
            config
            for config in model.arrangements(sizes)
            if max(model.registers(config)) <= tunables.MMA_TILE_REGISTERS
            and model.operand_bytes(config) + model.staging_bytes(config) <= model.target.shared_bytes
        ]
        if fitting:
            return _refined(model, dice.pick(fitting), dice)
    return None


def _for_rows(model, dice):
    fitting = [
        x
        for x in RowModel(model).candidates()
        if max(model.registers(x), default=0) <= tunables.TILE_REGISTERS
    ]
    return dice.pick(fitting) if fitting else None


def _sizes(model, axis):
    """Not much longer than the axis, which would only be slow."""
    sizes = sizes_for(model, axis)
    return [size for size in sizes if size <= max(sizes[0], 2 * model.spans[axis])]


def _refined(model, config, dice):
    for name in dice.shuffled(_REFINEMENTS):
        refined = dataclasses.replace(config, **{name: dice.pick(_REFINEMENTS[name])})
        if dice.chance(40) and next(obstacles(model, refined), None) is None:
            config = refined
    sideways = dataclasses.replace(config, multicast_a=True)
    return sideways if dice.chance(40) and next(obstacles(model, sideways), None) is None else config
