"""A kernel's values as a graph of expressions, in which equal expressions are one node.

The IR fixes a nest of loops, and a backward pass needs other nests than the forward's. So here a value has no
place. It only knows the *levels* that it depends on: the axes of its grid, and the loops around it. A loop is
a node too: a sum over a level, or the last value of a recurrence.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from xdsl.dialects.builtin import LocationAttr, UnknownLoc

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dialects.syntax import place_of
from tilec.dtypes import DType
from tilec.errors import CompileError

_T = TypeVar("_T")


class Graph:
    """What one derivation has made so far."""

    def __init__(self) -> None:
        self.interned: dict[Hashable, Any] = {}
        self.symbols: dict[str, Node] = {}  # of polynomials
        self.location: LocationAttr = UnknownLoc()
        self.counter = itertools.count()
        self.added_spans: list[Size | None] = []  # of the sums that `unordered` has given to atomics


_GRAPH = ContextVar[Graph]("graph")
current = _GRAPH.get


@contextlib.contextmanager
def new_graph() -> Iterator[None]:
    token = _GRAPH.set(Graph())
    try:
        yield
    finally:
        _GRAPH.reset(token)


def interned(key: Hashable, make: Callable[[], _T]) -> _T:
    table = current().interned
    if key not in table:
        table[key] = make()
    return table[key]


def refusal(message: str, hint: str | None = None, location: LocationAttr | None = None) -> CompileError:
    """An error at a location, or else at that of the node being worked on."""
    op = tile.YieldOp([])
    op.location = location or current().location
    return CompileError(message, place_of(op), hint)


class Node:
    """`kind` is that of a `tile.map`, or one of `building.py`'s. `order` is greater than any operand's."""

    __slots__ = ("detail", "dtype", "extents", "kind", "levels", "location", "name", "operands", "order")

    def __init__(
        self,
        kind: str,
        operands: tuple[Node, ...],
        detail: Any,
        dtype: DType,
        extents: tuple[Extent, ...],
        levels: frozenset[Level],
    ) -> None:
        self.kind, self.operands, self.detail = kind, operands, detail
        self.dtype, self.extents, self.levels = dtype, extents, levels
        self.order, self.location = next(current().counter), current().location
        self.name: str | None = None

    def __hash__(self) -> int:
        return self.order  # so that sets of nodes are the same in every run

    def __repr__(self) -> str:
        return f"<{self.name or self.order} = {self.kind} {self.dtype}{list(self.extents)}>"

    @property
    def number(self) -> int | float | None:
        """A constant's value. A float is held as text, since NaN equals nothing and -0 equals 0."""
        return None if self.kind != "constant" else float(self.detail) if self.dtype.is_float else self.detail

    @property
    def access(self) -> Access:
        """Of a `load` or an `index`, whose operands are the fill, the mask, the starts and the steps."""
        axes: tuple[int, ...] = self.detail[1]
        starts, steps = self.operands[2:], self.operands[2 + len(axes) :]
        return Access(tuple(map(Index, starts, steps, axes)), self.extents, self.operands[1])

    def varies_along(self, axis: int) -> bool:
        return bool(self.extents) and self.extents[axis] != 1


def make(
    kind: str,
    operands: Sequence[Node],
    detail: Hashable,
    dtype: DType,
    extents: Sequence[Extent] = (),
    levels: frozenset[Level] | None = None,
) -> Node:
    key, table = (kind, tuple(operands), detail, dtype, tuple(extents)), current().interned
    if key not in table:
        own = levels if levels is not None else frozenset[Level]().union(*(x.levels for x in operands))
        own = own.union(*(extent.levels for extent in extents if isinstance(extent, Level)))
        table[key] = Node(kind, key[1], detail, dtype, key[4], own)
    return table[key]


@dataclass(eq=False)
class Source:
    """What the copies of a level share."""

    name: str
    is_tiles: bool
    size: int | None = None  # `size=`
    is_grid: bool = False
    fitting_size: int = 64  # one at which the forward's tiles fit on the chip
    is_pinned: bool = False  # it has that size in every stage, since they pass values by the tile


class Level:
    """`range(low, high)`, whose counter is `start`; or `tiles(low, high)`, which is then an extent too."""

    def __init__(self, source: Source, low: Node, high: Node, is_copy: bool = False) -> None:
        self.source, self.low, self.high, self.is_copy = source, low, high, is_copy
        self.order = next(current().counter)
        self.outer = low.levels | high.levels
        self.levels = self.outer | {self}
        self.start, self.stop, self.number = (
            make(kind, (), self, dtypes.i64, (), self.levels) for kind in ("start", "stop", "number")
        )

    def __hash__(self) -> int:
        return self.order

    def __repr__(self) -> str:
        return f"@{self.source.name}"

    @property
    def is_tiles(self) -> bool:
        return self.source.is_tiles

    @property
    def fixed_size(self) -> int:
        """That of its tiles, once it is pinned."""
        return self.source.size or self.source.fitting_size


