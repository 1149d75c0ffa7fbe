"""A launch's tiles, GEMMs and split-K, read from what `choose-config` and the passes before it wrote."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, cast

from xdsl.dialects import func
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bounds
from tilec.cost.stage_model import StageModel, sides_of
from tilec.dialects import tile
from tilec.dialects.decisions import SplitAttr
from tilec.dialects.kinds import Unsplit
from tilec.dialects.queries import ops_in, target_of
from tilec.dialects.syntax import place_of
from tilec.dialects.types import dtype_of, extents_of
from tilec.errors import Place
from tilec.explaining.facts import Product, Split, Tile
from tilec.explaining.history import History, name_of
from tilec.explaining.listings import Line
from tilec.hardware.targets import MmaUnit

_MMA_OPCODE = re.compile(r"\s*(?:@\S+ )?((?:\w+\.)?mma(?:_async)?\.\S+)")
_WHY_WHOLE = {
    Unsplit.CARRIED: "each step needs what the step before it left",
    Unsplit.NUMBERED: "it runs backwards, or uses the numbers of ranges that have no `size=`",
    Unsplit.EFFECTS: "it reads what its stage has written",
    Unsplit.TILING: "its totals depend on where the grid's tiles end; give those a `size=`",
    Unsplit.ORDERED: "a tensor that the stage writes may be touched by more than one step",
    Unsplit.PRODUCTS: "the stage has a product, and also a second loop or an earlier write",
    Unsplit.RANGE: "it is over a `range`, and only `tiles` are shared out",
}


def tiles_of(
    stage: tile.StageOp, history: History, sources: Mapping[str, str], sizes: Mapping[str, int]
) -> Iterator[Tile]:
    chosen = history.earlier(stage, history.after("choose-config"))
    assert chosen.sizes is not None
    # A sweep is named by where it ended when it was made: a split sum ends with its share.
    ends, written = (_range_ends(x("stream-long-axes").kernel) for x in (history.after, history.before))
    for op in ops_in(chosen, tile.RangeOp):
        axis, place = op.axis.data, place_of(op)
        size = axis.size or chosen.sizes.data[axis]
        sweep = re.sub(r"(_\d+)+$", "", axis.name)  # a split numbers the axes of its later stages
        if sweep in ends and sweep not in written:
            name = name_of(ends[sweep]) or tile.constant_of(ends[sweep]) or sweep
            yield Tile(str(name), size, chosen.padded_extent(axis), "streamed", place)
        else:
            name = _variable_at(place, sources) or axis.name
            yield Tile(name, size, chosen.padded_extent(axis), "stated" if axis.size else "chosen", place)
    whole: dict[Size, Place | None] = {}
    for op in chosen.walk():
        for extent in (e for result in op.results for e in extents_of(result) if isinstance(e, Size)):
            whole.setdefault(extent, place_of(op))
    for extent, place in whole.items():
        yield Tile(str(extent), max(extent.evaluate(sizes), 0), chosen.padded_extent(extent), "whole", place)


def _range_ends(kernel: func.FuncOp) -> dict[str, SSAValue]:
    return {op.axis.data.name: op.high for op in ops_in(kernel, tile.RangeOp)}


def _variable_at(place: Place | None, sources: Mapping[str, str]) -> str | None:
    """The `m` before `in tiles(M)`. The IR's own name for it is ASCII, and numbered to be unique."""
    lines = sources.get(place.file, "").split("\n") if place else []
    if place is None or place.line > len(lines):
        return None
    found = re.search(r"(\w+)\s+in\s+$", lines[place.line - 1][: place.column - 1])
    return found[1] if found else None


def products_of(stage: tile.StageOp, history: History, ptx: Sequence[Line]) -> Iterator[Product]:
    """`ptx` is the stage's entry."""
    chosen = history.earlier(stage, history.after("choose-config"))
    for dot in ops_in(chosen, tile.DotOp):
        assert dot.unit is not None
        shape = tuple(chosen.padded_extent(extent) for extent in (*extents_of(dot.a), extents_of(dot.b)[-1]))
        if dot.runs_on is MmaUnit.FMA:
            instruction, reason = f"multiply-adds of {dtype_of(dot.result)}", _why_fma(dot, chosen)
        else:
            instruction, reason = _instruction(dot, chosen, ptx), None
        dtype = "pairs of f4e2m1" if dot.holds_pairs else dtype_of(dot.a).name
        yield Product(
            place_of(dot), dtype, shape, dot.unit.data, instruction, reason, dot.swapped is not None
        )


def _instruction(dot: tile.DotOp, stage: tile.StageOp, ptx: Sequence[Line]) -> str:
    """PTX tells only the line. Products that share one are told apart by their order, where that can be."""
    line = _line_of(place_of(dot))
    found = (_MMA_OPCODE.match(text) for text, place in ptx if _line_of(place) == line)
    opcodes = list(dict.fromkeys(opcode[1].replace(".sync.aligned", "") for opcode in found if opcode))
    dots = [x for x in ops_in(stage, tile.DotOp) if _line_of(place_of(x)) == line and x.unit == dot.unit]
    if len(opcodes) == len(dots):
        return opcodes[dots.index(dot)]
    return " or ".join(opcodes) or "none: its result is not used"


def _line_of(place: Place | None) -> tuple[str, int] | None:
    return place and (place.file, place.line)


def _why_fma(dot: tile.DotOp, stage: tile.StageOp) -> str:
    dtype = dtype_of(dot.a)
    if dot in StageModel(stage, Bounds(tile.kernel_of(stage))).mmas:
        return "padded to the tensor cores' shapes, the tiles would not fit the chip"
    if 1 in sides_of(dot):
        return "one of its sides is 1"
    hint = ", unless it pays to split it; `.to(tf32)` allows the rounding that they need"
    hint *= dtype.name == "f32" and dtypes.tf32 in target_of(stage).mma_types
    return f"the tensor cores of {target_of(stage).name} are not used for {dtype}{hint}"


def split_of(stage: tile.StageOp) -> Split | None:
    if stage.split_k:
        return Split(stage.split_k.data, "bundles" if stage.bundle else "cluster")
    if stage.stream_k:
        return Split(0, "stream")
    if not isinstance(found := stage.attributes.get("split"), SplitAttr):
        return None
    does = cast(Literal["parts", "total", "spread", "whole"], found.data.does)
    return Split(found.data.shares, does, _WHY_WHOLE.get(found.data.why))
