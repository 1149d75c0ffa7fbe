"""What can be proved of positions: their polynomials and bounds, and when two accesses never meet."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tilec import dtypes
from tilec.abi.sizes import Call, Factor, Size
from tilec.analysis.arithmetic import polynomial_of
from tilec.analysis.polynomials import is_of_arguments
from tilec.gradients import building as b
from tilec.gradients.graph import Access, Extent, Index, Level, Node, Scope, current, interned, reachable

_COUNTERS = ("start", "stop", "number")
ZERO = Size.of(0)


def polynomial(node: Node) -> Size:
    """Of an integer scalar. What is no polynomial of others gets a symbol, like `%7`."""
    return interned(("polynomial", node), lambda: _polynomial(node))


def _polynomial(node: Node) -> Size:
    if isinstance(node.number, int):
        return Size.of(node.number)
    is_exact = node.dtype in (dtypes.i32, dtypes.i64) and all(x.dtype.is_integer for x in node.operands)
    if is_exact and node.kind == "cast" and node.operands[0].dtype.bits < node.dtype.bits:
        return polynomial(node.operands[0])
    if is_exact and b.is_map(node) and (size := polynomial_of(node.kind, *map(polynomial, node.operands))):
        return size
    return Size.of(symbol(node))


def symbol(node: Node) -> str:
    name = node.detail[0] if node.kind == "argument" else f"%{node.order:08}"
    current().symbols[name] = node
    return name


def atoms(size: Size) -> list[Node]:
    return [current().symbols[name] for name in sorted(size.symbols)]


def value_of(size: Size | int) -> Node:
    def product(monomial: Sequence[Factor], coefficient: int) -> Node:
        factors = [
            b.apply(x.function, value_of(x.left), value_of(x.right))
            if isinstance(x, Call)
            else b.cast(current().symbols[x], dtypes.i64)
            for x in monomial
        ]
        return functools.reduce(b.mul, [*factors, b.constant(coefficient)])

    total = b.constant(0)
    for monomial, coefficient in sorted(Size.of(size).terms, key=lambda term: term[1] < 0):
        total = b.apply("add" if coefficient > 0 else "sub", total, product(monomial, abs(coefficient)))
    return total


def length(extent: Extent) -> Size:
    if isinstance(extent, Level):
        return polynomial(extent.stop) - polynomial(extent.start)
    return Size.of(extent)


def trips(level: Level) -> Size:
    """How many positions it has, if any."""
    return polynomial(level.high) - polynomial(level.low)


def mentioned(nodes: Iterable[Node]) -> set[Level]:
    """The levels whose counters they use; not those that only bound these."""
    nodes = list(nodes)
    found = reachable(nodes, lambda x: x.levels and x.kind not in _COUNTERS)
    own = {x.detail for x in found if x.kind in _COUNTERS}
    own |= {extent for x in found for extent in x.extents if isinstance(extent, Level)}
    own |= {level for x in found if x.kind in ("carried", "final") for level in x.levels}
    return {level for level in own if any(level in node.levels for node in nodes)}


def is_data(size: Size) -> bool:
    """Whether it depends on what a tensor holds."""
    return any(x.kind == "load" for x in reachable(atoms(size), lambda x: x.kind not in _COUNTERS))


def sole_call(size: Size, *functions: str) -> Call | None:
    match size.terms:
        case [[[Call() as call], 1]] if call.function in functions:
            return call
        case _:
            return None


def sides(size: Size, function: str) -> list[Size]:
    """Those of which it is the `min` or the `max`."""
    for monomial, coefficient in size.terms:
        term = Size(((monomial, coefficient),))
        if call := sole_call(term, function):
            return [x for side in (call.left, call.right) for x in sides(side + size - term, function)]
    return [size]


def _is_natural(factor: Factor) -> bool:
    if isinstance(factor, Call):
        either = any if factor.function == "max" else all
        return either(_has_sign(side, 1) for side in (factor.left, factor.right))
    node = current().symbols[factor]
    return node.detail[1] if node.kind == "argument" else node.dtype.kind == "unsigned"


def _has_sign(size: Size, sign: int) -> bool:
    """Or is 0."""
    if sign < 0 and (call := sole_call(size, "min", "max")):
        return (any if call.function == "min" else all)(_has_sign(x, -1) for x in (call.left, call.right))
    return all(c * sign > 0 and all(map(_is_natural, monomial)) for monomial, c in size.terms)


def greatest(size: Size) -> Size | None:
    """An upper bound in the kernel's arguments alone, if there is one."""
    return interned(("greatest", size), lambda: _greatest(size))


