"""Chooses the hardware for each dot, and for the loads and stores around it.

    %a = tile.load %x …                     sm.fetch %channel, %x …
    %c = tile.dot %a, %b           ─►       %a = sm.take %channel
                                            %p = sm.mma %a, %b
                                            %c = sm.await values(%p) pending=0
                                            sm.release %channel

A load that TMA cannot make, such as a gather or one with an odd pitch, is copied into its channel by the
threads; a computed operand stays in registers or is written to shared memory. All feed the same MMAs.
Every channel has one slot and every wait is immediate: the stage is right as it stands, and
`pipeline-loops` only makes it faster.
"""

from __future__ import annotations

import dataclasses
import math

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.accesses import Box, box_of, contiguous_axis, ends_at_an_edge
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import (
    defining_op,
    inner_loops_around,
    last_user_in,
    only_multiplied,
    written_tensors,
)
from tilec.analysis.decodes import is_a_gemms
from tilec.analysis.polynomials import Polynomials
from tilec.cost import tunables
from tilec.cost.buffers import summed_along_rows
from tilec.cost.live_tiles import stays_in_registers
from tilec.cost.resources import spare_shared_bytes
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, is_tile, shape_of, value_type
from tilec.hardware.targets import MmaUnit
from tilec.passes.rewriting import erase, kernels_in, ops_in, remove_dead_code, replace, target_of
from tilec.passes.sm.lower_to_sm.corners import corner_of
from tilec.passes.sm.lower_to_sm.short_rows import with_aligned_ends, with_whole_rows
from tilec.passes.sm.lower_to_sm.tensor_memory import AccumulatorRings
from tilec.passes.sm.lower_to_sm.tma_stores import store_through_tma

Order = tuple[int, ...]  # for each axis of a buffer, the tile's axis; -1 for a new one


class LowerToSm(ModulePass):
    name = "lower-to-sm"
    needs = Form.SCHEDULED
    leaves = Form.LOWERED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            polynomials = Polynomials(kernel, Bounds(kernel))
            for stage in tile.stages_in(kernel):
                _Lowering(stage, polynomials).run()
            remove_dead_code(kernel)


