"""The settings worth trying after a given one, best guesses first."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tilec.analysis.bounds import Bounds
from tilec.cost.search_space import choice_of, config_of, neighbours
from tilec.cost.tiling import configs_for
from tilec.dialects import tile
from tilec.dialects.queries import kernels_in
from tilec.passes.pipeline import Pipeline
from tilec.passes.tile.choose_config import ChooseConfig
from tilec.passes.tile.specialize import attach_variant
from tilec.tuning.call import TunableCall
from tilec.tuning.records import Setting


def candidates_near(call: TunableCall, centre: Setting) -> list[Setting]:
    """Each changes one `tune` constant or one stage. Those take turns, so a short search meets them all."""
    queues = [
        # Another constant makes another program, whose stages start again from the compiler's choices.
        [Setting(tuple(sorted((dict(centre.constants) | {name: value}).items()))) for value in values]
        for name, values in call.open_tunables().items()
    ]
    queues += _stage_queues(call, centre)
    return [setting for turn in itertools.zip_longest(*queues) for setting in turn if setting is not None]


def _stage_queues(call: TunableCall, centre: Setting) -> Iterable[list[Setting]]:
    instance, variant = call.under(centre)
    module = instance.module.clone()
    (kernel,) = kernels_in(module)
    attach_variant(kernel, variant)
    pipeline = Pipeline.default(variant.target)
    Pipeline(pipeline.passes[: pipeline.names.index(ChooseConfig.name)]).run(module)
    bounds, chosen = Bounds(kernel), dict(centre.choices)
    for number, stage in enumerate(tile.stages_in(kernel)):
        model, config = next(configs_for(stage, bounds))
        if number in chosen:
            config = config_of(model, dict(chosen[number]))
        choices = (tuple(sorted(choice_of(other).items())) for other in neighbours(model, config))
        yield [Setting(centre.constants, tuple(sorted((chosen | {number: c}).items()))) for c in choices]