def least(size: Size) -> Size | None:
    return None if (bound := greatest(-size)) is None else -bound


def _greatest(size: Size) -> Size | None:
    varying = [(f, m, c) for m, c in size.terms for f in m if not is_of_arguments(Size.of(f))]
    if not varying:
        return size
    # The innermost first, as its bounds may cancel against the others.
    factor, monomial, coefficient = max(varying, key=lambda x: _depth(x[0]))
    others = list(monomial)
    others.remove(factor)
    slope = Size(((tuple(others), coefficient),))
    if not all(map(_is_natural, others)):
        return None
    rest, up = size - slope * Size.of(factor), coefficient > 0
    if isinstance(factor, Call) and factor.function in ("min", "max"):
        left, right = (greatest(rest + slope * side) for side in (factor.left, factor.right))
        if (factor.function == "min") == up:
            return Size.call("min", left, right) if left and right else left or right
        return left and right and Size.call("max", left, right)
    bound = _end_of(factor, up)
    return bound and greatest(rest + slope * bound)


def _depth(factor: Factor) -> tuple[bool, int]:
    node = None if isinstance(factor, Call) else current().symbols[factor]
    return node is None or node.kind in _COUNTERS, 1 << 62 if node is None else node.order


def _end_of(factor: Factor, up: bool) -> Size | None:
    if isinstance(factor, Call):
        if not is_of_arguments(factor.right) or not _has_sign(factor.right, 1):
            return None
        if factor.function == "mod":
            return Size.call("max", factor.right - 1, 0) if up else ZERO
        end = (greatest if up else least)(factor.left)
        return end and Size.call(factor.function, end, factor.right)
    node = current().symbols[factor]
    if node.kind not in ("start", "stop"):
        return ZERO if node.kind == "number" and not up else None
    level: Level = node.detail
    return polynomial(level.high if up else level.low) + (node.kind == "stop") - up


def is_at_most(a: Size | int, c: Size | int) -> bool:
    bound = greatest(Size.of(a) - c)
    return bound is not None and _has_sign(bound, -1)


def extreme(function: str, sizes: Sequence[Size]) -> Size:
    """The `min` or the `max`, of those that can be it."""
    sign, kept = 1 if function == "min" else -1, list[Size]()
    for size in sizes:
        if not any(is_at_most(other * sign, size * sign) for other in kept):
            kept = [*(other for other in kept if not is_at_most(size * sign, other * sign)), size]
    return functools.reduce(lambda x, y: Size.call(function, x, y), kept)


def as_range(where: Index) -> Index:
    found = _line(where.start) if where.start.extents and where.axis < 0 else None
    return Index(value_of(found[0]), value_of(found[1]), found[2]) if found and found[1].constant else where


def _line(node: Node) -> tuple[Size, Size, int] | None:
    """The start, the step and the axis of a tile of positions."""
    if not node.extents:
        return polynomial(node), Size.of(0), -1
    if node.kind == "iota":
        return Size.of(0), Size.of(1), node.detail
    if node.kind not in ("view", "add", "sub", "mul"):
        return None
    first, *others = (_line(x) for x in node.operands)
    if first is None or node.kind == "view":
        return first and (*first[:2], node.detail.index(first[2]) if first[2] in node.detail else -1)
    if (second := others[0]) is None or min(first[2], second[2]) >= 0:
        return None
    axis = max(first[2], second[2])
    if node.kind == "mul":
        return first[0] * second[0], first[1] * second[0] + first[0] * second[1], axis
    sign = 1 if node.kind == "add" else -1
    return first[0] + second[0] * sign, first[1] + second[1] * sign, axis


