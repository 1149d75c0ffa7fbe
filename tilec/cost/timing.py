"""The time of a stage with MMAs: from its workload, a configuration, the call's own sizes and the card.

A trip of a loop keeps several units busy at once: the tensor cores, the other lanes, shared memory and L2.
The slowest sets its pace, unless one warpgroup's own chain of waits is longer still. A multiprocessor
gets through its tiles at that pace, with each epilogue hidden only if another tile is there to run. The
launch takes as long as the busiest multiprocessor, or as memory if that is slower.

It works on whole columns of configurations at once, and imports no compiler: a call runs it to pick one.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilec.abi.menu import Body, Transfer, Workload
from tilec.abi.sizes import Size
from tilec.cost import tunables
from tilec.cost.rates import OF_DECODES, OF_F64, RATES, Rates
from tilec.hardware.cards import DataSheet
from tilec.hardware.targets import BUNDLES_IN_A_CLUSTER, Target

Column = Any  # an array with a value for each configuration, or one number for all
Table = Mapping[str, Column]  # by a choice's keys

# What a choice means by leaving a key out.
USUAL = {
    "across": 1,
    "swapped": 0,
    "resident": 1,
    "multicast": 1,
    "multicast_a": 0,
    "split_k": 1,
    "bundled": 0,
    "stream_k": 0,
    "queued": 0,
    "ping_pong": 0,
}
_LANES, _LINE_BYTES, _SECTOR_BYTES, _MMA_DEPTH_BYTES, _GPC = 128, 128, 32, 32, 16
_FOREVER = 1e36
_ESTIMATES_AT_ONCE = 30_000
_ARITHMETIC = {
    "add": operator.add,
    "mul": operator.mul,
    "min": np.minimum,
    "max": np.maximum,
    "mod": lambda a, b: a % np.maximum(b, 1),
    "floordiv": lambda a, b: np.floor(a / np.maximum(b, 1)),
    "cdiv": lambda a, b: np.ceil(a / np.maximum(b, 1)),
}


def table_of(choices: Sequence[Mapping[str, int]]) -> dict[str, np.ndarray]:
    keys = dict.fromkeys(key for choice in choices for key in choice)
    return {key: np.array([choice.get(key, USUAL.get(key)) for choice in choices], float) for key in keys}


def ranks(
    work: Workload,
    table: Table,
    sizes: Table,
    target: Target,
    card: DataSheet,
    rates: Rates = RATES,
) -> Column:
    """The times, with a handicap for rare configurations: each that is picked is one more to compile."""
    departures = sum(
        table[key] != USUAL[key]
        for key in USUAL.keys() - {"across", "resident", "multicast_a", "bundled"}
        if key in table
    )
    for size in (column for key, column in table.items() if key.startswith("@")):
        departures = departures + (np.log2(size) % 1 != 0) * np.where(size % 32, 1, 0.5)
    times = [seconds(work, part, sizes, target, card, rates) for part in _in_parts(table, sizes)]
    return np.hstack(times) * np.float32(rates.novelty**departures)


def _in_parts(table: Table, sizes: Table) -> list[Table]:
    """A long menu at a column of many sizes is a third quicker in parts that stay in the host's cache."""
    probes = max((len(x) for x in sizes.values() if np.ndim(x) == 2), default=0)
    if not probes:
        return [table]
    step, count = max(_ESTIMATES_AT_ONCE // probes, 1), len(table["warps"])
    return [{key: x[i : i + step] for key, x in table.items()} for i in range(0, count, step)]


def seconds(
    work: Workload, table: Table, sizes: Table, target: Target, card: DataSheet, rates: Rates = RATES
) -> Column:
    if work.is_of_f64:
        target, rates = target.with_warp_mma, dataclasses.replace(rates, **OF_F64)
    if work.decodes:
        rates = dataclasses.replace(rates, **OF_DECODES)
    rates, choice = Rates(**_singles(vars(rates))), _singles({**USUAL, **table})
    with np.errstate(over="ignore", invalid="ignore"):  # many sizes, each as large as it may be
        cycles = _Estimate(work, choice, _singles(sizes), target, card, rates).cycles()
    return np.fmin(cycles, _FOREVER) / card.megahertz / 1e6


def evaluated(size: Size, leaf: Callable[[str | int], Column]) -> Column:
    return np.maximum(size.fold(leaf, lambda kind, a, b: _ARITHMETIC[kind](a, b)), 0.0)


def clusters_at_once(card: DataSheet, blocks: Column) -> Column:
    """Of so many blocks each. A cluster lies within a GPC, and may leave some multiprocessors idle."""
    count = card.multiprocessors
    idle = count // tunables.ONE_LEFT_OUT_OF + count * (_GPC % blocks) * tunables.IDLE_OF_A_REMAINDER / _GPC
    return np.maximum((count - idle * (blocks > 2)) // blocks, 1)


def _singles(table: Table) -> dict[str, Column]:
    """A menu's estimates at many sizes take half as long in f32, and one f64 would widen them all."""
    return {key: np.float32(column) for key, column in table.items()}


def _alignment(numbers: Column) -> Column:
    """The power of two that divides each, up to a line of the cache."""
    bits = np.asarray(numbers % _LINE_BYTES, np.int32) | _LINE_BYTES
    return np.float32(bits & -bits)


def _slowest(sharpness: float, *times: Column) -> Column:
    """Work that overlaps still gets in each other's way a little."""
    most = functools.reduce(np.maximum, times) + 1e-9
    shares = (np.maximum(np.asarray(time / most, np.float32), 0.01) for time in times)  # quick to raise
    return most * sum(share**sharpness for share in shares) ** (1 / sharpness)


@dataclass
class _Estimate:
    work: Workload
    choice: Table
    sizes: Table
    target: Target
    card: DataSheet
    rates: Rates
    _values: dict[Size, Column] = field(default_factory=dict)

    def cycles(self) -> Column:
        work, choice, rates = self.work, self.choice, self.rates
        split, is_streamed = choice["split_k"], choice["stream_k"] > 0
        busy = alone = 0.0  # in one tile's loops: the units' time, and that of a block with no company
        for body in (*work.loops, work.epilogue) if work.epilogue.mmas else work.loops:
            trips = self._value(body.trips_of_two) / 2
            rounds = trips if body.rounds is None else np.maximum(self._value(body.rounds), 1)
            trips = np.where(split > 1, np.ceil(rounds / split) * (trips / np.maximum(rounds, 0.5)), trips)
            step_busy, step_alone = self._step(body, trips)
            busy, alone = busy + trips * step_busy, alone + trips * step_alone
            if self._is_chained(body):  # its first and last trips overlap nothing
                start = rates.chain_start + rates.chain_drain * step_alone
                busy, alone = busy + start * self._unhidden(rates.exposed_start), alone + start

        sums = self._value(work.accumulator_bytes)
        received = sums * np.ceil(choice["warps"] / split) * (split - 1) / choice["warps"]
        exchange = received / rates.exchange_bytes_a_cycle
        epilogue = self._epilogue(work.epilogue) / np.minimum(split, choice["warps"] / 4) + exchange
        # A cluster that splits K has one tile, as a queued block does, so the next starts afresh.
        restarts = (split > 1) | self._is_queued
        epilogue = epilogue + rates.restart * restarts * (1 - self._bundle / self._share)
        turns = self._share / (self._resident * (1 + choice["ping_pong"]))
        if work.is_paired:
            turns = np.where(self._is_queued, np.maximum(turns, self._longest), 2 * np.ceil(turns / 2))
        is_even = is_streamed | self._is_queued
        in_turn = np.where(is_even, turns, np.ceil(turns)) * alone + np.ceil(turns) * epilogue
        exposed = epilogue * np.where(choice["ping_pong"], rates.exposed_in_turn, rates.exposed)
        # Nothing covers a queued block's end, nor its first loads.
        exposed = np.where(self._is_queued, epilogue + tunables.QUEUED_START_CYCLES, exposed)
        # Where blocks may be two to a multiprocessor, some are, though others stay idle.
        doubled = (
            rates.doubling * (self._resident > self._bundle) * (self._share < self._resident) * self._crowd
        )
        on_chip = np.maximum((self._share + doubled) * (busy + exposed) + epilogue - exposed, in_turn)
        partners = np.ceil(1 / np.minimum(self._share, 1))
        fix_up = rates.fix_up + sums * (
            2 / rates.fix_up_bytes_a_cycle + (partners - 1) / rates.further_bytes_a_cycle
        )

        transfers = (transfer for body in (*work.loops, work.epilogue) for transfer in body.transfers)
        moved = sum(map(self._in_memory, transfers))
        bytes_a_cycle = (self.card.most_bytes_per_second or np.inf) / self.card.megahertz / 1e6
        fixed = (
            rates.launch
            + rates.cluster * (self._cluster > 1)
            + rates.multicast * (choice["multicast"] > 1)
            + fix_up * is_streamed
            + tunables.LATE_START_CYCLES * self._starts_late
        )
        return (
            fixed
            + epilogue
            + _slowest(rates.sharpness_of_memory, on_chip - epilogue, moved / bytes_a_cycle * rates.memory)
        )

    def _value(self, size: Size) -> Column:
        def leaf(x: str | int) -> Column:
            return np.float32(x) if isinstance(x, int) else self.choice[x] if x[0] == "@" else self.sizes[x]

        if size not in self._values:
            self._values[size] = evaluated(size, leaf)
        return self._values[size]

    @functools.cached_property
    def _mma_rate(self) -> int:
        """The driver tells no rates, so a card that we do not know has those of its target's usual one."""
        rates = next(card.rates for card in (self.card, self.target.card) if card.rates)
        return rates.f64_mma * 4 if self.work.is_of_f64 else rates.mma  # as if of 16 bits

    @functools.cached_property
    def _cluster(self) -> Column:
        blocks = self.choice["multicast"] * self.choice["split_k"]
        return np.where(self.choice["bundled"], np.float32(BUNDLES_IN_A_CLUSTER), blocks)

    @functools.cached_property
    def _bundle(self) -> Column:
        """The blocks that come and go together."""
        return np.where(self.choice["bundled"], self.choice["resident"], 1)

    @functools.cached_property
    def _clusters_columns(self) -> Column:
        """Whether a multicast's blocks are neighbours along the columns, as the source has them."""
        return self.choice["swapped"] != self.choice["multicast_a"]

    @functools.cached_property
    def _held_bytes(self) -> Column:
        """Of shared memory, beside the rings: the operands that are fetched once, and the stores' staging."""
        transfers = self.work.epilogue.transfers
        stored = sum(self._value(x.tile_bytes) for x in transfers if x.is_store and self.target.has_tma)
        staging = np.minimum(stored, tunables.STAGING_BYTES_A_WARP * self.choice["warps"]) * (
            1 + self.choice["ping_pong"]
        )
        return staging + sum(self._value(x.tile_bytes) for x in transfers if x.is_operand)

    @functools.cached_property
    def _slot_bytes(self) -> Column:
        slots = (
            sum(self._value(x.tile_bytes) for x in body.transfers if not x.is_store)
            for body in self.work.loops
        )
        return functools.reduce(np.maximum, slots, 1.0)

    @functools.cached_property
    def _resident(self) -> Column:
        """No more blocks than have room for two slots each."""
        return np.clip(
            self.target.shared_bytes // (self._held_bytes + 2 * self._slot_bytes), 1, self.choice["resident"]
        )

    @functools.cached_property
    def _blocks(self) -> Column:
        """That the work would fill. A cluster's last tiles may be empty, and so may half of a pair."""
        along = self._value(self.work.row_tiles), self._value(self.work.column_tiles)
        line = np.maximum(np.where(self._clusters_columns, along[1], along[0]), 1)
        together = self.choice["multicast"] * np.where(
            self._is_queued, 1, np.minimum(line, 1 + self.work.is_paired)
        )
        rounded = np.ceil(line / together) * together
        return np.maximum(self._value(self.work.tiles), 1) / line * rounded * self.choice["split_k"]

    @functools.cached_property
    def _share(self) -> Column:
        """The tiles of the busiest multiprocessor."""
        share = self._blocks / (clusters_at_once(self.card, self._cluster) * self._cluster)
        together = 2 if self.work.is_paired else self._bundle
        in_a_queue = np.maximum(share + tunables.QUEUE_TAIL, self._longest)
        whole = np.where(self._is_queued, in_a_queue, together * np.ceil(share / together))
        for rounds in (np.maximum(self._value(x.rounds), 1) for x in self.work.loops if x.rounds is not None):
            share = np.ceil(share * rounds) / rounds
        return np.where(self.choice["stream_k"], share, whole)

    @functools.cached_property
    def _is_queued(self) -> Column:
        return ((self.choice["queued"] > 0) | (self.choice["split_k"] > 1)) & self.work.is_paired

    @functools.cached_property
    def _longest(self) -> Column:
        """A triangle's longest tile, over its mean."""
        line = np.maximum(self._value(self.work.paired_tiles), 1)
        return 2 * line / (line + 1)

    @functools.cached_property
    def _crowd(self) -> Column:
        """The share of the multiprocessors that work in an average wave."""
        return self._blocks / self._share / self.card.multiprocessors

    @functools.cached_property
    def _crowd_in_a_gpc(self) -> Column:
        """In the fullest, whose blocks share one port to L2. Large clusters spread unevenly."""
        gpcs = max(self.card.multiprocessors // _GPC, 1)
        fullest = np.ceil(self._crowd * self.card.multiprocessors / self._cluster / gpcs) * self._cluster
        return self._crowd + self.rates.uneven * (np.clip(fullest / _GPC, self._crowd, 1) - self._crowd)

    @property
    def _starts_late(self) -> Column:
        """Whether its blocks share multiprocessors in a chain, so that they may be unable to start early."""
        work = self.work
        if not (work.follows_a_launch and self.target.has_wgmma):
            return 0
        is_light = self._value(work.row_tiles * work.tile_rows) <= tunables.MOST_ROWS_IN_A_CHAIN
        return is_light * (self._resident > self._bundle) * (self._share > 1)

    def _is_chained(self, body: Body) -> bool:
        """Whether an MMA waits for another's result, as in attention."""
        return self.target.has_wgmma and {mma.a_is_computed for mma in body.mmas} == {False, True}

    def _unhidden(self, share: float) -> Column:
        return np.where(self._resident > 1, share, 1)

    def _step(self, body: Body, trips: Column) -> tuple[Column, Column]:
        """A trip's time in the busiest unit, and in a block that has the multiprocessor to itself."""
        choice, rates, target = self.choice, self.rates, self.target
        warps, across = choice["warps"], choice["across"]
        tensor = shared = instructions = 0.0
        for mma in body.mmas:
            rows, columns = self._value(mma.rows), self._value(mma.columns)
            m, n = np.where(choice["swapped"], columns, rows), np.where(choice["swapped"], rows, columns)
            depth = self._value(mma.batch) * self._value(mma.depth_bytes)
            tensor = tensor + m * n * depth / self._mma_rate
            # Each `wgmma` reads its 64 rows and all its columns; each warp of `mma.sync` its part of both.
            readers = m / target.mma_rows if target.has_async_mma else warps / across
            read_of_a = np.where(mma.a_is_computed & (across == 1), 0, m * across)
            shared = shared + depth * (read_of_a + n * readers)
            instructions = instructions + depth / _MMA_DEPTH_BYTES * np.maximum(m * across / 16 / warps, 1)
        loads = [transfer for transfer in body.transfers if not transfer.is_store]
        slot = sum(self._value(load.tile_bytes) for load in loads)
        zeros = np.maximum(slot - sum(self._value(load.real_bytes) for load in loads), 0) * target.has_tma
        from_l2 = sum(
            self._value(load.real_bytes) * self._waste(load) * self._unshared(load, trips) for load in loads
        )
        tensor = tensor * (
            rates.tensor + rates.throttle * self._crowd if target.has_async_mma else rates.warp_tensor
        )
        lanes = self._value(body.arithmetic) / _LANES * rates.arithmetic
        lanes = lanes + shared / rates.ldmatrix_bytes_a_cycle * (not target.has_async_mma)
        if self.work.decodes:
            tensor, lanes = self._with_decoding(tensor, lanes), 0.0
        busy = _slowest(
            rates.sharpness,
            *((tensor, lanes) if target.has_async_mma else (tensor + lanes,)),
            (shared + slot * rates.filling) / rates.shared_bytes_a_cycle,
            sum(map(self._requests, loads)) * rates.request * target.has_tma,
            slot / rates.fetch_bytes_a_cycle,
        )
        busy = _slowest(
            rates.sharpness_of_l2,
            busy,
            (from_l2 + zeros * rates.zeros) * self._crowd_in_a_gpc**rates.crowding / rates.l2_bytes_a_cycle,
        )
        if any(mma.a_is_computed for mma in body.mmas) or not target.has_async_mma:
            busy = busy + rates.chain * len(body.mmas) * self._unhidden(rates.exposed_chain)
        if self._is_chained(body):
            busy = busy + np.minimum(tensor, lanes) * rates.in_turns * (self._resident == 1)
        # A warp of `mma.sync` has one quarter of the multiprocessor, and waits for its own loads.
        own = (tensor + lanes) / (warps / 4 / across if target.has_async_mma else np.minimum(warps / 4, 1))
        if target.has_async_mma:
            own = _slowest(rates.sharpness, own / across, rates.step + rates.issue * instructions)
        else:
            own = own + rates.stall * np.where(self.work.is_of_f64 & (warps > 4), 0, 1)
        if any(load.single_loads.constant != 0 for load in loads):  # each thread waits for its own
            copying = sum(self._value(load.single_loads) for load in loads) * tunables.SINGLE_LOAD_CYCLES
            busy, own = np.maximum(busy, copying), np.maximum(own, copying * 8 / np.minimum(warps, 8))
        latency = (rates.latency if target.has_tma else rates.copy_latency) / (self._slots - 1) * bool(loads)
        # Warpgroups that take turns share their rings, so neither hides the wait for a ring of two slots.
        busy = np.maximum(busy, latency * choice["ping_pong"] * (self._slots < 3))
        # Swapped, a computed operand goes through shared memory, and the MMA waits for it.
        handover = tunables.HANDOVER_CYCLES * any(mma.a_is_computed for mma in body.mmas) * choice["swapped"]
        return busy, _slowest(rates.sharpness, np.maximum(busy, own + handover * self._resident), latency)

    def _with_decoding(self, tensor: Column, lanes: Column) -> Column:
        """It adds to the MMAs' time. The more warps share a scheduler, the less each one's stalls show."""
        warpgroups = self.choice["warps"] / 4
        together = warpgroups * np.clip(self._share, 1, self._resident)
        decoding = (lanes + tunables.DECODING_TRIP * warpgroups) * (1 + tunables.DECODING_STALLS / together)
        return tensor * (1 + tunables.LONE_DECODER_MMAS * (together < 2)) + decoding

    @functools.cached_property
    def _slots(self) -> Column:
        most = tunables.MOST_TMA_SLOTS if self.target.has_tma else tunables.COPY_SLOTS
        room = self.target.shared_bytes / self._resident - self._held_bytes
        return np.clip(room // self._slot_bytes, 2, most)

    def _in_memory(self, transfer: Transfer) -> Column:
        """L2 holds on to a small result. Memory likes long runs, or else blocks that keep in step."""
        total = self._value(transfer.total_bytes)
        if transfer.is_store:
            return np.maximum(total - tunables.L2_BYTES_KEPT, 0)
        shortness = _LINE_BYTES / np.maximum(self._value(transfer.run_bytes), _LINE_BYTES)
        # Under stream-K, the blocks that share it are too far apart for L2 to hold a large one between them.
        is_shared = self._value(self.work.column_tiles if transfer.spans_rows else self.work.row_tiles) > 1
        again = self._streamed * is_shared * np.maximum(1 - tunables.L2_BYTES_KEPT / np.maximum(total, 1), 0)
        return total * (1 + shortness * self._slots * self.rates.straying + again * self.rates.rereading)

    @functools.cached_property
    def _streamed(self) -> Column:
        """The share of the work that stream-K deals out in parts of tiles, each at a K of its own."""
        drifts = self._share * tunables.LEAST_ALIGNED_SHARES > 1  # or else all tiles are cut alike
        return np.minimum((1 + self._share % 1) / self._share, 1) * self.choice["stream_k"] * drifts

    def _run(self, load: Transfer) -> Column:
        """Warpgroups side by side each start a chunk of an MN-major operand, so its boxes may be narrow."""
        run = np.maximum(self._value(load.run_bytes), 1)
        is_halved = np.where(self.choice["swapped"], load.runs_down_rows, load.runs_along_columns)
        return np.where(
            is_halved & (self.choice["across"] > 1) & self.target.has_wgmma, _alignment(run // 2), run
        )

    def _starts(self, load: Transfer) -> Column:
        """The alignment of its runs."""
        return np.minimum(_alignment(self._value(load.pitch_bytes)), _alignment(self._run(load)))

    def _waste(self, load: Transfer) -> Column:
        """A run costs more for each line of the cache that it touches, unless the next run fills that."""
        rates, run, starts = self.rates, self._run(load), self._starts(load)
        straddling = rates.straddle * (1 - starts / _LINE_BYTES) ** 2 + rates.sector * (
            starts < _SECTOR_BYTES
        )
        power = np.where(run > _LINE_BYTES, rates.overhang, rates.short_runs)
        waste = (1 + straddling) * (np.ceil(run / _LINE_BYTES) * _LINE_BYTES / run) ** power
        return np.where(run >= self._value(load.pitch_bytes), 1, waste)

    def _requests(self, load: Transfer) -> Column:
        """The requests of the slowest block's copy engine: one for each line that a row of a box touches."""
        real = self._value(load.real_bytes)
        real = real + (self._value(load.edge_bytes) - real) / np.maximum(self._share, 1)
        run = self._run(load)
        straddling = np.maximum(np.minimum(run, _LINE_BYTES) - self._starts(load), 0) / _LINE_BYTES
        padding = (self._value(load.tile_bytes) - real) * self.rates.padding
        requested = real * (1 + self.rates.second_line * straddling) + padding
        return requested * np.ceil(run / _LINE_BYTES) / run / self._multicast(load)

    def _multicast(self, load: Transfer) -> Column:
        """The blocks that each fetch a part of it for all."""
        differs = np.where(self._clusters_columns, load.spans_columns, load.spans_rows)
        return np.where(differs, 1, self.choice["multicast"])

    def _unshared(self, load: Transfer, trips: Column) -> Column:
        """The share of a load that reaches L2. Neighbours that ask for a tile at once get it together."""
        choice, rates = self.choice, self.rates
        rows, columns = (np.maximum(self._value(x), 1) for x in (self.work.row_tiles, self.work.column_tiles))
        # Blocks follow each other down a group of rows, and then across.
        height = np.minimum(np.maximum(tunables.ROWS_SHARING_L2 // self._value(self.work.tile_rows), 1), rows)

        def distinct(blocks: Column) -> Column:
            across = np.minimum(1 + (blocks - 1) / height, columns)
            kinds = (np.minimum(blocks, height) if load.spans_rows else 1) * (
                across if load.spans_columns else 1
            )
            return np.minimum(kinds / blocks, 1)

        multicast = self._multicast(load)
        merging = np.where(self._cluster > 1, rates.merging_of_clusters * (multicast == 1), rates.merging)
        merging = merging * (1 - rates.unmerged * (self._starts(load) < _SECTOR_BYTES))
        merging = merging * np.where(self._resident > 1, rates.merging_of_two, 1)
        merging = merging * (1 - rates.parting * trips / (trips + rates.parting_trips))
        neighbours = 1 + rates.neighbours / choice["split_k"]
        return (1 - merging * (1 - distinct(neighbours)) * (1 - self._streamed * rates.drift)) / multicast

    def _epilogue(self, body: Body) -> Column:
        rates = self.rates
        moving = sum(
            self._value(x.tile_bytes)
            / (rates.store_bytes_a_cycle if x.is_store else rates.fetch_bytes_a_cycle)
            for x in body.transfers
        )
        return moving + self._value(body.arithmetic) / _LANES * rates.epilogue * np.sqrt(
            8 / self.choice["warps"]
        )
