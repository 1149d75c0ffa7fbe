"""Chooses the hardware for each product, and for the loads and stores around it.

    %a = tile.load %x …                     sm.fetch %channel, %x …
    %c = tile.dot %a, %b           ─►       %a = sm.take %channel
                                            %p = sm.mma %a, %b
                                            %c = sm.await values(%p) pending=0
                                            sm.release %channel

An operand that TMA cannot fetch is loaded or computed in registers and written to shared memory, so it
feeds the same MMA. Every channel has one slot and every wait is immediate: the stage is right as it
stands, and `pipeline-loops` only makes it faster.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.accesses import VECTOR_BYTES, Box, box_of, contiguous_axis, ends_at_an_edge
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import inner_loops_around, last_user_in, written_tensors
from tilec.analysis.polynomials import Polynomials
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, is_tile, shape_of, tensor_of
from tilec.passes.rewriting import (
    add_if,
    erase,
    kernels_in,
    move,
    ops_in,
    remove_dead_code,
    replace,
    target_of,
)
from tilec.passes.tile.stage_model import stays_in_registers

_COORDINATE_LIMIT = 1 << 30  # beyond every tensor that TMA serves, and within its 32 bits


@dataclass(frozen=True)
class LowerToSm(ModulePass):
    name = "lower-to-sm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            polynomials = Polynomials(kernel, Bounds(kernel))
            for stage in tile.stages_in(kernel):
                _Lowering(stage, polynomials).run()
            remove_dead_code(kernel)


class _Lowering:
    def __init__(self, stage: tile.StageOp, polynomials: Polynomials) -> None:
        self.stage, self.polynomials, self.bounds = stage, polynomials, polynomials.bounds
        self.has_tma, self.written = target_of(stage).has_tma, written_tensors(stage)
        self.top = Builder(stage.body.block, stage.body.block.first_op, stage.location)
        self.slots: dict[tile.LoadOp, sm.TakeOp] = {}
        self.zeroed: set[tuple[tile.LoadOp, int]] = set()
        self.staging: SSAValue | None = None

    def run(self) -> None:
        for dot in ops_in(self.stage, tile.DotOp):
            if dot.unit == StringAttr("wgmma"):
                self._lower_to_mma(dot)
            else:
                _lower_to_fma(dot)
        for take in self.slots.values():
            _release_after_last_use(take)
        if self.slots:
            self.top.add(sm.OpenChannelsOp())
        accumulators = {shape_of(mma.result) for mma in ops_in(self.stage, sm.MmaOp)}
        accessed = [access.base for access in ops_in(self.stage, tile.Access)]
        for store in ops_in(self.stage, tile.StoreOp):
            # TMA's writes are ordered with nothing, so this must be the iteration's one access.
            alone = accessed.count(store.base) == 1 and not inner_loops_around(store)
            if alone and self.has_tma and shape_of(store.value) in accumulators:
                self._store_through_tma(store)

    def _lower_to_mma(self, dot: tile.DotOp) -> None:
        a, a_contracted = (dot.a, 1) if stays_in_registers(dot.a) else self._shared_operand(dot.a, 1)
        b, b_contracted = self._shared_operand(dot.b, 0)
        builder = Builder.before(dot)
        mma = builder.add(sm.MmaOp(a, b, dot.addend, (a_contracted, b_contracted), dot.result.type))
        replace(dot, builder.add(sm.AwaitOp([mma.result])).outputs)

    def _shared_operand(self, value: SSAValue, contracted: int) -> tuple[SSAValue, int]:
        """The operand in shared memory, and which axis there is the contracted one."""
        source, axes = value, (0, 1)
        if isinstance(view := value.owner, tile.ViewOp):
            source, axes = view.source, view.axes.data
        transposable = dtype_of(value).bits == 16  # other types must be contiguous along the sum
        if isinstance(load := source.owner, tile.LoadOp) and (box := self._fetchable_box(load, axes)):
            side = box.tile_axes.index(axes[contracted])
            if side == 1 or transposable:
                return self._fetch(load, box, side), side
        by_columns = _contiguous_in_registers(source) == axes[0] if transposable else contracted == 0
        builder = Builder.after_definition(value)
        value = builder.view(value, (1, 0) if by_columns else (0, 1))
        shared = builder.add(sm.ToSharedOp(value, sm.Shared.swizzled(dtype_of(value), shape_of(value))))
        return shared.result, 1 - contracted if by_columns else contracted

    def _fetchable_box(self, load: tile.LoadOp, axes: tuple[int, ...]) -> Box | None:
        fill = tile.constant_of(load.value)
        if not self.has_tma or load.base in self.written or fill != 0:
            return None
        box = box_of(load, self.polynomials)
        return box if box and set(box.tile_axes) == set(axes) else None

    def _fetch(self, load: tile.LoadOp, box: Box, contracted: int) -> SSAValue:
        shape = [shape_of(load.result)[axis] for axis in box.tile_axes]
        if load not in self.slots:
            channel = self.top.add(sm.ChannelOp(sm.Shared.swizzled(dtype_of(load.result), shape)))
            channel.location, channel.result.name_hint = load.location, load.base.name_hint
            builder = Builder.before(load)
            builder.add(
                sm.FetchOp(channel.result, load.base, self._coordinates(builder, load), box.tensor_axes)
            )
            self.slots[load] = builder.add(sm.TakeOp(channel.result))
        take = self.slots[load]
        # Past a range that ends inside the tensor TMA fetches real data, which may even be NaN.
        exact = ends_at_an_edge(load, box.tensor_axes[contracted], self.polynomials)
        if not exact and (load, contracted) not in self.zeroed:
            self.zeroed.add((load, contracted))
            builder, length = Builder.after(take), load.lengths[box.tile_axes[contracted]]
            builder.add(
                sm.ZeroTailOp(take.result, length, builder.map("lt", length, shape[contracted]), contracted)
            )
        return take.result

    def _coordinates(self, builder: Builder, access: tile.Access) -> list[SSAValue]:
        clamped = [
            start
            if self.bounds(start).within(-_COORDINATE_LIMIT, _COORDINATE_LIMIT)
            else builder.map("max", builder.map("min", start, _COORDINATE_LIMIT), -_COORDINATE_LIMIT)
            for start in access.starts
        ]
        return [builder.cast(start, dtypes.i32) for start in clamped]

    def _store_through_tma(self, store: tile.StoreOp) -> None:
        box, tensor, shape = box_of(store, self.polynomials), tensor_of(store.base), shape_of(store.value)
        if box is None or box.tile_axes != (0, 1) or tensor.dtype.bits != 16:
            return
        # A TMA store writes on to the end of a row's last 16 bytes.
        if not self.polynomials.bound(tensor.shape[box.tensor_axes[1]]).divisible_by(VECTOR_BYTES // 2):
            return
        builder = Builder.before(store)
        conditions = [builder.map("ge", start, 0) for start in store.starts if self.bounds(start).low < 0]
        for axis, tensor_axis in enumerate(box.tensor_axes):
            if not ends_at_an_edge(store, tensor_axis, self.polynomials):
                conditions.append(builder.map("ge", store.lengths[axis], shape[axis]))
        if self.staging is None:
            buffers = sm.Shared(dtypes.u8, (self.stage.warp_count, 2, 16, 128), swizzle=128)
            self.staging = self.top.add(sm.StagingOp(buffers)).result
            self.top.inside(self.stage.body.block).add(sm.DrainStoresOp(self.staging))
        fast = sm.StoreAsyncOp(
            store.value, self.staging, store.base, self._coordinates(builder, store), box.tensor_axes
        )
        if not conditions:
            builder.add(fast)
            erase(store)
            return
        while len(conditions) > 1:
            conditions.append(builder.map("and", conditions.pop(), conditions.pop()))
        _, whole, partial = add_if(builder, conditions[0])
        whole.add(fast)
        move(store, partial)
        whole.add(scf.YieldOp())
        partial.add(scf.YieldOp())


def _contiguous_in_registers(value: SSAValue) -> int | None:
    """The axis along which a thread will hold neighbours, judged by the load that the tile comes from."""
    while isinstance(value.owner, tile.MapOp):
        alike = [x for x in value.owner.of if is_tile(x) and shape_of(x) == shape_of(value)]
        if not alike:
            break
        value = alike[-1]
    return contiguous_axis(value.owner) if isinstance(value.owner, tile.LoadOp) else len(shape_of(value)) - 1


def _lower_to_fma(dot: tile.DotOp) -> None:
    builder = Builder.before(dot)
    a, b = (
        builder.add(sm.ToSharedOp(wide, sm.Shared(dtype_of(wide), shape_of(wide)))).result
        for wide in [builder.cast(operand, dtype_of(dot.result)) for operand in (dot.a, dot.b)]
    )
    replace(dot, builder.add(sm.FmaDotOp(a, b, dot.addend, dot.result.type)).results)


def _release_after_last_use(take: sm.TakeOp) -> None:
    assert take.parent is not None
    user = last_user_in(take.parent, take.result)
    finished = user.next_op if isinstance(user, sm.MmaOp) else user  # an MMA's `await` follows it
    assert finished is not None
    Builder.after(finished).add(sm.ReleaseOp(take.channel))