def span(where: Index, extents: Sequence[Extent]) -> tuple[Size, Size] | None:
    """The least position, and one past the greatest. None for a gather."""
    if where.start.extents or (where.axis >= 0 and where.step.number is None):
        return None
    first = polynomial(where.start)
    if where.axis < 0:
        return first, first + 1
    last = first + (length(extents[where.axis]) - 1) * polynomial(where.step)
    return (first, last + 1) if (where.step.number or 0) >= 0 else (last, first + 1)


def inside(access: Access, shape: Sequence[Extent]) -> Node:
    """Where the access's mask holds and it does not stray."""
    conditions = [access.mask]
    for where, dimension in zip(access.indices, map(length, shape)):
        ends, position = span(where, access.extents), b.position(where, access.extents)
        if not ends or not is_at_most(0, ends[0]):
            conditions.append(b.apply("ge", position, 0))
        if not ends or not is_at_most(ends[1], dimension):
            conditions.append(b.apply("lt", position, value_of(dimension)))
    return b.all_of(conditions)


def edges(access: Access, shape: Sequence[Size]) -> Iterator[Node]:
    """For each axis, where a write is inside. A range between bounds from data is taken to be."""
    for where, dimension in zip(access.indices, shape):
        if (level := own_level(where, access.extents)) and is_data(trips(level)):
            continue
        if ends := span(where, access.extents):  # equal groups may make up the axis
            count = exact_quotient(dimension, width := ends[1] - ends[0])
            dimension = count * width if count else dimension
        yield inside(b.elements([where], access.extents), [dimension])


def are_apart(first: Access, second: Access, at_once: bool = False) -> bool:
    """Whether no element is in both: ever, or `at_once`, while every level has one value."""
    for one, other in zip(first.indices, second.indices):
        spans = span(one, first.extents), span(other, second.extents)
        if spans[0] is None or spans[1] is None:
            continue
        for (_, stop), (start, _) in ((spans[0], spans[1]), (spans[1], spans[0])):
            end, beginning = (stop, start) if at_once else (greatest(stop), least(start))
            if end and beginning and is_at_most(end, beginning):
                return True
        starts = polynomial(one.start), polynomial(other.start)
        steps = [int(x.step.number or 0) for x in (one, other) if x.axis >= 0]
        period = math.gcd(*steps, *(c for start in starts for monomial, c in start.terms if monomial))
        gap = sum(c for monomial, c in (starts[0] - starts[1]).terms if not monomial)
        if period and gap % period:
            return True
    return False


def own_level(where: Index, extents: Sequence[Extent]) -> Level | None:
    """The level of which the index is just the range or the counter."""
    if where.start.extents or not (found := atoms(start := polynomial(where.start))):
        return None
    if found[0].kind != "start" or start != polynomial(found[0]):
        return None
    level: Level = found[0].detail
    if level.is_tiles:
        return level if where.axis >= 0 and extents[where.axis] is level and where.step.number == 1 else None
    return level if where.axis < 0 else None


def spans_all(level: Level, dimension: Size) -> bool:
    return level.low.number == 0 and polynomial(level.high) == dimension


def is_whole(where: Index, extents: Sequence[Extent], dimension: Extent) -> bool:
    if where.axis < 0:
        return where.start.number == 0 and length(dimension).constant == 1
    is_plain = where.start.number == 0 and where.step.number == 1
    return is_plain and length(extents[where.axis]) == length(dimension)


def told_apart(access: Access, levels: Iterable[Level]) -> dict[Level, int]:
    """Those of the levels whose values follow from any element's position, each with the axis that tells.

    Other levels are taken as fixed. `x[i * 8 + j]` tells both if `j` is below 8.
    """
    unknown, found = set(levels), dict[Level, int]()
    for axis, where in [*enumerate(access.indices)] * 2:
        if span(where, access.extents) and (digits := _digits(where, access.extents, unknown)):
            found |= dict.fromkeys(digits, axis)
            unknown -= set(digits)
    return found


