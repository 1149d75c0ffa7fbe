"""Refuses to inline a producer where repeating it would cost more than its launch and its temp.

Work is counted in operations for each element. A size whose class is not known counts as small, so that
cheap work is inlined unless the repeats are known to be many.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.accesses import VECTOR_BYTES
from tilec.analysis.dataflow import Slice, without_views
from tilec.analysis.polynomials import is_of_arguments
from tilec.cost import sketches, tunables
from tilec.cost.stage_model import MMA_COLUMNS, can_be_transposed
from tilec.dialects import tile
from tilec.dialects.traits import AlongAnAxis, MatrixProduct
from tilec.dialects.types import Axis, dtype_of, extents_of, tensor_of
from tilec.passes.tile.expand_functions import expansion
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Nest, Refusal, extent_along, is_free, name_of, number_of
from tilec.passes.tile.fuse_stages.siblings import most_rows, operand_loads


def is_elementwise(recipe: Nest) -> bool:
    ops = [op for op in recipe.ops if recipe.block.is_ancestor(op)]
    combines = any(op.has_trait(AlongAnAxis) or op.has_trait(MatrixProduct) for op in ops)
    return not (combines or any(op.regions or isinstance(op, tile.AtomicOp) for op in ops))


def check_repeating_pays(
    recipe: Nest, reader: Nest, load: tile.LoadOp, is_copy: bool, ctx: FusionContext
) -> None:
    name, work = name_of(load.base), _work(recipe)
    is_between = work > tunables.HIDDEN_WORK and _is_in_a_chain(load, reader)
    if is_between and _repeats(reader, load, tunables.GEMM_TILE, ctx)[0] > 1:
        raise Refusal(f"computing {name} between the product's steps would keep the tensor cores waiting")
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


def _is_in_a_chain(load: tile.LoadOp, reader: Nest) -> bool:
    """Whether it is a vector in a loop where one product feeds another, and arithmetic is what holds them up.

    Every thread that has a part of an accumulator's column would work out that column's element.
    """
    dots = {dot for dot in reader.products if dot.parent is load.parent is not reader.block}
    return _rank(load.result) == 1 and any(len(dots & Slice([dot]).ops) > 1 for dot in dots)


def check_reducing_again_pays(recipe: Nest, reader: Nest, load: tile.LoadOp, ctx: FusionContext) -> None:
    name, (rows, depth) = name_of(load.base), extents_of(load.result)
    if max(ctx.bound(reader.span_of(rows)).high, ctx.longest(rows)) > 1:
        raise Refusal(f"its iterations would each repeat the reduction that makes {name}, for several rows")
    if ctx.bound(reader.span_of(depth)).high > tunables.LONGEST_FOLDED_ROW:
        raise Refusal(f"its iterations would each repeat the reduction that makes {name}, over a long row")
    columns = math.prod(ctx.bound(cut.span).low for cut in reader.axes)
    if columns > tunables.MOST_FOLDED_COLUMNS * ctx.target.multiprocessors:
        raise Refusal(f"its iterations would each repeat the reduction that makes {name}, in several waves")
    rights = (without_views(dot.b).owner for dot in reader.products)
    is_fetched = all(isinstance(x, tile.LoadOp) and ctx.is_mappable(x.base) for x in (*rights, *recipe.loads))
    can_swap = ctx.target.has_wgmma and all(map(can_be_transposed, (*reader.ops, *recipe.ops)))
    if (
        not (can_swap and is_fetched and dtype_of(load.base).bits == 16)
        or _work(recipe) > tunables.CHEAP_WORK
    ):
        raise Refusal(f"computing {name} between the product's steps would keep the tensor cores waiting")


def check_slices_pay(recipe: Nest, producer: Nest, readers: Sequence[Nest], ctx: FusionContext) -> None:
    """Of a recipe that is computed at each of the readers' loads."""
    tensor = recipe.writes[0].base
    name, loads = name_of(tensor), [(x, op) for x in readers for op in x.loads if op.base is tensor]
    read = sum((_distinct_elements(*each) for each in loads), Size.of(0))
    if not is_of_arguments(read) or _exceeds(read, math.prod(tensor_of(tensor).shape, start=Size.of(1)), ctx):
        raise Refusal(f"it may read another iteration's tile of {name}")
    for reader, load in loads:
        if is_elementwise(recipe):
            check_repeating_pays(recipe, reader, load, False, ctx)
        elif len(producer.writes) > 1 or reader.products or _repeats(reader, load, 1, ctx)[1] > 1:
            raise Refusal(f"its iterations would repeat the reduction or the product that makes {name}")
        elif recipe.products:
            _check_suits_a_product(recipe, reader, load, ctx)
        elif load.parent is not reader.block:
            raise Refusal(f"it reads {name} in a loop, which takes the tiles of several iterations")


