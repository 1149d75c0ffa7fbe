"""An explanation in words, for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tilec.cost import tunables
from tilec.dialects.kinds import Obstacle, Overlap
from tilec.errors import Place
from tilec.explaining.explanation import Explanation
from tilec.explaining.facts import Launch, Tile

_MOST_BUFFERS = 8  # a sort has dozens, all alike
_SPLITS = {
    "parts": "split-K in {}, to fill the GPU; this launch makes the partial sums",
    "total": "split-K in {}, to fill the GPU; this launch adds the partial sums",
    "spread": "a long loop is dealt out in {} shares, to fill the GPU",
    "whole": "a long loop is not shared out, though few blocks run it: {1}",
    "cluster": "split-K in {}: a cluster's blocks add their partial sums through shared memory",
    "bundles": "split-K in {}, in bundles: each warpgroup of a block has its own producer, rings and share",
    "stream": "stream-K: blocks share the last waves' K steps evenly; a small launch first zeroes counters",
}
_OVERLAPS = {
    Overlap.SERIAL: "each MMA is finished before the work that follows it",
    Overlap.ACCUMULATING: "each MMA runs on into the next trip",
    Overlap.INTERLEAVED: "each MMA starts early and is awaited late",
    Overlap.CHAINED: "accumulating MMAs run a trip late, under the next arithmetic (as in online softmax)",
    Overlap.DECODING: "each MMA runs while other warps decode their operands",
    Overlap.PROMOTED: "each MMA's sum is added into an f32 accumulator, a band of rows at a time",
}
_OBSTACLES = {
    Obstacle.SYNCHRONOUS: "neither mma.sync nor an FMA runs in the background",
    Obstacle.CONTROL_FLOW: "an MMA is in a branch or an inner loop, or the loop does not count in steps of 1",
    Obstacle.FETCH: "what it fetches depends on a tile, so no producer can run ahead",
    Obstacle.COPIES: "the threads copy operands into the slots that a late MMA would hold",
    Obstacle.OPERAND: "the loop computes an operand into the one place that the MMA reads it from",
    Obstacle.RESULT: "the rest of the trip, or the next one, needs each MMA's result",
    Obstacle.REGISTERS: "a late MMA's operand would not fit in the registers; smaller tiles would",
    Obstacle.SLOTS: "a ring has no second slot",
}


class Row(NamedTuple):
    topic: str
    text: str
    place: Place | None = None


def text_of(explanation: Explanation) -> str:
    return "\n\n".join(sections_of(explanation))


def sections_of(explanation: Explanation) -> Iterator[str]:
    """One for the kernel, then one for each launch."""
    home = explanation.place
    yield "\n".join([heading_of(explanation), *_table(list(kernel_rows(explanation)), home)])
    for launch in explanation.launches:
        heading = f"{launch.name}, at {launch.place or home}"
        yield "\n".join([heading, *_table(list(launch_rows(launch)), home)])


def _table(rows: list[Row], home: Place) -> Iterator[str]:
    for previous, (topic, text, place) in zip([None, *rows], rows):
        if place:
            text += f"  [{'line ' if place.file == home.file else f'{place.file}:'}{place.line}]"
        yield f"  {'' if previous and previous.topic == topic else topic:<11}{text}"


def values_of(explanation: Explanation) -> str:
    return ", ".join(
        f"{name} = {f'{value:.7g}' if isinstance(value, float) else value}"
        for name, value in explanation.values.items()
    )


def heading_of(explanation: Explanation) -> str:
    values = values_of(explanation)
    return f"{explanation.kernel}{f' ({values})' * bool(values)} for {explanation.target}"


def kernel_rows(explanation: Explanation) -> Iterator[Row]:
    card, launches = explanation.card, explanation.launches
    yield Row("card", f"{card.name}: {card.multiprocessors} SMs, {card.most_bytes_per_second / 1e9:.0f} GB/s")
    if explanation.assumed:
        yield Row(
            "assumed", f"{', '.join(explanation.assumed)}, which neither the call nor an `example` sets"
        )
    if explanation.is_tuned:
        yield Row("tuned", "the setting comes from a tuning record")
    yield from (Row("retry", retry) for retry in explanation.retries)
    if (explanation.stages, len(launches)) != (1, 1):
        counts = f"{explanation.stages} in the source, {_count(len(launches), 'launch', 'launches')}"
        is_unclear = len(launches) < explanation.stages and not explanation.kept_on_chip
        yield Row("stages", counts + "; the others fused, or cannot run at such sizes" * is_unclear)
    if explanation.kept_on_chip:
        yield Row("on chip", f"{', '.join(explanation.kept_on_chip)}: fused away, never in memory")
    yield from (Row("ptxas", note) for note in explanation.assembler_notes)


def launch_rows(launch: Launch) -> Iterator[Row]:
    for rows in (_structure, _products, _main_loops, _transfers, _threads, _shared_memory, _grid, _bound):
        yield from rows(launch)


def _count(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def _scaled(amount: float, unit: str) -> str:
    scale, prefix = next(((s, p) for s, p in zip((1e12, 1e9, 1e6, 1e3), "TGMk") if amount >= s), (1, ""))
    return f"{amount / scale:.4g} {prefix}{unit}"


def _time(seconds: float) -> str:
    scale, unit = next(
        ((s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if seconds >= s), (1e-9, "ns")
    )
    return f"{float(f'{seconds / scale:.3g}'):g} {unit}"


def _tile(tile: Tile) -> str:
    notes = {"stated": ["stated"], "whole": ["whole"]}.get(tile.origin, [])
    notes += [f"padded to {tile.padded}"] * (tile.padded != tile.size)
    return f"{tile.name} = {tile.size}" + f" ({', '.join(notes)})" * bool(notes)


def _structure(launch: Launch) -> Iterator[Row]:
    if launch.stands_by:
        yield Row("fallback", "it ends at once, unless an f32 operand has a number that cannot be split")
    if len(launch.kernels) > 1:
        yield Row("fusion", f"fused: {' + '.join(launch.kernels)}")
    if launch.why_unfused:
        yield Row("fusion", f"kept apart {launch.why_unfused}")
    if split := launch.split:
        yield Row("split", _SPLITS[split.does].format(split.shares, split.why_whole))
    if tiles := [_tile(tile) for tile in launch.tiles if tile.origin != "streamed"]:
        yield Row("tiles", ", ".join(tiles))
    for tile in (tile for tile in launch.tiles if tile.origin == "streamed"):
        text = f"{tile.name} is too long for the chip: a sweep in chunks of {tile.size}"
        yield Row("streaming", text, tile.place)


def _products(launch: Launch) -> Iterator[Row]:
    for product in launch.products:
        text = f"GEMM of {' × '.join(map(str, product.shape))} in {product.dtype} by {product.instruction}"
        text += ", with its operands swapped" * product.swapped
        reason = product.why_not_tensor_cores
        yield Row("products", text + f"; no tensor cores: {reason}" * bool(reason), product.place)


def _main_loops(launch: Launch) -> Iterator[Row]:
    for loop in launch.main_loops:
        notes = [f"{loop.overlap}: {_OVERLAPS[Overlap(loop.overlap)]}"]
        notes += [f"no overlap, because {_OBSTACLES[Obstacle(loop.obstacle)]}"] if loop.obstacle else []
        notes += ["multistage: cp.async runs some trips ahead"] * loop.multistage
        notes += ["ping-pong between two warpgroups"] * loop.ping_pong
        yield Row("main loop", "; ".join(notes), loop.place)


def _transfers(launch: Launch) -> Iterator[Row]:
    reasons = {transfer.why_not_tma for transfer in launch.transfers}
    common = reasons.pop() if len(reasons) == 1 and len(launch.transfers) > 1 else None
    for transfer in launch.transfers:
        text = f"{transfer.kind} {transfer.tensor} by "
        if transfer.vector_bytes is None:
            text += "TMA"
        else:
            means = "a copy to shared memory" if transfer.by == "copy" else "threads"
            text += f"{means}, {_count(transfer.vector_bytes, 'byte')} at a time"
            text += f"; no TMA: {transfer.why_not_tma}" * (not common)
        yield Row("tensors", text, transfer.place)
    if common:
        yield Row("tensors", f"no TMA: {common}")


def _threads(launch: Launch) -> Iterator[Row]:
    roles = [
        f"{role.threads} {role.name}" + f" with {role.registers} registers" * bool(role.registers)
        for role in launch.roles
    ]
    cluster = f", in clusters of {launch.cluster} blocks" * (launch.cluster > 1)
    specialised = f", with warp specialisation: {', '.join(roles)}" * (len(roles) > 1)
    yield Row("threads", f"{launch.threads}{cluster}{specialised}")
    if launch.ping_pong:
        yield Row(
            "ping-pong", "two warpgroups take alternate tiles: an epilogue overlaps the other's main loop"
        )
    if launch.multicast:
        shared = " and ".join(launch.multicast)
        yield Row(
            "multicast",
            f"{launch.cluster} blocks on neighbouring tiles each fetch a part of {shared} for all",
        )
    spills = f"{launch.spill_bytes} bytes spilled" if launch.spill_bytes else "no spills"
    traded = " before the roles trade them" * any(role.registers for role in launch.roles)
    yield Row("registers", f"{launch.registers} a thread{traded}, {spills}")


def _shared_memory(launch: Launch) -> Iterator[Row]:
    shared = [buffer for buffer in launch.buffers if buffer.kind != "tensor memory"]
    for ring in (buffer for buffer in launch.buffers if buffer not in shared):
        yield Row(
            "tmem", f"{ring.name}: a ring of {ring.slots} × {ring.contents}, {ring.bytes:,} bytes", ring.place
        )
    reuses = sum(buffer.bytes for buffer in shared) > launch.shared_bytes
    total = f"{launch.shared_bytes:,} bytes in all" if launch.shared_bytes else "none"
    yield Row("shared", total + ", some of them used by several buffers in turn" * reuses)
    largest = sorted(shared, key=lambda buffer: -buffer.bytes)
    for buffer in largest[:_MOST_BUFFERS]:
        what = {
            "ring": f"{buffer.name}: a ring of {buffer.slots} × {buffer.contents}",
            "staging": f"{buffer.name}: staging for TMA stores",
            "tile": f"{buffer.name}: {buffer.contents}",
            "barriers": buffer.contents,
        }[buffer.kind]
        place = buffer.place if buffer.kind in ("ring", "tile") else None
        yield Row("shared", f"{what}, {buffer.bytes:,} bytes", place)
    if rest := largest[_MOST_BUFFERS:]:
        yield Row("shared", f"and {_count(len(rest), 'buffer')} of at most {rest[0].bytes:,} bytes")


def _grid(launch: Launch) -> Iterator[Row]:
    occupancy, waves = launch.occupancy, launch.waves
    fit = _count(occupancy.blocks_per_multiprocessor, "block")
    yield Row("occupancy", f"{fit} an SM, limited by {', '.join(occupancy.limited_by)}")
    if not launch.runs:
        yield Row("grid", "not launched at these sizes")
        return
    blocks = _count(launch.blocks, "persistent block" if launch.is_persistent else "block")
    yield Row("grid", blocks if launch.runs == 1 else f"launched {launch.runs:,} times, with up to {blocks}")
    if waves is None:
        yield Row("waves", "unknown: the grid depends on a tensor's contents")
    else:
        dealt = f"{_count(waves.iterations, 'iteration')}, {waves.at_once:,} at once"
        fill = f"{waves.last_fill:.0%}" if waves.last_fill >= 0.01 else "under 1%"
        yield Row(
            "waves",
            f"{_count(waves.count, 'wave')}: {dealt}" + f"; the last is {fill} full" * bool(waves.count),
        )


def _bound(launch: Launch) -> Iterator[Row]:
    if (work := launch.work) is None:
        return
    if work.lacking:
        names = " and ".join(work.lacking)
        yield Row("work", f"unknown without the contents of {names}, which bound a loop")
        return
    about = "" if work.is_exact else "about "
    if work.operations:
        rate = _scaled(work.most_operations_per_second, "FLOP/s")
        counted = f"{about}{_scaled(work.operations, 'FLOP')} in GEMMs"
        yield Row("work", f"{counted}: at least {_time(work.compute_seconds)} at {rate}")
    moved = f"{about}{_scaled(work.memory_bytes, 'B')} of memory: at least {_time(work.memory_seconds)}"
    again = work.requested_bytes > 1.05 * work.memory_bytes
    yield Row(
        "work", moved + f"; with repeats, the blocks ask for {_scaled(work.requested_bytes, 'B')}" * again
    )
    if work.arithmetic:
        counted = f"{about}{_scaled(work.arithmetic, '').strip()} operations"
        yield Row("work", f"{counted} on elements: {_time(work.arithmetic_seconds)}, with loads and stores")
    if work.atomics:
        yield Row("work", f"{about}{_count(round(work.atomics), 'atomic')}")
    if work.exchanged_bytes:
        yield Row("work", f"about {_scaled(work.exchanged_bytes, 'B')} through shared memory")
    seconds = launch.estimated_seconds or 0
    if seconds < 2 * tunables.EMPTY_LAUNCH_SECONDS:
        remark = ", but so small that launching it takes longer"
    else:
        idle = work.idle_multiprocessors
        remark = f", but its grid leaves {idle} SMs idle" * (idle >= launch.blocks)
    yield Row("bound", f"by {work.bound}{remark}")
    yield Row("estimate", _time(seconds))
