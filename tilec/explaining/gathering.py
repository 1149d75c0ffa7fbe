"""Compiles for a call, and puts the facts of each launch together."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr

from tilec.abi import plan
from tilec.analysis.bounds import Bounds
from tilec.api.compile_cache import KernelCache
from tilec.api.options import Options
from tilec.cost import tunables
from tilec.cost.counting import count_work
from tilec.cost.launch_timing import load_of, seconds_of
from tilec.cost.occupancy import blocks_allowed
from tilec.cost.search_space import choice_of
from tilec.cost.timing import seconds
from tilec.cost.workload import has_known_grid, has_known_trips, workload_of
from tilec.dialects import print_ir_with_places, sm, tile
from tilec.dialects.decisions import Cause, Retry, search_of
from tilec.dialects.queries import ops_in
from tilec.dialects.syntax import place_of
from tilec.explaining.calls import Call, as_tuned, call_of
from tilec.explaining.explanation import Code, Explanation
from tilec.explaining.facts import Card, Launch, Occupancy, Work
from tilec.explaining.history import compile_with_history
from tilec.explaining.listings import Line, entry_in, ptx_lines
from tilec.explaining.schedule import main_loops_of, roles_and_buffers
from tilec.explaining.tiling import products_of, split_of, tiles_of
from tilec.explaining.transfers import multicast_tensors, transfers_of
from tilec.explaining.work import card_for, waves_of, work_of
from tilec.hardware.targets import target_named
from tilec.passes.pipeline import Pipeline
from tilec.passes.tile.choose_config import choose
from tilec.passes.tile.fuse_stages import UNFUSED
from tilec.runtime.binding.arguments import integers_in
from tilec.runtime.binding.constants import name_arguments
from tilec.runtime.launch.schedule import make_schedule
from tilec.tuning.records import Records

_RETRIES = {
    Cause.OVERFLOW: "needed {} bytes of shared memory, so its tiles are smaller",
    Cause.RARE_BRANCH: "spilled {} bytes, so it does without `fold-exponents`",
    Cause.PRODUCER: "spilled {} bytes, so its producer gave up registers",
    Cause.EPILOGUE: "spilled {} bytes, so its epilogue runs a chunk at a time",
    Cause.TILES: "spilled {} bytes, so its tiles are smaller",
}


def explain(
    kernel_cache: KernelCache,
    positional: Sequence[object],
    keywords: Mapping[str, object],
    options: Options,
    records: Records | None,
) -> Explanation:
    """Takes the arguments of a call, of which any may be left out."""
    with kernel_cache.quoting_source():
        named = name_arguments(kernel_cache.declaration, positional, keywords)
        call = call_of(kernel_cache, named, options)
        call = call if records is None else as_tuned(call, kernel_cache, named, records)
        return _Gathering(kernel_cache, call, options.pipeline).explanation()


class _Gathering:
    def __init__(self, kernel_cache: KernelCache, call: Call, pipeline: Pipeline | None) -> None:
        self.declaration, self.sources = kernel_cache.declaration, kernel_cache.program.sources
        self.call = call
        self.target = target_named(call.variant.target)
        self.history = history = compile_with_history(call.instance.module, call.variant, pipeline)
        self.card = card_for(self.target, call.binding.gpu)
        self.schedule = make_schedule(history.compiled, call.binding, self.card.multiprocessors)
        self.configured = history.after("choose-config")
        self.sizes = integers_in(call.binding.values)
        self.inputs = {
            name: array for name, array in call.contents.items() if name not in call.binding.written
        }
        self.tallies = count_work(self.configured.kernel, call.binding.values, self.inputs)
        places = {place_of(op) for stage in history.stages for op in stage.walk()}
        self.ptx = ptx_lines(history.compiled.ptx, {place for place in places if place})

    def explanation(self) -> Explanation:
        instance, history = self.call.instance, self.history
        return Explanation(
            kernel=self.declaration.name,
            doc=self.declaration.doc,
            place=self.declaration.place,
            target=self.target.name,
            card=Card(self.card.name, self.card.multiprocessors, self.card.most_bytes_per_second or math.inf),
            values={**instance.all_constants, **self.call.binding.values},
            assumed=self.call.assumed,
            is_tuned=self.call.is_tuned,
            attempts=history.attempts,
            retries=tuple(map(self._retry, search_of(self.configured.kernel).retries)),
            stages=len(tile.stages_in(instance.module)),
            kept_on_chip=self._removed_temps(),
            assembler_notes=history.compiled.assembler_notes,
            launches=tuple(map(self._launch, history.stages, history.compiled.stage_launches)),
            code=Code(dict(self.sources), self.ptx, self._print_ir),
        )

    def _retry(self, retry: Retry) -> str:
        launch = self.history.compiled.stage_launches[retry.stage]
        return f"{launch.name} {_RETRIES[retry.cause].format(retry.bytes)}"

    def _work(self, stage: tile.StageOp, runs: list[int], at_once: int) -> tuple[Work, float | None]:
        """And the estimate of its time."""
        counted = configured = self.history.earlier(stage, self.configured)
        tally = self.tallies[configured]
        trips = tally.trips / len(runs)
        if not tally.is_exact and self.history.has_run("pack-iterations"):
            unpacked = self.history.earlier(stage, before := self.history.before("pack-iterations"))
            if len(ops_in(unpacked, tile.RangeOp)) < len(ops_in(configured, tile.RangeOp)):
                # Tiles decide the trips of a packed loop, and only scalars are followed.
                counted = unpacked
                tally = count_work(before.kernel, self.call.binding.values, self.inputs)[unpacked]
        load = load_of(counted, tally, len(runs), self.sizes, self.card)
        work = work_of(counted, tally, load, runs, self.sizes, self.card)
        if work.lacking:
            return work, None
        if ops_in(stage, sm.Accumulator):
            if modelled := self._time_of_gemm(configured):
                return work, modelled
            trips, load.fetched_bytes = trips / tunables.COPY_SLOTS, 0  # rings hide both
        blocks, least = round(sum(runs) / len(runs)), (work.compute_seconds, work.memory_seconds)
        return work, seconds_of(load, *least, blocks, at_once * stage.blocks_in_cluster, trips, self.card)

    def _time_of_gemm(self, stage: tile.StageOp) -> float | None:
        """By the model that chose its tiles, if that knows its grid and its loops."""
        before, number = (
            self.history.before("choose-config").kernel,
            tile.stages_in(self.configured.kernel).index(stage),
        )
        model, config = choose(tile.stages_in(before)[number], number, Bounds(before), search_of(before))
        if not model.mmas or not has_known_grid(model) or not has_known_trips(model):
            return None
        return float(seconds(workload_of(model), choice_of(config), self.sizes, self.target, self.card))

    def _removed_temps(self) -> tuple[str, ...]:
        def temps(module: ModuleOp) -> Counter[str]:
            return Counter(op.label.data for op in ops_in(module, tile.TempOp) if op.result.uses)

        if not self.history.has_run("fuse-stages"):
            return ()
        return tuple(temps(self.call.instance.module) - temps(self.history.after("fuse-stages").module))

    def _print_ir(self) -> list[tuple[str, Sequence[Line]]]:
        modules = [("", self.call.instance.module), *((s.after, s.module) for s in self.history.snapshots)]
        return [(name, print_ir_with_places(module)) for name, module in modules]

    def _launch(self, stage: tile.StageOp, launch: plan.Launch) -> Launch:
        history, multiprocessors, cluster = self.history, self.card.multiprocessors, stage.blocks_in_cluster
        runs = [ready.blocks for ready in self.schedule.launches if ready.launch.name == launch.name]
        configured = history.earlier(stage, self.configured)
        tally, blocks = self.tallies[configured], max(runs, default=0)
        iterations = None if tally.iterations is None or not runs else round(tally.iterations / len(runs))
        walks = any(op.what.data is sm.Query.BLOCKS for op in ops_in(stage, sm.QueryOp))
        is_persistent = stage.resident is not None or (walks and iterations != blocks // cluster)
        is_persistent = is_persistent and not (
            stage.split_k or any(x.queued for x in ops_in(configured, tile.GridOp))
        )
        allowed = blocks_allowed(self.target, launch.threads, launch.registers, launch.shared_bytes)
        if is_persistent:
            allowed["the persistent grid"] = max(math.ceil(blocks / multiprocessors), 1)
        occupancy = Occupancy(min(allowed.values()), allowed)
        at_once = max(occupancy.blocks_per_multiprocessor * multiprocessors // cluster, 1)
        if stage.multicast:  # whole clusters may not fill the GPU
            at_once = max(blocks, 1)
        if not is_persistent and runs:
            iterations = blocks // cluster
        if stage.bundle and stage.split_k and runs:  # a cluster may have several tiles
            iterations = round(tally.iterations / len(runs)) if tally.iterations else iterations
            at_once *= cluster * stage.bundle.data // stage.split_k.data
        stands_by = stage.stands_by is not None
        work, estimate = self._work(stage, runs, at_once) if runs and not stands_by else (None, None)
        roles, buffers = roles_and_buffers(stage, launch.threads)
        unfused, split = stage.attributes.get(UNFUSED), split_of(stage)
        return Launch(
            name=launch.name,
            place=place_of(stage),
            kernels=tuple(stage.label.data.split("+")),
            why_unfused=unfused.data if isinstance(unfused, StringAttr) else None,
            split=split,
            tiles=tuple(tiles_of(stage, history, self.sources, self.sizes)),
            products=tuple(products_of(stage, history, entry_in(self.ptx, launch.name))),
            main_loops=tuple(main_loops_of(stage)),
            transfers=tuple(transfers_of(stage, history)),
            roles=roles,
            threads=launch.threads,
            cluster=cluster,
            multicast=multicast_tensors(stage),
            ping_pong=any(role.is_ping_pong for role in ops_in(stage, sm.RoleOp)),
            registers=launch.registers,
            spill_bytes=launch.spill_bytes,
            shared_bytes=launch.shared_bytes,
            buffers=buffers,
            occupancy=occupancy,
            runs=len(runs),
            blocks=blocks,
            is_persistent=is_persistent,
            waves=None if iterations is None else waves_of(iterations, at_once),
            work=work,
            estimated_seconds=estimate,
            stands_by=stands_by,
        )
