"""Runs of statements, and the control flow around them."""

from tests.fuzz import accesses, expressions, grids, products
from tests.fuzz.accesses import condition, fits, load, some_extents, subset
from tests.fuzz.expressions import any_value, conformed, some_value
from tests.fuzz.writer import Value, shape_text
from tilec import dtypes

_MOST_NESTED = 2


def statements(w, count, depth=0):
    kinds = {**expressions.KINDS, products.small_product: w.product_weight}
    if w.streams:
        kinds, depth = kinds | dict.fromkeys(expressions.NEED_WHOLE_TILES, 0), _MOST_NESTED
    for _ in range(count):
        if depth < _MOST_NESTED and w.scope.repeats < 30 and w.dice.chance(14):
            w.dice.pick([_counted_loop, _branch, _sweep, _while_loop, _product_loop])(w, depth + 1)
        else:
            w.dice.weighted(kinds)(w)


def store_unused(w, since=0, for_later=False):
    """So that nothing that was written is dead code."""
    for value in [value for value in w.scope.values[since:] if value in w.unused]:
        accesses.store(w, value, for_later=for_later)


def interlude(w, depth=1):
    """A few statements within a loop of products."""
    since = max(0, len(w.scope.values) - 1)
    statements(w, w.dice.between(1, 2), depth)
    store_unused(w, since)


def _product_loop(w, depth):
    extents = w.dice.shuffled(w.scope.extents)[:2]
    if len(extents) == 2 and fits(extents):
        products.accumulate(w, *extents, products.operand_type(w), lambda: interlude(w, _MOST_NESTED))


def _variables(w):
    """Values that a loop or a branch will assign to. They stay small."""
    first = any_value(w)
    dtype = first.dtype
    sources = [first, *([w.use(load(w, first.extents))] if w.dice.chance(40) else [])]
    return [w.use(w.let(conformed(source, dtype).text, dtype, first.extents, 4)) for source in sources]


def _body(w, variables, depth):
    since, first = len(w.scope.values), variables[0]
    w.unused.append(first)
    w.scope.repeats *= 2
    statements(w, w.dice.between(1, 3), depth)
    new = some_value(w, lambda value: value not in variables and set(value.extents) <= set(first.extents))
    new = new or w.use(load(w, subset(w, first.extents)))
    mixed = Value(
        f"({conformed(new, dtypes.f32).along(first.extents)} - {first.text}.to(f32))",
        dtypes.f32,
        first.extents,
        8,
    )
    if w.dice.chance(30):
        mixed = Value(new.spread(first.extents), new.dtype, first.extents, new.peak)
    store_unused(w, since)
    texts = [variable.text for variable in variables]
    w.line(f"{', '.join(texts)} = {', '.join([*texts[1:], conformed(mixed, first.dtype).text])}")


def _count(w):
    dice, trips = w.dice, w.dice.pick([2, 3, 0, 1, 4])
    if dice.chance(33):
        return f"{w.input(dtypes.i32, [], (trips,)).name}[()]"
    return w.scalar(dtypes.i32, trips).text if dice.chance(50) else str(trips)


def _afterwards(w, variables):
    w.unused += [variable for variable in variables if variable not in w.unused]


def _counted_loop(w, depth):
    variables, name = _variables(w), w.name("i")
    bounds = w.dice.pick(["{}", "{}", "1, {} + 1", "0, 2 * {}, 2", "{}, 0, -1"]).format(_count(w))
    is_unrolled = w.dice.chance(20)
    sequence = w.dice.pick(["unroll(2)", "(2, 1, 0)", "[]"]) if is_unrolled else f"range({bounds})"
    with w.block(f"for {name} in {sequence}"):
        if is_unrolled:
            w.line(f"{name} = {name}.to(i64)")
        w.scope.values.append(Value(name, dtypes.i64, (), 8))
        _body(w, variables, depth)
        if w.dice.chance(20):
            with w.block(f"if {name} == 1"):
                w.line("break")
    _afterwards(w, variables)


def _while_loop(w, depth):
    variables, name = _variables(w), w.name("i")
    w.line(f"{name} = 0")
    with w.block(f"while {name} < {_count(w)}"):
        w.line(f"{name} += 1")
        _body(w, variables, depth)
    _afterwards(w, variables)


def _branch(w, depth):
    variables, scalar = _variables(w), some_value(w, lambda value: not value.extents)
    with w.block(f"if {condition(w, []) if scalar is None else f'{scalar.text} > 0'}"):
        _body(w, variables, depth)
    if w.dice.chance(50):
        with w.block("else"):
            _body(w, variables, depth)
    _afterwards(w, variables)


def _sweep(w, depth):
    """A loop over tiles that reduces its range away, so that the range may be free."""
    dice, kept = w.dice, some_extents(w, 1)
    size = dice.pick([None, None, 16, 7, 32])
    extent, header = grids.tiles(w, w.size(grids.any_length(w, 70)), size)
    kept = kept if fits([*kept, extent]) else []
    dtype, kind = dice.pick([dtypes.f32, dtypes.i32]), dice.pick(["sum", "sum", "max"])
    total = w.name("total")
    w.line(f"{total} = full({shape_text(kept)}, -9, {dtype})")
    with grids.loop(w, extent, header):
        since, extents = len(w.scope.values), dice.shuffled([*kept, extent])
        load(w, extents)
        statements(w, dice.below(3), depth)
        term = conformed(some_value(w, lambda value: set(value.extents) <= set(extents)), dtype)
        store_unused(w, since)
        reduced = f"{kind}({term.spread(extents)}, axis={extents.index(extent)})"
        w.line(f"{total} += {reduced}" if kind == "sum" else f"{total} = maximum({total}, {reduced})")
    w.let(total, dtype, kept, 9 + 4 * extent.dimension.length)