def _distinct_elements(reader: Nest, load: tile.LoadOp) -> Size:
    """That it loads over the whole grid, if its indices never come back to one."""
    sources = Slice([])
    sources.extend(values=load.starts)
    loops = [cut for cut in reader.loops_around(load) if number_of(cut) in sources.values]
    lengths = [Size.of(extent) for extent in extents_of(load.result) if not isinstance(extent, Axis)]
    return math.prod((*lengths, *(cut.span for cut in loops)), start=Size.of(1))


def _exceeds(first: Size, second: Size, ctx: FusionContext) -> bool:
    """At large sizes. One that only the first mentions may be tied to others, so counts as small."""
    values = {name: ctx.bound(Size.of(name)).low for name in first.symbols}
    values |= {name: min(ctx.bound(Size.of(name)).high, tunables.TYPICAL_SPAN) for name in second.symbols}
    return first.evaluate(values) > second.evaluate(values)


def _check_suits_a_product(recipe: Nest, reader: Nest, load: tile.LoadOp, ctx: FusionContext) -> None:
    """The load's tile becomes an accumulator, in the reader's grid."""
    (store,), name = recipe.writes, name_of(load.base)
    count = len(recipe.products) * sum(op.base is load.base for op in reader.loads)
    if load.parent is not reader.block:
        raise Refusal(f"it reads {name} in a loop, which takes the tiles of several iterations")
    if count > tunables.MOST_ACCUMULATORS:
        raise Refusal(f"{count} accumulators at once would make each too narrow for the tensor cores")
    if reader.stage.hints and reader.stage.hints != recipe.stage.hints:
        raise Refusal("their hints differ")
    if any(not {*shape} <= {1, *extents_of(load.result)} for shape in reader.shapes):
        raise Refusal("tiles with other axes than the product's would crowd out its accumulator")
    is_large = most_rows(recipe, ctx) > tunables.MOST_ROWS_OF_A_NARROW_SLICE
    sides = {extent for dot in recipe.products for extent in extents_of(dot.result)[-2:]}
    for cut, index in zip(recipe.cuts(store) or (), load.indices):
        extent, whole = extent_along(load, index), ctx.bound(cut.span).high
        length = ctx.bound(reader.span_of(extent)).high if is_free(extent) else ctx.longest(extent)
        is_wide = not is_free(extent) and length * count > MMA_COLUMNS
        least = tunables.GEMM_TILE if is_large else tunables.LEAST_SLICE
        is_narrow = extent == 1 or (
            length < min(whole, least) and not (is_free(extent) and length >= whole // count)
        )
        if cut.extent in sides and (is_wide or is_narrow or (length < whole <= tunables.LEAST_SLICE)):
            raise Refusal(f"the other stage needs tiles of {length}, which do not suit the tensor cores")
        for operand in operand_loads(recipe):
            is_along_rows = extent_along(operand, operand.indices[-1]) == cut.extent
            if is_along_rows and _alignment(reader, index, ctx) * dtype_of(operand.base).bytes % VECTOR_BYTES:
                raise Refusal(f"the slices of {name} would leave the product's operands unaligned")


def _alignment(nest: Nest, index: tile.Index, ctx: FusionContext) -> int:
    """Of where its tiles start, in elements, if the ranges start well."""
    start = nest.polynomials(index.start)
    for own in nest.ranges:
        start = start.substitute(
            dict.fromkeys(nest.polynomials(own.start).symbols, nest.polynomials(own.low))
        )
    others = start.symbols - ctx.symbols.keys()
    return math.gcd(*(ctx.divisor(start.substitute(dict.fromkeys(others, x))) for x in (0, 1)))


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
    trips = [
        (ctx.bound(cut.span), (cut.extent.size or free_size) if isinstance(cut.extent, Axis) else 1)
        for cut in reader.loops_around(load)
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
