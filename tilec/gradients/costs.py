"""What is worth keeping: values that took a long sum, and are no larger than what their stage writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dtypes import DType
from tilec.gradients import building as b
from tilec.gradients.graph import Extent, Level, Node, Write, inputs_of, reachable
from tilec.gradients.positions import trips

LONG = 256  # terms of a sum, from which on it costs more than a trip to memory
HEAVY = ("dot", "reduce", "loop", "final", "scan", "fold", "sort")


def is_long(extent: Extent) -> bool:
    return isinstance(extent, Size) or (isinstance(extent, int) and extent > LONG)


def is_costly(node: Node) -> bool:
    """Whether each of its elements is a long sum, or the like."""
    match node.kind:
        case "dot":
            return is_long(node.operands[0].extents[-1])
        case "reduce":
            return is_long(node.operands[0].extents[node.detail[0]])
        case "item" if node.operands[0].kind == "fold":
            return is_long(node.operands[0].operands[0].extents[node.operands[0].detail[0]])
        case "index":  # a top-k
            base = node.operands[-1]
            return base.kind == "item" and base.operands[0].kind == "sort" and node.extents != base.extents
        case "loop" | "final":
            level: Level = node.detail[0] if node.kind == "loop" else node.detail[0].level
            count = trips(level).constant
            inside = (x for x in reachable(inputs_of(node), lambda x: level in x.levels) if level in x.levels)
            return count is None or count > LONG or any(x.kind == "dot" or is_costly(x) for x in inside)
        case _:
            return False


def _dimensions(levels: Collection[Level], extents: Sequence[Extent]) -> Counter[Extent]:
    return Counter([*levels, *filter(is_long, extents)])


def is_no_larger(node: Node, writes: Sequence[Write]) -> bool:
    own = _dimensions(node.levels, node.extents)
    return any(own <= _dimensions(write.scope, write.access.extents) for write in writes)


def is_as_large(node: Node, write: Write) -> bool:
    """Whether it has an element for each that is written."""
    extents = [Counter(e for e in own if e != 1) for own in (node.extents, write.access.extents)]
    return node.levels.issuperset(write.scope) and extents[0].total() >= extents[1].total()


class Uses:
    """Of the nodes of a stage."""

    def __init__(self, writes: Sequence[Write]) -> None:
        self.nodes = reachable(node for write in writes for node in write.nodes)
        self.written = {write.value for write in writes}
        self._users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in set(inputs_of(node)) - {node}:
                self._users[operand].append(node)

    def of(self, node: Node) -> list[Node]:
        return self._users[node]

    def last_needless(self, node: Node, active: Collection[Node]) -> list[Node]:
        """The node, and those after it whose derivatives do not need the one before."""
        chain = [node]
        while len(self.of(node)) == 1 and node not in self.written:
            (user,) = self.of(node)
            others = [x for x in user.operands if x is not node]
            is_scaling = user.kind == "mul" or (user.kind == "div" and user.operands[0] is node)
            is_linear = user.kind in ("view", "add", "sub", "neg") or (
                is_scaling and len(others) == 1 and others[0] not in active
            )
            is_start = user.kind in ("max", "min") and node.kind == "loop"  # a running maximum's first value
            is_same_size = user.levels == node.levels and (
                user.kind == "view" or user.extents == node.extents
            )
            if not is_same_size or not (is_linear or is_start or user.kind in ("rsqrt", "sqrt")):
                break
            chain.append(node := user)
        return chain

    def narrow_type(self, node: Node) -> DType | None:
        """That of the products in it, if rounding it so moves no kink and feeds no exponential or sum."""
        types = {x.operands[0].dtype for x in reachable([node]) if x.kind == "dot"}
        if len(types) != 1 or (dtype := types.pop()) not in (dtypes.bf16, dtypes.f16):
            return None
        later, waiting = set[Node](), [node]
        while waiting:
            for user in set(self.of(own := waiting.pop())) - later:
                if user.kind in ("max", "min", *tile.COMPARISONS):
                    if own is not node or not any(x.number == 0 for x in user.operands):
                        return None
                elif not (user.kind == "view" or b.is_map(user)) or user.kind in _SENSITIVE:
                    return None
                later.add(user)
                waiting.append(user)
        return dtype

    def is_taken_as_bf16(self, node: Node) -> bool:
        """Whether it is only scaled, and rounded so for products. Before the scale, f16 could overflow."""
        types, seen, waiting = set[DType](), {node}, [node]
        while waiting:
            if (own := waiting.pop()) in self.written:
                return False
            for user in set(self.of(own)) - seen:
                seen.add(user)
                if user.kind == "cast" and self._is_only_multiplied(user):
                    types.add(user.dtype)
                elif user.kind in ("view", "mul", "neg"):
                    waiting.append(user)
                else:
                    return False
        return types == {dtypes.bf16}

    def _is_only_multiplied(self, node: Node) -> bool:
        return all(
            x.kind == "dot" or (x.kind == "view" and self._is_only_multiplied(x)) for x in self.of(node)
        )

    def multiplied_type(self, variable: Node) -> DType | None:
        """The type in which products take a loop's variable, if it is otherwise only scaled and added to."""
        types, seen, waiting = set[DType](), {variable}, [variable]
        while waiting:
            for user in set(self.of(waiting.pop())) - seen:
                seen.add(user)
                if user.kind == "cast" and all(x.kind in ("dot", "view") for x in self.of(user)):
                    types.add(user.dtype)
                elif user.kind in ("view", "mul", "add"):
                    waiting.append(user)
                elif user.kind not in ("carried", "final") or user.detail != variable.detail:
                    return None
        return types.pop() if len(types) == 1 else None


_SENSITIVE = ("exp", "exp2", "sin", "cos", "tan", "floor", "ceil", "round", "remainder", "sub", "div")
