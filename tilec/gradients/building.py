"""Makes nodes, and simplifies them on the way.

| kind | operands | detail |
|---|---|---|
| `constant`, `argument`, `iota` | | the value, `(name, is a size)`, the axis |
| `start`, `stop`, `number` | | the level |
| `view` | the source | the axes |
| `load` | fill, mask, starts, steps | `(buffer, axes)` |
| `index` | the same, then the tile | `(how it regroups, axes)` |
| `dot` | both | |
| `reduce` | the source | `(axis, kind)` |
| `scan`, `fold`, `sort` | the sources; then a fold's values over nothing | `(axis, is reversed, combiner)` |
| `item` | one of those three | which of its results |
| `loop` | the term | `(level, kind)`: it reduces the term over the level |
| `carried`, `final` | | `(recurrence, which variable)` |
| `parameter` | | its position in a combiner |
| `frozen` | the source, which gets no gradient | |
| `operation` | those of an operation that has no rule | `(the operation, which result)` |
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tilec import dtypes
from tilec.abi.sizes import FUNCTIONS
from tilec.dialects import tile
from tilec.dtypes import DType
from tilec.gradients.graph import Access, Buffer, Combiner, Extent, Index, Level, Node, make

_T = TypeVar("_T")
Operand = Node | int | float
_ON_INTEGERS = {
    **{kind: getattr(operator, kind) for kind in ("add", "sub", "mul", *tile.COMPARISONS)},
    **FUNCTIONS,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floordiv": 1, "cdiv": 1}


def constant(number: float, dtype: DType = dtypes.i64, extents: Sequence[Extent] = ()) -> Node:
    return make("constant", (), repr(float(number)) if dtype.is_float else int(number), dtype, extents)


def truth(holds: bool = True) -> Node:
    return constant(holds, dtypes.bool_)


def iota(extents: Sequence[Extent], axis: int, dtype: DType = dtypes.i64) -> Node:
    return make("iota", (), axis, dtype, [extent if i == axis else 1 for i, extent in enumerate(extents)])


def joint_extents(nodes: Iterable[Node]) -> tuple[Extent, ...]:
    axes = zip(*(node.extents for node in nodes if node.extents), strict=True)
    return tuple(next((extent for extent in axis if extent != 1), 1) for axis in axes)


def apply(kind: str, *operands: Operand, dtype: DType | None = None) -> Node:
    """An elementwise operation. A Python number takes the last node's type."""
    source = next(x.dtype for x in reversed(operands) if isinstance(x, Node))
    nodes = [x if isinstance(x, Node) else constant(x, source) for x in operands]
    extents, result = joint_extents(nodes), dtype or tile.result_dtype(kind, source)
    if simpler := _simplified(kind, nodes, result):
        return broadcast(simpler, extents)
    return make(kind, nodes, None, result, extents)


def _simplified(kind: str, nodes: Sequence[Node], dtype: DType) -> Node | None:
    first, last = nodes[0], nodes[-1]
    if kind == "select":
        if first.number is not None or nodes[1] is last:
            return last if first.number == 0 else nodes[1]
        return apply("select", first.operands[0], last, nodes[1]) if first.kind == "not" else None
    if kind == "not" and dtype is dtypes.bool_:
        if first.number is not None:
            return truth(not first.number)
        return first.operands[0] if first.kind == "not" else None
    if kind in ("and", "or") and dtype is dtypes.bool_:
        for a, b in (nodes, nodes[::-1]):
            if a.number is not None or a is b:
                return b if a.number == (kind == "and") else a
            if a.kind == "not" and a.operands[0] is b:
                return truth(kind == "or")
        return None
    if kind in _ON_INTEGERS and first.dtype is dtypes.i64 and None not in (first.number, last.number):
        number = _ON_INTEGERS[kind](first.number, last.number)
        return constant(number, dtype) if abs(number) < 1 << 63 else None
    if kind in ("min", "max") and first is last:
        return first
    if kind in _NEUTRAL and last.number == _NEUTRAL[kind]:
        return first
    return last if kind in ("add", "mul") and first.number == _NEUTRAL[kind] else None


