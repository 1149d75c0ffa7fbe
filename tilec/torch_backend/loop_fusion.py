"""Loop fusion: grows a loop nest backwards from a result that must reach memory, over its producers.

A producer joins if the loop nest visits its elements one to one, and is stored too if a later stage reads it.
One that an earlier stage needs stays out, unless it is so cheap that both compute it.

`fuse-stages` cannot do this instead. A tensor has one shape within a kernel, so that pass never sees through
a reshape, and with a stage for each operator a Llama's layer takes nearly half as many launches again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilec.cost import tunables
from tilec.torch_backend.operations import Buffer, Gather, Map, Operation, Pointwise, Reduce, View
from tilec.torch_backend.recorder import MOST_DIMENSIONS
from tilec.torch_backend.sizes import Size, row_major, times, typical
from tilec.torch_backend.space import (
    Access,
    Axis,
    Coordinates,
    Refined,
    Space,
    access_at,
    coordinates,
    walking,
)

_MOST_MEMBERS = 200  # keeps a compile to seconds
_POSITION_COST = 4  # of any arithmetic on positions alone, which the compiler mostly folds or hoists


class BufferFacts:
    """What is known of each buffer before any loop nest grows."""

    def __init__(self, operations: Sequence[Operation], in_memory: set[Buffer]) -> None:
        self.cheap: dict[Buffer, tuple[int, dict[Buffer, int]]] = {}  # its cost, and the bytes that it reads
        self.reduced: dict[Buffer, Size] = {}  # how many elements were reduced to make each of its own
        for operation in operations:
            if isinstance(operation, Reduce):
                self.reduced[operation.result] = times(*operation.removed)
            elif isinstance(operation, Pointwise):
                for view in operation.reads:
                    if view.buffer in self.reduced and view.buffer.count == operation.result.count:
                        self.reduced[operation.result] = self.reduced[view.buffer]
                if operation.result not in in_memory or not operation.reads:
                    self._weigh(operation)

    def _weigh(self, operation: Pointwise) -> None:
        cost, reads = operation.cost if isinstance(operation, Map) else 2, {}
        if isinstance(operation, Gather):  # its table is never cheap, and may be read anywhere
            reads = {operation.result: operation.result.whole.bytes}
        for view in operation.reads[operation.tables :]:
            more, leaves = self.cheap.get(view.buffer, (0, {view.buffer: view.bytes}))
            cost, reads = cost + more, reads | leaves
        if not reads and not operation.result.dtype.is_floating_point:
            cost = min(cost, _POSITION_COST)
        if (
            cost <= tunables.CHEAP_INSTRUCTIONS
            and sum(reads.values()) <= tunables.CHEAP_READS * operation.result.whole.bytes
        ):
            self.cheap[operation.result] = cost, reads


@dataclass
class Growth:
    space: Space
    # The operations that it computes, consumers first, each with its result's access and its operands'.
    members: list[tuple[Pointwise, Access, list[Access]]] = field(default_factory=list)
    loads: list[Access] = field(default_factory=list)
    stores: list[tuple[Access, Access]] = field(default_factory=list)  # a value, and where it goes


def grow(
    earlier: Sequence[Operation], source: View, target: View, needed: set[Buffer], facts: BufferFacts
) -> Growth:
    """The loop nest that copies `source` to `target`. Later stages read the `needed` buffers from memory."""
    order = [dim for dim in target.memory_order if target.shape[dim] != 1]
    source, target = source.dims(order), target.dims(order)

    def attempt(may_take_whole: bool) -> Growth:
        space = tuple(map(Axis, target.shape))
        while True:
            try:
                return _Grower(space, target, needed, facts, may_take_whole).grow(earlier, source, target)
            except Refined as refined:
                space = refined.space

    growth = attempt(may_take_whole=True)
    reduces = any(isinstance(operation, Reduce) for operation, _, _ in growth.members)
    return attempt(False) if not reduces and any(axis.is_whole for axis in growth.space) else growth


def _is_parallel(space: Space, along_rows: bool) -> bool:
    """If not, a few blocks would do all the work, whereas a reduction alone is split among many."""
    whole, free = (times(*(a.length for a in space if a.is_whole == kind)) for kind in (True, False))
    is_short = whole.is_Integer and whole <= (
        tunables.SHORT_ROW_TO_FUSE if along_rows else tunables.SHORT_COLUMN
    )
    return bool(is_short or (along_rows and typical(free) >= tunables.ENOUGH_ROWS))


class _Grower:
    """One try in one space. It walks back through the operations, answering requests for their results."""

    def __init__(
        self, space: Space, target: View, needed: set[Buffer], facts: BufferFacts, may_take_whole: bool
    ) -> None:
        self._space, self._needed, self._facts, self._may_take_whole = space, needed, facts, may_take_whole
        self._growth = Growth(space)
        self._requests: defaultdict[Buffer, dict[Access, None]] = defaultdict(dict)
        self._wanted_earlier: set[Buffer] = set()  # read by something that an earlier stage will compute
        self._target = target.buffer

    def grow(self, earlier: Sequence[Operation], source: View, target: View) -> Growth:
        steps = walking(self._space, lambda axis: not axis.is_inner)
        where = coordinates(self._space, steps, target.shape, row_major(target.shape))
        assert where is not None
        value = access_at(source, where)
        self._growth.stores.append((value, access_at(target, where)))
        self._requests[source.buffer][value] = None
        for operation in reversed(earlier):
            if not self._requests:
                break
            self._visit(operation)
        return self._growth

    def _visit(self, operation: Operation) -> None:
        requests = [access for buffer in operation.results for access in self._requests.pop(buffer, ())]
        is_wanted = not self._wanted_earlier.isdisjoint(operation.results)
        is_needed = not self._needed.isdisjoint(operation.results)
        if requests and isinstance(operation, Pointwise) and self._join(operation, requests, is_wanted):
            remains = is_wanted or (is_needed and not self._store(requests[0]))
        else:
            self._growth.loads += requests
            remains = is_wanted or is_needed or bool(requests) or not isinstance(operation, Pointwise)
        if remains:
            self._wanted_earlier.update(view.buffer for view in operation.reads)

    def _join(self, operation: Pointwise, requests: list[Access], is_wanted: bool) -> bool:
        result = operation.result
        if len(self._growth.members) >= _MOST_MEMBERS or (is_wanted and result not in self._facts.cheap):
            return False
        if result in self._facts.reduced and len(requests) == 1:
            self._take_whole_axes(requests[0], self._facts.reduced[result])
        if result not in self._facts.cheap and not (len(requests) == 1 and self._is_own(requests[0])):
            return False
        if result in self._needed and not is_wanted and not self._is_worth_storing(requests[0]):
            return False
        placed = [self._operands(operation, access) for access in requests]
        if any(operands is None for operands in placed):
            return False
        for access, operands in zip(requests, placed):
            assert operands is not None
            self._growth.members.append((operation, access, operands))
            self._wanted_earlier.update(table.buffer for table in operands[: operation.tables])
            for operand in operands[operation.tables :]:
                self._requests[operand.buffer][operand] = None
        return True

    def _store(self, access: Access) -> bool:
        """Whether this loop nest could."""
        if access.buffer is self._target:
            return True
        if self._is_own(access) and self._coordinates(access) is not None:
            self._growth.stores.append((access, access))
            return True
        return False

    def _is_worth_storing(self, access: Access) -> bool:
        steps = [step for axis, step in zip(self._space, access.strides) if axis.is_inner and step != 0]
        return not steps or _is_parallel(self._space, along_rows=1 in steps)

    def _is_own(self, access: Access) -> bool:
        """Whether no two iterations share an element."""
        return all(axis.is_whole or stride != 0 for axis, stride in zip(self._space, access.strides))

    def _coordinates(self, access: Access) -> Coordinates | None:
        buffer = access.buffer
        if access.offset != 0:
            return None
        return coordinates(self._space, access.strides, buffer.shape, buffer.strides)

    def _take_whole_axes(self, access: Access, reduced: Size) -> None:
        """A reduced value that is broadcast back over as many elements, as in a norm, can stay on chip."""
        if not self._may_take_whole or any(axis.is_whole for axis in self._space):
            return
        space = tuple(axis._replace(is_whole=step == 0) for axis, step in zip(self._space, access.strides))
        if times(*(axis.length for axis in space if axis.is_whole)) != reduced:
            return
        if _is_parallel(space, along_rows=space[-1].is_whole):
            raise Refined(space)

    def _operands(self, operation: Pointwise, access: Access) -> list[Access] | None:
        if not operation.reads:  # a constant or a position can be had anywhere
            return []
        where = self._coordinates(access)
        if where is not None and isinstance(operation, Reduce):
            where = self._with_removed(operation, where)
        return None if where is None else [access_at(view, where) for view in operation.reads]

    def _with_removed(self, reduce: Reduce, where: Coordinates) -> Coordinates | None:
        """The coordinates in its operand. The first reduction adds the axes that it needs."""
        space, removed = self._space, reduce.removed
        if not any(axis.is_whole for axis in space):
            if reduce.result is not self._target and len(space) + len(removed) > MOST_DIMENSIONS:
                return None
            raise Refined((*space, *(Axis(length, is_whole=True, is_inner=True) for length in removed)))
        if any(axis.is_whole and place is not None for axis, place in zip(space, where)):
            return None
        inside = coordinates(space, walking(space, lambda axis: axis.is_whole), removed, row_major(removed))
        if inside is None:
            return None
        kept = len(reduce.result.shape)
        return [(inner[0] + kept, inner[1]) if inner else outer for outer, inner in zip(where, inside)]
