"""Which configurations meet a stage's hints, and why none does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tilec.analysis.rows import can_span_a_cluster, largest_cluster
from tilec.cost import tunables
from tilec.cost.occupancy import shared_bytes_each
from tilec.cost.stage_model import Config, StageModel
from tilec.dialects import tile
from tilec.dialects.decisions import Hints, SplitAttr
from tilec.dialects.syntax import place_of
from tilec.errors import CompileError
from tilec.hardware.targets import BUNDLES_IN_A_CLUSTER

_HOPELESS_REGISTERS = 512  # twice what a thread has: it would do little but spill


def hints_of(stage: tile.StageOp) -> Hints:
    """They go with the loop that they were written for, not with a later launch that adds up its parts."""
    split = stage.attributes.get("split")
    is_total = isinstance(split, SplitAttr) and split.data.does == "total"
    return stage.hints.data if stage.hints and not is_total else Hints()


def unmet(stage: tile.StageOp, reasons: Iterable[str]) -> CompileError:
    message = f"`hint {hints_of(stage)}` cannot be met: {'; '.join(dict.fromkeys(reasons))}"
    return CompileError(message, place_of(stage), hint="change the hint, or leave the choice to the compiler")


def blocks_in_cluster(config: Config) -> int:
    return BUNDLES_IN_A_CLUSTER if config.bundled else config.cluster * config.multicast * config.split_k


def hint_obstacles(model: StageModel, config: Config) -> Iterator[str]:
    hints = hints_of(model.stage)
    if hints.cluster and blocks_in_cluster(config) != hints.cluster:
        yield f"the hint asks for clusters of {hints.cluster}, not of {blocks_in_cluster(config)}"
    yield from tile_obstacles(model, config)


def tile_obstacles(model: StageModel, config: Config) -> Iterator[str]:
    """Those that no way of sharing the tiles between blocks can remove."""
    hints, model = hints_of(model.stage), model.oriented(config.swapped)
    if hints.warps and config.warps != hints.warps * config.cluster:
        yield f"the hint asks for {hints.warps} warps, not {config.warps // config.cluster}"
    if hints.slots and model.mmas:
        step, room = model.step_bytes(config), shared_bytes_each(model.target, config.resident or 1)
        needed = model.operand_bytes(config) + (hints.slots - 2) * step + model.staging_bytes(config)
        if needed + tunables.SCRATCH_BYTES > room:
            yield f"{hints.slots} slots of {step} bytes do not fit a block's {room} of shared memory"


def ways_for(stage: tile.StageOp) -> tuple[Mapping[str, int], ...]:
    """All that give a stage with MMAs its hinted cluster, whether they usually pay or not."""
    if (blocks := hints_of(stage).cluster) < 2:
        return ()
    return {"multicast": blocks}, {"multicast": blocks, "multicast_a": True}, {"split_k": blocks}


def why_not_on_tensor_cores(model: StageModel, tried: list[tuple[Config, str]]) -> CompileError:
    """From each configuration's first obstacle."""
    hints, warps = hints_of(model.stage), sorted({config.warps for config, _ in tried})
    if hints.warps and hints.warps not in warps:
        return unmet(
            model.stage, [f"the warps that can share its products are {' or '.join(map(str, warps))}"]
        )
    near = [pair for pair in tried if blocks_in_cluster(pair[0]) == (hints.cluster or 1)]
    # The last of each way has the smallest tiles.
    reasons = {(x.multicast, x.multicast_a, x.split_k, x.stream_k): why for x, why in near if _is_plain(x)}
    return unmet(model.stage, reasons.values())


def _is_plain(config: Config) -> bool:
    return config.resident == 1 and not (config.ping_pong or config.stream_k or config.queued)


def adapted(model: StageModel, configs: Iterable[Config]) -> Iterator[Config]:
    """For a stage without MMAs: its configurations, with the hinted warps and cluster."""
    stage, hints = model.stage, hints_of(model.stage)
    if hints.slots:
        raise unmet(stage, ["only a product on the tensor cores has a ring of slots"])
    if hints.cluster > 1:
        if not model.target.has_clusters:
            raise unmet(stage, [f"{model.target.name} has no clusters"])
        if not can_span_a_cluster(stage):
            raise unmet(stage, ["a cluster shares a product on the tensor cores, or a row that is reduced"])
        if hints.cluster.bit_count() > 1 or hints.cluster > largest_cluster(stage):
            raise unmet(stage, [f"a row is shared by a power of 2 of blocks, up to {largest_cluster(stage)}"])
    seen = list[Config]()
    for config in configs:
        cluster = hints.cluster or config.cluster
        warps = hints.warps * cluster or max(config.warps, 2 * cluster if cluster > 1 else 1)
        warps = min(warps, 32 * cluster)
        if (warps, cluster) != (config.warps, config.cluster):
            sizes = {x: n if cluster == 1 or x in model.along else 1 for x, n in config.sizes.items()}
            usual = max(tunables.TILE_REGISTERS, _registers(model, config))
            config = _shrunk(
                model, replace(config, sizes=sizes, warps=warps, cluster=cluster, resident=0), usual
            )
            if (needed := _registers(model, config)) > max(usual, _HOPELESS_REGISTERS):
                if seen:
                    continue
                raise unmet(stage, [f"its tiles would take {needed:.0f} registers of each thread"])
        if config not in seen:
            seen.append(config)
            yield config


def _registers(model: StageModel, config: Config) -> float:
    return max(model.registers(config), default=0)


def _shrunk(model: StageModel, config: Config, registers: float) -> Config:
    """Fewer warps take smaller tiles, where there is a choice."""
    while _registers(model, config) > registers:
        halves = [
            replace(config, sizes={**config.sizes, x: n // 2}) for x, n in config.sizes.items() if n > 1
        ]
        smaller = min(halves, key=lambda half: _registers(model, half), default=config)
        if _registers(model, smaller) == _registers(model, config):
            break
        config = smaller
    return config
