"""How values flow through structured control flow, and what depends on what."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator, Pure

from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.traits import Elementwise, WritesTensor
from tilec.dialects.types import TensorType, dtype_of, extents_of, is_tile

GRID_LOOP = "grid"  # the attribute of an `scf.for` whose iterations are a grid's, and so independent
HAS_TILE = "has_tile"  # that of the `scf.if` around an iteration, which a block of a cluster may lack
_DIVISIONS = ("floordiv", "cdiv", "mod", "udiv", "urem")


class Carry(NamedTuple):
    """One variable of a loop or a branch: the operands that set it, and the values that it appears as."""

    sources: tuple[tuple[Operation, int], ...]
    values: tuple[SSAValue, ...]


def terminator_of(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op


def carries_of(op: Operation) -> list[Carry]:
    ends = [terminator_of(region.block) for region in op.regions if region.blocks and region.block.last_op]
    if isinstance(op, scf.ForOp):
        arguments = op.body.block.args[1:]
        return [Carry(((op, 3 + i), (ends[0], i)), (arguments[i], op.res[i])) for i in range(len(op.res))]
    if isinstance(op, scf.IfOp):
        return [Carry(tuple((end, i) for end in ends), (result,)) for i, result in enumerate(op.results)]
    if isinstance(op, scf.WhileOp):
        before, after = op.before_region.block.args, op.after_region.block.args
        return [Carry(((op, i), (ends[1], i)), (argument,)) for i, argument in enumerate(before)] + [
            Carry(((ends[0], 1 + i),), (argument, op.res[i])) for i, argument in enumerate(after)
        ]
    return []


def defining_op(value: SSAValue) -> Operation:
    """The operation that makes a value, or whose region takes it as an argument."""
    op = value.owner.parent_op() if isinstance(value.owner, Block) else value.owner
    assert op is not None
    return op


def without_views(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, tile.ViewOp):
        value = value.owner.source
    return value


def defined_inside(value: SSAValue, op: Operation) -> bool:
    return value.owner is not op and op.is_ancestor(value.owner)


def ancestors(op: Operation) -> Iterator[Operation]:
    while (parent := op.parent_op()) is not None:
        yield parent
        op = parent


def innermost_block(stage: tile.StageOp) -> Block:
    """The body of one iteration."""
    block = stage.body.block
    while isinstance(block.last_op, tile.GridOp):
        block = block.last_op.body.block
    return block


def inner_loops_around(op: Operation) -> list[Operation]:
    """The loops that repeat an operation within one iteration of its grid."""
    loops = []
    for parent in ancestors(op):
        if isinstance(parent, tile.StageOp | tile.GridOp) or GRID_LOOP in parent.attributes:
            break
        if isinstance(parent, scf.ForOp | scf.WhileOp):
            loops.append(parent)
    return loops


def constant_trips(loop: scf.ForOp) -> range | None:
    """The values of its counter."""
    numbers = [x for operand in loop.operands[:3] if isinstance(x := tile.constant_of(operand), int)]
    return range(*numbers) if len(numbers) == 3 and numbers[2] > 0 else None


def last_user_in(block: Block, value: SSAValue) -> Operation | None:
    """The last operation of the block that uses the value, itself or within its regions."""
    users = {block.find_ancestor_op_in_block(use.operation) for use in value.uses}
    return next((op for op in reversed(block.ops) if op in users), None)


def written_tensors(root: Operation) -> set[SSAValue]:
    return {op.base for op in root.walk() if isinstance(op, tile.Access) and op.has_trait(WritesTensor)}


def has_effect(op: Operation) -> bool:
    """Whether it must stay though nothing uses it. Its regions do not count."""
    return not (op.regions or op.has_trait(Pure) or op.has_trait(IsTerminator) or isinstance(op, tile.LoadOp))


def is_pure(op: Operation, written: set[SSAValue]) -> bool:
    """Whether it can move and merge. Loads are checked against bounds, so they can even run needlessly."""
    if isinstance(op, tile.LoadOp):
        return not isinstance(op.base.type, TensorType) or op.base not in written
    return op.has_trait(Pure) and bool(op.results)


def maps_float_tiles(loop: Operation) -> bool:
    """Whether it has such work beside its products, as attention's loop does and a GEMM's does not."""
    results = (op.result for op in loop.walk() if isinstance(op, tile.MapOp))
    return any(is_tile(x) and dtype_of(x).is_float for x in results)


def only_multiplied(value: SSAValue) -> bool:
    """Whether nothing but matrix products look at it, as it is or through views."""
    return all(
        (isinstance(user, tile.DotOp) and value not in (user.addend, *user.scales))
        or (isinstance(user, tile.ViewOp) and only_multiplied(user.result))
        for user in (use.operation for use in value.uses)
    )


def maps_into_a_sum(value: SSAValue) -> list[tile.MapOp]:
    """The maps that take a tile, as their only use of it, into an addition to a loop's variable; or none."""
    chain: list[tile.MapOp] = []
    while isinstance(user := value.get_user_of_unique_use(), tile.MapOp):
        if user.parent is not defining_op(value).parent or extents_of(user.result) != extents_of(value):
            break
        chain.append(user)
        value = user.result
        if user.kind.data == "add" and any(x.owner is user.parent for x in user.of):
            return chain if isinstance(user.parent_op(), scf.ForOp) else []
    return []


def is_cheap(value: SSAValue) -> bool:
    """Whether a few operations on positions and scalars make this tile, in whatever layout is wanted."""
    waiting, seen = [value], 0
    while waiting:
        op, seen = defining_op(waiting.pop()), seen + 1
        if seen > tunables.MOST_CHEAP_OPERATIONS or not op.has_trait(Elementwise):
            return False
        if isinstance(op, tile.MapOp) and op.kind.data in _DIVISIONS and tile.constant_of(op.of[1]) is None:
            return False
        waiting += filter(is_tile, op.operands)
    return True


class Slice:
    """The backward slice of some operations: through operands, carried values and the control around them."""

    def __init__(self, roots: Iterable[Operation]) -> None:
        self.ops: set[Operation] = set()
        self.values: set[SSAValue] = set()
        self._carries: dict[SSAValue, Carry] = {}
        self._waiting: list[SSAValue] = []
        self.extend(roots)

    def extend(self, roots: Iterable[Operation] = (), values: Iterable[SSAValue] = ()) -> None:
        self._waiting += values
        for op in roots:
            self._add(op)
        while self._waiting:
            value = self._waiting.pop()
            if value not in self.values:
                self.values.add(value)
                self._add(defining_op(value))
                if carry := self._carries.get(value):
                    self._waiting += [*carry.values, *(op.operands[index] for op, index in carry.sources)]

    def _add(self, op: Operation | None) -> None:
        while op is not None and op not in self.ops:
            self.ops.add(op)
            self._carries |= {value: carry for carry in carries_of(op) for value in carry.values}
            self._waiting += op.operands[:3] if isinstance(op, scf.ForOp) else op.operands
            if isinstance(op, scf.WhileOp | tile.FoldOp | tile.ScanOp):  # these stay whole
                for region in op.regions:
                    self._waiting += terminator_of(region.block).operands
            op = op.parent_op()
