"""Refuses to inline a producer where repeating it would cost more than its launch and its temp.

Work is counted in operations for each element. A size whose class is not known counts as small, so that
cheap work is inlined unless the repeats are known to be many.
"""

from __future__ import annotations

import math

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import Slice, ancestors
from tilec.cost import sketches, tunables
from tilec.dialects import tile
from tilec.dialects.types import Axis, dtype_of, extents_of, tensor_of
from tilec.passes.tile.expand_functions import expansion
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Nest, Refusal, name_of, number_of
from tilec.passes.tile.fuse_stages.siblings import operand_loads


def check_repeating_pays(
    recipe: Nest, reader: Nest, load: tile.LoadOp, is_copy: bool, ctx: FusionContext
) -> None:
    name, work = name_of(load.base), _work(recipe)
    if load not in operand_loads(reader):
        if work > tunables.CHEAP_WORK and _repeats(reader, load, 1, ctx)[1] > 1:
            raise Refusal(f"each element of {name} would be computed many times, and it is not cheap")
        return
    least = _repeats(reader, load, tunables.GEMM_TILE, ctx)[0]
    is_aligned = all(ctx.is_mappable(op.base) for op in _full_loads(recipe))
    if is_copy:
        if least > tunables.MOST_SLOW_READS and not _is_read_as_fast(recipe, reader, load, is_aligned):
            raise Refusal(f"the copy gives {name} a layout that the tensor cores read faster")
    elif work > tunables.CHEAP_WORK:
        raise Refusal(f"computing {name} between the product's steps would keep the tensor cores waiting")
    elif not _is_worth_repeating(recipe, reader, load, least, is_aligned, ctx):
        raise Refusal(f"the product would compute each element of {name} {least} times or more")


def _is_read_as_fast(copy: Nest, reader: Nest, load: tile.LoadOp, is_aligned: bool) -> bool:
    """Tensor cores take 16-bit operands in either order, and others with the summed axis last."""
    if all(dtype_of(dot.a) in (dtypes.f32, dtypes.f64) for dot in reader.products):
        return True  # they are not used
    stored, source = (copy.cuts(op) or [] for op in (copy.writes[0], copy.loads[0]))
    axis = load.axes.data[stored.index(source[-1])]
    is_summed = axis >= 0 and any(
        extents_of(load.result)[axis] == extents_of(x.a)[-1] for x in reader.products
    )
    return is_aligned and (dtype_of(load.base).bits == 16 or is_summed)


def _is_worth_repeating(
    recipe: Nest, reader: Nest, load: tile.LoadOp, repeats: int, is_aligned: bool, ctx: FusionContext
) -> bool:
    """Against the launch that would read the sources and store the operand."""
    work, full = _work(recipe), _full_loads(recipe)
    if not (is_aligned and ctx.target.has_tma):
        work *= tunables.UNFETCHED_WORK
    elif any(dot.a is load.result and dtype_of(dot.a).bits == 16 for dot in reader.products):
        work = max(work - tunables.HIDDEN_WORK, 1)
    elements = math.prod(max(ctx.bound(size).low, 1) for size in tensor_of(load.base).shape)
    size = sum(dtype_of(op.base).bytes for op in (load, *full))
    lost = sketches.of_instructions(ctx.target, (repeats - 1) * elements * work)
    return ctx.pays(lost, sketches.of_a_sweep(ctx.target, elements, size))


def _repeats(reader: Nest, load: tile.LoadOp, free_size: int, ctx: FusionContext) -> tuple[int, int]:
    """At least and at most how often each element is loaded."""
    sources = Slice([load]).values
    loops = [reader.cut_of(op) for op in ancestors(load) if isinstance(op, tile.GridOp | scf.ForOp)]
    trips = [
        (ctx.bound(cut.span), (cut.extent.size or free_size) if isinstance(cut.extent, Axis) else 1)
        for cut in loops
        if number_of(cut) not in sources
    ]
    least, most = (math.prod(-(-span[end] // size) for span, size in trips) for end in (0, 1))
    return least, most


def _rank(value: SSAValue) -> int:
    return sum(extent != 1 for extent in extents_of(value))


def _full_loads(recipe: Nest) -> list[tile.LoadOp]:
    return [op for op in recipe.loads if _rank(op.result) == _rank(recipe.writes[0].value)]


def _work(recipe: Nest) -> int:
    """What is computed on a row or a column alone counts for nothing."""
    full = _rank(recipe.writes[0].value)
    maps = [op for op in recipe.ops if isinstance(op, tile.MapOp) and _rank(op.result) == full]
    bodies = ((op, expansion(op)) for op in maps)
    steps = (step for op, body in bodies for step in (body.ops if body else [op]))
    kinds = [op.kind.data for op in steps if isinstance(op, tile.MapOp)]
    loading = tunables.LOAD_WORK * len(_full_loads(recipe))
    return sum(tunables.SLOW_OPERATIONS.get(kind, 1) for kind in kinds) + loading