Extent = int | Size | Level
Scope = tuple[Level, ...]  # the outermost first


def level_of(source: Source, low: Node, high: Node, is_copy: bool = False) -> Level:
    """A copy is for a new nest: no loop within the values that it holds can be over the same level."""
    return interned((source, low, high, is_copy), lambda: Level(source, low, high, is_copy))


def in_order(levels: Iterable[Level]) -> Scope:
    return tuple(sorted(levels, key=lambda level: level.order))


class Recurrence:
    """The variables of a loop. `carried` are their values as a trip starts, and `following` as it ends.

    It depends on all the levels `around` it. With a `condition`, it ends when that no longer holds.
    The forward kernel runs it only if the `guard` holds.
    """

    def __init__(
        self,
        level: Level,
        around: Iterable[Level],
        types: Sequence[tuple[DType, tuple[Extent, ...]]],
        descends: bool,
    ) -> None:
        self.level, self.descends = level, descends
        self.around = level.outer.union(*(outer.levels for outer in around))
        self.carried = [
            make("carried", (), (self, i), dtype, extents, self.around | {level})
            for i, (dtype, extents) in enumerate(types)
        ]
        self.initial: list[Node] = []
        self.following: list[Node] = []
        self.condition: Node | None = None
        self.guard = make("constant", (), 1, dtypes.bool_)

    def final(self, i: int) -> Node:
        result = make("final", (), (self, i), self.carried[i].dtype, self.carried[i].extents, self.around)
        result.name = result.name or self.carried[i].name
        return result


class Combiner(NamedTuple):
    """The function of a scan or a fold, on scalars: the earlier parameters, then the later."""

    parameters: tuple[Node, ...]
    results: tuple[Node, ...]


class Index(NamedTuple):
    start: Node
    step: Node
    axis: int = -1


class Access(NamedTuple):
    """The elements that a load or a write touches."""

    indices: tuple[Index, ...]
    extents: tuple[Extent, ...]
    mask: Node

    @property
    def nodes(self) -> list[Node]:
        return [self.mask, *(x.start for x in self.indices), *(x.step for x in self.indices)]


@dataclass(eq=False)
class Buffer:
    """A tensor's contents, once complete. `tasks` fill it, and are planned only if it is read."""

    name: str
    dtype: DType
    shape: tuple[Size, ...]
    tasks: Callable[[], Sequence[Task]] | None = None  # None for a parameter of the backward kernel
    pins: list[Source] = field(default_factory=list)  # the levels whose tile sizes its shape counts on


class Write(NamedTuple):
    """`kind` is `store`, `add` for `+=`, or `atomic_` and an AtomicKind."""

    kind: str
    buffer: Buffer
    scope: Scope
    access: Access
    value: Node
    location: LocationAttr

    @property
    def nodes(self) -> list[Node]:
        return [self.value, *self.access.nodes, *(level.start for level in self.scope)]


class Task(NamedTuple):
    """Writes for one stage, in order. Their scopes begin with the grid, and go on with loops."""

    grid: Scope
    writes: tuple[Write, ...]
    when: Node | None = None  # a condition on the kernel's sizes
    is_rare: bool = False  # so that it matters more how long it takes to compile


def inputs_of(node: Node) -> Sequence[Node]:
    """Its operands, and what its loop or its level needs."""
    if node.kind in ("start", "stop", "number"):
        return node.detail.low, node.detail.high
    if node.kind == "loop":
        return *node.operands, node.detail[0].start
    if node.kind in ("carried", "final"):
        recurrence, i = node.detail
        condition = [recurrence.condition] if recurrence.condition else []
        own = (recurrence.carried[i], *recurrence.initial[i : i + 1], *recurrence.following[i : i + 1])
        return *own, recurrence.level.start, *condition
    return node.operands


def reachable(roots: Iterable[Node], enters: Callable[[Node], object] = lambda _: True) -> list[Node]:
    """The roots and all that they are made of, in order. It lists a node that it does not enter."""
    found, waiting = set[Node](), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            if enters(node):
                waiting += inputs_of(node)
    return sorted(found, key=lambda node: node.order)


def within(level: Level, roots: Iterable[Node]) -> list[Node]:
    """What of them changes with the level."""
    return [node for node in reachable(roots, lambda x: level in x.levels) if level in node.levels]
