"""Loads, stores and atomics, each with the tensor that it needs."""

import math

from tests.fuzz.case import SMALL
from tests.fuzz.writer import WILD, Dimension, Extent, Readable, Value
from tilec import dtypes

MOST_ELEMENTS = 8192  # of a tile's fixed extents, to keep compilation quick
_BITWISE = ("and", "or", "xor")
_ATOMIC_TYPES = (dtypes.f32, dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64, dtypes.f64)


def fits(extents):
    return len(extents) <= 4 and math.prod(extent.room for extent in extents) <= MOST_ELEMENTS


def some_extents(w, most=3):
    chosen = w.dice.shuffled(w.scope.extents)[: min(most, w.dice.weighted({2: 6, 1: 3, 3: 1, 0: 1}))]
    while not fits(chosen):
        chosen.pop()
    return sorted(chosen, key=w.scope.extents.index) if w.dice.chance(75) else chosen


def subset(w, extents):
    return [extent for extent in extents if w.dice.chance(70)]


def plain_index(extent, dimension=None):
    if extent.is_range:
        return extent.text
    return ":" if dimension in (None, extent.dimension) else f"0:{extent.text}"


def _moved_index(w, extent):
    """An index that reaches each element at most once, and a dimension that it may well leave."""
    dice, own = w.dice, extent.dimension
    step, shift = dice.pick([1, 1, 1, 2, 3]), dice.pick([0, 1, 3, 8, 16])
    dimension = own.scaled(dice.pick([1, step]), dice.pick([0, shift, 5]))
    if dice.chance(20):
        dimension = w.size(dice.pick([own.length // 2, 1, own.length + 7]))
    if not extent.is_range:
        return f"{shift}:{shift} + {step} * {extent.text}:{step}", dimension
    text = extent.text if step == 1 else f"{extent.text} * {step}"
    if dice.chance(15):
        return f"{text} * {w.scalar(dtypes.i32, dice.pick([1, 2, -1])).text} + {own.text}", own.scaled(2)
    if dice.chance(25):
        return f"{text} + {w.scalar(dtypes.i64, dice.between(-9, 9)).text}", dimension
    return f"{text} {dice.pick('+-')} {shift}", dimension


def condition(w, extents):
    """The text of a mask that broadcasts to `extents`."""
    dice, own = w.dice, subset(w, extents)
    truths = [v for v in w.scope.values if v.dtype is dtypes.bool_ and set(v.extents) <= set(extents)]
    if truths and dice.chance(50):
        return w.use(dice.pick(truths)).along(extents)
    if not own or dice.chance(30):
        return f"({w.use(load(w, own, plainly=True)).along(extents)} > 0)"
    terms = [Value(extent.positions, dtypes.i64, (extent,), WILD).along(extents) for extent in own[:2]]
    if dice.chance(30):
        return f"(({' + '.join(terms)}) % 3 != 1)"
    return f"({terms[0]} {dice.pick(['>=', '<', '>', '<='])} {' + '.join([*terms[1:], str(dice.below(20))])})"


def positions_in(w, extents, length):
    """A tile of positions, nearly all of them below `length` and not negative."""
    dimensions = [extent.dimension for extent in extents]
    count, start, stride = math.prod(d.length for d in dimensions), w.dice.below(9), w.dice.pick([1, 7, 11])
    if count > 300 or w.dice.chance(30):
        terms = [Value(e.positions, dtypes.i64, (e,), WILD).along(extents) for e in extents] or ["0"]
        text = f"(({' + '.join(terms)}) * {stride} + {start}) % {length + 2} - 1"
        if extents:
            return w.use(w.let(text, dtypes.i64, extents, length + 2))
    data = tuple((start + i * stride) % (length + 2) - 1 for i in range(count))
    table = w.input(w.dice.pick([dtypes.i32, dtypes.i64, dtypes.i16]), dimensions, data)
    indices = ", ".join(map(plain_index, extents)) or "()"
    return w.use(w.let(f"{table.name}[{indices}]", table.dtype, extents, table.peak))


def load(w, extents, dtype=None, plainly=False, data=None):
    dice, extents = w.dice, list(extents)
    dtype = dtype or w.any_dtype()
    axes = [
        _moved_index(w, extent)
        if not plainly and dice.chance(25)
        else (plain_index(extent), extent.dimension)
        for extent in extents
    ]
    valid = [(e.span if axis[0] == e.text else None) or (0, axis[1].length) for e, axis in zip(extents, axes)]
    if not plainly and extents and dice.chance(15):
        first, count, length = dice.below(len(extents)), dice.pick([1, 1, 2]), dice.pick([5, 40, 1])
        gathered = positions_in(w, extents[first : first + count], length)
        axes[first : first + count] = [(gathered.text, w.size(length))]
        valid[first : first + count] = [(0, length)]
    counters = [owner for owner in w.scope.owners if isinstance(owner, tuple)]
    if counters and dice.chance(60):
        place, counter = 0 if dice.chance(70) else dice.below(len(axes) + 1), dice.pick(counters)
        axes.insert(place, counter)
        valid.insert(place, (0, counter[1].length))
    tensor = w.input(dtype, [dimension for _, dimension in axes], data, tuple(valid))
    return _read(w, tensor, [index for index, _ in axes], extents, plainly)


def load_again(w, tensor):
    """From a tensor that is there already: an input, or what an earlier stage wrote."""
    dice, indices, extents = w.dice, [], []
    for dimension in tensor.dimensions:
        left = [extent for extent in w.scope.extents if extent not in extents and fits([*extents, extent])]
        alike = [extent for extent in left if extent.dimension == dimension]
        counters = [
            owner[0] for owner in w.scope.owners if isinstance(owner, tuple) and owner[1] == dimension
        ]
        if not counters and left and (alike or dice.chance(70)):
            extents.append(dice.pick(alike or left))
            indices.append(plain_index(extents[-1], dimension))
        else:
            indices.append(counters[0] if counters else w.scalar(dtypes.i64, dice.between(-1, 3)).text)
    return _read(w, tensor, indices, extents, plainly=dice.chance(70))


def _read(w, tensor, indices, extents, plainly):
    text, options = f"{tensor.name}[{', '.join(indices) or '()'}]", ""
    if not plainly and w.dice.chance(20):
        options += f", fill={'True' if tensor.dtype is dtypes.bool_ else w.dice.pick([1, 3])}"
    if not plainly and w.dice.chance(15):
        options += f", where={condition(w, extents)}"
    return w.let(f"load({text}{options})" if options else text, tensor.dtype, extents, tensor.peak)


def _own_place(w, extents, moves):
    """Indices that no other iteration shares, their dimensions, and the extents that they take."""
    leading, extents = [], list(extents)
    for owner in w.scope.owners:
        if isinstance(owner, tuple):
            leading.append(owner)
        elif owner.kind == "free" and owner not in extents:
            extents.insert(0, owner)
        elif owner not in extents:
            count = -(-owner.dimension.length // owner.longest)
            dimension = Dimension(f"cdiv({owner.dimension.text}, {owner.longest})", count)
            leading.append((f"{owner.text}.number", dimension))
    axes = [
        _moved_index(w, e) if moves and w.dice.chance(50) else (plain_index(e), e.dimension) for e in extents
    ]
    axes = leading + axes
    return [index for index, _ in axes], [dimension for _, dimension in axes], extents


def _is_affordable(dimensions):
    return len(dimensions) <= 6 and math.prod(dimension.length for dimension in dimensions) <= 400_000


def store(w, value, dtype=None, tolerance=(0, 0), for_later=False):
    dice = w.dice
    dtype = dtype or (w.any_dtype() if dice.chance(25) else value.dtype)
    dtype = dtypes.f32 if dtype is dtypes.tf32 else dtype
    order = dice.shuffled(value.extents) if dice.chance(12) else value.extents
    moves, is_masked = dice.chance(20), dice.chance(12)
    indices, dimensions, extents = _own_place(w, order, moves)
    if not _is_affordable(dimensions):
        w.line("pass")
        return
    if for_later and dice.chance(70):
        name = w.temp(dtype, dimensions, is_filled=moves or is_masked or not w.scope.is_dense)
    else:
        name = w.output(dtype, dimensions, tolerance=tolerance)
    place, text = f"{name}[{', '.join(indices) or '()'}]", w.use(value).along(extents)
    w.line(f"store({place}, {text}, where={condition(w, extents)})" if is_masked else f"{place} = {text}")
    if for_later:
        w.written.append(Readable(name, dtype, tuple(dimensions), max(SMALL, peak_as(value, dtype))))


def peak_as(value, dtype):
    """The peak after a conversion."""
    if dtype is dtypes.bool_:
        return 1
    if dtype.is_float:
        return value.peak * (1 if value.peak <= 8 else 2)
    # Infinities saturate, and negative numbers wrap.
    stays = dtype.kind == "signed" and not value.dtype.is_float and value.peak <= dtype.limits[1]
    return value.peak if stays else WILD


def update(w, value):
    """Changes an `inout` tensor and reads it back, elsewhere if it can: other threads wrote those places."""
    dice, dtype = w.dice, w.dice.pick([value.dtype.wide, dtypes.f32, dtypes.i32, dtypes.f16])
    indices, dimensions, extents = _own_place(w, value.extents, moves=False)
    if not _is_affordable(dimensions):
        return
    name, text = w.output(dtype, dimensions, "inout"), w.use(value).along(extents)
    text += f".to({dtype})" * (value.dtype is dtypes.u64)  # it adds to no signed type
    place = f"{name}[{', '.join(indices) or '()'}]"
    if dtype is dtype.wide and not w.streams and dice.chance(40):
        kind = dice.pick(["add", "max", "min", "exchange", "cas", *_BITWISE * dtype.is_integer])
        expected = f"{dice.pick(['1', text, place])}, " * (kind == "cas")
        w.let(f"atomic_{kind}({place}, {expected}{text})", dtype, extents, WILD)
    elif dtype is dtypes.f16 and dice.chance(40):
        w.line(f"atomic_add({place}, {text})")
    else:
        w.line(f"{place} {dice.pick(['=', '+='])} {text}")
    lead = len(indices) - len(extents)
    for axis, extent in enumerate(extents):
        if not extent.is_range and dice.chance(60):
            indices[lead + axis] = f"1:{extent.text} + 1"
    w.let(f"{name}[{', '.join(indices) or '()'}]", dtype, extents, WILD)


def scatter(w, value):
    """Every iteration combines small values into one short tensor."""
    dice, length = w.dice, w.dice.pick([7, 1, 50])
    extents = [
        o for o in w.scope.owners if isinstance(o, Extent) and o not in value.extents and o.kind == "free"
    ]
    extents += value.extents
    positions = positions_in(w, subset(w, extents), length)
    dtype = dice.pick(_ATOMIC_TYPES)
    name = w.output(dtype, [w.size(length)], "inout")
    mask = f", where={condition(w, extents)}" if dice.chance(25) else ""
    kind = dice.pick(["add", "add", "max", "min", *_BITWISE * dtype.is_integer])
    w.line(f"atomic_{kind}({name}[{positions.spread(extents)}], {w.use(value).along(extents)}{mask})")
