"""Decides which reshapes, repeats and repackings need no exchange between threads.

    %y = tile.load %x starts(…, iota // 16) {regroups = "repeat"}   ─►   %y = tile.repeat %x axis=1 times=16

Such an operation only regroups the digits of a layout, if the extents that it changes are powers of two and
have no padding. Any other stays a gather through shared memory, or becomes one.
"""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import Extent, extents_of
from tilec.passes.rewriting import ops_in, remove_dead_code, replace
from tilec.passes.tile.regroup_in_registers.gathers import repack_by_gathers


class RegroupInRegisters(ModulePass):
    name = "regroup-in-registers"
    needs = Form.EXPANDED
    leaves = Form.REGROUPED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for repack in ops_in(stage, tile.RepackOp):
                if not _padded_extents_match(stage, repack):
                    replace(repack, [repack_by_gathers(repack)])
            gathers = [load for load in ops_in(stage, tile.LoadOp) if tile.REGROUPS in load.attributes]
            for gather in gathers:
                changed = _changed(extents_of(gather.base), extents_of(gather.result))
                if _are_whole_digits(stage, changed) and (regrouping := _regrouping_for(gather)):
                    replace(gather, Builder.before(gather).add(regrouping).results)
            if gathers:
                remove_dead_code(stage)


def _padded_extents_match(stage: tile.StageOp, repack: tile.RepackOp) -> bool:
    """Padding does no harm here, if it is repacked with the rest."""
    packed, pieces = (stage.padded_extent(extents_of(x)[-1]) for x in (repack.packed, repack.pieces))
    return packed.bit_count() == 1 and pieces == repack.ratio * packed


def _are_whole_digits(stage: tile.StageOp, extents: Iterable[Extent]) -> bool:
    return all(isinstance(e, int) and e.bit_count() == 1 and stage.padded_extent(e) == e for e in extents)


def _changed(old: tuple[Extent, ...], new: tuple[Extent, ...]) -> tuple[Extent, ...]:
    """Both sides' extents, but for those that they start or end with alike."""
    if old and new and old[0] == new[0]:
        return _changed(old[1:], new[1:])
    return _changed(old[:-1], new[:-1]) if old and new and old[-1] == new[-1] else old + new


def _regrouping_for(gather: tile.LoadOp) -> tile.Regrouping | None:
    """None where an earlier pass has cut the gather into parts, which the hint no longer describes."""
    old, new = extents_of(gather.base), extents_of(gather.result)
    if gather.attributes[tile.REGROUPS] == StringAttr("reshape"):
        return tile.ReshapeOp(gather.base, new) if tile.can_reshape(old, new) else None
    axis = gather.axes.data.index(-1)
    before, after = old[axis], new[axis]
    if isinstance(before, int) and isinstance(after, int) and _changed(old, new) == (before, after):
        return tile.RepeatOp(gather.base, axis, after // before)
    return None