def _digits(where: Index, extents: Sequence[Extent], unknown: set[Level]) -> list[Level] | None:
    if where.start.kind == "number" and where.axis < 0:
        return [where.start.detail] if where.start.detail in unknown else []
    rest, digits = polynomial(where.start), list[tuple[Level, Size]]()
    for level in sorted(unknown & mentioned([where.start]), key=hash):
        line = rest.linear_in(symbol(level.start))
        if line is None or not is_of_arguments(line[0]) or line[0] == ZERO:
            return None
        digits.append((level, line[0]))
        rest = line[1]
    if unknown & mentioned(atoms(rest)):
        return None
    extent, step = (extents[where.axis], where.step.number) if where.axis >= 0 else (1, 1)
    if not step or any(level.is_tiles and level is not extent for level, _ in digits):
        return None
    if isinstance(extent, Level) and extent in unknown:
        if (extent, Size.of(int(step))) not in digits:
            return None
        extent = 1
    width = (length(extent) - 1) * abs(int(step)) + 1  # of the positions that the lower digits reach
    order: list[Level] = []
    while digits:
        sized = [(level, -slope if _has_sign(slope, -1) else slope) for level, slope in digits]
        fitting = [(level, slope) for level, slope in sized if is_at_most(width, slope)]
        lowest = next(
            (x for x in fitting if all(is_at_most(x[1], y[1]) or y[1].constant is None for y in sized)), None
        )
        if lowest is None:
            return None
        level, slope = lowest
        order.append(level)
        digits = [digit for digit in digits if digit[0] is not level]
        if digits:
            high, low = greatest(polynomial(level.high)), least(polynomial(level.low))
            if high is None or low is None:
                return None
            width += (high - low - 1) * slope
    return order


def covers(access: Access, scope: Scope, shape: Sequence[Size]) -> bool:
    """Whether, over all iterations of the scope, it touches every element."""
    levels: list[Level] = []
    for where, dimension in zip(access.indices, shape):
        if is_whole(where, access.extents, dimension):
            continue
        level = own_level(where, access.extents)
        own = [level] if level and spans_all(level, dimension) else _block_levels(where, access, dimension)
        if not own:
            return False
        levels += own
    axes = [x.axis for x in access.indices if x.axis >= 0]
    is_plain = access.mask.number == 1 and len(set(axes)) == len(axes)
    others_run = all(is_at_most(polynomial(x.low) + 1, polynomial(x.high)) for x in scope if x not in levels)
    return is_plain and others_run and len(set(levels)) == len(levels)


def _block_levels(where: Index, access: Access, dimension: Size) -> list[Level]:
    """The `c` of `x[c * C : c * C + C]`, or it and `j` of `x[c * C + j]`, if the blocks reach the end."""
    if where.axis < 0 and where.start.kind == "number":
        cut: Level = where.start.detail
        return [cut] if Size.call("cdiv", trips(cut), cut.fixed_size) == dimension else []
    if where.start.extents or (where.axis >= 0 and where.step.number != 1):
        return []
    extent = access.extents[where.axis] if where.axis >= 0 else 1
    for levels in itertools.permutations(sorted(mentioned([where.start]), key=hash)):
        if (
            not 1 <= len(levels) <= 2
            or levels[0].is_tiles
            or any(x.low.number != 0 or x.outer for x in levels)
        ):
            continue
        width, start = length(extent), ZERO
        if len(levels) == 2 and extent == (levels[1] if levels[1].is_tiles else 1):
            width, start = trips(levels[1]), polynomial(levels[1].start)
        is_enough = trips(levels[0]) in (
            exact_quotient(dimension, width),
            Size.call("cdiv", dimension, width),
        )
        if is_enough and polynomial(where.start) == polynomial(levels[0].start) * width + start:
            return list(levels)
    return []


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """As of `B * H` by `H`, or of `C` by `C // G` where `C % G == 0` is required."""
    if (call := sole_call(divisor, "floordiv")) and call.left == dividend:
        return (
            call.right if ("is zero", Size.call("mod", dividend, call.right)) in current().interned else None
        )
    if len(dividend.terms) != 1 or len(divisor.terms) != 1:
        return None
    (above, numerator), (below, denominator) = dividend.terms[0], divisor.terms[0]
    rest = Counter(above) - Counter(below)
    if numerator % denominator or rest.total() != len(above) - len(below):
        return None
    return Size(((tuple(rest.elements()), numerator // denominator),))


def note_requirement(condition: Node) -> None:
    """Remembers one such as `C % G == 0`."""
    if condition.kind == "eq" and condition.operands[0].dtype.is_integer:
        left, right = map(polynomial, condition.operands)
        interned(("is zero", left - right), lambda: True)
