"""The settings worth trying after a given one, best guesses first."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tilec.analysis.bounds import Bounds
from tilec.cost.hints import hint_obstacles
from tilec.cost.search_space import choice_of, neighbours
from tilec.cost.tiling import Candidates
from tilec.dialects import tile
from tilec.dialects.decisions import search_of
from tilec.dialects.queries import kernels_in
from tilec.passes.pipeline import Pipeline
from tilec.passes.tile.choose_config import ChooseConfig, choose
from tilec.passes.tile.specialize import attach_variant
from tilec.tuning.call import TunableCall
from tilec.tuning.records import Setting

_MOST_LIKELY = 64  # by the cost model; they take turns with the neighbours, in case it is wrong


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
    # A record stands in for all the picks, so each setting repeats those of the stages that it leaves alone.
    bounds, chosen = Bounds(kernel), {n: tuple(sorted(x)) for n, x in variant.picked + centre.choices}
    for number, stage in enumerate(tile.stages_in(kernel)):
        if stage.stands_by is not None:  # no timing would tell its choices apart
            continue
        model, config = choose(stage, number, bounds, search_of(kernel))
        others = neighbours(model, config)
        if model.mmas:
            own = call.classify(dict(centre.constants))
            likely = itertools.islice(Candidates(model).in_order(own.sizes, own.card()), _MOST_LIKELY)
            others = [config, *(x for pair in itertools.zip_longest(likely, others) for x in pair if x)]
        others = [other for other in others if not any(hint_obstacles(model, other))]
        is_settled = "split_k" in dict(chosen.get(number, ()))
        if not is_settled:  # or `split-reductions` might no longer make this stage
            others = [other for other in others if other.split_k == 1]
        choices = (
            tuple(sorted((({"split_k": 1} if is_settled else {}) | choice_of(x)).items())) for x in others
        )
        yield [Setting(centre.constants, tuple(sorted((chosen | {number: c}).items()))) for c in choices]