def add(a: Operand, b: Operand) -> Node:
    return apply("add", a, b)


def sub(a: Operand, b: Operand) -> Node:
    return apply("sub", a, b)


def mul(a: Operand, b: Operand) -> Node:
    return apply("mul", a, b)


def select(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("select", condition, a, b)


def all_of(conditions: Iterable[Node]) -> Node:
    result = truth()
    for condition in conditions:
        result = apply("and", result, condition)
    return result


def any_of(conditions: Iterable[Node]) -> Node:
    result = truth(False)
    for condition in conditions:
        result = apply("or", result, condition)
    return result


def cast(node: Node, dtype: DType) -> Node:
    if node.dtype is dtype:
        return node
    if node.number in (0, 1) and dtypes.f8e8m0 not in (dtype, node.dtype):
        return constant(node.number, dtype, node.extents)
    if node.kind == "cast" and node.operands[0].dtype is dtype and node.dtype is dtype.wide:
        return node.operands[0]
    return make("cast", [node], None, dtype, node.extents)


def broadcast(node: Node, extents: Sequence[Extent]) -> Node:
    if node.extents == tuple(extents):
        return node
    if node.number is not None:
        return constant(node.number, node.dtype, extents)
    return make("broadcast", node.operands if node.kind == "broadcast" else [node], None, node.dtype, extents)


def view(node: Node, axes: Sequence[int]) -> Node:
    """As `tile.view`, with -1 for every axis of 1, so that views that undo each other cancel."""
    if not node.extents:
        return broadcast(node, [1] * len(axes))
    axes = tuple(axis if axis >= 0 and node.extents[axis] != 1 else -1 for axis in axes)
    extents = tuple(node.extents[axis] if axis >= 0 else 1 for axis in axes)
    if extents == node.extents and all(axis in (i, -1) for i, axis in enumerate(axes)):
        return node
    if node.kind == "view":
        return view(node.operands[0], [node.detail[axis] if axis >= 0 else -1 for axis in axes])
    if node.number is not None:
        return constant(node.number, node.dtype, extents)
    if node.kind == "broadcast" and not node.operands[0].extents:
        return broadcast(node.operands[0], extents)
    if node.kind == "dot" and axes == _swapped(len(node.extents)):
        return dot(*map(transposed, reversed(node.operands)))
    return make("view", [node], axes, node.dtype, extents)


def _swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def transposed(node: Node) -> Node:
    """With its last two axes swapped. A scalar stays one."""
    return view(node, _swapped(len(node.extents))) if node.extents else node


def without_views(node: Node) -> Node:
    while node.kind in ("view", "broadcast"):
        node = node.operands[0]
    return node


def dot(a: Node, b: Node) -> Node:
    return make("dot", [a, b], None, a.dtype.wide, (*a.extents[:-1], b.extents[-1]))


def with_item(items: Sequence[_T], i: int, item: _T) -> tuple[_T, ...]:
    return (*items[:i], item, *items[i + 1 :])


def reduce(kind: str, node: Node, axis: int) -> Node:
    if node.extents[axis] == 1:
        return node
    return make("reduce", [node], (axis, kind), node.dtype, with_item(node.extents, axis, 1))


def over(level: Level, term: Node, kind: str = "add") -> Node:
    """The term reduced over all trips of a level."""
    if kind == "add" and term.number == 0:
        return term
    return make("loop", [term], (level, kind), term.dtype, term.extents, term.levels - {level} | level.outer)


def float_among(sources: Sequence[Node]) -> DType:
    """The type of a scan or a fold as a whole, which a gradient passes if any part holds floats."""
    return next((x.dtype for x in sources if x.dtype.is_float), sources[0].dtype)


def scan(combiner: Combiner, sources: Sequence[Node], axis: int, is_reversed: bool) -> list[Node]:
    extents = sources[0].extents
    whole = make("scan", sources, (axis, is_reversed, combiner), float_among(sources), extents)
    return [make("item", [whole], i, source.dtype, extents) for i, source in enumerate(sources)]


def parameters(types: Sequence[DType]) -> tuple[Node, ...]:
    """Those of a combiner of tiles of these types."""
    return tuple(make("parameter", (), i, dtype) for i, dtype in enumerate((*types, *types)))


def sort(source: Node, axis: int, descending: bool) -> tuple[Node, Node]:
    whole = make("sort", [source], (axis, descending, None), source.dtype, source.extents)
    values, positions = (
        make("item", [whole], *x, source.extents) for x in enumerate((source.dtype, dtypes.i64))
    )
    return values, positions


def at(start: Operand = 0, axis: int = -1, step: int = 1) -> Index:
    return Index(start if isinstance(start, Node) else constant(start), constant(step), axis)


def elements(indices: Iterable[Index], extents: Sequence[Extent]) -> Access:
    return Access(tuple(indices), tuple(extents), truth())


def load(buffer: Buffer, access: Access, fill: Node | None = None) -> Node:
    operands = [fill or constant(0, buffer.dtype), *access.nodes]
    return make(
        "load", operands, (buffer, tuple(x.axis for x in access.indices)), buffer.dtype, access.extents
    )


def index(base: Node, access: Access, fill: Node | None = None, regroups: str | None = None) -> Node:
    operands = [fill or constant(0, base.dtype), *access.nodes, base]
    return make(
        "index", operands, (regroups, tuple(x.axis for x in access.indices)), base.dtype, access.extents
    )


def along(extents: Sequence[Extent], axis: int, where: Index, extent: Extent) -> Access:
    """One axis of a tile indexed, and the others as they are."""
    indices = (where if i == axis else at(0, i) for i in range(len(extents)))
    return elements(indices, with_item(extents, axis, extent))


def position(where: Index, extents: Sequence[Extent]) -> Node:
    """A scalar, or a tile that broadcasts to `extents`."""
    return where.start if where.axis < 0 else add(where.start, mul(iota(extents, where.axis), where.step))


def reshape(node: Node, extents: Sequence[Extent]) -> Node:
    """The same elements in row-major order, indexed as the frontend does. Only constant extents change."""
    own, indices = node.extents, [at() for _ in node.extents]
    left, right = ([axis for axis, extent in enumerate(side) if extent != 1] for side in (own, extents))

    def count(side: Sequence[Extent], axes: list[int]) -> int:
        return math.prod(extent for extent in map(side.__getitem__, axes) if isinstance(extent, int))

    while left:
        old, new = [left.pop(0)], [right.pop(0)]
        while surplus := count(own, old) - count(extents, new):
            run, rest = (new, right) if surplus > 0 else (old, left)
            run.append(rest.pop(0))
        if len(old) == len(new) == 1:
            indices[old[0]] = at(0, new[0])
            continue
        flat = iota(extents, new[0])
        for axis in new[1:]:
            flat = add(iota(extents, axis), mul(flat, count(extents, [axis])))
        for axis in reversed(old[1:]):
            indices[axis] = at(apply("mod", flat, count(own, [axis])))
            flat = apply("floordiv", flat, count(own, [axis]))
        indices[old[0]] = at(flat)
    if all(not x.start.extents for x in indices):
        sources = {x.axis: axis for axis, x in enumerate(indices)}
        return view(node, [sources.get(axis, -1) for axis in range(len(extents))])
    return index(node, elements(indices, extents), regroups="reshape")


def is_map(node: Node) -> bool:
    return node.kind in tile.MAP_KINDS


def uncast(node: Node) -> Node:
    return node.operands[0] if node.kind == "cast" else node


def rank_of(node: Node) -> int:
    """Without its axes of 1."""
    return sum(extent != 1 for extent in node.extents)