class _Lowering:
    def __init__(self, stage: tile.StageOp, polynomials: Polynomials) -> None:
        self.stage, self.polynomials = stage, polynomials
        self.has_tma, self.written = target_of(stage).has_tma, written_tensors(stage)
        body = stage.body.block
        self.opening = Builder(body, body.first_op, stage.location).add(sm.OpenChannelsOp())
        self.top = Builder.before(self.opening)
        self.slots: dict[tuple[object, ...], sm.TakeOp] = {}  # for the operands that MMAs share
        self.buffers: dict[tuple[object, ...], SSAValue] = {}  # likewise, for those that threads write
        self.has_issuer = any(dot.runs_on is MmaUnit.TCGEN05 for dot in ops_in(stage, tile.DotOp))
        self.has_own_rings = not (stage.ping_pong or stage.multicast or stage.warp_mma)
        self.accumulators = AccumulatorRings(stage, self.top)
        self.depths = {shape_of(dot.a)[-1] for dot in ops_in(stage, tile.DotOp)}
        self.whole_operands: list[tuple[tile.LoadOp, Order, sm.TakeOp]] = []  # each slot is just the load
        self.zeroed: set[tuple[sm.TakeOp, int]] = set()

    def run(self) -> None:
        for dot in ops_in(self.stage, tile.DotOp):
            if dot.runs_on is MmaUnit.FMA:
                self._lower_to_fma(dot)
            else:
                self._lower_to_mma(dot)
        if self.has_own_rings:
            self._read_operands_back()
        for take in self.slots.values():
            _release_after_last_use(take)
        if self.has_tma and self.stage.warp_mma is None:
            # Staging gives way to the rings of an accumulator split along N.
            is_split = self.stage.warps_across > 1
            room = self._spare_bytes(tunables.LEAST_SLOTS_BESIDE_STAGING) if is_split else math.inf
            store_through_tma(self.stage, self.top, self.polynomials, room)
            self._fetch_other_loads()
        for load in filter(_rounds, ops_in(self.stage, tile.LoadOp)):
            _round_after(load)
        assert self.stage.blocks is not None, "schedule-grid has not run"
        is_brief = self.polynomials.bounds(self.stage.blocks).high <= tunables.MOST_BLOCKS_TO_LAUNCH_EARLY
        if target_of(self.stage).has_dependent_launch and (self.stage.resident or is_brief):
            Builder.after(self.opening).add(sm.AwaitLaunchOp())  # programmatic dependent launch
        if not ops_in(self.stage, sm.ChannelOp):
            erase(self.opening)

    def _lower_to_fma(self, dot: tile.DotOp) -> None:
        a, b = self._fma_operand(dot.a, dot), self._fma_operand(dot.b, dot)
        replace(dot, Builder.before(dot).add(sm.FmaDotOp(a, b, dot.addend, dot.result.type)).results)

    def _fma_operand(self, value: SSAValue, dot: tile.DotOp) -> SSAValue:
        """As [m, k] or [k, n]. What a loop loads gets a ring, and a copy transposes it if need be."""
        source, order = _unviewed(value)
        load, dtype = source.owner, dtype_of(value)
        if isinstance(load, tile.LoadOp) and self._is_worth_a_ring(load, dot):
            # The swizzle spreads a transposing copy over the banks.
            is_in_order = contiguous_axis(load) in (order[-1], None)
            shared = (sm.Shared if is_in_order else sm.Shared.swizzled)(dtype, shape_of(value))
            if (key := (source, order, True, shared)) not in self.slots:
                self.slots[key] = self._take(load, order, shared, None)
            return self.slots[key].result
        builder = Builder.before(dot)
        stays_narrow = dtype.is_float and dtype.bits == 16
        value = value if stays_narrow else builder.cast(value, dtype_of(dot.result))
        return builder.add(sm.ToSharedOp(value, sm.Shared(dtype_of(value), shape_of(value)))).result

    def _is_worth_a_ring(self, load: tile.LoadOp, dot: tile.DotOp) -> bool:
        """Beside MMAs, the rings are theirs."""
        is_renewed = (
            load.parent is dot.parent and isinstance(dot.parent_op(), scf.ForOp) and inner_loops_around(dot)
        )
        is_plain = dtype_of(load.result) is dtype_of(dot.result) and only_multiplied(load.result)
        return bool(is_renewed) and is_plain and not self.stage.resident and self._can_be_copied(load)

    def _lower_to_mma(self, dot: tile.DotOp) -> None:
        # Warps split along N each need whole rows. `choose-config` may have seen a load where a mask now is.
        in_registers = stays_in_registers(dot.a) and self.stage.warps_across == 1 and not self.has_issuer
        a, a_contracted = (dot.a, 1) if in_registers else self._shared_operand(dot.a, 1)
        halves = self.stage.warps_across if dot.runs_on is MmaUnit.WGMMA else 1
        b, b_contracted = self._shared_operand(dot.b, 0, halves)
        if self.has_issuer:
            scales = [self._scales(*side) for side in zip(dot.scales, ((0, 1), (1, 0)))]
            self.accumulators.lower(dot, a, b, (a_contracted, b_contracted), scales)
            return
        builder, kind = Builder.before(dot), sm.WgmmaOp if dot.runs_on is MmaUnit.WGMMA else sm.WarpMmaOp
        product = builder.add(kind(a, b, dot.addend, (a_contracted, b_contracted), dot.result.type))
        replace(dot, (builder.add(sm.AwaitOp([product.result])) if kind is sm.WgmmaOp else product).results)

    def _shared_operand(self, value: SSAValue, contracted: int, parts: int = 1) -> tuple[SSAValue, int]:
        """The operand in shared memory, and which of the last two axes there is the contracted one."""
        source, order = _unviewed(value)
        # It keeps the orientation that it has, but only 16-bit types and f64 can be MN-major.
        can_be_mn_major = dtype_of(value).bits in (16, 64) and (
            parts == 1 or shape_of(value)[-1] // parts % 16 == 0
        )
        if _contiguous_in_registers(source) == order[-2] if can_be_mn_major else contracted == 0:
            order, contracted = (*order[:-2], order[-1], order[-2]), 1 - contracted
        shared = sm.Shared.swizzled(dtype_of(value), [shape_of(source)[i] if i >= 0 else 1 for i in order])
        load, has_wgmma = source.owner, target_of(self.stage).has_wgmma
        # Another MMA may sum along an MN-major operand's rows, and share the slot.
        is_summed_along = contracted == 1 or (shared.swizzle and shared.shape[-1] in self.depths)
        if contracted == 0 and parts > 1:  # each warpgroup's part of the columns must start with a chunk
            shared = shared.narrowed_to(shared.shape[-1] // parts)
        elif has_wgmma and not is_summed_along:  # TMA is fastest with rows of 128 bytes
            shared = sm.Shared.overhanging(shared.dtype, shared.shape)
        elif has_wgmma and isinstance(load, tile.LoadOp) and self.stage.warps_across == 1:
            shared = summed_along_rows(shared)
        if not isinstance(load, tile.LoadOp) or not self._can_bypass_registers(load, order):
            return self._from_registers(source, order, shared), contracted
        box = box_of(load, self.polynomials) if self.has_tma else None
        box = box if box and box.tile_axes == order else None
        has_tail = box and not ends_at_an_edge(load, box.tensor_axes[contracted], self.polynomials)
        # No thread sees a slot between TMA and the issuer, to zero its tail. A copy has none.
        box = None if has_tail and self.has_issuer else box
        if _rounds(load) and not box:  # a copy cannot round, but `mma.sync` reads its operands into registers
            if target_of(load).has_async_mma:
                return self._from_registers(source, order, shared), contracted
            shared = dataclasses.replace(shared, dtype=dtypes.f32)
        key = (source, order, box is None, shared)
        if key not in self.slots:
            self.slots[key] = self._take(load, order, shared, box)
            if box and has_wgmma and self._is_exact(load, box) and not _rounds(load):
                self.whole_operands.append((load, order, self.slots[key]))
        if has_tail and not self.has_issuer:
            self._zero_tail(self.slots[key], load.lengths[order[contracted]], contracted)
        return self.slots[key].result, contracted

    def _from_registers(self, source: SSAValue, order: Order, shared: sm.Shared) -> SSAValue:
        if self.has_issuer:
            return self._hand_over(source, order, shared, sm.PutOp)
        if (key := (source, order, shared)) not in self.buffers:
            builder = Builder.after_definition(source)
            self.buffers[key] = builder.add(sm.ToSharedOp(builder.view(source, order), shared)).result
        return self.buffers[key]

    def _scales(self, source: SSAValue, order: Order) -> SSAValue:
        dtype, rows = dtype_of(source), [shape_of(source)[axis] for axis in order]
        slot = sm.Shared(dtype, (1 if dtype is dtypes.f8e8m0 else 2, *rows), in_tensor_memory=True)
        return self._hand_over(source, order, slot, sm.PutScalesOp)

    def _hand_over(
        self, source: SSAValue, order: Order, slot: sm.Shared, put: type[sm.PutOp | sm.PutScalesOp]
    ) -> SSAValue:
        """From the consumers' registers to the issuer, once for all the MMAs that read it."""
        if (source, order, put) not in self.slots:
            channel, builder = self._channel(slot, defining_op(source)), Builder.after_definition(source)
            builder.add(sm.AcquireOp(channel))
            builder.add(put(channel, builder.view(source, order)))
            self.slots[source, order, put] = builder.add(sm.TakeOp(channel))
        return self.slots[source, order, put].result

    def _channel(self, shared: sm.Shared, origin: Operation) -> SSAValue:
        channel = self.top.add(sm.ChannelOp(shared, sm.IssuerSide.TAKES if self.has_issuer else None))
        channel.location = origin.location
        return channel.result

    def _read_operands_back(self) -> None:
        """Arithmetic on an MMA's operand takes it from the slot, as late as it can.

        A GEMM's main loop would have to wait for its MMAs to release that, so it fetches a second copy.
        """
        remove_dead_code(self.stage)
        for load, order, take in self.whole_operands:
            block, loops = take.parent, inner_loops_around(take)
            assert block is not None
            users = {block.find_ancestor_op_in_block(use.operation) for use in load.result.uses}
            first = next((op for op in block.ops if op in users), None)
            if first and not (loops and is_a_gemms(loops[0])):
                replace(load, [_read(Builder.before(first), take, order, len(shape_of(load.result)))])

    def _fetch_other_loads(self) -> None:
        """A loop of MMAs has no other warps to hide a load, as of weights to decode or of scales."""
        remove_dead_code(self.stage)
        for load in ops_in(self.stage, tile.LoadOp):
            loops = inner_loops_around(load) or (_loop_of_products_around(load) if self.has_own_rings else [])
            if not (loops and ops_in(loops[0], sm.WgmmaOp)):
                continue
            builder = Builder.before(load)
            if fetched := self._fetched(load):
                value = _read(builder, *fetched, len(shape_of(load.result)))
                builder.add(sm.ReleaseOp(fetched[0].channel))
                replace(load, [value])
            elif is_a_gemms(loops[0]) or ops_in(loops[0], tile.ScanOp):  # such as a chunk's decays
                self._fetch_whole_rows(load)
            else:
                self._fetch_around(load)

    def _fetch_around(self, load: tile.LoadOp) -> None:
        if (wider := with_aligned_ends(load, self.polynomials)) and (fetched := self._fetched(wider[0])):
            builder, (take, _), axis = Builder.before(load), fetched, contiguous_axis(load)
            assert axis is not None
            places = builder.iota(shape_of(load.result), axis)
            indices = [builder.constant(0), builder.map("add", places, wider[1])]
            value = builder.add(sm.FromSharedOp(take.result, load.result.type, indices)).result
            builder.add(sm.ReleaseOp(take.channel))
            replace(
                load,
                [builder.map("select", builder.map("lt", places, load.lengths[axis]), value, load.value)],
            )

    def _fetch_whole_rows(self, load: tile.LoadOp) -> None:
        if (wider := with_whole_rows(load, self.polynomials)) and (fetched := self._fetched(wider[0])):
            builder, (take, _) = Builder.before(load), fetched
            value = builder.add(sm.FromSharedOp(take.result, load.result.type, wider[1])).result
            builder.add(sm.ReleaseOp(take.channel))
            replace(load, [value])

    def _fetched(self, load: tile.LoadOp) -> tuple[sm.TakeOp, Order] | None:
        """Its slot, if TMA can fill one with just its elements."""
        if not (box := box_of(load, self.polynomials) or box_of(load, self.polynomials, rank=1)):
            return None
        order, shape = (-1, *box.tile_axes)[-2:], shape_of(load.result)
        shared = sm.Shared.swizzled(dtype_of(load.result), [shape[i] if i >= 0 else 1 for i in order])
        fits = shared.suits_tma and shared.bytes <= self._spare_bytes(2)
        suits = self._is_exact(load, box) and fits and self._can_bypass_registers(load, order)
        return (self._take(load, order, shared, box), order) if suits else None

    def _is_exact(self, load: tile.LoadOp, box: Box) -> bool:
        return all(ends_at_an_edge(load, axis, self.polynomials) for axis in box.tensor_axes)

    def _spare_bytes(self, slots: int) -> int:
        """Beside so many slots of each of the main loops' rings."""
        rings = [take.channel for take in self.slots.values() if inner_loops_around(take)]
        return spare_shared_bytes(self.stage, rings * (slots - 1))

    def _take(self, load: tile.LoadOp, order: Order, shared: sm.Shared, box: Box | None) -> sm.TakeOp:
        channel, builder = self._channel(shared, load), Builder.before(load)
        channel.name_hint = load.base.name_hint
        if box:
            corner = corner_of(builder, load, box, self.polynomials)
            builder.add(sm.FetchOp(channel, load.base, *corner))
        else:
            _copy(builder, channel, load, order)
        return builder.add(sm.TakeOp(channel))

    def _can_bypass_registers(self, load: tile.LoadOp, order: Order) -> bool:
        return self._can_be_copied(load) and contiguous_axis(load) in (order[-1], None)

    def _can_be_copied(self, load: tile.LoadOp) -> bool:
        unchanging = not is_tile(load.base) and load.base not in self.written
        return unchanging and tile.constant_of(load.value) == 0 and target_of(load).has_async_copy

    def _zero_tail(self, take: sm.TakeOp, length: SSAValue, axis: int) -> None:
        """Past a range that ends inside the tensor TMA fetches real data, which may even be NaN."""
        if (take, axis) not in self.zeroed:
            self.zeroed.add((take, axis))
            builder = Builder.after(take)
            is_short = builder.map("lt", length, sm.shared_of(take.result).shape[axis])
            builder.add(sm.ZeroTailOp(take.result, length, is_short, axis))


def _unviewed(value: SSAValue) -> tuple[SSAValue, Order]:
    if isinstance(view := value.owner, tile.ViewOp):
        return view.source, view.axes.data
    return value, tuple(range(len(shape_of(value))))


def _loop_of_products_around(load: tile.LoadOp) -> list[Operation]:
    """A persistent grid's, if its iterations are chains of products with no main loop to hide a load."""
    loop = load.parent_op()
    if not isinstance(loop, scf.ForOp):
        return []
    mmas = ops_in(loop, sm.WgmmaOp)
    return [loop] if len(mmas) > 1 and all(mma.parent_op() is loop for mma in mmas) else []


def _read(builder: Builder, take: sm.TakeOp, order: Order, rank: int) -> SSAValue:
    slot = sm.shared_of(take.result)
    value = builder.add(sm.FromSharedOp(take.result, value_type(slot.dtype, slot.shape))).result
    return builder.view(value, [order.index(i) if i in order else -1 for i in range(rank)])


def _copy(builder: Builder, channel: SSAValue, load: tile.LoadOp, order: Order) -> None:
    """The load, with its axes in the slot's order."""

    def transposed(value: SSAValue) -> SSAValue:
        return builder.view(value, order) if is_tile(value) else value

    indices = [
        tile.Index(transposed(start), step, order.index(axis) if axis >= 0 and axis in order else -1)
        for start, step, axis in load.indices
    ]
    lengths = [load.lengths[axis] if axis >= 0 else builder.constant(1) for axis in order]
    zeros = builder.constant(0, sm.shared_of(channel).dtype, sm.shared_of(channel).shape)
    builder.add(sm.AcquireOp(channel))
    builder.add(sm.CopyOp(channel, load.base, indices, zeros, load.mask and transposed(load.mask), lengths))


def _rounds(load: tile.LoadOp) -> bool:
    return dtype_of(load.result) is not dtype_of(load.base)


def _round_after(load: tile.LoadOp) -> None:
    builder, type = Builder.before(load), value_type(dtypes.f32, shape_of(load.result))
    fill = builder.cast(load.value, dtypes.f32)
    whole = builder.add(tile.LoadOp(load.base, load.indices, fill, type, load.mask, load.lengths))
    whole.inside = load.inside
    replace(load, [builder.cast(whole.result, dtypes.tf32)])


def _contiguous_in_registers(value: SSAValue) -> int | None:
    """The axis along which a thread will hold neighbours, judged by the load that the tile comes from."""
    while isinstance(value.owner, tile.MapOp):
        alike = [x for x in value.owner.of if is_tile(x) and shape_of(x) == shape_of(value)]
        if not alike:
            break
        value = alike[-1]
    return contiguous_axis(value.owner) if isinstance(value.owner, tile.LoadOp) else len(shape_of(value)) - 1


def _release_after_last_use(take: sm.TakeOp) -> None:
    assert take.parent is not None
    user = last_user_in(take.parent, take.result)
    finished = user.next_op if isinstance(user, sm.WgmmaOp) else user  # an MMA's `await` follows it
    assert finished is not None
    Builder.after(finished).add(sm.ReleaseOp(take.channel))
