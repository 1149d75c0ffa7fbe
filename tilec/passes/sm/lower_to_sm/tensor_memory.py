"""The part of `lower-to-sm` that keeps accumulators in tensor memory, for Blackwell's `tcgen05`.

    %c = tile.dot %a, %b addend(%x)      ─►     sm.acquire %sums
                                                sm.tensor_mma %sums, %a, %b, %false
                                                sm.publish %sums
                                                %c = %x + sm.read_sums (sm.take %sums)
                                                sm.release %sums

Where a loop does nothing else with the sum, only the product stays inside it.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import GRID_LOOP, terminator_of
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, shape_of
from tilec.passes.rewriting import add_if, replace


class AccumulatorRings:
    """One stage's rings of sums. Products of one shape share a ring, unless their lives overlap."""

    def __init__(self, stage: tile.StageOp, top: Builder) -> None:
        self.stage, self.top = stage, top
        self.lives: dict[SSAValue, list[Operation]] = {}

    def lower(
        self,
        dot: tile.DotOp,
        a: SSAValue,
        b: SSAValue,
        contracted: tuple[int, int],
        scales: Sequence[SSAValue],
    ) -> None:
        loop, inside = _main_loop_of(dot), Builder.before(dot)
        before, after = (Builder.before(loop), Builder.after(loop)) if loop else (inside, inside)
        adds = (
            inside.map("gt", loop.body.block.args[0], loop.lb) if loop else inside.constant(0, dtypes.bool_)
        )
        ring = self._ring_for(dot, loop or dot)
        before.add(sm.AcquireOp(ring))
        product = inside.add(sm.TensorMmaOp(ring, a, b, adds, contracted, scales))
        after.add(sm.PublishOp(ring))
        slot = after.add(sm.TakeOp(ring)).result
        total = _read_after_loop(after, slot, dot, loop) if loop else _read(after, slot, dot.addend)
        after.add(sm.ReleaseOp(ring))
        self.lives[ring].append(loop or product)
        replace(dot, [total])

    def _ring_for(self, dot: tile.DotOp, life: Operation) -> SSAValue:
        slot = sm.Shared(dtype_of(dot.result), shape_of(dot.result), in_tensor_memory=True)
        for ring, lives in self.lives.items():
            if sm.shared_of(ring) == slot and not any(
                x.is_ancestor(life) or life.is_ancestor(x) for x in lives
            ):
                return ring
        if not self.lives:
            claim, end = self.top.add(sm.TensorMemoryOp()).result, self.top.inside(self.stage.body.block)
            end.add(sm.FinishProductsOp(claim))
            end.add(sm.FreeTensorMemoryOp(claim))
        channel = self.top.add(sm.ChannelOp(slot, issuer=sm.IssuerSide.FILLS))
        channel.location, channel.result.name_hint = dot.location, "sums"
        self.lives[channel.result] = []
        return channel.result


def _main_loop_of(dot: tile.DotOp) -> scf.ForOp | None:
    loop, use = dot.parent_op(), dot.result.get_unique_use()
    if not isinstance(loop, scf.ForOp) or GRID_LOOP in loop.attributes or use is None or dot.addend is None:
        return None
    body = loop.body.block
    is_carried = use.operation is terminator_of(body) and dot.addend is body.args[1 + use.index]
    return loop if is_carried and dot.addend.has_one_use() else None


def _read(builder: Builder, slot: SSAValue, addend: SSAValue | None) -> SSAValue:
    sums = builder.add(sm.ReadSumsOp(slot)).result
    return sums if addend is None or tile.constant_of(addend) == 0 else builder.map("add", addend, sums)


def _read_after_loop(builder: Builder, slot: SSAValue, dot: tile.DotOp, loop: scf.ForOp) -> SSAValue:
    """Gives what the loop now carries unchanged. One that never ran has written nothing."""
    assert dot.addend is not None
    number = loop.body.block.args.index(dot.addend) - 1
    initial = loop.iter_args[number]
    branch, ran, never = add_if(builder, builder.map("lt", loop.lb, loop.ub), [initial])
    ran.add(scf.YieldOp(_read(ran, slot, initial)))
    never.add(scf.YieldOp(initial))
    loop.res[number].replace_all_uses_with(branch.results[0])
    return dot.addend
