"""What each launch has to do for one call's sizes, and how that compares with the card's limits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal

from tilec import dtypes
from tilec.cost.counting import Tally, bytes_once
from tilec.cost.launch_timing import Load
from tilec.cost.roofline import compute_seconds, peak_rate
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, is_tile
from tilec.explaining.facts import Waves, Work
from tilec.explaining.history import name_of
from tilec.hardware.cards import DataSheet
from tilec.hardware.targets import Target, data_sheet_of
from tilec.runtime import driver


def card_for(target: Target, gpu: int | None) -> DataSheet:
    """This machine's GPU, if the target is its own and its limits are known; else the target's usual card."""
    if not driver.why_no_gpu() and (device := driver.device(gpu)).target == target.name:
        card = data_sheet_of(device)
        if card.most_bytes_per_second and card.most_operations_per_second(dtypes.f32):
            return card
    return target.card


def waves_of(iterations: int, at_once: int) -> Waves:
    count = math.ceil(iterations / at_once)
    return Waves(iterations, at_once, count, (iterations - (count - 1) * at_once) / at_once if count else 0.0)


def work_of(
    stage: tile.StageOp, tally: Tally, load: Load, runs: list[int], sizes: Mapping[str, int], card: DataSheet
) -> Work:
    """`runs` has the blocks of each."""
    moved = requested = 0.0
    for tensor, elements in (*tally.read.items(), *tally.written.items()):
        if not is_tile(tensor):
            moved += bytes_once(tensor, elements / len(runs), sizes)
            requested += elements / len(runs) * dtype_of(tensor).bytes
    operations = sum(tally.operations.values()) / len(runs)
    compute, hertz = compute_seconds(stage, tally, card) / len(runs), card.megahertz * 1e6
    memory = moved / (card.most_bytes_per_second or math.inf)
    arithmetic = load.arithmetic_cycles() / card.multiprocessors / hertz
    limits: dict[Literal["compute", "memory", "atomics", "shared memory"], float] = {
        "memory": memory,
        "compute": max(compute, arithmetic),
        "atomics": load.atomic_cycles / hertz,
        "shared memory": load.shared_cycles() / card.multiprocessors / hertz,
    }
    return Work(
        operations=operations,
        memory_bytes=moved,
        requested_bytes=requested,
        is_exact=tally.is_exact,
        most_operations_per_second=operations / compute if compute else peak_rate(card, dtypes.f32),
        compute_seconds=compute,
        memory_seconds=memory,
        bound=None if tally.lacking else max(limits, key=limits.__getitem__),
        arithmetic=load.arithmetic,
        arithmetic_seconds=arithmetic,
        atomics=load.atomics,
        exchanged_bytes=load.shared_bytes,
        idle_multiprocessors=max(0, card.multiprocessors - max(runs)),
        lacking=tuple(sorted(name_of(tensor) or "?" for tensor in tally.lacking)),
    )
