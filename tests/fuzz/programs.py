"""Whole programs."""

import contextlib
import dataclasses
import functools

from tests.fuzz import accesses, grids, products
from tests.fuzz.expressions import any_value, new_load
from tests.fuzz.statements import interlude, statements, store_unused
from tests.fuzz.writer import Writer
from tilec import dtypes


def generate(dice, first=None, operand_type=None):
    w = Writer(dice)
    w.operand_type = operand_type
    free_form = {_general_stage: 8, _stage_of_products: 3, _stage_with_a_long_axis: 2}
    first = first or dice.weighted({**free_form, products.matmul: 6, products.chain: 3})
    w.tidy = dice.chance(15 if first is _general_stage else 55)
    later = dice.weighted({0: 14, 1: 5, 2: 1})

    def epilogue(count, for_later):
        statements(w, count, depth=0 if is_free_form else 1)
        if not w.unused:
            w.unused.append(any_value(w))
        store_unused(w, for_later=for_later)

    is_free_form = first in free_form
    count = dice.between(2, 7) if is_free_form else dice.pick([0, 0, 1, 1, 2, 3])
    body = functools.partial(epilogue, count, for_later=later > 0)
    if is_free_form:
        first(w, body)
    else:
        first(w, body, lambda: interlude(w))
    for left in reversed(range(later)):
        with _on_the_host(w):
            _following_stage(w, lambda left=left: epilogue(dice.between(0, 3), for_later=left > 0))
    return w.finish()


def forced(dice):
    """A program around a GEMM, or a chain of two, with random configurations."""
    return dataclasses.replace(
        generate(dice, dice.weighted({products.matmul: 3, products.chain: 1})), is_forced=True
    )


def _on_the_host(w):
    """Perhaps a loop or a branch around a stage. The stage does run, since a later one may read its temps."""
    if not w.dice.chance(20):
        return contextlib.nullcontext()
    count = w.scalar(dtypes.i32, w.dice.pick([1, 2])).text
    return w.block(w.dice.pick([f"if {count} > 0", f"for {w.name('i')} in range({count})"]))


def _range_over(w, dimension):
    sizes = [None] * 6 + [16, 32, 7, 64, 80, 96, 192] + [1, 3] * (dimension.length < 20)
    return dimension, w.dice.pick(sizes)


def _general_stage(w, body):
    dice, count = w.dice, w.dice.weighted({1: 5, 2: 4, 0: 1})
    axes = [grids.counter(w)] if dice.chance(20) else []
    for _ in range(count):
        dimension, size = _range_over(
            w, w.size(grids.any_length(w, 300 if count == 1 and dice.chance(30) else 48))
        )
        is_ragged = dice.chance(12) and len(axes) < 2
        axes += grids.ragged(w, dimension, size) if is_ragged else [grids.tiles(w, dimension, size)]
    with grids.grid(w, axes):
        for _ in range(dice.between(count < 2, 2 - count // 2)):
            w.scope.extents.append(grids.fixed_extent(w, [8, 3, 16, 5, 2, 32, 48, 100, 1, 229, 12]))
        new_load(w)
        body()


def _stage_of_products(w, body):
    """Extents that suit tensor cores, and products wherever they may fall."""
    w.product_weight = 90
    rows = grids.tiles(w, w.size(grids.any_length(w, 200)), w.dice.pick([None, 64, 64, 128, 32]))
    with grids.grid(w, [rows]):
        w.scope.extents += [grids.fixed_extent(w, [32, 16, 64, 24]) for _ in range(2)]
        body()


def _stage_with_a_long_axis(w, body):
    dice, w.streams, w.product_weight = w.dice, True, 12
    length = dice.pick([300, 520, 1000, 4200, 5000, 33000])
    rows = grids.tiles(w, w.size(dice.between(1, max(2, 9000 // length))), dice.pick([None, None, 2, 16]))
    with grids.grid(w, [rows]):
        w.scope.extents.append(grids.fixed_extent(w, [length]))
        w.scope.extents += [grids.fixed_extent(w, [3, 16, 2])] * (length < 2000)
        accesses.load(w, w.scope.extents[:2])
        body()


def _following_stage(w, body):
    """Over a tensor that an earlier stage wrote."""
    dimensions = w.readable[-1].dimensions[-2:] if w.readable else ()
    dimensions = [dimension for dimension in dimensions if dimension.length <= 1000]
    with grids.grid(w, [grids.tiles(w, *_range_over(w, dimension)) for dimension in dimensions]):
        if w.readable:
            accesses.load_again(w, w.readable[-1])
        body()
