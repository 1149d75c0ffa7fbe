"""The configurations that a tuner may give a stage, and their plain form.

    Config({m: 128, n: 256, k: 64}, warps=8)   is the choice   {"@m": 128, "@n": 256, "@k": 64, "warps": 8}

`config_of` takes only what `_sizes_for` and `_with_any_warps` list, so a choice that is stale or edited by
hand cannot reach a pass that does not expect it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace

from tilec.cost import tunables
from tilec.cost.stage_model import Config, Sizes, StageModel, can_span_a_cluster, next_power_of_two
from tilec.dialects.types import Axis
from tilec.errors import CompileError

_MMA_SIDES = (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
_POWERS_OF_TWO = tuple(1 << exponent for exponent in range(17))
_ANY_WARPS = (1, 2, 4, 8, 16, 32)
_CLUSTERS, _WARPS_IN_A_CLUSTER = (2, 4, 8), (4, 8, 16, 32)  # blocks, and the warps of each
_USUALLY_ONE = ("across", "cluster")
_OPTIONAL = {field.name: field.default for field in fields(Config) if isinstance(field.default, int)}
_FARTHEST = 4  # a neighbour's size or warps differ by at most this factor


def choice_of(config: Config) -> dict[str, int]:
    unusual = {name: int(x) for name, usual in _OPTIONAL.items() if (x := getattr(config, name)) != usual}
    return {**{str(axis): size for axis, size in config.sizes.items()}, "warps": config.warps, **unusual}


def config_of(model: StageModel, choice: Mapping[str, int]) -> Config:
    axes = {str(axis): axis for axis in model.free_axes}
    if choice.keys() - _OPTIONAL.keys() != {*axes, "warps"}:
        raise CompileError(f"the stage needs {', '.join([*axes, 'warps'])}, not {', '.join(choice)}")
    for name, axis in axes.items():
        if choice[name] not in _sizes_for(model, axis):
            raise CompileError(f"{name} cannot have the size {choice[name]}")
    sizes = {axis: choice[name] for name, axis in axes.items()}
    for config in _with_any_warps(model, sizes):
        if config == Config(sizes, choice["warps"], **{name: choice.get(name, 1) for name in _USUALLY_ONE}):
            return _refined(model, config, choice)
    arranged = "".join(f" with {name} = {choice[name]}" for name in _USUALLY_ONE if name in choice)
    raise CompileError(f"{choice['warps']} warps{arranged} cannot share these tiles")


def _refined(model: StageModel, config: Config, choice: Mapping[str, int]) -> Config:
    given = {name: type(usual)(choice[name]) for name, usual in _OPTIONAL.items() if name in choice}
    config = replace(config, **given)
    if reason := next(obstacles(model, config), None):
        raise CompileError(reason)
    return config


def obstacles(model: StageModel, config: Config) -> Iterator[str]:
    """Why the stage cannot share out its work in this way."""
    if config.swapped:
        yield "the stage's operands cannot be swapped"
    if config.multicast != 1:
        yield "the stage cannot use multicast"
    if config.ping_pong:
        yield "the stage cannot use ping-pong"
    if config.split_k != 1:
        yield "the stage cannot use split-K"
    if config.stream_k:
        yield "the stage cannot use stream-K"


def neighbours(model: StageModel, centre: Config) -> list[Config]:
    """Best guesses first: the centre, then those that differ least from it and have a chance to fit."""
    registers = max([tunables.TUNED_TILE_REGISTERS, *model.registers(centre)])
    shared = max(model.target.shared_bytes, model.operand_bytes(centre))

    def distance(config: Config) -> float:
        steps = [math.log2(size / centre.sizes[axis]) for axis, size in config.sizes.items()]
        more_warps = math.log2(config.warps / centre.warps)
        # Warps that grow with the tile leave each thread's share as it was, which is no further change.
        reshared = min(abs(more_warps), abs(more_warps - sum(steps)) + 0.1)
        rearranged = sum(abs(math.log2(getattr(config, n) / getattr(centre, n))) for n in _USUALLY_ONE)
        return sum(map(abs, steps)) + reshared + rearranged / 2

    found = [
        config
        for sizes in _near_sizes(model, centre.sizes)
        for config in _with_any_warps(model, sizes)
        if 1 / _FARTHEST <= config.warps / centre.warps <= _FARTHEST
        and max(model.registers(config), default=0) <= registers
        and model.operand_bytes(config) <= shared
    ]
    return sorted(found, key=distance)


def _near_sizes(model: StageModel, centre: Sizes) -> Iterator[Sizes]:
    """One axis changed, or two that trade a factor of 2."""
    near: dict[Axis, list[int]] = {}
    for axis, now in centre.items():
        most = min(now * _FARTHEST, max(now, next_power_of_two(model.spans[axis])))
        near[axis] = [x for x in _sizes_for(model, axis) if x != now and now / _FARTHEST <= x <= most]
    yield centre
    yield from ({**centre, axis: size} for axis, sizes in near.items() for size in sizes)
    for more, less in itertools.permutations(centre, 2):
        if centre[more] * 2 in near[more] and centre[less] // 2 in near[less]:
            yield {**centre, more: centre[more] * 2, less: centre[less] // 2}


def _sizes_for(model: StageModel, axis: Axis) -> list[int]:
    """Those that need no padding. Only an MMA's N may be other than a power of two."""
    if model.least_padded(axis) == 1:
        return list(_POWERS_OF_TWO)
    sides = [size for size in _MMA_SIDES if axis in model.columns or size.bit_count() == 1]
    return [size for size in sides if model.padded(axis, {axis: size}) == size]


def _with_any_warps(model: StageModel, sizes: Sizes) -> list[Config]:
    if model.mmas:
        return model.arrangements(sizes)
    alone = [Config(sizes, warps) for warps in _ANY_WARPS]
    if any(size > 1 for size in sizes.values()) or not can_span_a_cluster(model.stage):
        return alone
    shapes = itertools.product(_CLUSTERS, _WARPS_IN_A_CLUSTER)
    configs = [Config(sizes, blocks * warps, cluster=blocks) for blocks, warps in shapes]
    least = tunables.LEAST_CLUSTER_REGISTERS
    return alone + [c for c in configs if max(model.registers(c), default=0) >= least]
