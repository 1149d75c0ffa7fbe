"""The configurations that a tuner may give a stage, and their plain form.

    Config({m: 128, n: 256, k: 64}, warps=8)   is the choice   {"@m": 128, "@n": 256, "@k": 64, "warps": 8}

`config_of` takes only what `sizes_for` and `_with_any_warps` list, so a choice that is stale or edited by
hand cannot reach a pass that does not expect it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace

from tilec.analysis.rows import largest_cluster
from tilec.cost import tunables
from tilec.cost.hints import hint_obstacles
from tilec.cost.shared_loops import shared_loop_obstacles
from tilec.cost.sharing import multicast_obstacles, ping_pong_obstacles
from tilec.cost.stage_model import MMA_COLUMNS, Config, Sizes, StageModel, next_power_of_two
from tilec.dialects.types import Axis
from tilec.errors import CompileError

_USUAL_SIDES = (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
_LONGEST_SIDE = 384  # with `wgmma`; beside 128 of the other, a longer one leaves no registers
_POWERS_OF_TWO = tuple(1 << exponent for exponent in range(20))
_ANY_WARPS = (1, 2, 4, 8, 16, 32)
_CLUSTERS, _WARPS_IN_A_CLUSTER = (2, 4, 8, 16), (2, 4, 8, 16, 32)  # blocks, and the warps of each
_USUALLY_ONE = ("across", "cluster")
_OPTIONAL = {field.name: field.default for field in fields(Config) if isinstance(field.default, int)}
_CANNOT_SWAP = (
    "the stage's operands cannot be swapped: it has no MMA, or scales, scans, sorts or regroups a tile"
)
_FARTHEST = 4  # a neighbour's size or warps differ by at most this factor


def choice_of(config: Config) -> dict[str, int]:
    unusual = {name: int(x) for name, usual in _OPTIONAL.items() if (x := getattr(config, name)) != usual}
    return {**{str(axis): size for axis, size in config.sizes.items()}, "warps": config.warps, **unusual}


def config_of(model: StageModel, choice: Mapping[str, int]) -> Config:
    axes = {str(axis): axis for axis in model.free_axes}
    if choice.keys() - _OPTIONAL.keys() != {*axes, "warps"}:
        raise CompileError(f"the stage needs {', '.join([*axes, 'warps'])}, not {', '.join(choice)}")
    if choice.get("swapped") and not model.can_swap:
        raise CompileError(_CANNOT_SWAP)
    model = model.oriented(bool(choice.get("swapped")))
    for name, axis in axes.items():
        if choice[name] not in sizes_for(model, axis):
            raise CompileError(f"{name} cannot have the size {choice[name]}")
    sizes = {axis: choice[name] for name, axis in axes.items()}
    for config in _with_any_warps(model, sizes):
        if config.warps == choice["warps"] and all(
            getattr(config, x) == choice.get(x, 1) for x in _USUALLY_ONE
        ):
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
    fitting = min(model.target.resident_warps * config.cluster // config.warps, model.target.resident_blocks)
    together = tunables.MOST_DECODING_WARPS if (model.decodes or config.bundled) and config.warps < 8 else 8
    most = max(1, together // config.warps) if model.mmas else fitting
    if not 0 <= config.resident <= most:
        yield f"{config.resident} such blocks cannot be resident"
    if config.swapped and not model.can_swap:
        yield _CANNOT_SWAP
    yield from multicast_obstacles(model, config)
    yield from ping_pong_obstacles(model, config)
    yield from shared_loop_obstacles(model, config)
    yield from hint_obstacles(model, config)


def neighbours(model: StageModel, centre: Config) -> list[Config]:
    """Best guesses first: the centre, then those that differ least from it and have a chance to fit."""
    model = model.oriented(centre.swapped)
    registers = max([tunables.TUNED_TILE_REGISTERS, *model.registers(centre)])
    shared = max(model.target.shared_bytes, model.operand_bytes(centre))

    def distance(config: Config) -> float:
        steps = [math.log2(size / centre.sizes[axis]) for axis, size in config.sizes.items()]
        more_warps = math.log2(config.warps / centre.warps)
        # Warps that grow with the tile leave each thread's share as it was, which is no further change.
        reshared = min(abs(more_warps), abs(more_warps - sum(steps)) + 0.1)
        rearranged = sum(abs(math.log2(getattr(config, n) / getattr(centre, n))) for n in _USUALLY_ONE)
        return sum(map(abs, steps)) + reshared + rearranged / 2 + (config.swapped != centre.swapped) / 2

    near = [(model, sizes) for sizes in _near_sizes(model, centre.sizes)]
    if model.can_swap and not any(map(model.columns.__contains__, model.depths)):  # a chain gains nothing
        other = model.oriented(not centre.swapped)
        near.append((other, {axis: _nearest_size(other, axis, size) for axis, size in centre.sizes.items()}))
    found = [
        config
        for side, sizes in near
        for config in _with_any_warps(side, sizes)
        if 1 / _FARTHEST <= config.warps / centre.warps <= _FARTHEST
        and max(side.registers(config), default=0) <= registers
        and side.operand_bytes(config) <= shared
    ]
    return sorted(found, key=distance)


def _near_sizes(model: StageModel, centre: Sizes) -> Iterator[Sizes]:
    """One axis changed, or two that trade a factor of 2."""
    near: dict[Axis, list[int]] = {}
    for axis, now in centre.items():
        most = min(now * _FARTHEST, max(now, next_power_of_two(model.spans[axis])))
        sizes = [x for x in sizes_for(model, axis) if x != now and now / _FARTHEST <= x <= most]
        # Of the fine steps, only the next on either side: all of them would crowd out everything else.
        adjacent = [x for x in sizes if x < now][-1:] + [x for x in sizes if x > now][:1]
        near[axis] = [x for x in sizes if x in _USUAL_SIDES or x.bit_count() == 1 or x in adjacent]
    yield centre
    yield from ({**centre, axis: size} for axis, sizes in near.items() for size in sizes)
    for more, less in itertools.permutations(centre, 2):
        if centre[more] * 2 in near[more] and centre[less] // 2 in near[less]:
            yield {**centre, more: centre[more] * 2, less: centre[less] // 2}


def _nearest_size(model: StageModel, axis: Axis, size: int) -> int:
    wanted = min(size, model.spans[axis])
    return min(sizes_for(model, axis), key=lambda x: (x < wanted, abs(x - wanted)))


def sizes_for(model: StageModel, axis: Axis) -> list[int]:
    """All that an axis may have, smallest first: those that need no padding."""
    if model.least_padded(axis) == 1:
        return list(_POWERS_OF_TWO)
    if (step := model.step(axis)) and axis in model.rows | model.columns:
        longest = MMA_COLUMNS if axis in model.depths else _LONGEST_SIDE
        # More columns than an instruction has are halved between two warpgroups.
        sides = range(step, longest + 1, step)
        return [
            size
            for size in sides
            if size <= MMA_COLUMNS or axis not in model.columns or size % (2 * step) == 0
        ]
    sides = [size for size in _USUAL_SIDES if axis in model.columns or size.bit_count() == 1]
    return [size for size in sides if model.padded(axis, {axis: size}) == size]


def _with_any_warps(model: StageModel, sizes: Sizes) -> list[Config]:
    if model.mmas:
        return model.arrangements(sizes)
    alone = [Config(sizes, warps) for warps in _ANY_WARPS]
    if any(size > 1 for axis, size in sizes.items() if axis not in model.along):
        return alone
    shapes = itertools.product(
        (x for x in _CLUSTERS if x <= largest_cluster(model.stage)), _WARPS_IN_A_CLUSTER
    )
    configs = [Config(sizes, blocks * warps, cluster=blocks) for blocks, warps in shapes]
    least = tunables.LEAST_CLUSTER_REGISTERS
    return alone + [c for c in configs if max(model.registers(c), default=0) >= least]
